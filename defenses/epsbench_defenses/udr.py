"""Unified distributional robustness (UDR; Bui et al., 2022): a soft ball whose cost multiplier λ is learned.

    λ ← [λ − lambda_rate × (ε − mean |δ|)]₊      once every `period` batches

In L2, the mean norm of δ replaces the mean absolute value.
"""

import torch
from torch import Tensor

from epsbench.core.settings import Count, NonNegative
from epsbench.core.threats import DENSE_NORMS, Threat
from epsbench_defenses.baselines import Mart, MultiStepDefense, Pgd, Trades
from epsbench_defenses.searches import HardBall, SoftBall


class LearnedSoftBall(SoftBall):
    """A soft ball that learns λ (`price`). `total` sums the mean |δ| over the batches of the current period."""

    total: Tensor
    batches: Tensor

    def __init__(self, threat: Threat, settings: "Udr") -> None:
        super().__init__(threat, settings.steps, settings.resolved_step_size, settings.lambda0)
        self.learning_rate, self.period = settings.lambda_rate, settings.period
        self.register_buffer("total", torch.zeros((), dtype=torch.float64))
        self.register_buffer("batches", torch.zeros((), dtype=torch.long))

    def update(self, images: Tensor, points: Tensor) -> None:
        delta = points - images
        self.total += delta.abs_().mean() if self.threat.norm == "linf" else self.threat.size(delta).mean()
        self.batches += 1
        # The condition is applied as a mask, because a Python branch on a tensor would prevent CUDA graph capture.
        is_period_end = self.batches % self.period == 0
        price_gradient = self.threat.radius - self.total / self.period
        self.price.sub_(is_period_end * price_gradient * self.learning_rate).clamp_min_(0)
        self.total *= ~is_period_end

    def metrics(self) -> dict[str, Tensor]:
        return {"λ": self.price}


class Udr(MultiStepDefense):
    """A mixin that replaces a multi-step defense's hard ball with UDR's soft ball. List it first in the bases."""

    norms = DENSE_NORMS
    stays_in_ball = False

    lambda0: NonNegative = 1.0
    """Initial λ. 1 gives the hard ball, and 0 leaves the perturbation unconstrained."""
    lambda_rate: NonNegative = 0.02
    """Learning rate of λ."""
    period: Count = 10
    """Number of batches between updates of λ."""

    def search(self, threat: Threat) -> HardBall:
        return LearnedSoftBall(threat, self)


class UdrPgd(Udr, Pgd):
    """PGD training in UDR's soft ball (Bui et al., 2022)."""

    name = "udr-pgd"


class UdrTrades(Udr, Trades):
    """TRADES in UDR's soft ball (Bui et al., 2022)."""

    name = "udr-trades"


class UdrMart(Udr, Mart):
    """MART in UDR's soft ball (Bui et al., 2022)."""

    name = "udr-mart"
