"""Copies of a user's DataLoader that do not modify its samplers, workers or generators."""

import copy
from collections.abc import Sequence, Sized
from itertools import cycle, islice
from typing import Any

import numpy as np
from torch.utils import data

from pretrain_lightning._compat import override_attributes

_FULL_RANGE_SAMPLERS = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)
_RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def get_sampled_indices(loader: Any) -> list[int] | None:
    """Return the sorted indices that `loader` samples uniformly, or None if they are unknown."""
    if not has_index_batches(loader) or type(loader.batch_sampler) is not data.BatchSampler:
        return None
    sampler: Any = loader.batch_sampler.sampler
    if type(sampler) is data.SubsetRandomSampler:
        return sorted(map(int, sampler.indices))
    if type(sampler) not in _FULL_RANGE_SAMPLERS:
        return None
    # A sampler may cover only a prefix of the dataset, and the remainder may be a holdout set.
    is_distributed = isinstance(sampler, data.DistributedSampler)
    return list(range(len(sampler.dataset if is_distributed else sampler.data_source)))


def resolve_subset_indices(dataset: Any, indices: np.ndarray) -> np.ndarray:
    """Map `indices` through any `Subset`s, as from `random_split`, to the underlying dataset."""
    while isinstance(dataset, data.Subset):
        indices = np.asarray(dataset.indices)[indices]
        dataset = dataset.dataset
    return indices


def has_index_batches(loader: Any) -> bool:
    """Return whether `loader` is a standard DataLoader that collates batches of indices."""
    return (
        isinstance(loader, data.DataLoader)
        and type(loader).__iter__ is data.DataLoader.__iter__
        and loader.batch_sampler is not None
        and not isinstance(loader.dataset, data.IterableDataset)
    )


def make_sequential_loader(
    loader: Any, *, preserve_batch_size: bool = False
) -> data.DataLoader | None:
    """Return a copy of `loader` that reads its samples in order, or None if they are unknown.

    With `preserve_batch_size`, the last batch is padded if `loader` has `drop_last=True`.
    """
    if (indices := get_sampled_indices(loader)) is None:
        return None
    batch_size = loader.batch_sampler.batch_size
    pad_last_batch = preserve_batch_size and loader.batch_sampler.drop_last
    index_batches = make_index_batches(indices, batch_size, pad_last_batch=pad_last_batch)
    return copy_loader(loader, batch_sampler=index_batches)


def make_index_batches(
    indices: Sequence[int], batch_size: int, *, pad_last_batch: bool
) -> list[list[int]]:
    """Split `indices` into batches. With `pad_last_batch`, wrap around to fill the last batch."""
    padding_count = -len(indices) % batch_size if pad_last_batch else 0
    padded_indices = list(islice(cycle(indices), len(indices) + padding_count))
    return [
        padded_indices[start : start + batch_size]
        for start in range(0, len(padded_indices), batch_size)
    ]


def copy_loader(loader: Any, **overrides: Any) -> Any:
    """Return a copy of `loader` with attribute `overrides`, and no shared workers or generator."""
    loader_copy = copy.copy(loader)
    override_attributes(loader_copy, {"persistent_workers": False, "generator": None, **overrides})
    return loader_copy


def replace_sampler(loader: Any, sampler: Any) -> Any:
    """Return a copy of a DataLoader that batches the indices of `sampler` as `loader` does."""
    original = loader.batch_sampler
    batch_sampler = data.BatchSampler(sampler, original.batch_size, original.drop_last)
    return copy_loader(loader, sampler=sampler, batch_sampler=batch_sampler)


def make_isolated_loader(loader: Any) -> Any:
    """Return a copy of `loader` whose sampler uses the global generator instead of the user's."""
    if not isinstance(loader, data.DataLoader):
        return loader
    # The memo makes `deepcopy` reuse the dataset, and replace the samplers' generators by None.
    memo: dict[int, Any] = {id(loader.dataset): loader.dataset}
    for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        if isinstance(sampler, _RANDOM_SAMPLERS) and sampler.generator:
            memo[id(sampler.generator)] = None
    sampler, batch_sampler = copy.deepcopy((loader.sampler, loader.batch_sampler), memo)
    return copy_loader(loader, sampler=sampler, batch_sampler=batch_sampler)


def get_loader_length(loader: Any) -> int | None:
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except TypeError, NotImplementedError:  # A DataLoader of an IterableDataset has no length.
        return None
