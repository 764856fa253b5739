"""Chooses among the variants of a built-in architecture that have the same tensor names and shapes."""

from collections.abc import Callable
from statistics import fmean

from epsbench.models.architectures.variants import Variant, list_alternatives
from epsbench.models.inspection.probe import MATCHING_DEVIATION, ModelProbe, is_significant_gain

# An alternative fits better if its mean deviation is below this fraction of the default variant's.
_MAX_SCORE_RATIO = 0.75


def choose_variant(
    default: Variant, default_probe: ModelProbe, make_probe: Callable[[Variant], ModelProbe]
) -> tuple[Variant, ModelProbe]:
    """Return the variant under which the weights behave as they did in training, with its probe.

    The result is `default` unless an alternative is significantly more accurate, or fits the BatchNorm statistics
    better without being significantly less accurate.
    """
    if default_probe.deviations and default_probe.max_deviation < MATCHING_DEVIATION / 2:
        return default, default_probe
    best_variant, best_probe = default, default_probe
    for variant in list_alternatives(default):
        probe = make_probe(variant)
        score = _score_variant(probe)
        has_better_fit = bool(probe.deviations) and score < _MAX_SCORE_RATIO * _score_variant(default_probe)
        is_more_accurate = is_significant_gain(probe.correct_mask, default_probe.correct_mask)
        is_less_accurate = is_significant_gain(default_probe.correct_mask, probe.correct_mask)
        if (is_more_accurate or (has_better_fit and not is_less_accurate)) and score < _score_variant(best_probe):
            best_variant, best_probe = variant, probe
    return best_variant, best_probe


def _score_variant(probe: ModelProbe) -> float:
    """Return the mean deviation, or the error rate if there is no trained BatchNorm layer. Lower is better."""
    if not probe.deviations:
        return 1 - probe.accuracy
    return fmean(deviation.total for deviation in probe.deviations)
