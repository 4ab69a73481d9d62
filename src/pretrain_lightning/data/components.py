"""Principal component analysis."""

from typing import Any

import numpy as np


def compute_principal_axes(samples: Any, count: int) -> np.ndarray:
    """Return up to `count` axes, shaped (axes, columns), of dense or sparse `samples`.

    `samples` are not centred.
    """
    from sklearn.utils.extmath import randomized_svd  # Deferred: slow to import.

    return randomized_svd(samples, min(count, *samples.shape), random_state=0)[2]


def compute_principal_components(features: np.ndarray, count: int) -> np.ndarray:
    """Project dense `features` of shape (samples, columns) onto at most `count` principal axes."""
    centred = features - features.mean(0)
    return centred @ compute_principal_axes(centred, count).T
