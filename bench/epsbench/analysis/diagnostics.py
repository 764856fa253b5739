"""Detects accuracies that overestimate robustness, by comparing the evaluations of one model with each other."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from epsbench.core.manifests import get_attack_manifest
from epsbench.core.records import Evaluation
from epsbench.core.threats import format_radius

# A difference between two attacks is flagged only if it reaches this fraction of the images and this many images.
_MIN_DIFFERENCE_FRACTION, _MIN_DIFFERENCE_COUNT = 0.02, 3
# Catastrophic overfitting leaves at least the first accuracy under one step, and at most the second under several.
_OVERFIT_SINGLE_STEP_ACCURACY, _OVERFIT_MULTI_STEP_ACCURACY = 0.25, 0.03


@dataclass(frozen=True)
class Flag:
    """A message about an evaluation: a reliability warning if `is_unreliable`, and otherwise only information."""

    text: str
    is_unreliable: bool


def compute_flags(evaluation: Evaluation, evaluations: list[Evaluation]) -> list[Flag]:
    """Return the recorded flags of `evaluation`, and those that a comparison with the model's `evaluations` adds."""
    clean = next((other for other in evaluations if other.role == "clean"), None)
    flags = [
        *(_check_chance_accuracy(clean) if clean else ()),
        *_get_recorded_flags(evaluation),
        *_check_label_leaking(evaluation, clean),
        *_check_attack_order(evaluation, evaluations),
        *_check_black_box_coverage(evaluation, evaluations),
    ]
    return list(dict.fromkeys(flags))


def is_single_step(evaluation: Evaluation) -> bool:
    return evaluation.role_traits.is_white_box and (
        evaluation.attack.name in get_attack_manifest().single_step_attacks
        or evaluation.attack.settings.get("steps") == 1
    )


def covers_threat_radius(evaluation: Evaluation) -> bool:
    """Return whether `evaluation` has a result at its threat's radius, which the radii of a sweep may omit."""
    return evaluation.threat.eps in evaluation.radii


def _check_chance_accuracy(clean: Evaluation) -> Iterator[Flag]:
    chance = 1 / clean.data.classes
    if clean.accuracy() <= min(chance + (1 - chance) / 10, 2 * chance + 0.01):
        yield Flag(
            "clean accuracy is near chance; check the normalization (--mean, --std) and the class order",
            is_unreliable=True,
        )


def _get_recorded_flags(evaluation: Evaluation) -> Iterator[Flag]:
    outcome, threat = evaluation.outcome, evaluation.threat
    yield from (Flag(text, is_unreliable=True) for text in outcome.doubts)
    yield from (Flag(text, is_unreliable=False) for text in outcome.notes)
    if outcome.spill and threat.radius:
        yield Flag(
            f"perturbation norms reached {outcome.spill / threat.radius:.2f} × {format_radius(threat.eps)}; "
            "the examples were scored after projection",
            is_unreliable=False,
        )


def _check_label_leaking(evaluation: Evaluation, clean: Evaluation | None) -> Iterator[Flag]:
    if clean and evaluation.outcome.rescued:
        clean_correct = set(clean.survivors()).intersection(evaluation.outcome.image_indices)
        success_count = len(clean_correct) - len(evaluation.survivors())
        if _exceeds_threshold(evaluation.outcome.rescued - success_count, evaluation.n):
            yield Flag(
                "label leaking: accuracy under attack would exceed clean accuracy if misclassified clean images "
                "that the attack corrects counted as correct",
                is_unreliable=evaluation.role_traits.is_white_box,
            )


def _check_attack_order(evaluation: Evaluation, evaluations: list[Evaluation]) -> Iterator[Flag]:
    traits = evaluation.role_traits
    if not (traits.is_white_box or traits.has_many_radii) or not covers_threat_radius(evaluation):
        return
    multi_step = [other for other in evaluations if other.role_traits.is_white_box and not is_single_step(other)]
    if multi_step and is_single_step(evaluation):
        if (
            evaluation.accuracy() >= _OVERFIT_SINGLE_STEP_ACCURACY
            and min(other.accuracy() for other in multi_step) <= _OVERFIT_MULTI_STEP_ACCURACY
        ):
            yield Flag(
                "accuracy is high under a single-step attack and near zero under a multi-step attack, "
                "which indicates catastrophic overfitting",
                is_unreliable=True,
            )
        return
    for other in evaluations:
        is_comparable = other is not evaluation and other.role_traits.is_upper_bound and covers_threat_radius(other)
        if is_comparable and (text := _describe_inversion(other, evaluation)) and _is_stronger(other, evaluation):
            # In L0 a random search is expected to be stronger, and the worst case includes it.
            yield Flag(text, is_unreliable=not (evaluation.threat.is_discrete and other.role_traits.is_black_box))


def _check_black_box_coverage(evaluation: Evaluation, evaluations: list[Evaluation]) -> Iterator[Flag]:
    traits, indices = evaluation.role_traits, set(evaluation.outcome.image_indices)
    if not (evaluation.threat.is_discrete and (traits.is_white_box or traits.has_many_radii)):
        return
    is_covered = any(
        each.role_traits.is_black_box and indices <= set(each.outcome.image_indices) for each in evaluations
    )
    if not is_covered and covers_threat_radius(evaluation) and evaluation.accuracy():
        yield Flag(
            "gradient attacks alone can greatly overestimate L0 accuracy; run a black-box attack, such as sparse-rs, "
            "on the same images",
            is_unreliable=True,
        )


def _describe_inversion(other: Evaluation, evaluation: Evaluation) -> str | None:
    """Return the warning for `evaluation` in case `other` is stronger, or None if that order would be normal."""
    if other.source is not None and other.source.fingerprint != evaluation.model.fingerprint:
        return "a transfer attack is stronger than this white-box attack"
    if other.role_traits.is_black_box:
        return "a black-box attack is stronger than this white-box attack"
    if is_single_step(other):
        return "a single-step attack is stronger than this multi-step attack"
    is_worst_case = evaluation.attack.name in get_attack_manifest().worst_case_attacks
    has_larger_budget = other.attack.name == evaluation.attack.name and _get_budget(other) < _get_budget(evaluation)
    if other.role_traits.perturbs_images and (is_worst_case or has_larger_budget):
        return f"{other.label} is stronger than this attack, which should be at least as strong"
    return None


def _get_budget(evaluation: Evaluation) -> int:
    values = (evaluation.attack.settings.get(name) for name in ("steps", "restarts", "iterations"))
    return math.prod(value for value in values if isinstance(value, int))


def _is_stronger(first: Evaluation, second: Evaluation) -> bool:
    common_indices = set(first.outcome.image_indices).intersection(second.outcome.image_indices)
    first_count, second_count = (len(common_indices.intersection(each.survivors())) for each in (first, second))
    return _exceeds_threshold(second_count - first_count, len(common_indices))


def _exceeds_threshold(difference: int, image_count: int) -> bool:
    return difference >= max(_MIN_DIFFERENCE_COUNT, _MIN_DIFFERENCE_FRACTION * image_count)
