"""Statistics of per-image radii: the minimal adversarial ones, and the certified ones."""

import math
from statistics import fmean, median_low

from epsbench.core.records import Evaluation


def compute_median_radius(evaluation: Evaluation) -> float | None:
    """Return the smallest radius at which at least half of the images are misclassified, counting clean errors as 0.

    The result is None if the attack does not reach that, or measures no radii. It is an upper bound.
    """
    outcome, radii = evaluation.outcome, [*map(float, evaluation.radii), math.inf]
    if outcome.distances is not None:
        minimal_radii = [math.inf if distance is None else distance for distance in outcome.distances]
    elif evaluation.role_traits.has_many_radii:
        minimal_radii = [radii[count] for count in outcome.withstood]
    else:
        return None
    return median if math.isfinite(median := median_low(minimal_radii)) else None


def compute_certified_accuracy(evaluation: Evaluation, radius: float) -> float:
    return fmean(certified > radius for certified in evaluation.outcome.certified_radii or [0])


def compute_mean_certified_radius(evaluation: Evaluation) -> float:
    return fmean(evaluation.outcome.certified_radii or [0])
