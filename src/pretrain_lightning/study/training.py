"""Training of jobs that differ only in their seed, and storage of their results."""

import os
import signal
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial

from pytorch_lightning.callbacks import Callback, LambdaCallback

from pretrain_lightning.errors import DivergenceError
from pretrain_lightning.model import storage
from pretrain_lightning.model.model import Model, TrainingRecord
from pretrain_lightning.study import gallery
from pretrain_lightning.study.job import Job
from pretrain_lightning.study.module_encoder import open_module_encoder
from pretrain_lightning.study.runs import Identity, Result, StageResult
from pretrain_lightning.study.tracking import Tracker, open_tracker
from pretrain_lightning.training.fit import evaluate_baseline, fit_trials
from pretrain_lightning.training.hardware import Hardware
from pretrain_lightning.training.spec import BLEND_STAGE, format_fold_title
from pretrain_lightning.training.stages.curves import LogCurves, log_record
from pretrain_lightning.training.stages.progress import ProgressDisplay
from pretrain_lightning.training.trials import Trial
from pretrain_lightning.weights import PRETRAINED_FILE


def build_trial(job: Job) -> Trial:
    initial_model = None
    if job.parent:
        stack, metadata = storage.load_module(job.parent.path / PRETRAINED_FILE)
        initial_model = Model(metadata, stack, stack)  # type: ignore[arg-type]
    trial = Trial(job.source, job.spec, initial_model)
    trial.split = job.split
    return trial


def train_jobs(
    jobs: Sequence[Job],
    trials: Sequence[Trial],
    *,
    rank: int = 0,
    show_bar: bool = True,
    quiet: bool = False,
) -> list[Exception | None]:
    """Train `jobs` as one batched group, and write their run directories.

    Args:
        jobs: Jobs that differ only in their seed.
        trials: One trial per job, all with the same `batching_key`.
        rank: DDP rank. Only rank 0 prints, logs and writes results.
        show_bar: Whether the progress display may include a bar.
        quiet: Whether to disable the progress display.

    Returns:
        The error of each job, or None if it succeeded. An empty list on ranks above 0.
    """
    first_job = jobs[0]
    title = first_job.title
    if len(jobs) > 1:
        title += f" to {jobs[-1].spec.seed}"
    shows_progress = not (rank or quiet) and Hardware(first_job.spec.trainer).shows_progress
    with ExitStack() as exit_stack:
        # A single run is logged during training. The members of a group are logged afterwards.
        live_tracker = None
        if len(jobs) == 1 and not rank:
            live_tracker = exit_stack.enter_context(_open_job_tracker(first_job))
        if first_job.spec.baseline:
            assert live_tracker
            record, caveats = evaluate_baseline(trials[0])
            live_tracker.log_result(record.metrics, {})
            return [_write_result(first_job, record, None, caveats)]
        callbacks = _make_preemption_callbacks()
        if live_tracker:
            callbacks.append(LogCurves(live_tracker.loggers))
        outcomes = fit_trials(
            trials,
            callbacks=callbacks,
            checkpoint=first_job.directory.checkpoint_path,
            progress=partial(ProgressDisplay, title, bar=show_bar) if shows_progress else None,
            encoder_factory=open_module_encoder,
        )
        if rank:
            return []
        return [
            _save_run(live_tracker, job, trial, outcome)
            for job, trial, outcome in zip(jobs, trials, outcomes, strict=True)
        ]


def build_result(
    identity: Identity, record: TrainingRecord, precision: str, sample_counts: dict[str, int]
) -> Result:
    """Return the `Result` for `record`. `sample_counts` becomes its `rows_seen`."""
    return Result(
        **identity.model_dump(include={"schedule", "seed", "data", "settings", "derived"}),
        **record.details,
        metric=record.metric,
        metrics=record.metrics,
        stages=[
            StageResult(name=stage.name, seconds=stage.seconds, curves=stage.curves)
            for stage in record.stages
        ],
        seconds=record.seconds,
        best_epoch=record.best_epoch,
        precision=precision,
        rows_seen=sample_counts,
    )


def _make_preemption_callbacks() -> list[Callback]:
    """Return a callback that restores submitit's SIGTERM handler under Slurm, or no callbacks.

    Slurm sends SIGTERM first on preemption. Lightning would stop before submitit could requeue.
    """
    if os.environ.get("SUBMITIT_EXECUTOR") != "slurm":
        return []
    handler = signal.getsignal(signal.SIGTERM)
    return [LambdaCallback(on_train_start=lambda *_: signal.signal(signal.SIGTERM, handler))]


def _open_job_tracker(job: Job) -> AbstractContextManager[Tracker]:
    stage_names = [] if job.spec.baseline else [stage.title for stage in job.spec.expand_stages()]
    fold_count = max(1, int(job.spec.split.folds))
    stage_names += [*map(format_fold_title, range(fold_count)), BLEND_STAGE]
    return open_tracker(job.tracking, job.directory, job.identity, job.arm_label, stage_names)


def _save_run(
    live_tracker: Tracker | None, job: Job, trial: Trial, model: Model | DivergenceError
) -> Exception | None:
    """Write and log the model, images and result of `job`. Return its DivergenceError, if any."""
    if isinstance(model, DivergenceError):
        return model
    assert model.record
    if job.parent:  # `update` continues the schedule that pretrained the inherited layers.
        assert trial.initial_model
        for key in ("schedule", "objectives"):
            if parent_value := trial.initial_model.metadata.spec.get(key):
                model.metadata.spec[key] = parent_value
    model.write_files(job.directory.path)
    filter_images = gallery.render_filter_images(model)
    # Generative images contain user data, so they are not logged.
    is_generative = not job.spec.has_finetuning or job.spec.likelihood
    generative_images = gallery.render_generative_images(model, trial) if is_generative else {}
    gallery.save_images(job.directory.images_path, filter_images | generative_images)
    with nullcontext(live_tracker) if live_tracker else _open_job_tracker(job) as tracker:
        if not live_tracker:
            for stage in model.record.stages:
                log_record(tracker.loggers, stage, range(stage.epochs))
        tracker.log_result(model.record.metrics, filter_images)
        # The result is written before the logger closes, since closing can fail on the network.
        parameter_count = _count_inference_parameters(model)
        return _write_result(job, model.record, parameter_count, model.metadata.caveats)


def _count_inference_parameters(model: Model) -> int:
    unused_suffixes = ("visible_bias", "down_weight") if model.metadata.target else ()
    return sum(
        parameter.numel()
        for name, parameter in model.module.named_parameters()
        if not name.endswith(unused_suffixes) and ".visible." not in name
    )


def _write_result(
    job: Job, record: TrainingRecord, parameter_count: int | None, caveats: list[str]
) -> Exception | None:
    """Write `result.json` for `job`. Return a DivergenceError if a value is not finite."""
    split = job.split
    sample_counts = {"all": len(split.pretrain), "labelled": len(split.train)}
    result = build_result(job.identity, record, job.spec.precision, sample_counts)
    result.rows_held_out = {"validation": len(split.validation), "test": len(split.test)}
    result.rows_left_out = split.excluded_counts
    result.files = list(map(str, job.data_paths))
    result.caveats = caveats
    result.parameters = parameter_count
    result.command = job.command
    try:
        job.directory.write_result(result)
    except DivergenceError as error:
        return error
    return None
