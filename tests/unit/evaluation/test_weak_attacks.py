"""Steps that cannot reach the boundary of the ball make an attack unreliable and a defense invalid."""

import pytest

import epsbench
from support import CHECKPOINT_ARGS, get_usage_error, invoke_cli


@pytest.mark.parametrize(
    ("attack", "settings", "expected_message"),
    [
        ("pgd-20", {"pgd-20.step_size": "2/255"}, "fraction of eps"),
        ("cw", {"cw.step_size": 0.01}, "fraction of eps"),
        ("pgd-1", {"pgd-1.step_size": "8/255"}, "fraction of eps"),
        ("ssds-p", {"ssds-p.alpha0": 1e-4}, "too weak"),
    ],
)
def test_attack_with_short_steps_is_unreliable(attack, settings, expected_message, robust_model, digits):
    results = epsbench.evaluate(
        robust_model, digits.images[:80], digits.labels[:80], eps=0.2, attack=attack, set=settings
    )
    assert expected_message in results.cells[1]["flags"][0]
    assert not results.headlines[0]["reliable"]


def test_short_steps_fail_minimum_accuracy_check_and_are_rejected_for_training():
    arguments = [*CHECKPOINT_ARGS, "--n", 40, "--attack", "pgd-20", "--set", "pgd-20.step_size=2/255"]
    assert "unreliable" in invoke_cli("check", *arguments, "--at-least", "worst=1%", status=1).stdout
    for defense, step_size in (("pgd", "2/255"), ("trades", 0.007), ("fast", "10/255")):
        assert "fraction of eps" in get_usage_error(
            "run", "--defense", defense, "--set", f"{defense}.step_size={step_size}"
        )
