"""The ascent step that attacks and defenses share, and the search of the attacks with one trajectory per image."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from epsbench.core.attack import Loss, Proposal, Target
from epsbench.core.batch import Batch
from epsbench.core.threats import Threat
from epsbench_attacks.search import Rows, Search, compute_last_iterates, copy_to_device, run_search


def get_default_step_size(steps: int) -> float:
    """Return a step size as a fraction of eps: the usual 1/4, or more if `steps` is too small to cross the ball."""
    return min(1.25, max(0.25, 2.5 / steps))


def format_short_steps(steps: int, step_size: float) -> str:
    """Return the message for steps that cannot reach the boundary of the ball."""
    return (
        f"{steps} × step_size={step_size:.4g} covers only {steps * step_size:.2g} of eps, so the search cannot reach "
        "the boundary of the ball. step_size is a fraction of eps, not a distance in pixels: for steps of 2/255 at "
        "eps=8/255, write step_size=1/4"
    )


def take_ascent_step(threat: Threat, points: Tensor, gradient: Tensor, step_size: float) -> Tensor:
    """Return `points` after one steepest-ascent step of length `step_size` × eps, without projection."""
    return threat.direction(gradient).mul_(step_size * threat.radius).add_(points)


@dataclass(frozen=True, kw_only=True)
class _UntargetedSearch(Search):
    initial_state: Rows
    loss: Loss
    update: Callable[[Rows, Tensor, int], Rows]

    def create_state(self, rows: np.ndarray) -> Rows:
        indices = copy_to_device(rows, self.initial_state["points"].device)
        return {key: value[indices] for key, value in self.initial_state.items()}

    def compute_loss(self, logits: Tensor, *arguments: Tensor) -> Tensor:
        return self.loss(logits, *arguments)

    def take_step(self, state: Rows, gradient: Tensor, step: int) -> Rows:
        return self.update(state, gradient.nan_to_num_(0), step)


def run_iterations(
    model: Target,
    batch: Batch,
    initial_state: Rows,
    step_count: int,
    loss: Loss,
    update: Callable[[Rows, Tensor, int], Rows],
    should_stop_early: bool = True,
) -> tuple[Proposal, np.ndarray]:
    """Apply `update` up to `step_count` times, and return the proposal and a mask of its verified successes.

    `update` is a `Search.take_step`. Its state is `initial_state` with the `images` and `labels` of `batch`. Without
    `should_stop_early`, the proposal holds the last iterates, and none is verified.
    """
    state = initial_state | {"images": batch.images, "labels": batch.labels}
    search = _UntargetedSearch(
        row_count=len(batch), step_count=step_count, initial_state=state, loss=loss, update=update
    )
    success_steps = np.full(len(batch), step_count + 1)
    # A misclassified mean output does not imply misclassified samples, so a stochastic model never stops early.
    if not should_stop_early or model.is_stochastic:
        return Proposal(compute_last_iterates(model, search)), success_steps <= step_count
    examples = torch.empty_like(batch.images)
    for result in run_search(model, search):
        examples[copy_to_device(result.rows, examples.device)] = result.points
        success_steps[result.rows] = np.where(result.is_adversarial, result.steps, step_count + 1)
    robust_counts = len(batch) - np.bincount(success_steps, minlength=step_count)[:step_count].cumsum()
    return Proposal(examples, robust_count_per_step=robust_counts.tolist()), success_steps <= step_count
