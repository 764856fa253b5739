"""Runs a function's whole backward pass inside a callback, which can change its input, its output or its context."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from epsbench.runtime.backends.base import LogitsFunction

type VectorJacobianProduct = Callable[[Tensor], Tensor]
"""Maps the gradient with respect to the logits to the gradient with respect to the images."""
type BackwardWrapper = Callable[[VectorJacobianProduct, Tensor], Tensor]


def run_with_backward_wrapper(function: LogitsFunction, images: Tensor, wrapper: BackwardWrapper) -> Tensor:
    """Return `function(images)`. Its backward pass, which may be repeated, is `wrapper(compute_vjp, grad_output)`.

    `function` always runs in grad mode, on a tensor that requires grad.
    """
    return _NestedBackward.apply(images, function, wrapper)


class _NestedBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, function: LogitsFunction, wrapper: BackwardWrapper) -> Tensor:
        with torch.enable_grad():
            ctx.inputs, ctx.wrapper = images.detach().requires_grad_(), wrapper
            ctx.logits = function(ctx.inputs)
        return ctx.logits.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None, None]:
        def compute_vjp(grad_output: Tensor) -> Tensor:
            return torch.autograd.grad(ctx.logits, ctx.inputs, grad_output, retain_graph=True)[0]

        return ctx.wrapper(compute_vjp, grad_outputs[0]), None, None
