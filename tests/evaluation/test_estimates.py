"""Mean estimates, paired comparisons and stratified folds, against reference formulas."""

import math

import numpy as np
import pytest
from scipy import stats

from pretrain_lightning.callback.paired_difference import PairedDifference, VerdictMetric
from pretrain_lightning.data.folds import assign_stratified_folds, mark_singleton_labels
from pretrain_lightning.evaluation.estimates import MeanEstimate


@pytest.mark.parametrize("sample_count", [2, 7, 200], ids="{}_samples".format)
def test_mean_estimate_matches_one_sample_t_test(sample_count):
    values = np.random.default_rng(sample_count).normal(0.3, 2, sample_count)
    expected = stats.ttest_1samp(values, 0)
    for estimate in (
        MeanEstimate.from_samples(values),
        MeanEstimate.from_variance(values.mean(), values.var(ddof=1), sample_count),
    ):
        assert estimate.t_statistic == pytest.approx(expected.statistic)
        assert estimate.interval == pytest.approx(tuple(expected.confidence_interval()))


@pytest.mark.parametrize(
    ("values", "expected"),
    [([], 0), ([3], 0), ([0, 0], 0), ([-2, -2], -math.inf)],
    ids=["empty", "one_value", "all_zero", "constant"],
)
def test_t_statistic_is_defined_for_zero_variance(values, expected):
    assert MeanEstimate.from_samples(values).t_statistic == expected


def test_infinite_losses_are_significantly_worse():
    comparison = PairedDifference.from_losses(
        np.ones(16), np.full(16, np.inf), VerdictMetric.from_task(is_classification=False)
    )
    assert comparison.z_score < -10


def test_paired_error_interval_matches_bonett_price():
    counts = [30, 12, 5, 453]  # Misclassified: in both, only before, only after, in neither.
    errors_before = np.repeat([1.0, 1, 0, 0], counts)
    errors_after = np.repeat([1.0, 0, 1, 0], counts)
    improved_fraction, worsened_fraction = (np.array(counts[1:3]) + 1) / 502
    difference = worsened_fraction - improved_fraction
    margin = 1.96 * math.sqrt((improved_fraction + worsened_fraction - difference**2) / 502)
    comparison = PairedDifference.from_losses(
        errors_before, errors_after, VerdictMetric.from_task(is_classification=True)
    )
    assert (comparison.low + comparison.high) / 2 == pytest.approx(difference)
    assert 1 < (comparison.high - comparison.low) / (2 * margin) < 1.005


@pytest.mark.parametrize("seed", range(5), ids="seed_{}".format)
def test_stratified_folds_balance_classes_and_fold_sizes(seed):
    generator = np.random.default_rng(seed)
    labels = generator.geometric(0.3, 83)
    fold_ids = assign_stratified_folds(labels, generator.random(83), 5)
    for mask in [labels > 0, *(labels == label for label in set(labels))]:
        assert np.ptp(np.bincount(fold_ids[mask], minlength=5)) <= 1


@pytest.mark.parametrize("seed", range(5), ids="seed_{}".format)
def test_singleton_mask_marks_labels_that_occur_once(seed):
    labels = np.random.default_rng(seed).geometric(0.3, 83)
    expected = [list(labels).count(label) == 1 for label in labels]
    assert mark_singleton_labels(labels).tolist() == expected
