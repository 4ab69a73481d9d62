"""Allocation of holdout folds, update counts and `max_time` to the callback's stages."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pretrain_lightning.callback.allocation import StageAllocation
from pretrain_lightning.callback.context import StageContext, count_timed_updates
from pretrain_lightning.callback.evaluator_base import WeightEvaluator
from pretrain_lightning.callback.holdout import HoldoutEvaluator
from pretrain_lightning.callback.holdout_folds import FOLD_COUNT, NO_HOLDOUT
from pretrain_lightning.callback.safe_stages import can_run_unevaluated
from pretrain_lightning.callback.stage_base import CallbackStage
from pretrain_lightning.callback.stage_cache import CacheEntry
from pretrain_lightning.callback.validation_evaluator import ValidationEvaluator
from pretrain_lightning.nn.sampling import ForkedRng
from pretrain_lightning.training.budget import TimeBudget

_TARGET_VALIDATION_SAMPLES = 100
_TARGET_VALIDATION_SAMPLES_FOR_IMPROVEMENT = 500
_MIN_HOLDOUT_UPDATES = 5
_MIN_VALIDATION_RUNS = 2  # Two seeds are the fewest that estimate the variance between seeds.
_MAX_VALIDATION_RUNS = 4


@dataclass(frozen=True)
class BudgetAllocation:
    """Result of `allocate_budget`.

    Attributes:
        stages: Stages to run, in order.
        stage_allocations: Allocation of each element of `stages`.
        dropped_stage_names: Optional stages that do not fit into `max_time`.
        evaluator: Evaluator for the holdout runs. May be None if `holdout_folds` is empty.
        holdout_folds: Validation folds, with one holdout run per fold and set of weights. With a
            `ValidationEvaluator`, these are the indices of its seeds, and no label is held out.
        holdout_update_count: Number of optimiser updates in one holdout run.
        holdout_skip_reason: Reason why `holdout_folds` is empty, or None.
        estimated_seconds: Estimated duration of all training and holdout runs.
    """

    stages: tuple[CallbackStage, ...]
    stage_allocations: tuple[StageAllocation, ...]
    dropped_stage_names: tuple[str, ...]
    evaluator: WeightEvaluator | None
    holdout_folds: tuple[int, ...]
    holdout_update_count: int
    holdout_skip_reason: str | None
    estimated_seconds: float

    def format_plan(self) -> list[str]:
        return _format_plans(self.stages)


def allocate_budget(
    context: StageContext,
    stages: Sequence[CallbackStage],
    validation_evaluator: ValidationEvaluator | None,
) -> BudgetAllocation:
    """Size the holdout evaluation, and allocate folds and time limits to `stages`.

    To meet `max_time`, optional stages are dropped first. Then the holdout runs are shortened, and
    last the remaining stages, through `CallbackStage.scale_length`. Without a
    `validation_evaluator`, the evaluation holds out training labels.
    """
    return _BudgetAllocator(context, stages, validation_evaluator).allocate()


class _Timings(NamedTuple):
    """Measured durations.

    Attributes:
        remaining_seconds: Part of `max_time` that remained after the measurement.
        holdout_update_seconds: Duration of one update in a holdout run.
        holdout_overhead_seconds: Duration of the set-up and the scoring of one holdout run.
        stage_seconds: Result of `CallbackStage.estimate_seconds`, by stage name.
    """

    remaining_seconds: float
    holdout_update_seconds: float
    holdout_overhead_seconds: float
    stage_seconds: dict[str, tuple[float, float]]


class _BudgetAllocator:
    """Mutable state of one call to `allocate_budget`."""

    def __init__(
        self,
        context: StageContext,
        stages: Sequence[CallbackStage],
        validation_evaluator: ValidationEvaluator | None,
    ) -> None:
        self._context = context
        self._stages = list(stages)
        self._skip_reason = None if validation_evaluator else _get_holdout_skip_reason(context)
        self._validation_evaluator = validation_evaluator
        self._evaluator: WeightEvaluator | None = validation_evaluator
        self._holdout_folds: tuple[int, ...] = ()
        self._holdout_update_count = 0
        self._dropped_stage_names: tuple[str, ...] = ()

    def allocate(self) -> BudgetAllocation:
        context = self._context
        if self._validation_evaluator:
            self._size_validation_runs(self._validation_evaluator)
        elif not self._skip_reason:
            self._size_holdout_runs()
        self._drop_unsafe_stages()
        if context.is_dev_run or not self._stages:
            stage_allocations = [allocation for _, allocation in self._iterate_fold_allocations()]
            estimated_seconds = 0.0
        else:
            timings = self._load_or_measure_timings()
            self._drop_optional_stages(timings)
            self._shorten_holdout_runs(timings)
            self._drop_unsafe_stages()
            stage_allocations, estimated_seconds = self._allocate_time(timings)
        return BudgetAllocation(
            stages=tuple(self._stages),
            stage_allocations=tuple(stage_allocations),
            dropped_stage_names=self._dropped_stage_names,
            evaluator=self._evaluator,
            holdout_folds=self._holdout_folds,
            holdout_update_count=self._holdout_update_count,
            holdout_skip_reason=self._skip_reason,
            estimated_seconds=estimated_seconds,
        )

    def _size_one_run(self, evaluator: WeightEvaluator) -> int:
        """Make a run as long as the fit or the compute budget. Return how many such runs fit."""
        context = self._context
        fit = evaluator.simulated_fit
        samples_per_update = context.encoder.graph.batch_size * fit.batches_per_update
        max_update_count = context.compute_budget.count_holdout_steps(
            context.macs_per_sample, samples_per_update
        )
        self._holdout_update_count = int(min(fit.fit_update_count, max_update_count))
        return max_update_count // self._holdout_update_count

    def _size_validation_runs(self, evaluator: ValidationEvaluator) -> None:
        run_count = min(self._size_one_run(evaluator), _MAX_VALIDATION_RUNS)
        self._holdout_folds = tuple(range(max(run_count, _MIN_VALIDATION_RUNS)))

    def _size_holdout_runs(self) -> None:
        """Spend the compute budget on one full-length holdout run first, then on more folds."""
        context = self._context
        evaluator = HoldoutEvaluator(
            context.adapter, context.labelled_batches, context.encoder.graph
        )
        max_run_count = self._size_one_run(evaluator)
        if any(stage.requires_improvement for stage in self._stages):
            target_sample_count = _TARGET_VALIDATION_SAMPLES_FOR_IMPROVEMENT
        else:
            target_sample_count = _TARGET_VALIDATION_SAMPLES
        samples_per_fold = context.labelled_batches.split.count_validation_samples(0)
        target_fold_count = math.ceil(target_sample_count / samples_per_fold)
        max_fold_count = 1 if context.is_unlabelled_data_split else FOLD_COUNT
        fold_count = min(max_fold_count, target_fold_count, max_run_count)
        self._evaluator = evaluator
        self._holdout_folds = tuple(range(fold_count))

    def _iterate_fold_allocations(self) -> Iterator[tuple[CallbackStage, StageAllocation]]:
        """Yield each stage with an allocation that has folds, but no time limits.

        A stage starts from the previous stage's weights, so its folds are a subset of that stage's.
        """
        folds = (NO_HOLDOUT,) if self._validation_evaluator else (*self._holdout_folds, NO_HOLDOUT)
        for stage in self._stages:
            if not stage.runs_all_folds:
                folds = folds[:1]
            yield stage, StageAllocation(folds)

    def _load_or_measure_timings(self) -> _Timings:
        """Return cached timings if there are any, so that a resumed job keeps its original plan."""
        context = self._context
        evaluator = self._validation_evaluator
        metric_name = evaluator and evaluator.scorer.metric.name
        plans = _format_plans(self._stages)
        cache_key = ("times", plans, self._holdout_update_count, metric_name)
        _, timings = context.cache.get_or_compute(cache_key, self._measure_timings)
        return _Timings(*context.adapter.process_group.broadcast(timings))

    def _measure_timings(self) -> CacheEntry:
        context = self._context
        holdout_seconds = (0.0, 0.0)
        with ForkedRng("times", device=context.adapter.device):
            stage_seconds = {
                stage.name: stage.estimate_seconds(allocation)
                for stage, allocation in self._iterate_fold_allocations()
            }
            if self._evaluator and self._holdout_folds:
                update_count = self._holdout_update_count
                timed_update_count = min(update_count, count_timed_updates(update_count))
                holdout_seconds = self._evaluator.estimate_seconds(timed_update_count)
        return {}, (context.deadline.get_remaining_seconds(), *holdout_seconds, stage_seconds)

    def _drop_unsafe_stages(self) -> None:
        """Without an evaluation, retain only the stages that need none."""
        if self._skip_reason:
            context = self._context
            self._stages = [stage for stage in self._stages if can_run_unevaluated(stage, context)]

    def _drop_optional_stages(self, timings: _Timings) -> None:
        available_seconds = TimeBudget(timings.remaining_seconds).planned_seconds
        if self._estimate_total_seconds(timings) > available_seconds:
            optional_stages = [stage for stage in self._stages if stage.is_optional]
            self._dropped_stage_names = tuple(stage.name for stage in optional_stages)
            self._stages = [stage for stage in self._stages if not stage.is_optional]

    def _shorten_holdout_runs(self, timings: _Timings) -> None:
        time_budget = TimeBudget(timings.remaining_seconds)
        if self._estimate_total_holdout_seconds(timings) <= time_budget.holdout_seconds:
            return
        evaluation_count = 1 + len(self._stages)  # The initial weights are evaluated too.
        self._holdout_update_count, max_fold_count = time_budget.size_holdout_evaluation(
            evaluation_count,
            self._holdout_update_count,
            timings.holdout_update_seconds,
            timings.holdout_overhead_seconds,
        )
        self._holdout_folds = self._holdout_folds[:max_fold_count]
        assert self._evaluator
        if self._holdout_update_count < min(
            _MIN_HOLDOUT_UPDATES, self._evaluator.simulated_fit.fit_update_count
        ):
            self._holdout_folds = ()
            self._skip_reason = "max_time is too short for an evaluation"

    def _allocate_time(self, timings: _Timings) -> tuple[list[StageAllocation], float]:
        """Scale the stages to the deadline. Return their allocations and the estimated seconds."""
        if not self._stages:
            return [], 0.0
        time_budget = TimeBudget(timings.remaining_seconds)
        holdout_seconds = self._estimate_total_holdout_seconds(timings)
        training_seconds = self._estimate_total_seconds(timings) - holdout_seconds
        length_fraction = time_budget.get_training_fraction(training_seconds, holdout_seconds)
        allocations: list[StageAllocation] = []
        margin_seconds = time_budget.margin_seconds
        for stage, allocation in reversed(list(self._iterate_fold_allocations())):
            stage.scale_length(length_fraction)
            folds = allocation.folds
            reserved_seconds = margin_seconds + self._estimate_holdout_seconds(folds, timings)
            allocations.insert(0, StageAllocation(folds, reserved_seconds, margin_seconds))
            stage_seconds = _estimate_training_seconds(stage, allocation, timings)
            margin_seconds = reserved_seconds + length_fraction * stage_seconds
        return allocations, holdout_seconds + length_fraction * training_seconds

    def _estimate_total_seconds(self, timings: _Timings) -> float:
        training_seconds = sum(
            _estimate_training_seconds(stage, allocation, timings)
            for stage, allocation in self._iterate_fold_allocations()
        )
        return self._estimate_total_holdout_seconds(timings) + training_seconds

    def _estimate_total_holdout_seconds(self, timings: _Timings) -> float:
        """Return the duration of the holdout runs for the initial weights and for every stage."""
        stage_folds = [allocation.folds for _, allocation in self._iterate_fold_allocations()]
        return sum(
            self._estimate_holdout_seconds(folds, timings)
            for folds in [self._holdout_folds, *stage_folds]
        )

    def _estimate_holdout_seconds(self, folds: Sequence[int], timings: _Timings) -> float:
        update_seconds = self._holdout_update_count * timings.holdout_update_seconds
        seconds_per_run = update_seconds + timings.holdout_overhead_seconds
        if self._validation_evaluator:
            return seconds_per_run * len(self._holdout_folds)
        return seconds_per_run * sum(fold != NO_HOLDOUT for fold in folds)


def _estimate_training_seconds(
    stage: CallbackStage, allocation: StageAllocation, timings: _Timings
) -> float:
    fixed_seconds, seconds_per_run = timings.stage_seconds[stage.name]
    return fixed_seconds + seconds_per_run * allocation.run_count


def _format_plans(stages: Iterable[CallbackStage]) -> list[str]:
    return [line for stage in stages for line in stage.format_plan()]


def _get_holdout_skip_reason(context: StageContext) -> str | None:
    if context.is_dev_run:
        return "fast_dev_run is set"
    return context.labelled_batches.holdout_skip_reason
