"""Stage inputs: random-access samples, or a stream of batches."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

MEMORY_BUDGET_BYTES = 2 << 30
"""Maximum size of one cached set of samples. Larger sets are computed per batch."""

_CHUNK_VALUE_COUNT = 1 << 21
_EXAMPLE_BATCH_SIZE = 32


def get_chunk_size(width: int) -> int:
    """Return the number of samples of `width` values to process at once, outside training."""
    return max(1, _CHUNK_VALUE_COUNT // max(1, width))


def iterate_slices(sample_count: int, width: int) -> Iterator[slice]:
    """Yield slices that cover `sample_count` samples: at least one, which may be empty."""
    size = get_chunk_size(width)
    return (slice(start, start + size) for start in range(0, max(1, sample_count), size))


@dataclass(frozen=True)
class Rows:
    """Random-access samples that are read in batches, from a tensor or any other storage.

    Example:
        >>> rows = Rows(1_000_000, lambda index: index[:, None] * torch.ones(3))
        >>> rows.read(torch.tensor([7]))
        tensor([[7., 7., 7.]])
    """

    count: int
    read: Callable[[Tensor], Tensor]
    """Function from indices on `index_device` to a batch of samples."""
    index_device: torch.device = torch.device("cpu")  # noqa: RUF009 - devices are immutable
    sparse: bool = False
    """Whether samples are much larger when read than in storage, and so are never cached."""
    member_count: int = 0
    """Number of ensemble members with separate samples (a leading batch axis), or 0."""

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> Rows:
        return cls(len(tensor), lambda index: tensor.index_select(0, index), tensor.device)

    @classmethod
    def from_member_tensor(cls, tensor: Tensor) -> Rows:
        """Wrap a `tensor` of shape (members, samples, ...).

        `read` then accepts indices of shape (samples,) for all members, or (members, samples).
        """
        member_count, count, *shape = tensor.shape
        flattened = tensor.flatten(0, 1)
        offsets = torch.arange(member_count, device=tensor.device) * count

        def read_batch(index: Tensor) -> Tensor:
            flat_indices = index + offsets[:, None]
            return flattened.index_select(0, flat_indices.flatten()).view(
                *flat_indices.shape, *shape
            )

        return cls(count, read_batch, tensor.device, member_count=member_count)

    def __len__(self) -> int:
        return self.count

    def select_per_member(self, member_indices: Tensor) -> Rows:
        """Select the samples at `member_indices` (members, samples), without per-member copies."""
        cached = self.cache_in_memory()

        def read_batch(index: Tensor) -> Tensor:
            sample_indices = member_indices.gather(1, index.expand(len(member_indices), -1))
            return cached.read(sample_indices.flatten()).unflatten(0, sample_indices.shape)

        return Rows(
            member_indices.shape[1], read_batch, sparse=True, member_count=len(member_indices)
        )

    def to_tensor(self) -> Tensor:
        return self.read(torch.arange(self.count, device=self.index_device))

    def map(self, function: Callable[[Tensor], Tensor]) -> Rows:
        return replace(self, read=lambda index: function(self.read(index)))

    def take_every(self, step: int) -> Rows:
        return replace(self, count=self.count // step, read=lambda index: self.read(index * step))

    def iterate_chunks(self, size: int | None = None) -> Iterator[Tensor]:
        """Yield all samples in order, in chunks of `size`."""
        indices = torch.arange(self.count, device=self.index_device)
        return map(self.read, indices.split(size or self._get_chunk_size()))

    def get_example_batch(self) -> Tensor:
        return self.subsample_evenly(_EXAMPLE_BATCH_SIZE)

    def subsample_evenly(self, count: int) -> Tensor:
        """Return up to `count` evenly spaced samples."""
        step = math.ceil(self.count / count)
        return self.read(torch.arange(0, self.count, step, device=self.index_device))

    def cache_in_memory(self, max_width: int = 0) -> Rows:
        """Return the samples precomputed, or `self` if sparse or over `MEMORY_BUDGET_BYTES`.

        `max_width` is the largest number of intermediate values per sample, which limits the chunk
        size.
        """
        first_sample = self._read_first_sample()
        if self.sparse or first_sample.nbytes * self.count > MEMORY_BUDGET_BYTES:
            return self
        axis = int(self.member_count > 0)
        shape = list(first_sample.shape)
        size = self._get_chunk_size(max_width)
        shape[axis] = self.count
        cached = first_sample.new_empty(shape)
        for destination, chunk in zip(
            cached.split(size, axis), self.iterate_chunks(size), strict=True
        ):
            destination.copy_(chunk)
        return Rows.from_member_tensor(cached) if self.member_count else Rows.from_tensor(cached)

    def _get_chunk_size(self, max_width: int = 0) -> int:
        """Return a chunk size that, for bitwise reproducibility, ignores the member count."""
        return get_chunk_size(
            max(max_width, self._read_first_sample().numel() // max(1, self.member_count))
        )

    def _read_first_sample(self) -> Tensor:
        return self.read(torch.zeros(1, dtype=torch.long, device=self.index_device))


@dataclass(frozen=True)
class BatchStream:
    """Batches that can differ in each epoch, as from an iterable or augmenting dataset."""

    make_iterable: Callable[[], Iterable[Tensor]]
    batch_count: int | None
    """Number of batches per epoch, or None if unknown."""

    def map(self, function: Callable[[Tensor], Tensor]) -> BatchStream:
        return BatchStream(lambda: map(function, self.make_iterable()), self.batch_count)

    def iterate_chunks(self) -> Iterator[Tensor]:
        return iter(self.make_iterable())

    def get_example_batch(self) -> Tensor:
        return next(self.iterate_chunks())

    def cache_in_memory(self, max_width: int = 0) -> BatchStream:
        return self


Inputs = Rows | BatchStream
LabelledRows = tuple[Rows, Tensor]


def as_inputs(inputs: Inputs | Tensor) -> Inputs:
    return Rows.from_tensor(inputs) if isinstance(inputs, Tensor) else inputs


def as_rows(samples: Rows | Tensor) -> Rows:
    return Rows.from_tensor(samples) if isinstance(samples, Tensor) else samples


def count_batches(sample_count: int, batch_size: int, world_size: int = 1) -> int:
    """Return the number of batches of at most `batch_size`, capped so that no rank is empty."""
    return max(1, min(math.ceil(sample_count / batch_size), sample_count // world_size))


def shard_batch_indices(
    order: Tensor, batch_size: int, rank: int = 0, world_size: int = 1
) -> list[Tensor]:
    """Split `order` into batches along its last axis, and return the shard of `rank` in each.

    Every index is in exactly one shard. Batch sizes differ by at most 1, so that no short final
    batch overweights its samples.
    """
    batches = order.tensor_split(count_batches(order.shape[-1], batch_size, world_size), -1)
    return list(batches) if world_size == 1 else [batch[..., rank::world_size] for batch in batches]
