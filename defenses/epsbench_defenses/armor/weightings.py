"""ARMOR's example weights as modules, which work in any training loop:

weighting = ExactWeighting(Alpha(6), radius=0.5)
(weighting(losses) * losses).sum().backward()
weighting.step()
"""

import torch
from torch import Tensor, nn

from epsbench_defenses.armor.divergences import Alpha, Divergence
from epsbench_defenses.armor.exact import solve_on_device

_MIN_MU = 1e-6


class Weighting(nn.Module):
    """A call maps per-example losses to weights that carry no gradient. `step` then updates the dual variables."""

    duals: Tensor
    """The dual variables (λ, ρ)."""

    def __init__(self, divergence: Divergence, radius: float, kappa: float = 0.0, rho0: float = 0.0) -> None:
        super().__init__()
        self.divergence, self.radius, self.kappa = divergence, radius, kappa
        self.register_buffer("duals", torch.tensor([1.0, rho0], dtype=torch.float64))

    @property
    def mu(self) -> Tensor:
        """μ = λ + κ, the multiplier on the divergence and on the transport cost."""
        return (self.duals[0] + self.kappa).clamp_min(_MIN_MU)

    def step(self) -> None:
        raise NotImplementedError


class ExactWeighting(Weighting):
    """Solves the dual problem on every batch. If `costs` is given, each example needs a zero-cost candidate."""

    def forward(self, losses: Tensor, costs: Tensor | None = None) -> Tensor:
        self._solution = solve_on_device(losses.detach(), self.divergence, self.radius, self.kappa, costs)
        return self._solution.weights.to(losses.dtype)

    def step(self) -> None:
        self.duals.copy_(torch.stack([self._solution.multiplier, self._solution.rho]))


class LearnedWeighting(Weighting):
    """Takes one AdamW step on the dual variables per batch, with learning rate `rate`, as the authors do on CIFAR-10.

        ∂/∂λ = r − D(w) − Σ wᵢ cᵢ        ∂/∂ρ = 1 − Σ wᵢ

    Only the α-divergence learns ρ. For KL it has a closed form. For Rényi it must exceed every loss, so it is solved.
    """

    moments: Tensor
    steps: Tensor

    def __init__(
        self, divergence: Divergence, radius: float, kappa: float = 0.0, rho0: float = 0.0, rate: float = 4e-6
    ) -> None:
        super().__init__(divergence, radius, kappa, rho0)
        self.learning_rate = rate
        self.register_buffer("moments", torch.zeros(2, 2, dtype=torch.float64))
        self.register_buffer("steps", torch.zeros((), dtype=torch.float64))

    @torch.no_grad()
    def forward(self, losses: Tensor, costs: Tensor | None = None) -> Tensor:
        if costs is None:
            costs = torch.zeros_like(losses)
        values = losses.double() - self.mu * costs
        self._solved_rho = None
        if isinstance(self.divergence, Alpha):
            weights = self.divergence.compute_unnormalized_weights(values, self.mu, self.duals[1])
        else:
            shifted_values = values - values.max()
            log_gap = self.divergence.find_log_gap(shifted_values, self.mu.log())
            weights, _ = self.divergence.compute_weights(shifted_values, log_gap)
            self._solved_rho = values.max() + self.divergence.compute_shifted_rho(shifted_values, log_gap)
        used_budget = self.divergence(weights) + (weights * costs).sum()
        self._dual_gradient = torch.stack([self.radius - used_budget, 1 - weights.sum()])
        return weights.to(losses.dtype)

    def step(self) -> None:
        # This is AdamW with torch's defaults. Its state is in buffers, so that `.to()` and `state_dict()` include it.
        self.steps += 1
        first_moment = self.moments[0].lerp_(self._dual_gradient, 0.1) / (1 - 0.9**self.steps)
        second_moment = self.moments[1].lerp_(self._dual_gradient.square(), 0.001) / (1 - 0.999**self.steps)
        self.duals.mul_(1 - 0.01 * self.learning_rate).sub_(
            self.learning_rate * first_moment / (second_moment.sqrt() + 1e-8)
        )
        self.duals[0].clamp_min_(0)
        if self._solved_rho is not None:
            self.duals[1].copy_(self._solved_rho)
