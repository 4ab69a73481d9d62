"""Detection of dependent samples in tensors: autocorrelation, overlap and near-duplicates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pretrain_lightning.data.autocorrelation import (
    compute_correlation_threshold,
    compute_pair_correlation,
)

_MAX_FEATURE_COUNT = 256
_MIN_DISTINCT_VALUE_COUNT = 10  # With fewer, the sorted values of independent samples coincide.
_LAG_GROWTH_FACTOR = 1.1
_NEIGHBOUR_COUNT = 50
_DISTANCE_CHUNK_SIZE = 512
_MIN_SPACING_SCORE = 8.5  # Of 50 exponential spacings, one exceeds it with a probability of 1%.
_MAX_DISTANCE_RATIO = 0.8
_MAX_GROUP_FRACTION = 0.1
_MAX_GROUP_FRACTION_OF_CLASS = 1 / 3
_MIN_GROUPED_FRACTION = 0.2
_MIN_ADJACENT_FRACTION = 0.1
_SHINGLE_LENGTH = 8
_MAX_SHINGLED_VALUE_COUNT = 4_000_000
_MAX_SHINGLE_FREQUENCY = 0.25  # A more frequent shingle is part of a template.
_MIN_SHARED_SHINGLE_FRACTION = 0.2


class Dependence(NamedTuple):
    """Dependence between samples that are given in the order of their dataset.

    Attributes:
        max_lag: Largest distance in that order at which samples are dependent, or 0.
        group_ids: An id per sample, which is equal for directly or transitively dependent samples
            at any distance.
    """

    max_lag: int
    group_ids: np.ndarray


def detect_dependence(
    inputs: Sequence[Sequence[np.ndarray]], strata: np.ndarray, targets: np.ndarray | None = None
) -> Dependence:
    """Test distinct samples, in the order of their dataset, for dependence.

    Args:
        inputs: For each input of the network, the flattened values of every sample. Their lengths
            may differ. Integers are ids, such as tokens, and are tested only for overlap.
        strata: Class index of each sample, or zeros. Similarity within a class is no dependence.
        targets: Regression targets of shape (samples, outputs), or None.
    """
    sample_count = len(strata)
    features = [
        matrix
        for samples in inputs
        if samples[0].dtype.kind == "f"
        for matrix in _extract_features(samples)
    ]
    no_pairs = np.zeros((2, 0), int)
    pairs = np.hstack(
        [no_pairs, *(_find_near_duplicate_pairs(matrix, strata) for matrix in features)]
    )
    overlaps = np.hstack([no_pairs, *map(_find_overlapping_pairs, inputs)])
    overlap_lag = int(np.quantile(overlaps[1] - overlaps[0], 0.99)) if overlaps.size else 0
    # Overlapping windows form one chain, which can be cut only if they are in order.
    if overlap_lag > _MAX_GROUP_FRACTION * sample_count:
        pairs = np.hstack([pairs, overlaps])
        overlap_lag = 0
    group_ids = _label_components(pairs, sample_count)
    signals = features if targets is None else [*features, _select_columns(targets)]
    # Copies at a distance, as in a concatenation of augmented datasets, resemble their neighbours
    # only by their augmentation, so their originals decide. Adjacent groups may be incomplete.
    first_members = np.unique(group_ids, return_index=True)[1]
    has_adjacent_members = np.sum(np.diff(group_ids) == 0) > _MIN_ADJACENT_FRACTION * sample_count
    originals = [signal[first_members] for signal in signals]
    is_serial = has_adjacent_members or _find_max_lag(originals, strata[first_members])
    max_lag = _find_max_lag(signals, strata) if is_serial else 0
    return Dependence(max(max_lag, overlap_lag), group_ids)


def _extract_features(samples: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return (samples, features) matrices of the values and, if informative, the sorted values.

    Sorted values are invariant to flips and rotations, and nearly so to shifts.
    """
    length = min(map(len, samples))
    columns = np.linspace(0, length - 1, min(length, _MAX_FEATURE_COUNT)).astype(int)
    values = _select_columns(np.stack([sample[columns] for sample in samples]))
    quantiles = _select_columns(np.stack([np.sort(sample[:length])[columns] for sample in samples]))
    distinct_counts = 1 + np.count_nonzero(np.diff(quantiles, axis=1), axis=1)
    if np.median(distinct_counts) < _MIN_DISTINCT_VALUE_COUNT:
        return [values]
    return [values, quantiles]


def _select_columns(matrix: np.ndarray) -> np.ndarray:
    """Return at most `_MAX_FEATURE_COUNT` columns as float64, with 0 for non-finite values."""
    step = max(1, -(-matrix.shape[1] // _MAX_FEATURE_COUNT))
    return np.nan_to_num(matrix[:, ::step].astype(float), posinf=0, neginf=0)


def _subtract_class_means(values: np.ndarray, strata: np.ndarray) -> np.ndarray:
    residuals = np.empty_like(values)
    for stratum in np.unique(strata):
        class_values = values[strata == stratum]
        class_values = class_values - class_values[0]  # Makes constant columns exactly 0.
        residuals[strata == stratum] = class_values - class_values.mean(0)
    return residuals


def _find_max_lag(signals: Sequence[np.ndarray], strata: np.ndarray) -> int:
    """Return the last lag before none of `signals` has a significant autocorrelation."""
    residuals = [_subtract_class_means(signal, strata) for signal in signals]

    def is_correlated(signal: np.ndarray, lag: int) -> bool:
        pair_starts = np.arange(len(signal) - lag)
        correlation = compute_pair_correlation(signal, pair_starts, lag)
        return correlation > compute_correlation_threshold(len(pair_starts))

    lag = 1
    while any(is_correlated(signal, lag) for signal in residuals):
        lag = max(lag + 1, int(_LAG_GROWTH_FACTOR * lag))
    return lag - 1


def _find_overlapping_pairs(samples: Sequence[np.ndarray]) -> np.ndarray:
    """Return the (2, pairs) indices of samples that share many shingles (runs of exact values)."""
    max_length = _MAX_SHINGLED_VALUE_COUNT // len(samples)
    shingles = [_hash_shingles(sample[:max_length]) for sample in samples]
    shingle_counts = np.array([len(hashes) for hashes in shingles])
    rows = np.repeat(np.arange(len(samples)), shingle_counts)
    _, columns, frequencies = np.unique(
        np.concatenate(shingles), return_inverse=True, return_counts=True
    )
    is_shared = (frequencies > 1) & (frequencies <= _MAX_SHINGLE_FREQUENCY * len(samples))
    entries = (rows[is_shared[columns]], columns[is_shared[columns]])
    shape = (len(samples), len(frequencies))
    incidence = sparse.csr_array((np.ones(len(entries[0]), np.int32), entries), shape)
    shared_counts = sparse.triu(incidence @ incidence.T, 1).tocoo()
    pairs = np.stack(shared_counts.coords).astype(int)
    min_counts = _MIN_SHARED_SHINGLE_FRACTION * shingle_counts[pairs].max(0)
    return _discard_rare_pairs(pairs[:, shared_counts.data >= min_counts], len(samples))


def _hash_shingles(values: np.ndarray) -> np.ndarray:
    """Return the distinct hashes of the shingles that have too many values to recur by chance."""
    if len(values) < _SHINGLE_LENGTH:
        return np.zeros(0, np.uint64)
    bits = values.astype(np.float32).view(np.uint32).astype(np.uint64)
    shingles = np.lib.stride_tricks.sliding_window_view(bits, _SHINGLE_LENGTH)
    distinct_counts = 1 + np.count_nonzero(np.diff(np.sort(shingles, 1), axis=1), axis=1)
    multipliers = np.uint64(0x9E3779B97F4A7C15) ** np.arange(_SHINGLE_LENGTH, dtype=np.uint64)
    return np.unique(shingles[distinct_counts >= _SHINGLE_LENGTH - 2] @ multipliers)


def _find_near_duplicate_pairs(features: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Return the (2, pairs) indices of samples in small groups that are far from all others.

    Let d(m) be a sample's distance to its m-th neighbour. For independent samples of a smooth
    density, the spacings m · log(d(m + 1) / d(m)) are independent and exponentially distributed.
    A spacing far above their mean marks the boundary of a group of m + 1 samples.
    """
    sample_count = len(features)
    neighbour_count = min(_NEIGHBOUR_COUNT, sample_count - 1)
    if neighbour_count < 2 or not (scale := features.std(0).sum()):
        return np.zeros((2, 0), int)
    points = torch.from_numpy((features - features.mean(0)) / scale)
    chunk_results = []
    for indices in torch.arange(sample_count).split(_DISTANCE_CHUNK_SIZE):
        all_distances = torch.cdist(points[indices], points)
        all_distances[torch.arange(len(indices)), indices] = torch.inf
        chunk_results.append(all_distances.topk(neighbour_count, largest=False))
    distances = torch.cat([result.values for result in chunk_results]).numpy()
    neighbours = torch.cat([result.indices for result in chunk_results]).numpy()
    log_ratios = np.diff(np.log(distances.clip(min=1e-6)), axis=1)
    ranks = np.arange(1, neighbour_count)
    spacings = ranks * log_ratios
    max_group_sizes = np.minimum(
        _MAX_GROUP_FRACTION * sample_count,
        _MAX_GROUP_FRACTION_OF_CLASS * np.bincount(strata)[strata],
    )
    is_admissible = ranks < max_group_sizes[:, None]
    # Clipping keeps the boundaries themselves from inflating the mean.
    mean_spacing = np.minimum(spacings, _MIN_SPACING_SCORE * np.median(spacings) / np.log(2)).mean()
    is_boundary = (
        is_admissible
        & (spacings > _MIN_SPACING_SCORE * mean_spacing)
        & (log_ratios > -np.log(_MAX_DISTANCE_RATIO))
    )
    rows, positions = np.nonzero(ranks <= (ranks * is_boundary).max(1, keepdims=True))
    pairs = np.stack([rows, neighbours[rows, positions]])
    is_mutual = np.isin(pairs[0] * sample_count + pairs[1], pairs[1] * sample_count + pairs[0])
    pairs = pairs[:, is_mutual]
    group_ids = _label_components(pairs, sample_count)
    is_small = np.bincount(group_ids)[group_ids] <= max_group_sizes
    return _discard_rare_pairs(pairs[:, is_small[pairs].all(0)], sample_count)


def _discard_rare_pairs(pairs: np.ndarray, sample_count: int) -> np.ndarray:
    """Return `pairs`, or none if they contain so few samples that they may be due to chance."""
    return pairs if len(np.unique(pairs)) >= _MIN_GROUPED_FRACTION * sample_count else pairs[:, :0]


def _label_components(pairs: np.ndarray, sample_count: int) -> np.ndarray:
    """Return each sample's connected component in the graph with the edges `pairs`."""
    edges = sparse.coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (sample_count, sample_count))
    return connected_components(edges, directed=False)[1]
