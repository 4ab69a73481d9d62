"""Validation of the `data.*` settings, and dispatch to the reader of each source type."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from pydantic.dataclasses import dataclass

from pretrain_lightning.data.annotations import (
    SampleLocator,
    add_label_files,
    is_label_file,
    reject_pool_labels,
)
from pretrain_lightning.data.array.named import IDX_SETS, Binarise, read_digits, read_idx_set
from pretrain_lightning.data.array.source import read_arrays
from pretrain_lightning.data.dialect import Dialect
from pretrain_lightning.data.features.checkpoint_spec import CheckpointSpec
from pretrain_lightning.data.image.source import MAX_IMAGE_SIDE, read_images
from pretrain_lightning.data.shift import add_sampling_bias_caveat
from pretrain_lightning.data.source import MAX_INPUT_COUNT, DataSource, Partition
from pretrain_lightning.data.table.files import read_all_rows
from pretrain_lightning.data.table.image_paths import describe_image_command, find_image_columns
from pretrain_lightning.data.table.leaks import split_by_structure
from pretrain_lightning.data.table.source import ColumnSpec, read_table
from pretrain_lightning.data.targets import TargetSpec
from pretrain_lightning.data.text.documents import DEFAULT_VOCABULARY_SIZE, read_text
from pretrain_lightning.data.weighting import with_class_weights
from pretrain_lightning.errors import (
    STRICT_CONFIG,
    InputError,
    make_unknown_choice_error,
    validate_config_subset,
)
from pretrain_lightning.files import STDIN
from pretrain_lightning.messages import Setting

FILE_SETTINGS = {
    Partition.UNASSIGNED: "path",
    Partition.TRAIN: "unlabelled",
    Partition.VALIDATION: "val_path",
    Partition.TEST: "test_path",
}
_LIST_SETTINGS = ("path", "target", "columns", "drop", "categorical", "text", "no_label")


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class _Options:
    root: Path | None = None
    url: str | None = None
    key: str | None = None
    target: tuple[str, ...] = ()
    size: Annotated[int, Field(ge=1, le=MAX_IMAGE_SIDE)] | None = None
    time: Literal["row"] | None = None
    binarise: Binarise | None = None
    column: str | None = None
    words: Annotated[int, Field(ge=2, le=MAX_INPUT_COUNT)] = DEFAULT_VOCABULARY_SIZE


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class _Splitting:
    split: Literal["auto", "random"] = "auto"


def read_source(
    settings: Mapping[str, Any], checkpoints: CheckpointSpec | None = None
) -> DataSource:
    """Read the data source that the `data.*` `settings` describe.

    `checkpoints` selects the backbone and the teacher. None selects neither.
    """
    splitting = validate_config_subset(_Splitting, settings, "data")
    source = _dispatch_reader(settings)
    apply_class_weights(source, make_target_spec(settings))
    if splitting.split == "auto":
        split_by_structure(source)
    (checkpoints or CheckpointSpec(backbone="none")).attach_features(source)
    add_sampling_bias_caveat(source)
    return source


def apply_class_weights(source: DataSource, spec: TargetSpec) -> None:
    """Apply `spec.class_weight`. Raise InputError if the reader did not apply `spec.weight`."""
    if spec.weight and not (source.targets and source.targets.weights is not None):
        raise InputError(
            t"{Setting('data.weight')} needs a {Setting('data.target')} in a table or an array.",
            "Remove it.",
        )
    if spec.class_weight is not None:
        if source.targets is None:
            raise InputError(
                t"{Setting('data.class_weight')} needs labels.",
                t"Remove it, or set {Setting('data.target')}.",
            )
        source.targets = with_class_weights(source.targets, spec.class_weight)


def _dispatch_reader(settings: Mapping[str, Any]) -> DataSource:
    name = settings["name"]
    dialect = validate_config_subset(Dialect, settings, "data")
    settings = _wrap_scalars_in_lists(settings)
    target = make_target_spec(settings)
    if name == "table":
        column_spec = validate_config_subset(ColumnSpec, settings, "data")
        files, extra_paths = _resolve_paths(settings)
        return read_table(files, column_spec, target, dialect, extra_paths)
    options = validate_config_subset(_Options, settings, "data")
    if name == "digits":
        return read_digits(options.binarise)
    if name in IDX_SETS:
        return read_idx_set(name, options.root, options.url, options.binarise)
    if name not in ("arrays", "images", "text"):
        raise make_unknown_choice_error(
            "data.name", name, ["digits", *IDX_SETS, "table", "arrays", "images", "text"]
        )
    files, extra_paths = _resolve_paths(settings)
    if name == "text" and (options.column or not files[Partition.UNASSIGNED].is_dir()):
        return read_text(
            files, options.column, options.target, options.words, target, dialect, extra_paths
        )
    if extra_paths:
        raise InputError(
            t"Only tables can be a list in {Setting('data.path')}, but {Setting('data', name)} "
            t"got {1 + len(extra_paths)} paths.",
            "Pass one directory or array.",
        )
    return _read_with_label_files(name, files, options, target, dialect)


def _read_with_label_files(
    name: str, files: dict[Partition, Path], options: _Options, target: TargetSpec, dialect: Dialect
) -> DataSource:
    """Read arrays or directories, and apply the label files of any partition."""
    label_files = {
        Partition.UNASSIGNED: [
            _require_path(value, "target") for value in options.target if is_label_file(value)
        ]
    }
    for partition in (Partition.VALIDATION, Partition.TEST):
        label_files[partition] = (
            [files.pop(partition)] if is_label_file(str(files.get(partition))) else []
        )
    target_names = [value for value in options.target if not is_label_file(value)]
    if name == "images" and is_label_file(str(files[Partition.UNASSIGNED])):
        cells = read_all_rows(files[Partition.UNASSIGNED], target_names, dialect)[0]
        for column in find_image_columns(cells):
            raise InputError(describe_image_command(cells, column, target_names))
    column_names = []  # With a directory, the other target names are columns of the label files.
    if label_files[Partition.UNASSIGNED] and name != "arrays":
        column_names = target_names
        target_names = []
    max_target_count = {"images": 0, "arrays": 1}.get(name, len(target_names))
    if len(target_names) > max_target_count:
        raise InputError(
            t"{Setting('data.target', target_names[-1])} is not a file that `suggest` wrote.",
            "Remove it.",
        )
    if name == "arrays":
        source = read_arrays(files, options.key, next(iter(target_names), None), target)
        if options.time:
            source.times = np.where(
                source.partitions == Partition.UNASSIGNED, np.arange(len(source)), np.nan
            )
    elif name == "images":
        source = read_images(files, options.size)
    else:
        source = read_text(files, None, target_names, options.words, target, dialect)
    if any(label_files.values()) or Partition.TRAIN in files:
        locator = SampleLocator(name, source, files)
        is_pool = source.partitions == Partition.TRAIN
        if any(label_files.values()):
            add_label_files(source, locator, label_files, column_names, target, dialect)
        if Partition.TRAIN in files:
            reject_pool_labels(
                source, locator, files, is_pool, next(iter(target_names), None), target
            )
    for partition in files.keys() & {Partition.VALIDATION, Partition.TEST}:
        if source.targets and not source.label_mask[source.partitions == partition].any():
            raise InputError(
                t"{Setting(f'data.{FILE_SETTINGS[partition]}', files[partition])} has no labelled "
                t"sample.",
                t"Add labels, or remove {Setting(f'data.{FILE_SETTINGS[partition]}')}.",
            )
    return source


def make_target_spec(settings: Mapping[str, Any]) -> TargetSpec:
    return validate_config_subset(TargetSpec, _wrap_scalars_in_lists(settings), "data")


def _wrap_scalars_in_lists(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with each scalar value of `_LIST_SETTINGS` wrapped in a list."""
    wrapped = {
        key: [value]
        for key, value in settings.items()
        if key in _LIST_SETTINGS and isinstance(value, str | int | float | Path)
    }
    return {**settings, **wrapped}


def _require_path(name: Any, key: str) -> Path:
    path = Path(str(name)).expanduser()
    if path != STDIN and not path.exists():
        setting = Setting(f"data.{key}")
        raise InputError(f"{path} does not exist.", t"Check {setting}.")
    return path


def _resolve_paths(settings: Mapping[str, Any]) -> tuple[dict[Partition, Path], list[Path]]:
    """Return the path of each partition, and the additional paths in `data.path`."""
    first_path, *extra_paths = (
        _require_path(path_name, "path") for path_name in settings.get("path") or [None]
    )
    files = {Partition.UNASSIGNED: first_path}
    for partition, key in list(FILE_SETTINGS.items())[1:]:
        if settings.get(key) is None:
            continue
        path = _require_path(settings[key], key)
        earlier_files = [
            *files.items(),
            *((Partition.UNASSIGNED, path_name) for path_name in extra_paths),
        ]
        for other_partition, earlier_path in (
            earlier_files if partition >= Partition.VALIDATION else ()
        ):
            if other_partition != Partition.TRAIN and path.resolve() == earlier_path.resolve():
                setting = Setting(f"data.{key}")
                other_setting = Setting(f"data.{FILE_SETTINGS[other_partition]}")
                raise InputError(
                    t"{other_setting} and {setting} are the same file, so its rows would be in "
                    t"both splits.",
                    t"Remove {setting}, or name another file.",
                )
        files[partition] = path
    return files, extra_paths
