"""timm's and RobustBench's models are evaluated as their libraries evaluate them."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from epsbench.config.inputs import InMemoryInputs
from epsbench.config.options import RunOptions
from epsbench.config.resolution import open_data
from epsbench.core.optional_imports import import_optional
from epsbench.models.loading import robustbench_zoo
from support import get_usage_error, run_quietly, write_file

needs_robustbench = pytest.mark.skipif(
    not importlib.util.find_spec("robustbench"), reason="needs the robustbench extra"
)
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 20, 3), dtype=np.uint8)).resize((310, 420))


def open_study_data(**options):
    """Return the data of a run with `options` and the data set's defaults, without loading the run's models."""
    return open_data(RunOptions.parse(options).build_study(), InMemoryInputs())


def read_photo(**options):
    """Return `PHOTO` as a run with `options` evaluates it, and the data set's defaults."""
    for name in ("n01440764", "n01443537"):
        PHOTO.save(write_file(f"images/{name}/photo.png", ""))
    data, defaults = open_study_data(dataset="images", **options)
    return data.test.load_batch().images[0], defaults


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("input_size", [(3, 64, 64), (3, 48, 64)])
def test_timm_images_are_those_of_timms_own_transform(crop_mode, input_size, monkeypatch):
    timm = import_optional("timm")
    config = timm.models.get_pretrained_cfg("resnet10t").to_dict() | {"crop_mode": crop_mode, "input_size": input_size}
    monkeypatch.setattr("epsbench.models.loading.timm_zoo.get_timm_config", lambda name: config)
    normalized = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))(PHOTO)
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    torch.testing.assert_close(read_photo(model="timm:resnet10t")[0], normalized * std + mean)


@pytest.fixture
def robustbench(monkeypatch):
    """Return RobustBench's model zoo, with downloads that fail as Google Drive's do."""
    utils = robustbench_zoo._import_robustbench("utils")
    monkeypatch.setattr(utils, "download_gdrive_new", lambda _, path: Path(path).write_text("<html>Quota exceeded"))
    return robustbench_zoo._import_robustbench("model_zoo")


@needs_robustbench
@pytest.mark.parametrize(
    "name", ["Salman2020Do_R18", "Wong2020Fast", "Singh2023Revisiting_ViT-B-ConvStem", "Mo2022When_ViT-B"]
)
def test_robustbench_imagenet_models_get_their_own_preprocessing_and_eps(name, robustbench):
    models = robustbench.model_dicts[robustbench.enums.BenchmarkDataset.imagenet][robustbench.enums.ThreatModel.Linf]
    expected = robustbench_zoo._import_robustbench("data").PREPROCESSINGS[models[name]["preprocessing"]](PHOTO)
    for options in ({}, {"image_size": expected.shape[-1]}):
        image, defaults = read_photo(model=f"robustbench:{name}", **options)
        torch.testing.assert_close(image, expected)
        assert defaults.linf == "4/255"


@needs_robustbench
def test_robustbench_imagenet_models_are_scored_on_its_5000_images(robustbench):
    listed = robustbench_zoo.list_imagenet_files()
    Image.new("RGB", (4, 4)).save("image.jpg")
    for name in (*listed, "n01440764/unlisted.JPEG"):
        Path("imagenet/val", name).parent.mkdir(parents=True, exist_ok=True)
        Path("imagenet/val", name).hardlink_to("image.jpg")
    test = open_study_data(model="robustbench:Salman2020Do_R18", dataset="imagenet", n=100)[0].test
    assert len(listed) == len(test.images.paths) == 5000
    assert [test.images.paths[index] for index in test.indices] == [f"imagenet/val/{name}" for name in listed[:100]]


def build_linear_model():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 10))


@needs_robustbench
def test_robustbench_checkpoint_follows_each_threat_and_the_data(robustbench, monkeypatch):
    entries = robustbench.model_dicts[robustbench.enums.BenchmarkDataset.cifar_10]
    for threat, label in (("Linf", 1), ("L2", 2)):
        # The entry's ResNet-50 is slow to load, and only the choice of its file is tested.
        entry = entries[robustbench.enums.ThreatModel(threat)]["Engstrom2019Robustness"]
        monkeypatch.setitem(entry, "model", build_linear_model)
        model = build_linear_model()
        model[1].bias.data[label] = 1000
        torch.save(model.state_dict(), write_file(f"models/cifar10/{threat}/Engstrom2019Robustness.pt", ""))
    write_file("models/imagenet/Linf/Engstrom2019Robustness.pt", "another model of the same name")
    np.savez("imagenet.npz", x_test=np.full((3, 3, 32, 32), 0.5), y_test=[0, 1, 2])
    study = write_file("study.toml", 'threats = [{ norm = "linf" }, { norm = "l2" }]')
    options = {"study": study, "dataset": "imagenet.npz", "attack": "clean"}
    for name, expected in (("", [[1], [2]]), ("L2/", [[2], [2]])):
        cells = run_quietly(model=f"robustbench:{name}Engstrom2019Robustness", **options).cells
        assert [cell["survivors"] for cell in cells] == expected


@needs_robustbench
def test_robustbench_ensemble_names_its_files_and_keeps_the_users(robustbench):
    np.savez("data.npz", x_test=np.zeros((2, 3, 32, 32)), y_test=[0, 1])
    existing_path = write_file("models/cifar10/Linf/Chen2020Adversarial.pt_m1.pt", "mine")
    message = get_usage_error("run", "--model", "robustbench:Chen2020Adversarial", "--dataset", "data.npz")
    assert "Chen2020Adversarial.pt_m0.pt and models/cifar10/Linf/Chen2020Adversarial.pt_m2.pt" in message
    assert list(existing_path.parent.iterdir()) == [existing_path]


@needs_robustbench
@pytest.mark.parametrize("layout", ["trades", "no head bias", "deepmind", "input shortcut"])
def test_layouts_compute_what_robustbenchs_architectures_do(layout, robustbench):
    wide, deepmind, preact = (
        robustbench_zoo._import_robustbench(f"model_zoo.architectures.{name}")
        for name in ("wide_resnet", "dm_wide_resnet", "resnet")
    )
    torch.manual_seed(0)
    model = {
        "trades": lambda: wide.WideResNet(16, 10, 2, sub_block1=True),
        "no head bias": lambda: wide.WideResNet(16, 10, 2, bias_last=False),
        "deepmind": lambda: deepmind.DMWideResNet(10, 16, 2, deepmind.Swish, mean=(0, 0, 0), std=(1, 1, 1)),
        "input shortcut": preact.PreActResNet18,
    }[layout]().eval()
    images = torch.rand(32, 3, 32, 32) * torch.rand(32, 3, 1, 1)
    head = [module for module in model.modules() if isinstance(module, torch.nn.Linear)][-1]
    with torch.no_grad():
        if head.bias is not None:
            head.bias -= model(images).mean(dim=0)  # The prediction now depends on every detail of the network.
        np.savez("data.npz", x_test=images, y_test=model(images).argmax(dim=1))
    torch.save(model.state_dict(), "model.pt")
    arch = "preact-resnet18" if layout == "input shortcut" else "wrn-16-2"
    assert run_quietly(arch=arch, weights="model.pt", dataset="data.npz", attack="clean").accuracy("clean") == 1
