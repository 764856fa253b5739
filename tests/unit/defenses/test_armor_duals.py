"""ARMOR's exact and learned duals against fixed values, limiting cases and cvxpy."""

import math

import numpy as np
import pytest
import torch

from epsbench_defenses.armor import KL, Alpha, ExactWeighting, LearnedWeighting, Renyi, UnboundedDual, solve

LOSSES = torch.tensor([0.1, 0.5, 1, 2, 4], dtype=torch.float64)
LOSS_MATRIX = torch.tensor([[0.2, 1, 1.5], [0.5, 0.9, 2.5], [1, 2, 2.2]], dtype=torch.float64)
COSTS = torch.tensor([[0, 0.1, 0.5]] * 3, dtype=torch.float64)
DIVERGENCES = [KL(), Alpha(2), Renyi(2)]


@pytest.mark.parametrize(
    ("divergence", "radius", "kappa", "value", "multiplier", "rho", "weights"),
    [
        (KL(), 0.1, 0, 2.173565, 3.378259, -1.542520, [0.119644, 0.134683, 0.156168, 0.209965, 0.379540]),
        (KL(), 0.1, 0.1, 2.163565, 3.278259, -1.542520, [0.119644, 0.134683, 0.156168, 0.209965, 0.379540]),
        (KL(), 0.5, 2, 2.072247, 0, 0.072247, [0.074604, 0.091121, 0.117002, 0.192904, 0.524368]),
        (Alpha(2), 0.1, 0, 2.143153, 3.115766, -1.595766, [0.108851, 0.134527, 0.166621, 0.230811, 0.359190]),
        (Alpha(6), 0.5, 0, 2.490147, 0.621921, 0.499999, [0, 0.016919, 0.264162, 0.329075, 0.389844]),
        (Renyi(2), 0.1, 0, 2.265019, 4.237288, 4.383663, [0.127269, 0.133662, 0.143198, 0.170611, 0.425260]),
        (Renyi(1.25), 0.1, 0.1, 2.206100, 3.627296, 5.197937, [0.127012, 0.135592, 0.148365, 0.184444, 0.404588]),
    ],
)
@pytest.mark.parametrize("costs", [None, torch.zeros(5)], ids=["one search", "nested search"])
def test_solve_without_transport_matches_fixed_values(
    divergence, radius, kappa, value, multiplier, rho, weights, costs
):
    solution = solve(LOSSES, divergence, radius, kappa, costs)
    actual = [solution.value.item(), solution.multiplier.item(), solution.rho.item(), *solution.weights.tolist()]
    assert actual == pytest.approx([value, multiplier, rho, *weights], abs=2e-6)


@pytest.mark.parametrize(("divergence", "value"), list(zip(DIVERGENCES, [1.731644, 1.730833, 1.733461], strict=True)))
def test_solve_with_transport_matches_fixed_values(divergence, value):
    solution = solve(LOSS_MATRIX, divergence, 0.2, costs=COSTS)
    assert (solution.value.item(), solution.multiplier.item()) == pytest.approx((value, 4), abs=2e-6)
    assert (solution.weights * LOSS_MATRIX).sum().item() == pytest.approx(value, abs=2e-6), "the plan attains the value"


def solve_primal(losses, costs, divergence, radius, kappa):
    cp = pytest.importorskip("cvxpy")
    plan, example_count = cp.Variable(losses.shape, nonneg=True), len(losses)
    weights = cp.sum(plan, axis=1)
    if isinstance(divergence, KL):
        divergence_value = cp.sum(cp.rel_entr(weights, np.full(example_count, 1 / example_count)))
    else:
        order = divergence.order
        if isinstance(divergence, Alpha):
            numerator = cp.sum(cp.power(example_count * weights, order)) / example_count - 1
        else:
            numerator = cp.log_sum_exp((1 - order) * cp.log(example_count * weights)) - math.log(example_count)
        divergence_value = numerator / (order * (order - 1))
    used_budget = divergence_value + cp.sum(cp.multiply(plan, costs))
    problem = cp.Problem(
        cp.Maximize(cp.sum(cp.multiply(plan, losses)) - kappa * used_budget), [cp.sum(plan) == 1, used_budget <= radius]
    )
    return problem.solve(cp.CLARABEL), weights.value


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("divergence", [KL(), Alpha(1.5), Alpha(4), Renyi(1.5), Renyi(3)], ids=str)
def test_solve_on_random_problems_matches_cvxpy_primal(divergence, seed):
    rng = np.random.default_rng(seed)
    losses, costs = rng.exponential(1.5, (7, 1 + seed % 3)), rng.uniform(0, 0.6, (7, 1 + seed % 3))
    costs[:, 0] = 0
    radius, kappa = rng.uniform(0.02, 0.5), rng.choice([0, 0.3, 3])
    value, weights = solve_primal(losses, costs, divergence, radius, kappa)
    solution = solve(torch.tensor(losses), divergence, radius, kappa, torch.tensor(costs) if seed % 3 else None)
    assert solution.value.item() == pytest.approx(value, abs=1e-5)
    assert solution.weights.sum(dim=1).tolist() == pytest.approx(weights, abs=1e-3)


@pytest.mark.parametrize("divergence", DIVERGENCES, ids=str)
def test_solve_matches_limiting_cases(divergence):
    def compute_value(losses, radius, costs=None):
        return solve(losses, divergence, radius, costs=costs).value.item()

    assert compute_value(LOSS_MATRIX, 0.2e-7, COSTS * 1e-7) == pytest.approx(1.7, abs=1e-3), "transport alone"
    assert compute_value(LOSS_MATRIX, 0.2, COSTS * 1e7) == pytest.approx(
        compute_value(LOSS_MATRIX[:, 0], 0.2), abs=1e-5
    ), "reweighting alone"
    small_radius_value = LOSSES.mean() + math.sqrt(2e-8 * LOSSES.var(correction=0))
    assert compute_value(LOSSES, 1e-8) == pytest.approx(small_radius_value.item(), abs=1e-7), "r → 0"
    assert compute_value(LOSSES, 40) == pytest.approx(4, abs=1e-6), "r → ∞"
    assert compute_value(torch.full((6,), 1.5), 0.3) == pytest.approx(1.5)
    assert compute_value(1000 * LOSSES - 7, 0.1) == pytest.approx(1000 * compute_value(LOSSES, 0.1) - 7)


def test_alpha_divergence_approaches_kl_as_order_approaches_one():
    assert solve(LOSSES, Alpha(1.0001), 0.1).value.item() == pytest.approx(2.173562, abs=2e-6)


@pytest.mark.parametrize("divergence", DIVERGENCES, ids=str)
def test_solve_raises_unbounded_dual_when_all_costs_exceed_radius(divergence):
    with pytest.raises(UnboundedDual):
        solve(LOSSES, divergence, 0.5, costs=torch.full((5,), 12.05))


def test_renyi_weights_are_accurate_with_float32_outlier():
    losses = torch.cat([torch.linspace(0, 1, 99), torch.tensor([40.0])])
    weights = ExactWeighting(Renyi(2.95), 0.2, 0.09)(losses)
    assert weights.sum().item() == pytest.approx(1, abs=1e-6)
    assert Renyi(2.95)(weights.double()).item() == pytest.approx(0.2, abs=1e-5)


def test_learned_duals_match_torch_adamw_on_dual_objective():
    costs, order, radius = torch.tensor([0, 0.1, 0.2, 0.1, 0.3]).double(), 6, 0.5
    weighting = LearnedWeighting(Alpha(order), radius, rho0=-0.35, rate=0.01)
    duals = torch.tensor([1, -0.35], dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.AdamW([duals], 0.01)
    for _ in range(20):
        losses, (multiplier, rho) = LOSSES.clone().requires_grad_(), duals
        slack = ((losses - multiplier * costs - rho) / multiplier).clamp_min(0)
        conjugate = ((order - 1) * slack) ** (order / (order - 1)) / order + 1 / (order * (order - 1))
        optimizer.zero_grad()
        (multiplier * radius + rho + multiplier * conjugate.mean()).backward()
        torch.testing.assert_close(weighting(LOSSES, costs), losses.grad)
        weighting.step()
        optimizer.step()
    torch.testing.assert_close(weighting.duals, duals.detach())


@pytest.mark.parametrize("divergence", DIVERGENCES, ids=str)
def test_learned_weights_converge_to_exact_weights(divergence):
    weighting, solution = LearnedWeighting(divergence, 0.2, rate=0.05), solve(LOSSES, divergence, 0.2)
    for _ in range(300):
        weights = weighting(LOSSES)
        weighting.step()
    torch.testing.assert_close(weights, solution.weights, atol=0.01, rtol=0)


def test_learned_multiplier_is_clamped_at_zero_and_can_increase_again():
    weighting = LearnedWeighting(KL(), 0.1, kappa=0.1, rate=0.1)
    for losses, should_be_zero in ((torch.ones(5), True), (LOSSES, False)):
        for _ in range(30):
            weighting(losses)
            weighting.step()
        assert (weighting.duals[0] == 0) == should_be_zero
