"""Label files for images, documents and arrays, which have no target column."""

import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from pretrain_lightning.data.array.files import load_array
from pretrain_lightning.data.array.source import make_target_frame
from pretrain_lightning.data.dialect import Dialect
from pretrain_lightning.data.directories import get_top_directories
from pretrain_lightning.data.labels import normalize_label
from pretrain_lightning.data.source import DataSource, Partition
from pretrain_lightning.data.table.cells import Cells, normalize_text
from pretrain_lightning.data.table.conflicts import RowIdentities
from pretrain_lightning.data.table.files import read_all_rows, stack_tables
from pretrain_lightning.data.table.label_files import build_unfilled_error, find_labelled_rows
from pretrain_lightning.data.table.notation import convert_notation
from pretrain_lightning.data.table.row_keys import KEY_COLUMN, list_scalar_columns, parse_keys
from pretrain_lightning.data.table.source import read_targets
from pretrain_lightning.data.targets import Targets, TargetSpec, mask_labels
from pretrain_lightning.errors import InputError, format_list
from pretrain_lightning.messages import Message, Setting

DEFAULT_TARGET_COLUMN = "label"
FILE_COLUMN = "file"
ROW_COLUMN = "row"
"""With `FILE_COLUMN`, the columns that identify a sample. Only arrays need `ROW_COLUMN`."""


def is_label_file(name: str) -> bool:
    return Path(name).suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet")


def format_file_names(pool: Path, names: Sequence[str] | pd.Index) -> list[str]:
    """Prefix `names` with the name of the directory `pool`, since a run may read two."""
    return [f"{pool.resolve().name}/{name}" for name in names]


class SampleLocator:
    """Mapping from the rows of a label file to samples of `data.path` and `data.unlabelled`."""

    def __init__(
        self, source_type: str, source: DataSource, paths: Mapping[Partition, Path]
    ) -> None:
        """Index the samples of `source` by name.

        Args:
            source_type: The value of `data.name`.
            source: The data source, before label files are applied.
            paths: The directory or array file of each partition.
        """
        self.is_array = source_type == "arrays"
        self._source = source
        self.names: list[str] = []
        """Sample names as `suggest` writes them: `directory/file` or `array/row`."""
        self.relative_names: list[str] = []
        self._absolute_names: list[str] = []
        for partition, path in paths.items():
            indices = np.flatnonzero(source.partitions == partition).tolist()
            if self.is_array or not source.media:
                self.names += [f"{path.name}/{row}" for row in range(len(indices))]
                continue
            names = [str(source.media.names[index]) for index in indices]
            if source_type == "images":  # Image names start with the unresolved directory name.
                names = [name.partition("/")[2] for name in names]
            self.names += format_file_names(path, names)
            self.relative_names += names
            directory = path.resolve()
            self._absolute_names += [f"{directory}/{name}" for name in names]
        self._pool_indices = np.flatnonzero(source.partitions <= Partition.TRAIN)

    def locate_samples(self, cells: Cells) -> tuple[np.ndarray, list[str]]:
        """Return the sample index (or -1) of each row of `cells`, and the identifying columns."""
        if self.is_array:
            matches = map(cells.find_column, (KEY_COLUMN, FILE_COLUMN, ROW_COLUMN))
            names = [name for name in matches if name]
            indices = self._locate_array_rows(cells)
            return indices, names or cells.require_columns([FILE_COLUMN, ROW_COLUMN])
        candidates = (
            [cells.require_column(FILE_COLUMN)]
            if cells.find_column(FILE_COLUMN)
            else list_scalar_columns(cells)
        )
        indices_by_column = {name: self._locate_files(cells, name) for name in candidates}
        name = max(indices_by_column, key=lambda name: (indices_by_column[name] >= 0).sum())
        return indices_by_column[name], [name]

    def _locate_array_rows(self, cells: Cells) -> np.ndarray:
        """Match by row key first, and then by row number, since the array may be reordered."""
        indices = np.full(len(cells), -1)
        if cells.find_column(FILE_COLUMN) and cells.find_column(ROW_COLUMN):
            # Row numbers are integers, so a separator either groups thousands or precedes a zero.
            rows = (
                re.sub(r"(?<=\d)\D(?=\d{3})", "", normalize_text(text))
                for text in cells.get_strings(ROW_COLUMN)
            )
            pairs = zip(cells.get_strings(FILE_COLUMN), rows, strict=True)
            queries = [f"{name}/{row}" for name, row in pairs]
            indices = self._look_up_indices(
                _normalize_unicode(self.names), _normalize_unicode(queries)
            )
        keys = parse_keys(cells)
        if not keys.any():
            return indices
        hashes = self._source.inputs.hash_rows()
        is_moved = (keys != 0) & ((indices < 0) | (hashes[indices] != keys))
        unique_hashes, first_indices = np.unique(hashes[self._pool_indices], return_index=True)
        hash_positions = pd.Index(unique_hashes).get_indexer(keys)
        moved_indices = np.where(
            hash_positions >= 0, self._pool_indices[first_indices[hash_positions]], -1
        )
        return np.where(is_moved, moved_indices, indices)

    def _locate_files(self, cells: Cells, column: str) -> np.ndarray:
        """Match paths, also relative to the pool, the label file or the working directory."""
        texts = cells.get_strings(column)
        indices = self._look_up_indices(self.names, texts)
        paths = [text.replace("\\", "/") for text in texts]
        for names, base_directory in (
            (self.names, None),
            (self._absolute_names, Path(cells.origin).parent),
            (self.relative_names, None),
            (self._absolute_names, Path()),
        ):
            if len(unmatched_indices := np.flatnonzero(indices < 0)):
                queries = [paths[index] for index in unmatched_indices]
                if base_directory is not None:
                    queries = [os.path.realpath(base_directory / path) for path in queries]
                indices[unmatched_indices] = self._look_up_indices(
                    _normalize_unicode(names), _normalize_unicode(queries)
                )
        return indices

    def _look_up_indices(self, names: Sequence[str], queries: Sequence[str]) -> np.ndarray:
        """Return, for each query, the index of the unique match in `names` in the pool, or -1."""
        indices = pd.Series(self._pool_indices, [names[index] for index in self._pool_indices])
        indices = indices[~indices.index.duplicated(keep=False)]
        return indices.reindex(queries, fill_value=-1).to_numpy(int, copy=True)


@dataclass
class _LabelFile:
    partition: Partition
    labels: Cells
    """Label columns of the labelled rows."""
    indices: np.ndarray
    """Sample index of each row of `labels`."""
    listed_indices: np.ndarray
    """Sample indices of all matched rows of the file, labelled or not."""
    is_suggested: bool
    """Whether a labelled row has a key."""


def add_label_files(
    source: DataSource,
    locator: SampleLocator,
    paths: Mapping[Partition, Sequence[Path]],
    column_names: Sequence[str],
    spec: TargetSpec,
    dialect: Dialect,
) -> None:
    """Add the labels in `paths` to `source`, and move each sample to its label file's partition.

    Args:
        source: The data source, which is modified in place.
        locator: The mapping from rows of a label file to samples.
        paths: The label files of each partition.
        column_names: The label columns. If empty, they are inferred from each file.
        spec: The target settings.
        dialect: The format settings of the label files.
    """
    files: list[_LabelFile] = []
    existing_names = source.targets.names if source.targets else []
    for partition, path in [
        (key, path) for key, partition_paths in paths.items() for path in partition_paths
    ]:
        default_names = list(files[0].labels.columns) if files else existing_names
        cells = read_all_rows(path, [FILE_COLUMN, *column_names], dialect)[0]
        files.append(
            _parse_label_file(cells, partition, locator, column_names, default_names, spec)
        )
    if source.targets and not locator.is_array and _replaces_directories(source.targets, files):
        source.targets = None
        source.notes.append("The subdirectories are not read as classes: no label file has them")
    names = list(files[0].labels.columns)
    existing_labels = (
        _format_labels(source.targets) if source.targets else np.full((len(source), len(names)), "")
    )
    if existing_labels.shape[1] != len(names):
        raise InputError(
            f"{files[0].labels.origin} needs {existing_labels.shape[1]} column(s) of labels."
        )
    frame = pd.DataFrame(existing_labels, locator.names, names, dtype=object)
    samples = replace(Cells.from_frame(frame), origin="data.path")
    tables = [samples, *(file.labels for file in files)]
    if source.targets and spec.task == "auto" and len(names) == 1:
        spec = replace(spec, task="classification" if source.targets.classes else "regression")
    code_columns = names if spec.task in ("classification", "multilabel") else ()
    stacked = stack_tables(
        [convert_notation(table, samples, code_columns) for table in tables], names
    )
    targets, notes = read_targets(
        {Partition.UNASSIGNED: stacked}, names, replace(spec, weight=None)
    )
    assert targets
    indices = np.concatenate([np.arange(len(source)), *(file.indices for file in files)])
    keys = (indices + 1).astype(np.uint64)
    RowIdentities(tables, keys, np.zeros_like(keys)).reject_conflicts(targets)

    # Labels of one sample agree, and a missing label is -1 or NaN, so `fmax` merges them.
    values = targets.values[: len(source)].copy()
    np.fmax.at(values, indices, targets.values)
    weights = source.targets.weights if source.targets else None
    source.targets = replace(targets, values=values, weights=weights)
    for file in files:
        source.partitions[file.indices] = file.partition
        source.notes.append(f"Labels: {len(np.unique(file.indices)):,} from {file.labels.origin}")
    source.notes += notes
    source.suggested_partitions = frozenset(file.partition for file in files if file.is_suggested)


def _parse_label_file(
    cells: Cells,
    partition: Partition,
    locator: SampleLocator,
    column_names: Sequence[str],
    default_names: Sequence[str],
    spec: TargetSpec,
) -> _LabelFile:
    """Extract the label columns, and rename them to `default_names` if the counts match."""
    indices, locating_names = locator.locate_samples(cells)
    names = [
        name
        for name in cells.columns
        if name not in (*locating_names, cells.find_column(KEY_COLUMN))
    ]
    # If the file has these columns, its other columns are comments.
    for candidates in ([DEFAULT_TARGET_COLUMN], default_names):
        if candidates and all(map(cells.find_column, candidates)):
            names = cells.require_columns(candidates)
    names = cells.require_columns(column_names) or names
    if not names:
        raise InputError(
            f"{cells.origin} needs a column `{DEFAULT_TARGET_COLUMN}` beside `{FILE_COLUMN}`."
        )
    label_mask = find_labelled_rows(cells, names, spec.no_label or ())
    if not find_labelled_rows(cells, names, spec.no_label).any():
        raise build_unfilled_error(cells.origin, names)
    if (is_unknown := label_mask & (indices < 0)).any():
        problem = Message(
            t"matches no row, or several rows, of {Setting('data.path')} and "
            t"{Setting('data.unlabelled')}.",
            f"Keep the row names of the pool, such as '{locator.names[0]}'.",
        )
        raise cells.make_cell_error(locating_names[0], int(is_unknown.argmax()), problem)
    output_names = default_names if len(default_names) == len(names) else names
    columns = {new: cells.columns[old] for new, old in zip(output_names, names, strict=True)}
    labels = replace(cells, columns=columns).take_rows(np.flatnonzero(label_mask))
    is_suggested = bool((label_mask & find_labelled_rows(cells, [KEY_COLUMN], None)).any())
    return _LabelFile(partition, labels, indices[label_mask], indices[indices >= 0], is_suggested)


def _replaces_directories(targets: Targets, files: Sequence[_LabelFile]) -> bool:
    """Return whether `files` list most subdirectory samples, and use none of their classes."""
    is_listed = np.isin(
        np.flatnonzero(targets.label_mask), np.concatenate([file.listed_indices for file in files])
    )
    labels = {
        text
        for file in files
        for name in file.labels.columns
        for text in file.labels.get_strings(name)
    }
    classes = set(map(normalize_label, targets.classes or ()))
    return is_listed.mean() > 0.5 and classes.isdisjoint(map(normalize_label, labels))


def reject_pool_labels(
    source: DataSource,
    locator: SampleLocator,
    paths: Mapping[Partition, Path],
    is_pool: np.ndarray,
    array_name: str | None,
    spec: TargetSpec,
) -> None:
    """Raise InputError if `data.unlabelled` has a label for a sample that has none in `source`.

    Args:
        source: The data source, with the labels of all other files.
        locator: The locator that holds the sample names.
        paths: The directory or array file of each partition.
        is_pool: Mask of the samples that were read from `data.unlabelled`.
        array_name: The name of the target array in an .npz file.
        spec: The target settings.
    """
    if source.targets is None:
        return
    path = paths[Partition.TRAIN]
    if locator.is_array:
        has_label = _find_array_labels(path, array_name, int(is_pool.sum()), spec)
        hint = t"Move those rows to {Setting('data.path')}, or remove the array {array_name}."
    else:
        classes = set(map(normalize_label, source.targets.classes or ()))
        directories = get_top_directories(
            [locator.relative_names[index] for index in np.flatnonzero(is_pool)]
        )
        has_label = np.array(
            [bool(name) and normalize_label(name) in classes for name in directories]
        )
        class_directories = sorted({str(name) for name in np.array(directories)[has_label]})
        hint = (
            t"Move its subdirectories {format_list(class_directories, 5)} to "
            t"{Setting('data.path')}, or rename them."
        )
    if has_label.any():
        hashes = source.inputs.hash_rows()
        is_used = np.isin(hashes[is_pool], hashes[source.targets.label_mask])
        if unused_label_count := int((has_label & ~is_used).sum()):
            raise InputError(
                t"{Setting('data.unlabelled', path)} has {unused_label_count:,} labels that no "
                t"other file has.",
                hint,
            )


def _find_array_labels(
    path: Path, array_name: str | None, row_count: int, spec: TargetSpec
) -> np.ndarray:
    if path.suffix.lower() == ".npz" and array_name:
        with np.load(path, allow_pickle=False) as archive:
            if array_name in archive.files:
                frame = make_target_frame(load_array(path, array_name), row_count)
                no_label = (-1,) if spec.no_label is None else spec.no_label
                return mask_labels(frame, no_label).notna().any(axis=1).to_numpy()
    return np.zeros(row_count, bool)


def _normalize_unicode(names: Sequence[str]) -> list[str]:
    return [unicodedata.normalize("NFC", name) for name in names]


def _format_labels(targets: Targets) -> np.ndarray:
    if targets.classes:
        return np.array([*map(str, targets.classes), ""], object)[targets.values, None]
    return np.where(np.isnan(targets.values), "", targets.values.astype(str))
