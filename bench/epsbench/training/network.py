"""The adapter through which an objective calls the model in training."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from epsbench.core.errors import JobError
from epsbench.models.architectures.preprocessing import Shape
from epsbench.models.inspection.batchnorm_statistics import use_batch_statistics
from epsbench.runtime.backends.folding import ConvBnFolded, run_autocast
from epsbench.runtime.backends.stem import optimize_stem_backward
from epsbench.runtime.cost import CountingModel, PassCounter
from epsbench.training.sharding import SingleProcess


@dataclass(frozen=True)
class _CountingClassifier(CountingModel):
    """Implements `epsbench.core.defense.FrozenNetwork`."""

    feature_function: Callable[[Tensor], tuple[Tensor, ...]]

    def run_with_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits, features = self.feature_function(images)
        return self.passes.count_passes(logits), features


class TrainingModel:
    """Implements `epsbench.Network` with autocast, and counts forward and backward passes in `passes`."""

    def __init__(
        self, model: nn.Module, uses_bfloat16: bool, memory_format: torch.memory_format, processes: SingleProcess
    ) -> None:
        self.model, self.dtype = model, torch.bfloat16 if uses_bfloat16 else torch.float32
        self.memory_format, self.processes = memory_format, processes
        optimize_stem_backward(model)
        self.passes = PassCounter()
        self._folded_model: ConvBnFolded | None = None
        self._live_classifier = self._make_classifier(model)

    def __call__(self, images: Tensor) -> Tensor:
        return self._live_classifier(images)

    def run_with_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self._live_classifier.run_with_features(images)

    def frozen(self, batch_statistics: bool = False) -> _CountingClassifier:
        if batch_statistics:
            return self._make_classifier(self.model, partial(use_batch_statistics, self.model))
        if self._folded_model is None:
            self._folded_model = ConvBnFolded(self.model, self.dtype, False, self.memory_format)
            optimize_stem_backward(self._folded_model)
        self._folded_model.refresh_weights()
        return self._make_classifier(self._folded_model.network)

    def _make_classifier(
        self, model: nn.Module, make_context: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> _CountingClassifier:
        def compute_logits(images: Tensor) -> tuple[Tensor]:
            with make_context():
                logits = run_autocast(model, images, self.dtype)
            if not isinstance(logits, Tensor):
                raise JobError(f"in train mode the model returns a {type(logits).__name__}, not a tensor of logits")
            return (logits,)

        def compute_logits_and_features(images: Tensor) -> tuple[Tensor, Tensor]:
            inputs: list[Tensor] = []
            with _find_head(model).register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
                (logits,) = compute_logits(images)
            return logits, inputs[-1].float()

        return _CountingClassifier(
            lambda images: self.processes.run_sharded(compute_logits, images)[0],
            self.passes,
            partial(self.processes.run_sharded, compute_logits_and_features),
        )


def _find_head(model: nn.Module) -> nn.Linear:
    """Return the last linear layer that `model` defines."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    if not layers:
        raise JobError("run_with_features() returns the input of the last nn.Linear, but the model has none")
    return layers[-1]


def choose_memory_format(model: nn.Module, shape: Shape) -> torch.memory_format:
    """Return channels-last, unless `model`, which is on the CPU, fails with it, as after `Tensor.view`."""
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            candidate = copy.deepcopy(model).to(memory_format=torch.channels_last)
            candidate.eval()(torch.zeros(2, *shape))
    except RuntimeError:
        return torch.contiguous_format
    return torch.channels_last
