"""The Constraint Relaxation attack (AAAI 2025) in L∞, reimplemented from its description as a baseline for `race`.

Ten cross-entropy steps rank three targets. Each target gets up to five cycles of 30 sign steps of size s·eps on the
margin, where s halves from 0.5. A cycle takes ten steps in the ball of radius (1 + s)·eps and ten at eps, drops the
images whose remaining margin exceeds s, and takes ten more from a noisy point within (1 − s)·eps.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from epsbench import Batch, Threat
from epsbench.core.attack import compute_class_margins, compute_targeted_margin

_BATCH_SIZE = 250
_PHASE_STEP_COUNT = 10
_TARGET_COUNT = 3
_STEP_FRACTIONS = (0.5, 0.25, 0.125, 0.0625, 0.05)
_RESTART_COUNT = 4
_RESTART_MARGIN = -0.05


class _Attack:
    def __init__(self, model: nn.Module, batch: Batch, threat: Threat) -> None:
        self.model, self.batch, self.threat = model, batch, threat
        with torch.no_grad():
            self.is_robust = model(batch.images).argmax(dim=1) == batch.labels

    def run(self) -> None:
        images, labels = self.batch.images, self.batch.labels
        points = self.threat.random_start(images)
        self._run_phase(points, self.is_robust.clone(), None, _STEP_FRACTIONS[0], radius_factor=1)
        with torch.no_grad():
            class_margins = compute_class_margins(self.model(points), labels)
        for targets in class_margins.topk(min(_TARGET_COUNT, class_margins.shape[1] - 1)).indices.T:
            is_selected = self.is_robust.clone()
            for _ in range(1 + _RESTART_COUNT):
                is_selected &= self._run_cycles(is_selected, targets) > _RESTART_MARGIN

    def _run_cycles(self, is_selected: Tensor, targets: Tensor) -> Tensor:
        """Attack `targets` on the selected images from a random start, and return their highest margins."""
        images = self.batch.images
        points, is_active = self.threat.random_start(images), is_selected.clone()
        best_margins = torch.full_like(images[:, 0, 0, 0], -torch.inf)
        for fraction in _STEP_FRACTIONS:
            self._run_phase(points, is_active, targets, fraction, radius_factor=1 + fraction)
            best_margins = best_margins.maximum(self._run_phase(points, is_active, targets, fraction, radius_factor=1))
            is_active &= best_margins > -fraction
            points = images + (1 - fraction) * (points - images) + fraction * self.threat.noise(images)
            best_margins = best_margins.maximum(self._run_phase(points, is_active, targets, fraction, radius_factor=1))
        return best_margins

    def _run_phase(
        self, points: Tensor, is_active: Tensor, targets: Tensor | None, step_fraction: float, radius_factor: float
    ) -> Tensor:
        """Update the active `points` in place, and return their highest losses: cross-entropy without `targets`."""
        best_losses = torch.full_like(points[:, 0, 0, 0], -torch.inf)
        for _ in range(_PHASE_STEP_COUNT):
            for rows in (is_active & self.is_robust).nonzero()[:, 0].split(_BATCH_SIZE):
                if not len(rows):
                    return best_losses
                images, labels = self.batch.images[rows], self.batch.labels[rows]
                radii = images.new_full((len(rows),), radius_factor * self.threat.radius)
                inputs = self.threat.project(points[rows], images, radii).requires_grad_()
                logits = self.model(inputs)
                if targets is None:
                    losses = F.cross_entropy(logits, labels, reduction="none")
                else:
                    losses = compute_targeted_margin(logits, labels, targets[rows])
                (gradient,) = torch.autograd.grad(losses.sum(), inputs)
                if radius_factor == 1:
                    self.is_robust[rows] = logits.argmax(dim=1) == labels
                best_losses[rows] = best_losses[rows].maximum(losses.detach())
                moved = inputs.detach() + step_fraction * self.threat.radius * gradient.sign()
                points[rows] = self.threat.project(moved, images, radii)
        return best_losses


def run_constraint_relaxation(model: nn.Module, batch: Batch, threat: Threat) -> list[int]:
    """Return the indices of the images of `batch` that are robust to the attack."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        attack = _Attack(model, batch, threat)
        attack.run()
    return batch.indices[attack.is_robust].tolist()
