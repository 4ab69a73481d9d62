"""Infers the role of each table column (number, category, date and so on) from its values."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pretrain_lightning.data.table.cells import BOOLEAN_DIGITS, Cells, is_number_type
from pretrain_lightning.data.table.dates import find_column_layout, infer_date_format, is_date
from pretrain_lightning.data.table.durations import compute_duration_fraction
from pretrain_lightning.data.table.header import UNNAMED_PREFIX
from pretrain_lightning.data.table.numerals import MISSING_MARKERS
from pretrain_lightning.data.text.words import estimate_word_count
from pretrain_lightning.errors import InputError
from pretrain_lightning.messages import Message, Setting

Role = Literal[
    "number",
    "category",
    "id",
    "text",
    "date",
    "duration",
    "ambiguous date order",
    "constant",
    "empty",
    "no name",
    "not chosen",
    "bytes or lists",
]

ID_NAME_PATTERN = re.compile(
    r"(?:^|[\W_])(?i:id|uuid)$|[a-z](?:Id|ID)$|^(?i:id)[\W_]|^Unnamed: \d+$"
)
_VERSION_PATTERN = re.compile(r"\d+\.\d+\.\d{1,3}")
_NUMBER_WITH_UNIT_PATTERN = re.compile(r"[+-]?\d[\d.,]* ?[A-Za-zµ°][A-Za-zµ°/²³]{0,7}")
_RANGE_PATTERN = re.compile(r"(?i)\d\s*%?\s*(?:[-–]|to)\s*\D?\d|^[<>≤≥]|\+$|more|less|over|under")
_MIN_VALUE_COUNT = 20  # Fewer values are insufficient evidence of an id, a date or a unit.
_MAX_MIXED_CATEGORY_COUNT = 40
_SAMPLED_VALUE_COUNT = 2_000
_SAMPLED_DATE_COUNT = 30


def list_numeric_columns(cells: Cells, names: Sequence[str]) -> list[str]:
    """Return the `names` of the columns in which at least half of the sampled values parse."""
    # Whether a cell is a number does not depend on the decimal mark.
    subsample = replace(cells.subsample_rows(), decimal=cells.decimal or ".")
    values, invalid_mask = subsample.parse_numbers(names)
    return list(compress(names, np.isfinite(values).sum(1) >= invalid_mask.sum(1)))


def infer_roles(
    cells: Cells, names: Sequence[str], *, use_all: bool
) -> tuple[dict[str, Role], dict[str, np.ndarray]]:
    """Return the role of each column in `names`, and the values of those with the role "number".

    With `use_all`, every role is "number", "date", "duration", "category" or "text".
    """
    roles: dict[str, Role] = {}
    for name in () if use_all else names:
        column = cells.columns[name]
        if not (is_number_type(column) or pa.types.is_string(column.type)):
            roles[name] = "bytes or lists"
        elif name.startswith(UNNAMED_PREFIX):
            roles[name] = "no name"
    numeric_names = list_numeric_columns(cells, [name for name in names if name not in roles])
    roles |= {name: "date" for name in numeric_names if find_column_layout(cells, name)}
    code_names = _find_zero_padded_columns(cells.subsample_rows(), numeric_names)
    numeric_names = [name for name in numeric_names if name not in code_names and name not in roles]
    values, invalid_mask = cells.parse_numbers(numeric_names)
    valid_counts = np.isfinite(values).sum(1)
    invalid_counts = invalid_mask.sum(1)
    minima = np.fmin.reduce(values, 1)
    maxima = np.fmax.reduce(values, 1)
    rejected_masks = {}
    for index, name in enumerate(numeric_names):
        minimum = minima[index]
        maximum = maxima[index]
        if invalid_counts[index]:
            is_numeric = valid_counts[index] >= invalid_counts[index]
            if is_numeric and not _is_mixed_categorical(cells, name, invalid_mask[index]):
                rejected_masks[name] = invalid_mask[index]
        elif 19_000_101 <= minimum < maximum < 21_000_101 and _are_compact_dates(values[index]):
            roles[name] = "date"
        elif use_all:
            roles[name] = "number"
        elif minimum < maximum < 2**53:
            is_complete = valid_counts[index] == len(cells)
            valid_values = values[index] if is_complete else _drop_nan(values[index])
            roles[name] = "id" if _is_id(name, valid_values, maximum - minimum) else "number"
        elif maximum >= 2**53 and not _has_only_digits(cells, name):
            # Digit-only columns are excluded: float64 cannot distinguish all integers above 2**53.
            roles[name] = "number"
    hint = Message(
        "Correct such cells.",
        t"Or list their columns in {Setting('data.categorical')} or {Setting('data.drop')}.",
        estimator_hint=t"Or list their columns in {Setting('data.categorical')}, or drop them "
        t"from X.",
    )
    cells.reject_invalid_numbers(rejected_masks, hint)
    roles = {name: roles.get(name) or _infer_string_role(cells, name, use_all) for name in names}
    values_by_name = {
        name: column_values
        for name, column_values in zip(numeric_names, values, strict=True)
        if roles[name] == "number"
    }
    return roles, values_by_name


def _find_zero_padded_columns(cells: Cells, names: Sequence[str]) -> set[str]:
    """Return the columns with leading zeros, which indicate codes such as postal codes."""
    string_names = [name for name in names if not is_number_type(cells.columns[name])]
    if not string_names:
        return set()
    strings = pa.concat_arrays(list(map(cells.get_string_array, string_names)))
    is_padded = pc.match_substring_regex(strings, r"^0\d+$").fill_null(False)
    padded_counts = np.asarray(is_padded).reshape(len(string_names), -1).sum(1)
    return set(compress(string_names, padded_counts))


def _are_compact_dates(values: np.ndarray) -> bool:
    """Return whether all `values` are yyyymmdd dates, and too many to match by chance."""
    texts = pd.Series(np.unique(_drop_nan(values))).map("{:.10g}".format)
    if len(texts) < _MIN_VALUE_COUNT:
        return False
    return pd.to_datetime(texts, format="%Y%m%d", errors="coerce").notna().all()


def _drop_nan(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)]


def _is_id(name: str, values: np.ndarray, value_range: float) -> bool:
    """Return whether `values` are distinct integers that are dense or have an id-like `name`."""
    has_id_name = bool(ID_NAME_PATTERN.search(name))
    count = len(values)
    is_dense = count >= _MIN_VALUE_COUNT and count - 1 <= value_range < 1.1 * count
    if not (has_id_name or is_dense):
        return False
    min_distinct_fraction = 0.9 if has_id_name else 1
    return not (values % 1).any() and len(np.unique(values)) >= count * min_distinct_fraction


def _has_only_digits(cells: Cells, name: str) -> bool:
    return pc.all(pc.match_substring_regex(cells.get_string_array(name), r"^\d+$")).as_py()


def _is_mixed_categorical(cells: Cells, name: str, invalid_mask: np.ndarray) -> bool:
    """Return whether the non-numeric cells are categories ('1 - 10%', 'none') and not typos."""
    codes, texts = cells.factorize_column(name)
    invalid_codes, counts = np.unique(codes[invalid_mask], return_counts=True)
    are_ranges_or_booleans = all(
        _RANGE_PATTERN.search(texts[code]) or texts[code].lower() in BOOLEAN_DIGITS
        for code in invalid_codes
    )
    are_frequent = counts.sum() >= max(3, len(cells) / 20)
    return len(texts) <= _MAX_MIXED_CATEGORY_COUNT and (are_ranges_or_booleans or are_frequent)


def _are_dates(cells: Cells, name: str, texts: list[str]) -> bool:
    # Version-like strings such as 1.2.11 are dates only if all parse, unambiguously as "dmy".
    if all(map(_VERSION_PATTERN.fullmatch, texts)):
        date_format = infer_date_format(cells, name) if all(map(is_date, texts)) else None
        return date_format is not None and date_format.order == "dmy"
    sampled_texts = texts[:: 1 + len(texts) // _SAMPLED_DATE_COUNT]
    return sum(map(is_date, sampled_texts)) > len(sampled_texts) / 2


def is_free_text(cells: Cells, name: str) -> bool:
    """Return whether the column `name` has the role "text"."""
    if not pa.types.is_string(cells.columns[name].type) or list_numeric_columns(cells, [name]):
        return False
    try:
        return _infer_string_role(cells, name, is_required=False) == "text"
    except InputError:  # The column contains numbers with units.
        return False


def _infer_string_role(cells: Cells, name: str, is_required: bool) -> Role:
    """Return the role of a non-numeric column. With `is_required`, the role is an input role."""
    column = cells.get_string_array(name)
    distinct_values = column.drop_null().unique()
    non_null_count = len(column) - column.null_count
    distinct_count = len(distinct_values)
    texts = [
        text
        for text in distinct_values[:_SAMPLED_VALUE_COUNT].to_pylist()
        if text.lower() not in MISSING_MARKERS
    ]
    if distinct_count > 1 and _are_dates(cells, name, texts):
        return "date"
    if distinct_count > 1 and texts and compute_duration_fraction(texts) > 0.9:
        return "duration"
    mean_word_count = sum(map(estimate_word_count, texts)) / max(1, len(texts))
    if mean_word_count > 4 and distinct_count > max(1, non_null_count / 10):
        return "text"
    if is_required:
        return "category"
    if not texts:
        return "empty"
    if distinct_count == 1:  # One value and empty cells form a binary indicator.
        return "category" if column.null_count else "constant"
    if distinct_count > _MIN_VALUE_COUNT:
        _reject_numbers_with_units(cells, name, texts)
    if distinct_count == non_null_count or distinct_count > max(
        _MIN_VALUE_COUNT, non_null_count / 2
    ):
        return "text" if mean_word_count > 2 else "id"
    return "category"


def _reject_numbers_with_units(cells: Cells, name: str, texts: list[str]) -> None:
    """Raise InputError if over 90% of `texts`, from the column `name`, are like "12 kg"."""
    match_count = sum(bool(_NUMBER_WITH_UNIT_PATTERN.fullmatch(text)) for text in texts)
    if match_count / len(texts) > 0.9:
        problem = Message(
            "is a number with a unit.",
            t"Remove the unit, or list the column in {Setting('data.categorical')} or "
            t"{Setting('data.drop')}.",
            estimator_hint=t"Remove the unit, list the column in "
            t"{Setting('data.categorical')}, or drop it from X.",
        )
        row_index = int(np.asarray(cells.get_string_array(name).is_valid()).argmax())
        raise cells.make_cell_error(name, row_index, problem)
