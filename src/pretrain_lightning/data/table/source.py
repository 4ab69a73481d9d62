"""Builds a `DataSource` from a table and the tables of its other partitions."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from pydantic.dataclasses import dataclass

from pretrain_lightning.data.dialect import Dialect
from pretrain_lightning.data.media import Media
from pretrain_lightning.data.source import DataSource, Partition, expand_partitions
from pretrain_lightning.data.table.categories import (
    CategoricalColumn,
    read_label_lists,
    read_target_column,
)
from pretrain_lightning.data.table.cells import Cells
from pretrain_lightning.data.table.dates import (
    DateFormat,
    infer_date_format,
    read_dates,
    read_times,
)
from pretrain_lightning.data.table.durations import read_durations
from pretrain_lightning.data.table.image_paths import describe_image_command, find_image_columns
from pretrain_lightning.data.table.joined_tables import read_joined_tables
from pretrain_lightning.data.table.label_files import ColumnNames
from pretrain_lightning.data.table.preprocessor import TableInputs, read_numbers
from pretrain_lightning.data.table.roles import Role, infer_roles, list_numeric_columns
from pretrain_lightning.data.table.six_digit_dates import order_six_digit_dates
from pretrain_lightning.data.table.totals import reject_totals_row
from pretrain_lightning.data.targets import Targets, TargetSpec
from pretrain_lightning.data.weighting import with_sample_weights
from pretrain_lightning.errors import STRICT_CONFIG, InputError, format_list
from pretrain_lightning.messages import Message, NoteKind, Setting

ROW_ORDER = "row"
"""Value of `data.time` that declares the rows to be in chronological order."""

_INPUT_ROLES = ("number", "date", "duration", "category", "text")


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class ColumnSpec:
    """Column settings of `data=table`. Each field is the `data.*` setting of that name."""

    target: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    """Exact set of input columns. If empty, the inputs are inferred."""
    drop: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    weight: str | None = None
    group: str | None = None
    time: str | None = None


def read_table(
    paths: dict[Partition, Path],
    column_spec: ColumnSpec,
    target_spec: TargetSpec,
    dialect: Dialect,
    extra_paths: Sequence[Path] = (),
) -> DataSource:
    """Read the table of each partition in `paths` into a source with targets.

    The rows of `extra_paths` are appended to those of `paths[Partition.UNASSIGNED]`.
    """
    names = ColumnNames(
        targets=column_spec.target,
        inputs=column_spec.columns,
        categorical=[*column_spec.categorical, *filter(None, [column_spec.group])],
        dropped=column_spec.drop,
        auxiliary=[*column_spec.text, *filter(None, [column_spec.time])],
    )
    joined = read_joined_tables(paths, extra_paths, names, target_spec, dialect)
    main_table = joined.tables[Partition.UNASSIGNED]
    target_names = list(map(main_table.require_column, column_spec.target))
    source_name = format_list(path.name for path in (paths[Partition.UNASSIGNED], *extra_paths))
    source = make_table_source(source_name, joined.tables, column_spec)
    source.targets, notes = read_targets(joined.tables, target_names, target_spec)
    if source.targets and joined.identities:
        joined.identities.reject_conflicts(source.targets)
    source.notes += notes + joined.notes
    source.suggested_partitions = joined.suggested_partitions
    return source


def make_table_source(
    source_name: str, tables: Mapping[Partition, Cells], column_spec: ColumnSpec
) -> DataSource:
    """Return a source without targets.

    Column roles are inferred from the first of `tables`, or from the unlabelled pool
    (`Partition.TRAIN`) if that has more rows.
    """
    all_tables = list(tables.values())
    main_table = all_tables[0]
    group_name, time_name = _resolve_split_columns(main_table, column_spec)
    label_names = [*column_spec.target, *filter(None, [column_spec.weight])]
    reserved_names = {*map(main_table.require_column, label_names), group_name}
    pool = tables.get(Partition.TRAIN)
    larger_pool = pool if pool and len(pool) > len(main_table) else None
    roles, values = _assign_roles(main_table, column_spec, reserved_names, larger_pool)
    # The time column is an input only if it is a date: calendar features recur in later rows.
    if time_name in roles and roles[time_name] != "date":
        del roles[time_name]

    inferred_formats = {
        name: _choose_date_format(main_table, name, larger_pool)
        for name, role in roles.items()
        if role == "date"
    }
    dates = {name: date_format for name, date_format in inferred_formats.items() if date_format}
    roles |= dict.fromkeys(inferred_formats.keys() - dates.keys(), "ambiguous date order")
    values |= {name: read_dates(main_table, name, dates[name]) for name in dates}
    durations = [name for name, role in roles.items() if role == "duration"]
    values |= {name: read_durations(main_table, name) for name in durations}
    values = {name: values[name] for name in roles if name in values}

    input_names = [name for name, role in roles.items() if role in _INPUT_ROLES]
    image_hints = _check_image_columns(main_table, roles, input_names, column_spec)
    _validate_input_columns(main_table, pool, roles, input_names, column_spec)
    numbers = _stack_numbers(all_tables, input_names, values, dates, durations)
    text_names = [name for name in input_names if roles[name] == "text"]
    tabular_names = [name for name in input_names if name not in text_names]
    categorical_columns = {
        name: CategoricalColumn.from_tables(all_tables, name).resolve_missing_markers()
        for name in tabular_names
        if name not in values
    }

    partitions = expand_partitions((partition, len(cells)) for partition, cells in tables.items())
    inputs = TableInputs(tabular_names, numbers, categorical_columns, dates, durations)
    padding = (0, len(partitions) - len(main_table))
    for name, role in roles.items():
        if role == "id":
            ids = _read_ids(main_table, name)
            inputs.id_columns[name] = np.pad(ids, padding, constant_values=np.nan)
    source = DataSource(source_name, inputs, None, partitions)
    if text_names:
        source.media = _read_text_media(all_tables, text_names)
    source.notes += _describe_columns(roles, categorical_columns) + image_hints
    if group_name:
        _set_groups(source, all_tables, group_name)
    if time_name:
        _set_times(source, all_tables, time_name)
    return source


def read_targets(
    tables: Mapping[Partition, Cells], names: Sequence[str], spec: TargetSpec
) -> tuple[Targets | None, list[str]]:
    """Return the targets in the columns `names` (None if empty), and notes on their parsing."""
    if not names:
        return None, []
    partitions = expand_partitions((partition, len(cells)) for partition, cells in tables.items())
    labelled_tables = [cells for partition, cells in tables.items() if partition != Partition.TRAIN]
    columns = {}
    notes = []
    for name in dict.fromkeys(names):
        if spec.task == "multilabel" and len(names) == 1:
            columns[name] = read_label_lists(labelled_tables, name)
        else:
            columns[name], column_notes = read_target_column(labelled_tables, name, spec)
            notes += column_notes
    frame = pd.DataFrame(columns).set_axis(np.flatnonzero(partitions != Partition.TRAIN))
    targets = Targets.from_frame(frame.reindex(range(len(partitions))), spec)
    if spec.weight:
        weight_name = labelled_tables[0].require_column(spec.weight)
        weights = np.full(len(partitions), np.nan)
        for partition, cells in tables.items():
            if partition != Partition.TRAIN:
                row_mask = partitions == partition
                weights[row_mask] = _read_weights(cells, weight_name, targets.label_mask[row_mask])
        targets = with_sample_weights(targets, weights, f"The column {weight_name}")
        targets = replace(targets, weight=weight_name)
    return targets, notes


def _read_weights(cells: Cells, name: str, label_mask: np.ndarray) -> np.ndarray:
    if (column_name := cells.find_column(name)) is None:
        raise InputError(
            t"{cells.origin} lacks the column {name} of {Setting('data.weight')}.", "Add it."
        )
    weights = cells.require_numbers([column_name])[0]
    invalid_mask = label_mask & ~(weights >= 0)
    if invalid_mask.any():
        problem = "is not a valid weight. Give every labelled row a weight of 0 or more."
        raise cells.make_cell_error(column_name, int(invalid_mask.argmax()), problem)
    return weights


def _resolve_split_columns(cells: Cells, column_spec: ColumnSpec) -> tuple[str | None, str | None]:
    """Return the group and time column names as spelled in `cells`. At most one is set."""
    group_name = column_spec.group and cells.require_column(column_spec.group)
    time_name = column_spec.time and (cells.find_column(column_spec.time) or column_spec.time)
    if time_name and time_name != ROW_ORDER:
        cells.require_column(time_name)
    if group_name and time_name:
        raise InputError(
            t"A split uses either {Setting('data.group')} or {Setting('data.time')}.",
            "Set only one of them.",
        )
    return group_name, time_name


def _assign_roles(
    cells: Cells, column_spec: ColumnSpec, reserved_names: set[str | None], pool: Cells | None
) -> tuple[dict[str, Role], dict[str, np.ndarray]]:
    """Return the role of each column not in `reserved_names`, and the numeric columns' values.

    `column_spec` takes precedence, then the role in `pool` if the column varies there.
    """
    selected_names = set(map(cells.require_column, column_spec.columns))
    dropped_names = set(map(cells.require_column, column_spec.drop))
    categorical_names = set(map(cells.require_column, column_spec.categorical))
    text_names = set(map(cells.require_column, column_spec.text))
    use_all = bool(selected_names)
    names = [name for name in cells.columns if name not in reserved_names]
    fixed_roles: dict[str, Role] = dict.fromkeys(cells.duration_columns, "duration")
    fixed_roles |= dict.fromkeys(categorical_names, "category")
    fixed_roles |= dict.fromkeys(text_names, "text")
    fixed_roles |= {
        name: "not chosen"
        for name in names
        if name in dropped_names or (selected_names and name not in selected_names)
    }
    if pool:
        names_by_pool_name = {
            pool.require_column(name): name
            for name in names
            if name not in fixed_roles and pool.find_column(name)
        }
        pool_roles, _ = infer_roles(pool, list(names_by_pool_name), use_all=use_all)
        fixed_roles |= {
            names_by_pool_name[pool_name]: role
            for pool_name, role in pool_roles.items()
            if role not in ("constant", "empty") and pool.columns[pool_name].null_count < len(pool)
        }
    remaining_names = [name for name in names if name not in fixed_roles]
    inferred_roles, values = infer_roles(cells, remaining_names, use_all=use_all)
    if numeric_names := [name for name, role in fixed_roles.items() if role == "number"]:
        values |= dict(zip(numeric_names, cells.require_numbers(numeric_names), strict=True))
    return {name: fixed_roles.get(name) or inferred_roles[name] for name in names}, values


def _choose_date_format(cells: Cells, name: str, pool: Cells | None) -> DateFormat | None:
    """Return the date format of the column `name` in `pool`, or else in `cells`."""
    pool_format = None
    if pool and pool.find_column(name):
        pool_format = infer_date_format(pool, pool.require_column(name))
    return pool_format or infer_date_format(cells, name)


def _check_image_columns(
    cells: Cells, roles: Mapping[str, Role], input_names: Sequence[str], column_spec: ColumnSpec
) -> list[str]:
    """Return a note with the command for images if `cells` has a column of image paths.

    Raises:
        InputError: All `input_names` are columns of image paths.
    """
    image_names = [name for name in find_image_columns(cells) if name in roles]
    if not (image_names and cells.get_line_numbers):
        return []
    hint = describe_image_command(cells, image_names[0], column_spec.target)
    if set(input_names) <= set(image_names):
        raise InputError(hint)
    return [hint]


def _validate_input_columns(
    cells: Cells,
    pool: Cells | None,
    roles: Mapping[str, Role],
    input_names: Sequence[str],
    column_spec: ColumnSpec,
) -> None:
    """Raise InputError if `input_names` is empty, or if `pool` lacks one of them."""
    if pool and (missing_names := [name for name in input_names if not pool.find_column(name)]):
        setting = Setting("data.drop", [*column_spec.drop, *missing_names])
        raise InputError(
            f"{pool.origin} lacks the column {format_list(missing_names)}.",
            t"Add it, with empty cells if its values are unknown, or exclude it from the inputs "
            t"with {setting}",
        )
    if not input_names:
        raise InputError(
            f"{cells.origin} has no usable column. {_describe_excluded_columns(roles)}.",
            estimator_hint="Pass texts or paths as a list." if "id" in roles.values() else None,
        )


def _stack_numbers(
    tables: Sequence[Cells],
    input_names: Sequence[str],
    main_values: Mapping[str, np.ndarray],
    dates: dict[str, DateFormat],
    durations: list[str],
) -> np.ndarray:
    """Return the numeric columns of all `tables`, of shape (rows, columns).

    `main_values` holds the parsed columns of `tables[0]`. The other tables need all `input_names`.
    """
    main_table, *other_tables = tables
    names = list(main_values)
    numbers = np.empty((sum(map(len, tables)), len(names)), order="F")
    for column_index, values in enumerate(main_values.values()):
        numbers[: len(main_table), column_index] = values
    reject_totals_row(main_table, names, numbers[: len(main_table)])
    start = len(main_table)
    for cells in other_tables:
        cells.require_columns(input_names)
        numbers[start : start + len(cells)] = read_numbers(cells, names, dates, durations)
        start += len(cells)
    return numbers


def _read_ids(cells: Cells, name: str) -> np.ndarray:
    """Return numeric ids as they are, and any other ids as their lexicographic ranks."""
    if list_numeric_columns(cells, [name]):
        values = cells.parse_numbers([name]).values[0]
        if np.nanmax(values) < 2**53:
            return values
    strings = cells.get_string_array(name)
    return np.where(strings.is_valid(), pc.rank(strings, tiebreaker="dense"), np.nan)


def _read_text_media(tables: Sequence[Cells], names: Sequence[str]) -> Media:
    columns = {
        name: [text for cells in tables for text in cells.get_strings(name)] for name in names
    }
    row_names = [
        f"{Path(cells.origin).name}, row {row_name}"
        for cells in tables
        for row_name in cells.get_row_names()
    ]
    return Media(dict(columns), row_names)


def _describe_columns(
    roles: Mapping[str, Role], categorical_columns: Mapping[str, CategoricalColumn]
) -> list[str]:
    """Return notes on the input columns by role, merged spellings and excluded columns."""

    def list_columns(role: Role) -> list[str]:
        return [name for name in roles if roles[name] == role]

    entries_by_heading = {
        "Numbers": list_columns("number"),
        "Dates": list_columns("date"),
        "Durations": list_columns("duration"),
        "Categories": [
            f"{name} ({len(column.names)})" for name, column in categorical_columns.items()
        ],
        "Text": list_columns("text"),
    }
    notes = [
        f"{heading}: {format_list(entries, 40)}"
        for heading, entries in entries_by_heading.items()
        if entries
    ]
    spelling_notes = [
        note
        for name, column in categorical_columns.items()
        for note in column.describe_merged_spellings(name)
    ]
    notes += spelling_notes[:10]
    if any(role not in _INPUT_ROLES for role in roles.values()):
        notes.append(Message(_describe_excluded_columns(roles), kind=NoteKind.EXCLUDED_DATA))
    return notes


def _describe_excluded_columns(roles: Mapping[str, Role]) -> str:
    names_by_role = defaultdict(list)
    for name, role in roles.items():
        if role not in _INPUT_ROLES:
            names_by_role[role].append(name)
    return "Left out: " + "; ".join(
        f"{format_list(names)} ({role})" for role, names in names_by_role.items()
    )


def _set_groups(source: DataSource, tables: Sequence[Cells], name: str) -> None:
    groups = CategoricalColumn.from_tables(tables, name)
    source.groups = groups.codes.astype(np.int64)
    source.notes.append(f"Split: by {name}, so that no group is on both sides")
    source.notes += groups.describe_merged_spellings(name)


def _set_times(source: DataSource, tables: Sequence[Cells], name: str) -> None:
    main_table = tables[0]
    times = np.concatenate([_read_split_times(cells, name) for cells in tables])
    source.times = order_six_digit_dates(times, name)
    if name not in main_table.columns:  # `name` is `ROW_ORDER`.
        source.times[: len(main_table)] = np.arange(len(main_table))
    source.notes.append(f"Split: by {name}, holding out the latest rows")


def _read_split_times(cells: Cells, name: str) -> np.ndarray:
    """Return chronological sort keys for the column `name`, or all NaN if `cells` lacks it."""
    if (column_name := cells.find_column(name)) is None:
        return np.full(len(cells), np.nan)
    is_numeric = bool(list_numeric_columns(cells, [column_name]))
    times = read_times(cells, column_name, is_numeric=is_numeric)
    if np.isnan(times).any():
        problem = "is not a time. Fill in or remove the row."
        raise cells.make_cell_error(column_name, np.isnan(times).argmax(), problem)
    return times
