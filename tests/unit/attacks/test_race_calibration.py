"""Pruning thresholds follow the gains that trials make after each stage."""

import numpy as np
import pytest

from epsbench_attacks.race.calibration import Calibration
from epsbench_attacks.race.stages import TUNING

STAGES = TUNING.screening
FIRST, SECOND = (stage.threshold for stage in STAGES)


def estimate_thresholds(first_samples, second_samples=(), used=(0, 0)):
    calibration = Calibration(TUNING, STAGES, mean_radius=1, typical_gain=1, thresholds=np.array(used, dtype=float))
    return calibration.estimate_thresholds([np.array(first_samples), np.array(second_samples)])


def test_thresholds_never_fall_below_the_tuned_values():
    assert estimate_thresholds([0.0] * 100, [0.0] * 100) == pytest.approx([FIRST, SECOND])


def test_stage_without_samples_scales_like_the_stage_before_it():
    expected = 1 + TUNING.tail_factor  # The samples have mean 1 and standard deviation 1.
    assert estimate_thresholds([0, 2] * 50) == pytest.approx([expected, SECOND * expected / FIRST])


def test_small_growth_does_not_repeat_a_stage():
    used = (0.9 * (1 + TUNING.tail_factor), SECOND)
    assert estimate_thresholds([0, 2] * 50, [0.0] * 100, used) == pytest.approx(used)
