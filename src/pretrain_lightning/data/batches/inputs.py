"""Conversion of batches to the `Inputs` of a stage, and sampling of batches from `Inputs`."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from pretrain_lightning.data import rows
from pretrain_lightning.data.batches.loaders import get_loader_length, make_sequential_loader
from pretrain_lightning.data.batches.pytree import find_leaves
from pretrain_lightning.data.batches.sources import ArrayBatches, get_first_batch
from pretrain_lightning.data.rows import BatchStream, Inputs, Rows, shard_batch_indices

EncoderInputs = tuple[Tensor, ...]
"""The tensors that an encoder receives for one batch, with the batch axis first."""

_PROBE_SAMPLE_COUNT = 128


def read_inputs(
    batches: Iterable[Any],
    extract_inputs: Callable[[Any], EncoderInputs],
    max_batches: int | None,
    *,
    as_rows: bool,
) -> Inputs:
    """Return the encoder inputs of `batches`, cached if they are deterministic and fit in memory.

    Args:
        batches: A re-iterable of the user's batches.
        extract_inputs: A function from a batch to the encoder's inputs.
        max_batches: Maximum number of batches per epoch, if the inputs are streamed.
        as_rows: Whether samples may be regrouped. If False, the original batches are preserved.
    """
    has_fixed_order = isinstance(batches, ArrayBatches | list | tuple)
    ordered_batches: Any = (
        batches if has_fixed_order else make_sequential_loader(batches, preserve_batch_size=True)
    )
    if ordered_batches is not None and _is_cacheable(ordered_batches, extract_inputs):
        cached_batches = [extract_inputs(batch) for batch in ordered_batches]
        if as_rows and (samples := concatenate_to_rows(cached_batches)):
            return samples
        if not has_fixed_order:
            # Batches that cannot be regrouped are better composed by the loader's own sampler.
            cached_batches = [extract_inputs(batch) for batch in batches] or cached_batches
        return _make_shuffled_stream(cached_batches)
    if isinstance(batches, ArrayBatches) and as_rows and not batches.pad_last_batch:
        return Rows(
            batches.sample_count,
            lambda indices: extract_inputs(batches.read_batch(indices)),  # type: ignore[arg-type, return-value]
        )
    length = get_loader_length(batches)
    batch_count = length and min(length, max_batches or length)
    return BatchStream(lambda: map(extract_inputs, islice(batches, max_batches)), batch_count)  # type: ignore[arg-type]


def are_equal(first_tree: Any, second_tree: Any) -> bool:
    """Return whether two pytrees contain equal tensors at the same paths. NaN equals NaN."""
    first_leaves = find_leaves(first_tree)
    second_leaves = find_leaves(second_tree)
    return first_leaves.keys() == second_leaves.keys() and all(
        x.shape == y.shape and x.to_dense().allclose(y.to_dense(), rtol=0, atol=0, equal_nan=True)
        for x, y in zip(first_leaves.values(), second_leaves.values(), strict=True)
    )


def concatenate_batches(batches: Sequence[EncoderInputs]) -> EncoderInputs | None:
    """Return one batch of all samples, or None if the samples differ in shape."""
    if len({tuple(x.shape[1:] for x in batch) for batch in batches}) > 1:
        return None
    return tuple(map(torch.cat, zip(*batches, strict=True)))


def concatenate_to_rows(batches: Sequence[EncoderInputs]) -> Rows | None:
    """Return `concatenate_batches(batches)` as `Rows`."""
    if (tensors := concatenate_batches(batches)) is None:
        return None
    return Rows(len(tensors[0]), lambda indices: take_samples(tensors, indices))  # type: ignore[arg-type, return-value]


def take_samples(tensors: Sequence[Tensor], indices: Tensor) -> EncoderInputs:
    return tuple(tensor.index_select(0, indices.to(tensor.device)) for tensor in tensors)


def iterate_shuffled_batches(inputs: Inputs, batch_size: int | None) -> Iterator[EncoderInputs]:
    """Yield one epoch of `inputs` in random order, in batches of at most `batch_size` samples.

    If `batch_size` is None, `Rows` yield a single batch, and a stream yields its own batches.
    """
    if isinstance(inputs, Rows):
        permutation = torch.randperm(len(inputs))
        yield from map(inputs.read, shard_batch_indices(permutation, batch_size or len(inputs)))
        return
    batch: Any
    for batch in inputs.iterate_chunks():
        if not batch_size:
            yield batch
            continue
        for indices in shard_batch_indices(torch.arange(len(batch[0])), batch_size):
            yield take_samples(batch, indices)


def draw_batches(inputs: Inputs, max_samples: int, batch_size: int) -> list[EncoderInputs]:
    """Return random batches until they reach `max_samples` samples or the memory budget."""
    batches = []
    remaining_samples = max_samples
    remaining_bytes = rows.MEMORY_BUDGET_BYTES
    for batch in iterate_shuffled_batches(inputs, batch_size):
        batches.append(batch)
        remaining_samples -= len(batch[0])
        remaining_bytes -= sum(tensor.nbytes for tensor in batch)
        if min(remaining_samples, remaining_bytes) <= 0:
            break
    return batches


def count_stream_batches(stream: BatchStream, max_batches: int | None) -> int:
    """Return the batch count per epoch. If unknown and without `max_batches`, iterate once."""
    return stream.batch_count or max_batches or sum(1 for _ in stream.iterate_chunks())


def _make_shuffled_stream(batches: Sequence[Any]) -> BatchStream:
    return BatchStream(lambda: iter(random.sample(batches, len(batches))), len(batches))


def _is_cacheable(batches: Any, extract_inputs: Callable[[Any], EncoderInputs]) -> bool:
    """Return whether the first batches are reproducible, and all batches would fit in memory."""
    first_pass = _read_probe_batches(map(extract_inputs, batches))
    second_pass = _read_probe_batches(map(extract_inputs, batches))
    probe_bytes = sum(tensor.nbytes for batch in first_pass for tensor in batch)
    estimated_bytes = probe_bytes * len(batches) / len(first_pass)
    return estimated_bytes <= rows.MEMORY_BUDGET_BYTES and are_equal(first_pass, second_pass)


def _read_probe_batches(batches: Iterator[EncoderInputs]) -> list[EncoderInputs]:
    first_batch = get_first_batch(batches)
    batch_size = max(1, len(first_batch[0]))
    return [first_batch, *islice(batches, _PROBE_SAMPLE_COUNT // batch_size)]
