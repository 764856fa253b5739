"""Variants of the built-in architectures, as common implementations define and store them.

A layout is a set of tensor names, so a checkpoint identifies it. The variants of one layout have the same tensor names
and shapes but compute different functions, so only their behavior on data distinguishes them.
"""

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from epsbench.models.architectures.networks import (
    RESNET18_STAGES,
    build_residual_network,
    get_model_builder,
    get_wide_stages,
)
from epsbench.models.architectures.preprocessing import Shape

_ACTIVATIONS = {"ReLU": nn.ReLU, "SiLU": nn.SiLU}
_TRADES_RENAMES = (
    (r"^layer(\d)\.", r"block\1.layer."),
    (r"shortcut\.0", "convShortcut"),
    (r"^bn\.", "bn1."),
    (r"^linear\.", "fc."),
)
_DEEPMIND_RENAMES = (
    (r"^conv1\.", "init_conv."),
    *((rf"^layer{stage + 1}\.", f"layer.{stage}.block.") for stage in range(3)),
    *((rf"\.bn{index + 1}\.", f".batchnorm_{index}.") for index in range(2)),
    *((rf"\.conv{index + 1}\.", f".conv_{index}.") for index in range(2)),
    (r"shortcut\.0", "shortcut"),
    (r"^bn\.", "batchnorm."),
    (r"^linear\.", "logits."),
)


@dataclass(frozen=True)
class Variant:
    arch: str
    activation: Literal["ReLU", "SiLU"] = "ReLU"
    uses_input_shortcut: bool = False
    """Whether a projection shortcut takes the block's input instead of its first activation."""
    has_final_norm: bool = True
    has_head_bias: bool = True
    has_conv_bias: bool = False
    """Whether convolutions have a bias. Such implementations also put the stride on a block's second convolution."""
    uses_asymmetric_padding: bool = False
    """Whether strided convolutions pad only the bottom and right edges, as TensorFlow and JAX do."""
    renames: tuple[tuple[str, str], ...] = ()
    """The regular expression substitutions that convert a built-in tensor name to the checkpoint's name."""
    unused_prefixes: tuple[str, ...] = ()
    """The name prefixes of tensors that the implementation creates but never uses."""

    def get_stored_name(self, name: str) -> str:
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name

    def describe_difference(self, other: "Variant") -> str:
        differences = []
        if self.arch != other.arch:
            differences.append(f"the architecture {self.arch}")
        if self.activation != other.activation:
            differences.append(f"{self.activation} activations")
        if self.uses_input_shortcut != other.uses_input_shortcut:
            source = "input" if self.uses_input_shortcut else "first activation"
            differences.append(f"shortcuts that take the block's {source}")
        return " and ".join(differences)

    @property
    def is_standard(self) -> bool:
        """Whether this is the network that epsbench trains as `arch`, apart from its tensor names."""
        return self == replace(
            _get_standard_variant(self.arch), renames=self.renames, unused_prefixes=self.unused_prefixes
        )

    def build_network(self, shape: Shape, class_count: int) -> nn.Module:
        if self.is_standard:
            return get_model_builder(self.arch)(shape, class_count)
        wide_stages = get_wide_stages(self.arch)
        stem_channels, stages = (16, wide_stages) if wide_stages else (64, RESNET18_STAGES)
        network = build_residual_network(
            shape, class_count, partial(_PreActVariantBlock, self), stem_channels, stages, uses_preactivation=True
        )
        network.conv1 = nn.Conv2d(shape[0], stem_channels, 3, padding=1, bias=self.has_conv_bias)
        network.relu = _ACTIVATIONS[self.activation]()
        if not self.has_final_norm:
            network.bn, network.relu = nn.Identity(), nn.Identity()
        network.linear = nn.Linear(stages[-1][0], class_count, bias=self.has_head_bias)
        return network

    def map_tensor_names(self, shape: Shape) -> dict[str, str]:
        """Return a mapping from each tensor's name in a checkpoint to its built-in name."""
        with torch.device("meta"):
            return {self.get_stored_name(name): name for name in self.build_network(shape, 2).state_dict()}


def _is_preactivation(arch: str) -> bool:
    return arch.startswith(("preact-resnet18", "wrn-"))


def _get_standard_variant(arch: str) -> Variant:
    return Variant(arch, "SiLU" if _is_preactivation(arch) and arch.endswith("-silu") else "ReLU")


def list_layouts(arch: str) -> list[Variant]:
    """Return one variant for each set of tensor names under which `arch` is commonly stored."""
    standard = _get_standard_variant(arch)
    if arch.removesuffix("-silu") == "preact-resnet18":
        return [standard, replace(standard, has_final_norm=False)]
    if get_wide_stages(arch):
        trades = replace(standard, renames=_TRADES_RENAMES, unused_prefixes=("sub_block1.",))
        return [
            standard,
            trades,
            replace(trades, has_head_bias=False),
            replace(standard, renames=((r"^bn\.", "bn1."),), has_conv_bias=True, uses_input_shortcut=True),
            replace(standard, renames=_DEEPMIND_RENAMES, uses_asymmetric_padding=True, activation="SiLU"),
        ]
    return [standard]


def list_alternatives(layout: Variant) -> list[Variant]:
    """Return the other variants that have the tensor names and shapes of `layout`."""
    variants = []
    if layout.arch.startswith("small-cnn"):
        variants = [Variant("small-cnn"), Variant("small-cnn-silu")]
    elif _is_preactivation(layout.arch):
        variants = [
            replace(layout, activation=activation, uses_input_shortcut=uses_input_shortcut)
            for activation in ("ReLU", "SiLU")
            for uses_input_shortcut in (False, True)
        ]
    return [variant for variant in variants if variant != layout]


class _PreActVariantBlock(nn.Module):
    def __init__(self, variant: Variant, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        make_conv = partial(nn.Conv2d, bias=variant.has_conv_bias)
        first_stride, second_stride = (1, stride) if variant.has_conv_bias else (stride, 1)
        # Stored fingerprints hash the names of these two attributes.
        self.projects_input = variant.uses_input_shortcut
        self.pads_after = variant.uses_asymmetric_padding and stride > 1
        self.bn1 = nn.BatchNorm2d(in_channels)
        self.conv1 = make_conv(in_channels, out_channels, 3, first_stride, padding=0 if self.pads_after else 1)
        self.bn2, self.conv2 = nn.BatchNorm2d(out_channels), make_conv(out_channels, out_channels, 3, second_stride, 1)
        self.activation = _ACTIVATIONS[variant.activation]()
        has_projection = stride > 1 or in_channels != out_channels
        self.shortcut = nn.Sequential(make_conv(in_channels, out_channels, 1, stride)) if has_projection else None

    def forward(self, inputs: Tensor) -> Tensor:
        activated = self.activation(self.bn1(inputs))
        projection_input = inputs if self.projects_input else activated
        shortcut = inputs if self.shortcut is None else self.shortcut(projection_input)
        hidden = self.conv1(F.pad(activated, (0, 1, 0, 1)) if self.pads_after else activated)
        return self.conv2(self.activation(self.bn2(hidden))) + shortcut
