"""Compares a rerun with a baseline and with minimum accuracies."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from epsbench.analysis.corruptions import score_corruptions
from epsbench.analysis.diagnostics import covers_threat_radius
from epsbench.analysis.grouping import SeedResults
from epsbench.analysis.results import RunResults
from epsbench.analysis.statistics import SIGNIFICANCE_LEVEL, compute_paired_interval
from epsbench.checking.baseline import BaselineEntry
from epsbench.core.corruptions import MEAN_LABEL
from epsbench.core.threats import Threat

WORST = "worst"  # The attack name in `--at-least` that selects the per-image worst case.
# With other hardware, or another version of an attack, this fraction of the images may change in each direction.
_CHANGED_IMAGE_FRACTION = 0.005
_MAX_LISTED_IMAGES = 20
_MISSING_DETAIL = "the evaluation is missing"


@dataclass(frozen=True)
class CheckResult:
    """The result of one check. The field names are the keys of `bench check --json`."""

    name: str
    passed: bool
    expected: float | None = None
    found: float | None = None
    detail: str = ""
    difference: float | None = None
    """For new weights, the change in accuracy, and below its interval."""
    interval: tuple[float, float] | None = None


def compare_entries(
    expected: dict[str, BaselineEntry],
    actual: dict[str, BaselineEntry],
    is_same_machine: bool,
    margin: float | None = None,
) -> Iterator[CheckResult]:
    """With `margin`, a fraction of the images, new weights pass unless they are worse by more than that."""
    cell_counts = Counter(map(_get_family, expected.values()))
    for name, entry in expected.items():
        if name not in actual:
            yield CheckResult(name, False, entry.mean, None, _MISSING_DETAIL)
        elif margin is not None and _has_only_new_weights(entry, actual[name]):
            yield _compare_new_weights(name, entry, actual[name], margin, cell_counts[_get_family(entry)])
        else:
            has_passed, detail = _compare_entry(entry, actual[name], is_same_machine)
            yield CheckResult(name, has_passed, entry.mean, actual[name].mean, detail)
    yield from (
        CheckResult(name, False, None, entry.mean, "the baseline has no such evaluation; accept it with --update")
        for name, entry in actual.items()
        if name not in expected
    )


def _get_family(entry: BaselineEntry) -> tuple[str, str]:
    """Return a key that the radii of a sweep share, as do the cells of the corruptions."""
    return entry.model, entry.attack.partition("[")[0]


def _has_only_new_weights(expected: BaselineEntry, actual: BaselineEntry) -> bool:
    return expected.fixed != actual.fixed and expected.protocol in (actual.protocol, *actual.earlier_protocols)


def _compare_new_weights(
    name: str, expected: BaselineEntry, actual: BaselineEntry, margin: float, cell_count: int
) -> CheckResult:
    """Fail if the whole interval of the change is below −`margin`. `cell_count` cells share one error rate."""
    difference, level = actual.mean - expected.mean, 1 - SIGNIFICANCE_LEVEL / cell_count
    if expected.survivors is None or actual.survivors is None:  # A stochastic model has no result per image.
        low, high = difference - expected.tolerance, difference + expected.tolerance
        method = "tolerance"
    else:
        before, after = set(expected.survivors), set(actual.survivors)
        low, high = compute_paired_interval(len(after - before), len(before - after), expected.n, level)
        method = f"{100 * level:.4g}% interval"
    detail = f"new weights: {100 * difference:+.2f} points ({method} {100 * low:+.2f} to {100 * high:+.2f})"
    if high < -margin:
        detail += f", worse by more than the margin of {100 * margin:g}"
    if actual.doubts:
        detail = f"{format_warnings(actual.doubts)}; {detail}"
    has_passed = high >= -margin and not actual.doubts
    return CheckResult(name, has_passed, expected.mean, actual.mean, detail, difference, (low, high))


def _compare_entry(expected: BaselineEntry, actual: BaselineEntry, is_same_machine: bool) -> tuple[bool, str]:
    is_earlier_version = expected.protocol in actual.earlier_protocols
    if actual.protocol != expected.protocol and not is_earlier_version:
        return (
            False,
            "the protocol changed: the attack, the images, the defense or the recipe differs from the baseline",
        )
    has_passed, details = _compare_accuracy(expected, actual, is_same_machine and not is_earlier_version)
    if is_earlier_version:
        details.append("the baseline has an earlier version of the attack; store this one with --update")
    if actual.fixed != expected.fixed:
        has_passed, details = (
            False,
            ["the weights changed; accept them with --update, or compare them with --allow-new-weights", *details],
        )
    if actual.doubts:
        has_passed, details = False, [format_warnings(actual.doubts), *([] if has_passed else details)]
    return has_passed, "; ".join(details)


def _compare_accuracy(expected: BaselineEntry, actual: BaselineEntry, is_exact: bool) -> tuple[bool, list[str]]:
    if expected.survivors is None or actual.survivors is None:
        difference = actual.mean - expected.mean
        detail = f"{100 * difference:+.1f} points, of ±{100 * expected.tolerance:.1f} allowed"
        return abs(difference) <= expected.tolerance, [detail]
    lost_indices = sorted(set(expected.survivors).difference(actual.survivors))
    gained_indices = sorted(set(actual.survivors).difference(expected.survivors))
    details = [
        f"now {state}: images {_format_indices(indices)}"
        for state, indices in (("misclassified", lost_indices), ("correct", gained_indices))
        if indices
    ]
    if actual.fixed != expected.fixed or not details:
        return not details, details
    allowed_count = 0 if is_exact else math.ceil(_CHANGED_IMAGE_FRACTION * expected.n)
    if max(len(lost_indices), len(gained_indices)) <= allowed_count:
        return True, [*details, "within the tolerance for other hardware or versions"]
    if len(gained_indices) > len(lost_indices) and actual.is_attack:
        details.insert(0, "accuracy increased with unchanged weights, so the attack got weaker")
    return False, details


def format_warnings(warnings: list[str]) -> str:
    return f"unreliable: {'; '.join(warnings)}"


def _format_indices(indices: list[int]) -> str:
    text, omitted_count = ", ".join(map(str, indices[:_MAX_LISTED_IMAGES])), len(indices) - _MAX_LISTED_IMAGES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def check_minimum_accuracy(
    minimums: dict[str, float], results: RunResults, labels: Mapping[Threat, Collection[str]]
) -> Iterator[CheckResult]:
    """Check that every model and seed reaches the accuracy in `minimums` under each attack, without a warning.

    `labels` has the attacks that were planned under each threat.
    """
    for benchmark, seed in results.iterate_seeds():
        for attack, minimum in minimums.items():
            if attack not in labels[benchmark.threat]:
                continue
            name = f"{seed.model.name}, {benchmark.threat}, seed {seed.seed}: {attack} at least {100 * minimum:g}%"
            accuracy, warnings = _find_accuracy(seed, attack)
            if accuracy is None:
                yield CheckResult(name, False, minimum, None, _MISSING_DETAIL)
                continue
            detail = "below the minimum accuracy" if accuracy < minimum - 1e-12 else ""
            detail = format_warnings(warnings) if warnings else detail
            yield CheckResult(name, not detail, minimum, accuracy, detail)


def _find_accuracy(seed: SeedResults, attack: str) -> tuple[float | None, list[str]]:
    """Return the lowest accuracy that the name `attack` selects, or None if there is none, and its warnings."""
    if attack == MEAN_LABEL and (score := score_corruptions(seed)):
        return score.accuracy, [flag.text for flag in score.flags if flag.is_unreliable]
    if attack == WORST and seed.worst_case and seed.strongest_white_box:
        return seed.worst_case.accuracy, seed.get_warnings(seed.strongest_white_box)
    evaluations = [each for each in seed.evaluations if each.label == attack and covers_threat_radius(each)]
    warnings = [text for evaluation in evaluations for text in seed.get_warnings(evaluation)]
    return min((evaluation.accuracy() for evaluation in evaluations), default=None), warnings
