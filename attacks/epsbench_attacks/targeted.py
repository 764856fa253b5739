"""A targeted attack, whose result is the share of the images that are classified as their target."""

import math
from functools import partial
from typing import ClassVar, Literal

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from epsbench.core.attack import Attack, Proposal, Target, log_odds_loss, margin_loss
from epsbench.core.batch import Batch
from epsbench.core.errors import JobError
from epsbench.core.roles import Role
from epsbench.core.threats import ALL_NORMS, Threat, broadcast_per_image
from epsbench_attacks.gradient import StepCount

_SHARPNESS_RANGE = 1, 30


class TargetedPgd(Attack):
    """PGD toward one target class per image, with a decaying step size. It reports its success rate."""

    name = "pgd-targeted"
    role: ClassVar[Role] = "targeted"
    norms = ALL_NORMS
    attacks_misclassified = True

    target: Literal["random", "next", "least-likely"] | NonNegativeInt = "random"
    """A class index; a random other class; the label plus 1; or the other class with the lowest clean logit."""
    steps: StepCount = 100
    """Number of steps."""

    def passes(self) -> int:
        return self.steps + 1

    def propose(self, model: Target, batch: Batch, threat: Threat) -> Proposal:
        model, targets = model.exact, self._choose_targets(model, batch)
        chunks = zip(batch.images.split(model.batch_size), targets.split(model.batch_size), strict=True)
        return Proposal(torch.cat([self._run_search(model, threat, *chunk) for chunk in chunks]), targets=targets)

    def _choose_targets(self, model: Target, batch: Batch) -> Tensor:
        if isinstance(self.target, int):
            if self.target >= model.classes:
                raise JobError(f"{self.name}.target={self.target} must be less than the class count {model.classes}")
            return torch.full_like(batch.labels, self.target)
        if self.target == "least-likely":
            return model.exact(batch.images).scatter(1, batch.labels[:, None], torch.inf).argmin(dim=1)
        offsets = torch.randint_like(batch.labels, 1, model.classes) if self.target == "random" else 1
        return (batch.labels + offsets) % model.classes

    def _run_search(self, model: Target, threat: Threat, images: Tensor, targets: Tensor) -> Tensor:
        """Return the iterates at which the target's logit is furthest above all others."""
        points = best_points = threat.random_start(images)
        best_margins = torch.full_like(images[:, 0, 0, 0], -torch.inf)
        for step in range(self.steps + 1):
            progress = step / self.steps
            # The soft maximum over the other classes starts as the cross-entropy's, and ends near the true maximum.
            sharpness = _SHARPNESS_RANGE[0] * (_SHARPNESS_RANGE[1] / _SHARPNESS_RANGE[0]) ** progress
            logits, gradient = model.gradient(points, partial(_compute_soft_margin, sharpness=sharpness), targets)
            margins = -margin_loss(logits, targets)
            best_points = points.where(broadcast_per_image(margins > best_margins), best_points)
            best_margins = best_margins.fmax(margins)
            step_size = (1 + math.cos(math.pi * progress)) / 2
            points = threat.take_step(points, gradient.nan_to_num_(0), images, step_size)
        return best_points


def _compute_soft_margin(logits: Tensor, targets: Tensor, sharpness: float) -> Tensor:
    return -log_odds_loss(sharpness * logits, targets) / sharpness
