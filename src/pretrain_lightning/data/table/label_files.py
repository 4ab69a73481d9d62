"""Parses label files, and resolves the keys that `suggest` wrote to rows of the unlabelled pool."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pretrain_lightning.data.dialect import Dialect
from pretrain_lightning.data.labels import normalize_label
from pretrain_lightning.data.source import Partition
from pretrain_lightning.data.table.cells import Cells
from pretrain_lightning.data.table.files import read_all_rows, read_blocks
from pretrain_lightning.data.table.notation import convert_notation
from pretrain_lightning.data.table.numerals import MISSING_MARKERS
from pretrain_lightning.data.table.roles import ID_NAME_PATTERN, list_numeric_columns
from pretrain_lightning.data.table.row_keys import (
    KEY_COLUMN,
    format_keys,
    hash_rows,
    list_key_columns,
    list_scalar_columns,
    parse_keys,
)
from pretrain_lightning.data.table.totals import reject_totals_row
from pretrain_lightning.data.targets import TargetSpec
from pretrain_lightning.errors import InputError, format_list
from pretrain_lightning.messages import Setting


@dataclass(kw_only=True, frozen=True)
class ColumnNames:
    """Column names from the `data.*` settings."""

    targets: Sequence[str]
    inputs: Sequence[str] = ()
    categorical: Sequence[str] = ()
    dropped: Sequence[str] = ()
    auxiliary: Sequence[str] = ()


@dataclass(eq=False)
class TableFile:
    """Rows of one table file, with the key column separated from `cells`."""

    path: Path
    partition: Partition
    cells: Cells
    keys: np.ndarray
    """Key of each row as uint64, or 0 for a row without a key."""
    label_mask: np.ndarray
    is_suggested: bool
    """Whether the file has the key column."""

    def select_rows(self, mask: np.ndarray) -> None:
        self.cells = self.cells.take_rows(np.flatnonzero(mask))
        self.keys = self.keys[mask]
        self.label_mask = self.label_mask[mask]


def find_labelled_rows(
    cells: Cells, names: Sequence[str], no_label: Sequence[object] | None
) -> np.ndarray:
    """Return the mask of the rows with a label in any of the columns `names` that `cells` has.

    `no_label` lists the values that denote a missing label. None selects `MISSING_MARKERS`.
    """
    markers = MISSING_MARKERS if no_label is None else set(map(normalize_label, no_label))
    label_mask = np.zeros(len(cells), bool)
    scalar_names = set(list_scalar_columns(cells))
    for name in filter(None, map(cells.find_column, names)):
        if name in scalar_names:
            codes, texts = cells.factorize_column(name)
            is_label = [normalize_label(text) not in markers for text in texts]
            label_mask |= np.array([*is_label, False])[codes]
        else:
            label_mask |= np.asarray(cells.columns[name].is_valid())
    return label_mask


def build_unfilled_error(path: Path | str, target_names: Sequence[str]) -> InputError:
    return InputError(
        f"{path} has no label in the column {format_list(target_names)}. Fill it in and save the "
        "file, or remove the file from the command."
    )


def read_keyed_table(
    path: Path,
    pool_paths: Sequence[Path],
    names: ColumnNames,
    spec: TargetSpec,
    dialect: Dialect,
) -> pd.DataFrame | None:
    """Return the label file `path` with the features of its pool, or None if it has no keys.

    Any of the tables `pool_paths` may be the pool. Cells are strings, with a decimal point.
    """
    expected_names = [*names.targets, *names.inputs]
    if not next(read_blocks(path, expected_names, dialect)).find_column(KEY_COLUMN):
        return None
    label_cells, _ = read_all_rows(path, expected_names, dialect)
    file = parse_table_file(path, Partition.UNASSIGNED, label_cells, names, spec)
    pool_tables = {
        pool_path: read_all_rows(pool_path, expected_names, dialect)[0] for pool_path in pool_paths
    }
    pools = [
        parse_table_file(pool_path, Partition.TRAIN, cells, names, spec)
        for pool_path, cells in pool_tables.items()
        if not cells.find_column(KEY_COLUMN)
    ]
    join_files([file, *pools], pools, names, spec)
    cells = convert_used_columns(file.cells, Cells({}, pd.RangeIndex(0)), names, spec)
    columns = {
        name: cells.get_string_array(name).to_pylist() for name in list_scalar_columns(cells)
    }
    keys = np.where(file.keys != 0, format_keys(file.keys), "")
    return pd.DataFrame(columns | {KEY_COLUMN: keys})


def parse_table_file(
    path: Path, partition: Partition, cells: Cells, names: ColumnNames, spec: TargetSpec
) -> TableFile:
    """Separate the keys from `cells`, and reject a totals row or an unfilled file of `suggest`."""
    key_name = cells.find_column(KEY_COLUMN)
    is_suggested = key_name is not None and partition != Partition.TRAIN
    keys = parse_keys(cells) if is_suggested else np.zeros(len(cells), np.uint64)
    label_mask = find_labelled_rows(cells, names.targets, spec.no_label)
    if not keys[-1] and (label_mask[-1] or not is_suggested):
        feature_names = list_key_columns(cells, [*names.targets, *names.dropped])
        numeric_names = list_numeric_columns(cells, feature_names)
        numeric_names = [name for name in numeric_names if not ID_NAME_PATTERN.search(name)]
        numbers = replace(cells, decimal=cells.decimal or ".").parse_numbers(numeric_names).values
        reject_totals_row(cells, numeric_names, numbers.T)
    columns = {name: column for name, column in cells.columns.items() if name != key_name}
    cells = replace(cells, columns=columns)
    file = TableFile(path, partition, cells, keys, label_mask, is_suggested)
    if is_suggested:
        if not names.targets:
            raise InputError(
                t"{path} is a label file of `suggest`, but {Setting('data.target')} is not set.",
                f"Set it to the column of labels, one of: {format_list(cells.columns)}.",
            )
        if not label_mask.any():
            raise build_unfilled_error(path, names.targets)
        file.select_rows((keys != 0) | label_mask)  # A row without a key or a label is a comment.
    return file


def join_files(
    files: Sequence[TableFile], pools: Sequence[TableFile], names: ColumnNames, spec: TargetSpec
) -> dict[TableFile, dict[TableFile, np.ndarray]]:
    """Convert `files` in place to one notation, and fill their keyed rows from `pools`.

    Returns:
        For each file with keys and each pool, the pool's row index of each key, or -1.
    """
    matches = {
        file: _find_pool_rows(file, pools, names, spec) for file in files if file.is_suggested
    }
    for file, file_matches in matches.items():
        for pool, indices in file_matches.items():
            input_names = list_key_columns(pool.cells, list_label_columns(names, spec))
            file.cells = _clear_cells(file.cells, input_names, indices >= 0)

    reference = max(pools or files, key=lambda file: len(file.cells)).cells
    if len(files) > 1:
        for file in files:
            file.cells = convert_used_columns(file.cells, reference, names, spec)
    if pools:
        # Prefer the schema of `data.path`: an earlier label file may lack columns of the pool.
        main_pools = (pool for pool in pools if pool.partition == Partition.UNASSIGNED)
        schema = next(main_pools, pools[0]).cells
        for file, file_matches in matches.items():
            file.cells = _copy_pool_cells(file.cells, file_matches, schema, names, spec)
    return matches


def list_label_columns(names: ColumnNames, spec: TargetSpec) -> list[str]:
    """Return the names of the target columns and the weight column."""
    return [*names.targets, *filter(None, [spec.weight])]


def list_configured_columns(names: ColumnNames, spec: TargetSpec) -> list[str]:
    """Return every column name that occurs in the settings."""
    return [
        *list_label_columns(names, spec),
        *names.inputs,
        *names.categorical,
        *names.dropped,
        *names.auxiliary,
    ]


def convert_used_columns(
    cells: Cells, reference: Cells, names: ColumnNames, spec: TargetSpec
) -> Cells:
    """Convert the columns that the settings do not exclude to the notation of `reference`."""
    candidate_names = list_configured_columns(names, spec) if names.inputs else cells.columns
    used_names = set(map(cells.find_column, candidate_names))
    used_names -= set(map(cells.find_column, names.dropped))
    categorical_names = list(names.categorical)
    if spec.task in ("classification", "multilabel"):
        categorical_names += names.targets
    return convert_notation(cells, reference, categorical_names, used_names)


def _find_pool_rows(
    file: TableFile, pools: Sequence[TableFile], names: ColumnNames, spec: TargetSpec
) -> dict[TableFile, np.ndarray]:
    """Return, for each pool, the index of the row that each key of `file` refers to, or -1.

    A key that is in no pool is valid only if it is the hash of the row's cells in `file`.
    """
    is_unresolved = file.keys != 0
    matches = {}
    for pool in pools:
        indices = np.full(len(file.cells), -1)
        pool_names = list_key_columns(pool.cells, names.targets)
        # The pool may have gained columns since `suggest` read it.
        common_names = list(filter(file.cells.find_column, pool_names))
        for key_names in (pool_names, common_names):
            if is_unresolved.any():
                hashes, first_indices = np.unique(
                    hash_rows(pool.cells, key_names), return_index=True
                )
                hash_indices = pd.Index(hashes).get_indexer(file.keys)
                is_match = is_unresolved & (hash_indices >= 0)
                indices = np.where(is_match, first_indices[hash_indices], indices)
                is_unresolved &= ~is_match
        matches[pool] = indices
    file_names = list_key_columns(file.cells, names.targets)
    for key_names in (
        file_names,
        list_key_columns(file.cells, [*list_label_columns(names, spec), *names.dropped]),
        [name for name in file_names if any(pool.cells.find_column(name) for pool in pools)],
    ):
        if is_unresolved.any():
            is_unresolved &= hash_rows(file.cells, key_names) != file.keys
    if is_unresolved.any():
        row_name = file.cells.get_row_names()[is_unresolved.argmax()]
        raise InputError(
            t"{file.path}, row {row_name}: its {KEY_COLUMN} matches no row of "
            t"{Setting('data.unlabelled')} or {Setting('data.path')}, nor the row's own cells.",
            t"Set {Setting('data.unlabelled')} to the pool that `suggest` read, or delete the key "
            t"to train on the cells as they are.",
        )
    return matches


def _clear_cells(cells: Cells, names: Sequence[str], row_mask: np.ndarray) -> Cells:
    cleared_columns = {
        name: pc.if_else(row_mask, None, cells.get_string_array(name))
        for name in filter(None, map(cells.find_column, names))
    }
    return replace(cells, columns=cells.columns | cleared_columns)


def _copy_pool_cells(
    cells: Cells,
    matches: Mapping[TableFile, np.ndarray],
    schema: Cells,
    names: ColumnNames,
    spec: TargetSpec,
) -> Cells:
    """Return `cells` with the columns of `schema` and of the settings, filled from the pools."""
    label_names = set(map(cells.find_column, list_label_columns(names, spec)))
    schema_target_names = set(map(schema.find_column, names.targets))
    configured_names = filter(None, map(cells.find_column, list_configured_columns(names, spec)))
    extra_names = [name for name in configured_names if not schema.find_column(name)]
    columns = {}
    for name in [*list_scalar_columns(schema), *extra_names]:
        if column_name := cells.find_column(name):
            columns[name] = cells.get_label_strings(column_name)
        else:
            columns[name] = pa.nulls(len(cells), pa.string())
        if (column_name and column_name in label_names) or name in schema_target_names:
            continue
        for pool, indices in matches.items():
            if pool_name := pool.cells.find_column(name):
                masked_indices = pa.array(indices, mask=indices < 0)
                pool_column = pool.cells.columns[pool_name].take(masked_indices)
                pool_texts = replace(cells, columns={name: pool_column}).get_string_array(name)
                columns[name] = pc.if_else(indices >= 0, pool_texts, columns[name])
    return replace(cells, columns=columns, duration_columns=schema.duration_columns)
