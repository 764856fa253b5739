"""Compares the inputs of a model's BatchNorm layers with the running statistics that they recorded in training."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from epsbench.models.inspection.normalization import LayerReached

_MAX_ELEMENTS_PER_BATCH = 2**20


@dataclass(frozen=True)
class Deviation:
    """The distance of one layer's input from its running statistics. Both measures are 0 for equal distributions."""

    total: float
    """The median over channels of √((μ − μ_run)² / σ²_run + ln²(σ / σ_run))."""
    mean_shift: float
    """The root mean square over channels of (μ − μ_run) / σ_run. Contrast, noise and blur barely affect it."""


def list_trained_batchnorms(model: nn.Module) -> list[_BatchNorm]:
    """Return the BatchNorm layers of `model` whose running statistics differ from their initial values."""
    layers = (layer for layer in model.modules() if isinstance(layer, _BatchNorm))
    return [layer for layer in layers if layer.running_mean is not None and layer.running_mean.any()]


def split_batches(images: Tensor) -> tuple[Tensor, ...]:
    """Split `images` into batches of nearly equal size that bound the memory of a forward pass."""
    batch_count = min(len(images) // 4, math.ceil(images.numel() / _MAX_ELEMENTS_PER_BATCH))
    return images.tensor_split(max(1, batch_count))


@torch.no_grad()
def measure_deviations(
    layers: list[_BatchNorm], forward: Callable[[Tensor], Any], images: Tensor, should_stop_early: bool = False
) -> list[Deviation]:
    """Return the deviation of each of `layers` that `forward(images)` calls, in call order.

    With `should_stop_early`, each forward pass ends at the first such layer.
    """
    moments: dict[_BatchNorm, list[tuple[Tensor, Tensor]]] = {}

    def record_moments(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        dimensions = [0, *range(2, inputs[0].ndim)]
        moments.setdefault(layer, []).append((inputs[0].mean(dimensions), inputs[0].square().mean(dimensions)))
        if should_stop_early:
            raise LayerReached

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(record_moments))
        for batch in split_batches(images):
            with suppress(LayerReached):
                forward(batch)
    return [_compute_deviation(layer, batch_moments) for layer, batch_moments in moments.items()]


@contextmanager
def use_batch_statistics(model: nn.Module) -> Iterator[None]:
    """Make the BatchNorm layers of `model` normalize with batch statistics without updating their running ones."""
    layers = [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]
    previous_states = [(layer.training, layer.track_running_stats) for layer in layers]
    for layer in layers:
        layer.training, layer.track_running_stats = True, False
    try:
        yield
    finally:
        for layer, state in zip(layers, previous_states, strict=True):
            layer.training, layer.track_running_stats = state


def _compute_deviation(layer: Any, batch_moments: list[tuple[Tensor, Tensor]]) -> Deviation:
    mean, mean_square = (torch.stack(parts).mean(dim=0) for parts in zip(*batch_moments, strict=True))
    running_variance = layer.running_var + layer.eps
    shift = (mean - layer.running_mean) / running_variance.sqrt()
    variance = (mean_square - mean.square()).clamp_min(0) + layer.eps
    log_std_ratio = (variance / running_variance).log() / 2
    return Deviation(shift.hypot(log_std_ratio).median().item(), shift.square().mean().sqrt().item())
