"""timm and RobustBench models load with their own weights and preprocessing."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch
from model_support import CLEAN_ARGS
from PIL import Image
from torch import nn

from epsbench.core.optional_imports import import_optional
from epsbench.models.architectures import get_model_builder
from support import get_usage_error, run_json, run_quietly, write_file


@pytest.mark.parametrize(("class_count", "channel_count"), [(10, 3), (1, 3), (3, 1)])
def test_fine_tuned_timm_model_gets_head_and_stem_from_checkpoint(class_count, channel_count):
    torch.manual_seed(0)
    model = import_optional("timm").create_model("resnet10t", num_classes=class_count, in_chans=channel_count).eval()
    images = torch.rand(12, channel_count, 16, 16)
    with torch.no_grad():
        model.fc.bias -= model((images - 0.5) / 0.25).mean(dim=0)
        logits = model((images - 0.5) / 0.25)
    np.savez("data.npz", x_test=images, y_test=logits.argmax(dim=1) if class_count > 1 else logits > 0)
    torch.save(model.state_dict(), "model.pt")
    options = {"model": "timm:resnet10t", "weights": "model.pt", "mean": 0.5, "std": 0.25}
    assert run_quietly(dataset="data.npz", attack="clean", **options).accuracy("clean") == 1


def test_timm_model_uses_its_normalization_transform_and_class_order():
    timm = import_optional("timm")
    torch.manual_seed(0)
    model = timm.create_model("resnet10t").eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    pixels = np.random.default_rng(0).integers(0, 256, (4, 6, 8, 3), dtype=np.uint8)
    images = [Image.fromarray(array).resize((260, 200)) for array in pixels]
    with torch.no_grad():
        logits = model(torch.stack([transform(image) for image in images]))
        model.fc.bias -= logits.mean(dim=0)  # Centered logits make the prediction sensitive to the preprocessing.
        predicted = (logits - logits.mean(dim=0)).argmax(dim=1).tolist()
    torch.save(model.state_dict(), "weights.pt")
    for index, (image, label) in enumerate(zip(images, predicted, strict=True)):
        class_directory = Path("images", timm.data.ImageNetInfo().index_to_label_name(label))
        class_directory.mkdir(parents=True, exist_ok=True)
        image.save(class_directory / f"{index}.png")
    assert (
        run_json("--model", "timm:resnet10t", "--weights", "weights.pt", "--dataset", "images", *CLEAN_ARGS)["cells"][
            0
        ]["accuracy"]
        == 1
    )


def test_timm_model_with_fixed_input_size_resizes_arrays():
    torch.manual_seed(0)
    model, images = import_optional("timm").create_model("test_vit").eval(), torch.rand(6, 3, 16, 16)
    with torch.no_grad():
        inputs = (nn.functional.interpolate(images, 160, mode="bilinear") - 0.5) / 0.5
        model.head.bias -= model(inputs).mean(dim=0)
        np.savez("data.npz", x_test=images, y_test=model(inputs).argmax(dim=1))
    torch.save(model.state_dict(), "model.pt")
    assert (
        run_quietly(model="timm:test_vit", weights="model.pt", dataset="data.npz", attack="clean").accuracy("clean")
        == 1
    )


def test_robustbench_model_loads_from_model_directory():
    if not importlib.util.find_spec("robustbench"):
        pytest.skip("needs the robustbench extra")
    np.savez("data.npz", x_test=np.random.default_rng(0).random((4, 3, 32, 32)), y_test=np.arange(4))
    path = write_file("models/cifar10/Linf/Wong2020Fast.pt", "<html>Virus scan warning</html>")
    arguments = ["--model", "robustbench:Wong2020Fast", "--dataset", "data.npz", "--attack", "fgsm"]
    assert "Wong2020Fast.pt is a web page" in get_usage_error("run", *arguments)
    torch.save(
        get_model_builder("preact-resnet18")((3, 32, 32), 10).state_dict(), path, _use_new_zipfile_serialization=False
    )
    assert [cell["model"] for cell in run_json(*arguments)["cells"]] == ["Wong2020Fast"] * 2
    assert "did you mean Wong2020Fast" in get_usage_error("run", "--model", "robustbench:Wong2020fast")
