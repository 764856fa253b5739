"""Array files in common layouts load the same pixels, and invalid ones are rejected with the cause."""

from pathlib import Path

import numpy as np
import pytest
from dataset_helpers import CHANNELS_LAST_PIXELS, LABELS, PIXELS, assert_split_equals, open_test_dataset

import epsbench
from epsbench import InputError
from support import CHECKPOINT_ARGS, get_usage_error, make_linear_problem


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (PIXELS, LABELS),
        (CHANNELS_LAST_PIXELS, LABELS[:, None]),
        (PIXELS / 255, np.eye(3)[LABELS]),
        (CHANNELS_LAST_PIXELS.astype(np.float32), LABELS.astype(np.float32)),
        (PIXELS.astype(">i4"), LABELS[None].astype(np.uint8)),
        (
            np.concatenate([CHANNELS_LAST_PIXELS, np.full((12, 6, 9, 1), 255, np.uint8)], axis=3),
            np.eye(3, dtype=bool)[LABELS],
        ),
        (np.asfortranarray(PIXELS), list(LABELS)),
    ],
)
def test_npz_loads_same_pixels_from_each_color_layout(images, labels):
    np.savez_compressed("données 1.npz", X_test=images, y_test=labels)
    assert_split_equals(open_test_dataset("données 1.npz").test, PIXELS)


@pytest.mark.parametrize("images", [PIXELS[:, 0], PIXELS[:, :1], CHANNELS_LAST_PIXELS[..., :1]])
def test_npz_loads_same_pixels_from_each_grayscale_layout(images):
    np.savez("d.npz", x_test=images, y_test=LABELS)
    assert_split_equals(open_test_dataset("d.npz").test, PIXELS[:, :1])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x_test": (PIXELS / 255 - 0.5) / 0.25}, r"ranges from -2 to 2.*--mean and --std"),
        ({"x_test": (PIXELS // 16).astype(float)}, "ranges from 0 to 15"),
        ({"x_test": PIXELS * np.nan}, "NaN"),
        ({"x_test": PIXELS[..., :3]}, "channels come first or last"),
        ({"x_test": PIXELS.reshape(12, -1)}, r"shape \(12, 162\)"),
        ({"x_test": PIXELS[:0]}, "empty"),
        ({"y_test": LABELS[:5]}, "there are 12 images"),
        ({"y_test": LABELS - 1}, "contains -1"),
        ({"y_test": LABELS + 0.5}, "contains 0.5"),
        ({"y_test": np.full((12, 3), 1 / 3)}, "not one-hot"),
        ({"y_test": LABELS.astype(str)}, "not numbers"),
        ({"y_test": np.array([{}] * 12)}, "plain arrays"),
        ({"x_train": PIXELS}, "no y_train"),
        ({"x_train": PIXELS[:, :1], "y_train": LABELS}, "x_train's images"),
    ],
)
def test_npz_with_ambiguous_or_invalid_arrays_is_rejected(arrays, message):
    np.savez("d.npz", **{"x_test": PIXELS, "y_test": LABELS} | arrays)
    with pytest.raises(InputError, match=message):
        open_test_dataset("d.npz")


def test_evaluate_rejects_normalized_tensors_and_reports_their_range():
    model, images, labels = make_linear_problem()
    with pytest.raises(InputError, match=r"ranges from -1 to 0\.99.*mean="):
        epsbench.evaluate(model, (images * 4 - 2).clamp_min(-0.99) - 0.01 * (images < 0.3), labels, eps=0.01)


@pytest.mark.parametrize(
    "names", [("image", "label"), ("X", "y"), ("data", "targets"), ("arr_1", "arr_0"), ("test_images", "test_labels")]
)
def test_npz_with_common_array_names_loads_as_test_split(names):
    np.savez("data.npz", **{names[0]: CHANNELS_LAST_PIXELS, names[1]: LABELS})
    assert_split_equals(open_test_dataset("data.npz").test, PIXELS)


def test_npz_with_three_splits_prefers_test_over_val():
    splits = {"train": slice(4), "val": slice(4, 8), "test": slice(8, 12)}
    kinds = {"images": CHANNELS_LAST_PIXELS, "labels": LABELS[:, None]}
    np.savez("data.npz", **{f"{split}_{kind}": kinds[kind][rows] for split, rows in splits.items() for kind in kinds})
    assert_split_equals(open_test_dataset("data.npz").test, PIXELS[8:], LABELS[8:])
    assert_split_equals(open_test_dataset("data.npz").train, PIXELS[:4], LABELS[:4])


def test_npz_with_only_training_arrays_is_rejected():
    np.savez("data.npz", x_train=CHANNELS_LAST_PIXELS, y_train=LABELS)
    with pytest.raises(InputError, match="has no x_test or y_test"):
        open_test_dataset("data.npz")


@pytest.mark.parametrize(
    "names",
    [("cifar10.1_v6_data", "cifar10.1_v6_labels"), ("X_test", "y_test"), ("fog", "labels"), ("a-images", "a-targets")],
)
def test_npy_loads_labels_from_matching_sibling_file(names):
    np.save(f"{names[0]}.npy", CHANNELS_LAST_PIXELS)
    np.save("cifar10.1_v4_labels.npy", LABELS[::-1])
    np.save("y_train.npy", LABELS[::-1])
    with pytest.raises(InputError, match=r"numpy\.savez"):
        open_test_dataset(f"{names[0]}.npy")
    np.save(f"{names[1]}.npy", LABELS)
    assert_split_equals(open_test_dataset(f"{names[0]}.npy").test, PIXELS)


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.h5", b"\x89HDF\r\n", "HDF5 format"),
        ("a.csv", b"1,2\n", "CSV format"),
    ],
)
def test_unsupported_format_is_named_and_not_reported_as_corrupt(name, content, expected_message):
    Path(name).write_bytes(content)
    message = get_usage_error("run", *CHECKPOINT_ARGS, "--dataset", name)
    assert expected_message in message
    assert "corrupt" not in message
