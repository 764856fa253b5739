"""The geometry of L1 and L0, against a convex solver and exhaustive search."""

from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from epsbench import InputError, Threat

SEEDS = st.integers(0, 2**31)
THREATS = st.builds(Threat, norm=st.just("l1"), eps=st.fractions(0, 20, max_denominator=50)) | st.builds(
    Threat, norm=st.just("l0"), eps=st.integers(0, 8)
)


def make_points(seed, shape=(3, 2, 2, 3)):
    """Return images with saturated and repeated values, and points near them, some of which are outside [0, 1]."""
    torch.manual_seed(seed)
    images = (torch.rand(shape) * 6 - 1).round().clamp(0, 4) / 4
    return images, images + (torch.randn(shape) * 4).round() / 5 * (torch.rand(shape) < 0.8)


@given(SEEDS, THREATS)
def test_projection_noise_and_steps_are_feasible_and_projection_is_idempotent(seed, threat):
    images, points = make_points(seed)
    projected, start = threat.project(points, images), threat.random_start(images)
    stepped = [threat.take_step(start, points - images, images, step_size) for step_size in (0.1, 0.5, 1.25)]
    assert all(threat.contains(each, images).all() for each in (projected, start, *stepped))
    torch.testing.assert_close(threat.project(projected, images), projected)
    assert (threat.size(threat.clip(points - images)) <= threat.radius + 1e-4).all()


@given(SEEDS, st.fractions(0, 8, max_denominator=50).map(float))
def test_l1_projection_and_full_step_match_a_solver(seed, eps):
    cp = pytest.importorskip("cvxpy")
    images, points = (each[:1] for each in make_points(seed))
    threat, x, target = Threat(norm="l1", eps=eps), images.flatten().numpy(), points.flatten().numpy()
    variable = cp.Variable(x.shape, bounds=[0, 1])
    constraints = [cp.norm1(variable - x) <= eps]
    cp.Problem(cp.Minimize(cp.sum_squares(variable - target)), constraints).solve(cp.CLARABEL)
    assert threat.project(points, images).flatten().numpy() == pytest.approx(variable.value, abs=1e-3)
    maximum = cp.Problem(cp.Maximize((target - x) @ variable), constraints).solve(cp.CLARABEL)
    vertex = threat.take_step(images, points - images, images, 1)
    assert (vertex * (points - images)).sum().item() == pytest.approx(maximum, abs=1e-4)


@given(SEEDS, st.integers(0, 6))
def test_l0_projection_and_full_step_match_exhaustive_search(seed, eps):
    images, points = make_points(seed)
    threat, gradient = Threat(norm="l0", eps=eps), points - images
    masks = [
        torch.zeros(6, dtype=torch.bool).index_fill(0, torch.tensor(each, dtype=torch.long), True).view(2, 3)
        for each in combinations(range(6), eps)
    ]
    distances = torch.stack(
        [(points.clamp(0, 1).where(mask, images) - points).square().sum((1, 2, 3)) for mask in masks]
    )
    torch.testing.assert_close((threat.project(points, images) - points).square().sum((1, 2, 3)), distances.amin(0))
    values = torch.stack([((gradient > 0).float().where(mask, images) * gradient).sum((1, 2, 3)) for mask in masks])
    torch.testing.assert_close(
        (threat.take_step(images, gradient, images, 1) * gradient).sum((1, 2, 3)), values.amax(0)
    )


@pytest.mark.parametrize("norm", ["l1", "l0"])
def test_each_image_can_have_its_own_radius_without_host_sync(norm):
    (images, points), radii = make_points(0), torch.tensor([0.0, 1, 3])
    threat = Threat(norm=norm, eps=9)
    for row, radius in enumerate(radii.tolist()):
        own_threat = Threat(norm=norm, eps=radius)
        assert torch.equal(threat.project(points, images, radii)[row], own_threat.project(points, images)[row])
        stepped = threat.take_step(images, points, images, 0.5, radii)
        assert torch.equal(stepped[row], own_threat.take_step(images, points, images, 0.5)[row])
    meta = images.to("meta")
    assert threat.take_step(threat.project(threat.random_start(meta), meta), meta, meta, 0.5).is_meta


def test_l1_projection_of_large_images_is_within_the_tolerance():
    torch.manual_seed(0)
    images, threat = torch.rand(2, 3, 224, 224), Threat(norm="l1", eps=75)
    projected = threat.project(images + torch.randn_like(images), images)
    assert threat.contains(projected, images).all() and threat.contains(threat.random_start(images), images).all()
    assert threat.size(projected - images).tolist() == pytest.approx([75, 75])


def test_l0_counts_pixels_and_needs_an_integer_radius():
    delta = torch.zeros(1, 3, 2, 2)
    delta[0, :, 0, 0] = delta[0, 1, 1, 1] = 1e-6
    assert Threat(norm="l0", eps=1).size(delta).item() == 2
    with pytest.raises(InputError, match="must be an integer in L0"):
        Threat.parse({"norm": "l0", "eps": "8/255"})
