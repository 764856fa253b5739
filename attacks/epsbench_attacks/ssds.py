"""The saddle-point attacks: Algorithm 2 of Esfandiari et al., arXiv:1910.08623.

    v ← [v + α (‖u‖ − ε)]₊
    u ← u + α (∂L/∂u − C₁ v sign(u))        and, for SSDS-p, projected onto the ball

u is the perturbation, v its budget multiplier, α the step size and L the cross-entropy. The defenses of the same
names apply this update to the training set.
"""

import math
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from epsbench.core.attack import Attack, Proposal, Target
from epsbench.core.batch import Batch
from epsbench.core.settings import Count, NonNegative, Positive, Settings
from epsbench.core.threats import Threat, broadcast_per_image
from epsbench_attacks.iterative import run_iterations
from epsbench_attacks.search import Rows


class SsdsSettings(Settings):
    alpha0: Positive = 2.0
    """The initial step size α₀."""
    decay: NonNegative = 0.001
    """The decay rate p of the step size, in α ← α·exp(−k·p)."""
    c1: NonNegative = 0.01
    """The coefficient C₁ of the penalty that shrinks the perturbation."""
    v0: NonNegative = 1.0
    """The initial budget multiplier of each image."""

    def get_step_size(self, completed_count: int) -> float:
        """Return α after `completed_count` iterations of the attack, or epochs of the defense."""
        return self.alpha0 * math.exp(-self.decay * completed_count * (completed_count + 1) / 2)

    def take_step(
        self, threat: Threat, u: Tensor, v: Tensor, gradient: Tensor, alpha: Tensor | float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the updated u, the updated v, and the constraint violation ‖u‖ − ε before the update."""
        violation = threat.size(u) - threat.radius
        next_u = threat.direction(u).mul_(broadcast_per_image(-self.c1 * v)).add_(gradient).mul_(alpha).add_(u)
        return next_u, (v + alpha * violation).clamp_min(0), violation


class SsdsP(SsdsSettings, Attack):
    """The SSDS-p attack: gradient ascent with a Lagrange multiplier on the norm, and projection onto the ball."""

    name = "ssds-p"
    is_projected: ClassVar[bool] = True

    steps: Count = 100
    """Number of iterations. With the default decay, α is 0.014 at iteration 100."""

    def passes(self) -> int:
        return self.steps

    def propose(self, model: Target, batch: Batch, threat: Threat) -> Proposal:
        def update_state(state: Rows, gradient: Tensor, step: int) -> Rows:
            images, alpha = state["images"], self.get_step_size(step)
            u, v, _ = self.take_step(threat, state["points"] - images, state["multipliers"], gradient, alpha)
            points = threat.project(images + u, images) if self.is_projected else (images + u).clamp_(0, 1)
            return {"points": points, "multipliers": v}

        def compute_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(logits, labels, reduction="none")

        # A misclassified point outside the ball is not a success, so the unprojected attack never stops early.
        proposal, _ = run_iterations(
            model,
            batch,
            {"points": batch.images, "multipliers": batch.images.new_full((len(batch),), self.v0)},
            self.steps,
            compute_cross_entropy,
            update_state,
            should_stop_early=self.is_projected,
        )
        return proposal


class Ssds(SsdsP):
    """The SSDS attack, in which only the multiplier enforces the budget. It is scored after projection."""

    name = "ssds"
    is_projected = False
    may_exceed_budget = True
