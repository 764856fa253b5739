"""The built-in networks, and `ARCHITECTURES`, which maps each name to the function that builds it.

Residual networks have their CIFAR form, with a 3×3 stem and no max-pooling. Their layers are named as in the common
CIFAR implementations, so that those checkpoints load.
"""

import math
import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from epsbench.core.errors import InputError, make_unknown_name_error
from epsbench.models.architectures.preprocessing import Normalized, Shape, add_preprocessing, get_network_shape

# A block factory takes the input channel count, the output channel count and the stride.
type BlockFactory = Callable[[int, int, int], nn.Module]
# Each stage is a pair of its output channel count and its block count.
type Stages = Sequence[tuple[int, int]]

RESNET18_STAGES = [(64, 2), (128, 2), (256, 2), (512, 2)]
_RESNET50_STAGES = [(256, 3), (512, 4), (1024, 6), (2048, 3)]


def get_wide_stages(name: str) -> Stages:
    """Return the stages of wrn-DEPTH-WIDTH[-silu] (Zagoruyko and Komodakis, 2016), or [] for another `name`."""
    match = re.fullmatch(r"wrn-(\d+)-(\d+)(-silu)?", name)
    if match is None:
        return []
    depth, width_factor = int(match[1]), int(match[2])
    if depth < 10 or (depth - 4) % 6 or width_factor < 1:
        raise InputError(f"{name}: the depth must be 10, 16, 22, 28, ... and the width factor at least 1")
    # The product estimates the parameter count.
    if depth > 1000 or 16_128 * (depth - 4) * width_factor**2 > 2e9:
        raise InputError(f"{name} is over the limit of 1,000 layers and 2 billion parameters")
    return [(channel_count * width_factor, (depth - 4) // 6) for channel_count in (16, 32, 64)]


def make_conv(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)


class GlobalAverage(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.mean(dim=(2, 3))


class _ReluModule(nn.Module):
    def apply_activation(self, inputs: Tensor) -> Tensor:
        return inputs.relu_()


class Block(_ReluModule):
    """The block of He et al. (2016): two 3×3 convolutions or a 1-3-1 bottleneck, with BatchNorm after each."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, is_bottleneck: bool = False) -> None:
        super().__init__()
        if is_bottleneck:
            hidden_channels = out_channels // 4
            convolutions = [
                make_conv(in_channels, hidden_channels, 1),
                make_conv(hidden_channels, hidden_channels, 3, stride),
                make_conv(hidden_channels, out_channels, 1),
            ]
        else:
            convolutions = [make_conv(in_channels, out_channels, 3, stride), make_conv(out_channels, out_channels)]
        self.depth = len(convolutions)
        for number, convolution in enumerate(convolutions, 1):
            self.add_module(f"conv{number}", convolution)
            self.add_module(f"bn{number}", nn.BatchNorm2d(convolution.out_channels))
        self.shortcut = nn.Sequential()
        if stride != 1 or in_channels != out_channels:
            self.shortcut.extend([make_conv(in_channels, out_channels, 1, stride), nn.BatchNorm2d(out_channels)])

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = inputs
        for number in range(1, self.depth + 1):
            hidden = getattr(self, f"conv{number}")(self.apply_activation(hidden) if number > 1 else hidden)
            hidden = getattr(self, f"bn{number}")(hidden)
        return self.apply_activation(hidden + self.shortcut(inputs))


class PreActBlock(_ReluModule):
    """The block of He et al. (2016), "Identity mappings", in which BatchNorm and ReLU precede each convolution."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(in_channels), make_conv(in_channels, out_channels, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(out_channels), make_conv(out_channels, out_channels)
        has_projection = stride != 1 or in_channels != out_channels
        self.shortcut = nn.Sequential(make_conv(in_channels, out_channels, 1, stride)) if has_projection else None

    def forward(self, inputs: Tensor) -> Tensor:
        activated = self.apply_activation(self.bn1(inputs))
        shortcut = inputs if self.shortcut is None else self.shortcut(activated)
        return self.conv2(self.apply_activation(self.bn2(self.conv1(activated)))) + shortcut


class SiluBlock(Block):
    def apply_activation(self, inputs: Tensor) -> Tensor:
        return F.silu(inputs)


class SiluPreActBlock(PreActBlock):
    def apply_activation(self, inputs: Tensor) -> Tensor:
        return F.silu(inputs)


_INPLACE_RELU = partial(nn.ReLU, inplace=True)


def build_residual_network(
    shape: Shape,
    class_count: int,
    block: BlockFactory,
    stem_channels: int,
    stages: Stages,
    uses_preactivation: bool,
    activation: Callable[[], nn.Module] = _INPLACE_RELU,
) -> nn.Sequential:
    """Build a stem, `stages` of `block` and a linear head. Each stage after the first halves the resolution."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(conv1=make_conv(shape[0], stem_channels))
    if not uses_preactivation:
        layers.update(bn1=nn.BatchNorm2d(stem_channels), relu=activation())
    in_channels = stem_channels
    for number, (out_channels, block_count) in enumerate(stages, 1):
        layers[f"layer{number}"] = nn.Sequential(
            block(in_channels, out_channels, 1 if number == 1 else 2),
            *(block(out_channels, out_channels, 1) for _ in range(block_count - 1)),
        )
        in_channels = out_channels
    if uses_preactivation:
        layers.update(bn=nn.BatchNorm2d(in_channels), relu=activation())
    layers.update(pool=GlobalAverage(), linear=nn.Linear(in_channels, class_count))
    return nn.Sequential(layers)


class FlattenPixels(nn.Module):
    """Flattens in channels-last order, which needs no copy in that memory format and keeps the gradient in it."""

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.permute(0, 2, 3, 1).flatten(1)


def small_cnn(shape: Shape, class_count: int, activation: Callable[[], nn.Module] = _INPLACE_RELU) -> nn.Module:
    """Build four convolutions and a linear layer, which take 5 million multiply-adds for a 32×32 image."""
    in_channels, height, width = shape
    is_low_resolution = max(height, width) <= 16
    stages = [(16, 1), (32, 2), (32, 1), (64, 2)] if is_low_resolution else [(32, 2), (64, 2), (64, 1), (128, 2)]
    layers: list[nn.Module] = []
    for out_channels, stride in stages:
        layers += _make_conv_block(in_channels, out_channels, stride, activation)
        in_channels, height, width = out_channels, math.ceil(height / stride), math.ceil(width / stride)
    return nn.Sequential(*layers, FlattenPixels(), nn.Linear(in_channels * height * width, class_count))


class Residual(nn.Sequential):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + super().forward(inputs)


def _build_mini_resnet(shape: Shape, class_count: int) -> nn.Module:
    """Build three strided convolutions and two residual ones, which take 11 million multiply-adds for a 32×32 image."""
    in_channels, height, width = shape
    layers: list[nn.Module] = []
    for out_channels, has_residual in (32, False), (64, True), (192, True):
        layers += _make_conv_block(in_channels, out_channels, 2, nn.SiLU)
        if has_residual:
            layers.append(Residual(*_make_conv_block(out_channels, out_channels, 1, nn.SiLU)))
        in_channels, height, width = out_channels, math.ceil(height / 2), math.ceil(width / 2)
    return nn.Sequential(*layers, FlattenPixels(), nn.Linear(in_channels * height * width, class_count))


def _build_vgg19(shape: Shape, class_count: int) -> nn.Module:
    """Build VGG-19 (Simonyan and Zisserman, 2015) with BatchNorm and a single linear layer."""
    in_channels = shape[0]
    layers: list[nn.Module] = []
    for out_channels, conv_count in [(64, 2), (128, 2), (256, 4), (512, 4), (512, 4)]:
        for _ in range(conv_count):
            layers += _make_conv_block(in_channels, out_channels, 1, _INPLACE_RELU)
            in_channels = out_channels
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
    return nn.Sequential(*layers, GlobalAverage(), nn.Linear(in_channels, class_count))


def _make_conv_block(
    in_channels: int, out_channels: int, stride: int, activation: Callable[[], nn.Module]
) -> list[nn.Module]:
    return [make_conv(in_channels, out_channels, 3, stride), nn.BatchNorm2d(out_channels), activation()]


# A builder takes the image shape and the class count.
type Builder = Callable[[Shape, int], nn.Module]


def _make_resnet_builder(name: str) -> Builder:
    """Return the builder of the residual network `name`, whose suffix -silu selects SiLU in place of ReLU."""
    uses_silu, wide_stages = name.endswith("-silu"), get_wide_stages(name)
    uses_preactivation, stages = name.startswith(("preact", "wrn")), wide_stages or RESNET18_STAGES
    block: BlockFactory = SiluBlock if uses_silu else Block
    if uses_preactivation:
        block = SiluPreActBlock if uses_silu else PreActBlock
    elif name.startswith("resnet50"):
        block, stages = partial(SiluBlock if uses_silu else Block, is_bottleneck=True), _RESNET50_STAGES
    return partial(
        build_residual_network,
        block=block,
        stem_channels=16 if wide_stages else 64,
        stages=stages,
        uses_preactivation=uses_preactivation,
        activation=nn.SiLU if uses_silu else _INPLACE_RELU,
    )


ARCHITECTURES: dict[str, Builder] = {
    "small-cnn": small_cnn,
    "small-cnn-silu": partial(small_cnn, activation=nn.SiLU),
    "mini-resnet": _build_mini_resnet,
    "vgg19": _build_vgg19,
    **{
        name + suffix: _make_resnet_builder(name + suffix)
        for name in ("resnet18", "resnet50", "preact-resnet18", "wrn-28-10", "wrn-34-10")
        for suffix in ("", "-silu")
    },
}


def get_model_builder(name: str) -> Builder:
    if get_wide_stages(name):
        return _make_resnet_builder(name)
    if name not in ARCHITECTURES:
        raise make_unknown_name_error("architecture", name, ARCHITECTURES)
    return ARCHITECTURES[name]


def build_model(name: str, shape: Shape, class_count: int, image_size: int | None = None) -> Normalized:
    """Build the architecture `name` in the form that epsbench trains and stores, with mean 0 and std 1."""
    network = get_model_builder(name)(get_network_shape(shape, image_size), class_count)
    return add_preprocessing(network, [0.0] * shape[0], [1.0] * shape[0], image_size)
