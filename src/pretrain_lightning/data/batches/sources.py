"""Conversion of any supported source of samples to a re-iterable of batches."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from pretrain_lightning.data.batches.fields import ARRAY_TYPES
from pretrain_lightning.data.batches.loaders import has_index_batches, make_isolated_loader
from pretrain_lightning.data.batches.pytree import find_leaves, map_leaves
from pretrain_lightning.errors import InputError

_DEFAULT_CHUNK_SIZE = 256


@dataclass
class ArrayBatches:
    """Sequential batches of an array, or of a pytree of arrays of equal length."""

    arrays: Any
    batch_size: int
    pad_last_batch: bool
    """Whether the last batch wraps around to the first samples to reach `batch_size`."""

    @property
    def sample_count(self) -> int:
        return len(next(iter(find_leaves(self.arrays, ARRAY_TYPES).values())))

    def read_batch(self, indices: Tensor) -> Any:
        """Return the samples at `indices` as tensors, in the structure of `arrays`."""

        def index_array(_: Any, array: Tensor | np.ndarray) -> Tensor:
            is_tensor = isinstance(array, Tensor)
            return torch.as_tensor(array[indices if is_tensor else indices.numpy()]).detach()

        return map_leaves(index_array, self.arrays, ARRAY_TYPES)

    def __len__(self) -> int:
        return -(-self.sample_count // self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        index_count = len(self) * self.batch_size if self.pad_last_batch else self.sample_count
        return (
            self.read_batch(indices % self.sample_count)
            for indices in torch.arange(index_count).split(self.batch_size)
            if index_count
        )


def as_batches(
    source: Any,
    batch_size: int,
    max_batches: int | None,
    *,
    max_input_count: int = 1,
    pad_last_batch: bool = False,
) -> Iterable[Any]:
    """Return a re-iterable of the batches of `source`.

    Args:
        source: An array, a pytree of arrays, a Dataset, a DataLoader or an iterable of batches.
        batch_size: The batch size for a Dataset, and for arrays if `pad_last_batch`.
        max_batches: Maximum number of batches to read from a single-use iterator.
        inputs: Maximum number of tensors of the same rank and dtype in one sample. A longer
            sequence of such tensors is interpreted as a sequence of batches.
        pad_last_batch: Whether all batches must have `batch_size` samples. Arrays are padded, and
            a Dataset drops its incomplete batch.
    """
    if hasattr(source, "to_numpy") and hasattr(source, "columns"):
        raise InputError(
            "A data frame is not a valid network input. Pass tensors or a DataLoader, "
            "preprocessed like the training data."
        )
    if _is_array_tree(source, max_input_count):
        chunk_size = batch_size if pad_last_batch else _DEFAULT_CHUNK_SIZE
        return ArrayBatches(source, chunk_size, pad_last_batch)
    is_dataset = isinstance(source, data.Dataset) or hasattr(source, "__getitems__")
    if is_dataset or not isinstance(source, Iterable):
        if not isinstance(source, data.IterableDataset | Sized):
            raise InputError(
                f"Cannot read samples from a {type(source).__name__}. "
                "Pass a tensor, a Dataset or a DataLoader."
            )
        return _make_loader(source, batch_size, pad_last_batch)
    if isinstance(source, Iterator):
        return list(islice(source, max_batches))
    return make_isolated_loader(source)


def as_batches_like(
    source: Any,
    reference_loader: Any,
    reference_batch: Any,
    batch_size: int,
    max_batches: int | None,
    *,
    pad_last_batch: bool,
) -> Iterable[Any]:
    """Apply `as_batches`, using the `collate_fn` of `reference_loader` if it accepts the samples.

    `reference_batch` is a batch of `reference_loader`. See `as_batches` for the other arguments.
    """
    if has_index_batches(reference_loader) and _can_collate(source, reference_loader):
        return _make_loader(source, batch_size, pad_last_batch, reference_loader.collate_fn)
    if isinstance(source, list) and source and _is_single_sample(source[0], reference_batch):
        return _make_loader(source, batch_size, pad_last_batch)
    tensors = find_leaves(reference_batch).values()
    input_count = max(Counter((x.dim(), x.is_floating_point()) for x in tensors).values())
    return as_batches(
        source, batch_size, max_batches, max_input_count=input_count, pad_last_batch=pad_last_batch
    )


def _make_loader(
    samples: Any, batch_size: int, drop_last: bool, collate_fn: Callable[[Any], Any] | None = None
) -> data.DataLoader:
    shuffle = not isinstance(samples, data.IterableDataset) and len(samples) > 0
    return data.DataLoader(samples, batch_size, shuffle, collate_fn=collate_fn, drop_last=drop_last)


def _is_single_sample(item: Any, reference_batch: Any) -> bool:
    """Return whether the arrays of `item` match `reference_batch` without its batch axis."""
    sample_shapes = {x.shape[1:] for x in find_leaves(reference_batch).values() if x.dim() > 1}
    arrays = find_leaves(item, ARRAY_TYPES).values()
    matches_sample = any(array.shape in sample_shapes for array in arrays)
    matches_batch = any(array.shape[1:] in sample_shapes for array in arrays)
    return matches_sample and not matches_batch


def _can_collate(source: Any, loader: Any) -> bool:
    """Return whether `loader` has a custom `collate_fn` that accepts the samples of `source`.

    Such a function may pad sequences, tokenise text or merge graphs.
    """
    if isinstance(source, ARRAY_TYPES | Mapping | data.DataLoader):
        return False
    if loader.collate_fn is data.default_collate:
        return False
    with suppress(Exception):  # `collate_fn` may require labels, or `source` may contain batches.
        sample = source[0]
        reference_sample = loader.dataset[0]
        if isinstance(sample, tuple | list) and len(sample) != len(reference_sample):
            return False
        has_same_type = type(sample) is type(reference_sample)
        return has_same_type and loader.collate_fn([sample, sample]) is not None
    return False


def _is_array_tree(source: Any, max_input_count: int) -> bool:
    """Return whether `source` is an array, or a container of arrays with a common sample axis.

    A sequence of over `max_input_count` arrays of the same rank and dtype is a sequence of batches.
    """
    if isinstance(source, Mapping):
        lengths = {len(value) for value in source.values() if isinstance(value, ARRAY_TYPES)}
        if len(lengths) != 1:
            raise InputError(
                "A mapping of samples must contain tensors of equal length, but the lengths are "
                f"{sorted(lengths)}. Otherwise, pass a DataLoader."
            )
        return True
    if not (isinstance(source, tuple | list) and all(isinstance(x, ARRAY_TYPES) for x in source)):
        return isinstance(source, ARRAY_TYPES)
    has_equal_lengths = len(set(map(len, source))) == 1
    is_homogeneous = len({(array.ndim, array.dtype) for array in source}) == 1
    return has_equal_lengths and (len(source) <= max_input_count or not is_homogeneous)


def get_first_batch(batches: Iterable[Any]) -> Any:
    """Return the first of `batches`, or raise InputError if there is none."""
    if (batch := next(iter(batches), None)) is None:
        raise InputError(
            f"There are no samples to pretrain on: the {type(batches).__name__} yielded no batch. "
            "Pass non-empty data, and check batch_size if drop_last=True."
        )
    return batch
