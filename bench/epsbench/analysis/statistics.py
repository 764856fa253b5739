"""Confidence intervals and paired significance tests for accuracies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev

import numpy as np

SIGNIFICANCE_LEVEL = 0.05
_Z_95 = 1.959964  # The 97.5% quantile of the standard normal distribution.


def compute_wilson_interval(accuracy: float, image_count: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval of an `accuracy` that was measured on `image_count` images."""
    denominator = 1 + _Z_95**2 / image_count
    center = (accuracy + _Z_95**2 / (2 * image_count)) / denominator
    variance = accuracy * (1 - accuracy) / image_count + _Z_95**2 / (4 * image_count * image_count)
    half_width = _Z_95 * math.sqrt(variance) / denominator
    return max(0.0, center - half_width), min(1.0, center + half_width)


@dataclass(frozen=True)
class Estimate:
    """The accuracies of one or more seeds, each measured on `image_count` images."""

    accuracies: Sequence[float]
    image_count: int

    @property
    def mean(self) -> float:
        return fmean(self.accuracies)

    @property
    def standard_deviation(self) -> float | None:
        return stdev(self.accuracies) if len(self.accuracies) > 1 else None

    @property
    def interval(self) -> tuple[float, float]:
        return compute_wilson_interval(self.mean, self.image_count)


def compute_paired_interval(gained_count: int, lost_count: int, image_count: int, level: float) -> tuple[float, float]:
    """Return the interval of Agresti and Min (2005) at `level` for a change in accuracy on the same images."""
    count, difference = image_count + 2, gained_count - lost_count
    standard_error = math.sqrt(gained_count + lost_count + 1 - difference**2 / count) / count
    half_width = NormalDist().inv_cdf((1 + level) / 2) * standard_error
    return max(-1.0, difference / count - half_width), min(1.0, difference / count + half_width)


def compute_paired_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Return the two-sided p-value for a difference between two correctness masks of shape (seeds, images).

    The test is the exact sign test over images, which for one seed is McNemar's test. If `first` and `second` both
    have several seeds, the result is the larger of that p-value and the p-value of Welch's t-test over seeds.
    """
    from scipy import special

    difference = first.mean(axis=0) - second.mean(axis=0)
    sign_counts = int((difference > 0).sum()), int((difference < 0).sum())
    p_value = min(1.0, 2 * float(special.bdtr(min(sign_counts), sum(sign_counts), 0.5))) if any(sign_counts) else 1.0
    if min(len(first), len(second)) > 1:
        first_variance, second_variance = (mask.mean(axis=1).var(ddof=1) / len(mask) for mask in (first, second))
        if (variance := first_variance + second_variance) > 0:
            degrees_of_freedom = variance**2 / (
                first_variance**2 / (len(first) - 1) + second_variance**2 / (len(second) - 1)
            )
            p_value = max(
                p_value, 2 * float(special.stdtr(degrees_of_freedom, -abs(difference.mean()) / math.sqrt(variance)))
            )
    return p_value
