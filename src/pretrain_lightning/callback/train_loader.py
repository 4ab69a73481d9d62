"""Copies of the fit's training loaders that cover all ranks and do not advance the originals."""

import queue
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from pytorch_lightning.utilities import CombinedLoader
from torch.utils import data

from pretrain_lightning._compat import unwrap_distributed_sampler
from pretrain_lightning.data.batches.loaders import (
    get_loader_length,
    get_sampled_indices,
    make_isolated_loader,
    replace_sampler,
)
from pretrain_lightning.data.batches.pytree import map_leaves
from pretrain_lightning.errors import NothingToPretrainError
from pretrain_lightning.tracing.snapshot import iterate_reachable


def copy_train_loader(trainer: Any) -> Iterable[Any]:
    """Return an isolated copy of `trainer.train_dataloader`, without its distributed sampler."""
    loaders = trainer.train_dataloader
    if not isinstance(loaders, Mapping | list | tuple):
        return _apply_batch_limit(isolate_loader(loaders, trainer), trainer)
    iterators = [loader for loader in loaders if isinstance(loader, Iterator)]
    _reject_single_pass_source(iterators, trainer)
    return _CombinedBatches(
        map_leaves(lambda _, loader: isolate_loader(loader, trainer), loaders, data.DataLoader)
    )


def disable_cycling(loader: Iterable[Any]) -> Iterable[Any]:
    """Make combined loaders stop with the shortest one, so that no sample is repeated."""
    return replace(loader, mode="min_size") if isinstance(loader, _CombinedBatches) else loader


def get_batch_limit(trainer: Any) -> int | None:
    """Return the number of batches per epoch of a stream, or None if `trainer` sets no limit."""
    if isinstance(trainer.limit_train_batches, int):
        return trainer.limit_train_batches
    return trainer.max_steps if trainer.max_steps > 0 else None


def isolate_loader(loader: Any, trainer: Any) -> Any:
    """Return a copy of `loader` with its own sampler. Raise if it can be read only once."""
    if not isinstance(loader, data.DataLoader):
        _reject_single_pass_source(loader, trainer)
    elif isinstance(loader.dataset, data.IterableDataset):
        _reject_single_pass_source(loader.dataset, trainer)
    elif type(batch_sampler := loader.batch_sampler) is data.BatchSampler:
        loader = replace_sampler(loader, unwrap_distributed_sampler(batch_sampler.sampler))
    return make_isolated_loader(loader)


def _reject_single_pass_source(source: Any, trainer: Any) -> None:
    """Raise if `source` references an iterator, a file or a queue, which no snapshot can rewind."""
    reachable = iterate_reachable([source], [trainer, trainer.lightning_module])
    if any(isinstance(value, Iterator | queue.Queue) for _, value in reachable):
        raise NothingToPretrainError(
            "the training data can be read only once. Reopen its source in each call to __iter__"
        )


def _apply_batch_limit(loader: Any, trainer: Any) -> Any:
    """Drop the samples after `limit_train_batches`, which an unshuffled loader never yields."""
    batch_limit = trainer.num_training_batches
    batch_count = get_loader_length(trainer.train_dataloader)
    if trainer.fast_dev_run or batch_limit >= (batch_count or 0):
        return loader
    if (sample_indices := get_sampled_indices(loader)) is None:
        return _TruncatedLoader(loader, int(batch_limit))
    batch_sampler = loader.batch_sampler
    is_sequential = type(batch_sampler.sampler) is data.SequentialSampler
    if not is_sequential and getattr(batch_sampler.sampler, "shuffle", True):
        return loader
    sample_limit = int(batch_limit) * batch_sampler.batch_size * trainer.world_size
    return replace_sampler(loader, data.SubsetRandomSampler(sample_indices[:sample_limit]))


@dataclass
class _CombinedBatches:
    """Iterable over several loaders, with the batch structure that `training_step` receives."""

    loaders: Any
    mode: Any = "max_size_cycle"

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, *_ in CombinedLoader(self.loaders, self.mode))


@dataclass
class _TruncatedLoader:
    """The first `batch_count` batches of `loader`."""

    loader: Any
    batch_count: int

    def __len__(self) -> int:
        return self.batch_count

    def __iter__(self) -> Iterator[Any]:
        return islice(self.loader, self.batch_count)
