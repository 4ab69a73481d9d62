"""95% confidence intervals of error metrics. Samples with the same cluster id may be dependent."""

import math

import numpy as np
import torch
from torch import Tensor

from pretrain_lightning.evaluation.estimates import MeanEstimate
from pretrain_lightning.semisupervised.tasks import MultiLabel, Regression, Task

Interval = tuple[float, float]

_PRIOR_KURTOSIS = 9.0  # The kurtosis of Student's t with 5 degrees of freedom.
_PRIOR_SAMPLE_COUNT = 1_000  # The weight of that prior against the empirical kurtosis.


def linearize_weighted_losses(sample_losses: Tensor, weights: np.ndarray | None) -> Tensor:
    """Return values whose unweighted mean and standard error are those of the weighted mean.

    Args:
        sample_losses: Losses of shape (samples, loss terms).
        weights: Sample weights of shape (samples,), or None for uniform weights.
    """
    if weights is None:
        return sample_losses
    relative_weights = torch.from_numpy(weights / weights.mean())[:, None]
    mean = (relative_weights * sample_losses).mean(0)
    return mean + relative_weights * (sample_losses - mean)


def compute_task_interval(
    task: Task, sample_losses: np.ndarray, cluster_ids: np.ndarray, output_count: int
) -> Interval:
    """Return the interval of `task.metric`, from the output of `task.compute_sample_losses`."""
    if isinstance(task, Regression):
        squared_errors = (sample_losses * task.scales.square().numpy()).mean(1)
        return compute_rmse_interval(squared_errors, cluster_ids)
    decisions_per_sample = output_count if isinstance(task, MultiLabel) else 1
    return compute_error_interval(sample_losses[:, 0], cluster_ids, decisions_per_sample)


def compute_error_interval(
    errors: np.ndarray, cluster_ids: np.ndarray, decisions_per_sample: int = 1
) -> Interval:
    """Return Wilson's interval at the effective sample size. Its width is nonzero without errors.

    Args:
        errors: The error rate of each sample, from 0 to 1.
        cluster_ids: The cluster of each sample.
        decisions_per_sample: Number of binary predictions that each entry of `errors` averages.
    """
    estimate = MeanEstimate.from_samples(errors, cluster_ids)
    error_rate, standard_error, _ = estimate
    quantile = estimate.critical_value
    variance = error_rate * (1 - error_rate)
    effective_size = float(len(np.unique(cluster_ids)))
    if errors.min() < errors.max() and standard_error:
        effective_size = min(decisions_per_sample * len(errors), variance / standard_error**2)
    centre = error_rate + quantile**2 / (2 * effective_size)
    margin = quantile * math.sqrt(
        variance / effective_size + (quantile / (2 * effective_size)) ** 2
    )
    denominator = 1 + quantile**2 / effective_size
    low = (centre - margin) / denominator
    high = (centre + margin) / denominator
    return max(0, min(low, error_rate)), min(1, max(high, error_rate))


def compute_mean_interval(values: np.ndarray, cluster_ids: np.ndarray) -> Interval:
    """Return the cluster-robust t interval for the mean of `values`."""
    return MeanEstimate.from_samples(values, cluster_ids).interval


def compute_rmse_interval(squared_errors: np.ndarray, cluster_ids: np.ndarray) -> Interval:
    """Return a t interval for the logarithm of the mean squared error, as bounds of the RMSE.

    A small sample of heavy-tailed errors usually lacks the largest ones, and so underestimates
    both the RMSE and its variance. The upper bound therefore shrinks the variance towards that of
    `_PRIOR_KURTOSIS`, where that is larger.
    """
    estimate = MeanEstimate.from_samples(squared_errors, cluster_ids)
    mean, standard_error, _ = estimate
    quantile = estimate.critical_value
    sample_count = len(squared_errors)
    log_variance = (standard_error / (mean or 1)) ** 2
    prior_log_variance = (_PRIOR_KURTOSIS - 1) / sample_count
    prior_weight = _PRIOR_SAMPLE_COUNT / (_PRIOR_SAMPLE_COUNT + sample_count)
    upper_log_variance = log_variance + prior_weight * max(0, prior_log_variance - log_variance)
    return (
        math.sqrt(mean * math.exp(-quantile * math.sqrt(log_variance))),
        math.sqrt(mean * math.exp(quantile * math.sqrt(upper_log_variance))),
    )
