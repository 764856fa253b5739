"""The documented plugins for other libraries' attacks. .ci/run installs those libraries apart, as they pin old ones."""

import pytest

from support import ROOT, evaluate_attack, make_linear_problem


@pytest.mark.parametrize(
    ("library", "attack", "norm", "eps"), [("torchattacks", "mi-fgsm", "linf", 0.02), ("foolbox", "ddn", "l2", 0.1)]
)
def test_library_attack_matches_the_closed_form(library, attack, norm, eps):
    pytest.importorskip(library)
    model, images, labels = make_linear_problem(2, n=30)
    cell = evaluate_attack(
        model, images, labels, attack, eps, norm=norm, plugin=ROOT / "docs/examples/library_plugin.py"
    )
    assert cell["survivors"] == model.compute_survivors(images, labels, norm, eps) != []
    assert cell["reliable"] and cell["backward_passes"]


def test_library_attack_that_misses_examples_is_flagged():
    """On a linear model, FMN's step can end exactly on the boundary, and it then returns the clean image."""
    pytest.importorskip("adv_lib")
    model, images, labels = make_linear_problem(2, n=30)
    cell = evaluate_attack(
        model, images, labels, "fmn", 0.1, norm="l2", plugin=ROOT / "docs/examples/library_plugin.py"
    )
    expected = model.compute_survivors(images, labels, "l2", 0.1)
    assert set(expected) <= set(cell["survivors"]) < set(model.compute_survivors(images, labels, "l2", 0))
    assert cell["reliable"] == (cell["survivors"] == expected)
