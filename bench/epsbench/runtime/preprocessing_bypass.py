"""Gives an identity gradient to whatever precedes a model's first layer, such as JPEG compression through PIL."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from epsbench.runtime.straight_through import substitute_gradient

_LAYER_FUNCTIONS = ("conv2d", "linear")


class PreprocessingBypass(TorchFunctionMode):
    """Inside this context, call the model on `images.detach()`. Its output then has a gradient for `images`.

    The input of the first convolution or linear layer is treated as an affine function of `images` in each channel,
    which allows for a normalization. From there on, gradients are recorded even under `torch.no_grad`.
    """

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self._images, self._is_connected = images, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "_set_grad_enabled" or not (self._is_connected or name in _LAYER_FUNCTIONS):
            return func(*args, **(kwargs or {}))
        with torch.enable_grad():
            if not self._is_connected and args and (surrogate := _fit_surrogate(self._images, args[0])) is not None:
                args, self._is_connected = (substitute_gradient(args[0], surrogate), *args[1:]), True
            return func(*args, **(kwargs or {}))


def _fit_surrogate(images: Tensor, inputs: Tensor) -> Tensor | None:
    """Return `images` in the shape and the scale of `inputs`, or None if `inputs` cannot be a form of them."""
    if inputs.ndim == 4 and inputs.shape[:2] == images.shape[:2] and inputs.shape != images.shape:
        images = F.interpolate(images, inputs.shape[2:], mode="bilinear")
    if len(inputs) != len(images) or inputs.numel() != images.numel():
        return None
    centered = images.detach() - images.detach().mean(dim=(2, 3), keepdim=True)
    covariance = (centered * inputs.detach().reshape(images.shape).to(images)).sum(dim=(0, 2, 3), keepdim=True)
    slopes = covariance / centered.square().sum(dim=(0, 2, 3), keepdim=True).clamp_min(1e-12)
    return (images * slopes).reshape(inputs.shape).to(inputs)
