"""Each convex ball in `NORM_BALLS` agrees with closed forms, through the `Threat` that delegates to it."""

import math
import pickle
import subprocess
import sys
from fractions import Fraction
from typing import get_args

import pytest
import torch
from torch.linalg import vector_norm

from epsbench import InputError, Threat
from epsbench.core.threats import Norm, broadcast_per_image, format_radius
from epsbench.core.threats.radius import parse_radius
from epsbench.core.threats.threat import NORM_BALLS

# The order p of each norm, and the order q of its dual norm: 1/p + 1/q = 1.
NORM_ORDERS = {"linf": (math.inf, 1), "l2": (2, 2), "l1": (1, math.inf)}
SHAPE = (16, 3, 4, 5)
EPS = 0.25


@pytest.fixture(params=NORM_ORDERS)
def threat(request):
    return Threat(norm=request.param, eps=EPS)


def sample_normal(seed=0):
    return torch.randn(SHAPE, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def compute_expected_norm(threat, delta):
    return vector_norm(delta.flatten(1), NORM_ORDERS[threat.norm][0], dim=1)


def compute_expected_dual_norm(threat, gradient):
    return vector_norm(gradient.flatten(1), NORM_ORDERS[threat.norm][1], dim=1)


def compute_inner_product(left, right):
    return (left * right).sum(dim=(1, 2, 3))


def scale_to_norm(threat, delta, norm):
    return delta * broadcast_per_image(norm / compute_expected_norm(threat, delta))


def test_norm_type_and_table_list_same_names():
    literal_type = get_args(Norm)[0]
    assert list(get_args(literal_type)) == list(NORM_BALLS) == [*NORM_ORDERS, "l0"]


def test_size_and_dual_norm_equal_vector_norm(threat):
    delta = sample_normal()
    torch.testing.assert_close(threat.size(delta), compute_expected_norm(threat, delta))
    torch.testing.assert_close(threat.dual_norm(delta), compute_expected_dual_norm(threat, delta))


def test_direction_has_unit_norm_and_attains_holder_equality(threat):
    gradient = sample_normal()
    direction = threat.direction(gradient)
    torch.testing.assert_close(compute_expected_norm(threat, direction), torch.ones(SHAPE[0], dtype=torch.float64))
    torch.testing.assert_close(compute_inner_product(gradient, direction), compute_expected_dual_norm(threat, gradient))


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_direction_is_invariant_to_extreme_gradient_scale(threat, scale):
    gradient = sample_normal().float()
    torch.testing.assert_close(threat.direction(gradient * scale), threat.direction(gradient))


def test_direction_and_clip_map_zero_to_zero(threat):
    zeros = torch.zeros(SHAPE)
    assert torch.equal(threat.direction(zeros), zeros)
    assert torch.equal(threat.clip(zeros), zeros)


@pytest.mark.parametrize("radius", [None, torch.linspace(0, 0.9, SHAPE[0]).double()], ids=["eps", "per-image"])
def test_clip_returns_nearest_point_in_ball(threat, radius):
    delta, expected_radius = sample_normal(), EPS if radius is None else radius
    clipped = threat.clip(delta, radius)
    assert (compute_expected_norm(threat, clipped) <= expected_radius + 1e-12).all()
    # A point of a convex set is the projection of delta if and only if it maximizes ⟨delta - point, ·⟩ over the set.
    residual = delta - clipped
    expected_maximum = expected_radius * compute_expected_dual_norm(threat, residual)
    torch.testing.assert_close(compute_inner_product(residual, clipped), expected_maximum)


def test_clip_leaves_interior_point_unchanged(threat):
    delta = scale_to_norm(threat, sample_normal(), EPS / 2)
    assert torch.equal(threat.clip(delta), delta)


def test_noise_is_uniform_inside_ball(threat):
    sample_count, dimension = 20_000, 4
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        noise = threat.noise(torch.zeros(sample_count, 1, 2, 2))
    relative_norms = compute_expected_norm(threat, noise) / EPS
    assert relative_norms.max() <= 1 + 1e-6
    assert noise.mean(dim=0).abs().max() < 0.02 * EPS
    # In any norm, the ball of relative radius r has the fraction r ** dimension of the volume.
    for relative_radius in (0.5, 0.7, 0.9):
        actual_fraction = (relative_norms <= relative_radius).float().mean().item()
        assert actual_fraction == pytest.approx(relative_radius**dimension, abs=0.015)


def test_project_and_random_start_satisfy_constraints_without_modifying_arguments(threat):
    images, points = sample_normal().float().clamp(0, 1), sample_normal(seed=1).float()
    original_images, original_points = images.clone(), points.clone()
    for actual in (threat.project(points, images), threat.random_start(images)):
        assert 0 <= actual.min() <= actual.max() <= 1
        assert (compute_expected_norm(threat, actual - images) <= EPS + 1e-6).all()
        assert threat.contains(actual, images).all()
    assert torch.equal(images, original_images)
    assert torch.equal(points, original_points)


def test_contains_allows_only_rounding_error(threat):
    images, max_norm = torch.full(SHAPE, 0.5, dtype=torch.float64), EPS * (1 + 1e-5)
    tolerance = NORM_BALLS[threat.norm].absolute_tolerance
    inside = images + scale_to_norm(threat, sample_normal(), max_norm + 0.9 * tolerance)
    outside = images + scale_to_norm(threat, sample_normal(), max_norm + 1.1 * tolerance)
    assert threat.contains(inside, images).all()
    assert not threat.contains(outside, images).any()
    assert threat.contains(outside, images, torch.full(SHAPE[:1], 2 * EPS)).all()


@pytest.mark.parametrize(("pixel", "value"), [(0.0, -0.01), (1.0, 1.01), (0.5, math.nan), (0.5, math.inf)])
def test_contains_rejects_non_finite_or_out_of_range_value(threat, pixel, value):
    images = torch.full((2, 1, 2, 2), pixel)
    points = images.clone()
    points[0, 0, 0, 0] = value
    assert threat.contains(points, images).tolist() == [False, True]


def test_model_copy_uses_updated_fields(threat):
    delta = sample_normal()
    threat.clip(delta)
    for norm in NORM_ORDERS:
        updated = threat.model_copy(update={"norm": norm, "eps": Fraction(1, 10)})
        assert updated == Threat(norm=norm, eps=0.1)
        assert compute_expected_norm(updated, updated.clip(delta)).tolist() == pytest.approx([0.1] * SHAPE[0])


def test_threat_round_trips_through_json_and_pickle(threat):
    assert threat.model_dump(mode="json") == {"norm": threat.norm, "eps": "0.25"}
    for restored in (Threat.model_validate_json(threat.model_dump_json()), pickle.loads(pickle.dumps(threat))):
        assert restored == threat
        assert hash(restored) == hash(threat)


def test_str_shows_symbol_and_radius():
    assert str(Threat(eps=8 / 255)) == "L∞ 8/255"
    assert str(Threat.parse({"norm": "L2", "eps": "2"})) == "L2 2"


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"eps": 8}, r"did you mean 8/255\?"),
        ({"eps": 1}, "must be less than 1"),
        ({"eps": -0.1}, "negative"),
        ({"eps": "1/0"}, "not a number"),
        ({"eps": "1e-100"}, "over the limit of 99"),
        ({"norm": "l3", "eps": 0.1}, "^norm: "),
    ],
)
def test_parse_rejects_invalid_threat(values, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Threat.parse(values)


@pytest.mark.parametrize("text", ["0", "0.031", "8/255", "0.5/255", "1/7"])
def test_radius_round_trips_through_text_and_float(text):
    radius = parse_radius(text)
    assert format_radius(radius) == text
    assert parse_radius(float(radius)) == radius


def test_importing_threats_does_not_import_torch():
    script = "import sys; from epsbench.core.threats import Threat; str(Threat(eps=0.1)); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
