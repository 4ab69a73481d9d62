"""Conformal prediction intervals from the residuals of held-out samples."""

import math

import numpy as np
from pydantic import BaseModel

from pretrain_lightning.errors import InputError

_MAX_KNOT_COUNT = 4
_PRIOR_SAMPLE_COUNT = 10
_MAX_SCORE_COUNT = 999
_MIN_SCORE_COUNT = 99  # Residuals reserved for the scores, so that a level of 0.99 is possible.
_SCALE_FRACTION = 0.25
_MAX_SCALE_COUNT = 1_000


class ConformalCalibration(BaseModel):
    """One target's intervals, by normalised conformal prediction (Papadopoulos et al., 2008).

    A residual is divided by the mean residual of similar predictions, so the interval's width
    adapts to the error. The scale and the scores come from disjoint residuals. The scores are then
    exchangeable with that of a new sample, so the expected coverage is at least the level.
    """

    knots: list[float]
    """The predicted values between which `spreads` is interpolated."""
    spreads: list[float]
    """The residual scale at each knot."""
    scores: list[float]
    """Normalised residuals in ascending order, or `_MAX_SCORE_COUNT` quantiles of them."""

    @classmethod
    def fit(cls, predictions: np.ndarray, targets: np.ndarray) -> ConformalCalibration:
        """Calibrate on held-out `predictions` and `targets`, both of shape (samples,)."""
        residuals = np.abs(targets - predictions)
        order = np.random.default_rng(0).permutation(len(residuals))
        scale_indices, score_indices = np.split(order, [_get_scale_count(len(residuals))])
        knots, scales = _fit_scale(predictions[scale_indices], residuals[scale_indices])
        scores = np.sort((residuals / np.interp(predictions, knots, scales))[score_indices])
        quantile_count = min(len(scores), _MAX_SCORE_COUNT)
        numerators = np.arange(1, quantile_count + 1) * (len(scores) + 1)
        ranks = -(-numerators // (quantile_count + 1))  # Ceiling division.
        return cls(knots=knots, spreads=scales, scores=scores[ranks - 1].tolist())

    def compute_bounds(
        self, predictions: np.ndarray, level: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper bounds around `predictions` with the coverage `level`."""
        if not 0 < level < 1:
            raise InputError(
                f"interval={level} is not a valid level. Pass a fraction between 0 and 1, such as "
                "0.9."
            )
        score_count = len(self.scores)
        rank = math.ceil(level * (score_count + 1) - 1e-9)
        if rank > score_count:
            max_level = math.floor(1000 * score_count / (score_count + 1)) / 1000
            hint = "Lower it, or add labels" if score_count < _MAX_SCORE_COUNT else "Lower it"
            raise InputError(
                f"This model's {score_count:,} residuals allow a level of at most {max_level}. "
                f"{hint}."
            )
        margin = self.scores[rank - 1] * np.interp(predictions, self.knots, self.spreads)
        return predictions - margin, predictions + margin


def _get_scale_count(residual_count: int) -> int:
    """Return the number of residuals that fit the scale: 0 if they would not fill two bins."""
    scale_count = min(
        int(_SCALE_FRACTION * residual_count), residual_count - _MIN_SCORE_COUNT, _MAX_SCALE_COUNT
    )
    return scale_count if scale_count >= 2 * _PRIOR_SAMPLE_COUNT else 0


def _fit_scale(predictions: np.ndarray, residuals: np.ndarray) -> tuple[list[float], list[float]]:
    """Return each bin's median prediction, and its mean residual shrunk to the overall mean."""
    if not residuals.any():
        return [0.0], [1.0]
    bin_count = min(_MAX_KNOT_COUNT, 1 + len(residuals) // (2 * _PRIOR_SAMPLE_COUNT))
    bins = np.array_split(predictions.argsort(), bin_count)
    prior_sum = _PRIOR_SAMPLE_COUNT * residuals.mean()
    knots = [float(np.median(predictions[indices])) for indices in bins]
    scales = [
        float(residuals[indices].sum() + prior_sum) / (len(indices) + _PRIOR_SAMPLE_COUNT)
        for indices in bins
    ]
    return knots, scales


def fit_conformal_calibrations(
    predictions: np.ndarray, targets: np.ndarray
) -> list[ConformalCalibration]:
    """Fit one calibration per target, from unscaled arrays of shape (samples, targets)."""
    return [
        ConformalCalibration.fit(prediction_column, target_column)
        for prediction_column, target_column in zip(predictions.T, targets.T, strict=True)
    ]
