"""Capturing a training step as one CUDA graph, and replaying it."""

import logging
import pickle
import random
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from epsbench.core.errors import format_exception
from epsbench.runtime.backends import cuda_graphs
from epsbench.training.step import TrainStep

log = logging.getLogger(__name__)

WARM_UP_STEP_COUNT = 3


class GraphedTrainStep:
    """Replays all of `train_step`: augmentation, inner search, backward pass, optimizer step and state updates.

    The warm-up steps run eagerly, and so does a batch that is smaller than `recipe.batch_size`. Each phase is captured
    anew. If a capture fails, `capture_error` holds its cause and every later step runs eagerly.
    """

    def __init__(self, train_step: TrainStep) -> None:
        self.train_step = train_step
        self.capture_error: str | None = None
        self._recorder = cuda_graphs.GraphRecorder()
        self._completed_warm_up_count = 0
        self._replay_graph: Callable[[], None] | None = None
        self._phase = train_step.phase

    def __call__(self, *batch_tensors: Tensor) -> None:
        if self._phase != self.train_step.phase:
            self._phase, self._replay_graph = self.train_step.phase, None
            self._completed_warm_up_count = min(self._completed_warm_up_count, WARM_UP_STEP_COUNT - 1)
        if self.capture_error or len(batch_tensors[0]) != self.train_step.recipe.batch_size:
            self.train_step(*batch_tensors)
        elif self._completed_warm_up_count < WARM_UP_STEP_COUNT:
            self._run_warm_up_step(batch_tensors)
        elif replay_graph := self._replay_graph or self._capture_step(batch_tensors):
            self._replay_step(replay_graph, batch_tensors)
        else:
            self.train_step(*batch_tensors)

    def _run_warm_up_step(self, batch_tensors: tuple[Tensor, ...]) -> None:
        self._completed_warm_up_count += 1
        passes = self.train_step.network.passes
        initial_passes, initial_random_state = replace(passes), _get_host_random_state(batch_tensors[0].device)
        self._recorder.warm_up(lambda: self.train_step(*batch_tensors))
        if _get_host_random_state(batch_tensors[0].device) != initial_random_state:
            self._fall_back("the step draws random numbers on the host, which a replay would repeat")
        self._forward_pass_count = passes.forward_count - initial_passes.forward_count
        self._backward_pass_count = passes.backward_count - initial_passes.backward_count

    def _capture_step(self, batch_tensors: tuple[Tensor, ...]) -> Callable[[], None] | None:
        """Return the function that replays a step, or None if the capture fails. A capture changes no tensor."""
        self._static_inputs = [tensor.clone() for tensor in batch_tensors]
        passes = self.train_step.network.passes
        initial_passes = replace(passes)
        try:
            self._replay_graph = self._recorder.capture_graph(lambda: self.train_step(*self._static_inputs))
        except Exception as error:
            self._fall_back(format_exception(error))
        passes.forward_count, passes.backward_count = initial_passes.forward_count, initial_passes.backward_count
        return self._replay_graph

    def _fall_back(self, reason: str) -> None:
        self.capture_error = reason
        log.warning("falling back from a CUDA graph to eager training steps: %s", reason)

    def _replay_step(self, replay_graph: Callable[[], None], batch_tensors: tuple[Tensor, ...]) -> None:
        # A replay runs no Python code, so its pass counts are those of a warm-up step.
        passes = self.train_step.network.passes
        final_counts = (
            passes.forward_count + self._forward_pass_count,
            passes.backward_count + self._backward_pass_count,
        )
        for static_input, tensor in zip(self._static_inputs, batch_tensors, strict=True):
            static_input.copy_(tensor)
        replay_graph()
        passes.forward_count, passes.backward_count = final_counts


def _get_host_random_state(device: torch.device) -> bytes:
    """Return the state of the global generators other than that of `device`."""
    torch_state = None if device.type == "cpu" else torch.get_rng_state().numpy()
    return pickle.dumps((random.getstate(), np.random.get_state(), torch_state))
