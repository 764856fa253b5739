"""L1 and L0 attacks against a linear model's closed forms."""

import pytest

from support import evaluate_attack, evaluate_attacks, make_linear_problem

THREATS = [("l1", 0.3), ("l1", 1), ("l0", 1)]


@pytest.mark.parametrize(("norm", "eps"), THREATS)
@pytest.mark.parametrize(("attack", "class_count"), [("fgsm", 2), ("pgd-50", 2), ("race", 10)])
def test_gradient_attack_finds_exactly_the_images_of_the_closed_form(attack, class_count, norm, eps):
    model, images, labels = make_linear_problem(class_count, shape=(2, 7, 8), interior=False)
    expected = model.compute_survivors(images, labels, norm, eps)
    assert 0 < len(expected) < 70
    assert evaluate_attack(model, images, labels, attack, eps, norm=norm)["survivors"] == expected


@pytest.mark.parametrize(("norm", "eps"), THREATS[1:])
def test_sweep_matches_the_closed_form_at_every_radius_and_reports_the_median(norm, eps):
    model, images, labels = make_linear_problem(3, shape=(1, 7, 8), interior=False)
    cells = evaluate_attacks(model, images, labels, "eps-sweep", eps, norm=norm)[1:]
    assert len(cells) == {"l1": 17, "l0": 3}[norm]
    assert all(cell["survivors"] == model.compute_survivors(images, labels, norm, cell["eps"]) for cell in cells)
    assert cells[0]["median_radius"] == min(cell["eps"] for cell in cells if cell["accuracy"] <= 0.5)


@pytest.mark.parametrize("eps", [1, 2, 20])
def test_sparse_rs_matches_the_closed_form(eps):
    model, images, labels = make_linear_problem(2, n=40, shape=(2, 4, 5), interior=False)
    cell = evaluate_attack(model, images, labels, "sparse-rs", eps, norm="l0", set={"sparse-rs.queries": 1200})
    assert cell["survivors"] == model.compute_survivors(images, labels, "l0", eps)


def test_official_l1_autoattack_matches_the_closed_form_inside_the_ball():
    model, images, labels = make_linear_problem(4, n=30, shape=(1, 6, 6))
    settings = {"autoattack.iterations": 20, "autoattack.queries": 20}
    cell = evaluate_attack(model, images, labels, "autoattack", 0.4, norm="l1", set=settings)
    assert cell["survivors"] == model.compute_survivors(images, labels, "l1", 0.4) != []
    assert cell["reliable"]


def test_l0_worst_case_needs_a_black_box_attack_which_the_default_includes():
    model, images, labels = make_linear_problem(2, n=30)
    assert "such as sparse-rs" in evaluate_attack(model, images, labels, "race", 1, norm="l0")["flags"][0]
    cells = evaluate_attacks(model, images, labels, [], 1, norm="l0", set={"sparse-rs.queries": 50})
    assert {cell["attack"]: cell["reliable"] for cell in cells} == {
        "clean": True,
        "race": True,
        "sparse-rs[queries=50]": True,
    }
