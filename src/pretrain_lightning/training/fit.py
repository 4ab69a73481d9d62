"""`fit(data, spec)`: the training driver of the command line, the estimators and `update`."""

import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback

from pretrain_lightning.data.source import DataSource
from pretrain_lightning.errors import DivergenceError
from pretrain_lightning.evaluation.evaluator import Evaluator
from pretrain_lightning.model.model import Model, TrainingRecord
from pretrain_lightning.nn.network import Network
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.nn.user_module import UserModuleLayer
from pretrain_lightning.semisupervised.base import Term
from pretrain_lightning.training import finetune_stages
from pretrain_lightning.training.encoder import EncoderFactory, StackEncoder
from pretrain_lightning.training.finalize import finalize_model
from pretrain_lightning.training.hardware import Hardware
from pretrain_lightning.training.members import SeedMembers
from pretrain_lightning.training.pipeline import Pipeline
from pretrain_lightning.training.plan import Plan
from pretrain_lightning.training.sampling_bias import withhold_biased_results
from pretrain_lightning.training.spec import Spec
from pretrain_lightning.training.stages.base import StageRecord, build_divergence_error
from pretrain_lightning.training.stages.checkpoint import PipelineCheckpoint
from pretrain_lightning.training.stages.filters import Filters
from pretrain_lightning.training.stages.progress import ProgressDisplay
from pretrain_lightning.training.trials import Trial

# A fit sets the global RNG state and torch's thread count, which are process-wide.
_FIT_LOCK = threading.RLock()


def fit(data: DataSource, spec: Spec, *, start: Model | None = None, **options: Any) -> Model:
    """Pretrain, fine-tune and evaluate a model in memory.

    Args:
        data: The samples, with or without labels.
        spec: The settings of the split, the model and the training.
        start: A model whose preprocessor and weights replace newly initialised ones.
        **options: Keyword arguments of `fit_trials`.
    """
    with _FIT_LOCK:
        trial = Trial(data, spec.resolve_auto(data, has_start=bool(start)), start)
        (result,) = fit_trials([trial], **options)
    if isinstance(result, DivergenceError):
        raise result
    return result


def fit_trials(
    trials: Sequence[Trial],
    *,
    terms: Sequence[Term] = (),
    callbacks: Sequence[Callback] = (),
    checkpoint: Path | None = None,
    progress: Callable[[dict[str, float]], ProgressDisplay] | None = None,
    encoder_factory: EncoderFactory | None = None,
) -> list[Model | DivergenceError]:
    """Train trials that differ only in their seed as the members of one batched model.

    Args:
        trials: At most `spec.get_max_member_count(source)` trials with equal `batching_key`.
        terms: Fine-tuning loss terms in addition to those of the spec.
        callbacks: Callbacks for the Trainer of every stage.
        checkpoint: Path of the checkpoint, from which the run resumes if possible.
        progress: Builds a progress display from the multiply-adds of each stage.
        encoder_factory: Builds the encoder of `model.module`. Required to pretrain such a model.

    Returns:
        For each trial, its model, or the error if its training diverged.
    """
    spec = trials[0].spec
    is_batched = not terms and spec.get_max_member_count(trials[0].source) > 0
    members = SeedMembers(trials, is_batched=is_batched)
    stacks = [trial.build_initial_stack() for trial in trials]
    stack = members.join_modules(stacks)
    filters = Filters(stack[0])
    pipeline = members.make_pipeline(
        callbacks=[filters, *callbacks],
        checkpoint=PipelineCheckpoint(checkpoint, stack, members.seeds) if checkpoint else None,
    )
    trial_networks: list[list[Network]] = [[] for _ in trials]
    best_epochs: Sequence[int | None] = [None] * len(trials)
    try:
        with ExitStack() as context:
            with _open_plan(members, stack, pipeline, encoder_factory) as plan:
                if progress:
                    stage_macs = plan.stage_macs if plan else {}
                    stage_macs |= finetune_stages.estimate_stage_macs(trials[0], stacks[0])
                    pipeline.callbacks.append(context.enter_context(progress(stage_macs)))
                if plan:
                    # The steps of the default schedule were not requested explicitly.
                    if plan.skipped_message and spec.schedule.name != "ds":
                        warnings.warn(f"{plan.skipped_message}.", stacklevel=1)
                    plan.run_stages(pipeline)
            members.split_module(stack, stacks)
            if spec.has_finetuning and len(trials[0].split.train):
                trial_networks = [
                    trial.build_initial_networks(trial_stack)
                    for trial, trial_stack in zip(trials, stacks, strict=True)
                ]
            if trial_networks[0] and not spec.finetune.probe:
                all_networks = [network for networks in trial_networks for network in networks]
                best_epochs = finetune_stages.run_finetuning(members, all_networks, pipeline, terms)
                finetuned_stacks = [networks[0].stack for networks in trial_networks]
                filters.record_snapshot(
                    "after fine-tuning", members.join_modules(finetuned_stacks)[0]
                )
    except DivergenceError as error:
        return [error] * len(trials)

    results: list[Model | DivergenceError] = []
    for member, trial in enumerate(trials):
        history = [
            _merge_fold_records(records[member :: len(trials)]) for records in pipeline.history
        ]
        if failure := _find_failure(history):
            results.append(build_divergence_error(failure))
            continue
        record = TrainingRecord(history, filters.get_snapshots(member), best_epochs[member])
        results.append(finalize_model(trial, stacks[member], trial_networks[member], record))
    return results


def evaluate_baseline(trial: Trial) -> tuple[TrainingRecord, list[str]]:
    """Fit `trial.spec.baseline`, and return its record and caveats. The model is discarded."""
    assert trial.spec.baseline
    start_time = time.perf_counter()
    evaluator = Evaluator(trial.data)
    output_functions = evaluator.fit_baseline(trial.spec.baseline, trial.spec.seed)
    caveats = trial.source.caveats + withhold_biased_results(
        evaluator, output_functions, lambda indices: trial.data.get_rows(indices).to_tensor()
    )
    return TrainingRecord([]).with_evaluation(evaluator, time.perf_counter() - start_time), caveats


@contextmanager
def _open_plan(
    members: SeedMembers, stack: Stack, pipeline: Pipeline, encoder_factory: EncoderFactory | None
) -> Iterator[Plan | None]:
    """Yield the pretraining plan for `stack`, or None if there is nothing to pretrain."""
    trial = members.trials[0]
    first_layer = stack[0]
    checkpoint = pipeline.checkpoint
    spec = trial.spec
    device = Hardware(spec.trainer).device
    teacher_features = trial.teacher.get_rows(trial.split.pretrain) if trial.teacher else None
    if not spec.schedule.steps:
        yield None
    elif not isinstance(first_layer, UserModuleLayer):
        stack_encoder = StackEncoder(
            stack,
            members.get_inputs("pretrain"),
            members.get_validation_inputs(),
            trial.make_modality(stack),
            device,
        )
        yield Plan(spec, stack_encoder, teacher=teacher_features)
    elif checkpoint and checkpoint.should_resume:
        pipeline.history += checkpoint.finished_records
        yield None
    elif encoder_factory is None:
        raise TypeError("Pretraining a custom module requires encoder_factory.")
    else:
        # Tied blocks train as copies that no checkpoint holds, so saving starts after pretraining.
        pipeline.checkpoint = None
        inputs = stack.reshape_inputs(members.get_inputs("pretrain").to_tensor())
        with encoder_factory(first_layer.module, inputs, device, spec.seed) as encoder:
            if encoder:
                add_final_stage = spec.schedule.is_lettered
                yield Plan(spec, encoder, add_final_stage=add_final_stage, teacher=teacher_features)
            else:
                yield None
        pipeline.checkpoint = checkpoint
        if checkpoint:
            checkpoint.finished_records = list(pipeline.history)


def _merge_fold_records(records: Sequence[StageRecord]) -> StageRecord:
    """Return the first fold's curves, with the total duration and the first failure."""
    total_seconds = sum(record.seconds for record in records)
    return replace(records[0], seconds=total_seconds, failure=_find_failure(records))


def _find_failure(records: Sequence[StageRecord]) -> dict[str, Any] | str | None:
    return next((record.failure for record in records if record.failure), None)
