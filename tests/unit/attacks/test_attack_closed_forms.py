"""Attacks match closed-form results, and report their labels and pass counts."""

import pytest
import torch
import torch.nn.functional as F

from epsbench import Batch, Threat
from epsbench.core.attack import margin_loss
from epsbench.core.seeding import fork_seeded_rng
from epsbench.evaluation.evaluator import attack_and_score
from epsbench.runtime.optimized import optimize_model
from epsbench_attacks.gradient import Fgsm, Pgd
from epsbench_attacks.race.attack import Race
from epsbench_attacks.ssds import Ssds, SsdsP
from support import evaluate_attack, evaluate_attacks, make_linear_problem

RADII = {"linf": 0.01, "l2": 0.06}


SMALL_BUDGET = {"attack.iterations": 12, "attack.queries": 12}


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("attack", ["fgsm", "pgd-20", "cw", "race", "apgd-ce"])
def test_gradient_attacks_match_closed_form_on_binary_linear_model(attack, norm):
    model, images, labels = make_linear_problem(classes=2)
    expected = model.compute_survivors(images, labels, norm, 2 * RADII[norm])
    assert 10 < len(expected) < 65
    assert evaluate_attack(model, images, labels, attack, 2 * RADII[norm], norm=norm)["survivors"] == expected


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("classes", [2, 3, 4, 10, 30])
@pytest.mark.parametrize("attack", ["race", "autoattack"])
def test_targeted_attacks_match_closed_form_for_any_class_count(attack, classes, norm):
    model, images, labels = make_linear_problem(classes)
    evaluation = evaluate_attack(
        model, images, labels, attack, RADII[norm], norm=norm, set=SMALL_BUDGET if attack != "race" else {}
    )
    assert evaluation["survivors"] == model.compute_survivors(images, labels, norm, RADII[norm])
    assert evaluation["reliable"]
    assert any("targets" in flag for flag in evaluation["flags"]) == (attack == "autoattack" and classes < 10)


def test_race_matches_closed_form_with_1000_classes_and_active_box_constraints():
    model, images, labels = make_linear_problem(1000, shape=(3, 8, 8), interior=False)
    expected = model.compute_survivors(images, labels, "linf", 0.012)
    assert 10 < len(expected) < 65
    assert evaluate_attack(model, images, labels, "race", 0.012)["survivors"] == expected


@pytest.mark.parametrize("attack", [Fgsm(), Pgd(restarts=2), SsdsP(steps=10), Race()], ids=lambda attack: attack.name)
def test_attack_outcome_is_independent_of_batch_size(attack, robust_model, digits):
    outcomes = []
    for batch_size in (3, 512):
        with fork_seeded_rng(0):
            model = optimize_model(robust_model, digits.images[:4], batch_size)
            outcomes.append(attack_and_score(attack, model, digits[:50], Threat(eps=0.15))[0].withstood)
    assert outcomes[0] == outcomes[1]
    assert 5 < sum(outcomes[0]) < 45


def test_fgsm_step_matches_cross_entropy_gradient_sign(robust_model, digits):
    leaf = digits.images.clone().requires_grad_()
    F.cross_entropy(robust_model.double()(leaf.double()), digits.labels, reduction="sum").backward()
    examples = Fgsm().propose(optimize_model(robust_model, digits.images[:4]), digits, Threat(eps=0.1))
    is_close = torch.isclose(examples, (digits.images + 0.1 * leaf.grad.sign()).clamp(0, 1))
    assert is_close.float().mean() > 0.999


@pytest.mark.parametrize("attack", [Ssds, SsdsP])
def test_ssds_attack_matches_reference_implementation_of_algorithm_2(attack):
    """The symbols are the paper's: image x, perturbation u, multiplier v and iteration k."""
    model, images, labels = make_linear_problem(classes=3, n=4)
    robust_rows = (model.compute_worst_margins(images, labels, "linf", 0.002) > 0).nonzero()[:, 0]
    images, labels, eps = images[robust_rows], labels[robust_rows], 0.002
    x, weight = images.flatten(1).double(), model.weight.detach().double()
    u, v, alpha = torch.zeros_like(x), torch.ones(len(x), 1).double(), 0.01
    iterates = [x + u]
    for k in range(1, 4):
        gradient = (((x + u - 0.5) @ weight.T).softmax(1) - F.one_hot(labels, 3)) @ weight
        u, v = u + alpha * (gradient - 0.5 * v * u.sign()), v + alpha * (u.abs().amax(1, keepdim=True) - eps)
        u = u.clamp(-eps, eps) if attack is SsdsP else u
        alpha *= torch.e ** (-k * 0.1)
        iterates.append(x + u)
    expected = iterates[-1]
    if attack is SsdsP:  # Every projected iterate is a candidate, so the one with the highest margin is returned.
        margins = torch.stack([margin_loss((each - 0.5) @ weight.T, labels) for each in iterates])
        expected = torch.stack(iterates)[margins.argmax(dim=0), range(len(x))]
    batch = Batch(images, labels, torch.arange(len(labels)))
    proposal = attack(steps=3, alpha0=0.01, c1=0.5, decay=0.1).propose(
        optimize_model(model, images), batch, Threat(eps=eps)
    )
    torch.testing.assert_close(proposal.images.flatten(1).double(), expected, atol=1e-6, rtol=0)


def test_unprojected_ssds_attack_reports_constraint_violation(robust_model, digits):
    evaluation = evaluate_attack(robust_model, digits.images[:40], digits.labels[:40], "ssds", 0.01)
    assert evaluation["reliable"]
    assert "scored after projection" in evaluation["flags"][0]
    assert evaluation["accuracy"] > 0.9


def test_attack_label_includes_non_default_settings():
    settings = {"autoattack.iterations": 2, "autoattack.queries": 2, "pgd-5.restarts": 2, "race.targets": 1}
    evaluations = evaluate_attacks(*make_linear_problem(n=5), "autoattack,pgd-5,race", 0.01, set=settings)
    expected_labels = ["clean", "autoattack[iterations=2,queries=2]", "pgd-5[restarts=2]", "race[targets=1]"]
    assert [evaluation["attack"] for evaluation in evaluations] == expected_labels


def test_pgd_reports_exact_forward_and_backward_pass_counts():
    model, images, labels = make_linear_problem(n=9)
    evaluation = evaluate_attack(model, images, labels, "pgd-7", 1e-6)
    assert (evaluation["forward_passes"], evaluation["backward_passes"]) == (9 * (1 + 8 + 1), 9 * 7)
