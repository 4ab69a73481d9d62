"""Confidence intervals of error metrics, for independent and for clustered samples."""

import numpy as np
import pytest
from scipy import stats

from pretrain_lightning.evaluation.intervals import (
    compute_error_interval,
    compute_mean_interval,
    compute_rmse_interval,
)

rng = np.random.default_rng(0)


@pytest.mark.parametrize("error_count", [0, 40, 500], ids="{}_errors".format)
def test_error_interval_matches_wilson_for_independent_samples(error_count):
    expected = stats.binomtest(error_count, 1000).proportion_ci(method="wilson")
    actual = compute_error_interval(np.arange(1000) < error_count, np.arange(1000))
    assert actual == pytest.approx(tuple(expected), abs=1e-4)


def test_duplicate_samples_do_not_narrow_mean_interval():
    values = rng.normal(size=12)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    actual = compute_mean_interval(values.repeat(9), np.arange(12).repeat(9))
    assert actual == pytest.approx(tuple(expected))


def test_intervals_have_nominal_coverage_for_clustered_samples():
    cluster_ids = np.arange(40).repeat(10)
    is_covered = []
    for _ in range(300):
        residuals = 0.8 * rng.normal(size=40)[cluster_ids] + 0.6 * rng.normal(size=400)
        rmse_low, rmse_high = compute_rmse_interval(residuals**2, cluster_ids)
        error_low, error_high = compute_error_interval(residuals > 1, cluster_ids)
        is_covered.append([rmse_low < 1 < rmse_high, error_low < stats.norm.sf(1) < error_high])
    assert np.mean(is_covered, 0) == pytest.approx(0.95, abs=0.04)


@pytest.mark.parametrize("sample_count", [30, 100, 300], ids="{}_samples".format)
@pytest.mark.parametrize("distribution", [stats.norm(), stats.t(5)], ids=["normal", "t5"])
def test_rmse_interval_covers_95_percent(distribution, sample_count):
    errors = distribution.rvs((1_500, sample_count), random_state=0)
    cluster_ids = np.arange(sample_count)
    low, high = np.transpose([compute_rmse_interval(sample**2, cluster_ids) for sample in errors])
    expected = distribution.std()
    assert 0.95 <= np.mean((low < expected) & (expected < high)) < 0.995
