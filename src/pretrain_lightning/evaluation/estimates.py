"""The mean of a sample with its standard error: the basis of every t interval and paired test."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

ALPHA = 0.05
"""The significance level of all intervals and tests."""


class MeanEstimate(NamedTuple):
    """An estimate of a mean. For a paired comparison, estimate the mean of the differences."""

    mean: float
    standard_error: float
    degrees_of_freedom: int

    @classmethod
    def from_samples(cls, values: ArrayLike, clusters: np.ndarray | None = None) -> MeanEstimate:
        """Estimate the mean of `values`, which has shape (samples,).

        Args:
            values: The observations. With fewer than two, the standard error is 0.
            clusters: A cluster id for each value, which makes the standard error cluster-robust. A
                single cluster gives no variance, so its values count as independent.
        """
        values = np.asarray(values)
        if not len(values):
            return cls(0.0, 0.0, 0)
        residuals = values.astype(float) - values.astype(float).mean()
        if clusters is not None:
            cluster_indices = np.unique(clusters, return_inverse=True)[1]
            if cluster_indices.any():
                residuals = np.bincount(cluster_indices, residuals)
        degrees_of_freedom = len(residuals) - 1
        sum_variance = (residuals**2).sum() * len(residuals) / max(1, degrees_of_freedom)
        return cls(float(values.mean()), math.sqrt(sum_variance) / len(values), degrees_of_freedom)

    @classmethod
    def from_variance(cls, mean: float, variance: float, sample_count: int) -> MeanEstimate:
        """Estimate from the `variance` of single samples, which rounding may have made negative."""
        return cls(mean, math.sqrt(max(0, variance) / sample_count), sample_count - 1)

    @property
    def t_statistic(self) -> float:
        """The ratio `mean / standard_error`: infinite for constant values, 0 for one value."""
        if not (self.mean and self.degrees_of_freedom):
            return 0.0
        return self.mean / self.standard_error if self.standard_error else self.mean * math.inf

    @property
    def critical_value(self) -> float:
        """The two-sided quantile of Student's t for `ALPHA`."""
        from scipy.special import stdtrit  # Deferred: slow to import, unused in inference.

        return float(stdtrit(max(1, self.degrees_of_freedom), 1 - ALPHA / 2))

    @property
    def interval(self) -> tuple[float, float]:
        """The bounds of the t confidence interval of `mean`."""
        margin = self.critical_value * self.standard_error
        return self.mean - margin, self.mean + margin


def compute_paired_t_statistic(losses: ArrayLike, baseline_losses: ArrayLike) -> float:
    """Return the mean of `losses - baseline_losses`, of shape (samples,), in standard errors."""
    return MeanEstimate.from_samples(np.asarray(losses) - np.asarray(baseline_losses)).t_statistic
