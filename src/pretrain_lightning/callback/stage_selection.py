"""Training of the callback's stages, each accepted or rolled back by its evaluation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pretrain_lightning.callback.allocation import StageAllocation
from pretrain_lightning.callback.budget import BudgetAllocation
from pretrain_lightning.callback.context import StageContext
from pretrain_lightning.callback.deadline import DeadlineExceededError
from pretrain_lightning.callback.holdout_folds import NO_HOLDOUT
from pretrain_lightning.callback.paired_difference import PairedDifference, VerdictMetric
from pretrain_lightning.callback.safe_stages import can_run_unevaluated
from pretrain_lightning.callback.stage_base import CallbackStage
from pretrain_lightning.callback.stage_cache import CacheEntry
from pretrain_lightning.callback.validation_evaluator import ValidationEvaluator
from pretrain_lightning.callback.validation_report import StageComparison, ValidationReport
from pretrain_lightning.nn.sampling import ForkedRng
from pretrain_lightning.tracing.isolation import Weights
from pretrain_lightning.training.stages.base import StageRecord

# Minimum improvements, in standard errors.
_MIN_REQUIRED_Z_SCORE = 1.0
_MIN_VALIDATION_Z_SCORE = 0.5
_MIN_HOLDOUT_Z_SCORE = -1.0  # A few held-out labels cannot confirm even a large gain.


class SelectionResult(NamedTuple):
    weights: Weights
    """Weights after the last accepted stage. Empty if no stage was accepted."""
    history: list[StageRecord]
    report: ValidationReport


class StageSelector:
    """Greedy selection of stages, by simulated fits from the weights before and after each stage.

    With a validation loader, each stage trains once on all labels. Otherwise, every fold has
    separate weights across all stages, so no stage trains on that fold's labels.

    Args:
        context: The traced network and its data.
        budget: The stages, and the size of their evaluation.
        frozen_epoch_counts: Number of epochs for which the fit freezes a parameter if a stage is
            accepted, by parameter name.
    """

    def __init__(
        self,
        context: StageContext,
        budget: BudgetAllocation,
        frozen_epoch_counts: Mapping[str, int],
    ) -> None:
        self._context = context
        self._budget = budget
        self._accepted_names: list[str] = []
        evaluator = budget.evaluator
        self._scorer = evaluator.scorer if isinstance(evaluator, ValidationEvaluator) else None
        initial_weights = context.copy_weights()
        held_out_folds = () if self._scorer else budget.holdout_folds
        self._weights_by_fold = dict.fromkeys([*held_out_folds, NO_HOLDOUT], initial_weights)
        self._frozen_epoch_counts = {
            name: count for name, count in frozen_epoch_counts.items() if name in initial_weights
        }
        self._history: list[StageRecord] = []
        is_truncated = (
            budget.holdout_folds
            and evaluator
            and budget.holdout_update_count < evaluator.simulated_fit.fit_update_count
        )
        is_classification = bool(context.labelled_batches.class_count)
        task_metric = VerdictMetric.from_task(is_classification=is_classification)
        self._report = ValidationReport(
            metric=self._scorer.metric if self._scorer else task_metric,
            source="validation" if self._scorer else "holdout",
            skip_reason=budget.holdout_skip_reason,
            truncated_update_count=budget.holdout_update_count if is_truncated else None,
        )

    def run(self) -> SelectionResult:
        """Run all stages. If the deadline expires after a trained stage, return its result."""
        budget = self._budget
        deadline = self._context.deadline
        try:
            start_seconds = deadline.get_remaining_seconds()
            if budget.holdout_folds:
                self._baseline_losses = self._compute_losses(self._weights_by_fold, {})
                self._accepted_losses = self._baseline_losses
            baseline_seconds = 0.0
            if deadline.is_limited:
                baseline_seconds = start_seconds - deadline.get_remaining_seconds()
            for stage, allocation in zip(budget.stages, budget.stage_allocations, strict=True):
                self._run_stage(stage, self._reserve_evaluation_time(allocation, baseline_seconds))
        except DeadlineExceededError:
            if not (self._history or self._accepted_names or self._report.comparisons):
                raise
        weights = self._weights_by_fold.get(NO_HOLDOUT) or self._weights_by_fold[0]
        return SelectionResult(weights if self._accepted_names else {}, self._history, self._report)

    def _reserve_evaluation_time(
        self, allocation: StageAllocation, baseline_seconds: float
    ) -> StageAllocation:
        """Increase `reserved_seconds` if evaluating the baseline took longer than estimated."""
        evaluation_seconds = baseline_seconds
        if self._budget.holdout_folds and not self._scorer:
            fold_count = sum(fold != NO_HOLDOUT for fold in allocation.folds)
            evaluation_seconds *= fold_count / len(self._budget.holdout_folds)
        required_seconds = allocation.margin_seconds + evaluation_seconds
        return replace(
            allocation, reserved_seconds=max(allocation.reserved_seconds, required_seconds)
        )

    def _run_stage(self, stage: CallbackStage, allocation: StageAllocation) -> None:
        """Train `stage` on each fold and, if it is accepted, on all labels."""
        stage_names = [*self._accepted_names, stage.name]
        initial_weights = self._weights_by_fold
        folds = [fold for fold in allocation.folds if fold != NO_HOLDOUT] or [NO_HOLDOUT]
        trained_weights = {}
        try:
            for fold in folds:
                trained_weights[fold], records = self._train_fold(
                    stage, allocation, fold, initial_weights[fold], stage_names
                )
                if fold == folds[0]:
                    self._history += [StageRecord(**record) for record in records]
            if not self._budget.holdout_folds:
                self._keep_unevaluated_stage(stage, trained_weights)
                return
            losses = self._compute_losses(trained_weights, self._frozen_epoch_counts)
        except DeadlineExceededError:
            if trained_weights:
                self._resolve_interrupted_stage(stage, {folds[0]: trained_weights[folds[0]]})
            raise
        if not self._accept_or_reject_stage(stage, losses):
            return
        self._weights_by_fold = trained_weights
        self._accepted_names = stage_names
        if NO_HOLDOUT not in trained_weights:
            is_refit = NO_HOLDOUT not in allocation.folds
            start_weights = trained_weights[0] if is_refit else initial_weights[NO_HOLDOUT]
            self._weights_by_fold[NO_HOLDOUT], _ = self._train_fold(
                stage, allocation, NO_HOLDOUT, start_weights, stage_names
            )

    def _resolve_interrupted_stage(
        self, stage: CallbackStage, weights_by_fold: dict[int, Weights]
    ) -> None:
        """Keep a safe `stage` after the deadline. Evaluate any other, instead of discarding it."""
        if not stage.requires_improvement and can_run_unevaluated(stage, self._context):
            self._report.skip_reason = f"max_time expired before {stage.name} was evaluated"
            self._keep_unevaluated_stage(stage, weights_by_fold)
            return
        with self._context.deadline.suspend():
            losses = self._compute_losses(weights_by_fold, self._frozen_epoch_counts)
        if self._accept_or_reject_stage(stage, losses):
            self._weights_by_fold = weights_by_fold
            self._accepted_names = [*self._accepted_names, stage.name]

    def _keep_unevaluated_stage(
        self, stage: CallbackStage, weights_by_fold: dict[int, Weights]
    ) -> None:
        """Accept `stage`, and withdraw the overall comparison, which was of other weights."""
        self._weights_by_fold = weights_by_fold
        self._accepted_names = [*self._accepted_names, stage.name]
        self._report.unevaluated_stage_names.append(stage.name)
        self._report.overall = None

    def _accept_or_reject_stage(self, stage: CallbackStage, losses: np.ndarray) -> bool:
        """Add the comparison of `losses` to the report, and return whether `stage` is accepted."""
        difference = self._compare_losses(self._accepted_losses, losses)
        min_z_score = _MIN_VALIDATION_Z_SCORE if self._scorer else _MIN_HOLDOUT_Z_SCORE
        is_trusted = self._scorer or can_run_unevaluated(stage, self._context)
        if stage.requires_improvement or not is_trusted:
            min_z_score = _MIN_REQUIRED_Z_SCORE
        # Small losses of successive stages must not add up to a clear one.
        overall_z_score = self._compare_losses(self._baseline_losses, losses).z_score
        is_accepted = difference.z_score > min_z_score and overall_z_score > _MIN_HOLDOUT_Z_SCORE
        if is_accepted:
            self._accepted_losses = losses
        self._report.comparisons.append(StageComparison(stage.name, difference, is_accepted))
        self._report.overall = self._compare_losses(self._baseline_losses, self._accepted_losses)
        return is_accepted

    def _compare_losses(self, before: np.ndarray, after: np.ndarray) -> PairedDifference:
        evaluator = self._budget.evaluator
        assert evaluator
        difference = PairedDifference.from_losses(
            before,
            after,
            self._report.metric,
            cluster_ids=evaluator.cluster_ids,
            is_ordered=self._scorer is not None,
        )
        if self._scorer:  # Its losses may belong to batches or blocks.
            return difference._replace(sample_count=self._scorer.sample_count)
        return difference

    def _train_fold(
        self,
        stage: CallbackStage,
        allocation: StageAllocation,
        validation_fold: int,
        initial_weights: Weights,
        stage_names: list[str],
    ) -> CacheEntry:
        """Return the weights and the serialised records of one run, from the cache if possible.

        `stage_names` lists the accepted stages that produced `initial_weights`, and then `stage`.
        """
        context = self._context
        is_refit = validation_fold not in allocation.folds
        cache_key = (
            stage_names,
            validation_fold,
            is_refit,
            self._budget.format_plan(),
            bool(self._scorer),
        )

        def train_stage() -> CacheEntry:
            context.deadline.raise_if_expired()
            context.load_weights(initial_weights)
            seeds = (context.spec.seed, stage.name, validation_fold)
            with ForkedRng(*seeds, device=context.adapter.device):
                records = stage.fit(validation_fold, allocation, cache_key)
            return context.copy_weights(), [vars(record) for record in records]

        return context.cache.get_or_compute(cache_key, train_stage)

    def _compute_losses(
        self, weights_by_fold: dict[int, Weights], frozen_epoch_counts: Mapping[str, int]
    ) -> np.ndarray:
        """Simulate the fit from `weights_by_fold`, and return the losses of rank 0.

        Returns:
            With a validation loader, losses of shape (seeds, samples). Otherwise, out-of-fold
            losses of shape (samples,), which are NaN for folds without weights.
        """
        context = self._context
        budget = self._budget
        evaluator = budget.evaluator
        assert evaluator
        evaluator.simulated_fit.frozen_epoch_counts = frozen_epoch_counts
        run_losses = []
        for run_index in budget.holdout_folds:
            fold = NO_HOLDOUT if self._scorer else run_index
            if fold in weights_by_fold:
                context.load_weights(weights_by_fold[fold])
                losses = evaluator.compute_validation_losses(run_index, budget.holdout_update_count)
                run_losses.append(context.adapter.process_group.broadcast(losses))
        return np.stack(run_losses) if self._scorer else np.fmax.reduce(run_losses)
