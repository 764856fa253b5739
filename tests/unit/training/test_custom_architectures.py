"""Training a user's network or a timm model, fine-tuning, and loading the result."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from torch import nn

import epsbench
from epsbench.core.recipe import Recipe
from epsbench.models.architectures import build_model
from epsbench.models.loading.trainable import run_probe
from epsbench.training.initial_model import build_initial_model
from support import DIGITS_WEIGHTS, get_usage_error, invoke_cli, run_quietly, write_file

# It has what real networks have: a helper module, Tensor.view, control flow, and tied, frozen and unused weights.
NETWORK = """
import torch
from torch import nn
from network_settings import SCALE

class Network(nn.Module):
    def __init__(self, num_classes=1000):
        super().__init__()
        self.conv, self.dropout = nn.Conv2d(1, 8, 3, stride=2), nn.Dropout(0.05)
        self.first, self.second, self.unused = nn.Linear(72, 72), nn.Linear(72, 72), nn.Linear(2, 2)
        self.second.weight = self.first.weight
        self.offset = nn.Parameter(torch.zeros(1, 72), requires_grad=False)
        self.head = nn.Linear(72, num_classes)

    def forward(self, images):
        hidden = self.conv(images * SCALE - 1).relu().view(len(images), -1)
        if hidden.shape[1] == 72:
            hidden = hidden + self.second(self.dropout(self.first(hidden + self.offset).relu()))
        return self.head(hidden)
"""
SHORT_RUN = {"defense": "fast", "attack": "clean", "epochs": 1}


@pytest.fixture
def arch():
    write_file("code/network_settings.py", "SCALE = 2")
    return f"{write_file('code/network.py', NETWORK)}:Network"


def get_weights_path(results):
    return Path("runs", results.trainings[0]["weights"])


def assert_reproduces_record(model, images, labels, results):
    assert not results.failures
    assert (model(images).argmax(dim=1) == labels).nonzero()[:, 0].tolist() == results.cells[0]["survivors"]


@pytest.mark.parametrize(
    "settings",
    [
        {"recipe.optimizer": "adamw", "recipe.lr": 0.01, "recipe.augmentation": "cutmix"},
        {"recipe.optimizer": "muon", "fast.awp": 0.005, "fast.weight_averaging": 0.9},
    ],
    ids=["adamw-cutmix", "muon-awp"],
)
def test_own_network_trains_and_loads_from_a_copy_of_its_weights(settings, arch, digits):
    results = run_quietly(**SHORT_RUN | {"epochs": 4}, arch=arch, set=settings)
    assert results.accuracy("clean") > 0.8
    assert results.records[0].recipe["arch"] == "network.py:Network"
    path = shutil.copy(get_weights_path(results), "copy.safetensors")
    assert_reproduces_record(epsbench.load_model(path), digits.images, digits.labels, results)
    for option in ("arch", "model"):
        reloaded = run_quietly(weights=path, attack="clean", **{option: arch})
        assert reloaded.cells[0]["survivors"] == results.cells[0]["survivors"]
    assert "name that code with --arch" in get_usage_error("run", "--weights", path)


def test_edited_code_retrains_and_never_loads_silently(arch):
    path = get_weights_path(run_quietly(**SHORT_RUN, arch=arch))
    shutil.copytree("code", "moved")
    assert get_weights_path(run_quietly(**SHORT_RUN, arch="moved/network.py:Network")) == path
    write_file("code/network_settings.py", "SCALE = 3")
    assert get_weights_path(run_quietly(**SHORT_RUN, arch=arch)) != path
    with pytest.raises(epsbench.InputError, match="computes another function"):
        epsbench.load_model(path)
    write_file("code/network.py", f"{NETWORK}\nopen('imported', 'w').close()")
    with pytest.raises(epsbench.InputError, match="has changed or is absent"):
        epsbench.load_model(path)
    assert not Path("imported").exists()
    assert epsbench.load_model(path, arch="moved/network.py:Network")(torch.zeros(1, 1, 8, 8)).shape == (1, 10)


def test_callable_trains_and_its_closure_is_part_of_the_key(digits):
    def make_factory(width):
        return lambda: nn.Sequential(nn.Flatten(), nn.LazyLinear(width), nn.ReLU(), nn.Linear(width, 10))

    reports = []
    first, second = (run_quietly(**SHORT_RUN, arch=make_factory(width), on_epoch=reports.append) for width in (8, 9))
    assert get_weights_path(first) != get_weights_path(second)
    assert_reproduces_record(epsbench.load_model(get_weights_path(first)), digits.images, digits.labels, first)
    assert [(each.model, each.epoch, each.loss) for each in reports] == [
        ("fast", 1, results.records[0].history[0].loss) for results in (first, second)
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("nn.Sequential(nn.Flatten(), nn.Linear(64, 3))", "give the factory a parameter num_classes"),
        ("nn.Sequential(nn.Flatten(), nn.Linear(60, 10))", "fails on 1×8×8 images"),
        ("nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.Softmax(1))", "remove its final softmax"),
        ("nn.Sequential(nn.Flatten(), nn.Linear(64, 10)).requires_grad_(False)", "cannot be trained"),
        ("None", "not an nn.Module"),
    ],
)
def test_unusable_network_is_rejected_before_training(body, message):
    write_file("network.py", f"from torch import nn\ndef build(): return {body}")
    assert message in get_usage_error("run", "--defense", "pgd", "--arch", "network.py:build")
    assert not Path("runs").exists()


def test_timm_model_fine_tunes_with_a_new_head_and_its_published_normalization():
    torch.manual_seed(0)
    original, images = timm.create_model("test_resnet"), torch.rand(24, 3, 16, 16)
    torch.save({"state_dict": original.state_dict()}, "imagenet.pth")
    labels = torch.arange(24) % 3
    np.savez("data.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    settings = {"recipe.initial_weights": "imagenet.pth", "recipe.lr": 1e-6}
    results = run_quietly(**SHORT_RUN, dataset="data.npz", arch="timm:test_resnet", set=settings)
    model = epsbench.load_model(get_weights_path(results))
    assert_reproduces_record(model, images, labels, results)
    torch.testing.assert_close(model.network.conv1[0].weight, original.conv1[0].weight, atol=1e-4, rtol=0)
    assert model.std.flatten().tolist() == pytest.approx(original.pretrained_cfg["std"])
    reloaded = run_quietly(weights=get_weights_path(results), dataset="data.npz", attack="clean")
    assert reloaded.cells[0]["survivors"] == results.cells[0]["survivors"]


def test_timm_tag_selects_pretrained_weights_at_a_tenth_of_the_rate():
    tagged, untagged = (Recipe().apply_settings({"arch": name}) for name in ("timm:resnet18.a1_in1k", "timm:resnet18"))
    assert (tagged.initial_weights, tagged.lr, tagged.standardize) == ("pretrained", pytest.approx(0.02), False)
    assert (untagged.initial_weights, untagged.lr, untagged.standardize) == (None, 0.2, True)


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_fine_tuning_starts_from_the_function_of_the_checkpoint(optimizer, robust_model):
    settings = {"arch": "small-cnn", "initial_weights": DIGITS_WEIGHTS, "optimizer": optimizer}
    model = build_initial_model(Recipe().apply_settings(settings), (1, 8, 8), 10)
    assert torch.equal(run_probe(model, (1, 8, 8)), run_probe(robust_model, (1, 8, 8)))
    results = run_quietly(**SHORT_RUN, set={f"recipe.{key}": value for key, value in settings.items()})
    tuned_weights = epsbench.load_model(get_weights_path(results)).network[3].weight
    assert (tuned_weights - model.network[3].weight).norm() < 0.15 * tuned_weights.norm()
    assert results.accuracy("clean") > 0.95


def test_baseline_with_recipe_files_passes_from_another_directory(arch, monkeypatch):
    safetensors.torch.save_file(build_model("small-cnn", (1, 8, 8), 10).state_dict(), "code/start.safetensors")
    study = f"""
        attacks = ["clean"]
        seeds = [0, 1, 2]
        recipe = {{ epochs = 1, lr = 0.1, batch_size = 32 }}
        defenses = [
            {{ name = "natural", grid = {{ recipe.arch = ["{Path(arch).name}"] }} }},
            {{ name = "fgsm", recipe = {{ initial_weights = "start.safetensors" }} }},
        ]"""
    invoke_cli("check", "ci/baseline.json", "--update", "--study", write_file("code/study.toml", study))
    assert str(Path.cwd()) not in json.dumps(json.loads(Path("ci/baseline.json").read_text()))
    monkeypatch.chdir("ci")
    invoke_cli("check", "baseline.json")


@pytest.mark.parametrize("name", ["resnet18", "preact-resnet18", "wrn-10-1"])
def test_silu_form_has_the_same_tensors_and_no_relu(name):
    with torch.device("meta"):
        relu, silu = (build_model(each, (3, 8, 8), 10) for each in (name, f"{name}-silu"))
    assert relu.state_dict().keys() == silu.state_dict().keys()

    def count_activations(model, activation):
        nodes = torch.fx.symbolic_trace(model).graph.nodes
        targets = [model.get_submodule(node.target) if node.op == "call_module" else node.target for node in nodes]
        return sum(activation in str(target).lower() for target in targets)

    assert count_activations(silu, "silu") == count_activations(relu, "relu") > 0 == count_activations(silu, "relu")
