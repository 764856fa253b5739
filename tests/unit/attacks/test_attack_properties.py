"""Property tests of every attack against the closed form of random linear problems."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import epsbench
from epsbench.core.registry import Plugins
from support import Linear, make_linear_problem

RADII = {"linf": 0.01, "l2": 0.06, "l1": 0.3}


MINIMAL_BUDGET = {"iterations": 3, "queries": 3, "steps": 4}


given_linear_problem = given(
    shape=st.tuples(st.sampled_from([1, 2, 3]), st.integers(1, 16), st.integers(1, 16)),
    class_count=st.integers(2, 12),
    image_count=st.integers(1, 14),
    batch_size=st.sampled_from([1, 3, 512]),
    norm=st.sampled_from([*RADII, "l0"]),
    radius_scale=st.sampled_from([1, 4, 0.3, 0]),
)


def get_radius(norm, scale, shape):
    return min(int(scale), shape[1] * shape[2] // 2) if norm == "l0" else scale * RADII[norm]


def evaluate_with_batch_size(batch_size, models, images, labels, **options):
    with patch("epsbench.runtime.optimized.estimate_batch_size", return_value=batch_size):
        data = {"x_test": images, "y_test": labels}
        results = epsbench.run(model=models, dataset=data, progress=False, **options)
    assert not results.failures
    return results.cells


@pytest.mark.parametrize("attack", sorted(set(Plugins().attacks.list_names()) - {"replay", "certify", "corruptions"}))
@settings(max_examples=6)
@given_linear_problem
def test_attack_results_are_bounded_by_closed_form(
    attack, shape, class_count, image_count, batch_size, norm, radius_scale
):
    model, images, labels = make_linear_problem(class_count, image_count, shape)
    models = {"a": model} | ({"b": Linear(shape, class_count, seed=7)} if attack == "transfer" else {})
    cls = Plugins().attacks[attack]
    budget = {f"attack.{key}": value for key, value in MINIMAL_BUDGET.items() if key in cls.model_fields}
    norm = norm if norm in cls.norms else cls.norms[0]
    options = {"attack": attack, "norm": norm, "eps": get_radius(norm, radius_scale, shape), "set": budget}
    evaluations = evaluate_with_batch_size(batch_size, models, images, labels, **options)
    assert any(evaluation["attack"] != "clean" for evaluation in evaluations)
    for evaluation in evaluations:
        model, survivors = models[evaluation["model"]], set(evaluation["survivors"])
        margins = model.compute_worst_margins(
            images, labels, norm, 0 if evaluation["attack"] == "clean" else evaluation["eps"]
        )
        assert set((margins > 1e-4).nonzero()[:, 0].tolist()) <= survivors
        assert survivors <= set(model.compute_survivors(images, labels, norm, 0))
        if (attack in ("race", "eps-sweep") and class_count <= 10) or (attack == "fgsm" and class_count == 2):
            assert survivors <= set((margins > -1e-4).nonzero()[:, 0].tolist())


@given_linear_problem
def test_replay_scores_examples_by_stored_index(
    tmp_path_factory, shape, class_count, image_count, batch_size, norm, radius_scale
):
    model, images, labels = make_linear_problem(class_count, image_count, shape)
    threat = epsbench.Threat(norm=norm, eps=get_radius(norm, radius_scale, shape))
    examples = threat.project(images - model.weight[labels].detach().view_as(images), images)
    file = tmp_path_factory.mktemp("replay") / "examples.npz"
    np.savez(file, x_adv=examples.flip(0), indices=np.arange(image_count)[::-1])
    options = {"attack": "replay", "norm": norm, "eps": threat.eps, "set": {"replay.file": file}}
    _, evaluation = evaluate_with_batch_size(batch_size, {"a": model}, images, labels, **options)
    is_robust = torch.stack([model(inputs).argmax(dim=1) == labels for inputs in (images, examples)]).all(dim=0)
    assert evaluation["survivors"] == is_robust.nonzero()[:, 0].tolist()
