"""Execution of one Hydra job, with one or more seeds, in the launcher's process."""

import math
import multiprocessing
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from pretrain_lightning.cli.config import JobReader, resolve_config
from pretrain_lightning.cli.processes import (
    get_node_rank,
    make_rendezvous_environment,
    run_in_processes,
)
from pretrain_lightning.errors import DivergenceError, InputError, RunFailedError
from pretrain_lightning.files import write_atomically
from pretrain_lightning.study.formatting import format_metric
from pretrain_lightning.study.job import Job
from pretrain_lightning.study.runs import FailureKind, Result, Unfinished
from pretrain_lightning.training.hardware import Hardware

_Dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


class _RankError(Exception):
    """Failure of a DDP rank. The arguments are the result of `_summarise_error` in that rank."""


def run_job(reader: JobReader, composed_config: DictConfig) -> float:
    """Run the unfinished seeds of `composed_config`.

    Returns:
        The validation metric of the first seed, which a hyperparameter search minimises.

    Raises:
        RunFailedError: A seed failed.
    """
    config = resolve_config(composed_config)
    seeds = config["seed"] if isinstance(config["seed"], list) else [config["seed"]]
    first_job = reader.read_job(config | {"seed": seeds[0]})
    hydra_config = HydraConfig.get()
    first_job.swept_overrides = _format_swept_overrides(
        hydra_config.overrides.task, reader.swept_keys
    )
    launcher_name = hydra_config.launcher._target_
    trainer = first_job.spec.trainer
    is_single_gpu_worker = (
        "joblib" in launcher_name
        and Hardware(trainer).device.type == "cuda"
        and trainer["devices"] == 1
    )
    if is_single_gpu_worker:
        devices = [_get_joblib_worker_index() % torch.cuda.device_count()]
        first_job.spec = replace(first_job.spec, trainer=trainer | {"devices": devices})

    jobs = [first_job.with_seed(seed) for seed in seeds]
    pending_jobs = [job for job in jobs if not job.directory.is_intact()]
    for job in jobs:
        if job not in pending_jobs:
            _print_result(job, "finished earlier")
    if get_node_rank() and trainer.get("num_nodes", 1) > 1:  # Only node 0 writes run directories.
        for job in pending_jobs:
            _launch_ranks(job)
        return math.nan
    _run_pending_jobs(pending_jobs, first_job, launcher_name)
    if not all(job.directory.is_finished for job in jobs):
        if "Basic" not in hydra_config.sweeper._target_ and all(map(_has_diverged, jobs)):
            return math.inf  # The search records the divergence and continues.
        raise RunFailedError
    return jobs[0].directory.read_result().validation_metric


def _run_pending_jobs(jobs: Sequence[Job], template_job: Job, launcher_name: str) -> None:
    """Run `jobs`, which differ from `template_job` only in their seed, in batched groups."""
    max_group_size = template_job.spec.get_max_member_count(template_job.source)
    is_cpu = Hardware(template_job.spec.trainer).device.type == "cpu"
    # With threads, the summation order would depend on the group size, so cores get processes.
    can_fork = max_group_size and is_cpu and sys.platform == "linux" and "Basic" in launcher_name
    worker_count = min(torch.get_num_threads(), len(jobs) // 2) if can_fork else 1
    if worker_count > 1:
        _run_in_workers(jobs, worker_count, max_group_size)
        return
    for group in _split_into_groups(jobs, max_group_size):
        _run_group(group, show_bar="joblib" not in launcher_name)
        for job in group:
            _print_result(job)


def _format_swept_overrides(overrides: Sequence[str], swept_keys: Sequence[str]) -> list[str]:
    """Return the `overrides` that label an arm. Paths are cut to their name, as wandb logs them."""
    label_keys = set(swept_keys) - {"seed", "schedule"}
    labels = []
    for override in overrides:
        key, _, value = override.lstrip("+").partition("=")
        if key in label_keys:
            labels.append(key + "=" + Path(value.strip("'")).name)
    return labels


def _has_diverged(job: Job) -> bool:
    record = job.directory.read_record()
    return isinstance(record, Unfinished) and record.failure_kind == "divergence"


def _split_into_groups(jobs: Sequence[Job], max_group_size: int) -> list[Sequence[Job]]:
    group_count = math.ceil(len(jobs) / max(1, max_group_size))
    return [
        jobs[len(jobs) * index // group_count : len(jobs) * (index + 1) // group_count]
        for index in range(group_count)
    ]


def _run_in_workers(jobs: Sequence[Job], worker_count: int, max_group_size: int) -> None:
    """Run `jobs` in forked workers, which inherit imports and data. Worker 0 shows progress."""
    import_module("pretrain_lightning.study.training")
    shards = _split_into_groups(jobs, math.ceil(len(jobs) / worker_count))
    unreported_jobs = list(jobs)

    def run_shard(worker_index: int) -> None:
        for group in _split_into_groups(shards[worker_index], max_group_size):
            _run_group(group, quiet=worker_index > 0)

    def print_finished_results() -> None:
        while unreported_jobs and unreported_jobs[0].directory.is_intact():
            _print_result(unreported_jobs.pop(0))

    run_in_processes(run_shard, len(shards), "fork", print_finished_results)
    for job in unreported_jobs:
        _print_result(job)


def _run_group(jobs: Sequence[Job], **progress_options: bool) -> None:
    """Lock and train `jobs`, batched where possible, and record their failures."""
    # Deferred, so that a command whose runs are all finished does not import Lightning.
    from pretrain_lightning.study.training import build_trial, train_jobs

    with ExitStack() as locks:
        batchable_groups = defaultdict(list)
        # All processes lock in order of seed, which prevents deadlocks.
        for job in sorted(jobs, key=lambda job: job.spec.seed):
            locks.enter_context(job.directory.acquire_lock())
            if job.directory.is_intact():
                continue
            try:
                job.directory.record_start(job.identity)
                config = yaml.dump(job.config, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
                write_atomically(job.directory.config_path, config)
                trial = build_trial(job)
                batchable_groups[trial.batching_key].append((job, trial))
            except Exception as error:  # A split may be empty for this seed only.
                _record_failure(job, error)
        for job_trial_pairs in batchable_groups.values():
            group, trials = zip(*job_trial_pairs, strict=True)
            try:
                if Hardware(group[0].spec.trainer).world_size > 1:
                    errors = _launch_ranks(group[0])
                else:
                    errors = train_jobs(group, trials, **progress_options)
            except Exception as error:
                errors = [error] * len(group)
            for job, job_error in zip(group, errors, strict=True):
                if job_error:
                    _record_failure(job, job_error)


def _print_result(job: Job, status: str = "") -> None:
    """Print the metrics or the failure of `job`. A non-empty `status` replaces its duration."""
    record = job.directory.read_record()
    if not isinstance(record, Result):
        print(f"{job.title} failed: {record and record.error}", file=sys.stderr)
        return
    validation_text = format_metric(record.validation_metric, record.metric)
    test_text = format_metric(record.test_metric, record.metric)
    details = status or f"{record.seconds:.1f} s"
    if record.interval:
        low, high = (format_metric(bound, record.metric) for bound in record.interval)
        details = f"95% interval {low} to {high} from {record.test_sample_count:,} rows; {details}"
    metrics_text = f"validation {validation_text}, test {test_text} {record.metric}"
    if math.isnan(record.test_metric):
        metrics_text = f"validation {validation_text} {record.metric}, no estimate for new rows"
    print(f"{job.title}: {metrics_text} ({details})", flush=True)


def _summarise_error(error: Exception) -> tuple[str, FailureKind]:
    if isinstance(error, _RankError):
        summary, failure_kind = error.args
        return summary, failure_kind
    if isinstance(error, DivergenceError):
        return str(error), "divergence"
    if isinstance(error, InputError):
        return str(error), "input"
    first_line = next(iter(str(error).splitlines()), "")
    return f"{type(error).__name__}: {first_line}.", "unexpected"


def _record_failure(job: Job, error: Exception) -> None:
    summary, failure_kind = _summarise_error(error)
    job.directory.write_failure(job.identity, error, summary, failure_kind)
    if not getattr(job.directory.read_record(), "error", None):  # The write fails on a full disk.
        print(f"{job.title}: {summary}", file=sys.stderr)


def _get_joblib_worker_index() -> int:
    """Return the numeric suffix of the process name, or 0. joblib sets the thread limit itself."""
    suffix = multiprocessing.current_process().name.rpartition("-")[2]
    return int(suffix) if suffix.isdigit() else 0


def _launch_ranks(job: Job) -> list[Exception | None]:
    """Train `job` in new DDP processes.

    Lightning's launcher would instead rerun the entire command, including a sweep, in each rank.
    """
    hardware = Hardware(job.spec.trainer)
    environment = make_rendezvous_environment(hardware.world_size, hardware.local_world_size)
    run_rank = partial(_run_rank, job.config, job.command, job.swept_overrides, environment)
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with receiver, sender:
        try:
            run_in_processes(
                partial(_report_rank_error, run_rank, sender), hardware.local_world_size, "spawn"
            )
        except torch.multiprocessing.ProcessRaisedException as error:
            if receiver.poll():  # The first error is the cause of those in other ranks.
                raise _RankError(*receiver.recv()) from error
            raise
    return [None]


def _report_rank_error(
    run_rank: Callable[[int], None], sender: Connection, local_rank: int
) -> None:
    """Call `run_rank`, and send the summary of its error to the parent process."""
    try:
        run_rank(local_rank)
    except Exception as error:
        sender.send(_summarise_error(error))
        raise


def _run_rank(
    config: dict[str, Any],
    command: str | None,
    swept_overrides: list[str],
    rendezvous_environment: dict[str, str],
    local_rank: int,
) -> None:
    from pretrain_lightning.study.training import build_trial, train_jobs

    os.environ.update(rendezvous_environment, LOCAL_RANK=str(local_rank))
    job = replace(JobReader(command).read_job(config), swept_overrides=swept_overrides)
    rank = get_node_rank() * Hardware(job.spec.trainer).local_world_size + local_rank
    errors = train_jobs([job], [build_trial(job)], rank=rank)
    torch.distributed.destroy_process_group()
    for error in filter(None, errors):
        raise error
