"""Compares the intervals and significance tests with SciPy's."""

import numpy as np
import pytest
from scipy import stats

from epsbench.analysis.statistics import compute_paired_p_value, compute_wilson_interval


@pytest.mark.parametrize(("correct_count", "image_count"), [(0, 10), (3, 7), (277, 1000), (50, 50)])
def test_wilson_interval_matches_scipy(correct_count, image_count):
    expected = stats.binomtest(correct_count, image_count).proportion_ci(method="wilson")
    assert compute_wilson_interval(correct_count / image_count, image_count) == pytest.approx(expected, abs=1e-6)


def test_paired_p_value_with_one_seed_matches_mcnemar_test():
    indices = np.arange(100)[None]
    first, second = indices < 60, (indices >= 13) & (indices < 64)
    assert compute_paired_p_value(first, second) == pytest.approx(stats.binomtest(4, 17).pvalue)


def test_paired_p_value_with_high_seed_variance_matches_welch_test():
    first_counts, second_counts = [30, 90, 75], [20, 22, 21]
    first, second = (np.arange(100) < np.array(counts)[:, None] for counts in (first_counts, second_counts))
    expected = stats.ttest_ind(first_counts, second_counts, equal_var=False).pvalue
    assert compute_paired_p_value(first, second) == pytest.approx(expected)
