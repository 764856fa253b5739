"""Float16 inference with per-image loss scaling, as a faster replacement for TF32.

CUDA's float32 convolutions run in TF32, which has the same ten mantissa bits as float16 but a wider exponent range. So
each image's gradient is scaled to the middle of float16's range. An overflow sets a flag on the device, which the
evaluator reads once per shard.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from epsbench.core.threats import broadcast_per_image
from epsbench.runtime.backends.base import LogitsFunction
from epsbench.runtime.backends.nested_backward import VectorJacobianProduct, run_with_backward_wrapper

_LOSS_SCALE = 64  # The largest magnitude in each image's gradient with respect to the logits, after scaling.


class OverflowFlag:
    """Accumulates on `device` whether any recorded value was not finite. Only `is_set` synchronizes with the host."""

    def __init__(self, device: torch.device) -> None:
        self._indicator = torch.zeros((), device=device)

    def record_values(self, values: Tensor) -> None:
        # 0 × x is NaN exactly if x is not finite. This launches fewer kernels than `isfinite().all()`.
        self._indicator += values.detach().sum() * 0

    def is_set(self) -> bool:
        return bool(self._indicator.isnan())

    def clear(self) -> None:
        self._indicator.zero_()


@dataclass(frozen=True)
class LossScaledFunction:
    float16_function: LogitsFunction
    overflow_flag: OverflowFlag

    def __call__(self, images: Tensor) -> Tensor:
        if images.requires_grad and torch.is_grad_enabled():
            logits = run_with_backward_wrapper(self.float16_function, images, self._run_scaled_backward)
        else:
            logits = self.float16_function(images)
        self.overflow_flag.record_values(logits)
        return logits

    def _run_scaled_backward(self, compute_vjp: VectorJacobianProduct, grad_output: Tensor) -> Tensor:
        inverse_scale = grad_output.abs().amax(dim=1, keepdim=True).clamp_min(1e-30) / _LOSS_SCALE
        gradient = compute_vjp(grad_output / inverse_scale) * broadcast_per_image(inverse_scale)
        self.overflow_flag.record_values(gradient)
        return gradient
