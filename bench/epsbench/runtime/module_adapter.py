"""Presents an attack's target as an `nn.Module`, for other libraries' attacks."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class TargetModule(nn.Module):
    """Its calls are batched and counted as those of `model` are. It is in eval mode, and `train` changes no output."""

    def __init__(self, model: Callable[[Tensor], Tensor], device: torch.device) -> None:
        super().__init__()
        self._compute_logits = model
        # Libraries read a model's device from its first parameter.
        self.device_marker = nn.Parameter(torch.zeros((), device=device), requires_grad=False)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        if images.requires_grad and torch.is_grad_enabled():
            images = images.view_as(images)
            images.register_hook(Tensor.contiguous)  # Libraries call `view` on gradients.
        return self._compute_logits(images)
