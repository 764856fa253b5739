"""Muon (Jordan et al., 2024) for convolution filters, which `torch.optim.Muon` rejects because they are not matrices.

m ← μ m + g,    w ← √outputs · w / ‖w‖ − η · orthogonalize(g + μ m)

Each filter tensor is a matrix with one row per output channel. Its norm is fixed, which replaces weight decay.

That rescaling would change the function of pretrained weights, or of a network without normalization layers. For them,
the norm is free and the step is scaled to the initial weights w₀ instead:

w ← w − η · ‖w₀‖ / √outputs · orthogonalize(g + μ m)
"""

import math

import torch
from torch import Tensor

_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_NEWTON_SCHULZ_STEP_COUNT = 4
_MIN_STEP_SCALE = 0.1  # A layer that is initialized with zeros must still train.


class Muon(torch.optim.Optimizer):
    """Its step causes no host synchronization. The rate η is `rate_ratio` times the `lr` of a group, a tensor."""

    def __init__(
        self, filters: list[Tensor], momentum: float, rate_ratio: float, dtype: torch.dtype, fixes_norms: bool = True
    ) -> None:
        super().__init__(filters, {"lr": torch.zeros(()), "momentum": momentum})
        self.rate_ratio, self.dtype, self.fixes_norms = rate_ratio, dtype, fixes_norms

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                    state["step_scale"] = (weight.norm() / math.sqrt(len(weight))).clamp_min(_MIN_STEP_SCALE)
                buffer = state["momentum_buffer"].mul_(group["momentum"]).add_(weight.grad)
                direction = weight.grad.add(buffer, alpha=group["momentum"]).flatten(1)
                update = orthogonalize_matrix(direction, self.dtype).reshape(weight.shape)
                if self.fixes_norms:
                    weight.mul_(math.sqrt(len(weight)) / weight.norm().clamp_min(1e-12))
                else:
                    update.mul_(state["step_scale"])
                weight.addcmul_(update, group["lr"], value=-self.rate_ratio)


def orthogonalize_matrix(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `matrix` with its singular values moved near 1, by Newton-Schulz iterations in `dtype`."""
    if len(matrix) > matrix.shape[1]:  # The Gram matrix of the shorter side costs less.
        return orthogonalize_matrix(matrix.T, dtype).T
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    iterate = (matrix / matrix.norm().clamp_min(1e-12)).to(dtype)
    for _ in range(_NEWTON_SCHULZ_STEP_COUNT):
        gram = iterate @ iterate.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        iterate = torch.addmm(iterate, polynomial, iterate, beta=linear)
    return iterate.to(matrix.dtype)
