"""A fixed, bounded subset of the fit's validation data, read without advancing its loaders."""

import math
import random
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np
from pytorch_lightning.utilities import CombinedLoader

from pretrain_lightning._compat import get_combined_loader_mode, get_fit_validation_loaders
from pretrain_lightning.callback.module_adapter import LightningModuleAdapter
from pretrain_lightning.callback.train_loader import isolate_loader
from pretrain_lightning.data import rows
from pretrain_lightning.data.batches.loaders import (
    copy_loader,
    get_loader_length,
    get_sampled_indices,
    has_index_batches,
    make_index_batches,
)
from pretrain_lightning.data.batches.pytree import clone_tree, find_leaves
from pretrain_lightning.errors import NothingToPretrainError
from pretrain_lightning.tracing.snapshot import Snapshot

_MIN_BATCH_COUNT = 16  # A metric with one value per batch needs several batches for an interval.
_MAX_BATCH_COUNT = 512
_STREAM_SCAN_FACTOR = 16  # A stream is read for at most this multiple of the subset's size.
_MAX_TIME_FRACTION = 0.25  # Reading stops when this fraction of `max_time` has elapsed.


class UnusableValidationError(Exception):
    """The fit's validation cannot evaluate the stages. The message gives the reason."""


def read_validation_batches(
    adapter: LightningModuleAdapter, train_loader: Any, max_sample_count: int
) -> list[list[Any]]:
    """Return batches of each validation loader, in the order of its data, and equal on all ranks.

    Args:
        adapter: The user's module and Trainer, whose validation is enabled.
        train_loader: A copy of the fit's training loader.
        max_sample_count: Approximate maximum number of samples per loader.

    Raises:
        UnusableValidationError: A loader is empty, single-pass, or contains training samples.
    """
    loaders = get_fit_validation_loaders(adapter.trainer)
    if not hasattr(loaders, "flattened"):
        loaders = CombinedLoader(loaders, "sequential")
    snapshot = Snapshot(loaders.flattened, [*adapter.excluded_objects, adapter.module])
    try:
        copies = _copy_loaders(loaders, adapter.trainer)
        if _shares_samples(copies[0], train_loader):
            raise UnusableValidationError("the validation loader contains training samples")
        max_bytes = rows.MEMORY_BUDGET_BYTES // (4 * len(copies))
        batches = [_read_subset(adapter, loader, max_sample_count, max_bytes) for loader in copies]
    finally:
        snapshot.restore()
    batches = adapter.process_group.broadcast(batches)
    if not all(batches):
        raise UnusableValidationError("a validation loader is empty")
    return batches


def count_batch_samples(batch: Any) -> int:
    """Return the length of the first tensor in `batch`, which is Lightning's batch size."""
    return next((len(tensor) for tensor in find_leaves(batch).values() if tensor.dim()), 1)


def _copy_loaders(combined_loader: Any, trainer: Any) -> list[Any]:
    """Return one isolated iterable for each `dataloader_idx`."""
    try:
        copies = [isolate_loader(loader, trainer) for loader in combined_loader.flattened]
    except NothingToPretrainError:
        raise UnusableValidationError("the validation data can be read only once") from None
    mode = get_combined_loader_mode(combined_loader)
    if mode == "sequential":
        return copies
    combined_copy = CombinedLoader(combined_loader.iterables, mode)
    combined_copy.flattened = copies
    return [(batch for batch, *_ in combined_copy)]


def _shares_samples(loader: Any, train_loader: Any) -> bool:
    indices = get_sampled_indices(loader)
    train_indices = get_sampled_indices(train_loader)
    if not (indices and train_indices and loader.dataset is train_loader.dataset):
        return False
    return not set(indices).isdisjoint(train_indices)


def _read_subset(
    adapter: LightningModuleAdapter, loader: Any, max_sample_count: int, max_bytes: int
) -> list[Any]:
    """Return batches from the whole part of `loader` that `limit_val_batches` admits."""
    batch_limit = _get_batch_limit(adapter.trainer, loader)
    if not has_index_batches(loader):
        return _sample_stream(adapter, islice(loader, batch_limit), max_sample_count, max_bytes)
    if indices := get_sampled_indices(loader):
        batch_size = loader.batch_sampler.batch_size
        index_batches = make_index_batches(indices, batch_size, pad_last_batch=False)
    else:
        index_batches = [list(index_batch) for index_batch in loader.batch_sampler]
    if not (index_batches := index_batches[:batch_limit]):
        return []
    first_batch = next(iter(copy_loader(loader, batch_sampler=index_batches[:1], num_workers=0)))
    batch_size = len(index_batches[0])
    batch_count = _count_subset_batches(first_batch, batch_size, max_sample_count, max_bytes)
    if indices:
        indices = _sample_evenly(
            indices[: len(index_batches) * batch_size], batch_count * batch_size
        )
        index_batches = _split_indices(indices, loader.batch_sampler)
    else:  # The batches of a custom sampler may be meaningful, so they stay whole.
        index_batches = _sample_evenly(index_batches, batch_count)
    subset_loader = copy_loader(loader, batch_sampler=index_batches)
    return [clone_tree(batch) for batch in _iterate_within_time_limit(adapter, subset_loader)]


def _get_batch_limit(trainer: Any, loader: Any) -> int | None:
    """Return the number of batches that all ranks together validate on, or None for all."""
    limit = trainer.limit_val_batches
    if isinstance(limit, int):
        return limit * trainer.world_size
    if limit == 1 or (length := get_loader_length(loader)) is None:
        return None
    return int(limit * length) * trainer.world_size


def _count_subset_batches(
    batch: Any, batch_size: int, max_sample_count: int, max_bytes: int
) -> int:
    """Return how many batches like `batch`, of `batch_size` samples, fit into both limits."""
    tensors = find_leaves(batch).values()
    batch_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    batch_count = math.ceil(max_sample_count / max(1, batch_size))
    return max(2, min(batch_count, max_bytes // max(1, batch_bytes), _MAX_BATCH_COUNT))


def _sample_evenly[T](values: Sequence[T], count: int) -> list[T]:
    """Draw one value from each of `count` equal ranges. A fixed stride could alias the labels."""
    bounds = np.linspace(0, len(values), min(count, len(values)) + 1).round().astype(int).tolist()
    return [values[random.randrange(start, end)] for start, end in pairwise(bounds)]


def _split_indices(indices: list[int], batch_sampler: Any) -> list[list[int]]:
    """Return batches of `indices`. They have the user's batch size if `drop_last` demands it."""
    batch_size = batch_sampler.batch_size
    if batch_sampler.drop_last:
        indices = indices[: len(indices) - len(indices) % batch_size]
    else:
        batch_size = min(batch_size, max(2, len(indices) // _MIN_BATCH_COUNT))
    return make_index_batches(indices, batch_size, pad_last_batch=False)


def _sample_stream(
    adapter: LightningModuleAdapter, stream: Iterator[Any], max_sample_count: int, max_bytes: int
) -> list[Any]:
    """Return a reservoir sample of the batches of `stream`, in their original order."""
    reservoir: list[tuple[int, Any]] = []
    capacity = 0
    for position, batch in enumerate(_iterate_within_time_limit(adapter, stream)):
        capacity = capacity or _count_subset_batches(
            batch, count_batch_samples(batch), max_sample_count, max_bytes
        )
        if position < capacity:
            reservoir.append((position, clone_tree(batch)))
        elif (slot := random.randrange(position + 1)) < capacity:
            reservoir[slot] = (position, clone_tree(batch))
        if position + 1 >= _STREAM_SCAN_FACTOR * capacity:
            break
    return [batch for _, batch in sorted(reservoir, key=lambda entry: entry[0])]


def _iterate_within_time_limit(adapter: LightningModuleAdapter, batches: Any) -> Iterator[Any]:
    """Yield `batches` while time remains. Each rank uses its own clock, as lengths differ."""
    deadline = adapter.deadline
    for count, batch in enumerate(batches, 1):
        yield batch
        is_late = deadline.elapsed_seconds > _MAX_TIME_FRACTION * deadline.max_seconds
        if is_late and count >= _MIN_BATCH_COUNT:
            return
