"""Defines common input normalizations, and measures the one that a model applies internally."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from epsbench.models.architectures.preprocessing import Shape

# The absolute tolerance for a mean or std. Constants that were rounded to three decimals compare as equal.
_TOLERANCE = 2e-3


@dataclass(frozen=True)
class Normalization:
    """The map x → (x − mean) / std, with one value for all channels or one per channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def from_tensors(cls, mean: Tensor, std: Tensor) -> Self:
        return cls(tuple(mean.flatten().tolist()), tuple(std.flatten().tolist()))

    def __str__(self) -> str:
        return f"mean {_format_values(self.mean)} and std {_format_values(self.std)}"

    def format_options(self) -> str:
        return f"--mean {_format_values(self.mean)} --std {_format_values(self.std)}"

    def normalize_images(self, images: Tensor) -> Tensor:
        return (images - _make_channel_tensor(self.mean, images)) / _make_channel_tensor(self.std, images)

    def denormalize_inputs(self, inputs: Tensor) -> Tensor:
        return inputs * _make_channel_tensor(self.std, inputs) + _make_channel_tensor(self.mean, inputs)

    def is_close(self, other: "Normalization") -> bool:
        pairs = (self.mean, other.mean), (self.std, other.std)
        return all((torch.tensor(first) - torch.tensor(second)).abs().max() <= _TOLERANCE for first, second in pairs)


IDENTITY = Normalization((0.0,), (1.0,))
WELL_KNOWN = {
    "the range [−1, 1]": Normalization((0.5,), (0.5,)),
    "the range [0, 255]": Normalization((0.0,), (1 / 255,)),
    "ImageNet's statistics": Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "CIFAR-10's statistics": Normalization((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)),
    "CIFAR-10's per-image statistics": Normalization((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)),
}


class LayerReached(Exception):
    """A forward hook raises this exception to end the forward pass early."""


def measure_own_normalization(model: nn.Module, shape: Shape) -> Normalization | None:
    """Return the normalization that `model` applies before its first convolutional or linear layer, if any.

    `model` must be in eval mode on the CPU. It receives constant images with the values 0.25, 0.5 and 0.75, and the
    mean and std follow from the per-channel values that reach that layer.
    """
    layer_inputs: list[Tensor] = []

    def record_input(_layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs and inputs[0].numel() % (3 * shape[0]) == 0:
            layer_inputs.append(inputs[0].reshape(3, shape[0], -1).float().median(dim=2).values)
        raise LayerReached

    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    with torch.no_grad(), suppress(LayerReached), ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(record_input))
        if layers:
            model(torch.tensor([0.25, 0.5, 0.75]).view(3, 1, 1, 1).repeat(1, *shape))
    if not layer_inputs:
        return None
    low, middle, high = layer_inputs[0]
    std = 0.5 / (high - low)
    mean = 0.5 - middle * std
    is_affine = torch.allclose(middle, (low + high) / 2, atol=1e-3)
    is_normalization = ((mean > 0.01) & (mean < 1) & (std > 0) & (std < 1 + _TOLERANCE)).all()
    return Normalization.from_tensors(mean, std) if is_affine and is_normalization else None


def _make_channel_tensor(values: Sequence[float], images: Tensor) -> Tensor:
    return images.new_tensor(values).view(1, -1, 1, 1)


def _format_values(values: Sequence[float]) -> str:
    texts = [f"{value:.4g}" for value in values]
    return texts[0] if len(set(texts)) == 1 else ",".join(texts)
