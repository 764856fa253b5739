"""The pruning thresholds, which adapt to how much trials still gain after each stage on this model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from epsbench_attacks.race.stages import Stage, Tuning

_MIN_DIVISOR = 1e-30


@dataclass
class Calibration:
    """The state of pruning. A sweep keeps it from one search to the next."""

    tuning: Tuning
    stages: Sequence[Stage]
    mean_radius: float
    typical_gain: float
    """The median gain of the probe, scaled to `mean_radius`."""
    thresholds: np.ndarray
    """The threshold with which each stage has run, or 0."""

    def compute_gain_scales(self, gains: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """Return the divisors that make margins comparable between trials, and invariant to the scale of the logits.

        A small gain is a difference of large terms, so it is as uncertain as a typical one. The last factor accounts
        for the model's nonlinearity, which grows with the radius.
        """
        ratios = radii / self.mean_radius
        scales = np.maximum(gains, self.typical_gain * ratios) * np.maximum(ratios, self.tuning.min_radius_ratio)
        return np.maximum(scales, _MIN_DIVISOR)

    def estimate_thresholds(self, remaining_gains: Sequence[np.ndarray]) -> np.ndarray:
        """Return each stage's threshold. `remaining_gains[i]` holds what trials have gained since entering stage i."""
        thresholds, factor = self.thresholds.copy(), 1.0
        for index, (stage, samples) in enumerate(zip(self.stages, remaining_gains, strict=True)):
            if len(samples) >= self.tuning.min_sample_count:
                factor = max(1, (samples.mean() + self.tuning.tail_factor * samples.std()) / stage.threshold)
            if factor * stage.threshold > self.tuning.min_threshold_growth * thresholds[index]:
                thresholds[index] = factor * stage.threshold
        return thresholds
