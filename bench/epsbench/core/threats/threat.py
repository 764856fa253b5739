"""`Threat`, and the table of norms. To add a norm, subclass `NormBall` and list it in `NORM_BALLS` and `Norm`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from epsbench.core.settings import Settings
from epsbench.core.threats.norm_ball import L2Ball, LinfBall, NormBall
from epsbench.core.threats.radius import Radius, format_radius
from epsbench.core.threats.sparse_balls import L0Ball, L1Ball

if TYPE_CHECKING:
    from torch import Tensor

NORM_BALLS: dict[str, type[NormBall]] = {"linf": LinfBall, "l2": L2Ball, "l1": L1Ball, "l0": L0Ball}
ALL_NORMS = tuple(NORM_BALLS)
DENSE_NORMS = tuple(name for name, ball in NORM_BALLS.items() if not ball.is_sparse)
Norm = Annotated[Literal["linf", "l2", "l1", "l0"], BeforeValidator(lambda name: str(name).lower())]
_RELATIVE_TOLERANCE = 1e-5


class Threat(Settings):
    """The perturbations whose `norm` is at most `eps`, in the units of images in [0, 1].

    Tensors are batches of shape (n, channels, height, width). An optional `radius` argument has shape (n,), and
    replaces `eps` with one value per image.
    """

    norm: Norm = "linf"
    eps: Radius

    @model_validator(mode="after")
    def _validate_eps(self) -> Self:
        self._ball.validate_eps(self.eps)
        return self

    def __str__(self) -> str:
        return f"{self._ball.symbol} {format_radius(self.eps)}"

    @property
    def _ball(self) -> NormBall:
        # Not cached, since `model_copy(update=...)` would copy the cached value.
        return NORM_BALLS[self.norm]()

    @property
    def radius(self) -> float:
        return float(self.eps)

    @property
    def is_sparse(self) -> bool:
        return self._ball.is_sparse

    @property
    def is_discrete(self) -> bool:
        return self._ball.is_discrete

    def size(self, delta: Tensor) -> Tensor:
        """Return the norm of each perturbation in `delta`."""
        return self._ball.compute_norm(delta)

    def dual_norm(self, gradient: Tensor) -> Tensor:
        """Return the largest increase, within the unit ball, of a linear function with this `gradient`."""
        return self._ball.compute_dual_norm(gradient)

    def direction(self, gradient: Tensor) -> Tensor:
        """Return the unit-norm direction of steepest ascent for `gradient`."""
        return self._ball.compute_direction(gradient)

    def clip(self, delta: Tensor, radius: Tensor | None = None) -> Tensor:
        """Return the perturbation inside the ball that is nearest to `delta`."""
        return self._ball.clip_perturbation(delta, self.radius if radius is None else radius)

    def project(self, points: Tensor, images: Tensor, radius: Tensor | None = None) -> Tensor:
        """Return `points` moved into [0, 1] and the ball around `images`. Except in L2, it is the nearest point."""
        return self._ball.project_points(points, images, self.radius if radius is None else radius)

    def take_step(
        self, points: Tensor, gradient: Tensor, images: Tensor, step_size: float, radius: Tensor | None = None
    ) -> Tensor:
        """Return the next iterate of an ascent from `points` inside the ball. `step_size` is a fraction of eps."""
        return self._ball.take_step(points, gradient, images, step_size, self.radius if radius is None else radius)

    def noise(self, images: Tensor) -> Tensor:
        """Return one perturbation per image, sampled uniformly from the ball."""
        return self._ball.sample_noise(images, self.radius)

    def random_start(self, images: Tensor) -> Tensor:
        """Return `images` plus uniform noise from the ball, clamped to [0, 1]."""
        return self.noise(images).add_(images).clamp_(0, 1)

    def contains(self, points: Tensor, images: Tensor, radius: Tensor | None = None) -> Tensor:
        """Return a mask of the `points` that are finite, in [0, 1] and in the ball, up to float32 rounding."""
        max_norm = (self.radius if radius is None else radius) * (1 + _RELATIVE_TOLERANCE)
        is_in_range = (points.amin(dim=(1, 2, 3)) >= 0) & (points.amax(dim=(1, 2, 3)) <= 1)
        return is_in_range & (self.size(points - images) <= max_norm + self._ball.absolute_tolerance)
