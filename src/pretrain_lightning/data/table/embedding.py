"""Piecewise-linear encoding of numeric features (Gorishniy et al., 2022).

The encoding helps a network to fit functions that change sharply with one feature.
"""

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

_MAX_BIN_COUNT = 8
_MAX_FEATURE_COUNT = 2_000  # Total bin budget. A very wide table gets fewer bins, or none.
_PER_VALUE_FEATURE_BUDGET = 600  # Within it, a low-cardinality column gets one bin per value.
_OUTPUT_SCALE = 1.5


class PiecewiseLinearEmbedding(BaseModel):
    """Embedding with a ramp from 0 to 1 per bin, and an indicator per column with NaN."""

    columns: list[int] = []
    """Column index of each bin."""
    lows: list[float] = []
    """Lower edge of each bin."""
    highs: list[float] = []
    """Upper edge of each bin."""
    means: list[float] = []
    """Training mean of each bin's ramp."""
    gaps: list[int] = []
    """Indices of the columns that have a missing-value indicator."""

    @classmethod
    def fit(cls, scaled_values: np.ndarray, missing_mask: np.ndarray) -> PiecewiseLinearEmbedding:
        """Fit the bins to `scaled_values`. Both arrays have shape (rows, columns)."""
        embedding = cls(gaps=np.flatnonzero(missing_mask.any(0)).tolist())
        column_count = scaled_values.shape[1]
        bin_count = min(_MAX_BIN_COUNT, _MAX_FEATURE_COUNT // max(1, column_count))
        column_budget = _PER_VALUE_FEATURE_BUDGET // max(1, column_count)
        max_distinct_count = max(bin_count, min(3 * bin_count, column_budget))
        for column_index in range(column_count if bin_count > 2 else 0):
            values = scaled_values[~missing_mask[:, column_index], column_index]
            edges = _compute_bin_edges(values, bin_count, max_distinct_count)
            if len(edges) > 2:
                embedding.columns += [column_index] * (len(edges) - 1)
                embedding.lows += edges[:-1].tolist()
                embedding.highs += edges[1:].tolist()
        embedding.means = embedding._compute_ramps(torch.from_numpy(scaled_values)).mean(0).tolist()
        return embedding

    @property
    def source_columns(self) -> list[int]:
        """Index of the input column of each output feature."""
        return [*self.columns, *self.gaps]

    def transform(self, scaled_values: Tensor, missing_mask: Tensor) -> Tensor:
        """Return the bin features and then the indicators, for inputs of shape (rows, columns)."""
        features = []
        if self.columns:
            features.append(self.encode_bins(scaled_values))
        if self.gaps:
            features.append(missing_mask[:, self.gaps].float())
        return torch.cat(features, 1)

    def encode_bins(self, scaled_values: Tensor) -> Tensor:
        """Return the centred and scaled ramps, of shape (rows, bins)."""
        ramps = self._compute_ramps(scaled_values)
        return (ramps - scaled_values.new_tensor(self.means)) * _OUTPUT_SCALE

    def _compute_ramps(self, scaled_values: Tensor) -> Tensor:
        lows = scaled_values.new_tensor(self.lows)
        highs = scaled_values.new_tensor(self.highs)
        return ((scaled_values[:, self.columns] - lows) / (highs - lows)).clamp(0, 1)


def _compute_bin_edges(values: np.ndarray, bin_count: int, max_distinct_count: int) -> np.ndarray:
    """Return quantile edges, or the distinct `values` if there are at most `max_distinct_count`."""
    distinct_values, counts = np.unique(values, return_counts=True)
    if len(distinct_values) <= max_distinct_count:
        return distinct_values
    # Counts are capped, so that a dominant value does not absorb most of the quantiles.
    cumulative_counts = np.minimum(counts, len(values) / bin_count).cumsum()
    thresholds = np.linspace(0, cumulative_counts[-1], bin_count + 1)
    return np.unique(distinct_values[np.searchsorted(cumulative_counts, thresholds)])
