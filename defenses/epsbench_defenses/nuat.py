"""Nuclear-norm adversarial training (NuAT; Sriramanan et al., 2021), with one attack step.

    loss = CE(x) + λ ‖Z(x̃) − Z(x)‖_* / n

Z is the matrix of a batch's n rows of logits, and ‖·‖_* the sum of its singular values. λ grows linearly with the
epoch. The attack starts at a random vertex of the ball of radius ε/2. It ascends CE(x̃), plus the penalty on every
second batch.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from epsbench.core.batch import Batch
from epsbench.core.defense import Defense, FrozenNetwork, Objective, Setup
from epsbench.core.settings import NonNegative
from epsbench_defenses.minimax import Regularized
from epsbench_defenses.searches import GradientFn, HardBall

_POLAR_STEP_COUNT = 30  # Each step multiplies a small singular value by 1.5, so ratios down to 1e-4 converge.


def split_nuclear_norm(matrix: Tensor) -> Tensor:
    """Return one term per row, whose sum is the nuclear norm of `matrix` and has its gradient.

    That gradient is the polar factor U Vᵀ. Newton-Schulz iterations find it, since an SVD synchronizes with the host.
    """
    polar = matrix.detach().double()
    polar = polar / polar.norm().clamp_min(1e-30)
    for _ in range(_POLAR_STEP_COUNT):
        polar = torch.addmm(polar, polar, polar.T @ polar, beta=1.5, alpha=-0.5)
    return (matrix * polar.to(matrix.dtype)).sum(dim=1)


class NuatObjective(Regularized):
    penalty_weight: Tensor
    is_odd_batch: Tensor

    def __init__(self, setup: Setup, beta: float) -> None:
        super().__init__(setup, HardBall(setup.threat, 1, 1.0), False, beta)
        self.register_buffer("penalty_weight", torch.tensor(beta))
        self.register_buffer("is_odd_batch", torch.tensor(False))

    def start_epoch(self, epoch: int) -> None:
        self.penalty_weight.fill_(self.beta * (epoch + 1) / self.setup.epochs)

    def start(self, images: Tensor) -> Tensor:
        noise = self.threat.direction(torch.randn_like(images))
        return noise.mul_(self.threat.radius / 2).add_(images).clamp_(0, 1)

    def ascent(self, model: FrozenNetwork, batch: Batch) -> GradientFn:
        with torch.no_grad():
            clean_logits = model(batch.images)

        def compute_search_losses(logits: Tensor) -> Tensor:
            penalty = self.is_odd_batch * self.penalty_weight * split_nuclear_norm(logits - clean_logits)
            return F.cross_entropy(logits, batch.labels, reduction="none") + penalty

        return lambda points: model.gradient(points, compute_search_losses)[1]

    def compute_logit_losses(self, logits: Tensor, clean_logits: Tensor, labels: Tensor) -> Tensor:
        return self.cross_entropy(clean_logits, labels) + self.penalty_weight * split_nuclear_norm(
            logits - clean_logits
        )

    def update(self, batch: Batch, inputs: Tensor, losses: Tensor) -> None:
        self.is_odd_batch.logical_not_()


class Nuat(Defense):
    """Clean cross-entropy + λ × the nuclear norm of the logits' change, in one step (Sriramanan et al., 2021)."""

    name = "nuat"

    beta: NonNegative = 4.0
    """λ in the last epoch."""

    def objective(self, setup: Setup) -> Objective:
        return NuatObjective(setup, self.beta)

    def passes(self) -> int:
        return 4
