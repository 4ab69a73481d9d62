"""Splitting of a data source into training, validation and test samples."""

from dataclasses import dataclass as stdlib_dataclass
from dataclasses import field, replace
from typing import Annotated, Literal

import numpy as np
import pandas as pd
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor

from pretrain_lightning.data.folds import Folds
from pretrain_lightning.data.rows import Rows, iterate_slices
from pretrain_lightning.data.source import DataSource, Partition, Preprocessor
from pretrain_lightning.data.targets import TargetEncoder
from pretrain_lightning.errors import STRICT_CONFIG, InputError
from pretrain_lightning.messages import Setting

HoldoutFraction = Annotated[float, Field(ge=0, lt=0.5)]

_REGRESSION_STRATUM_COUNT = 10
_HELD_OUT_PARTITIONS = (Partition.TEST, Partition.VALIDATION)


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class SplitSpec:
    val_fraction: HoldoutFraction = 0.15
    test_fraction: HoldoutFraction = 0.15
    labels: PositiveInt | None = None
    """Maximum number of labelled samples for fine-tuning, balanced over the classes."""
    val_labels: PositiveInt | None = None
    """Maximum number of validation samples, for a strict label budget."""
    split_seed: NonNegativeInt | None = None
    """Seed of the split. None selects the run's seed."""
    folds: NonNegativeInt | Literal["auto"] = "auto"
    """Number of ensemble members, each of which is evaluated on its held-out fold."""


@stdlib_dataclass
class Split:
    """Sample indices of each split. `pretrain` includes `train`, and no held-out sample."""

    pretrain: np.ndarray
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    excluded_counts: dict[str, int] = field(default_factory=dict)
    """Number of excluded samples, by reason."""
    folds: Folds | None = None
    class_prior: np.ndarray | None = None
    """Class frequencies of all labelled training samples, if `train` is a balanced subset."""
    allows_selection: bool = True
    """Whether validation may select epochs or candidates. False if it exceeds the label budget."""

    def format_summary(self) -> list[str]:
        lines = [
            f"Left out: {count:,} rows {reason}" for reason, count in self.excluded_counts.items()
        ]
        return [*lines, *([self.folds.format_summary()] if self.folds else [])]

    @property
    def out_of_fold(self) -> np.ndarray:
        """Indices of the training samples that have an out-of-fold prediction."""
        return self.train[self.folds.fold_ids >= 0] if self.folds else self.train[:0]


class PreprocessedDataset:
    """Split data source with its fitted preprocessor and target encoder."""

    def __init__(
        self,
        source: DataSource,
        split: Split,
        preprocessor: Preprocessor,
        target_encoder: TargetEncoder | None,
    ) -> None:
        self.source = source
        self.split = split
        self.preprocessor = preprocessor
        self.target_encoder = target_encoder
        self._read_samples = source.inputs.make_sample_reader(preprocessor)

    def get_rows(self, index: np.ndarray) -> Rows:
        def read_batch(batch_indices: Tensor) -> Tensor:
            return torch.from_numpy(self._read_samples(index[batch_indices.numpy()]))

        return Rows(len(index), read_batch, sparse=self.preprocessor.is_sparse)

    def get_labelled_rows(self, index: np.ndarray) -> tuple[Rows, Tensor]:
        assert self.source.targets and self.target_encoder
        values = self.target_encoder.encode(self.source.targets.values[index])
        return self.get_rows(index), torch.from_numpy(values)

    def compute_fingerprints(self, index: np.ndarray) -> np.ndarray:
        """Return the sorted unique fingerprints at `index`, as computed for inference inputs."""
        columns = self.source.media.columns.values() if self.source.media else ()
        fingerprints = [np.empty(0, np.uint64)]
        chunks = iterate_slices(len(index), self.preprocessor.width) if len(index) else ()
        for chunk in chunks:
            sample_indices = index[chunk]
            media = (
                [column[sample_index] for sample_index in sample_indices] for column in columns
            )
            fingerprints.append(
                self.preprocessor.compute_fingerprints(self._read_samples(sample_indices), media)
            )
        return np.unique(np.concatenate(fingerprints))

    def get_sampling_weights(self, index: np.ndarray) -> Tensor | None:
        """Return sampling weights for the labelled `index`, or None if they are uniform."""
        assert self.source.targets
        weights = self.source.targets.get_sampling_weights(index)
        return None if weights is None else torch.from_numpy(weights).float()


def split_source(source: DataSource, spec: SplitSpec, seed: int) -> Split:
    """Split `source` according to `spec`. `seed` applies unless `spec.split_seed` is set."""
    rng = np.random.default_rng(seed if spec.split_seed is None else spec.split_seed)
    usable_mask = source.label_mask if source.targets else np.ones(len(source), bool)
    strata = _compute_strata(source)
    fold_count = 0 if spec.folds == "auto" else spec.folds
    if fold_count and not spec.labels:  # Train on all labels, and evaluate out of fold.
        spec = replace(spec, val_fraction=0, test_fraction=0)
    partitions = _assign_partitions(source, spec, usable_mask, strata, rng)
    excluded_counts = {
        "whose group is in a held-out file": int((partitions == Partition.UNUSED).sum())
    }
    excluded_counts["that are copies of held-out rows"] = _exclude_duplicates(
        source, partitions, usable_mask
    )
    excluded_counts["that are held out but have no label"] = int(
        (np.isin(partitions, _HELD_OUT_PARTITIONS) & ~usable_mask).sum()
    )

    def select_indices(
        partition: Partition, fraction: float, max_count: int | None, key: str
    ) -> np.ndarray:
        index = np.flatnonzero((partitions == partition) & usable_mask)
        if not len(index) and (
            fraction or (partition != Partition.TRAIN and partition in source.partitions)
        ):
            raise InputError(
                f"{source.name} has too few distinct rows, groups or times to leave any for "
                f"{partition.name.lower()}. Add labelled rows that no other file repeats."
            )
        if max_count and max_count > len(index):
            setting = Setting(f"data.{key}", max_count)
            raise InputError(
                t"{setting} is more than the {len(index):,} available rows.", "Reduce it."
            )
        return _select_balanced(index, strata, max_count, rng) if max_count else index

    train_indices = select_indices(Partition.TRAIN, spec.test_fraction, spec.labels, "labels")
    validation_indices = select_indices(
        Partition.VALIDATION, spec.val_fraction, spec.val_labels, "val_labels"
    )
    test_indices = select_indices(Partition.TEST, spec.test_fraction, None, "")
    surplus_count = int(((partitions == Partition.VALIDATION) & usable_mask).sum()) - len(
        validation_indices
    )
    excluded_counts["of validation beyond data.val_labels"] = surplus_count
    if source.targets and (classes := source.targets.classes):
        if spec.labels and spec.labels < len(classes):
            raise InputError(
                t"{Setting('data.labels', spec.labels)} is less than the {len(classes)} classes.",
                f"Set it to at least {len(classes)}.",
            )
        if len(test_indices) and len(np.unique(source.targets.values[train_indices])) < 2:
            raise InputError(
                f"The training split of {source.name} has only one class.",
                t"Label samples of another class, or change {Setting('data.split_seed')} or "
                t"{Setting('data.test_fraction')}.",
            )
    nonzero_counts = {reason: size for reason, size in excluded_counts.items() if size}
    split = Split(
        np.flatnonzero(partitions == Partition.TRAIN),
        train_indices,
        validation_indices,
        test_indices,
        nonzero_counts,
    )
    split.allows_selection = not spec.labels or bool(spec.val_labels)
    split.folds = (
        Folds.from_source(source, train_indices, strata, fold_count, rng) if fold_count else None
    )
    if spec.labels and source.targets and source.targets.classes:
        train_labels = source.targets.values[(partitions == Partition.TRAIN) & usable_mask]
        class_counts = np.bincount(train_labels, minlength=len(source.targets.classes))
        split.class_prior = (class_counts + 0.5) / len(train_labels)
    return split


def make_inner_holdout(
    source: DataSource, train_indices: np.ndarray, fraction: float, seed: int
) -> np.ndarray:
    """Return a mask of `fraction` of `train_indices`, selected like the test samples."""
    if source.times is not None:
        positions = source.times[train_indices]
    else:
        cluster_ids = source.get_cluster_ids(train_indices)
        strata = _compute_strata(source)[
            train_indices[np.unique(cluster_ids, return_index=True)[1]]
        ]
        positions = _draw_stratified_positions(strata, np.random.default_rng(seed))[cluster_ids]
    holdout_count = max(1, round(fraction * len(train_indices)))
    holdout_positions = np.sort(positions[~np.isnan(positions)])[-holdout_count:]
    return positions >= holdout_positions.min(initial=np.inf)


def make_inner_folds(
    source: DataSource, train_indices: np.ndarray, fold_count: int, rng: np.random.Generator
) -> Folds:
    """Assign `train_indices` to `fold_count` folds, for a split that has no folds."""
    return Folds.from_source(source, train_indices, _compute_strata(source), fold_count, rng)


def _assign_partitions(
    source: DataSource,
    spec: SplitSpec,
    usable_mask: np.ndarray,
    strata: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return each sample's partition. The samples with the highest positions are held out."""
    partitions = source.partitions.copy()
    unassigned_indices = np.flatnonzero((partitions == Partition.UNASSIGNED) & usable_mask)
    if source.times is not None:
        positions = source.times
    elif source.groups is not None:
        shuffled = rng.permutation(source.groups.max() + 1).astype(float)
        positions = np.where(source.groups < 0, np.nan, shuffled[source.groups])
    else:
        duplicate_ids = (
            np.arange(len(source))
            if source.first_duplicate_indices is None
            else source.first_duplicate_indices
        )
        _, first_indices, inverse = np.unique(
            duplicate_ids[unassigned_indices], return_index=True, return_inverse=True
        )
        positions = np.full(len(source), np.nan)
        positions[unassigned_indices] = _draw_stratified_positions(
            strata[unassigned_indices[first_indices]], rng
        )[inverse]

    # Unlabelled samples of a held-out group or time are excluded from pretraining too.
    assignable_mask = np.isin(partitions, (Partition.UNASSIGNED, Partition.TRAIN))
    remaining_positions = np.sort(
        positions[unassigned_indices][~np.isnan(positions[unassigned_indices])]
    )
    for partition, fraction in zip(
        _HELD_OUT_PARTITIONS, (spec.test_fraction, spec.val_fraction), strict=True
    ):
        if partition in source.partitions:
            if source.groups is not None:
                held_out_groups = source.groups[
                    (source.partitions == partition) & (source.groups >= 0)
                ]
                partitions[assignable_mask & np.isin(source.groups, held_out_groups)] = (
                    Partition.UNUSED
                )
        elif fraction and len(remaining_positions):
            holdout_count = min(
                len(remaining_positions), max(1, round(fraction * len(unassigned_indices)))
            )
            threshold = remaining_positions[-holdout_count]
            partitions[assignable_mask & (positions >= threshold)] = partition
            remaining_positions = remaining_positions[remaining_positions < threshold]
        assignable_mask &= np.isin(partitions, (Partition.UNASSIGNED, Partition.TRAIN))
    partitions[partitions == Partition.UNASSIGNED] = Partition.TRAIN
    return partitions


def _exclude_duplicates(source: DataSource, partitions: np.ndarray, usable_mask: np.ndarray) -> int:
    """Mark duplicates as unused in `partitions`, and return their number.

    A set of duplicates remains only in its highest partition: test, then validation, then training.
    """
    if source.first_duplicate_indices is None:
        return 0
    priorities = np.where(
        (partitions == Partition.UNUSED) | ~usable_mask, Partition.TRAIN, partitions
    )
    max_priorities = np.zeros(len(partitions), priorities.dtype)
    np.maximum.at(max_priorities, source.first_duplicate_indices, priorities)
    duplicate_mask = partitions < max_priorities[source.first_duplicate_indices]
    partitions[duplicate_mask] = Partition.UNUSED
    return int(duplicate_mask.sum())


def _compute_strata(source: DataSource) -> np.ndarray:
    """Return each sample's class, rarest label, or decile of the first regression target."""
    targets = source.targets
    if targets is None:
        return np.zeros(len(source), int)
    if targets.classes:
        return targets.values
    if targets.labels:
        rarest_first = np.nanmean(targets.values, 0).argsort()
        # The appended column is the stratum of the samples without any positive label.
        is_positive = np.pad(
            targets.values[:, rarest_first] == 1, ((0, 0), (0, 1)), constant_values=1
        )
        return is_positive.argmax(1)
    bin_count = min(_REGRESSION_STRATUM_COUNT, max(1, int(targets.label_mask.sum()) // 10))
    values = targets.values[:, 0]
    return np.digitize(values, np.nanquantile(values, np.linspace(0, 1, bin_count + 1)[1:-1]))


def _draw_stratum_ranks(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return each sample's zero-based rank in a random permutation of its stratum."""
    shuffled = pd.Series(strata).sample(frac=1, random_state=rng)
    return shuffled.groupby(shuffled).cumcount().sort_index().to_numpy()


def _draw_stratified_positions(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return random positions that are evenly spaced over (0, 1) within each stratum.

    The first sample of each stratum gets NaN, so that it is never held out.
    """
    sizes = np.bincount(strata)
    ranks = _draw_stratum_ranks(strata, rng)
    positions = (ranks + rng.random(len(sizes))[strata]) / sizes[strata]
    return np.where(ranks == 0, np.nan, positions)


def _select_balanced(
    index: np.ndarray, strata: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Select `count` of the samples at `index`, round-robin over the strata."""
    sort_keys = _draw_stratum_ranks(strata[index], rng) + rng.random(len(index))
    return np.sort(index[np.argsort(sort_keys)[:count]])
