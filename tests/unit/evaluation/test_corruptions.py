"""Common corruptions, on small files in the layouts of CIFAR-10-C and ImageNet-C."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from epsbench.core.corruptions import ALEXNET_ERRORS, SCORED_TYPES
from support import get_usage_error, invoke_cli, run_json, write_file

# The model predicts the index of the brightest channel.
MODEL = """
import torch
class Brightest(torch.nn.Module):
    def forward(self, images):
        return torch.nn.functional.pad(images.mean(dim=(2, 3)), (0, {class_count} - 3))
"""
LABELS = np.arange(10) % 3


def make_pixels(predictions, side=6):
    return np.broadcast_to(
        np.eye(3, dtype=np.uint8)[predictions][:, None, None] * 200, (len(predictions), side, side, 3)
    )


def corrupt_predictions(type_index, severity):
    """The first (type_index + severity) % 7 images become misclassified."""
    return (LABELS + (np.arange(10) < (type_index + severity) % 7)) % 3


@pytest.fixture
def arguments():
    np.savez("test.npz", x_test=make_pixels(LABELS), y_test=LABELS)
    Path("C").mkdir()
    np.save("C/labels.npy", np.tile(LABELS, 5).astype(np.uint8))
    for index, name in enumerate([*SCORED_TYPES, "spatter"]):
        np.save(
            f"C/{name}.npy", np.concatenate([make_pixels(corrupt_predictions(index, level)) for level in range(1, 6)])
        )
    write_file("model.py", MODEL.format(class_count=3))
    return ["--dataset", "test.npz", "--model", "model.py:Brightest", "--set", "corruptions.directory=C"]


def test_mean_covers_the_75_scored_cells_and_stays_out_of_the_worst_case(arguments):
    output = run_json(*arguments, "--attack", "corruptions,pgd-2", "--n", 8, "--threat", "linf:0.01,l2:0.01")
    cells = {
        (cell["corruption"], cell["severity"]): cell["survivors"] for cell in output["cells"] if "severity" in cell
    }
    expected = {
        (name, level): list(range((index + level) % 7, 8))
        for index, name in enumerate(SCORED_TYPES)
        for level in range(1, 6)
    }
    assert cells == expected
    (mean,) = (cell for cell in output["cells"] if cell["attack"] == "corruptions")
    assert mean["accuracy"] == pytest.approx(np.mean([len(each) / 8 for each in expected.values()]))
    assert (mean["mce"], mean["flags"], output["unions"][0]["accuracy"]) == (None, [], 1)


def test_partial_mean_is_flagged_and_a_changed_file_is_recomputed_and_fails_the_gate(arguments):
    arguments += [
        "--attack",
        "corruptions",
        "--set",
        "corruptions.types=fog,spatter",
        "--set",
        "corruptions.severities=2",
    ]
    mean = run_json(*arguments)["cells"][-1]
    assert mean["accuracy"] == 0.6 and "1 of the 75" in mean["flags"][0]
    invoke_cli("check", "ci/baseline.json", "--update", "--at-least", "corruptions=60%", *arguments)
    invoke_cli("check", "ci/baseline.json")
    np.save("C/fog.npy", np.load("C/fog.npy")[..., [1, 2, 0]].copy())
    assert run_json(*arguments)["cells"][-1]["accuracy"] == 0.4
    assert "below the minimum" in invoke_cli("check", "ci/baseline.json", status=1).output


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: np.save("C/labels.npy", np.zeros(50)), "for another data set"),
        (lambda: np.save("C/fog.npy", np.zeros((50, 5, 5, 3), np.uint8)), "must hold uint8 values of shape"),
        (lambda: np.save("C/fog.npy", np.zeros((25, 6, 6, 3), np.uint8)), "5 images per severity"),
        (lambda: Path("C/fog.npy").write_bytes(Path("C/snow.npy").read_bytes()[:500]), "cannot read"),
        (lambda: Path("C").rename("D"), "Set corruptions.directory"),
    ],
)
def test_unusable_files_are_rejected_before_any_work(damage, message, arguments):
    damage()
    assert message in get_usage_error("run", *arguments, "--attack", "corruptions")
    assert not Path("runs").exists()


def test_imagenet_layout_is_not_cropped_again_and_has_an_mce():
    def save_image(path, pixels):
        Image.fromarray(pixels).save(write_file(path, ""), "png")

    # Only a crop would remove the border, which decides the class of the corrupted image.
    wrong, right = (make_pixels([channel], 16)[0].copy() for channel in (1, 0))
    wrong[1:-1, 1:-1] = (20, 0, 0)
    for name, label in ("a", "0"), ("b", "999"):
        save_image(f"val/{label}/{name}.png", make_pixels([0], 24)[0].copy())
        for corruption in SCORED_TYPES:
            for level in range(1, 6):
                pixels = wrong if corruption == "fog" else right
                save_image(f"data/ImageNet-C/{corruption}/{level}/{label}/{name}.JPEG", pixels)
    write_file("model.py", MODEL.format(class_count=1000))
    options = "--dataset", "val", "--image-size", 16, "--data-dir", "data", "--model", "model.py:Brightest"
    mean = run_json(*options, "--attack", "corruptions")["cells"][-1]
    assert mean["accuracy"] == pytest.approx(0.5 * 14 / 15)
    assert mean["mce"] == pytest.approx(
        np.mean([(1 if name == "fog" else 0.5) / ALEXNET_ERRORS[name] for name in SCORED_TYPES])
    )
