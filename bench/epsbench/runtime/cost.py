"""Counts and times forward and backward passes, and computes input gradients."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from epsbench.core.attack import Loss
from epsbench.core.records import Cost
from epsbench.runtime.devices import get_synchronized_time


@dataclass
class PassCounter:
    """The number of images that have gone through a forward pass and through a backward pass."""

    forward_count: int = 0
    backward_count: int = 0
    gradient_step_count: int = 0
    """The number of backward calls, whatever their batch size. On a GPU, they run one after another."""

    def count_passes(self, logits: Tensor) -> Tensor:
        """Count the forward pass that produced `logits` and each later backward pass through them. Return `logits`."""
        self.forward_count += len(logits)
        if logits.requires_grad:
            logits.register_hook(self._count_backward)
        return logits

    def _count_backward(self, gradient: Tensor) -> None:
        self.backward_count += len(gradient)
        self.gradient_step_count += 1


class CostMeter:
    """Measures the seconds and passes since its construction."""

    def __init__(self, passes: PassCounter, device: torch.device) -> None:
        self.passes, self.device = passes, device
        self._initial_passes, self._start_time = replace(passes), get_synchronized_time(device)

    def get_cost(self) -> Cost:
        return Cost(
            seconds=get_synchronized_time(self.device) - self._start_time,
            forward_passes=self.passes.forward_count - self._initial_passes.forward_count,
            backward_passes=self.passes.backward_count - self._initial_passes.backward_count,
        )


@dataclass(frozen=True)
class CountingModel:
    """Adds pass counting and input gradients to `function`, which maps images to logits. See `epsbench.Target`."""

    function: Callable[[Tensor], Tensor]
    passes: PassCounter

    def __call__(self, images: Tensor) -> Tensor:
        return self.passes.count_passes(self.function(images))

    def gradient(self, images: Tensor, loss: Loss, *arguments: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            inputs = images.detach().requires_grad_()
            logits = self(inputs)
            (gradient,) = torch.autograd.grad(loss(logits, *arguments).sum(), inputs)
        return logits.detach(), gradient.contiguous()

    def gradients(self, images: Tensor, loss: Loss, labels: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            inputs = images.detach().requires_grad_()
            logits = self(inputs)
            gradients = images.new_empty(*targets.shape, *images.shape[1:])
            for column, target in enumerate(targets.T):
                (gradients[:, column],) = torch.autograd.grad(
                    loss(logits, labels, target).sum(), inputs, retain_graph=True
                )
        return logits.detach(), gradients
