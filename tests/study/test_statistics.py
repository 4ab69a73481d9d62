"""Intervals, significance tests and Holm's correction, checked against SciPy and known values."""

import numpy as np
import pytest
from scipy import stats

from pretrain_lightning.study.statistics import MeanInterval, adjust_holm, compare_arms

FIRST_VALUES, SECOND_VALUES = np.random.default_rng(0).normal(size=(2, 8))


def test_mean_interval_matches_scipy():
    interval = MeanInterval.from_values(FIRST_VALUES)
    expected = tuple(stats.ttest_1samp(FIRST_VALUES, 0).confidence_interval())
    assert (interval.low, interval.high) == pytest.approx(expected)


def test_arms_are_paired_on_common_seeds():
    second_arm = {seed: SECOND_VALUES[seed] for seed in reversed(range(2, 8))}
    difference = compare_arms(dict(enumerate(FIRST_VALUES)), second_arm)
    assert difference.pair_count == 6
    expected = stats.ttest_1samp(FIRST_VALUES[2:] - SECOND_VALUES[2:], 0).pvalue
    assert difference.p_value == pytest.approx(expected)


def test_disjoint_seeds_use_welch_test():
    difference = compare_arms(dict(enumerate(FIRST_VALUES)), dict(enumerate(SECOND_VALUES, 100)))
    assert difference.test_name == "Welch's t-test"


def test_single_seed_has_no_p_value():
    assert np.isnan(compare_arms({0: 1.0}, {0: 2.0}).p_value)


def test_constant_difference_uses_sign_test():
    assert compare_arms({0: 1.0, 1: 2.0}, {0: 1.0, 1: 2.0}).p_value == 1
    assert compare_arms({0: 1.0, 1: 2.0}, {0: 2.0, 1: 3.0}).p_value == 0.5


def test_holm_correction_matches_known_values():
    adjusted = adjust_holm([0.01, 0.04, np.nan, 0.03, 0.005])
    assert adjusted == pytest.approx([0.03, 0.06, np.nan, 0.06, 0.02], nan_ok=True)
