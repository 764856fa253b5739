"""Backward-pass differentiable approximation (Athalye, Carlini and Wagner, 2018)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_PIECEWISE_CONSTANT_OPS = {"round", "floor", "ceil", "trunc", "fix", "sign"}


def substitute_gradient(value: Tensor, surrogate: Tensor) -> Tensor:
    """Return a tensor that equals `value` exactly and has the gradient of `surrogate`."""
    return value.detach() + (surrogate - surrogate.detach())


class StraightThrough(TorchFunctionMode):
    """Inside this context, rounding, detaching and a round trip through NumPy pass gradients as the identity does."""

    def __init__(self, skips_rounding: bool = False) -> None:
        """With `skips_rounding`, rounding is the identity in the forward pass too."""
        super().__init__()
        self._should_skip_rounding = skips_rounding
        self._numpy_source: Tensor | None = None
        """The last tensor that was converted to NumPy. It is reset when a tensor of the same shape is next used."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        if args and isinstance(args[0], Tensor) and args[0].requires_grad:
            if name == "detach":
                return args[0]
            if name in ("numpy", "array"):
                self._numpy_source = args[0]
                return func(args[0].detach(), *args[1:], **(kwargs or {}))
            if name in _PIECEWISE_CONSTANT_OPS and name != "sign" and self._should_skip_rounding:
                return args[0]
            if name in _PIECEWISE_CONSTANT_OPS:
                value = substitute_gradient(getattr(args[0].detach(), name)(*args[1:], **(kwargs or {})), args[0])
                return args[0].copy_(value) if func.__name__.endswith("_") else value
        elif self._numpy_source is not None and args and name != "get" and _is_round_trip(args[0], self._numpy_source):
            # The update is in place, so that the tensor's other uses, such as a skip connection, get the gradient too.
            args[0].add_((self._numpy_source - self._numpy_source.detach()).to(args[0]))
            self._numpy_source = None
        return func(*args, **(kwargs or {}))


def _is_round_trip(value: Any, numpy_source: Tensor) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.shape == numpy_source.shape


class WithSurrogate(nn.Module):
    """Returns the logits of `deployed` with the input gradients of `surrogate`."""

    def __init__(self, deployed: nn.Module, surrogate: nn.Module) -> None:
        super().__init__()
        self.deployed, self.surrogate = deployed, surrogate

    def forward(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            logits = self.deployed(images.clone())
        return substitute_gradient(logits, self.surrogate(images)) if images.requires_grad else logits
