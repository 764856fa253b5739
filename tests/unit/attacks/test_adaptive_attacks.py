"""Stochastic and non-differentiable models, targeted attacks, and minimum-norm attacks."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import epsbench
from epsbench.core.attack import margin_loss
from epsbench_attacks.race import attack as race_attack
from support import WrappedModel, evaluate_attack, make_linear_problem, run_quietly, write_file


def compress_losslessly(images):
    """Return `images` after a round trip through PIL, normalized outside of torch."""
    arrays = []
    for pixels in images.mul(255).round().byte().permute(0, 2, 3, 1).numpy():
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "png")
        arrays.append((np.asarray(Image.open(buffer), np.float32) / 255 - 0.5) * [1, -2, 4])
    return torch.from_numpy(np.stack(arrays)).float().permute(0, 3, 1, 2)


class PreprocessedLinear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.weight = nn.Parameter((linear.weight.view(-1, 3, 20) / torch.tensor([[1], [-2], [4]])).flatten(1))

    @torch.no_grad()
    def forward(self, images):
        return nn.functional.linear(compress_losslessly(images).flatten(1), self.weight)


@pytest.fixture
def eight_bit_problem(monkeypatch):
    monkeypatch.setattr(race_attack, "list_escalation_attacks", lambda *_: [])
    model, images, labels = make_linear_problem(4, n=40)
    images = (images * 255).round() / 255
    return model, images, labels, model.compute_survivors(images, labels, "linf", 3 / 255)


def test_race_passes_through_preprocessing_in_pil_under_no_grad(eight_bit_problem):
    model, images, labels, expected = eight_bit_problem
    cell = evaluate_attack(PreprocessedLinear(model), images, labels, "race", "3/255")
    assert cell["survivors"] == expected and 0 < len(expected) < 30
    assert any("identity gradient" in flag for flag in cell["flags"])


def test_surrogate_supplies_gradients_from_python_and_from_a_file(eight_bit_problem):
    model, images, labels, expected = eight_bit_problem
    assert (
        evaluate_attack(PreprocessedLinear(model), images, labels, "race", "3/255", surrogate=model)["survivors"]
        == expected
    )
    write_file("surrogate.py", "def build(model): return model.model")
    rounded = WrappedModel(model, before=lambda images: (images * 255).round() / 255)
    accuracies = [
        evaluate_attack(rounded, images, labels, "fgsm", "3/255", **options)["accuracy"]
        for options in ({}, {"surrogate": "surrogate.py:build"})
    ]
    assert accuracies[0] > accuracies[1] == evaluate_attack(model, images, labels, "fgsm", "3/255")["accuracy"]


def test_eot_draws_sets_the_passes_of_each_gradient():
    model, images, labels = make_linear_problem(3, n=10)
    noisy = WrappedModel(model, before=lambda images: images + 0.01 * torch.randn_like(images))
    cell = evaluate_attack(noisy, images, labels, "pgd-2", 0.01, set={"attack.eot_draws": 5})
    assert (cell["attack"], cell["backward_passes"]) == ("pgd-2[eot_draws=5]", 10 * 2 * 5)


def test_autoattack_rand_reaches_the_closed_form_of_the_mean_model():
    model, images, labels = make_linear_problem(2, n=60)
    noisy = WrappedModel(model, before=lambda images: images + 0.003 * torch.randn_like(images))
    settings = {"autoattack-rand.iterations": 5, "autoattack-rand.eot_draws": 3}
    cell = evaluate_attack(noisy, images, labels, "autoattack-rand", 0.02, set=settings)
    assert cell["accuracy"] == pytest.approx(len(model.compute_survivors(images, labels, "linf", 0.02)) / 60, abs=0.03)


def test_autoattack_plus_matches_the_closed_form():
    model, images, labels = make_linear_problem(3, n=20)
    settings = {"autoattack-plus.iterations": 5, "autoattack-plus.queries": 5}
    cell = evaluate_attack(model, images, labels, "autoattack-plus", 0.01, set=settings)
    assert cell["survivors"] == model.compute_survivors(images, labels, "linf", 0.01) != []


def test_targeted_success_rate_matches_a_linear_program():
    cp = pytest.importorskip("cvxpy")
    model, images, labels = make_linear_problem(4, n=30)
    weight, delta, x = model.weight.detach().numpy(), cp.Variable(60, bounds=[-0.03, 0.03]), cp.Parameter(60)
    problem = cp.Problem(cp.Maximize(cp.min((weight[0] - weight[1:]) @ (x + delta))))
    hits = []
    for image in images[labels != 0]:
        x.value = image.flatten().numpy() - 0.5
        hits.append(problem.solve(cp.CLARABEL) > 0)
    cell = evaluate_attack(model, images, labels, "pgd-targeted", 0.03, set={"pgd-targeted.target": "0"})
    assert 0.1 < cell["success_rate"] == np.mean(hits) < 0.9


class NearestBoundary(epsbench.Attack):
    """The exact minimum-norm attack on a linear model of two classes. It gives up on the first image."""

    name = "nearest"
    minimizes_norm = True

    def propose(self, model, batch, threat):
        logits, gradient = model.gradient(batch.images, margin_loss, batch.labels)
        steps = (logits[:, 0] - logits[:, 1]).abs() / gradient.square().sum((1, 2, 3)) * (batch.indices != 0)
        return batch.images + steps.view(-1, 1, 1, 1) * gradient


def test_minimum_norm_attack_is_scored_by_its_distances():
    model, images, labels = make_linear_problem(2, n=41)
    margins = model.compute_worst_margins(images, labels, "l2", 0).clamp_min(0)
    expected = (margins / (model.weight[0] - model.weight[1]).norm()).tolist()
    results = run_quietly(model=model, dataset={"x": images, "y": labels}, attack=NearestBoundary, threat="l2:0.1")
    cell = results.cells[1]
    assert cell["distances"] == [None, *(pytest.approx(each, rel=2e-3) for each in expected[1:])]
    assert cell["survivors"] == [index for index, each in enumerate(expected) if each > 0.1 or index == 0]
    assert cell["median_radius"] == pytest.approx(np.median([np.inf, *expected[1:]]), rel=2e-3)
    assert "Minimum-norm attacks" in results.report.read_text(encoding="utf-8")
