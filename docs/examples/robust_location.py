"""Estimate the center w of four points, while an adversary adds a linear term with ‖u‖ ≤ 0.5 to each point's loss."""

import torch

from epsbench_defenses.saddle import solve_saddle

points = torch.tensor([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0], [3.0, 3.0]])

solution = solve_saddle(
    losses=lambda w, u: ((w - points).square() / 2 + u * (w - points) - u.square() / 2).sum(dim=1),
    constraint=lambda u: u.square().sum(dim=1) - 0.5**2,
    weights=torch.zeros(2),
    perturbations=torch.zeros(4, 2),
    steps=4000,
)
print(f"w = {solution.weights.numpy().round(2)}, worst-case loss = {solution.value:.2f}")
