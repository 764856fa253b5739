"""The model wrapper that every attack runs on."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from epsbench.core.attack import Loss, is_correct
from epsbench.core.seeding import fork_seeded_rng
from epsbench.runtime.backends.base import BackendOption, LogitsFunction, ReferenceBackend
from epsbench.runtime.backends.loss_scaling import OverflowFlag
from epsbench.runtime.batching import MicroBatcher, estimate_batch_size
from epsbench.runtime.cost import CountingModel
from epsbench.runtime.fallback import FallbackFunction
from epsbench.runtime.module_adapter import TargetModule
from epsbench.runtime.precision import use_ieee_float32
from epsbench.runtime.preprocessing_bypass import PreprocessingBypass
from epsbench.runtime.reference import ReferenceModel
from epsbench.runtime.selection import BackendSelector
from epsbench.runtime.state import RuntimeState
from epsbench.runtime.straight_through import StraightThrough

_EOT_DRAW_COUNT = 8  # The calls that are averaged for a stochastic model (expectation over transformation).


@dataclass(frozen=True)
class OptimizedModel:
    """Implements `epsbench.Target`, which documents the members.

    Calls run `function`. The views, such as `exact` and `float32`, are copies that run another function.
    No call synchronizes with the host, apart from the first one of a dtype or a bucket size, which builds its kernels.
    """

    reference_model: ReferenceModel
    function: LogitsFunction
    exact_function: LogitsFunction
    float32_function: LogitsFunction
    state: RuntimeState
    classes: int
    is_stochastic: bool
    draw_count: int = 1
    straight_through_function: LogitsFunction | None = None

    @property
    def batch_size(self) -> int:
        return self.state.batcher.batch_size

    @property
    def backend_name(self) -> str:
        """The backend that runs this view's next call."""
        if isinstance(self.function, FallbackFunction):
            return self.function.implementation.backend_name
        return ReferenceBackend.name

    @property
    def can_overflow(self) -> bool:
        """Whether this view runs in float16, whose results are valid only while `state.overflow_flag` is not set."""
        return isinstance(self.function, FallbackFunction) and self.function.implementation.dtype == torch.float16

    @property
    def exact(self) -> "OptimizedModel":
        return self if self.function is self.exact_function else replace(self, function=self.exact_function)

    @property
    def float32(self) -> "OptimizedModel":
        if self.function is self.float32_function:
            return self
        return replace(self, function=self.float32_function, exact_function=self.float32_function)

    @property
    def reference(self) -> "OptimizedModel":
        def compute_logits(images: Tensor) -> Tensor:
            with use_ieee_float32():
                return (self.straight_through_function or self.reference_model)(images)

        return self._replace_functions(compute_logits)

    @property
    def unoptimized(self) -> "OptimizedModel":
        """The view that runs the reference model, without averaging over draws."""
        return replace(self._replace_functions(self.reference_model), draw_count=1)

    def _replace_functions(self, function: LogitsFunction) -> "OptimizedModel":
        return replace(self, function=function, exact_function=function, float32_function=function)

    def check_correct(self, images: Tensor, labels: Tensor) -> Tensor:
        return is_correct(self.compute_scored_logits(images), labels)

    @torch.no_grad()
    def compute_scored_logits(self, images: Tensor) -> Tensor:
        model = self.unoptimized
        if images.is_cuda and not self.reference_model.is_batch_dependent:
            model = replace(model, function=self.state.batcher.add_bucketing(self.reference_model))
        with use_ieee_float32():
            return model(images)

    def with_eot(self, draws: int) -> "OptimizedModel":
        return replace(self, draw_count=draws)

    def straight_through(self, skips_rounding: bool = False) -> "OptimizedModel":
        def compute_logits(images: Tensor) -> Tensor:
            with StraightThrough(skips_rounding):
                return self.reference_model(images)

        return replace(self._replace_functions(compute_logits), straight_through_function=compute_logits)

    def bypass_preprocessing(self) -> "OptimizedModel":
        def compute_logits(images: Tensor) -> Tensor:
            if not (images.requires_grad and torch.is_grad_enabled()):
                return self.reference_model(images)
            with PreprocessingBypass(images):
                logits = self.reference_model(images.detach())
            return logits + 0 * images[:, :1, 0, 0]  # The gradient is zero, not absent, if no layer was found.

        return replace(self._replace_functions(compute_logits), straight_through_function=compute_logits)

    def as_module(self) -> nn.Module:
        return TargetModule(self.exact, self.state.device)

    def __call__(self, images: Tensor) -> Tensor:
        model = CountingModel(self.function, self.state.passes)
        return self._run_batched(lambda batch: (model(batch),), images)[0]

    def gradient(self, images: Tensor, loss: Loss, *arguments: Tensor) -> tuple[Tensor, Tensor]:
        return self._compute_gradients(CountingModel.gradient, images, loss, *arguments)

    def gradients(self, images: Tensor, loss: Loss, labels: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self._compute_gradients(CountingModel.gradients, images, loss, labels, targets)

    def _compute_gradients(
        self, method: Callable[..., tuple[Tensor, Tensor]], images: Tensor, loss: Loss, *arguments: Tensor
    ) -> tuple[Tensor, Tensor]:
        model = CountingModel(self.function, self.state.passes)
        logits, gradient = self._run_batched(
            lambda batch, *batch_arguments: method(model, batch, loss, *batch_arguments), images, *arguments
        )
        return logits, gradient

    def _run_batched(self, operation: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
        def average_draws(*batch: Tensor) -> tuple[Tensor, ...]:
            draws = [operation(*batch) for _ in range(self.draw_count)]
            if self.draw_count == 1:
                return draws[0]
            return tuple(torch.stack(outputs).mean(dim=0) for outputs in zip(*draws, strict=True))

        return self.state.batcher.run_micro_batches(average_draws, *tensors)


def optimize_model(
    model: nn.Module,
    probe: Tensor,
    batch_size: int | None = None,
    class_count: int | None = None,
    backend: BackendOption = "auto",
    pass_count: int | None = None,
) -> OptimizedModel:
    """Wrap `model` with `backend`, or by default with the fastest that agrees with it on the images in `probe`.

    `model` is modified in place, so it must be the harness's own copy. `batch_size` is estimated if it is None.
    `pass_count` estimates the forward passes that must repay a backend's set-up. Raise InputError if a forced `backend`
    does not apply.
    """
    reference = ReferenceModel(model, probe, class_count)
    with fork_seeded_rng("probe"):
        batcher = MicroBatcher(batch_size or estimate_batch_size(reference, probe), reference.is_batch_dependent)
    state = RuntimeState(batcher, OverflowFlag(probe.device), probe.device)
    functions = BackendSelector(reference, probe, state, backend, pass_count).select_functions()
    return OptimizedModel(
        reference_model=reference,
        function=functions.fastest,
        exact_function=functions.exact,
        float32_function=functions.float32,
        state=state,
        classes=reference.class_count,
        is_stochastic=reference.is_stochastic,
        draw_count=_EOT_DRAW_COUNT if reference.is_stochastic else 1,
    )
