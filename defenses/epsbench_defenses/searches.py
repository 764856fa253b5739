"""Inner searches, which maximize a loss over the perturbation δ of each training image.

`steps` is the number of ascent steps, and `step_size` is a fraction of eps.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from epsbench.core.threats import Threat, broadcast_per_image
from epsbench_attacks.iterative import format_short_steps, take_ascent_step

type GradientFn = Callable[[Tensor], Tensor]


def check_step_size(steps: int, step_size: float | None) -> None:
    """Raise ValueError if `steps` × `step_size` is below 1/4, as it is when `step_size` is given in pixel units."""
    if step_size is not None and steps * step_size < 0.25:
        raise ValueError(format_short_steps(steps, step_size))


class HardBall(nn.Module):
    """Steepest ascent, projected onto the ball after every step. Transport inside the ball has zero cost."""

    def __init__(self, threat: Threat, steps: int, step_size: float) -> None:
        super().__init__()
        self.threat, self.steps, self.step_size = threat, steps, step_size

    def forward(self, compute_gradient: GradientFn, start: Tensor, images: Tensor) -> Tensor:
        points = start
        for _ in range(self.steps):
            points = self.step(points, compute_gradient(points), images)
        return points

    def step(self, points: Tensor, gradient: Tensor, images: Tensor) -> Tensor:
        """Return the iterate that follows `points`, given the loss's `gradient` there and the clean `images`."""
        return self.threat.take_step(points, gradient, images, self.step_size)

    def update(self, images: Tensor, points: Tensor) -> None:
        """Update the search's state from the final `points` of a batch."""

    def metrics(self) -> dict[str, Tensor]:
        return {}


class Transport(HardBall):
    """The base class of searches with a transport cost in place of the ball. `price` is the cost's multiplier."""

    price: Tensor

    def __init__(self, threat: Threat, steps: int, step_size: float, price: float = 1.0) -> None:
        super().__init__(threat, steps, step_size)
        self.register_buffer("price", torch.tensor(price, dtype=torch.float64))

    def compute_cost(self, delta: Tensor) -> Tensor:
        """Return the transport cost of each perturbation in `delta`."""
        raise NotImplementedError

    def project_to_zero_cost(self, delta: Tensor) -> Tensor:
        """Return the zero-cost perturbations that are nearest to `delta`."""
        raise NotImplementedError


class SoftBall(Transport):
    """UDR's cost ‖e(δ)‖₂² / 2τ, where the excess e(δ) is the part of δ outside the ball and τ is the step length.

    Each ascent step is followed by δ ← δ − λ e(δ), where λ is `price`, so λ = 1 gives the hard ball. If `lagged` is
    true, e is evaluated before the ascent step.
    """

    def __init__(self, threat: Threat, steps: int, step_size: float, price: float = 1.0, lagged: bool = False) -> None:
        super().__init__(threat, steps, step_size, price)
        self.is_lagged = lagged

    def step(self, points: Tensor, gradient: Tensor, images: Tensor) -> Tensor:
        next_points = take_ascent_step(self.threat, points, gradient, self.step_size).clamp_(0, 1)
        delta = (points if self.is_lagged else next_points) - images
        excess = delta.sub_(self.project_to_zero_cost(delta))
        # With λ > 1 the penalty step would overshoot the ball's boundary, and could diverge.
        return next_points.addcmul_(excess, self.price.clamp_max(1).float(), value=-1).clamp_(0, 1)

    def compute_cost(self, delta: Tensor) -> Tensor:
        excess = delta - self.project_to_zero_cost(delta)
        return excess.square().sum(dim=(1, 2, 3)) / (2 * self.step_size * self.threat.radius)

    def project_to_zero_cost(self, delta: Tensor) -> Tensor:
        return self.threat.clip(delta)


class NormPower(Transport):
    """The cost ‖δ‖_m^q, with m = `norm` and q = `power`. Each step is steepest ascent on loss − price × cost."""

    def __init__(self, threat: Threat, steps: int, step_size: float, norm: float, power: float) -> None:
        super().__init__(threat, steps, step_size)
        self.norm, self.power = norm, power

    def step(self, points: Tensor, gradient: Tensor, images: Tensor) -> Tensor:
        delta = (points - images).requires_grad_()
        with torch.enable_grad():
            (cost_gradient,) = torch.autograd.grad(self.compute_cost(delta).sum(), delta)
        total_gradient = gradient - broadcast_per_image(self.price.float()) * cost_gradient
        return take_ascent_step(self.threat, points, total_gradient, self.step_size).clamp_(0, 1)

    def compute_cost(self, delta: Tensor) -> Tensor:
        return torch.linalg.vector_norm(delta, self.norm, dim=(1, 2, 3)) ** self.power

    def project_to_zero_cost(self, delta: Tensor) -> Tensor:
        return torch.zeros_like(delta)
