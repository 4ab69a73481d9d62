"""Lower limits that keep the predictions of a positive regression target positive."""

import numpy as np
from pydantic import BaseModel

MIN_LABEL_COUNT = 20
"""Minimum n: after n non-negative labels, P(next label is negative) <= 1 / (n + 1)."""

_FLOOR_FRACTION = 0.01  # New values can lie below the smallest label, so the floor is far lower.


class TargetRange(BaseModel):
    """Minimum label of each target, and the number of labels observed."""

    min_values: list[float]
    label_count: int

    @classmethod
    def fit(cls, values: np.ndarray, train_indices: np.ndarray) -> TargetRange:
        """Measure the training labels. A held-out label counts only if it is not positive.

        Args:
            values: All labels, of shape (samples, targets), with NaN where one is missing.
            train_indices: The labelled samples of the training split.
        """
        overall_minima = np.nanmin(values, axis=0)
        min_values = np.where(overall_minima > 0, values[train_indices].min(axis=0), overall_minima)
        return cls(min_values=min_values.tolist(), label_count=len(train_indices))

    def merge(self, other: TargetRange) -> TargetRange:
        """Return the range of both sets of labels. The sets may overlap, so counts do not add."""
        return TargetRange(
            min_values=np.minimum(self.min_values, other.min_values).tolist(),
            label_count=max(self.label_count, other.label_count),
        )

    @property
    def floors(self) -> np.ndarray:
        """Lower limit of each target's predictions and bounds: positive, 0, or −inf for none.

        Clipping at a floor never increases the error on a value at or above that floor, and never
        removes such a value from an interval.
        """
        min_values = np.array(self.min_values)
        has_floor = (min_values >= 0) & (self.label_count >= MIN_LABEL_COUNT)
        return np.where(has_floor, _FLOOR_FRACTION * min_values, -np.inf)
