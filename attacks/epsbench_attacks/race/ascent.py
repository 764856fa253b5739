"""One stage of `race` as a `Search`: momentum ascent of the targeted margin, under decaying noise and relaxation."""

import math
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from epsbench.core.attack import compute_targeted_margin, log_odds_loss
from epsbench.core.batch import Batch
from epsbench.core.threats import Threat, broadcast_per_image
from epsbench_attacks.race.stages import Stage, Tuning
from epsbench_attacks.search import Rows, Search, copy_to_device

UNTARGETED = -1
"""The target of a trial that attacks all incorrect classes at once."""

_NOISE_WINDOW_COUNT = 4096


@dataclass(frozen=True)
class Trials:
    """The image, the target class and the radius of each row of a stage."""

    image_indices: np.ndarray
    targets: np.ndarray
    radii: np.ndarray


@dataclass(frozen=True, kw_only=True)
class StageSearch(Search):
    stage: Stage
    tuning: Tuning
    batch: Batch
    threat: Threat
    trials: Trials
    start_points: Tensor | None
    """One point for each image of `batch`, or None to start from the center of the feasible set."""
    pixel_scale: Tensor
    """The change of each pixel under a uniform perturbation of norm 1."""
    noise_windows: Tensor
    """Noise samples, which are overlapping windows of one random vector and so cost little to draw."""
    window_indices: Tensor
    """The noise sample of each row at each pair of steps."""

    loss_keys: ClassVar[tuple[str, ...]] = ("labels", "targets")

    @classmethod
    def from_stage(
        cls, stage: Stage, tuning: Tuning, batch: Batch, threat: Threat, trials: Trials, start_points: Tensor | None
    ) -> Self:
        """Return the search of `trials`. It draws all of its noise now, so the batch size does not change a result."""
        images, row_count = batch.images, len(trials.targets)
        pixel_scale, value_count = threat.direction(torch.ones_like(images[:1])).mean(), images[0].numel()
        if threat.is_sparse:  # Noise is then in units of pixel values, and trials start from the image.
            pixel_scale = images.new_ones(())
        has_infeasible_steps = stage.relaxation or (threat.is_sparse and stage.noise)
        noise = images.new_empty(value_count + _NOISE_WINDOW_COUNT).normal_() * pixel_scale
        return cls(
            row_count=row_count,
            step_count=stage.step_count,
            first_feasible_step=math.ceil(tuning.annealing_fraction * stage.step_count) if has_infeasible_steps else 0,
            stage=stage,
            tuning=tuning,
            batch=batch,
            threat=threat,
            trials=trials,
            start_points=start_points,
            pixel_scale=pixel_scale,
            noise_windows=noise.unfold(0, value_count, 1),
            window_indices=torch.randint(_NOISE_WINDOW_COUNT, (row_count, stage.step_count), device=images.device),
        )

    def create_state(self, rows: np.ndarray) -> Rows:
        device = self.batch.images.device
        image_indices = copy_to_device(self.trials.image_indices[rows], device)
        images, radii = self.batch.images[image_indices], copy_to_device(self.trials.radii[rows], device)
        if self.start_points is None and self.threat.is_sparse:
            iterates = images
        elif self.start_points is None:
            # The feasible interval of a pixel near 0 or 1 is asymmetric, and noise should cover all of it.
            half_width = broadcast_per_image(radii * self.pixel_scale)
            iterates = (images + half_width).clamp_max_(1).lerp_((images - half_width).clamp_min_(0), 0.5)
        else:
            iterates = self.start_points[image_indices]
        state = {
            "images": images,
            "labels": self.batch.labels[image_indices],
            "targets": copy_to_device(self.trials.targets[rows], device),
            "radii": radii,
            "window_indices": self.window_indices[copy_to_device(rows, device)],
            "iterates": iterates,
            "momentum": torch.zeros_like(images),
        }
        return state | {"points": self._add_noise(state, iterates, 0)}

    def compute_loss(self, logits: Tensor, *arguments: Tensor) -> Tensor:
        return compute_trial_loss(logits, *arguments)

    def take_step(self, state: Rows, gradient: Tensor, step: int) -> Rows:
        threat = self.threat
        gradient_norms = threat.dual_norm(gradient.nan_to_num_(0, 0, 0)).clamp_min(1e-30)
        momentum = gradient.div_(broadcast_per_image(gradient_norms)).add_(
            state["momentum"], alpha=self.tuning.momentum
        )
        step_size, radii = self.stage.get_step_size(step), self._get_radii(state, step + 1)
        if threat.is_sparse:
            iterates = threat.take_step(state["iterates"], momentum, state["images"], step_size, radii)
        else:
            lengths = broadcast_per_image(step_size * state["radii"])
            moved = torch.addcmul(state["iterates"], threat.direction(momentum), lengths)
            iterates = threat.project(moved, state["images"], radii)
        return {"momentum": momentum, "iterates": iterates, "points": self._add_noise(state, iterates, step + 1)}

    def _get_decay(self, step: int) -> float:
        """Return the factor of the noise and the relaxation at `step`, which falls linearly from 1 to 0."""
        return max(0, 1 - step / (self.tuning.annealing_fraction * self.step_count))

    def _get_radii(self, state: Rows, step: int) -> Tensor:
        return state["radii"] * (1 + self.stage.relaxation * self._get_decay(step))

    def _add_noise(self, state: Rows, iterates: Tensor, step: int) -> Tensor:
        """Return the points of `step`. Two consecutive steps use one noise sample with opposite signs."""
        scale = self.stage.noise * self._get_decay(step) ** 2 * (-1) ** step
        if not scale:
            return iterates
        noise = self.noise_windows[state["window_indices"][:, step // 2]].view_as(iterates)
        if self.threat.is_sparse:  # A projection would remove dense noise, so these points are not candidates.
            return noise.mul_(scale).add_(iterates).clamp_(0, 1)
        points = noise.mul_(broadcast_per_image(scale * state["radii"])).add_(iterates)
        return self.threat.project(points, state["images"], self._get_radii(state, step))


def compute_trial_loss(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Return the targeted margin, or for an untargeted trial the log-odds, which is an upper bound on every margin."""
    targeted = compute_targeted_margin(logits, labels, targets.clamp_min(0))
    return log_odds_loss(logits, labels).where(targets == UNTARGETED, targeted)
