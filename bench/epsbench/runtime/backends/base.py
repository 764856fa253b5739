"""The backend interface, and the backend that runs the reference model unchanged."""

from collections.abc import Callable
from typing import Literal, Protocol

import torch
from torch import Tensor

from epsbench.runtime.reference import ReferenceModel

type LogitsFunction = Callable[[Tensor], Tensor]
BackendOption = Literal["auto", "reference", "folded", "cuda-graphs", "compile"]

DEFAULT_BUCKET_COUNT = 7


class BackendNotApplicableError(Exception):
    """A backend does not suit the model, the device or the job. This is expected, and does not indicate a bug."""


class Backend(Protocol):
    name: str
    bucket_count: int | None
    """The number of batch sizes that the function is built for, each on its first use, or None if it accepts any."""

    def check_device(self, device: torch.device) -> None:
        """Raise BackendNotApplicableError if the backend cannot run on `device`."""

    def build_function(self, reference: ReferenceModel, probe: Tensor, dtype: torch.dtype) -> LogitsFunction:
        """Return a differentiable function from images to float32 logits, which computes `reference` in `dtype`.

        `probe` is a small batch of images on the model's device. Raise BackendNotApplicableError if the backend does
        not apply to the model. The caller adds bucketing and loss scaling, and checks the function's accuracy.
        """


class ReferenceBackend:
    """Runs the reference model itself. It supports every model, and always computes in float32."""

    name = "reference"
    bucket_count: int | None = None

    def check_device(self, device: torch.device) -> None:
        pass

    def build_function(self, reference: ReferenceModel, probe: Tensor, dtype: torch.dtype) -> LogitsFunction:
        return reference
