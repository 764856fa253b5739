"""Saddle-point dynamics for convex-concave robust problems: equations 5–14 of arXiv:1910.08623.

    minimize over w   Σᵢ  max over h(uᵢ) ≤ 0  of  Lᵢ(w, uᵢ)

with each Lᵢ strictly convex in w and strictly concave in uᵢ, and h convex. In epigraph form, with t the bound,

    w ← w − α λ Σᵢ ∂w Lᵢ                        t ← t − α (1 − λ)
    λ ← [λ + α (Σᵢ (Lᵢ − vᵢ h(uᵢ)) − t)]₊
    uᵢ ← uᵢ + α (∂u Lᵢ − vᵢ ∂h(uᵢ))             vᵢ ← [vᵢ + α λ h(uᵢ)]₊

w are the weights, uᵢ the perturbations, λ the epigraph multiplier and vᵢ the budget multipliers. The step size is
α = γₖ / ‖T‖, where T is the vector field of all five updates.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class SaddleSolution:
    weights: Tensor
    perturbations: Tensor
    value: float
    """Σ Lᵢ at the returned point."""
    multiplier: float
    """λ, which is 1 at the saddle point."""
    budget_multipliers: Tensor
    residuals: Tensor
    """‖T‖ at each step. It tends to 0 where the problem is smooth and the dynamics are deterministic."""


def solve_saddle(
    losses: Callable[[Tensor, Tensor], Tensor],
    constraint: Callable[[Tensor], Tensor],
    weights: Tensor,
    perturbations: Tensor,
    *,
    steps: int = 10_000,
    step_length: float = 1.0,
    decay: float = 0.6,
    sample: int | None = None,
    scale_by_multiplier: bool = True,
    seed: int = 0,
) -> SaddleSolution:
    """Run saddle-point dynamics (SDS) from `weights` and `perturbations`, or stochastic SDS if `sample` is given.

    `losses(w, u)` and `constraint(u)` return one value per row of u. Step k has the length
    γₖ = `step_length` / k^`decay`, and the convergence theorem requires `decay` in (0.5, 1]. In stochastic SDS, each
    step estimates Σ Lᵢ for w and λ from `sample` newly drawn examples, and still updates every uᵢ.
    `scale_by_multiplier=False` omits λ from the update of v, as the paper's Remark 1 advises. The result is the mean
    of the last fifth of the iterates.
    """
    for name, value in (("steps", steps), ("step_length", step_length), ("sample", sample)):
        if value is not None and value <= 0:
            raise ValueError(f"{name}={value} must be positive")
    if not 0.5 < decay <= 1:
        raise ValueError(f"decay={decay} must lie in (0.5, 1]")
    example_count, averaged_step_count = len(perturbations), math.ceil(steps / 5)
    generator = torch.Generator().manual_seed(seed)
    w, u = (initial.detach().double().clone().requires_grad_() for initial in (weights, perturbations))
    t, multiplier, v = losses(w, u).sum().detach(), w.new_ones(()), w.new_ones(example_count)
    variables = [w.detach(), u.detach(), t, multiplier, v]
    means, residuals = [torch.zeros_like(variable) for variable in variables], w.new_zeros(steps)
    for step_index in range(steps):
        with torch.enable_grad():
            example_losses, constraint_values = losses(w, u), constraint(u)
            sampled_losses = example_losses
            if sample is not None:
                sampled_losses = example_losses[torch.randint(example_count, (sample,), generator=generator)]
            total_loss = example_count * sampled_losses.mean()
            (w_gradient,) = torch.autograd.grad(total_loss, w, retain_graph=True)
            (u_gradient,) = torch.autograd.grad((example_losses - v * constraint_values).sum(), u)
        with torch.no_grad():
            epigraph_violation = total_loss - (v * constraint_values).sum() - t
            v_gradient = multiplier * constraint_values if scale_by_multiplier else constraint_values
            # A vᵢ that is clamped at 0 does not move, so its gradient is excluded from ‖T‖.
            v_gradient = torch.where((v > 0) | (v_gradient > 0), v_gradient, 0)
            vector_field = [-multiplier * w_gradient, u_gradient, multiplier - 1, epigraph_violation, v_gradient]
            residuals[step_index] = torch.stack([component.norm() for component in vector_field]).norm()
            step_size = step_length / (step_index + 1) ** decay / residuals[step_index].clamp_min(1e-300)
            for variable, component in zip(variables, vector_field, strict=True):
                variable.add_(step_size * component)
            multiplier.clamp_min_(0)
            v.clamp_min_(0)
            if step_index >= steps - averaged_step_count:
                means = [mean + variable / averaged_step_count for mean, variable in zip(means, variables, strict=True)]
    mean_w, mean_u, _, mean_multiplier, mean_v = means
    return SaddleSolution(
        weights=mean_w,
        perturbations=mean_u,
        value=losses(mean_w, mean_u).sum().item(),
        multiplier=mean_multiplier.item(),
        budget_multipliers=mean_v,
        residuals=residuals,
    )
