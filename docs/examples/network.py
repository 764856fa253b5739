"""A network for `--arch docs/examples/network.py:build`."""

from torch import nn


def build(num_classes: int) -> nn.Module:
    return nn.Sequential(
        nn.LazyConv2d(32, 3, padding=1),
        nn.GELU(),
        nn.Conv2d(32, 64, 3, stride=2, padding=1),
        nn.GELU(),
        nn.Flatten(),
        nn.LazyLinear(num_classes),
    )
