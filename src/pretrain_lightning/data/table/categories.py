"""Reads string columns as categories, groups and labels, without a lossy conversion to float."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pretrain_lightning.data.labels import are_label_lists
from pretrain_lightning.data.table.cells import (
    BOOLEAN_DIGITS,
    Cells,
    is_list_type,
    is_number_type,
    normalize_text,
)
from pretrain_lightning.data.table.numerals import MISSING_MARKERS
from pretrain_lightning.data.table.roles import list_numeric_columns
from pretrain_lightning.data.targets import MAX_INFERRED_CLASS_COUNT, TargetSpec, mask_labels
from pretrain_lightning.errors import InputError, format_list
from pretrain_lightning.messages import Message, Setting


def normalize_category(text: str) -> str:
    return normalize_text(text).lower()


class CategoricalColumn(NamedTuple):
    """Dictionary-encoded column in which spellings that normalise identically are one category."""

    codes: np.ndarray
    """Index into `names` for each row, or −1 for a missing value."""
    names: list[str]
    """Sorted, lower-case category names."""
    spellings: list[list[str]]
    """Original spellings of each category, in descending order of frequency."""

    @classmethod
    def from_tables(cls, tables: Sequence[Cells], name: str) -> CategoricalColumn:
        """Encode the column `name` across `tables`. A table without it contributes nulls."""
        chunks = [
            cells.get_string_array(column_name)
            if (column_name := cells.find_column(name))
            else pa.nulls(len(cells), pa.string())
            for cells in tables
        ]
        column = pa.concat_arrays(chunks)
        codes, texts = Cells({name: column}, pd.RangeIndex(len(column))).factorize_column(name)
        keys = list(map(normalize_category, texts))
        aliases = {}
        if BOOLEAN_DIGITS.keys() & keys:
            aliases = {digit: literal for literal, digit in BOOLEAN_DIGITS.items()}
        codes_by_key = defaultdict(list)
        for code in np.argsort(-np.bincount(codes + 1)[1:], kind="stable"):
            codes_by_key[aliases.get(keys[code], keys[code])].append(code)
        names = sorted(codes_by_key)
        merged_codes = np.full(len(texts) + 1, -1, np.int32)
        for category_index, key in enumerate(names):
            merged_codes[codes_by_key[key]] = category_index
        spellings = [[texts[code] for code in codes_by_key[key]] for key in names]
        return cls(merged_codes[codes], names, spellings)

    @property
    def missing_markers(self) -> list[str]:
        return [name for name in self.names if name in MISSING_MARKERS]

    def drop_categories(self, names: Collection[str]) -> CategoricalColumn:
        """Return a copy in which the categories `names` are missing values."""
        retained_codes = [code for code, name in enumerate(self.names) if name not in names]
        new_codes = np.full(len(self.names) + 1, -1, np.int32)
        new_codes[retained_codes] = range(len(retained_codes))
        return CategoricalColumn(
            new_codes[self.codes],
            [self.names[code] for code in retained_codes],
            [self.spellings[code] for code in retained_codes],
        )

    def resolve_missing_markers(self) -> CategoricalColumn:
        """Treat a marker as missing if the column has no other representation of missing values.

        Otherwise, or if "+" is a category, the markers remain separate categories.
        """
        representation_count = len(self.missing_markers) + (self.codes < 0).any()
        if representation_count == 1 and "+" not in self.names:
            return self.drop_categories(self.missing_markers)
        return self

    def describe_merged_spellings(self, column_name: str) -> list[str]:
        """Return a note that lists the merged spellings, or an empty list if there are none."""
        merges = [" = ".join(spellings) for spellings in self.spellings if len(spellings) > 1]
        if not merges:
            return []
        return [f"Read as the same in {column_name}: {format_list(merges, 10)}"]


def read_label_lists(tables: Sequence[Cells], name: str) -> pd.Series:
    """Return the multi-label column `name` as strings, even for a numeric cell such as `1,0`."""
    texts = [
        text
        for table in tables
        for text in table.get_label_strings(table.require_column(name)).to_pylist()
    ]
    labels = [None if not text or text.lower() in MISSING_MARKERS else text for text in texts]
    return pd.Series(labels, dtype=object)


def read_target_column(
    tables: Sequence[Cells], name: str, spec: TargetSpec
) -> tuple[pd.Series, list[str]]:
    """Read the target column `name` across `tables`.

    Returns:
        The labels as floats, exact integers or strings (NA for a missing label), and notes.
    """
    main_table = tables[0]
    column_names = [cells.require_column(name) for cells in tables]
    if spec.task == "auto" and _has_label_lists(tables, name, spec):
        return read_label_lists(tables, name), []

    def read_floats() -> pd.Series:
        hint = Message(t"Correct the cell, or set {Setting('data.task', 'classification')}.")
        chunks = [
            cells.require_numbers([column_name], hint)[0]
            for cells, column_name in zip(tables, column_names, strict=True)
        ]
        return pd.Series(np.concatenate(chunks))

    main_name = column_names[0]
    is_numeric = spec.task == "regression" or bool(list_numeric_columns(main_table, [main_name]))
    distinct_count = pc.count_distinct(main_table.get_string_array(main_name)).as_py()
    is_continuous = (
        is_numeric
        and distinct_count > 2 * MAX_INFERRED_CLASS_COUNT
        and not _has_digit_codes(main_table.subsample_rows().factorize_column(main_name)[1])
    )
    if spec.task == "regression" or (spec.task == "auto" and is_continuous):
        return read_floats(), []

    column = CategoricalColumn.from_tables(tables, name)
    markers = _find_no_label_markers(main_table, name, column, spec)
    notes = [f"Read as no label in {name}: {format_list(markers)}"] if markers else []
    column = column.drop_categories(markers)
    labels: Sequence[object] = list(
        map(_choose_class_name, column.names, column.spellings, strict=True)
    )
    dtype = "object"
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", text) for text in column.names):
        labels = list(map(int, column.names))
        dtype = "Int64"
    elif is_numeric and _has_float_labels(column, name, spec):
        return read_floats(), notes
    series = pd.Series(pd.array([*labels, None], dtype)[column.codes], dtype=dtype)
    return series, notes + column.describe_merged_spellings(name)


def _choose_class_name(category: str, spellings: Sequence[str]) -> str:
    """Return the most frequent spelling of `category` that is not an alias, as 0 is of False."""
    candidates = (spelling for spelling in spellings if normalize_category(spelling) == category)
    return normalize_text(next(candidates, category.title()))


def _has_float_labels(column: CategoricalColumn, name: str, spec: TargetSpec) -> bool:
    """Return whether to parse the mostly numeric, non-integer target `column` as floats."""
    has_booleans = BOOLEAN_DIGITS.keys() & column.names
    if _has_digit_codes(column.names) or column.missing_markers or has_booleans:
        return False
    label_cells = Cells({name: pa.array(column.names)}, pd.RangeIndex(len(column.names)), "", ".")
    values, invalid_mask = label_cells.parse_numbers([name])
    # Labels such as 4.1 and 4.10 remain strings, since they parse to the same float.
    if len(np.unique(values)) != len(column.names) and not invalid_mask.any():
        return False
    is_lossless = [repr(value).removesuffix(".0") for value in values[0].tolist()] == column.names
    return spec.task == "auto" or is_lossless


def _has_label_lists(tables: Sequence[Cells], name: str, spec: TargetSpec) -> bool:
    columns = [table.columns[table.require_column(name)] for table in tables]
    if any(map(is_list_type, columns)):
        return True
    if any(map(is_number_type, columns)):
        return False
    frame = mask_labels(read_label_lists(tables, name).to_frame(), spec.no_label or ())
    return are_label_lists(frame.iloc[:, 0])


def _has_digit_codes(texts: Sequence[str]) -> bool:
    """Return whether `texts` has a code that a float cannot preserve: 007, or over 16 digits."""
    return any(re.fullmatch(r"0\d+|\d{17,}", text) for text in texts)


def _find_no_label_markers(
    cells: Cells, name: str, column: CategoricalColumn, spec: TargetSpec
) -> list[str]:
    """Return the categories of the target `column` that denote a missing label.

    Raises:
        InputError: If `spec.no_label` is None, and `NA` or `-` may also be a class.
    """
    if spec.no_label is not None:
        user_markers = {normalize_category(str(label)) for label in spec.no_label}
        return [category for category in column.names if category in user_markers]
    classes = column.drop_categories(column.missing_markers)
    class_names = [spellings[0] for spellings in classes.spellings]
    markers = [
        marker for marker in column.missing_markers if not (marker == "-" and "+" in class_names)
    ]
    if all(re.fullmatch(r"[-+.,\d]+", text) for text in class_names):
        return markers
    for marker in {"na", "-"}.intersection(markers):
        if _is_marker_in_numeric_column(cells, marker):
            continue
        marker_fraction = np.mean(column.codes == column.names.index(marker))
        has_two_letter_classes = all(re.fullmatch("[A-Z]{2}", text) for text in class_names)
        if marker == "na" and marker_fraction < 0.5 and has_two_letter_classes:
            markers.remove(marker)  # NA is a class among codes such as EU and AS.
            continue
        raise InputError(
            f"In the target '{name}', {marker.upper()} may be a class, or mark rows without a "
            "label.",
            t"Set {Setting('data.no_label', [])} if it is a class, and "
            t"{Setting('data.no_label', [marker.upper()])} if not.",
        )
    return markers


def _is_marker_in_numeric_column(cells: Cells, marker: str) -> bool:
    spellings = pa.array([marker, marker.upper()])
    names_with_marker = [
        name
        for name, column in cells.columns.items()
        if pa.types.is_string(column.type) and pc.any(pc.is_in(column, spellings)).as_py()
    ]
    return bool(list_numeric_columns(cells, names_with_marker))
