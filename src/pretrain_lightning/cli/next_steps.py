"""Overrides and commands that continue from a finished run."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from pretrain_lightning.command_line import PROGRAM, format_command
from pretrain_lightning.data.annotations import is_label_file
from pretrain_lightning.presets import read_group
from pretrain_lightning.study.overwrite_guard import list_training_paths
from pretrain_lightning.study.runs import RunDirectory

_PATH_KEYS = ("path", "unlabelled", "val_path", "test_path", "target", "weight")
_OUTPUT_STEMS = {"predict": "predictions", "encode": "features", "suggest": "labels"}


def read_run_overrides(run: RunDirectory) -> dict[str, Any]:
    """Return the run's non-default data and checkpoint settings, valid in the working directory.

    Tables that the run was updated on are appended to `data.path`.
    The result is empty for a saved estimator, and for data without a `data.path`.
    """
    config: dict[str, Any] = {}
    with suppress(OSError, yaml.YAMLError):
        config = yaml.safe_load(run.config_path.read_bytes())
    data_config = config.get("data", {})
    defaults = read_group("data").get(data_config.get("name"), {})
    if "path" not in defaults or data_config.get("path") in (None, "-"):
        return {}
    training_paths = list_training_paths(run)
    data_name = data_config["name"]
    overrides = {"data": data_name}
    for key, value in data_config.items():
        if key in defaults and value != defaults[key]:
            is_path = key in _PATH_KEYS
            overrides[f"data.{key}"] = _locate_file(value, training_paths) if is_path else value
    if "data.target" in overrides:
        data_paths = _as_list(overrides["data.path"])
        is_table = data_name == "table" or (Path(data_paths[0]).is_file() and data_name == "text")
        if is_table and (update_files := _list_update_files(overrides, training_paths)):
            overrides["data.path"] = [*data_paths, *update_files]
    for key, default in (("backbone", "auto"), ("teacher", "none")):
        if config.get(key, default) != default:
            overrides[key] = config[key]
    return overrides


def _locate_file(name: Any, training_paths: Sequence[Path]) -> Any:
    """Return `name`, or the matching training path if `name` now resolves to another file."""
    if isinstance(name, list):
        return [_locate_file(item, training_paths) for item in name]
    parts = tuple(part for part in Path(str(name)).parts if part != "..")
    matches = [path for path in training_paths if path.parts[-len(parts) :] == parts]
    return str(matches[0]) if matches and Path(str(name)).resolve() != matches[0] else name


def _list_update_files(overrides: dict[str, Any], training_paths: Sequence[Path]) -> list[str]:
    """Return the files in `training_paths` that `overrides` do not name."""
    configured_paths = [
        name for key in _PATH_KEYS for name in _as_list(overrides.get(f"data.{key}"))
    ]
    return [
        str(path)
        for path in dict.fromkeys(training_paths)
        if path.is_file() and not _contains_path(configured_paths, path)
    ]


def format_model_command(command: str, run: RunDirectory, *, needs_trust: bool) -> str:
    """Return a command line that applies `command` to the data of `run`, and writes a new file."""
    arguments: list[str | Path] = ["QUERY"]
    if command != "search":
        overrides = read_run_overrides(run)
        paths = [*_as_list(overrides.get("data.unlabelled")), *_as_list(overrides.get("data.path"))]
        output_path = _find_unused_output_path(_OUTPUT_STEMS[command])
        arguments = [Path(paths[0]).expanduser() if paths else "INPUT", "-o", output_path]
        for key in ("decimal", "encoding", "sheet"):
            if value := overrides.get(f"data.{key}"):
                arguments.append(f"--{key}={value}")
    if needs_trust:
        arguments.append("--trust")
    return format_command(PROGRAM, command, run.path, *arguments)


def _find_unused_output_path(stem: str) -> Path:
    paths = (Path(f"{stem}-{index}.csv" if index > 1 else f"{stem}.csv") for index in count(1))
    return next(path for path in paths if not (path.exists() or path.with_suffix(".html").exists()))


def drop_target(overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `overrides` without target settings, and with the target columns in `data.drop`."""
    remaining_overrides = {
        key: value
        for key, value in overrides.items()
        if key not in ("data.target", "data.task", "data.no_label", "data.class_weight")
    }
    if overrides.get("data") == "table":
        remaining_overrides["data.drop"] = [
            *_as_list(overrides.get("data.drop")),
            *_as_list(overrides.get("data.target")),
        ]
    return remaining_overrides


def build_table_overrides(
    run_overrides: dict[str, Any],
    pool_path: Path,
    label_file: Path,
    target_names: Sequence[str],
    *,
    pool_has_labels: bool,
) -> dict[str, Any]:
    """Return the overrides that add `label_file` and the table `pool_path` to `run_overrides`."""
    paths = _as_list(run_overrides.get("data.path"))
    unlabelled_path = run_overrides.get("data.unlabelled")
    if not run_overrides.get("data.target"):  # No file has labels, so the pool leaves data.path.
        all_paths = [*paths, *_as_list(unlabelled_path)]
        paths = [path for path in all_paths if not _contains_path([path], pool_path)]
        unlabelled_path = None
    if not _contains_path([*paths, *_as_list(unlabelled_path)], pool_path):
        if unlabelled_path or pool_has_labels:
            paths.append(str(pool_path))
        else:
            unlabelled_path = str(pool_path)
    if not _contains_path(paths, label_file):
        paths.append(str(label_file))
    overrides = {
        "data.path": _unwrap_singleton(paths),
        "data.target": _unwrap_singleton(target_names),
    }
    if unlabelled_path:
        overrides["data.unlabelled"] = unlabelled_path
    return overrides


def build_sample_overrides(
    run_overrides: dict[str, Any], pool_path: Path, label_file: Path
) -> dict[str, Any]:
    """Return the overrides that add `label_file` and the array or directory `pool_path`."""
    targets = _as_list(run_overrides.get("data.target"))
    label_file_count = sum(map(is_label_file, targets))
    targets.insert(label_file_count, str(label_file))
    overrides = {
        "data.path": run_overrides.get("data.path", str(pool_path)),
        "data.target": _unwrap_singleton(targets),
    }
    if not _contains_path(_as_list(overrides["data.path"]), pool_path):
        overrides["data.unlabelled"] = str(pool_path)
    return overrides


def _as_list(value: Any) -> list[str]:
    if value is None:
        return []
    return list(map(str, value)) if isinstance(value, list) else [str(value)]


def _unwrap_singleton(values: Sequence[str]) -> str | list[str]:
    return values[0] if len(values) == 1 else list(values)


def _contains_path(names: Sequence[str], path: Path) -> bool:
    return any(Path(name).expanduser().resolve() == path.resolve() for name in names)
