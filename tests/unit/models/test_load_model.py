"""`epsbench.load_model` rebuilds a trained model from its weights file alone."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import epsbench
from epsbench.core.recipe import Recipe
from epsbench.core.records import Training
from epsbench.data.builtin import BuiltinDataset
from epsbench.models.architectures import build_model
from epsbench.models.loading.stored_architecture import StoredArchitecture, serialize_weights
from epsbench.models.loading.weights import compute_weights_digest
from support import ROOT


def save_model(model, recipe, wrapped_by=None):
    stored = StoredArchitecture(arch=recipe.arch, image_size=recipe.image_size, wrapped_by=wrapped_by)
    path = Path("weights.safetensors")
    path.write_bytes(serialize_weights(model.state_dict(), stored))
    return path


def test_loaded_model_reproduces_its_record():
    results = epsbench.run(defense="natural", attack="clean", epochs=1, out="runs")
    training, evaluation = results.records
    path = shutil.copy(f"runs/trainings/{training.model.training}/weights.safetensors", "moved.safetensors")
    batch = BuiltinDataset("digits", Path()).test.load_batch()
    predictions = epsbench.load_model(path)(batch.images).argmax(dim=1)
    assert (predictions == batch.labels).nonzero()[:, 0].tolist() == evaluation.survivors()


@pytest.mark.parametrize(
    ("arch", "shape", "image_size"),
    [
        ("small-cnn", (1, 8, 12), None),
        ("small-cnn-silu", (3, 20, 44), None),
        ("small-cnn", (3, 8, 8), 24),
        ("wrn-10-1-silu", (2, 9, 9), None),
    ],
)
def test_any_image_shape_and_class_count_load_without_changing_the_generator(arch, shape, image_size):
    model = build_model(arch, shape, 7, image_size).eval()
    model.mean.uniform_()
    path, images = save_model(model, Recipe(arch=arch, image_size=image_size)), torch.rand(2, *shape)
    generator_state = torch.get_rng_state()
    assert torch.equal(epsbench.load_model(path)(images), model(images))
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_format1_weights_load():
    (path,) = (ROOT / "tests/fixtures/format1/workspace").rglob("weights.safetensors")
    record = Training.load(path.with_name("training.json"))
    model = epsbench.load_model(path)
    assert compute_weights_digest(model.state_dict()) == record.model.weights_sha256
    assert any(isinstance(layer, torch.nn.SiLU) for layer in model.modules())


def test_missing_wrapper_is_a_warning():
    path = save_model(build_model("small-cnn", (1, 8, 8), 2), Recipe(arch="small-cnn"), wrapped_by="jpeg")
    with pytest.warns(UserWarning, match="without the wrapper of jpeg"):
        epsbench.load_model(path)


def test_other_files_are_rejected_with_their_cause():
    model = build_model("small-cnn", (1, 8, 8), 2)
    safetensors.torch.save_file(model.state_dict(), "foreign.safetensors")
    torch.save(model.state_dict(), "foreign.pt")
    for path, message in [
        ("absent.safetensors", "is not a file"),
        ("foreign.safetensors", "does not name its architecture"),
        ("foreign.pt", "does not name its architecture"),
        (save_model(model, Recipe(arch="wrn-10-1")), "does not match wrn-10-1"),
    ]:
        with pytest.raises(epsbench.InputError, match=message):
            epsbench.load_model(path)
