"""The callback stage that pretrains the encoder without labels, and then trains the head."""

from contextlib import suppress
from functools import partial
from typing import Any

from pretrain_lightning.callback.allocation import StageAllocation
from pretrain_lightning.callback.context import StageContext
from pretrain_lightning.callback.deadline import DeadlineExceededError
from pretrain_lightning.callback.head_training import (
    HEAD_UPDATE_COUNT,
    SECONDS_PER_HEAD_UPDATE,
    fit_head,
)
from pretrain_lightning.callback.stage_base import TRAINER_SETUP_SECONDS, CallbackStage
from pretrain_lightning.callback.stage_cache import CacheEntry
from pretrain_lightning.data.rows import Rows
from pretrain_lightning.training.plan import StageGroup
from pretrain_lightning.training.stages.base import StageRecord


class UnsupervisedPretrainingStage(CallbackStage):
    """Execution of the schedule's `Plan`, once for all folds, followed by one head per fold.

    Args:
        context: The traced network and its data.
        length_fraction: Factor on the plan's update counts.
        teacher_features: Distillation targets, or None.
        is_optional: See `CallbackStage`.
    """

    name = "pretraining"

    def __init__(
        self,
        context: StageContext,
        length_fraction: float,
        teacher_features: Rows | None,
        *,
        is_optional: bool,
    ) -> None:
        requires_improvement = context.is_tabular and not context.spec.is_literal
        super().__init__(
            context, requires_improvement=requires_improvement, is_optional=is_optional
        )
        self._make_plan = partial(context.spec.make_plan, context.encoder, teacher_features)
        self._plan = self._make_plan()
        self._plan.scale_steps(length_fraction)
        self._plan_result: CacheEntry | None = None

    @property
    def mac_counts(self) -> dict[str, float]:
        return self._plan.stage_macs

    @property
    def used_arguments(self) -> set[str]:
        names = {"schedule", "data", "epochs", "precision"}
        if isinstance(self.context.encoder.inputs, Rows):
            names.add("batch_size")
        for group in self._plan.groups:
            if group.is_tied:
                names.add("order")
            if any(stage.objective.get_requirements().needs_teacher for stage in group.stages):
                names.add("teacher")
        return names

    def format_plan(self) -> list[str]:
        return self._plan.format_summary()

    def scale_length(self, fraction: float) -> None:
        self._plan.scale_steps(fraction)

    def estimate_seconds(self, allocation: StageAllocation) -> tuple[float, float]:
        """Time the plan's last group, and extrapolate to all groups by multiply-adds."""
        update_counts = self._plan.stage_steps
        mac_counts = self._plan.stage_macs
        timing_plan = self._make_plan()
        train_last_group = partial(timing_plan.run_group, timing_plan.groups[-1])
        update_seconds = self.context.measure_update_seconds(
            timing_plan.batch_size, max(update_counts.values()), train_last_group
        )
        group_seconds = sum(update_seconds[name] * update_counts[name] for name in update_seconds)
        group_mac_count = sum(mac_counts[name] for name in update_seconds)
        training_seconds = group_seconds * sum(mac_counts.values()) / group_mac_count
        retracing_seconds = self.context.labelled_batches.tracing_seconds
        retracing_seconds += self.estimate_tracing_seconds(allocation)
        setup_seconds = TRAINER_SETUP_SECONDS * len(mac_counts)
        head_seconds = HEAD_UPDATE_COUNT * SECONDS_PER_HEAD_UPDATE
        return training_seconds + retracing_seconds + setup_seconds, head_seconds

    def fit(
        self, validation_fold: int, allocation: StageAllocation, cache_key: Any
    ) -> list[StageRecord]:
        context = self.context
        if self._plan_result is None:
            self._plan_result = self._run_plan(allocation.reserved_seconds)
        weights, records = self._plan_result
        context.load_weights(weights)
        if head_parameters := context.encoder.graph.head_parameters:
            update_count = 1 if context.is_dev_run else HEAD_UPDATE_COUNT
            with suppress(DeadlineExceededError):  # The head then keeps its initial weights.
                train_batches = context.labelled_batches.trace_train_batches(validation_fold)
                fit_head(head_parameters, train_batches, update_count)
        return [StageRecord(**record) for record in records]

    def _run_plan(self, reserved_seconds: float) -> CacheEntry:
        """Run or load the plan's groups until the deadline. Return the weights and all records."""
        context = self.context
        records: list[dict[str, Any]] = []
        for group_index, group in enumerate(self._plan.groups):
            cache_key = (self.name, group_index, self._plan.stage_steps)
            run_group = partial(self._run_group, group, cache_key, reserved_seconds)
            try:
                weights, group_records = context.cache.get_or_compute(cache_key, run_group)
            except DeadlineExceededError:
                if not records:
                    raise
                break
            context.load_weights(weights)
            records += group_records
        with suppress(DeadlineExceededError):
            context.labelled_batches.retrace_batches()
        return weights, records

    def _run_group(self, group: StageGroup, cache_key: Any, reserved_seconds: float) -> CacheEntry:
        context = self.context
        pipeline = context.make_pipeline(
            self._plan.batch_size, should_log=True, reserved_seconds=reserved_seconds
        )
        with context.cache.use_checkpoint(cache_key) as checkpoint_path:
            try:
                self._plan.run_group(group, pipeline, checkpoint_path)
            except DeadlineExceededError:
                # After the last stage, only the update of batch-norm statistics is interrupted.
                if len(pipeline.history) < len(group.stages):
                    raise
        return context.copy_weights(), [vars(records[0]) for records in pipeline.history]
