"""The base class of all stages: batching, seeding, epoch metrics and divergence detection."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule
from torch import Tensor, nn

from pretrain_lightning.data.rows import Inputs, Rows, count_batches, shard_batch_indices
from pretrain_lightning.errors import DivergenceError, InputError
from pretrain_lightning.messages import Setting
from pretrain_lightning.nn.matmul import select_compute_dtype
from pretrain_lightning.nn.sampling import ForkedRng, RandomGenerator, derive_seed
from pretrain_lightning.training.stages.config import StageConfig
from pretrain_lightning.training.stages.graphs import CudaGraphCache
from pretrain_lightning.training.stages.process_group import ProcessGroup
from pretrain_lightning.training.stages.updater import Updater


@dataclass
class StageRecord:
    """The metrics, duration and failure of one member in one stage."""

    name: str
    """Name of the stage, such as `layer1/step2-dae` or `finetune`."""
    curves: dict[str, list[float]] = field(default_factory=dict)
    """Value of each metric after each epoch."""
    seconds: float = 0.0
    """Duration of training and evaluation, divided by the number of members."""
    failure: dict[str, Any] | str | None = None
    """Argument of `build_divergence_error` if this member diverged; `weights_only` can load it."""

    @property
    def epochs(self) -> int:
        """Number of finished epochs."""
        return len(self.curves.get("loss", ()))


class RecordObserver(Callback):
    """A callback that reads the record of the finished epoch.

    Lightning calls a callback's `on_train_epoch_end` before the module has written that record.
    """

    def on_epoch_recorded(self, stage: Stage) -> None:
        raise NotImplementedError


class EpochLoader:
    """An iterable that calls `make_iterator` once per epoch. A `length` of None is unknown."""

    def __init__(self, make_iterator: Callable[[], Iterator[Any]], length: int | None) -> None:
        self.make_iterator = make_iterator
        self._length = length

    def __iter__(self) -> Iterator[Any]:
        return self.make_iterator()

    def __len__(self) -> int:
        if self._length is None:
            raise NotImplementedError  # Lightning interprets this as an unknown length.
        return self._length


class Stage(LightningModule):
    """A LightningModule with its own loader, for gradients from autograd or in closed form.

    The random state of an epoch is derived from (seed, stage name, epoch, rank). A stage therefore
    does not depend on earlier stages, and resuming needs no saved generator state.
    """

    is_static = True
    """Whether every update runs the same operations on the same tensors, as CUDA graphs require."""

    def __init__(self, config: StageConfig) -> None:
        super().__init__()
        self.config = config
        self.member_count = 0 if isinstance(config.seed, int) else len(config.seed)
        self.seeds = [config.seed] if isinstance(config.seed, int) else list(config.seed)
        self.records = [StageRecord(config.name) for _ in self.seeds]

    @property
    def record(self) -> StageRecord:
        """The record of the first member."""
        return self.records[0]

    @property
    def ranks(self) -> ProcessGroup:
        return self.config.execution.ranks or self.trainer.strategy  # type: ignore[return-value]

    def compute_gradients(self, batch: Any) -> Tensor:
        """Set `.grad` of the trained parameters for `batch`, and return its loss."""
        raise NotImplementedError

    @property
    def mac_count(self) -> int:
        """Multiply-adds of the largest matrix product, for one sample of one member."""
        raise NotImplementedError

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        return {
            name: parameter
            for name, parameter in self.named_parameters()
            if parameter.requires_grad
        }

    def set_progress(self, progress: float) -> None:
        """Receive the completed fraction of the stage, from 0 to 1, before each update."""

    def compute_epoch_metrics(self) -> dict[str, Tensor]:
        """Return the metrics of the finished epoch other than its loss, by name."""
        return {}

    @property
    def macs_per_batch(self) -> int:
        """Multiply-adds of the largest matrix product, for one batch of one member."""
        return self.config.batch_size * self.mac_count

    @property
    def compute_dtype(self) -> torch.dtype:
        device = self.trainer.strategy.root_device
        return self.config.dtype or select_compute_dtype("auto", device, self.macs_per_batch)

    @cached_property
    def updates_per_step(self) -> int:
        """Number of batches in one Lightning step."""
        execution = self.config.execution
        update_count = execution.max_macs_per_step // max(1, self.macs_per_batch)
        return max(1, min(update_count, execution.max_updates_per_step))

    def make_shuffled_loader(
        self, inputs: Inputs, read_batch: Callable[[Tensor], Any] | None = None
    ) -> EpochLoader:
        """Return a training loader whose elements are lists of up to `updates_per_step` batches.

        Args:
            inputs: Indexable samples, which are shuffled and sharded by rank, or a batch stream.
            read_batch: Maps sample indices to a batch. The default is `inputs.read`.
        """
        rank = self.ranks.global_rank
        world_size = self.ranks.world_size
        batch_size = self.config.batch_size

        def iterate_batches() -> Iterator[Any]:
            if not isinstance(inputs, Rows):
                yield from self._iterate_with_forked_rng(inputs.make_iterable)
                return
            generators = map(np.random.default_rng, self._derive_epoch_seeds("order"))
            permutations = torch.from_numpy(
                np.stack([generator.permutation(len(inputs)) for generator in generators])
            )
            order = (permutations if self.member_count else permutations[0]).to(inputs.index_device)
            index_batches = shard_batch_indices(order, batch_size, rank, world_size)
            yield from map(read_batch or inputs.read, index_batches)

        def iterate_steps() -> Iterator[list[Any]]:
            batches = iterate_batches()
            while step_batches := list(islice(batches, self.updates_per_step)):
                yield step_batches

        batch_count: int | None
        if isinstance(inputs, Rows):
            batch_count = count_batches(len(inputs), batch_size, world_size)
        elif (batch_count := inputs.batch_count) is None and self._needs_length():
            batch_count = sum(1 for _ in iterate_batches())
        self._batches_per_epoch = batch_count or math.inf
        step_count = batch_count and math.ceil(batch_count / self.updates_per_step)
        self._loader = EpochLoader(iterate_steps, step_count)
        return self._loader

    def _needs_length(self) -> bool:
        """Return whether the learning-rate schedule depends on the batch count of a stream."""
        trainer = self.trainer
        has_step_limit = trainer.max_steps > 0 or isinstance(trainer.limit_train_batches, int)
        return self.config.optimizer.lr_schedule != "constant" and not has_step_limit

    def _iterate_with_forked_rng(self, make_iterable: Callable[[], Any]) -> Iterator[Any]:
        """Yield a stream's batches, with a seeded global RNG for its shuffling and augmentation."""
        forked_rng = ForkedRng(*self._derive_epoch_seeds("stream", self.ranks.global_rank))
        with forked_rng:
            batches = iter(make_iterable())
        while True:
            with forked_rng:
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def _derive_epoch_seeds(self, *purpose: int | str) -> list[int]:
        key = self.record.name, self.current_epoch, *purpose
        return [derive_seed(seed, *key) for seed in self.seeds]

    def release_memory(self) -> None:
        """Free the data and the optimiser state, which the Trainer's reference cycles retain."""
        self._loader.make_iterator = iter(()).__iter__
        for optimizer in self.trainer.optimizers:
            optimizer.state.clear()
        del self._updater, self._cuda_graphs

    def configure_callbacks(self) -> list[Callback]:
        # Before `setup`, Lightning rejects clipping and accumulation with manual optimisation.
        self.automatic_optimization = True
        return []

    def setup(self, stage: str) -> None:
        self.automatic_optimization = False

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self._updater = Updater(
            self.trainer,
            self.ranks,
            self.get_trainable_parameters(),
            self.config.optimizer,
            self.compute_dtype,
            self.config.lr_multipliers,
            flatten=self.member_count > 0,
        )
        seeds = self.seeds if self.member_count else self.seeds[0]
        self.noise = RandomGenerator(seeds, self.trainer.strategy.root_device)
        self._loss_sum = torch.zeros(len(self.seeds), device=self.noise.device)
        is_single_gpu = self.noise.device.type == "cuda" and self.ranks.world_size == 1
        can_capture = is_single_gpu and self.is_static and not self.config.uses_global_rng
        self._cuda_graphs = (
            CudaGraphCache(self._update, self.noise.generator) if can_capture else None
        )
        return self._updater.optimizer

    def transfer_batch_to_device(self, batch: Any, device: torch.device, index: int) -> Any:
        return batch  # The loader has already moved the batch to `device`.

    def on_train_start(self) -> None:
        get_remaining_seconds = self.config.execution.get_remaining_seconds
        self._time_limit_seconds = (
            max(1e-6, get_remaining_seconds()) if get_remaining_seconds else math.inf
        )

    def on_train_epoch_start(self) -> None:
        seeds = self._derive_epoch_seeds("noise", self.ranks.global_rank)
        self.noise.manual_seed(seeds if self.member_count else seeds[0])
        self._epoch_rng = ForkedRng(*seeds, device=self.device)
        self._loss_sum.zero_()
        self._finished_batch_count = 0
        self._epoch_start_time = time.perf_counter()

    def training_step(self, batches: list[Any]) -> None:
        trainer = self.trainer
        accumulation_count = trainer.accumulate_grad_batches
        max_batch_count = trainer.num_training_batches * self.updates_per_step
        epoch_length = min(self._batches_per_epoch, max_batch_count)
        max_epochs = trainer.max_epochs or -1
        epoch = self.current_epoch
        # The schedule ends at the first limit that is reached: steps, time or epochs.
        limit_progress = (trainer.global_step + 0.5) / trainer.max_steps
        is_unbounded = max(max_epochs, trainer.max_steps) < 0
        optimizer_config = self.config.optimizer
        if get_remaining_seconds := self.config.execution.get_remaining_seconds:
            time_progress = 1 - get_remaining_seconds() / self._time_limit_seconds
            limit_progress = max(limit_progress, time_progress)
            trainer.should_stop |= limit_progress >= 1
        with self._epoch_rng if self.config.uses_global_rng else nullcontext():
            for batch in batches:
                fractional_epoch = epoch + (self._finished_batch_count + 0.5) / epoch_length
                progress = max(limit_progress, fractional_epoch / max_epochs)
                lr = optimizer_config.lr if is_unbounded else optimizer_config.get_lr(progress)
                self._updater.set_lr(lr)
                self.set_progress(1 if is_unbounded else progress)
                self._finished_batch_count += 1
                is_last_in_step = batch is batches[-1]
                is_accumulating = self._finished_batch_count % accumulation_count
                if is_accumulating and not (is_last_in_step and trainer.is_last_batch):
                    self._loss_sum += self._updater.backward(self.compute_gradients, batch)
                elif is_last_in_step:  # Only Lightning's optimiser wrapper advances `global_step`.
                    self._update(batch, self.optimizers())
                else:
                    (self._cuda_graphs or self._update)(batch)
                if get_remaining_seconds and get_remaining_seconds() < 0:
                    trainer.should_stop = True
                    break

    def _update(self, batch: Any, lightning_optimizer: Any = None) -> None:
        self._loss_sum += self._updater.backward(self.compute_gradients, batch)
        self._updater.step(lightning_optimizer)

    def on_train_epoch_end(self) -> None:
        if not self._finished_batch_count:
            raise InputError(
                f"The data yielded no batch in epoch {self.current_epoch + 1}. "
                "Pass data that can be read again in each epoch."
            )
        loss = self.ranks.reduce(self._loss_sum / self._finished_batch_count, reduce_op="mean")
        self._check_divergence(loss)
        for name, values in {"loss": loss, **self.compute_epoch_metrics()}.items():
            for record, value in zip(self.records, values.reshape(-1).tolist(), strict=True):
                record.curves.setdefault(name, []).append(value)
        for record in self.records:
            record.seconds += (time.perf_counter() - self._epoch_start_time) / len(self.records)
        if self.logger or self.trainer.checkpoint_callback or self.trainer.early_stopping_callback:
            curves = self.record.curves.items()
            self.log_dict({f"{self.record.name}/{name}": curve[-1] for name, curve in curves})
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, RecordObserver):
                callback.on_epoch_recorded(self)

    def _check_divergence(self, loss: Tensor) -> None:
        """Record a failure for each diverged member. Raise DivergenceError once all have failed."""
        stable_mask = loss.abs() < self.config.max_loss
        for weight in self._updater.parameters:
            max_magnitudes = weight.detach().reshape(len(self.seeds), -1).abs().amax(1)
            stable_mask &= max_magnitudes < self.config.max_weight
        epoch = self.current_epoch + 1
        failure = {
            "problem": f"Training diverged in stage {self.record.name}, epoch {epoch}.",
            "lr_setting": self.config.lr_setting,
            "lr": float(self.config.optimizer.lr),
        }
        for record, is_stable in zip(self.records, stable_mask.tolist(), strict=True):
            record.failure = record.failure or (None if is_stable else failure)
        if all(record.failure for record in self.records):
            raise build_divergence_error(self.record.failure or failure)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["records"] = [vars(record) for record in self.records]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.records = [StageRecord(**fields) for fields in checkpoint["records"]]


def build_divergence_error(failure: dict[str, Any] | str) -> DivergenceError:
    """Return the error for `StageRecord.failure`, which is a string in earlier checkpoints."""
    if isinstance(failure, str):
        return DivergenceError(failure)
    setting = Setting(failure["lr_setting"])
    return DivergenceError(failure["problem"], t"Lower {setting}, which is {failure['lr']:g}.")
