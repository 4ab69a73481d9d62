"""Validation of all jobs of a sweep before training starts, and grouping of their seeds."""

import itertools
import math
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from pretrain_lightning.errors import InputError
from pretrain_lightning.presets import CONF_DIRECTORY

if TYPE_CHECKING:
    from pretrain_lightning.cli.config import JobReader

_MAX_REQUEUE_COUNT = 20


@dataclass
class Sweep:
    """Validated sweep, ready for Hydra."""

    study_directory: Path
    overrides: list[str]
    """Overrides for Hydra. A value of `seed` may be a list, whose seeds then run in one job."""
    reader: JobReader


def prepare_sweep(
    overrides: list[str], is_multirun: bool, config_directory: Path | None, command: str
) -> Sweep:
    """Validate every job of a sweep, print their notes, and return the sweep.

    Args:
        overrides: Hydra overrides from the command line.
        is_multirun: Whether `-m` was passed.
        config_directory: Value of `--config-dir`.
        command: Command line, which is stored in each result.
    """
    parsed_overrides = OverridesParser.create().parse_overrides(overrides)
    search_path = []
    if config_directory:
        search_path = [f"hydra.searchpath=['file://{config_directory.resolve()}']"]
    with initialize_config_dir(str(CONF_DIRECTORY), version_base="1.3"):
        composed_configs = [
            compose("config", [*search_path, *job_overrides], return_hydra_config=True)
            for job_overrides in (_expand_sweep(parsed_overrides) if is_multirun else [overrides])
        ]

    # These import torch. Deferring them makes a mistyped setting fail immediately.
    from pretrain_lightning.cli.config import JobReader, resolve_config
    from pretrain_lightning.study.overwrite_guard import ReportDirectory
    from pretrain_lightning.training.hardware import Hardware

    swept_keys = [
        override.key_or_group for override in parsed_overrides if override.is_sweep_override()
    ]
    reader = JobReader(command, swept_keys)
    launcher = composed_configs[0].hydra.launcher
    notes = dict[str, None]()
    max_group_sizes = []
    for composed_config in composed_configs:
        config = resolve_config(composed_config)
        if "SlurmLauncher" in launcher._target_:  # A login node may lack the devices of a job.
            config["trainer"]["accelerator"] = "cpu"
        job = reader.read_job(config)
        world_size = Hardware(job.spec.trainer).world_size
        _validate_launcher(launcher, world_size)
        if config["trainer"].get("num_nodes", 1) > 1:
            _validate_multi_node_setup(overrides)
        reads_stdin = "-" in job.config["data"].values()
        if reads_stdin and (world_size > 1 or not _is_basic_launcher(launcher)):
            raise InputError(
                "Launcher workers and DDP ranks cannot read standard input (the data path -). "
                "Save it as a file."
            )
        ReportDirectory(job.study_directory).validate_files(input_paths=job.data_paths)
        notes |= dict.fromkeys(job.validate_settings())
        notes |= dict.fromkeys(job.tracking.format_notes(job.study_directory))
        max_group_sizes.append(job.spec.get_max_member_count(job.source))
    print(*notes, sep="\n", file=sys.stderr)

    overrides = list(overrides)
    if is_multirun and "BasicSweeper" in composed_configs[0].hydra.sweeper._target_:
        overrides = [
            _group_seeds(override, launcher, min(max_group_sizes)) for override in parsed_overrides
        ]
    has_requeue_limit = any("max_num_timeout" in override for override in overrides)
    if "max_num_timeout" in launcher and not has_requeue_limit:
        # A job that exceeds its time limit is requeued, and resumes from its checkpoint.
        overrides.append(f"hydra.launcher.max_num_timeout={_MAX_REQUEUE_COUNT}")
    return Sweep(job.study_directory, overrides, reader)


def _expand_sweep(overrides: Sequence[Override]) -> Iterator[Sequence[str]]:
    """Return the overrides of each job, with only the first valid seed, as composing is slow."""
    choices = []
    for override in overrides:
        key = override.get_key_element()
        if not override.is_sweep_override():
            choices.append([override.input_line or ""])
        elif override.is_discrete_sweep():
            values = list(override.sweep_string_iterator())
            if not values:
                raise InputError(
                    f"{override.input_line} sweeps over no values. Pass at least one value."
                )
            if key in ("study", "output_dir"):
                raise InputError(
                    f"A sweep has one {key}, but got {override.input_line}. Run the command once "
                    "for each value."
                )
            if key == "seed":
                values = [value for value in values if not value.isdigit()] or values[:1]
            choices.append([f"{key}={value}" for value in values])
    return itertools.product(*choices)


def _group_seeds(override: Override, launcher: DictConfig, max_group_size: int) -> str:
    """Return `override` as text, with a sweep over seeds rewritten as one over lists of seeds.

    `launcher` runs each list as one job. A `max_group_size` of 0 means that an arm cannot be
    batched, in which case a parallel launcher gets one seed per job.
    """
    if override.key_or_group != "seed" or not override.is_discrete_sweep():
        return override.input_line or ""
    seeds = list(dict.fromkeys(override.sweep_string_iterator()))
    group_count = 1
    if not _is_basic_launcher(launcher):
        group_count = math.ceil(len(seeds) / max(1, max_group_size))
    if "joblib" in launcher._target_:
        import joblib

        group_count = min(len(seeds), max(group_count, joblib.effective_n_jobs(launcher.n_jobs)))
    groups = (seeds[offset::group_count] for offset in range(group_count))
    return "seed=" + ",".join(f"[{','.join(group)}]" for group in groups)


def _is_basic_launcher(launcher: DictConfig) -> bool:
    return "BasicLauncher" in launcher._target_


def _validate_launcher(launcher: DictConfig, world_size: int) -> None:
    if world_size > 1 and "joblib" in launcher._target_:
        raise InputError(
            "hydra/launcher=joblib and trainer.devices above 1 would both use every device. "
            "Use joblib for parallel seeds, or DDP for one run at a time."
        )
    if launcher.get("tasks_per_node", 1) > 1 or launcher.get("nodes", 1) > 1:
        raise InputError(
            "A job is one task on one node, and starts its own DDP ranks. Leave "
            "hydra.launcher.tasks_per_node and nodes at 1, and set trainer.devices."
        )


def _validate_multi_node_setup(overrides: Sequence[str]) -> None:
    has_study_name = any(override.startswith("study=") for override in overrides)
    if not (has_study_name and {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= os.environ.keys()):
        raise InputError(
            "With trainer.num_nodes, run the same command with the same study=NAME on each "
            "machine, and set MASTER_ADDR, MASTER_PORT and NODE_RANK there."
        )
