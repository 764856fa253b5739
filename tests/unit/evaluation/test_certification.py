"""Randomized smoothing, against a linear model whose exact radius is its distance from the boundary."""

import numpy as np
import pytest
import torch
from scipy import stats

import epsbench
from epsbench.evaluation.certification import Certify
from support import evaluate_attack, make_linear_problem


def test_radius_is_the_clopper_pearson_bound_and_abstains_without_a_majority():
    radii = Certify(sigma=1, sample_count=1000).compute_radii(np.array([0, 520, 900, 1000]))
    assert radii[0] == 0 and radii[1] < 0
    # At the certified probability, so many votes have exactly the probability alpha.
    assert stats.binom.sf(899, 1000, stats.norm.cdf(radii[2])) == pytest.approx(0.001, rel=1e-3)
    assert radii[3] == pytest.approx(stats.norm.ppf(0.001 ** (1 / 1000)), abs=1e-6)


def test_certificates_approach_the_exact_radius_from_below():
    model, images, labels = make_linear_problem(2, n=60)
    exact = (
        model.compute_worst_margins(images, labels, "l2", 0).clamp_min(0) / (model.weight[0] - model.weight[1]).norm()
    )
    cell = evaluate_attack(model, images, labels, "certify", 0.1, norm="l2", set={"certify.sample_count": 5000})
    shortfalls = exact - torch.tensor(cell["certified_radii"])
    assert shortfalls.min() >= 0 and shortfalls.max() < 0.05
    assert cell["survivors"] == [index for index, radius in enumerate(cell["certified_radii"]) if radius > 0.1] != []


def test_certificate_never_enters_the_worst_case_or_its_diagnostics():
    model, images, labels = make_linear_problem(2, n=60)
    settings = {"certify.sample_count": 20}
    results = epsbench.evaluate(model, images, labels, threat="linf:0.01,l2:0.1", attack="race,certify", set=settings)
    race_cell, certified_cell = results.cells[-2:]
    assert results.headlines[-1]["survivors"] == race_cell["survivors"]
    assert race_cell["accuracy"] > certified_cell["accuracy"] + 0.1 and race_cell["flags"] == []
    with pytest.raises(epsbench.InputError, match="certify supports only l2"):
        epsbench.evaluate(model, images, labels, eps=0.01, attack="certify")
