"""`recipe.extra_data`: the pool's file formats, its share of each batch, and invalid input."""

from pathlib import Path

import numpy as np
import pytest
import torch

import epsbench
from epsbench.core.recipe import Recipe
from epsbench.data.builtin import BuiltinDataset
from epsbench.data.extra_pool import ExtraPool
from epsbench.data.split import Split, TensorImages, convert_to_float
from epsbench.training.sampling import BatchSampler
from epsbench.training.sharding import SingleProcess
from support import get_usage_error, run_quietly

PIXELS = np.random.default_rng(0).integers(0, 256, (30, 3, 4, 5), dtype=np.uint8)
LABELS = np.arange(30) % 7


@pytest.mark.parametrize(
    ("save", "arrays"),
    [
        (np.savez, {"image": PIXELS.transpose(0, 2, 3, 1).copy(), "label": LABELS}),
        (np.savez_compressed, {"images": PIXELS, "labels": LABELS[:, None].astype(np.uint8)}),
        (np.savez, {"x": np.asfortranarray(PIXELS / 255), "y": np.eye(7)[LABELS]}),
        (np.savez, {"arr_0": PIXELS.astype(">f4"), "arr_1": LABELS}),
        (np.savez, {"x_train": PIXELS, "y_train": LABELS, "x_test": PIXELS[:2], "y_test": LABELS[:2]}),
    ],
    ids=["published", "compressed", "float-one-hot", "unnamed", "both-splits"],
)
def test_common_layouts_give_the_same_images(save, arrays):
    save("pool.npz", **arrays)
    pool, rows = ExtraPool(Path("pool.npz"), (3, 4, 5)), torch.tensor([29, 3, 3, 0])
    torch.testing.assert_close(convert_to_float(pool.read_pixels(rows)), torch.from_numpy(PIXELS)[rows] / 255)
    assert pool.read_labels(rows.numpy()).tolist() == LABELS[rows].tolist()


def test_each_batch_has_the_extra_fraction_with_matching_labels_and_indices():
    np.savez("pool.npz", image=PIXELS, label=LABELS)
    data = Split.from_images(TensorImages(torch.zeros(50, 3, 4, 5)), torch.full((50,), 9))
    recipe = Recipe(batch_size=20, extra_data="pool.npz", extra_fraction=0.7)
    batches = list(BatchSampler(data, recipe, torch.device("cpu"), SingleProcess()).iterate_batches())
    assert [(len(indices), int((indices >= 50).sum())) for _, _, indices in batches] == [(20, 14), (20, 14), (10, 7)]
    images, labels, indices = map(torch.cat, zip(*batches, strict=True))
    all_images = torch.cat([data.images.pixels, torch.from_numpy(PIXELS) / 255])
    torch.testing.assert_close(images, all_images[indices])
    assert torch.equal(labels, torch.cat([data.labels, torch.from_numpy(LABELS)])[indices])


def test_training_learns_from_the_pool_and_its_key_follows_the_content():
    train = BuiltinDataset("digits", Path()).train.load_batch()
    settings = {"recipe.extra_data": Path("data/pool.npz"), "recipe.extra_fraction": 1}
    Path("data").mkdir()
    for label_shift, expected_accuracy in (0, 0.95), (1, 0):
        np.savez("data/pool.npz", image=train.images, label=(train.labels + label_shift) % 10)
        results = run_quietly(defense="natural", attack="clean", epochs=2, set=settings)
        assert results.accuracy("clean") == pytest.approx(expected_accuracy, abs=0.06)
        assert results.records[0].recipe["extra_data"].startswith("pool.npz@")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"image": np.zeros((5, 9, 8)), "label": np.zeros(5)}, "images of shape (9, 8)"),
        ({"image": np.zeros((5, 8, 8)), "label": np.zeros(4)}, "5 images, and labels of shape (4,)"),
        ({"image": np.zeros((5, 8, 8)), "label": np.full(5, 10)}, "the label 10"),
        ({"image": np.zeros((5, 8, 8)), "label": np.full(5, -1)}, "contains -1"),
        ({"image": np.full((5, 8, 8), -0.5), "label": np.zeros(5)}, "ranges from -0.5"),
        ({"image": np.zeros((5, 8, 8)), "label": np.array(list("abcde"))}, "arrays of numbers"),
        ({"image": np.zeros((5, 8, 8))}, "name its arrays image and label"),
        (None, "is corrupt or is not an .npz"),
        ("test set", "are in the test set"),
    ],
)
def test_invalid_pool_is_rejected_before_training(arrays, message, digits):
    np.savez("pool.npz", **({"image": digits.images, "label": digits.labels} if arrays == "test set" else arrays or {}))
    if arrays is None:
        Path("pool.npz").write_text("text")
    assert message in get_usage_error("run", "--defense", "pgd", "--set", "recipe.extra_data=pool.npz")
    assert not Path("runs").exists()


@pytest.mark.parametrize("defense", ["ssds-p", "ssds-alt", "fgsm-pgi"])
@pytest.mark.parametrize("settings", [{"recipe.augmentation": "mixup"}, {"recipe.extra_data": "pool.npz"}])
def test_stored_perturbations_are_rejected_with_other_images(defense, settings):
    with pytest.raises(epsbench.InputError, match="for each training image"):
        epsbench.plan(defense=defense, set=settings)
