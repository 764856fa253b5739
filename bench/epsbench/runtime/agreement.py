"""Compares a backend's logits and input gradients with those of the reference model."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from epsbench.runtime.backends.base import BackendNotApplicableError, LogitsFunction
from epsbench.runtime.cost import CountingModel, PassCounter
from epsbench.runtime.precision import use_ieee_float32
from epsbench.runtime.reference import ReferenceModel


class DisagreementError(Exception):
    """An optimized computation differs from its reference by more than the tolerance."""


def compare_outputs(actual: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor], dtype: torch.dtype) -> None:
    """Raise DisagreementError unless the logits and gradients in `actual`, computed in `dtype`, match `expected`."""
    tolerances = _get_tolerances(dtype, expected[0].device)
    for name, tolerance, value, reference in zip(("logits", "gradients"), tolerances, actual, expected, strict=True):
        error_norm = (reference - value).norm()
        if not error_norm <= tolerance * reference.norm():  # A NaN also fails this comparison.
            if not reference.isfinite().all():
                raise BackendNotApplicableError(f"the reference model's {name} are not finite")
            relative_error = error_norm / reference.norm()
            raise DisagreementError(f"its {name} have relative error {relative_error:.3g}, above {tolerance=}")


def _get_tolerances(dtype: torch.dtype, device: torch.device) -> tuple[float, float]:
    """Return the maximum relative L2 errors of logits and of gradients, which jump where rounding flips a ReLU."""
    if dtype == torch.bfloat16:
        return 0.05, 0.5
    # CUDA's float32 convolutions run in TF32, which is as precise as float16.
    return (5e-3, 0.15) if dtype == torch.float16 or device.type == "cuda" else (1e-4, 0.05)


def compute_probe_outputs(function: LogitsFunction, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits of `images`, and the input gradient of the difference between the first two."""
    return CountingModel(function, PassCounter()).gradient(images, lambda logits: logits[:, 0] - logits[:, 1])


@dataclass(frozen=True)
class AgreementChecker:
    """Checks functions against `reference` on the images in `probe`."""

    reference: ReferenceModel
    probe: Tensor

    @cached_property
    def _expected_outputs(self) -> tuple[Tensor, Tensor]:
        with use_ieee_float32() if self.probe.is_cuda else nullcontext():
            return compute_probe_outputs(self.reference, self.probe)

    def check_function(self, function: LogitsFunction, dtype: torch.dtype) -> None:
        compare_outputs(compute_probe_outputs(function, self.probe), self._expected_outputs, dtype)

    def check_batch_size(self, function: LogitsFunction, dtype: torch.dtype, batch_size: int) -> None:
        """Check `function` on batches of exactly `batch_size` images, which repeat those of the probe."""
        batch_count = -(-len(self.probe) // batch_size)
        rows = torch.arange(batch_count * batch_size, device=self.probe.device) % len(self.probe)
        outputs = [compute_probe_outputs(function, batch) for batch in self.probe[rows].split(batch_size)]
        logits, gradients = map(torch.cat, zip(*outputs, strict=True))
        expected_logits, expected_gradients = self._expected_outputs
        compare_outputs((logits, gradients), (expected_logits[rows], expected_gradients[rows]), dtype)
