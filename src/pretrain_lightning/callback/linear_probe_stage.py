"""The callback stage that trains a new head on the frozen features of pretrained layers."""

import random
import time
from functools import partial
from typing import Any

from torch import Tensor

from pretrain_lightning.callback.allocation import StageAllocation
from pretrain_lightning.callback.context import StageContext
from pretrain_lightning.callback.feature_bank import FeatureBank
from pretrain_lightning.callback.head_training import (
    HEAD_UPDATE_COUNT,
    SECONDS_PER_HEAD_UPDATE,
    fit_head,
)
from pretrain_lightning.callback.stage_base import CallbackStage
from pretrain_lightning.callback.task_adapter import TracedTask
from pretrain_lightning.training.stages.base import StageRecord

_UPDATE_COUNT_WITH_PSEUDO_LABELS = 500
_SECONDS_PER_PSEUDO_LABEL = 5e-4


class LinearProbeStage(CallbackStage):
    """Training of the head on the labels, and on the pseudo-labels of any `feature_bank`."""

    name = "head"
    trains_encoder = False

    def __init__(self, context: StageContext, feature_bank: FeatureBank | None) -> None:
        super().__init__(context, requires_improvement=feature_bank is None)
        self._head_function = context.encoder.graph.make_head_function()
        self._feature_bank = feature_bank if self._head_function else None
        update_count = _UPDATE_COUNT_WITH_PSEUDO_LABELS if self._feature_bank else HEAD_UPDATE_COUNT
        self._update_count = 1 if context.is_dev_run else update_count

    @property
    def used_arguments(self) -> set[str]:
        return {"data"} if self._feature_bank else set()

    def format_plan(self) -> list[str]:
        line = "head: fitted on the frozen features"
        if self._feature_bank:
            line += f", with pseudo-labels for {self._feature_bank.sample_count:,} samples"
        return [line]

    def scale_length(self, fraction: float) -> None:
        if self._feature_bank:
            self._feature_bank.truncate_batches(fraction)

    def estimate_seconds(self, allocation: StageAllocation) -> tuple[float, float]:
        head_seconds = self._update_count * SECONDS_PER_HEAD_UPDATE
        tracing_seconds = self.estimate_tracing_seconds(allocation)
        feature_bank = self._feature_bank
        if not feature_bank:
            return tracing_seconds, head_seconds
        propagation_seconds = feature_bank.sample_count * _SECONDS_PER_PSEUDO_LABEL
        encoding_seconds = feature_bank.estimate_encoding_seconds()
        return tracing_seconds + encoding_seconds, 3 * head_seconds + propagation_seconds

    def fit(
        self, validation_fold: int, allocation: StageAllocation, cache_key: Any
    ) -> list[StageRecord]:
        context = self.context
        start_time = time.perf_counter()
        compute_unlabelled_loss = None
        if self._feature_bank:
            compute_unlabelled_loss = partial(
                self._compute_pseudo_label_loss,
                self._feature_bank.features,
                self._feature_bank.get_pseudo_labels(validation_fold),
            )
        losses = fit_head(
            context.encoder.graph.head_parameters,
            context.labelled_batches.trace_train_batches(validation_fold),
            self._update_count,
            compute_unlabelled_loss,
        )
        return [StageRecord(self.name, {"loss": losses}, time.perf_counter() - start_time)]

    def _compute_pseudo_label_loss(
        self, features: list[Tensor], pseudo_labels: list[Tensor]
    ) -> Tensor:
        """Return the head's loss on one random batch of `features`."""
        assert self._head_function
        batch_index = random.randrange(len(features))
        output = self._head_function(features[batch_index])
        return TracedTask(self.context.labelled_batches).loss(output, pseudo_labels[batch_index])
