"""The L1 and L0 balls, whose extreme points change few values. Their geometry depends on the bounds 0 and 1."""

from __future__ import annotations

import math
from abc import abstractmethod
from fractions import Fraction
from typing import TYPE_CHECKING

from epsbench.core.threats.norm_ball import NormBall, broadcast_per_image
from epsbench.core.threats.radius import format_radius

if TYPE_CHECKING:
    from torch import Tensor


def _as_column(value: float | Tensor) -> float | Tensor:
    return value if isinstance(value, int | float) else value.reshape(-1, 1)


def _compute_room(images: Tensor, direction: Tensor) -> Tensor:
    """Return how far each value of `images` can move in the sign of `direction` within [0, 1]."""
    return (1 - images).where(direction > 0, images)


class SparseBall(NormBall):
    is_sparse = True

    def clip_perturbation(self, delta: Tensor, radius: float | Tensor) -> Tensor:
        return self._project_perturbation(delta, delta.abs(), radius)

    def project_points(self, points: Tensor, images: Tensor, radius: float | Tensor) -> Tensor:
        delta = points - images
        limits = _compute_room(images, delta).minimum(delta.abs())
        return self._project_perturbation(delta, limits, radius).add_(images).clamp_(0, 1)

    @abstractmethod
    def _project_perturbation(self, delta: Tensor, limits: Tensor, radius: float | Tensor) -> Tensor:
        """Return the nearest perturbation to `delta` in the ball whose magnitudes are at most `limits` ≤ |`delta`|."""


class L1Ball(SparseBall):
    """The absolute changes of an image's values sum to at most the radius."""

    symbol = "L1"
    absolute_tolerance = 1e-4

    def compute_norm(self, delta: Tensor) -> Tensor:
        return delta.abs().sum(dim=(1, 2, 3))

    def compute_dual_norm(self, gradient: Tensor) -> Tensor:
        return gradient.abs().amax(dim=(1, 2, 3))

    def compute_direction(self, gradient: Tensor) -> Tensor:
        flat = gradient.flatten(1)
        largest = flat.abs().argmax(dim=1, keepdim=True)
        return flat.new_zeros(flat.shape).scatter_(1, largest, flat.gather(1, largest).sign()).view(gradient.shape)

    def sample_noise(self, images: Tensor, radius: float) -> Tensor:
        # The first d of d + 1 exponential draws, divided by their sum, are uniform in the simplex.
        magnitudes = images.new_empty(len(images), images[0].numel() + 1).exponential_()
        magnitudes = (radius * magnitudes[:, 1:] / magnitudes.sum(dim=1, keepdim=True)).view(images.shape)
        return magnitudes.copysign(images.clone().uniform_(-1, 1))

    def take_step(
        self, points: Tensor, gradient: Tensor, images: Tensor, step_size: float, radius: float | Tensor
    ) -> Tensor:
        """A Frank-Wolfe step: move by the fraction `step_size` toward the point that maximizes the linear model."""
        slopes, order = gradient.flatten(1).abs().sort(dim=1, descending=True)
        # The budget goes to the steepest values first, each up to its bound.
        room = _compute_room(images, gradient).flatten(1).gather(1, order) * (slopes > 0)
        changes = (_as_column(radius) - (room.cumsum(dim=1) - room)).clamp_min_(0).minimum(room)
        vertex = changes.scatter(1, order, changes).view(images.shape).copysign_(gradient).add_(images)
        return points.lerp(vertex, min(1.0, step_size)).clamp_(0, 1)

    def _project_perturbation(self, delta: Tensor, limits: Tensor, radius: float | Tensor) -> Tensor:
        """The result is clamp(|delta| − λ, 0, limits), whose norm is piecewise linear in λ. This finds λ exactly."""
        magnitudes, caps = delta.flatten(1).abs().double(), limits.flatten(1).double()
        value_count = magnitudes.shape[1]
        # As λ falls, a value starts to grow at |delta|, and stops at |delta| − limit.
        knots = magnitudes.repeat(1, 2)
        knots[:, value_count:] -= caps
        knots, order = knots.sort(dim=1, descending=True)
        slopes = (1 - 2 * (order >= value_count).double()).cumsum(dim=1)[:, :-1].clamp_min_(0)
        gains = slopes * -knots.diff(dim=1)
        norms = gains.cumsum(dim=1)
        segment = (norms <= _as_column(radius)).sum(dim=1, keepdim=True).clamp_max_(norms.shape[1] - 1)
        excess = (norms.gather(1, segment) - _as_column(radius)).clamp_min_(0)
        threshold = knots.gather(1, segment + 1) + excess / slopes.gather(1, segment).clamp_min(1)
        projected = (magnitudes - threshold).clamp_min_(0).minimum(caps)
        return projected.to(delta.dtype).view(delta.shape).copysign_(delta)


class L0Ball(SparseBall):
    """At most radius pixels change, each in any of its channels."""

    symbol = "L0"
    absolute_tolerance = 0
    is_discrete = True

    def validate_eps(self, eps: Fraction) -> None:
        if eps.denominator != 1:
            raise ValueError(f"eps={format_radius(eps)} must be an integer in L0, where it is a number of pixels")

    def compute_norm(self, delta: Tensor) -> Tensor:
        return (delta != 0).any(dim=1).sum(dim=(1, 2)).to(delta.dtype)

    def compute_dual_norm(self, gradient: Tensor) -> Tensor:
        return gradient.abs().sum(dim=1).amax(dim=(1, 2))

    def compute_direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign() * _select_pixels(gradient.abs().sum(dim=1), 1)

    def sample_noise(self, images: Tensor, radius: float) -> Tensor:
        return (images.clone().uniform_() - images) * _select_pixels(images[:, 0].clone().uniform_(), radius)

    def take_step(
        self, points: Tensor, gradient: Tensor, images: Tensor, step_size: float, radius: float | Tensor
    ) -> Tensor:
        """Exchange at most the fraction `step_size` of the changed pixels for those that promise a larger gain.

        New pixels go to the best corner of the color cube, and the others move toward theirs by `step_size`.
        """
        step_size, is_changed = min(1.0, step_size), (points != images).any(dim=1)
        corners = (gradient > 0).to(images.dtype).where(gradient != 0, points)
        gains = (gradient * (corners - images)).sum(dim=1)
        kept_count = radius * (1 - step_size) // 1
        is_kept = _select_pixels(gains.masked_fill(~is_changed, -math.inf), kept_count)[:, 0] & is_changed
        is_selected = _select_pixels(gains.masked_fill(is_kept, math.inf), radius)
        moved = (points + (corners - points).clamp(-step_size, step_size)).where(is_changed[:, None], corners)
        return moved.clamp_(0, 1).where(is_selected, images)

    def _project_perturbation(self, delta: Tensor, limits: Tensor, radius: float | Tensor) -> Tensor:
        distance_reductions = (limits * (2 * delta.abs() - limits)).sum(dim=1)
        return limits.copysign(delta) * _select_pixels(distance_reductions, radius)


def _select_pixels(scores: Tensor, count: float | Tensor) -> Tensor:
    """Return a mask with shape (n, 1, height, width) of each image's `count` highest `scores`."""
    order = scores.flatten(1).argsort(dim=1, descending=True)
    ranks = order.scatter(1, order, order.new_ones(order.shape).cumsum(dim=1)).view(scores[:, None].shape)
    return ranks <= (count if isinstance(count, int | float) else broadcast_per_image(count))
