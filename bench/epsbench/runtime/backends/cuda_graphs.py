"""The `cuda-graphs` backend. Replaying a CUDA graph removes Python and launch overhead from fixed-shape work."""

import gc
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from epsbench.runtime import devices
from epsbench.runtime.backends.base import DEFAULT_BUCKET_COUNT, BackendNotApplicableError, LogitsFunction
from epsbench.runtime.backends.folding import FoldedBackend
from epsbench.runtime.reference import ReferenceModel


class CudaGraphsBackend:
    """Replays the `folded` backend's passes as CUDA graphs."""

    name = "cuda-graphs"
    bucket_count: int | None = DEFAULT_BUCKET_COUNT

    def check_device(self, device: torch.device) -> None:
        if not devices.is_gpu(device):
            raise BackendNotApplicableError(f"it needs a CUDA device, but device={device}")

    def build_function(self, reference: ReferenceModel, probe: Tensor, dtype: torch.dtype) -> LogitsFunction:
        return GraphedModel(FoldedBackend().build_function(reference, probe, dtype))


class GraphRecorder:
    """Warms up and captures operations on one side stream of the current device.

    Autograd runs a backward pass on the stream of its forward pass, so both must be captured on the same stream.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()

    def warm_up[T](self, operation: Callable[[], T]) -> T:
        """Run `operation`, so that it allocates its workspaces and builds its kernels before it is captured."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                return operation()
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def capture_graph(self, operation: Callable[[], Any]) -> Callable[[], None]:
        """Record the kernels of `operation` without running them, and return the function that replays them."""
        graph, was_gc_enabled = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # Destroying another graph during a capture would invalidate the capture.
        try:
            # `torch.cuda.graph` does not restore the current stream after an invalidated capture.
            with torch.cuda.stream(self._stream), torch.cuda.graph(graph, stream=self._stream):
                operation()
        except Exception:
            _reset_generator_capture_state()
            raise
        finally:
            if was_gc_enabled:
                gc.enable()
        return graph.replay


def _reset_generator_capture_state() -> None:
    """Complete a trivial capture. An invalidated one leaves CUDA's generator in capture mode, where draws raise."""
    with suppress(RuntimeError), torch.cuda.stream(torch.cuda.Stream()):
        counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            counter += 1
        finally:
            graph.capture_end()


def reject_host_sync(operation: Callable[[], Any]) -> None:
    """Run `operation`, and raise BackendNotApplicableError if it synchronizes with the host, as no graph can."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the sync debug mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
        try:
            operation()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise BackendNotApplicableError(f"the model fails without host synchronization: {error!r}") from error
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)


class GraphedModel:
    """A frozen model whose forward and input-gradient passes replay graphs, one pair for each batch size."""

    def __init__(self, model: LogitsFunction) -> None:
        self.model = model
        self._graphs: dict[torch.Size, _GraphPair] = {}

    def __call__(self, images: Tensor) -> Tensor:
        if images.shape not in self._graphs:
            self._graphs[images.shape] = _GraphPair(self.model, images)
        return _GraphReplay.apply(images, self._graphs[images.shape])


class _GraphPair:
    """The forward and backward graphs for one batch size, with their static input and output tensors."""

    def __init__(self, model: LogitsFunction, images: Tensor) -> None:
        self.images = images.detach().clone(memory_format=torch.contiguous_format).requires_grad_()
        self.call_id: object = None  # Identifies the call whose activations the static tensors hold.

        def run_forward() -> None:
            self.logits = model(self.images)

        def run_backward() -> None:
            (self.gradient,) = torch.autograd.grad(self.logits, self.images, self.grad_output, retain_graph=True)

        def run_both_passes() -> Tensor:
            logits = model(self.images)
            torch.autograd.grad(logits.sum(), self.images)
            return logits.detach()

        recorder = GraphRecorder()
        with torch.enable_grad():
            # The first run may synchronize, to compile or to select kernels. Only the second one must not.
            self.grad_output = torch.zeros_like(recorder.warm_up(run_both_passes))
            recorder.warm_up(lambda: reject_host_sync(run_both_passes))
            self._replay_forward = recorder.capture_graph(run_forward)
            self.replay_backward = recorder.capture_graph(run_backward)

    def replay_forward(self, images: Tensor, call_id: object) -> None:
        self.images.data.copy_(images)
        self.call_id = call_id
        self._replay_forward()


class _GraphReplay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, graphs: _GraphPair) -> Tensor:
        ctx.graphs, ctx.call_id = graphs, object()
        ctx.save_for_backward(images)
        graphs.replay_forward(images, ctx.call_id)
        return graphs.logits.detach().clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        graphs, (images,) = ctx.graphs, ctx.saved_tensors
        if graphs.call_id is not ctx.call_id:  # A later call has overwritten this call's activations.
            graphs.replay_forward(images, ctx.call_id)
        graphs.grad_output.copy_(grad_outputs[0])
        graphs.replay_backward()
        return graphs.gradient.clone(memory_format=torch.contiguous_format), None
