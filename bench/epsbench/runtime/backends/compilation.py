"""The `compile` backend. `torch.compile` fuses the normalizations and activations that folding cannot remove."""

import os
import shutil
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from epsbench.runtime import devices
from epsbench.runtime.backends.base import BackendNotApplicableError, LogitsFunction
from epsbench.runtime.backends.cuda_graphs import GraphedModel
from epsbench.runtime.backends.folding import build_portable_copy
from epsbench.runtime.backends.nested_backward import VectorJacobianProduct, run_with_backward_wrapper
from epsbench.runtime.reference import ReferenceModel

COMPILER = "inductor"
# Dynamo counts the compilations of all models, dtypes and bucket sizes in a process against one limit, by default 8.
_RECOMPILE_LIMIT = 4096


class CompileBackend:
    """Compiles a folded copy of the model for each bucket size. On CUDA, the compiled passes replay as graphs."""

    name = "compile"
    bucket_count: int | None = 4

    def check_device(self, device: torch.device) -> None:
        if device.type == "cuda" and not find_spec("triton"):
            raise BackendNotApplicableError("torch.compile needs the package triton on a CUDA device")
        compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
        if device.type == "cpu" and not any(map(shutil.which, compilers)):
            raise BackendNotApplicableError(f"torch.compile needs a C++ compiler on a CPU: {' or '.join(compilers)}")

    def build_function(self, reference: ReferenceModel, probe: Tensor, dtype: torch.dtype) -> LogitsFunction:
        network = build_portable_copy(reference, probe, dtype)
        # With `fullgraph`, a model that cannot be compiled raises, and never runs eagerly under this backend's name.
        compiled_network = torch.compile(network, backend=COMPILER, fullgraph=True, dynamic=False)

        def run_forward(images: Tensor) -> Tensor:
            from torch._dynamo import config, exc

            limits = config.patch(recompile_limit=_RECOMPILE_LIMIT, accumulated_recompile_limit=_RECOMPILE_LIMIT)
            try:
                with limits, _disable_buffer_donation():
                    return reference.compute_logits(compiled_network, images)
            except (exc.Unsupported, exc.UserError) as error:
                summary = str(error).partition("\n")[0]
                raise BackendNotApplicableError(f"the model cannot be compiled as one graph: {summary}") from error

        def compute_logits(images: Tensor) -> Tensor:
            # The forward pass always runs in grad mode, so a call without gradients needs no second compilation.
            return run_with_backward_wrapper(run_forward, images, _run_backward)

        return GraphedModel(compute_logits) if devices.is_gpu(probe.device) else compute_logits


def _run_backward(compute_vjp: VectorJacobianProduct, grad_output: Tensor) -> Tensor:
    with _disable_buffer_donation():
        return compute_vjp(grad_output)


def _disable_buffer_donation() -> AbstractContextManager[Any]:
    """Stop a compiled backward pass from overwriting the saved activations, which `Target.gradients` reuses."""
    from torch._functorch import config

    return config.patch(donated_buffer=False)
