"""Reads the tables of all `data.*` paths, and combines them into one table per partition."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from pretrain_lightning.data.dialect import Dialect
from pretrain_lightning.data.source import Partition
from pretrain_lightning.data.table.cells import Cells
from pretrain_lightning.data.table.conflicts import RowIdentities
from pretrain_lightning.data.table.files import read_all_rows, stack_tables
from pretrain_lightning.data.table.label_files import (
    ColumnNames,
    TableFile,
    build_unfilled_error,
    convert_used_columns,
    join_files,
    list_configured_columns,
    list_label_columns,
    parse_table_file,
)
from pretrain_lightning.data.table.roles import ID_NAME_PATTERN
from pretrain_lightning.data.table.row_keys import (
    KEY_COLUMN,
    hash_rows,
    list_key_columns,
    list_scalar_columns,
)
from pretrain_lightning.data.targets import TargetSpec
from pretrain_lightning.errors import InputError, format_list
from pretrain_lightning.messages import Message, NoteKind, Setting


@dataclass
class JoinedTables:
    """Result of `read_joined_tables`."""

    tables: dict[Partition, Cells]
    """Tables without the key column. `Partition.UNASSIGNED` holds all files of `data.path`."""
    notes: list[str]
    identities: RowIdentities | None = None
    """Row identities, or None for a single file without keys, whose labels cannot conflict."""
    suggested_partitions: frozenset[Partition] = frozenset()
    """Partitions in which a labelled row has a key."""


def read_joined_tables(
    paths: Mapping[Partition, Path],
    extra_paths: Sequence[Path],
    names: ColumnNames,
    spec: TargetSpec,
    dialect: Dialect,
) -> JoinedTables:
    """Read each file in its detected dialect, and convert it to the notation of the largest.

    Args:
        paths: File of each partition. `Partition.UNASSIGNED` maps to the first of `data.path`.
        extra_paths: Remaining files of `data.path`.
        names: Column names from the settings.
        spec: Target settings.
        dialect: Dialect settings, which apply where a file is ambiguous.
    """
    first_entry, *other_entries = paths.items()
    extra_entries = [(Partition.UNASSIGNED, path) for path in extra_paths]
    files: list[TableFile] = []
    notes = []
    for partition, path in [first_entry, *extra_entries, *other_entries]:
        input_names = names.inputs if partition == Partition.UNASSIGNED else files[0].cells.columns
        cells, file_notes = read_all_rows(path, [*names.targets, *input_names], dialect)
        notes += file_notes
        if not (other_entries or extra_paths or cells.find_column(KEY_COLUMN)):
            return JoinedTables({Partition.UNASSIGNED: cells}, notes)
        files.append(parse_table_file(path, partition, cells, names, spec))

    # Keys refer to the rows of data.unlabelled, or of a pool that is listed in data.path.
    main_files = _list_main_files(files)
    unkeyed_files = [file for file in main_files if not file.is_suggested]
    pools = [file for file in files if file.partition == Partition.TRAIN] + unkeyed_files
    for file in unkeyed_files:
        notes += _compare_with_pool(file, pools, names, spec)
    matches = join_files(files, pools, names, spec)
    _remove_duplicate_rows(main_files, matches, names)
    _reject_pool_labels(files, names, spec)

    main_tables = [file.cells for file in main_files if len(file.cells)]
    if len(main_tables) > 1:
        main_table = stack_tables(main_tables, [*names.targets, *names.dropped])
    else:
        main_table = main_tables[0]
    tables = {Partition.UNASSIGNED: main_table}
    tables |= {file.partition: file.cells for file in files if file not in main_files}
    suggested_partitions = frozenset(
        file.partition for file in files if file.keys[file.label_mask].any()
    )
    return JoinedTables(tables, notes, _identify_rows(files, names, spec), suggested_partitions)


def _list_main_files(files: Sequence[TableFile]) -> list[TableFile]:
    """Return the `files` that are listed in `data.path`."""
    return [file for file in files if file.partition == Partition.UNASSIGNED]


def _hash_common_columns(
    cells: Cells, other_cells: Cells, excluded_names: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row hashes of `cells` and of `other_cells`, over the columns that both have."""
    other_names = set(list_scalar_columns(other_cells))
    common_names = [
        name
        for name in list_key_columns(cells, excluded_names)
        if other_cells.find_column(name) in other_names
    ]
    return hash_rows(cells, common_names), hash_rows(other_cells, common_names)


def _compare_with_pool(
    file: TableFile, pools: Sequence[TableFile], names: ColumnNames, spec: TargetSpec
) -> list[str]:
    """Validate a `file` of `data.path` that has no keys, and return notes.

    If its rows come from a larger pool, it is a label file: it needs a label, and any columns
    that the pool lacks are annotation metadata, which are removed from `file.cells`.
    """
    pool = max(pools, key=lambda pool: len(pool.cells))
    configured_names = set(map(file.cells.find_column, list_configured_columns(names, spec)))
    extra_names = [
        name
        for name in file.cells.columns
        if name not in configured_names and not pool.cells.find_column(name)
    ]
    lacks_labels = bool(names.targets) and not file.label_mask.any()
    notes = [f"No label in {file.path.name}: its rows only pretrain"] if lacks_labels else []
    is_pool = file.path.resolve() == pool.path.resolve()
    if is_pool or len(file.cells) > len(pool.cells) or not (extra_names or lacks_labels):
        return notes
    converted_cells = convert_used_columns(file.cells, pool.cells, names, spec)
    hashes, pool_hashes = _hash_common_columns(
        converted_cells, pool.cells, list_label_columns(names, spec)
    )
    match_fraction = np.isin(hashes, pool_hashes).mean()
    # If the pool has few distinct rows, unrelated rows also match.
    if match_fraction <= 0.5 or len(pd.unique(pool_hashes)) <= len(pool_hashes) / 2:
        return notes
    if lacks_labels:
        raise build_unfilled_error(file.path, names.targets)
    columns = {
        name: column for name, column in file.cells.columns.items() if name not in extra_names
    }
    file.cells = replace(file.cells, columns=columns)
    text = f"Left out: {format_list(extra_names)} of {file.path.name} (not in {pool.path.name})"
    return [Message(text, kind=NoteKind.EXCLUDED_DATA)]


def _remove_duplicate_rows(
    main_files: Sequence[TableFile],
    matches: Mapping[TableFile, Mapping[TableFile, np.ndarray]],
    names: ColumnNames,
) -> None:
    """Keep each suggested row once in `main_files`, unless its copies have different labels."""
    keep_masks = {file: np.ones(len(file.cells), bool) for file in main_files}
    labelled_keys = [file.keys[file.label_mask] for file in main_files]
    visited_pairs = set()
    for file in main_files:
        if file not in matches:
            continue
        for pool, indices in matches[file].items():
            if pool in keep_masks:
                matched_indices = indices[indices >= 0]
                keep_masks[pool][matched_indices] = pool.label_mask[matched_indices]
        label_hashes = hash_rows(file.cells, filter(file.cells.find_column, names.targets))
        key_label_pairs = zip(file.keys.tolist(), label_hashes.tolist(), strict=True)
        for row_index, (key, label_hash) in enumerate(key_label_pairs):
            keep_masks[file][row_index] = not key or (key, label_hash) not in visited_pairs
            visited_pairs.add((key, label_hash))
        keep_masks[file] &= file.label_mask | ~np.isin(file.keys, np.concatenate(labelled_keys))
    for file, keep_mask in keep_masks.items():
        if not keep_mask.all():
            file.select_rows(keep_mask)


def _reject_pool_labels(files: Sequence[TableFile], names: ColumnNames, spec: TargetSpec) -> None:
    """Raise InputError if `data.unlabelled` has a label that no other file has for that row."""
    for pool in files:
        if pool.partition != Partition.TRAIN or not pool.label_mask.any():
            continue
        labelled_cells = pool.cells.take_rows(np.flatnonzero(pool.label_mask))
        is_unused = np.ones(len(labelled_cells), bool)
        for file in files:
            if file is not pool and file.label_mask.any():
                pool_hashes, file_hashes = _hash_common_columns(
                    labelled_cells, file.cells, [spec.weight or ""]
                )
                is_unused &= ~np.isin(pool_hashes, file_hashes)
        if is_unused.any():
            paths = [file.path for file in [*_list_main_files(files), pool]]
            raise InputError(
                t"{Setting('data.unlabelled', pool.path)} has {is_unused.sum():,} labels in "
                t"{format_list(names.targets)} that no other file has, the first in row "
                t"{labelled_cells.get_row_names()[is_unused.argmax()]}.",
                t"If they are placeholders, list them in {Setting('data.no_label')} or remove the "
                t"column. To train on them, set {Setting('data.path', paths)} "
                t"{Setting('data.unlabelled', None)}",
            )


def _identify_rows(
    files: Sequence[TableFile], names: ColumnNames, spec: TargetSpec
) -> RowIdentities:
    """Return the keys of all rows, with content hashes if `data.path` lists several files."""
    main_files = _list_main_files(files)
    dropped_names = [name for name in names.dropped if not ID_NAME_PATTERN.search(name)]
    excluded_names = [*list_label_columns(names, spec), *dropped_names]
    common_names = [
        name
        for name in list_key_columns(main_files[0].cells, excluded_names)
        if all(file.cells.find_column(name) for file in main_files)
    ]
    compare_content = len(main_files) > 1 and bool(names.targets)
    content_hashes = [
        hash_rows(file.cells, common_names if compare_content and file in main_files else ())
        for file in files
    ]
    return RowIdentities(
        [file.cells for file in files],
        np.concatenate([file.keys for file in files]),
        np.concatenate(content_hashes),
    )
