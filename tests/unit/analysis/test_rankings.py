"""Tests the per-image worst case and the rankings that are based on it."""

from epsbench import Results
from synthetic_records import IMAGE_COUNT, list_ranks, make_evaluation, make_model_records


def test_worst_case_is_intersection_of_robust_images():
    records = [
        *make_model_records("m", range(100)),
        make_evaluation("m", "cw", range(10, 110)),
        make_evaluation("m", "square", range(19), "black-box", n=20),
    ]
    (worst_case,) = Results(records).headlines
    assert worst_case["survivors"] == [index for index in range(10, 100) if index != 19]
    assert worst_case["n"] == IMAGE_COUNT
    assert [worst_case["per_class"][label] for label in (0, 1, 9)] == [0.45, 1, 0]


def test_ranking_ties_similar_models_and_does_not_rank_unreliable_ones():
    records = [
        *make_model_records("a", 100),
        *make_model_records("b", 97),
        *make_model_records("c", 80),
        *make_model_records("masked", 170, doubts=["gradients vanish"]),
    ]
    assert list_ranks(records) == [[(1, "a"), (1, "b"), (3, "c"), (None, "masked")]]


def test_different_threats_and_protocols_are_ranked_separately():
    records = [
        *make_model_records("a", 100),
        *make_model_records("b", 150, eps="0.031"),
        make_evaluation("c", "clean", 180),
        make_evaluation("c", "fgsm", 170),
    ]
    assert sorted(list_ranks(records)) == [[(1, "a")], [(1, "b")], [(1, "c")]]
