"""New batches of chosen samples of the fit, from their dataset indices or by slicing."""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from pretrain_lightning.data.batches.inputs import are_equal
from pretrain_lightning.data.batches.loaders import copy_loader
from pretrain_lightning.data.batches.pytree import find_leaves, map_leaves

_VALUE_TYPES = (Tensor, np.ndarray, str, bytes, int, float)


class BatchBuilder:
    """Source of batches with some of the samples of `batches`, and the same batch size.

    A sample's position is its index in the concatenation of `batches`.

    Args:
        loader: The loader that yielded `batches`.
        batches: The batches.
        batch_sizes: Number of samples in each batch.
        index_batches: Dataset indices of each batch, or [] if they are unknown.
        is_batch_independent: Whether the network treats the samples of a batch separately.

    Attributes:
        dataset_indices: Dataset index at each position, or None if they are unknown.
        is_supported: Whether the batches can be taken apart.
    """

    def __init__(
        self,
        loader: Any,
        batches: Sequence[Any],
        batch_sizes: Sequence[int],
        index_batches: Sequence[Sequence[int]],
        *,
        is_batch_independent: bool,
    ) -> None:
        self._loader = loader
        self._batches = batches
        self._batch_sizes = batch_sizes
        self._batch_starts = np.cumsum([0, *batch_sizes])
        has_indices = list(batch_sizes) == [len(indices) for indices in index_batches]
        self.dataset_indices = np.concatenate(index_batches) if has_indices else None
        is_sliceable = all(map(_is_sliceable, batches, batch_sizes, strict=True))
        self._concatenated = _concatenate_batches(batches) if is_sliceable else None
        if has_indices:
            # A custom batch sampler may select samples that can be collated, or that form pairs.
            self._can_regroup = type(loader.batch_sampler) is data.BatchSampler
            self._should_reload = not self._is_slicing_exact()
        else:
            self._can_regroup = self._concatenated is not None
            self._should_reload = False
        self.is_supported = has_indices or (is_sliceable and is_batch_independent)

    def draw_positions(self, mask: np.ndarray, batch_count: int | None = None) -> list[np.ndarray]:
        """Return the positions of `batch_count` batches, or of one epoch, in random order.

        All batches are full, since the user's code may depend on their size.

        Args:
            mask: The samples to draw from, by position.
            batch_count: Number of batches, from as many epochs as necessary.
        """
        if self._can_regroup:
            positions = np.flatnonzero(mask)
            batch_size = max(self._batch_sizes)
            batch_count = batch_count or -(-len(positions) // batch_size)
            epoch_count = -(-batch_count * batch_size // len(positions))
            stream = np.concatenate([np.random.permutation(positions) for _ in range(epoch_count)])
            return list(stream[: batch_count * batch_size].reshape(batch_count, batch_size))
        all_positions = np.split(np.arange(len(mask)), self._batch_starts[1:-1])
        position_batches = [
            np.resize(positions[mask[positions]], len(positions))
            for positions in all_positions
            if mask[positions].any()
        ]
        epochs = (random.sample(position_batches, len(position_batches)) for _ in count())
        return list(islice(chain.from_iterable(epochs), batch_count or len(position_batches)))

    def build_batches(self, position_batches: Iterable[np.ndarray]) -> Iterator[Any]:
        """Return the batches for a result of `draw_positions`, with new augmentations, if any."""
        if self._should_reload:
            return self._reload_batches(position_batches)
        return map(self._slice_batch, position_batches)

    def _reload_batches(self, position_batches: Iterable[np.ndarray]) -> Iterator[Any]:
        assert self.dataset_indices is not None
        index_batches = [self.dataset_indices[positions].tolist() for positions in position_batches]
        return iter(copy_loader(self._loader, batch_sampler=index_batches))

    def _slice_batch(self, positions: np.ndarray) -> Any:
        batch = self._concatenated
        if batch is None:
            batch_index = int(np.searchsorted(self._batch_starts, positions[0], "right")) - 1
            batch = self._batches[batch_index]
            positions = positions - self._batch_starts[batch_index]
        return map_leaves(lambda _, tensor: tensor[torch.from_numpy(positions)], batch)

    def _is_slicing_exact(self) -> bool:
        """Return whether a slice equals the batch that the loader reads for the same samples."""
        if self._concatenated is None:
            return False
        positions = np.roll(np.arange(self._batch_sizes[0]), 1)
        positions[0] = positions[-1]  # Statistics in `collate_fn` are invariant to the order alone.
        return are_equal(self._slice_batch(positions), next(self._reload_batches([positions])))


def _is_sliceable(batch: Any, batch_size: int) -> bool:
    """Return whether all values in `batch` are dense tensors with the sample axis first."""
    return all(
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and value.shape[:1] == (batch_size,)
        for value in find_leaves(batch, _VALUE_TYPES).values()
    )


def _concatenate_batches(batches: Sequence[Any]) -> Any:
    """Return one batch of all samples, or None if they differ in structure or shape."""
    leaves_by_batch = [find_leaves(batch) for batch in batches]
    layouts = {
        tuple((path, tensor.shape[1:], tensor.dtype) for path, tensor in leaves.items())
        for leaves in leaves_by_batch
    }
    if len(layouts) > 1:
        return None
    return map_leaves(
        lambda path, _: torch.cat([leaves[path] for leaves in leaves_by_batch]), batches[0]
    )
