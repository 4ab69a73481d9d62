"""The paired difference between the scores of two sets of weights, with its 95% interval."""

import math
from typing import Literal, NamedTuple

import numpy as np

from pretrain_lightning.evaluation.estimates import MeanEstimate

MAX_LOSS = 1e30
"""Bound at which losses are clipped, so that the statistics of a diverged run stay finite."""

_BLOCK_COUNTS = (32, 16, 8)
_MIN_BLOCK_COUNT = 4
_MAX_BLOCK_CORRELATION = 0.2


class VerdictMetric(NamedTuple):
    """The quantity that a verdict compares.

    Attributes:
        name: "error", "RMSE", or the name of a loss or of a logged metric.
        mode: "min" if lower values are better, and "max" otherwise.
        scale: "rate" for a misclassification rate, "root" for the square root of the mean loss,
            and "linear" for the mean loss itself.
    """

    name: str
    mode: Literal["min", "max"]
    scale: Literal["rate", "root", "linear"] = "linear"

    @classmethod
    def from_task(cls, *, is_classification: bool) -> VerdictMetric:
        return cls("error", "min", "rate") if is_classification else cls("RMSE", "min", "root")

    @property
    def sign(self) -> int:
        """Factor that converts between the metric and a loss."""
        return 1 if self.mode == "min" else -1

    def convert_loss(self, mean_loss: float) -> float:
        return math.sqrt(max(0, mean_loss)) if self.scale == "root" else self.sign * mean_loss


class PairedDifference(NamedTuple):
    """Values of a metric for two sets of weights, on the same samples.

    Attributes:
        before: Value for the reference weights.
        after: Value for the new weights.
        low: Lower bound of the 95% interval of `after − before`.
        high: Upper bound of that interval.
        sample_count: Number of samples.
        z_score: Improvement in standard errors, which is negative if the new weights are worse.
    """

    before: float
    after: float
    low: float
    high: float
    sample_count: int
    z_score: float

    @classmethod
    def from_losses(
        cls,
        before: np.ndarray,
        after: np.ndarray,
        metric: VerdictMetric,
        *,
        cluster_ids: np.ndarray | None = None,
        is_ordered: bool = False,
    ) -> PairedDifference:
        """Compare losses of shape (samples,) or (runs, samples), which are NaN where unscored.

        With several runs, the interval is for the difference between two further runs, so it
        includes the variance between seeds. A single sample gives an unbounded interval.

        Args:
            before: Losses of the reference weights.
            after: Losses of the new weights.
            metric: Conversion of a mean loss to the reported value.
            cluster_ids: Id of each sample's group of dependent samples.
            is_ordered: Whether neighbouring samples may depend on each other.
        """
        losses = np.stack([np.atleast_2d(before), np.atleast_2d(after)])
        scored_mask = ~np.isnan(losses).any((0, 1))
        losses = losses[..., scored_mask].clip(-MAX_LOSS, MAX_LOSS)
        differences = (losses[1] - losses[0]).mean(0)
        if is_ordered:
            cluster_ids = _assign_blocks(differences)
        elif cluster_ids is not None:
            cluster_ids = cluster_ids[scored_mask]
        is_binary = metric.scale == "rate" and bool(np.isin(losses, (0, 1)).all())
        estimate = _estimate_mean(differences, cluster_ids, is_binary=is_binary)
        run_count = losses.shape[1]
        expected = _add_seed_variance(estimate, losses, 1 / run_count)
        low, high = _add_seed_variance(estimate, losses, 1 + 1 / run_count).interval
        if len(differences) < 2:
            low, high = -math.inf, math.inf
        if metric.scale == "rate":
            low, high = max(-1, low), min(1, high)
        loss_before, loss_after = losses.mean((1, 2)).tolist()
        value_before = metric.convert_loss(loss_before)
        if metric.scale == "root":
            bounds = [metric.convert_loss(loss_before + end) - value_before for end in (low, high)]
        else:
            bounds = sorted([metric.sign * low, metric.sign * high])
        return cls(
            before=value_before,
            after=metric.convert_loss(loss_after),
            low=bounds[0],
            high=bounds[1],
            sample_count=len(differences),
            z_score=-expected._replace(mean=float(differences.mean())).t_statistic,
        )


def _estimate_mean(
    differences: np.ndarray, cluster_ids: np.ndarray | None, *, is_binary: bool
) -> MeanEstimate:
    """Return the wider of the estimates for independent and for clustered `differences`.

    For 0/1 errors, each discordant cell gets one pseudo-observation, as in the adjusted Wald
    interval of Bonett and Price (2012), so the interval has a width when few samples differ.
    It uses the sample variance and Student's t, and so is slightly wider than theirs.
    """
    independent = MeanEstimate.from_samples(np.append(differences, [-1, 1] if is_binary else []))
    if cluster_ids is None:
        return independent
    clustered = MeanEstimate.from_samples(differences, cluster_ids)._replace(mean=independent.mean)
    return max(independent, clustered, key=lambda estimate: estimate.interval[1])


def _assign_blocks(differences: np.ndarray) -> np.ndarray:
    """Return ids of contiguous blocks, which are merged while neighbouring means are correlated."""
    positions = np.arange(len(differences))
    residuals = differences - differences.mean()
    for block_count in _BLOCK_COUNTS:
        block_ids = positions * min(block_count, len(positions)) // len(positions)
        sums = np.bincount(block_ids, residuals)
        if sums[1:] @ sums[:-1] <= _MAX_BLOCK_CORRELATION * (sums @ sums):
            return block_ids
    return positions * _MIN_BLOCK_COUNT // len(positions)


def _add_seed_variance(estimate: MeanEstimate, losses: np.ndarray, factor: float) -> MeanEstimate:
    """Add `factor` times the variance between seeds, with Satterthwaite's degrees of freedom.

    Args:
        estimate: The mean difference, with the standard error that is due to the samples.
        losses: The losses of both sets of weights, of shape (2, runs, samples).
        factor: Multiple of the variance of the difference between two single runs.
    """
    run_count = losses.shape[1]
    if run_count < 2:
        return estimate
    variances = np.append(factor * losses.mean(2).var(1, ddof=1), estimate.standard_error**2)
    if not (total_variance := variances.sum()):
        return estimate
    degrees = np.array([run_count - 1, run_count - 1, max(1, estimate.degrees_of_freedom)])
    degrees_of_freedom = 1 / ((variances / total_variance) ** 2 / degrees).sum()
    return MeanEstimate(estimate.mean, math.sqrt(total_variance), round(degrees_of_freedom))
