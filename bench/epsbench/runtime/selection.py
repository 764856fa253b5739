"""Decides which backends and dtypes to try for a model, a device and a job, and builds and checks each."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from epsbench.core.errors import InputError
from epsbench.runtime import devices
from epsbench.runtime.agreement import AgreementChecker, compute_probe_outputs
from epsbench.runtime.backends.base import (
    DEFAULT_BUCKET_COUNT,
    Backend,
    BackendNotApplicableError,
    BackendOption,
    LogitsFunction,
    ReferenceBackend,
)
from epsbench.runtime.backends.compilation import CompileBackend
from epsbench.runtime.backends.cuda_graphs import CudaGraphsBackend
from epsbench.runtime.backends.folding import FoldedBackend
from epsbench.runtime.backends.loss_scaling import LossScaledFunction
from epsbench.runtime.devices import prefers_bfloat16
from epsbench.runtime.fallback import FallbackFunction, Implementation
from epsbench.runtime.reference import ReferenceModel
from epsbench.runtime.state import RuntimeState

BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (ReferenceBackend(), FoldedBackend(), CudaGraphsBackend(), CompileBackend())
}

# The set-up costs on a GPU. They are estimates, and have not been measured.
_MIN_GRAPH_PASS_COUNT = 2000
_MIN_COMPILE_PASS_COUNT = 10**6
# Four compilations of a minute each are repaid if they save a fifth of this time.
_MIN_COMPILE_JOB_SECONDS = 1200
_MIN_COMPILE_SPEEDUP = 1.1


def check_backend_device(backend: BackendOption, device: torch.device) -> None:
    """Raise InputError if `backend` is forced and cannot run on `device`."""
    try:
        if backend != "auto":
            BACKENDS[backend].check_device(device)
    except BackendNotApplicableError as error:
        raise InputError(f"cannot use backend={backend}: {error}") from None


def get_reduced_dtype(device: torch.device, image_shape: tuple[int, ...]) -> torch.dtype | None:
    """Return the 16-bit dtype in which attacks run on `device`, or None if they run in float32."""
    if devices.is_gpu(device):
        return torch.float16
    return torch.bfloat16 if prefers_bfloat16(device, image_shape) else None


@dataclass(frozen=True)
class SelectedFunctions:
    fastest: FallbackFunction
    exact: FallbackFunction
    """The fastest function that is as precise as the reference model on this device."""
    float32: FallbackFunction


class BackendSelector:
    """Builds functions that agree with `reference` on the images in `probe`.

    `pass_count` estimates the forward passes that they will run, and is None if that is unknown. On a CPU it is
    ignored and nothing is timed, so the selection is deterministic.
    """

    def __init__(
        self,
        reference: ReferenceModel,
        probe: Tensor,
        state: RuntimeState,
        backend: BackendOption = "auto",
        pass_count: int | None = None,
    ) -> None:
        self._reference, self._probe, self._state = reference, probe, state
        self._backend, self._pass_count = backend, pass_count
        self._checker, self._is_gpu = AgreementChecker(reference, probe), devices.is_gpu(probe.device)

    def select_functions(self) -> SelectedFunctions:
        """Raise InputError if the backend is forced and does not apply."""
        float32 = self._make_fallback_function([torch.float32])
        dtype = self._choose_reduced_dtype()
        # Reading `implementation` builds a function. Next to float16, the float32 one is built on its first call.
        if dtype != torch.float16 and float32.implementation.backend_name == ReferenceBackend.name:
            dtype = None
        if dtype is None:
            return SelectedFunctions(float32, float32, float32)
        fastest = self._make_fallback_function([dtype, torch.float32])
        if fastest.implementation.dtype == torch.float32:
            return SelectedFunctions(fastest, fastest, fastest)
        # On CUDA, float16 is as precise as the TF32 in which the reference model's convolutions run.
        return SelectedFunctions(fastest, fastest if dtype == torch.float16 else float32, float32)

    def _choose_reduced_dtype(self) -> torch.dtype | None:
        reference = self._reference
        if reference.has_probability_outputs or reference.is_stochastic or self._backend == ReferenceBackend.name:
            return None
        # Such a model's stored CPU results were computed in float32, and `auto` must reproduce them.
        if self._backend == "auto" and not self._is_gpu and not reference.returns_tensor:
            return None
        return get_reduced_dtype(self._probe.device, self._probe.shape[1:])

    def _make_fallback_function(self, dtypes: Iterable[torch.dtype]) -> FallbackFunction:
        implementations = [Implementation(name, dtype) for dtype in dtypes for name in self._list_backend_names()]
        if self._backend == "auto":
            implementations.append(Implementation(ReferenceBackend.name, torch.float32))
        return FallbackFunction(implementations, self._build_candidate, self._reference, self._state.used_backends)

    def _list_backend_names(self) -> list[str]:
        """Return the forced backend, or else those whose set-up the job may repay, from the fastest to the slowest."""
        if self._backend != "auto":
            return [self._backend]
        names = [FoldedBackend.name]
        if self._is_gpu and (self._pass_count is None or self._pass_count >= _MIN_GRAPH_PASS_COUNT):
            names.insert(0, CudaGraphsBackend.name)
        if self._is_gpu and (self._pass_count or 0) >= _MIN_COMPILE_PASS_COUNT:
            names.insert(0, CompileBackend.name)
        return names

    def _build_candidate(self, implementation: Implementation) -> LogitsFunction:
        if self._backend == "auto" and implementation.backend_name == CompileBackend.name:
            return self._compile_if_faster(implementation)
        return self.build_function(implementation)

    def _compile_if_faster(self, implementation: Implementation) -> LogitsFunction:
        """Compile if the job is long enough, and return the function if it is faster than `cuda-graphs`."""
        uncompiled = Implementation(CudaGraphsBackend.name, implementation.dtype)
        uncompiled_rate = self._measure_rate(self.build_function(uncompiled))
        job_seconds = (self._pass_count or 0) / uncompiled_rate
        if job_seconds < _MIN_COMPILE_JOB_SECONDS:
            raise BackendNotApplicableError(f"about {job_seconds:.0f} s of work would not repay the compilation")
        function = self.build_function(implementation)
        speedup = self._measure_rate(function) / uncompiled_rate
        if speedup < _MIN_COMPILE_SPEEDUP:
            raise BackendNotApplicableError(f"its speedup over {uncompiled.backend_name} is only {speedup:.2f}")
        return function

    def _measure_rate(self, function: LogitsFunction) -> float:
        """Return the input gradients per second of `function` on a full micro-batch."""
        images = self._probe[:1].repeat(self._state.batcher.batch_size, 1, 1, 1)
        return len(images) / devices.measure_seconds(lambda: compute_probe_outputs(function, images), images.device)

    def build_function(self, implementation: Implementation) -> LogitsFunction:
        """Return the function of `implementation`. Raise if it does not apply, or disagrees with the reference."""
        backend, dtype, reference = BACKENDS[implementation.backend_name], implementation.dtype, self._reference
        if isinstance(backend, ReferenceBackend):
            return backend.build_function(reference, self._probe, dtype)
        backend.check_device(self._probe.device)
        if reference.is_stochastic:
            raise BackendNotApplicableError("the model is stochastic, so its outputs cannot be compared")
        if backend.bucket_count and reference.is_batch_dependent:
            raise BackendNotApplicableError("the model's predictions depend on the batch, which cannot be padded")
        function = backend.build_function(reference, self._probe, dtype)
        if backend.bucket_count:
            function = self._check_each_batch_size(function, dtype)
        if backend.bucket_count or (self._is_gpu and not reference.is_batch_dependent):
            function = self._state.batcher.add_bucketing(function, backend.bucket_count or DEFAULT_BUCKET_COUNT)
        function = self._add_loss_scaling(function, dtype)
        self._checker.check_function(function, dtype)
        return function

    def _add_loss_scaling(self, function: LogitsFunction, dtype: torch.dtype) -> LogitsFunction:
        return LossScaledFunction(function, self._state.overflow_flag) if dtype == torch.float16 else function

    def _check_each_batch_size(self, function: LogitsFunction, dtype: torch.dtype) -> LogitsFunction:
        """Return `function` with a check on the first use of each batch size, for which it builds new kernels.

        The check runs both passes, so an error in building the backward pass also occurs in the forward call.
        """
        checked_sizes: set[int] = set()

        def compute_logits(images: Tensor) -> Tensor:
            if len(images) not in checked_sizes:
                self._checker.check_batch_size(self._add_loss_scaling(function, dtype), dtype, len(images))
                checked_sizes.add(len(images))
            return function(images)

        return compute_logits
