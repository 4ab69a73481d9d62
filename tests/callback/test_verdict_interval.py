"""Coverage of the verdict's interval on simulated losses, and the sentence that follows from it."""

import math

import numpy as np
import pytest
from scipy.signal import lfilter

from pretrain_lightning.callback.paired_difference import PairedDifference, VerdictMetric
from pretrain_lightning.callback.validation_report import StageComparison, ValidationReport

LOSS = VerdictMetric("val_loss", "min")
ACCURACY = VerdictMetric("accuracy", "max")


@pytest.mark.parametrize(
    ("window_length", "seed_std"),
    [(1, 0), (30, 0), (1, 0.2)],
    ids=["independent", "overlapping windows", "noisy seeds"],
)
def test_the_interval_covers_the_difference_of_two_further_runs(window_length, seed_std):
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(300):
        noise = lfilter(np.ones(window_length), 1, rng.normal(size=(2, 1, 700)))[..., 100:]
        seed_effects = seed_std * rng.normal(size=(2, 4, 1))
        before, after = noise + seed_effects[:, :3]
        difference = PairedDifference.from_losses(before, after, LOSS, is_ordered=True)
        actual = seed_effects[1, 3, 0] - seed_effects[0, 3, 0]
        is_covered.append(difference.low < actual < difference.high)
    assert 0.9 < np.mean(is_covered) < 0.995


def test_a_maximised_metric_is_reported_in_its_own_direction():
    accuracies = np.array([[0.5, 0.6, 0.7, 0.6], [0.8, 0.8, 0.9, 0.9]])
    difference = PairedDifference.from_losses(*-accuracies, ACCURACY)
    assert difference[:2] == pytest.approx((0.6, 0.85))
    assert 0 < difference.low < 0.25 < difference.high
    assert difference.z_score > 0


def test_a_single_batch_gives_an_unbounded_interval():
    difference = PairedDifference.from_losses(np.ones(1), np.zeros(1), LOSS, is_ordered=True)
    assert (difference.low, difference.high) == (-math.inf, math.inf)


@pytest.mark.parametrize(
    ("metric", "interval", "truncated_update_count", "expected"),
    [
        (LOSS, (-2, -1), None, "helps"),
        (LOSS, (-2, -1), 20, "helps_early"),
        (LOSS, (-2, 0), None, "inconclusive"),
        (LOSS, (1, 2), None, "harms"),
        (ACCURACY, (1, 2), None, "helps"),
        (ACCURACY, (-2, -1), None, "harms"),
    ],
)
def test_the_sentence_follows_from_the_interval(metric, interval, truncated_update_count, expected):
    difference = PairedDifference(5, 5 + np.mean(interval), *interval, 100, 1)
    comparisons = [StageComparison("pretraining", difference, True)]
    report = ValidationReport(
        metric, "validation", comparisons, difference, truncated_update_count=truncated_update_count
    )
    assert report.conclusion == expected
    assert ("it helps" in str(report)) == (expected == "helps")
