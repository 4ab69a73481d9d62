"""Cross-validation folds: the training and evaluation samples of each ensemble member."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pretrain_lightning.data.source import DataSource
from pretrain_lightning.errors import InputError

# In forward chaining, this fraction of the members is evaluated, each on a later block.
_EVALUATED_MEMBER_FRACTION = 0.4
_BLOCK_FRACTION = 0.15  # Fraction of the samples in one block.
_MAX_BLOCK_COUNT = 4


@dataclass
class Folds:
    fold_ids: np.ndarray
    """Index of the member that is evaluated on each training sample, or −1 for none."""
    member_count: int
    is_forward_chaining: bool = False
    """Whether a member trains only on samples before its fold, or on all if it has no fold."""

    @classmethod
    def from_source(
        cls,
        source: DataSource,
        train_indices: np.ndarray,
        strata: np.ndarray,
        member_count: int,
        rng: np.random.Generator,
    ) -> Folds:
        """Assign `train_indices` to `member_count` folds, by time or else by stratified cluster.

        Args:
            source: The data source.
            train_indices: The indices of the labelled training samples in `source`.
            strata: The stratum of each sample of `source`.
            member_count: The requested number of ensemble members.
            rng: The generator that shuffles the clusters.
        """
        if source.times is not None:
            fold_ids = _assign_time_blocks(source.times[train_indices], member_count)
        else:
            cluster_ids = source.get_cluster_ids(train_indices)  # One fold per cluster.
            cluster_strata = strata[train_indices][np.unique(cluster_ids, return_index=True)[1]]
            sort_keys = rng.random(len(cluster_strata))
            fold_ids = assign_stratified_folds(cluster_strata, sort_keys, member_count)[cluster_ids]
        min_last_fold = 1 if source.times is None else 0
        if fold_ids.max() < min_last_fold:
            raise InputError(
                f"{source.name} has one distinct labelled row, group or time. Add labelled rows."
            )
        if source.times is None:
            return cls(fold_ids, fold_ids.max() + 1)
        return cls(fold_ids, member_count, is_forward_chaining=True)

    @property
    def evaluated_members(self) -> range:
        return range(self.fold_ids.max() + 1)

    @property
    def final_members(self) -> range:
        """Indices of the members that form the final model."""
        first_member = len(self.evaluated_members) if self.is_forward_chaining else 0
        return range(first_member, self.member_count)

    def get_train_mask(self, member: int) -> np.ndarray:
        return self.fold_ids < member if self.is_forward_chaining else self.fold_ids != member

    def get_exclusion_mask(
        self, source: DataSource, train_indices: np.ndarray, sample_indices: np.ndarray
    ) -> np.ndarray:
        """Return a (members, samples) mask of the samples that depend on each member's fold."""
        holdout_masks = [~self.get_train_mask(member) for member in range(self.member_count)]
        if (times := source.times) is not None:
            start_times = [times[train_indices[mask]].min(initial=np.inf) for mask in holdout_masks]
            return np.array([times[sample_indices] >= start_time for start_time in start_times])
        cluster_ids = source.get_cluster_ids(np.arange(len(source)))
        holdout_clusters = [cluster_ids[train_indices[mask]] for mask in holdout_masks]
        return np.array([np.isin(cluster_ids[sample_indices], ids) for ids in holdout_clusters])

    def format_summary(self) -> str:
        label_count = len(self.fold_ids)
        if not self.is_forward_chaining:
            return f"Cross-validated: {self.member_count} networks share {label_count:,} labels"
        return (
            f"Cross-validated: the latest {(self.fold_ids >= 0).sum():,} labels are predicted from "
            f"earlier ones, and the model learns from all {label_count:,}"
        )


def _assign_time_blocks(times: np.ndarray, member_count: int) -> np.ndarray:
    block_count = min(_MAX_BLOCK_COUNT, max(1, int(_EVALUATED_MEMBER_FRACTION * member_count)))
    quantiles = 1 - _BLOCK_FRACTION * np.arange(1, block_count + 1)
    start_times = np.unique(np.nanquantile(times, quantiles, method="higher"))
    start_times = start_times[start_times > np.nanmin(times)]
    return np.where(np.isnan(times), -1, np.searchsorted(start_times, times, side="right") - 1)


def assign_stratified_folds(strata: ArrayLike, sort_keys: ArrayLike, fold_count: int) -> np.ndarray:
    """Return each sample's fold index, with every stratum distributed evenly over the folds.

    Args:
        strata: The stratum of each sample, such as its class, with shape (samples,).
        sort_keys: Random numbers of the same shape, which order the samples within a stratum.
        fold_count: The number of folds. With fewer samples, the last folds are empty.
    """
    return np.lexsort((np.asarray(sort_keys), np.asarray(strata))).argsort() % fold_count


def mark_singleton_labels(labels: ArrayLike) -> np.ndarray:
    """Return a mask of the `labels` (class indices) that are the only one of their class.

    A model that holds such a label out has never seen its class, so its out-of-fold prediction
    must not be used to select or to calibrate.
    """
    labels = np.asarray(labels)
    return np.bincount(labels)[labels] == 1
