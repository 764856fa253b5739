"""Weights of a built-in architecture load in every supported layout, and as the correct variant."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from epsbench.models.architectures import get_model_builder
from epsbench.models.architectures.variants import Variant, list_layouts
from support import CHECKPOINT_ARGS, ROOT, get_usage_error, run_json, run_quietly, train_on_digits


def test_trained_weights_load_with_their_stored_architecture():
    options = {"attack": "fgsm", "eps": 0.2, "n": 120}
    trained = run_quietly(defense="natural", arch="small-cnn-silu", epochs=2, **options)
    shutil.copy(Path("runs", trained.trainings[0]["weights"]), "copy.safetensors")
    assert run_quietly(weights="copy.safetensors", **options).cells[1]["survivors"] == trained.cells[1]["survivors"]
    assert "weights of small-cnn-silu, not of small-cnn" in get_usage_error(
        "run", "--weights", "copy.safetensors", "--arch", "small-cnn"
    )


def test_format_1_weights_get_architecture_from_record_or_data():
    (stored_path,) = (ROOT / "tests/fixtures/format1/workspace/trainings").glob("*/weights.safetensors")
    shutil.copy(stored_path, "copy.safetensors")
    for path in (stored_path, "copy.safetensors"):
        clean, fgsm = run_quietly(weights=path, attack="fgsm", n=40).cells
        assert (clean["accuracy"], fgsm["accuracy"]) == (0.975, 0.925)
        assert ("small-cnn-silu" in "".join(clean["flags"])) == (path != stored_path)


def save_variant(variant, model, **extras):
    torch.save(
        {variant.get_stored_name(name): tensor for name, tensor in model.state_dict().items()} | extras, "model.pt"
    )


def assert_predictions_match(model, arch, digits, image_count=64):
    """Assert that model.pt, loaded as `arch`, is correct on the same images as `model`, and return its flags."""
    clean = run_quietly(arch=arch, weights="model.pt", attack="clean", n=image_count).cells[0]
    with torch.no_grad():
        assert (
            clean["survivors"]
            == (model(digits.images[:image_count]).argmax(dim=1) == digits.labels[:image_count])
            .nonzero()[:, 0]
            .tolist()
        )
    assert clean["reliable"]
    return clean["flags"]


@pytest.mark.parametrize("uses_input_shortcut", [False, True])
@pytest.mark.parametrize("activation", ["ReLU", "SiLU"])
def test_variant_selection_distinguishes_variants_with_same_tensors(activation, uses_input_shortcut, digits):
    torch.manual_seed(0)
    variant = Variant("wrn-10-1", activation, uses_input_shortcut)
    model = train_on_digits(variant.build_network((1, 8, 8), 10), 120)
    save_variant(variant, model)
    notes = "".join(assert_predictions_match(model, "wrn-10-1", digits, 360))
    assert ("SiLU" in notes, "block's input" in notes) == (activation == "SiLU", uses_input_shortcut)


@pytest.mark.parametrize("variant", [*list_layouts("wrn-10-2"), *list_layouts("preact-resnet18")])
def test_checkpoint_in_each_layout_loads(variant):
    torch.manual_seed(0)
    model, images = variant.build_network((3, 8, 8), 10).eval(), torch.rand(12, 3, 8, 8)
    np.savez("data.npz", x_test=images, y_test=model(images).argmax(dim=1))
    unused = {f"{prefix}layer.0.conv1.weight": torch.ones(32, 16, 3, 3) for prefix in variant.unused_prefixes}
    save_variant(variant, model, **unused)
    assert run_quietly(arch=variant.arch, weights="model.pt", dataset="data.npz", attack="clean").accuracy("clean") == 1


def test_mismatched_architecture_error_suggests_matching_arch():
    torch.save(Variant("resnet18").build_network((1, 8, 8), 10).state_dict(), "model.pt")
    assert "those of --arch resnet18" in get_usage_error("run", "--weights", "model.pt")
    torch.save(nn.Linear(2, 2).state_dict(), "model.pt")
    assert "--model FILE.py:FACTORY" in get_usage_error("run", "--weights", "model.pt")


def test_resnet18_matches_common_cifar_implementation():
    from pyautoattack.examples import resnet

    reference, builtin = resnet.ResNet18().eval(), get_model_builder("resnet18")((3, 32, 32), 10).eval()
    builtin.load_state_dict(reference.state_dict())
    images = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(builtin(images), reference(images))


def test_dry_run_reports_architecture_of_each_job():
    jobs = run_json(*CHECKPOINT_ARGS, "--defense", "natural", "--attack", "clean", "--dry-run")["jobs"]
    assert [job["arch"] for job in jobs] == ["small-cnn"] * 3
