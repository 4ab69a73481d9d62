"""State and pipeline construction shared by the callback's stages."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pytorch_lightning import Callback
from torch import Tensor

from pretrain_lightning.callback.config import CallbackConfig
from pretrain_lightning.callback.deadline import Deadline
from pretrain_lightning.callback.labelled_batches import LabelledBatches
from pretrain_lightning.callback.module_adapter import LightningModuleAdapter
from pretrain_lightning.callback.stage_cache import StageCache
from pretrain_lightning.callback.weight_copies import WeightCopies
from pretrain_lightning.tracing.encoder import TracedEncoder
from pretrain_lightning.tracing.isolation import Weights, copy_weights, load_weights
from pretrain_lightning.training.budget import ComputeBudget
from pretrain_lightning.training.pipeline import Pipeline
from pretrain_lightning.transforms.modalities import ImageModality, SignalModality, TokenModality

_MIN_BATCH_SIZE_PER_RANK = 16


@dataclass
class StageContext:
    """Inputs that all stages of one callback run have in common."""

    spec: CallbackConfig
    adapter: LightningModuleAdapter
    encoder: TracedEncoder
    labelled_batches: LabelledBatches
    cache: StageCache
    weight_copies: WeightCopies
    is_unlabelled_data_split: bool
    """Whether `encoder.inputs` are the fit's own without fold 0, so no other can be held out."""
    logging_callbacks: list[Callback] = field(default_factory=list)
    """Callbacks that log the stages' curves and display their progress."""

    @property
    def deadline(self) -> Deadline:
        return self.adapter.deadline

    @property
    def is_tabular(self) -> bool:
        return not any(
            isinstance(modality, ImageModality | SignalModality | TokenModality)
            for modality in self.encoder.modalities
        )

    @property
    def is_dev_run(self) -> bool:
        return bool(self.adapter.trainer.fast_dev_run)

    @property
    def compute_budget(self) -> ComputeBudget:
        return ComputeBudget(self.spec.recipe, self.adapter.device.type)

    @property
    def macs_per_sample(self) -> int:
        graph = self.encoder.graph
        return graph.count_macs(graph.nodes)

    @property
    def trainable_parameters(self) -> list[Tensor]:
        """Encoder and head parameters that a stage may update."""
        graph = self.encoder.graph
        parameters = (*graph.parameters, *graph.head_parameters)
        return [parameter for parameter in parameters if parameter.requires_grad]

    def copy_weights(self) -> Weights:
        """Return copies of the trainable parameters and of the encoder's buffers."""
        tensors = {*self.trainable_parameters, *self.encoder.graph.buffers}
        return copy_weights(self.adapter.module, tensors)

    def load_weights(self, weights: Weights) -> None:
        """Load `weights` into the network, and into the copies of it that the module contains."""
        module_weights = weights | self.weight_copies.get_module_copy_weights(weights)
        load_weights(self.adapter.module, module_weights)

    def make_pipeline(
        self, batch_size: int, *, should_log: bool, reserved_seconds: float = 0
    ) -> Pipeline:
        """Return a pipeline for one training run.

        Args:
            batch_size: Number of samples per batch.
            should_log: Whether the pipeline gets `logging_callbacks`.
            reserved_seconds: Training stops when this many seconds of `max_time` remain.
        """
        limits = {"max_epochs": 1, "limit_train_batches": 1} if self.is_dev_run else {}
        get_remaining_seconds = partial(self.deadline.get_remaining_seconds, reserved_seconds)
        return replace(
            self._make_base_pipeline(batch_size, **limits),
            callbacks=list(self.logging_callbacks) if should_log else [],
            get_remaining_seconds=get_remaining_seconds if self.deadline.is_limited else None,
        )

    def measure_update_seconds(
        self, batch_size: int, update_count: int, train: Callable[[Pipeline], Any]
    ) -> dict[str, float]:
        """Time a few updates, restore the weights, and return seconds per update by stage name.

        Args:
            batch_size: Number of samples per batch.
            update_count: Number of updates in the full run, which sets how many are timed.
            train: Function that trains with the pipeline that it receives.
        """
        timed_count = count_timed_updates(update_count)
        timer = _UpdateTimer()
        initial_weights = self.copy_weights()
        pipeline = self._make_base_pipeline(
            batch_size, max_epochs=timed_count, max_steps=timed_count
        )
        train(replace(pipeline, callbacks=[timer]))
        self.load_weights(initial_weights)
        return {
            name: statistics.median(durations[1:] or durations)
            for name, durations in timer.durations.items()
        }

    def _make_base_pipeline(self, batch_size: int, **trainer_arguments: Any) -> Pipeline:
        process_group = self.adapter.process_group
        if process_group.world_size > 1:
            batch_size = max(batch_size, _MIN_BATCH_SIZE_PER_RANK * process_group.world_size)
        pipeline = self.spec.make_pipeline(self.adapter.device, batch_size, **trainer_arguments)
        return replace(pipeline, ranks=process_group)


def count_timed_updates(update_count: float) -> int:
    """Return how many updates to time for a run of `update_count`, including one for warm-up."""
    return int(min(12, 2 + update_count // 40))


class _UpdateTimer(Callback):
    """Callback that records the seconds of every update in `durations`, by stage name."""

    def __init__(self) -> None:
        self.durations: dict[str, list[float]] = {}

    def on_train_start(self, *_: Any) -> None:
        self._last_time = time.perf_counter()

    def on_train_batch_end(self, trainer: Any, stage: Any, *_: Any) -> None:
        float(next(stage.parameters()).detach().flatten()[0])  # Synchronise with the accelerator.
        start_time = self._last_time
        self._last_time = time.perf_counter()
        self.durations.setdefault(stage.record.name, []).append(self._last_time - start_time)
