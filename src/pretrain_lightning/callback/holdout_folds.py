"""Assignment of the fit's samples to cross-validation folds, by sample, group or block."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pretrain_lightning.data.dependence import Dependence
from pretrain_lightning.data.folds import assign_stratified_folds, mark_singleton_labels

FOLD_COUNT = 5
NO_HOLDOUT = FOLD_COUNT
"""Id of an empty fold. With this validation fold, training uses all labels."""

_TRAIN_ONLY_FOLD = -1
_BLOCK_LENGTH_IN_LAGS = 2  # Adjacent blocks of this length are nearly uncorrelated.
_GAP_IN_LAGS = 1.5  # Dependence extends beyond the last lag at which it is significant.


@dataclass(frozen=True)
class HoldoutSplit:
    """Folds of the samples that the callback read. The last axis of each array indexes them.

    Attributes:
        validation_masks: For each fold, the labelled samples to score, without exact duplicates.
        train_masks: For each fold, the samples that are independent of its held-out samples.
        cluster_ids: The block or group of each sample. A cluster lies in one fold.
        cluster_type: What a cluster is.
    """

    validation_masks: np.ndarray
    train_masks: np.ndarray
    cluster_ids: np.ndarray
    cluster_type: Literal["sample", "group", "block"]

    @classmethod
    def from_dependence(
        cls,
        dependence: Dependence,
        label_mask: np.ndarray,
        strata: np.ndarray,
        rng: np.random.Generator,
    ) -> HoldoutSplit:
        """Split distinct samples. The only cluster of a class is never held out.

        Blocks without classes form contiguous folds, of which fold 0 is the latest, as in a
        forecast. Other clusters are stratified, since a dataset may be sorted by class.

        Args:
            dependence: The dependence between the samples, which are in the order of the dataset.
            label_mask: Whether each sample has a label.
            strata: Class index of each sample, or zeros.
            rng: The generator that shuffles the clusters.
        """
        max_lag, group_ids = dependence
        first_members = np.unique(group_ids, return_index=True)[1]
        cluster_ids = group_ids
        if max_lag:
            cluster_ids = first_members[group_ids] // (_BLOCK_LENGTH_IN_LAGS * max_lag)
        clusters, first_positions = np.unique(cluster_ids[label_mask], return_index=True)
        cluster_strata = strata[label_mask][first_positions]
        if max_lag and not strata.any():
            cluster_folds = np.arange(len(clusters))[::-1] * FOLD_COUNT // max(1, len(clusters))
        else:
            sort_keys = rng.permutation(len(clusters))
            cluster_folds = assign_stratified_folds(cluster_strata, sort_keys, FOLD_COUNT)
            cluster_folds[mark_singleton_labels(cluster_strata)] = _TRAIN_ONLY_FOLD
        folds_by_cluster = np.full(cluster_ids.max() + 1, _TRAIN_ONLY_FOLD)
        folds_by_cluster[clusters] = cluster_folds
        holdout_masks = folds_by_cluster[cluster_ids] == np.arange(FOLD_COUNT)[:, None]
        gap = math.ceil(_GAP_IN_LAGS * max_lag)
        train_masks = np.array([~_dilate_mask(mask, gap) for mask in holdout_masks])
        has_groups = len(first_members) < len(group_ids)
        cluster_type: Literal["sample", "group"] = "group" if has_groups else "sample"
        return cls(
            holdout_masks & label_mask,
            train_masks,
            cluster_ids,
            "block" if max_lag else cluster_type,
        )

    def expand_duplicates(self, distinct_indices: np.ndarray) -> HoldoutSplit:
        """Return the split of samples that equal this split's samples at `distinct_indices`."""
        return HoldoutSplit(
            self.validation_masks[:, distinct_indices] & mark_first_occurrences(distinct_indices),
            self.train_masks[:, distinct_indices],
            self.cluster_ids[distinct_indices],
            self.cluster_type,
        )

    def count_validation_samples(self, validation_fold: int) -> int:
        return int(self.validation_masks[validation_fold].sum())

    def count_validation_clusters(self, validation_fold: int) -> int:
        return len(np.unique(self.cluster_ids[self.validation_masks[validation_fold]]))


def mark_first_occurrences(values: np.ndarray) -> np.ndarray:
    mask = np.zeros(len(values), bool)
    mask[np.unique(values, return_index=True)[1]] = True
    return mask


def _dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Return the mask of the positions within `radius` of a true element of `mask`."""
    return np.convolve(mask, np.ones(2 * radius + 1))[radius : radius + len(mask)] > 0
