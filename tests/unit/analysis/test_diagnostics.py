"""Tests the flags that result from comparing the evaluations of one model."""

import pytest

from epsbench import Results
from synthetic_records import list_ranks, make_evaluation, make_model_records


def make_pgd_evaluation(steps, robust):
    evaluation = make_evaluation("m", f"pgd-{steps}", robust)
    attack = evaluation.attack.model_copy(update={"name": "pgd", "settings": {"steps": steps}})
    return evaluation.model_copy(update={"attack": attack})


@pytest.mark.parametrize(
    ("others", "flagged_label", "expected_text", "expected_rank"),
    [
        ([make_evaluation("m", "square", 80, "black-box")], "race", "black-box attack is stronger", None),
        ([make_evaluation("m", "transfer", 80, source="other")], "race", "transfer attack is stronger", None),
        ([make_evaluation("m", "fgsm", 80)], "race", "single-step attack is stronger", None),
        ([make_evaluation("m", "fgsm", 150), make_evaluation("m", "pgd-20", 1)], "fgsm", "catastrophic overfitting", 1),
        ([make_evaluation("m", "fgsm", 175, rescued=15)], "fgsm", "would exceed clean accuracy", 1),
        (
            [make_evaluation("m", "fgsm", 120), make_evaluation("m", "ssds-p", 160)],
            "ssds-p",
            "single-step attack is stronger",
            1,
        ),
    ],
)
def test_implausible_result_is_flagged_as_unreliable(others, flagged_label, expected_text, expected_rank):
    results = Results([*make_model_records("m", 1 if "overfitting" in expected_text else 100), *others])
    (flagged,) = (row for row in results.cells if row["flags"])
    assert (flagged["attack"], flagged["reliable"]) == (flagged_label, False)
    assert expected_text in flagged["flags"][0]
    assert list_ranks(results.records) == [[(expected_rank, "m")]]


def test_normal_differences_between_attacks_are_not_flagged():
    others = [
        make_evaluation("m", "fgsm", 130, rescued=2),
        make_evaluation("m", "square", 110, "black-box"),
        make_evaluation("m", "transfer", 98, source="other"),
    ]
    assert not any(row["flags"] for row in Results([*make_model_records("m", 100), *others]).cells)


@pytest.mark.parametrize(
    ("others", "flagged_labels"),
    [
        ([make_evaluation("m", "autoattack", 90)], {"race"}),
        ([make_evaluation("m", "autoattack", 40, n=50)], {"race"}),
        ([make_evaluation("m", "autoattack", 110)], {"autoattack"}),
        ([make_evaluation("m", "cw", 90)], {"race"}),
        ([make_evaluation("m", "replay", 90, "replay")], {"race"}),
        ([make_evaluation("m", "eps-sweep", 110, "sweep")], {"eps-sweep"}),
        ([make_pgd_evaluation(20, 105), make_pgd_evaluation(200, 115)], {"pgd-200"}),
        (
            [
                make_evaluation("m", "autoattack", 98),
                make_evaluation("m", "cw", 120),
                make_evaluation("m", "pgd-20", 130),
            ],
            set(),
        ),
    ],
)
def test_attack_that_is_weaker_than_expected_is_flagged(others, flagged_labels):
    rows = Results([*make_model_records("m", 100), *others]).cells
    assert {row["attack"] for row in rows if not row["reliable"]} == flagged_labels
