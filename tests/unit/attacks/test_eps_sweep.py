"""`eps-sweep` finds each image's minimal adversarial radius."""

from itertools import pairwise

import pytest

import epsbench
from epsbench.core.records import Evaluation
from support import evaluate_attack, evaluate_attacks, make_linear_problem

EPS = 0.15


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.012), ("l2", 0.08)])
def test_sweep_matches_closed_form_at_every_radius(norm, eps):
    model, images, labels = make_linear_problem()
    results = epsbench.evaluate(model, images, labels, eps=eps, norm=norm, attack="eps-sweep")
    curve = results.cells[1:]
    assert [evaluation["eps"] for evaluation in curve] == pytest.approx([eps * step / 8 for step in range(17)])
    for evaluation in curve:
        assert evaluation["survivors"] == model.compute_survivors(images, labels, norm, evaluation["eps"])
    (record,) = (record for record in results.records if isinstance(record, Evaluation) and record.role == "sweep")
    assert sum(evaluation["forward_passes"] for evaluation in curve) == record.outcome.cost.forward_passes
    assert sum(evaluation["seconds"] for evaluation in curve) == pytest.approx(record.outcome.cost.seconds)


def test_sweep_accuracy_is_non_increasing_over_custom_radii(robust_model, digits):
    images, labels = digits.images[:80], digits.labels[:80]
    curve = evaluate_attacks(
        robust_model, images, labels, "eps-sweep", EPS, set={"eps-sweep.eps": "0.2, 8/255,0.15,0.4"}
    )[1:]
    assert [(evaluation["attack"], evaluation["eps"]) for evaluation in curve] == [
        ("eps-sweep", eps) for eps in (8 / 255, 0.15, 0.2, 0.4)
    ]
    assert all(set(larger["survivors"]) <= set(smaller["survivors"]) for smaller, larger in pairwise(curve))
    assert curve[1]["survivors"] == evaluate_attack(robust_model, images, labels, "race", 0.15)["survivors"]
