"""The test for a correlation between paired samples, such as consecutive ones."""

import math

import numpy as np

_MIN_CORRELATION = 0.1
_MIN_Z_SCORE = 3.5


def compute_pair_correlation(values: np.ndarray, pair_starts: np.ndarray, lag: int = 1) -> float:
    """Correlate rows `pair_starts` and `pair_starts + lag` of centred (rows, columns) `values`."""
    first_rows = values[pair_starts]
    second_rows = values[pair_starts + lag]
    sum_of_squares = (first_rows**2 + second_rows**2).sum()
    return float(2 * (first_rows * second_rows).sum() / (sum_of_squares or 1))


def compute_correlation_threshold(pair_count: int) -> float:
    """Return the lowest correlation of `pair_count` pairs that is significant and relevant.

    For independent samples, the standard deviation of the correlation is at most 1 / √`pair_count`.
    """
    return max(_MIN_CORRELATION, _MIN_Z_SCORE / math.sqrt(pair_count or 1))
