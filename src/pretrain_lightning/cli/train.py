"""The `train` command, which runs a sweep through Hydra and then writes its report."""

import argparse
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from pretrain_lightning._compat import patch_argparse_help
from pretrain_lightning.cli.preflight import Sweep, prepare_sweep
from pretrain_lightning.cli.processes import get_node_rank
from pretrain_lightning.command_line import format_command
from pretrain_lightning.errors import InputError, RunFailedError, make_unknown_choice_error
from pretrain_lightning.presets import CONF_DIRECTORY, read_group
from pretrain_lightning.process_state import override_log_level, preserve_environment

_MULTIRUN_FLAGS = ("-m", "--multirun")
_INFO_FLAG_PATTERN = re.compile(
    r"-[hci]$|-sc$|--(help|hydra-help|cfg|info|version|shell-completion)"
)
# Unquoted, Hydra would parse study=1.10 as the number 1.1.
_STRING_OVERRIDE_PATTERN = re.compile(
    r"(study|output_dir|init_from|backbone|teacher|logger\.(?:project|entity)|data\.(?:path|unlabelled|val_path|"
    r"test_path|root|target|weight|group|time|sheet|key|column))=((?!null$)[\w.+-]+)"
)
# Unquoted, Hydra would strip the space from text_prefix="query: ".
_TEXT_PREFIX_PATTERN = re.compile(r"""(text_prefix)=((?!null$)[^'",\\]+)""")


def run_train_command(arguments: list[str]) -> int:
    """Run the sweep in `arguments`, write its report, and return the exit status."""
    is_script = sys.argv[0].endswith("train.py")
    program = ["python", sys.argv[0]] if is_script else ["pretrain-lightning", "train"]
    study_directory, succeeded = run_sweep(arguments, [*program, *arguments])
    if study_directory and not get_node_rank():
        from pretrain_lightning.cli.report import run_report

        run_report([study_directory])
    return 0 if succeeded else 1


def run_sweep(arguments: list[str], command: list[str]) -> tuple[Path | None, bool]:
    """Validate and run all jobs of a sweep.

    Args:
        arguments: Hydra overrides and flags.
        command: Complete command line, for the results and the hint on how to resume.

    Returns:
        The study directory (None for flags such as `--help`), and whether all runs succeeded.
    """
    overrides = [argument for argument in arguments if re.match(r"[+~]*[\w./@]+=|~", argument)]
    options = [
        argument
        for argument in arguments
        if argument not in overrides and argument not in _MULTIRUN_FLAGS
    ]
    is_multirun = any(flag in arguments for flag in _MULTIRUN_FLAGS)
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", type=Path)
    config_directory = parser.parse_known_args(options)[0].config_dir

    sweep = None
    overrides = [_normalise_override(override) for override in overrides]
    try:
        with (
            _prepare_hydra_environment(),
            patch_argparse_help(),
            _register_generated_config(config_directory),
        ):
            if not any(map(_INFO_FLAG_PATTERN.match, options)):
                command_line = format_command(*command)
                sweep = prepare_sweep(overrides, is_multirun, config_directory, command_line)
                overrides = sweep.overrides
            # Hydra requires options to precede overrides.
            multirun_flags = ["-m"] if is_multirun else []
            sys.argv[1:] = [*multirun_flags, *options, *overrides]
            decorate_task = hydra.main(str(CONF_DIRECTORY), "config", version_base="1.3")
            decorate_task(_make_task_function(sweep))()
    except (HydraException, OmegaConfBaseException) as error:
        raise _to_input_error(error) from None
    except RunFailedError:  # Hydra raises the first failure after it has run all jobs.
        return sweep.study_directory if sweep else None, False
    except BrokenPipeError:
        raise
    except BaseException as error:
        if sweep:
            has_study_name = any(argument.startswith("study=") for argument in arguments)
            study_override = {} if has_study_name else {"study": sweep.study_directory.name}
            resume_command = format_command(*command, overrides=study_override)
            print(f"\nInterrupted. To continue:\n  {resume_command}", file=sys.stderr)
            if isinstance(error, Exception):  # A launcher's worker may have been killed.
                raise InputError(f"{type(error).__name__}: {error}") from None
        raise
    return sweep.study_directory if sweep else None, True


def _make_task_function(sweep: Sweep | None) -> Any:
    reader = sweep and sweep.reader

    def run_task(config: DictConfig) -> float:
        from pretrain_lightning.cli.job import run_job

        assert reader
        return run_job(reader, config)

    return run_task


@contextmanager
def _prepare_hydra_environment() -> Iterator[None]:
    """Set the process state that Hydra reads. On exit, restore it and `sys.argv`."""
    original_arguments = sys.argv[:]
    original_import_paths = sys.path[:]
    try:
        with (
            preserve_environment("HYDRA_FULL_ERROR"),
            override_log_level(logging.getLogger("submitit"), logging.ERROR),
        ):
            sys.path.append(str(Path.cwd()))  # For user-defined objectives and datamodules.
            os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises errors instead of printing.
            yield
    finally:
        sys.argv[:] = original_arguments
        sys.path[:] = original_import_paths


@contextmanager
def _register_generated_config(config_directory: Path | None) -> Iterator[None]:
    """Register what YAML cannot express: all objective presets, and one timestamp for all jobs."""
    user_objectives = read_group("objective", config_directory) if config_directory else {}
    node = {
        "study": f"{datetime.now():%Y-%m-%d_%H-%M-%S}",
        "objective": read_group("objective") | user_objectives,
    }
    config_store = ConfigStore.instance()
    previous_entries = dict(config_store.repo)
    config_store.store("generated", node, package="_global_")
    try:
        yield
    finally:
        del config_store.repo["generated.yaml"]
        config_store.repo.update(previous_entries)


def _normalise_override(override: str) -> str:
    """Quote the values of string settings, and add `++` to keys that the YAML may omit."""
    match = _STRING_OVERRIDE_PATTERN.fullmatch(override) or _TEXT_PREFIX_PATTERN.fullmatch(override)
    if match:
        return f"{match[1]}='{match[2]}'"
    if override.startswith(("trainer.", "objective.", "recipe.")):
        return f"++{override}"
    return override


def _to_input_error(error: BaseException) -> InputError:
    """Return a Hydra or OmegaConf `error` as a short InputError, with the valid choices."""
    message = str(error).strip()
    cause = error.__cause__
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return make_unknown_choice_error(group, name, error.options)
    parent_node: Any = getattr(cause, "parent_node", None)
    key_match = re.match(r"Could not override '(.+?)'", message)
    if key_match and isinstance(parent_node, DictConfig):
        key = key_match[1]
        if key in ("data.path", "data.target") and "path" not in parent_node:
            return InputError(f"{key} needs one of data=table, arrays, images or text.")
        valid_keys = [name for name in parent_node if name != "hydra"]
        return make_unknown_choice_error("setting", key, valid_keys)
    if "Ambiguous value for argument" in message:
        return InputError(f"{message.splitlines()[0]}. Add -m to sweep, or write a list as [a,b].")
    if type(error).__name__ == "OverrideParseException":
        override = getattr(error, "override", "")
        return InputError(
            f"Cannot read the override {override}. Write key=value, and quote unusual values "
            "twice: \"data.target='Body Mass (g)'\"."
        )
    lines = (message or str(cause)).splitlines()
    return InputError(" ".join([line for line in lines if not line.startswith("See http")][:2]))
