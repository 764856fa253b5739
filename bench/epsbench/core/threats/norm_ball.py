"""The interface that each norm implements, and the L∞ and L2 balls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from fractions import Fraction
from typing import TYPE_CHECKING, ClassVar

from epsbench.core.threats.radius import format_radius

if TYPE_CHECKING:
    from torch import Tensor


def broadcast_per_image(values: Tensor) -> Tensor:
    """Reshape `values` from (n,) to (n, 1, 1, 1), so that it broadcasts against a batch of images."""
    return values.reshape(-1, 1, 1, 1)


class NormBall(ABC):
    """The geometry of one norm's ball around the origin, for batches of shape (n, channels, height, width).

    A ball is stateless: each method that depends on the radius takes it as an argument. `symbol` is the norm's name in
    messages and reports. `absolute_tolerance` is the float32 rounding error in a norm that `Threat.contains` allows.
    """

    symbol: ClassVar[str]
    absolute_tolerance: ClassVar[float]
    is_sparse: ClassVar[bool] = False
    """Whether strong perturbations change few values, so that `compute_direction` alone makes a weak step."""
    is_discrete: ClassVar[bool] = False
    """Whether the radius is a count. Gradient attacks alone then overestimate the worst case."""

    def validate_eps(self, eps: Fraction) -> None:  # noqa: B027
        """Raise a ValueError if `eps` is not a meaningful radius for images in [0, 1]. The default accepts any."""

    def project_points(self, points: Tensor, images: Tensor, radius: float | Tensor) -> Tensor:
        """Return `points` moved into both [0, 1] and the ball around `images`."""
        return self.clip_perturbation(points.clamp(0, 1).sub_(images), radius).add_(images).clamp_(0, 1)

    def take_step(
        self, points: Tensor, gradient: Tensor, images: Tensor, step_size: float, radius: float | Tensor
    ) -> Tensor:
        """Return the iterate that follows `points`, which are in the ball, in an ascent along `gradient`."""
        length = step_size * (radius if isinstance(radius, int | float) else broadcast_per_image(radius))
        return self.project_points(self.compute_direction(gradient).mul_(length).add_(points), images, radius)

    @abstractmethod
    def compute_norm(self, delta: Tensor) -> Tensor:
        """Return the norm of each perturbation in `delta`, with shape (n,)."""

    @abstractmethod
    def compute_dual_norm(self, gradient: Tensor) -> Tensor:
        """Return the maximum of ⟨gradient, delta⟩ over the unit ball for each image, with shape (n,)."""

    @abstractmethod
    def compute_direction(self, gradient: Tensor) -> Tensor:
        """Return the delta in the unit ball that maximizes ⟨gradient, delta⟩. It is zero for a zero `gradient`."""

    @abstractmethod
    def clip_perturbation(self, delta: Tensor, radius: float | Tensor) -> Tensor:
        """Return the Euclidean projection of `delta` onto the ball. A tensor `radius` has one value per image."""

    @abstractmethod
    def sample_noise(self, images: Tensor, radius: float) -> Tensor:
        """Return one uniform sample from the ball per image, with the shape, dtype and device of `images`."""


class LinfBall(NormBall):
    """No value of an image changes by more than the radius."""

    symbol = "L∞"
    absolute_tolerance = 2e-7

    def validate_eps(self, eps: Fraction) -> None:
        if eps >= 1:
            raise ValueError(
                f"eps={format_radius(eps)} must be less than 1 in L∞, since pixels lie in [0, 1]; "
                f"did you mean {format_radius(eps)}/255?"
            )

    def compute_norm(self, delta: Tensor) -> Tensor:
        return delta.abs().amax(dim=(1, 2, 3))

    def compute_dual_norm(self, gradient: Tensor) -> Tensor:
        return gradient.abs().sum(dim=(1, 2, 3))

    def compute_direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def clip_perturbation(self, delta: Tensor, radius: float | Tensor) -> Tensor:
        if isinstance(radius, int | float):
            return delta.clamp(-radius, radius)
        return delta.minimum(broadcast_per_image(radius)).maximum(-broadcast_per_image(radius))

    def sample_noise(self, images: Tensor, radius: float) -> Tensor:
        return images.clone().uniform_(-radius, radius)


_MIN_DIVISOR = 1e-30


class L2Ball(NormBall):
    """The Euclidean length of an image's perturbation is at most the radius."""

    symbol = "L2"
    absolute_tolerance = 1e-5

    def compute_norm(self, delta: Tensor) -> Tensor:
        return delta.square().sum(dim=(1, 2, 3)).sqrt()

    def compute_dual_norm(self, gradient: Tensor) -> Tensor:
        return self.compute_norm(gradient)

    def compute_direction(self, gradient: Tensor) -> Tensor:
        # The square of a gradient of 1e-25 underflows, so its largest entry is scaled to 1 first.
        scaled = gradient / broadcast_per_image(gradient.abs().amax(dim=(1, 2, 3)).clamp_min(_MIN_DIVISOR))
        return scaled / broadcast_per_image(self.compute_norm(scaled).clamp_min(_MIN_DIVISOR))

    def clip_perturbation(self, delta: Tensor, radius: float | Tensor) -> Tensor:
        return delta * broadcast_per_image((radius / self.compute_norm(delta).clamp_min(_MIN_DIVISOR)).clamp_max(1))

    def sample_noise(self, images: Tensor, radius: float) -> Tensor:
        # In d dimensions, the norm of a uniform sample from the unit ball is distributed as Uniform(0, 1) ** (1 / d).
        unit_norms = images.new_empty(len(images)).uniform_() ** (1 / images[0].numel())
        return self.compute_direction(images.clone().normal_()) * broadcast_per_image(radius * unit_norms)
