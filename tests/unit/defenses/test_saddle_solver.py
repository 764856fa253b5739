"""The saddle-point solver against cvxpy, and its argument checks."""

import numpy as np
import pytest
import torch

from epsbench_defenses.saddle import solve_saddle


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 2e-3), ({"scale_by_multiplier": False}, 2e-3), ({"sample": 2, "steps": 6000}, 0.05)],
    ids=["SDS", "Remark 1", "SSDS"],
)
def test_solve_saddle_converges_to_cvxpy_optimum(options, tolerance):
    """Lᵢ = ½‖w − cᵢ‖² + uᵢ·(w − dᵢ) − ½‖uᵢ‖² with ‖uᵢ‖ ≤ r, whose inner maximum is a Huber function."""
    cp = pytest.importorskip("cvxpy")
    rng, radius = np.random.default_rng(0), 0.5
    c, d = rng.normal(size=(4, 2)) / 2, rng.normal(size=(4, 2)) / 2
    w = cp.Variable(2)
    worst_case_loss = sum(
        cp.sum_squares(w - ci) + cp.huber(cp.pos(cp.norm(w - di)), radius) for ci, di in zip(c, d, strict=True)
    )
    value = cp.Problem(cp.Minimize(worst_case_loss / 2)).solve(cp.CLARABEL)
    c, d = torch.tensor(c), torch.tensor(d)
    solution = solve_saddle(
        lambda w, u: ((w - c).square() / 2 + u * (w - d) - u.square() / 2).sum(dim=1),
        lambda u: u.square().sum(dim=1) - radius**2,
        torch.ones(2),
        torch.zeros(4, 2),
        **{"steps": 2000, **options},
    )
    assert solution.weights.tolist() == pytest.approx(w.value, abs=tolerance)
    assert solution.value == pytest.approx(value, abs=2 * tolerance)
    assert solution.perturbations.norm(dim=1).max().item() == pytest.approx(radius, abs=tolerance)


@pytest.mark.parametrize(("name", "value"), [("steps", 0), ("step_length", 0), ("sample", 0), ("decay", 0.5)])
def test_solve_saddle_rejects_invalid_argument_by_name(name, value):
    with pytest.raises(ValueError, match=f"{name}={value} must"):
        solve_saddle(torch.add, torch.neg, torch.zeros(2), torch.zeros(2), **{name: value})
