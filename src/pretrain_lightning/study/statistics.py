"""Confidence intervals of means, and significance tests between two arms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf, nan

import numpy as np
from scipy import stats

from pretrain_lightning.evaluation.estimates import ALPHA, MeanEstimate


@dataclass
class MeanInterval:
    """Mean, standard deviation and 95% interval of the mean.

    `low` and `high` are NaN if all values are equal, since ties do not imply zero variance.
    """

    mean: float = nan
    std: float = nan
    low: float = nan
    high: float = nan

    @classmethod
    def from_values(cls, values: Sequence[float] | np.ndarray) -> MeanInterval:
        if len(values) < 2:
            return cls(*map(float, values))
        mean = float(np.mean(values))
        std = float(np.std(values, ddof=1))
        if not np.ptp(values):
            return cls(mean, 0.0)
        return cls(mean, std, *MeanEstimate.from_samples(values).interval)

    def clip_bounds(self, min_value: float, max_value: float = inf) -> MeanInterval:
        low, high = np.clip([self.low, self.high], min_value, max_value).tolist()
        return replace(self, low=low, high=high)


@dataclass
class Difference:
    """Result of a significance test of the first arm's metric minus the second arm's."""

    test_name: str
    pair_count: int
    interval: MeanInterval
    p_value: float = nan
    effect_size: float = nan
    """Cohen's d: the mean difference in standard deviations."""
    degrees_of_freedom: float = nan

    def adjust_interval(self, adjusted_p: float) -> MeanInterval:
        """Return the interval, widened to exclude 0 exactly when `adjusted_p` is significant."""
        interval = self.interval
        if np.isnan(interval.low):
            return interval
        adjusted_alpha = ALPHA * (self.p_value / adjusted_p if self.p_value else 1)
        adjusted_quantile, quantile = stats.t.isf(
            [adjusted_alpha / 2, ALPHA / 2], self.degrees_of_freedom
        )
        margin = (interval.high - interval.mean) * adjusted_quantile / quantile
        return replace(interval, low=interval.mean - margin, high=interval.mean + margin)


def compare_arms(first: Mapping[int, float], second: Mapping[int, float]) -> Difference:
    """Test the difference between `first` and `second`, which map seeds to metric values.

    The test is paired over the common seeds. With fewer than 2, it is Welch's test on all seeds.
    """
    common_seeds = sorted(first.keys() & second.keys())
    pair_count = len(common_seeds)
    if pair_count < 2:
        return _compare_unpaired(np.array(list(first.values())), np.array(list(second.values())))
    first_values = np.array([first[seed] for seed in common_seeds])
    second_values = np.array([second[seed] for seed in common_seeds])
    interval = MeanInterval.from_values(first_values - second_values)
    if interval.std <= 1e-9 * abs(interval.mean):
        # Error rates are discrete, so differences can tie by chance. A t-test would give p = 0.
        p_value = stats.binomtest(0, pair_count).pvalue if interval.mean else 1.0
        return Difference("sign test", pair_count, MeanInterval(interval.mean), p_value)
    p_value = stats.ttest_rel(first_values, second_values).pvalue
    effect_size = interval.mean / interval.std
    return Difference("paired t-test", pair_count, interval, p_value, effect_size, pair_count - 1)


def _compare_unpaired(first: np.ndarray, second: np.ndarray) -> Difference:
    mean_difference = float(first.mean() - second.mean())
    if min(len(first), len(second)) < 2 or not (np.ptp(first) and np.ptp(second)):
        return Difference("none", 0, MeanInterval(mean_difference))
    test = stats.ttest_ind(first, second, equal_var=False)
    pooled_std = float(np.sqrt((first.var(ddof=1) + second.var(ddof=1)) / 2))
    interval = MeanInterval(mean_difference, pooled_std, *test.confidence_interval(1 - ALPHA))
    effect_size = mean_difference / pooled_std
    return Difference("Welch's t-test", 0, interval, test.pvalue, effect_size, test.df)


def adjust_holm(p_values: Sequence[float]) -> np.ndarray:
    """Return `p_values` adjusted by Holm's method, which bounds the family-wise error rate."""
    adjusted = np.array(p_values, float)
    order = np.argsort(adjusted)[: np.isfinite(adjusted).sum()]  # NaN (no test) sorts last.
    scaled = adjusted[order] * np.arange(len(order), 0, -1)
    adjusted[order] = np.minimum(1, np.maximum.accumulate(scaled))
    return adjusted
