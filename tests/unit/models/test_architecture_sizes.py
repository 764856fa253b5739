"""The built-in architectures match their published definitions."""

import pytest
import torch

from epsbench.models.architectures import get_model_builder


@pytest.mark.parametrize(
    ("arch", "parameter_count"),
    [
        ("resnet18", 11_173_962),
        ("resnet50", 23_520_842),
        ("preact-resnet18", 11_172_170),
        ("vgg19", 20_035_018),
        ("wrn-28-10", 36_479_194),
    ],
)
def test_architecture_has_published_parameter_count(arch, parameter_count):
    with torch.device("meta"):
        model = get_model_builder(arch)((3, 32, 32), 10)
    assert sum(weight.numel() for weight in model.parameters()) == parameter_count
