"""The exact solution of ARMOR_D's dual problem on one batch (arXiv:2309.03791).

Example i has candidates j, with loss Lᵢⱼ and transport cost cᵢⱼ. With μ = λ + κ and aᵢ = maxⱼ (Lᵢⱼ − μ cᵢⱼ),

    V = min over λ ≥ 0 of  λ r + max over w of (Σ wᵢ aᵢ − μ D(w)).

The derivative in λ is the radius r minus the used budget D(w) + Σ wᵢ cᵢ. It increases with λ, so the optimal λ is
its root, or 0 if it has none.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from epsbench_defenses.armor.divergences import LOG_GAP_BOUNDS, Divergence, bracket_root

_MIN_MU = 1e-12
_MAX_LOG_MU = 25.0


class UnboundedDual(ValueError):
    """The cheapest transport plan exceeds the radius, so the primal problem is infeasible."""


@dataclass(frozen=True)
class Solution:
    """The optimal `value` V, with its dual variables λ (`multiplier`) and ρ (`rho`)."""

    value: Tensor
    multiplier: Tensor
    rho: Tensor
    weights: Tensor
    """∂V/∂L, which has the shape of the losses and sums to 1. Backpropagate through Σ weights × losses."""


@dataclass(frozen=True)
class _InnerSolution:
    """The solutions of the inner maximization, with one row for each value of μ."""

    mu: Tensor
    transport_plan: Tensor
    used_budget: Tensor
    rho: Tensor


def solve(
    losses: Tensor, divergence: Divergence, radius: float, kappa: float = 0.0, costs: Tensor | None = None
) -> Solution:
    """Return the worst case over distributions within `radius`. `losses` and `costs` are (n,) or (n, candidates).

    Raises UnboundedDual if the cheapest candidates cost more than `radius` allows.
    """
    solution = solve_on_device(losses, divergence, radius, kappa, costs)
    if costs is not None and solution.multiplier.isinf():
        raise UnboundedDual(f"every transport plan exceeds radius={radius}; give each example a zero-cost candidate")
    return solution


@torch.no_grad()
def solve_on_device(
    losses: Tensor, divergence: Divergence, radius: float, kappa: float = 0.0, costs: Tensor | None = None
) -> Solution:
    """Run `solve` without host synchronization. If the dual is unbounded, `Solution.multiplier` is infinite."""
    loss_matrix = losses.double().reshape(len(losses), -1)
    cost_matrix = torch.zeros_like(loss_matrix) if costs is None else costs.double().reshape(loss_matrix.shape)
    min_mu = max(kappa, _MIN_MU)

    def solve_inner(search_points: Tensor) -> _InnerSolution:
        """`search_points` are log gaps if `costs` is None, which avoids a nested search, and otherwise log μ."""
        net_losses = loss_matrix if costs is None else loss_matrix - search_points.exp()[:, None, None] * cost_matrix
        values, best_indices = net_losses.max(dim=-1)
        max_value = values.amax(dim=-1, keepdim=True)
        shifted_values = values - max_value
        log_gap = search_points if costs is None else divergence.find_log_gap(shifted_values, search_points)
        weights, log_mu = divergence.compute_weights(shifted_values, log_gap)
        is_best = best_indices[..., None] == torch.arange(loss_matrix.shape[1], device=loss_matrix.device)
        transport_plan = weights[..., None] * is_best
        return _InnerSolution(
            mu=(log_mu if costs is None else search_points).exp(),
            transport_plan=transport_plan,
            used_budget=divergence(weights) + (transport_plan * cost_matrix).sum(dim=(1, 2)),
            rho=max_value[..., 0] + divergence.compute_shifted_rho(shifted_values, log_gap),
        )

    def is_feasible(search_points: Tensor) -> Tensor:
        inner = solve_inner(search_points)
        return (inner.used_budget <= radius) & (inner.mu >= min_mu)

    if costs is None:
        bounds, section_count, iteration_count = LOG_GAP_BOUNDS, 32, 10
    else:
        bounds, section_count, iteration_count = (math.log(min_mu), _MAX_LOG_MU), 16, 9
    low, high = (loss_matrix.new_full((), bound) for bound in bounds)
    endpoints = solve_inner(bracket_root(is_feasible, low, high, section_count, iteration_count))
    # Where the dual is not differentiable, the optimum splits an example between two candidates. The plans of the lower
    # (infeasible) and the upper (feasible) endpoint are mixed so that the used budget equals the radius.
    lower_budget, upper_budget = endpoints.used_budget[0], endpoints.used_budget[1]
    lower_plan, upper_plan = endpoints.transport_plan[0], endpoints.transport_plan[1]
    lower_fraction = torch.where(lower_budget > radius, (radius - upper_budget) / (lower_budget - upper_budget), 0)
    transport_plan = torch.lerp(upper_plan, lower_plan, lower_fraction.nan_to_num(0).clamp(0, 1))
    multiplier = (endpoints.mu[1] - kappa).clamp_min(0)
    value = multiplier * (radius - upper_budget) + (upper_plan * loss_matrix).sum() - kappa * upper_budget
    if costs is not None:
        multiplier = torch.where(upper_budget > radius + 1e-9, torch.inf, multiplier)
    return Solution(value, multiplier, endpoints.rho[1], transport_plan.reshape(losses.shape))
