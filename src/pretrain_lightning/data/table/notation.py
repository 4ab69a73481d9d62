"""Converts the numbers, codes and dates of a table to the notation of a reference table."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import get_args

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pretrain_lightning.data.table.cells import Cells, is_number_type
from pretrain_lightning.data.table.dates import (
    DateFormat,
    DateOrder,
    infer_date_format,
    is_date,
    read_dates,
)
from pretrain_lightning.data.table.numerals import DecimalMark
from pretrain_lightning.data.table.numeric_dates import rewrite_numeric_date
from pretrain_lightning.data.table.roles import list_numeric_columns
from pretrain_lightning.data.table.row_keys import list_scalar_columns
from pretrain_lightning.errors import InputError, format_list

_DECIMAL_MARKS: tuple[DecimalMark, ...] = (".", ",")
_AMBIGUOUS_NUMBER_PATTERN = r"^\D*[1-9]\d{0,2}[.,]\d{3}\D*$"
_MAGNITUDE_TOLERANCE = 10
_SAMPLED_DATE_COUNT = 30
_SERIAL_OF_UNIX_EPOCH = 25_569  # Spreadsheets count days from 1899-12-30.
_MAX_SERIAL = 110_000  # The year 2201.
_SECONDS_PER_DAY = 86_400


def convert_notation(
    cells: Cells,
    reference: Cells,
    categorical_names: Collection[str],
    used_names: Collection[str | None] | None = None,
) -> Cells:
    """Return `cells` with each value in the notation of `reference`.

    Args:
        cells: Table to convert, with its detected decimal mark.
        reference: Table whose notation applies. Its decimal mark defaults to the point.
        categorical_names: Columns whose values are codes, even if they parse as numbers.
        used_names: Columns to convert, or None for all.
    """
    output_mark = reference.decimal or "."
    names = [
        name for name in list_scalar_columns(cells) if used_names is None or name in used_names
    ]
    code_names = set(map(cells.find_column, categorical_names))
    reference_columns = set(list_scalar_columns(reference)) if cells is not reference else set()
    reference_names = {
        name: reference.require_column(name)
        for name in names
        if reference.find_column(name) in reference_columns
    }
    numeric_reference_names = set()
    if reference_names:
        numeric_reference_names.update(list_numeric_columns(reference, [*reference_names.values()]))
    columns = dict(cells.columns)
    final_names = set(code_names)
    for name, reference_name in reference_names.items():
        is_numeric = reference_name in numeric_reference_names
        if not is_numeric and _is_date_column(reference, reference_name):
            columns[name] = _convert_dates(cells, name, reference)
        elif not is_numeric or name in code_names or _is_zero_padded(reference, reference_name):
            columns[name] = _convert_codes(cells, name, reference)
        elif column_mark := _infer_decimal_mark(cells, name, reference):
            columns[name] = _convert_numbers(replace(cells, decimal=column_mark), name, output_mark)
        else:
            continue
        final_names.add(name)
    mismatched_names = [
        name
        for name in names
        if name not in final_names
        and output_mark != ("." if is_number_type(columns[name]) else cells.decimal)
    ]
    if mismatched_names:
        for name in list_numeric_columns(cells, mismatched_names):
            columns[name] = _convert_numbers(cells, name, output_mark)
    return replace(cells, columns=columns, decimal=output_mark)


def _parse_column(cells: Cells, name: str, mark: DecimalMark | None) -> np.ndarray:
    """Return the column `name` as floats, parsed with `mark` (the point if None)."""
    return replace(cells, decimal=mark or ".").parse_numbers([name]).values[0]


def _is_date_column(cells: Cells, name: str) -> bool:
    texts = cells.get_string_array(name).drop_null()[:_SAMPLED_DATE_COUNT].to_pylist()
    return 2 * sum(len(text) < 50 and is_date(text) for text in texts) > len(texts)


def _is_zero_padded(cells: Cells, name: str) -> bool:
    column = cells.columns[name]
    if is_number_type(column):
        return False
    return bool(pc.any(pc.match_substring_regex(column, r"^0\d+$")).as_py())


def _infer_decimal_mark(cells: Cells, name: str, reference: Cells) -> DecimalMark | None:
    """Return the mark of a column with numbers such as 1,234, if it is not `cells.decimal`.

    The result is the only mark under which the ambiguous values occur in `reference`. If
    `cells.decimal` is None, values of the same order of magnitude suffice.
    """
    if is_number_type(cells.columns[name]):
        return None
    texts = cells.get_string_array(name)
    if not pc.any(pc.match_substring_regex(texts, _AMBIGUOUS_NUMBER_PATTERN)).as_py():
        return None
    values_by_mark = {mark: _parse_column(cells, name, mark) for mark in _DECIMAL_MARKS}
    is_ambiguous = np.abs(values_by_mark["."] - values_by_mark[","]) > 0
    candidates = {mark: values[is_ambiguous] for mark, values in values_by_mark.items()}
    reference_values = _parse_column(reference, reference.require_column(name), reference.decimal)
    marks = [mark for mark, values in candidates.items() if np.isin(values, reference_values).all()]
    if not marks and cells.decimal is None:
        min_magnitude = np.fmin.reduce(np.abs(reference_values)) / _MAGNITUDE_TOLERANCE
        max_magnitude = np.fmax.reduce(np.abs(reference_values)) * _MAGNITUDE_TOLERANCE
        marks = [
            mark
            for mark, values in candidates.items()
            if ((min_magnitude <= np.abs(values)) & (np.abs(values) <= max_magnitude)).all()
        ]
    return marks[0] if len(marks) == 1 and marks[0] != cells.decimal else None


def _convert_numbers(cells: Cells, name: str, output_mark: DecimalMark) -> pa.Array:
    texts = cells.get_string_array(name)
    values = cells.parse_numbers([name]).values[0]
    has_mark = np.asarray(pc.match_substring_regex(texts, "[.,]").fill_null(False))
    converted_texts = pc.replace_substring(pa.array(values).cast(pa.string()), ".", output_mark)
    return pc.if_else(has_mark & np.isfinite(values), converted_texts, texts)


def _convert_codes(cells: Cells, name: str, reference: Cells) -> pa.Array:
    """Map a code that `reference` lacks, such as 501, to its code of equal value, such as 00501."""
    texts = cells.get_string_array(name)
    values = _parse_column(cells, name, cells.decimal)
    if np.isnan(values).all():
        return texts
    reference_name = reference.require_column(name)
    reference_texts = reference.get_string_array(reference_name).drop_null().unique()
    is_unknown = (np.abs(values) < 2**53) & ~np.asarray(pc.is_in(texts, reference_texts))
    if not is_unknown.any():
        return texts
    reference_codes = Cells({name: reference_texts}, pd.RangeIndex(len(reference_texts)))
    reference_values = _parse_column(reference_codes, name, reference.decimal)
    codes_by_value = defaultdict(list)
    for index in np.flatnonzero(np.isin(reference_values, values[is_unknown])).tolist():
        codes_by_value[reference_values[index]].append(reference_texts[index].as_py())
    converted_texts = texts.to_pylist()
    for index in np.flatnonzero(is_unknown).tolist():
        candidates = codes_by_value.get(values[index], [converted_texts[index]])
        if len(candidates) > 1:
            problem = (
                f"can be any of {format_list(candidates)} in {reference.origin}. "
                "Write one of those."
            )
            raise cells.make_cell_error(name, index, problem)
        converted_texts[index] = candidates[0]
    return pa.array(converted_texts, pa.string())


def _convert_dates(cells: Cells, name: str, reference: Cells) -> pa.Array:
    """Convert serial dates, and dates in another field order than in `reference`, to ISO 8601."""
    texts = cells.get_string_array(name)
    reference_name = reference.require_column(name)
    is_in_reference = pc.is_in(texts.drop_null(), reference.get_string_array(reference_name))
    if pc.all(is_in_reference, min_count=0).as_py():
        return texts
    texts = _convert_serial_dates(cells, name, reference)
    cells = replace(cells, columns={name: texts})
    column_format = infer_date_format(cells, name)
    reference_format = infer_date_format(reference, reference_name)
    if reference_format is None or (column_format and column_format.order is None):
        return texts
    if column_format:
        order = column_format.order
    else:
        order = _infer_date_order(cells, name, reference, reference_format)
    if order == reference_format.order:
        return texts
    date_format = reference_format.model_copy(update={"order": order})
    return _format_dates(read_dates(cells, name, date_format))


def _convert_serial_dates(cells: Cells, name: str, reference: Cells) -> pa.Array:
    """Return the column `name` with spreadsheet serial dates converted to ISO 8601."""
    texts = cells.get_string_array(name)
    serials = _parse_column(cells, name, cells.decimal)
    is_serial = (serials > 0) & (serials < _MAX_SERIAL)
    if not is_serial.any():
        return texts
    seconds = (serials - _SERIAL_OF_UNIX_EPOCH) * _SECONDS_PER_DAY
    reference_name = reference.require_column(name)
    date_format = infer_date_format(reference, reference_name) or DateFormat(order="dmy")
    if layout := date_format.numeric_layout:  # 42020 is then April 2020, not a serial.
        cell_texts = texts.fill_null("").to_pylist()
        is_serial &= [rewrite_numeric_date(text, layout) == text for text in cell_texts]
    # The year 2024 would be a serial in 1905, so a serial must be near the reference's dates.
    min_reference_seconds = np.nanmin(read_dates(reference, reference_name, date_format))
    is_serial &= seconds > min_reference_seconds - 30 * 365 * _SECONDS_PER_DAY
    return pc.if_else(is_serial, _format_dates(np.where(is_serial, seconds, np.nan)), texts)


def _infer_date_order(
    cells: Cells, name: str, reference: Cells, reference_format: DateFormat
) -> DateOrder | None:
    """Return the only order under which all dates occur in `reference`, or else its order."""
    reference_seconds = read_dates(reference, reference.require_column(name), reference_format)
    reference_days = reference_seconds // _SECONDS_PER_DAY
    matching_orders = []
    for order in get_args(DateOrder):
        with suppress(InputError):
            date_format = reference_format.model_copy(update={"order": order})
            days = read_dates(cells, name, date_format) // _SECONDS_PER_DAY
            if np.isin(days[~np.isnan(days)], reference_days).all():
                matching_orders.append(order)
    order = matching_orders[0] if len(matching_orders) == 1 else reference_format.order
    date_format = reference_format.model_copy(update={"order": order})
    read_dates(cells, name, date_format)  # Raises InputError for an ambiguous date.
    return order


def _format_dates(seconds: np.ndarray) -> pa.Array:
    integer_seconds = pa.array(seconds.round(), from_pandas=True).cast(pa.int64())
    timestamps = integer_seconds.cast(pa.timestamp("s"))
    return pc.replace_substring(timestamps.cast(pa.string()), " 00:00:00", "")
