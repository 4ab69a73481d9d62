"""Runs stages in sequence, each in a new Trainer. Every interface trains through this module."""

import logging
import math
import signal
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities.exceptions import SIGTERMException
from pytorch_lightning.utilities.warnings import PossibleUserWarning
from threadpoolctl import ThreadpoolController
from torch import nn

from pretrain_lightning.data.rows import Inputs, Rows
from pretrain_lightning.nn.matmul import Precision, parse_precision
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.training.schedule import StageSpec, prepare_stack
from pretrain_lightning.training.stages import Handoff
from pretrain_lightning.training.stages.base import Stage, StageRecord
from pretrain_lightning.training.stages.checkpoint import AtomicCheckpointIO, PipelineCheckpoint
from pretrain_lightning.training.stages.config import ExecutionConfig, Seeds, StageConfig
from pretrain_lightning.training.stages.learning_rates import compute_embedding_lr_multipliers
from pretrain_lightning.training.stages.pretraining import ObjectiveStage
from pretrain_lightning.training.stages.process_group import ProcessGroup

_LIGHTNING_LOGGERS = (
    "pytorch_lightning",
    "lightning_fabric",
    "lightning.pytorch",
    "lightning.fabric",
)
# Trainer arguments that count Lightning steps, and therefore require one batch per step.
_STEP_COUNTING_ARGUMENTS = {
    "accumulate_grad_batches",
    "callbacks",
    "fast_dev_run",
    "limit_train_batches",
    "max_steps",
    "min_steps",
}
_MAX_UPDATES_PER_STEP = 128
# Multiply-adds, counting only the largest matrix product of each batch.
_MAX_MACS_PER_STEP = 2_000_000_000
_MIN_MULTITHREADED_MACS = 2_000_000


@dataclass(kw_only=True)
class Pipeline:
    """The settings, callbacks and history that consecutive stages have in common."""

    batch_size: int
    precision: Precision
    seed: Seeds
    trainer: Mapping[str, Any]
    """Keyword arguments for the Trainer of every stage."""
    callbacks: list[Callback] = field(default_factory=list)
    checkpoint: PipelineCheckpoint | None = None
    ranks: ProcessGroup | None = None
    """The processes of a user's Trainer, across which each stage is distributed."""
    get_remaining_seconds: Callable[[], float] | None = None
    """Function that returns the time until the deadline. A stage stops early at 0."""
    history: list[list[StageRecord]] = field(default_factory=list)
    """Records of the finished stages, indexed by stage and then by member."""

    @property
    def execution(self) -> ExecutionConfig:
        """The config with which every stage of this pipeline must be constructed."""
        counts_steps = _STEP_COUNTING_ARGUMENTS & self.trainer.keys()
        speed_factor = 1_000 if self.trainer.get("accelerator") == "cuda" else 1
        return ExecutionConfig(
            ranks=self.ranks,
            get_remaining_seconds=self.get_remaining_seconds,
            max_updates_per_step=1 if counts_steps else _MAX_UPDATES_PER_STEP,
            max_macs_per_step=speed_factor * _MAX_MACS_PER_STEP,
        )

    def with_checkpoint(self, path: Path | None, module: nn.Module) -> Pipeline:
        """Return a pipeline that restores `module` from, and saves it to, the file at `path`."""
        seeds = [self.seed] if isinstance(self.seed, int) else self.seed
        return replace(self, checkpoint=PipelineCheckpoint(path, module, seeds)) if path else self

    def pretrain_stack(
        self,
        stack: Stack,
        inputs: Inputs,
        stages: Sequence[StageSpec],
        validation: Rows | None = None,
    ) -> None:
        """Train `stack` in place with each of `stages`.

        Args:
            stack: The tied layers.
            inputs: Training inputs of the first layer.
            stages: The stages, in execution order.
            validation: Validation inputs, on which each stage records its objective's monitors.
        """
        prepare_stack(stack, stages)
        handoff = Handoff(stack, inputs, validation)
        for spec in stages:
            layer = stack if spec.depth is None else stack[spec.depth]
            stage = ObjectiveStage(layer, spec.objective, self._make_stage_config(spec))
            self.fit_stage(stage, spec.epochs, handoff)
        handoff.clear_cache()

    def pretrain_module(self, module: nn.Module, inputs: Inputs, spec: StageSpec) -> None:
        """Train the encoder `module` in place. Large weights do not count as divergence."""
        config = replace(
            self._make_stage_config(spec),
            lr_multipliers=compute_embedding_lr_multipliers(module),
            max_weight=math.inf,
            uses_global_rng=True,
        )
        self.fit_stage(ObjectiveStage(module, spec.objective, config, inputs), spec.epochs)

    def _make_stage_config(self, spec: StageSpec) -> StageConfig:
        return StageConfig(
            name=spec.title,
            optimizer=spec.objective.optimizer,
            batch_size=self.batch_size,
            dtype=parse_precision(self.precision),
            seed=self.seed,
            execution=self.execution,
            lr_setting=f"objective.{spec.name}.lr",
            uses_global_rng=not spec.objective.is_built_in(),
        )

    def fit_stage(self, stage: Stage, epochs: int, *callbacks: Callback) -> None:
        """Train `stage` for `epochs` with extra `callbacks`, and append its records to `history`.

        The stage is resumed or skipped if the checkpoint contains part or all of it.
        """
        if stage.config.execution != self.execution:
            raise ValueError(f"Stage {stage.config.name} was not built with pipeline.execution.")
        checkpoint = self.checkpoint
        if checkpoint and len(self.history) < len(checkpoint.finished_records):
            self.history.append(checkpoint.finished_records[len(self.history)])
            return
        previous_records = self.history[-1] if self.history else ()
        for previous_record, record in zip(previous_records, stage.records, strict=False):
            record.failure = previous_record.failure
        with (
            _silence_lightning(),
            _preserve_exit_codes(),
            _limit_threads(0 if stage.member_count else stage.macs_per_batch),
            # Under Slurm, Lightning loads any `hpc_ckpt_*` in the root directory, so it is empty.
            tempfile.TemporaryDirectory() as root_directory,
        ):
            trainer = self._make_trainer(epochs, root_directory, callbacks)
            resume_path = checkpoint.path if checkpoint and checkpoint.should_resume else None
            trainer.fit(stage, ckpt_path=resume_path)
            if trainer.received_sigterm:
                raise SIGTERMException
        stage.release_memory()
        self.history.append(stage.records)

    def _make_trainer(
        self, epochs: int, root_directory: str, stage_callbacks: Sequence[Callback]
    ) -> Trainer:
        user_callbacks = list(self.trainer.get("callbacks", ()))
        callbacks = [*stage_callbacks, *user_callbacks, *self.callbacks]
        if self.checkpoint:
            callbacks.append(self.checkpoint)  # Last, so that every saved epoch has been logged.
        arguments = {
            "max_epochs": epochs,
            "default_root_dir": root_directory,
            **self.trainer,
            "callbacks": callbacks,
        }
        return Trainer(
            **arguments,
            plugins=[LightningEnvironment(), AtomicCheckpointIO()],
            logger=False,
            enable_checkpointing=any(
                isinstance(callback, ModelCheckpoint) for callback in user_callbacks
            ),
            enable_model_summary=False,
            enable_progress_bar=False,
            use_distributed_sampler=False,
        )


@contextmanager
def _limit_threads(macs_per_batch: int) -> Iterator[None]:
    """Use one thread below `_MIN_MULTITHREADED_MACS`, where synchronisation dominates the time.

    A `macs_per_batch` of 0 denotes batched members, whose products may use NumPy's BLAS, so that
    is limited too.
    """
    thread_count = torch.get_num_threads()
    try:
        with _get_numpy_blas().limit(limits=None if macs_per_batch else 1):
            torch.set_num_threads(thread_count if macs_per_batch >= _MIN_MULTITHREADED_MACS else 1)
            yield
    finally:
        torch.set_num_threads(thread_count)


@cache
def _get_numpy_blas() -> ThreadpoolController:
    return ThreadpoolController().select(internal_api="openblas")


@contextmanager
def _silence_lightning() -> Iterator[None]:
    """Suppress the log messages and warnings that Lightning emits for every Trainer."""
    original_levels = {name: logging.getLogger(name).level for name in _LIGHTNING_LOGGERS}
    try:
        for name in original_levels:
            logging.getLogger(name).setLevel(logging.WARNING)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PossibleUserWarning)
            warnings.filterwarnings("ignore", ".*(LeafSpec|GPU available but not used)")
            yield
    finally:
        for name, level in original_levels.items():
            logging.getLogger(name).setLevel(level)


@contextmanager
def _preserve_exit_codes() -> Iterator[None]:
    """Exit with status 143 on SIGTERM, and raise KeyboardInterrupt on SIGINT.

    Lightning exits with status 0 on SIGTERM, and with status 1 and SIGINT ignored on SIGINT.
    """
    sigint_handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SIGTERMException:
        raise SystemExit(128 + signal.SIGTERM) from None
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            signal.signal(signal.SIGINT, sigint_handler)
            raise KeyboardInterrupt from None
        raise
