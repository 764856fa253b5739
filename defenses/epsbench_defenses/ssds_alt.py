"""SSDS-p with alternating updates: the perturbation u is updated first, and the weights w then train on the new u.

In the order of arXiv:1910.08623, the weights train on a perturbation that is one epoch old, and learn to infer the
label from it.

    u ← memory × u + noise
    u ← Π(u + α × direction(∂L/∂u))
    w ← w − lr ∂w        at x + u

The projection Π enforces the budget, so there is no budget multiplier v. λ is fixed at its saddle-point value, 1.
"""

from typing import Literal

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from epsbench.core.attack import log_odds_loss
from epsbench.core.batch import Batch
from epsbench.core.defense import Defense, Network, Objective, Setup
from epsbench.core.settings import NonNegative, Positive, UnitInterval
from epsbench_defenses.ssds import PersistentPerturbation


class SsdsAltObjective(PersistentPerturbation):
    alpha: Tensor

    def __init__(self, setup: Setup, settings: "SsdsAlt") -> None:
        super().__init__(setup)
        self.settings = settings
        self.register_buffer("alpha", torch.tensor(settings.step_size))

    def start_epoch(self, epoch: int) -> None:
        super().start_epoch(epoch)
        self.alpha.fill_(self.settings.step_size * self.settings.step_decay**epoch)
        if self.settings.reset_every and epoch % self.settings.reset_every == 0:
            self.u.zero_()

    def perturb(self, net: Network, batch: Batch) -> Tensor:
        threat, settings, images = self.threat, self.settings, batch.images
        points = batch.augment(self.u.index_select(0, batch.indices)).mul_(settings.memory).add_(images)
        if settings.noise:
            points.add_(threat.noise(images), alpha=settings.noise)
        points = threat.project(points, images)
        logits, gradient = net.frozen(settings.batchnorm == "train").gradient(points, log_odds_loss, batch.labels)
        if settings.rule == "steepest":
            step = threat.direction(gradient).mul_(self.alpha * threat.radius)
        else:
            # The cross-entropy's gradient is the log-odds gradient times 1 − p_y.
            error_probability = log_odds_loss(logits, batch.labels).sigmoid()
            step = gradient.mul_(self.alpha * error_probability.view(-1, 1, 1, 1))
        return threat.project(step.add_(points), images)

    def update(self, batch: Batch, inputs: Tensor, losses: Tensor) -> None:
        self.u.index_copy_(0, batch.indices, self.threat.clip(batch.restore(inputs - batch.images)))


class SsdsAlt(Defense):
    """SSDS-p with the perturbation updated before the weights: two passes per step."""

    name = "ssds-alt"

    rule: Literal["steepest", "gradient"] = "steepest"
    """Step along the gradient's sign (its direction in L2), or along the gradient itself, as the paper does."""
    step_size: Positive = 2.0
    """α: a fraction of eps if rule=steepest, and a factor on the gradient if rule=gradient."""
    step_decay: UnitInterval = 1.0
    """Factor that multiplies α after each epoch."""
    memory: UnitInterval = 1.0
    """Fraction of the previous epoch's perturbation that is kept."""
    noise: NonNegative = 0.0
    """Radius of the uniform noise added before the step, as a multiple of eps."""
    reset_every: NonNegativeInt = 0
    """Number of epochs between resets of all perturbations to zero. 0 disables resets."""
    batchnorm: Literal["eval", "train"] = "eval"
    """BatchNorm mode of the attack's gradient. Neither mode updates the running statistics."""

    def objective(self, setup: Setup) -> Objective:
        return SsdsAltObjective(setup, self)

    def passes(self) -> int:
        return 2
