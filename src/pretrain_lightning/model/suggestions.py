"""Active learning: selection of uncertain and diverse samples to label next."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from pretrain_lightning.data.components import compute_principal_components
from pretrain_lightning.data.labels import normalize_label
from pretrain_lightning.data.rows import get_chunk_size
from pretrain_lightning.data.source import InputBlock
from pretrain_lightning.data.table.numerals import MISSING_MARKERS
from pretrain_lightning.data.targets import TargetEncoder
from pretrain_lightning.errors import InputError
from pretrain_lightning.nn.network import Ensemble, TrainedModule
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.semisupervised.propagation import NeighbourGraph

MAX_SUGGESTION_COUNT = 2_000
MAX_CANDIDATE_COUNT = 20_000
"""Size of the random subsample that represents a larger pool."""

_CANDIDATES_PER_SUGGESTION = 5  # Number of uncertain samples clustered per requested sample.
_MAX_FEATURE_COUNT = 256
_COMPONENT_COUNT = 48
_DIFFUSION_ALPHA = 0.6


class PoolBlock(NamedTuple):
    """Consecutive samples of a pool. All fields have one entry per sample."""

    inputs: np.ndarray
    fingerprints: np.ndarray
    label_mask: np.ndarray


class Candidates(NamedTuple):
    """Distinct unlabelled samples of a pool. All fields have one entry per sample."""

    pool_indices: np.ndarray
    fingerprints: np.ndarray
    features: np.ndarray
    uncertainty: np.ndarray

    def take(self, indices: np.ndarray) -> Candidates:
        return Candidates(*(array[indices] for array in self))


class Suggestions(NamedTuple):
    indices: np.ndarray
    files: list[str] | None
    """The samples' relative paths, if the pool is a directory of files."""


class Scorer:
    """The label-independent features and the predictive uncertainty of preprocessed samples."""

    def __init__(
        self, module: TrainedModule, pretrained_stack: Stack | None, target: TargetEncoder | None
    ):
        self._module = module
        self._pretrained_stack = pretrained_stack
        self._target = target
        self._projection: Tensor | None = None

    @torch.no_grad()
    def compute_features(self, x: Tensor) -> Tensor:
        """Return the pretrained features of `x`, or `x` itself for a model without pretraining.

        A random projection, which preserves distances, limits the width to `_MAX_FEATURE_COUNT`.
        """
        x = self._pretrained_stack(x).flatten(1) if self._pretrained_stack else x
        if x.shape[1] <= _MAX_FEATURE_COUNT:
            return x
        if self._projection is None:
            generator = torch.Generator().manual_seed(0)
            self._projection = torch.randn(x.shape[1], _MAX_FEATURE_COUNT, generator=generator)
        return x @ self._projection

    @torch.no_grad()
    def compute_uncertainty(self, x: Tensor) -> Tensor:
        """Return the margin uncertainty, the ensemble variance in regression, or else zeros."""
        module = self._module
        target = self._target
        if target and not target.scales:
            return compute_margin_uncertainty(module(x), target)
        if isinstance(module, Ensemble):
            return torch.stack([member(x) for member in module.members]).var(0).sum(1)
        return x.new_zeros(len(x))


def compute_margin_uncertainty(logits: Tensor, target: TargetEncoder) -> Tensor:
    """Return 1 minus the margin of the top two probabilities, summed over multi-label outputs."""
    if target.labels:
        return 2 * (-logits.abs()).sigmoid().sum(1)
    top_probability, runner_up_probability = logits.double().softmax(1).topk(2).values.T
    return (1 - top_probability + runner_up_probability).float()


def get_label_mask(
    block: InputBlock, target_names: Sequence[str], target: TargetEncoder | None
) -> np.ndarray:
    """Return a mask of the labelled samples in `block`.

    A file is labelled if its top-level directory is a class of `target`. A table's row is labelled
    if it has a value in one of the columns `target_names`.
    """
    label_mask = np.zeros(len(block.index), bool)
    classes = {normalize_label(label) for label in (target and target.classes) or ()}
    no_label_markers = {normalize_label(marker) for marker in (target.no_label if target else ())}
    missing_markers = (MISSING_MARKERS | no_label_markers) - classes
    for name in target_names:
        if (cells := block.read_column(name, False)) is None:
            continue
        value_indices, unique_values = pd.factorize(pd.Series(cells, dtype=object))
        labels = map(normalize_label, unique_values)
        if block.index.name == "file":
            is_label = [label in classes for label in labels]
        else:
            is_label = [label not in missing_markers for label in labels]
        label_mask |= np.array([*is_label, False])[value_indices]  # NaN has the index -1.
    return label_mask


def subsample_pool(
    blocks: Iterable[PoolBlock], labelled_fingerprints: np.ndarray, scorer: Scorer, max_width: int
) -> Candidates:
    """Return up to `MAX_CANDIDATE_COUNT` distinct unlabelled samples, with their scores.

    The samples with the lowest hashes are retained, so duplicates are retained or dropped together.

    Args:
        blocks: The pool, in order.
        labelled_fingerprints: Sorted fingerprints of the labelled training samples.
        scorer: The source of the features and the uncertainty.
        max_width: The width of the network's widest layer, which determines the chunk size.
    """
    # The salt depends on the label count, so that each labelling round gets a new subsample.
    salt = np.uint64(0x9E3779B97F4A7C15 * (2 * len(labelled_fingerprints) + 1) % 2**64)
    reservoir: list[Candidates] = []
    sample_count = 0
    max_hash = np.iinfo(np.uint64).max
    excluded_fingerprints = [labelled_fingerprints]

    def merge_reservoir() -> Candidates:
        merged = Candidates(*map(np.concatenate, zip(*reservoir, strict=True)))
        _, unique_indices = np.unique(merged.fingerprints * salt, return_index=True)
        return merged.take(unique_indices[:MAX_CANDIDATE_COUNT])

    for inputs, fingerprints, label_mask in blocks:
        excluded_fingerprints.append(fingerprints[label_mask])
        indices = np.flatnonzero(~label_mask & (fingerprints * salt <= max_hash))
        indices = indices[~_is_in_sorted(fingerprints[indices], labelled_fingerprints)]
        if len(indices):
            chunks = torch.from_numpy(inputs[indices]).split(get_chunk_size(max_width))
            features = _map_chunks(scorer.compute_features, chunks)
            uncertainty = _map_chunks(scorer.compute_uncertainty, chunks)
            reservoir.append(
                Candidates(sample_count + indices, fingerprints[indices], features, uncertainty)
            )
        sample_count += len(inputs)
        if sum(len(entry.pool_indices) for entry in reservoir) > 2 * MAX_CANDIDATE_COUNT:
            reservoir = [merge_reservoir()]
            if len(reservoir[0].pool_indices) == MAX_CANDIDATE_COUNT:
                max_hash = (reservoir[0].fingerprints * salt).max()
    if reservoir:
        candidates = merge_reservoir()
        unlabelled_mask = ~np.isin(candidates.fingerprints, np.concatenate(excluded_fingerprints))
        if unlabelled_mask.any():
            return candidates.take(unlabelled_mask)
    raise InputError(
        f"None of the {sample_count:,} samples is left to label: all are labelled or duplicate "
        "a labelled sample. Pass unlabelled samples."
    )


def select_candidates(candidates: Candidates, count: int) -> np.ndarray:
    """Return the pool indices of the central samples of `count` clusters, the largest first."""
    candidate_count = len(candidates.pool_indices)
    if candidate_count <= count:
        if candidate_count < count:
            warnings.warn(
                f"Only {candidate_count:,} distinct samples are left to label.", stacklevel=1
            )
        return np.sort(candidates.pool_indices)
    points = project_for_clustering(candidates.features)
    if candidates.uncertainty.any():
        ranking = np.argsort(-candidates.uncertainty, kind="stable")
        uncertain_indices = ranking[: _CANDIDATES_PER_SUGGESTION * count]
        selected_indices = uncertain_indices[
            select_cluster_centres(points[uncertain_indices], count)
        ]
        return candidates.pool_indices[selected_indices]
    # Diffusion moves each point towards its neighbours, so clusters follow the dense regions.
    x = torch.from_numpy(points)
    graph = NeighbourGraph.from_features(functional.normalize(x))
    diffused_points = graph.diffuse(x, _DIFFUSION_ALPHA).numpy()
    return candidates.pool_indices[select_cluster_centres(diffused_points, count)]


def project_for_clustering(features: np.ndarray) -> np.ndarray:
    """Project `features`, of shape (samples, features), into the space used for clustering."""
    return compute_principal_components(features, _COMPONENT_COUNT)


def select_cluster_centres(points: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `points` nearest to `count` k-means centres, by cluster size."""
    from sklearn.cluster import KMeans  # Deferred: slow to import.

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Duplicate points leave clusters empty.
        kmeans = KMeans(count, max_iter=20, random_state=0).fit(points)
    cluster_ids = kmeans.labels_
    distances = np.square(points - kmeans.cluster_centers_[cluster_ids]).sum(1)
    order = np.lexsort((distances, cluster_ids, -np.bincount(cluster_ids)[cluster_ids]))
    is_nearest = np.diff(cluster_ids[order], prepend=-1) != 0
    return np.concatenate([order[is_nearest], order[~is_nearest]])[:count]


def _is_in_sorted(values: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Return `np.isin(values, sorted_values)` without sorting `sorted_values` on every call."""
    return np.searchsorted(sorted_values, values, "right") > np.searchsorted(sorted_values, values)


def _map_chunks(function: Callable[[Tensor], Tensor], chunks: Iterable[Tensor]) -> np.ndarray:
    return torch.cat([function(chunk) for chunk in chunks]).numpy()
