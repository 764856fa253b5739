"""FGSM, PGD, and the margin-loss and transfer variants of PGD."""

from dataclasses import replace
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field
from torch import Tensor

from epsbench.core.attack import Attack, Loss, Proposal, Target, log_odds_loss, margin_loss
from epsbench.core.batch import Batch
from epsbench.core.plugin import format_label
from epsbench.core.roles import Role
from epsbench.core.settings import Count, Positive
from epsbench.core.threats import ALL_NORMS, Threat
from epsbench_attacks.iterative import (
    format_short_steps,
    get_default_step_size,
    run_iterations,
)
from epsbench_attacks.search import Rows, copy_to_device

StepCount = Annotated[int, Field(ge=1, le=1_000_000)]


class Fgsm(Attack):
    """One gradient ascent step of size eps on the cross-entropy (Goodfellow, Shlens and Szegedy, 2015)."""

    name = "fgsm"
    norms = ALL_NORMS
    attacks_misclassified = True

    @property
    def is_single_step(self) -> bool:
        return True

    def propose(self, model: Target, batch: Batch, threat: Threat) -> Tensor:
        # No later step can correct a rounding error, so the gradient is computed on `model.exact`.
        _, gradient = model.exact.gradient(batch.images, log_odds_loss, batch.labels)
        return threat.take_step(batch.images, gradient.nan_to_num_(0), batch.images, 1)


class Pgd(Attack):
    """Projected gradient ascent on the cross-entropy from a random start (Madry et al., 2018). pgd-K has K steps."""

    name = "pgd"
    norms = ALL_NORMS
    loss: ClassVar[Loss] = staticmethod(log_odds_loss)
    should_stop_early: ClassVar[bool] = True

    steps: StepCount = 20
    """Number of steps per restart."""
    restarts: Count = 1
    """Number of random starts. Each attacks only the images that are still classified correctly."""
    step_size: Positive | None = None
    """Step size as a fraction of eps. The default is 1/4, or 2.5/steps (at most 1.25) below ten steps."""

    @property
    def label(self) -> str:
        if self.name != "pgd":
            return super().label
        return format_label(
            f"pgd-{self.steps}",
            {key: value for key, value in self.get_non_default_settings().items() if key != "steps"},
        )

    @property
    def is_single_step(self) -> bool:
        return self.steps == 1

    def passes(self) -> int:
        return self.steps * self.restarts

    def propose(self, model: Target, batch: Batch, threat: Threat) -> Proposal:
        step_size = self.step_size or get_default_step_size(self.steps)

        def update_points(state: Rows, gradient: Tensor, step: int) -> Rows:
            return {"points": threat.take_step(state["points"], gradient, state["images"], step_size)}

        def run_restart(subset: Batch) -> tuple[Proposal, np.ndarray]:
            state = {"points": threat.random_start(subset.images)}
            return run_iterations(
                model, subset, state, self.steps, type(self).loss, update_points, self.should_stop_early
            )

        proposal, is_success = run_restart(batch)
        points, rows = proposal.images, np.flatnonzero(~is_success)
        for _ in range(self.restarts - 1):
            if len(rows) and (model.is_stochastic or not self.should_stop_early):
                # `run_iterations` has verified nothing, and a restart must not replace a misclassified last iterate.
                indices = copy_to_device(rows, points.device)
                rows = rows[model.check_correct(points[indices], batch.labels[indices]).cpu().numpy()]
            if len(rows):
                indices = copy_to_device(rows, points.device)
                restart, is_success = run_restart(batch[indices])
                points[indices], rows = restart.images, rows[~is_success]
        is_short = self.step_size is not None and self.steps * self.step_size < 1
        warnings = (format_short_steps(self.steps, step_size),) if is_short else ()
        return replace(proposal, images=points, doubts=warnings)


class CarliniWagner(Pgd):
    """PGD on the margin loss of Carlini and Wagner (2017), the CW attack of robustness papers."""

    name = "cw"
    loss: ClassVar[Loss] = staticmethod(margin_loss)

    steps: StepCount = 30
    """Number of steps per restart."""


class Transfer(Pgd):
    """PGD without early stopping, generated on each model of the run and scored on every other model."""

    name = "transfer"
    role: ClassVar[Role] = "transfer"
    should_stop_early = False
    attacks_misclassified = True
    trusts_gradients = False
