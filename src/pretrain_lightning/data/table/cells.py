"""`Cells`, a block of table rows whose columns can be read as numbers or strings."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pretrain_lightning.data.table import numerals
from pretrain_lightning.data.table.numerals import DecimalMark, ParsedNumbers, try_cast_to_floats
from pretrain_lightning.errors import InputError, format_list, make_unknown_choice_error
from pretrain_lightning.messages import Message, Setting

MAX_COLUMN_COUNT = 10_000

BOOLEAN_DIGITS = {"false": "0", "true": "1"}
"""Equivalent digit of each lower-case boolean literal."""

UNNAMED_PATTERN = re.compile(r"(unnamed column|Unnamed:) \d+")
"""Names that this package and pandas assign to a column with an empty header cell."""

_SAMPLED_CELL_COUNT = 100_000
_ESCAPED_FORMULA_PATTERN = r"^'([-=+@])"
_MIN_NUMERIC_HEADER_WIDTH = 10
"""Minimum column count at which a data row does not equal a header such as 0,1,2 by chance."""


def normalize_column_name(name: object) -> str:
    """Normalise the case, whitespace, formula escaping and Unicode form of `name`."""
    unescaped_name = re.sub(_ESCAPED_FORMULA_PATTERN, r"\1", " ".join(str(name).split()))
    return unicodedata.normalize("NFC", unescaped_name).casefold()


def normalize_text(text: str) -> str:
    """Convert `text` to NFC, and strip the zero fraction of an integer such as 7.0 or '7,0'."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", unicodedata.normalize("NFC", text))


def add_boolean_aliases(indices_by_name: dict[str, int]) -> dict[str, int]:
    """Return `indices_by_name` with true and 1, and false and 0, as aliases of each other."""
    alias_pairs = [*BOOLEAN_DIGITS.items()]
    alias_pairs += [(digit, literal) for literal, digit in BOOLEAN_DIGITS.items()]
    aliases = {
        alias: indices_by_name[name] for name, alias in alias_pairs if name in indices_by_name
    }
    return aliases | indices_by_name


def validate_column_names(names: Sequence[str], origin: object) -> None:
    """Raise InputError if `names` exceeds `MAX_COLUMN_COUNT` or has normalised duplicates."""
    if len(names) > MAX_COLUMN_COUNT:
        raise InputError(
            f"{origin} has {len(names):,} columns, and the limit is {MAX_COLUMN_COUNT:,}.",
            t"Save the numbers as .npy and use {Setting('data', 'arrays')}.",
            estimator_hint="Pass X as an array with more than two axes.",
        )
    normalized_names = pd.Index([normalize_column_name(name) for name in names])
    if normalized_names.has_duplicates:
        duplicate_name = names[normalized_names.duplicated().argmax()]
        raise InputError(f"{origin} has two columns called '{duplicate_name}'. Rename one.")


def is_number_type(column: pa.Array) -> bool:
    return pa.types.is_floating(column.type) or pa.types.is_integer(column.type)


def is_list_type(column: pa.Array) -> bool:
    return isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def clean_strings(strings: pa.Array) -> pa.Array:
    """Trim whitespace, remove the quote that escapes a formula, and replace "" with null."""
    trimmed = pc.utf8_trim_whitespace(strings)
    if pc.any(pc.starts_with(trimmed, "'")).as_py():
        trimmed = pc.replace_substring_regex(trimmed, _ESCAPED_FORMULA_PATTERN, r"\1")
    return pc.if_else(pc.equal(trimmed, ""), None, trimmed)


def _combine_chunks(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _convert_series(series: pd.Series) -> pa.Array:
    """Convert `series` to Arrow. Intervals and mixed types become the text of `to_csv`."""
    if isinstance(series.dtype, pd.PeriodDtype):
        series = series.dt.to_timestamp()
    if isinstance(series.dtype, pd.CategoricalDtype):
        categories = series.cat.categories
        if any(isinstance(category, pd.Interval | tuple | frozenset) for category in categories):
            series = series.cat.rename_categories(list(map(str, categories)))
    try:
        return _combine_chunks(pa.array(series, from_pandas=True))
    except pa.ArrowException, OverflowError:
        return _combine_chunks(pa.array(series.astype("string"), from_pandas=True))


def _format_intervals(column: pa.Array) -> pa.Array:
    """Format structs of `left` and `right`, which is how Arrow stores pandas intervals."""
    closed = getattr(column.type, "closed", "right")
    cells = getattr(column, "storage", column).to_pylist()
    texts = [cell and str(pd.Interval(cell["left"], cell["right"], closed)) for cell in cells]
    return pa.array(texts, pa.string())


def _normalize_dtype(column: pa.Array) -> pa.Array:
    """Convert a typed `column` to numbers or cleaned strings, or else return it unchanged."""
    dtype = column.type
    if pa.types.is_dictionary(dtype):
        return _normalize_dtype(column.dictionary_decode())
    if pa.types.is_float16(dtype):
        return _normalize_dtype(column.cast(pa.float32()))
    if pa.types.is_floating(dtype):
        return pc.if_else(pc.is_nan(column), None, column)
    if pa.types.is_integer(dtype):
        return column
    storage_type = getattr(dtype, "storage_type", dtype)
    if pa.types.is_struct(storage_type) and storage_type.names == ["left", "right"]:
        with suppress(ValueError, TypeError):  # Raised unless the fields are valid bounds.
            return _format_intervals(column)
    if pa.types.is_boolean(dtype):
        return pc.if_else(column, "True", "False")
    if pa.types.is_duration(dtype):
        return pa.array(column.to_pandas().dt.total_seconds(), from_pandas=True)
    try:
        return clean_strings(column.cast(pa.string()))
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        return column


@dataclass
class Cells:
    """Block of table rows, stored as Arrow columns."""

    columns: dict[str, pa.Array]
    """Columns by name, as numbers or cleaned strings where the dtype allows."""
    index: pd.Index
    """Row index, from 0 for a file. A blank line is a row only in a one-column file."""
    origin: str = "The table"
    """Name of the table in messages."""
    decimal: DecimalMark | None = "."
    """Decimal mark, or None to detect it per column."""
    get_line_numbers: Callable[[], np.ndarray] | None = None
    """Function that returns the user-visible row numbers of the entire file."""
    duration_columns: frozenset[str] = frozenset()
    """Names of the columns that were converted from a duration dtype to seconds."""

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> Cells:
        validate_column_names(list(map(str, frame)), "The table")
        columns = {str(name): _convert_series(series) for name, series in frame.items()}
        return cls.from_arrow(columns, frame.index)

    @classmethod
    def from_arrow(cls, columns: dict[str, pa.Array], index: pd.Index, **fields: Any) -> Cells:
        """Build a block from Arrow `columns` of any dtype. `fields` go to the constructor."""
        duration_columns = frozenset(
            name for name, column in columns.items() if pa.types.is_duration(column.type)
        )
        normalized_columns = {name: _normalize_dtype(column) for name, column in columns.items()}
        return cls(normalized_columns, index, duration_columns=duration_columns, **fields)

    @classmethod
    def concatenate_blocks(cls, blocks: Sequence[Cells]) -> Cells:
        if len(blocks) == 1:
            return blocks[0]
        columns = {
            name: pa.chunked_array([block.columns[name] for block in blocks])
            for name in blocks[0].columns
        }
        return replace(blocks[0], columns=columns, index=pd.RangeIndex(sum(map(len, blocks))))

    def __len__(self) -> int:
        return len(self.index)

    def take_rows(self, row_indices: np.ndarray) -> Cells:
        arrow_indices = pa.array(row_indices, pa.int64())
        columns = {name: column.take(arrow_indices) for name, column in self.columns.items()}
        return replace(self, columns=columns, index=self.index[row_indices])

    def subsample_rows(self) -> Cells:
        """Return an evenly spaced subset of the rows that suffices to infer the column types."""
        row_count = max(100, min(2_000, _SAMPLED_CELL_COUNT // max(1, len(self.columns))))
        step = len(self) // row_count
        return self.take_rows(np.arange(0, len(self), step)) if step > 1 else self

    def get_nonempty_mask(self) -> np.ndarray:
        """Return the mask of the rows that have at least one non-null cell."""
        nonempty_mask = np.zeros(len(self), bool)
        for column in self.columns.values():
            nonempty_mask |= np.asarray(column.is_valid())
            if nonempty_mask.all():
                break
        return nonempty_mask

    def clear_repeated_headers(self) -> Cells:
        """Return a copy in which each row that repeats the column names is empty.

        Concatenated files have such rows, possibly with a byte order mark or in another case.
        """
        names = [name for name in self.columns if not UNNAMED_PATTERN.fullmatch(name)]
        is_numeric = all(re.fullmatch(r"[-+.,\d]+", name) for name in names)
        if not names or (is_numeric and len(names) < _MIN_NUMERIC_HEADER_WIDTH):
            return self
        if not all(pa.types.is_string(self.columns[name].type) for name in names):
            return self
        header_indices = np.arange(len(self))
        for name in names:
            column = self.columns[name].take(header_indices)
            # Filter in Arrow first, so that few cells are compared in Python.
            first_word = re.match(r"(?a)\W*(\w*)", name)[1]  # type: ignore[index]
            is_candidate = pc.match_substring(column, first_word[:-1], ignore_case=True)
            spellings = [
                text
                for text in column.filter(is_candidate).unique().to_pylist()
                if normalize_column_name(text.lstrip("\ufeff").strip('"'))
                == normalize_column_name(name.strip('"'))
            ]
            is_match = pc.is_in(column, pa.array(spellings, pa.string()))
            header_indices = header_indices[np.asarray(is_match)]
            if not len(header_indices):
                return self
        row_indices = np.arange(len(self))
        masked_indices = pa.array(row_indices, mask=np.isin(row_indices, header_indices))
        columns = {name: column.take(masked_indices) for name, column in self.columns.items()}
        return replace(self, columns=columns)

    @cached_property
    def _names_by_normalized_name(self) -> dict[str, str]:
        return {normalize_column_name(name): name for name in self.columns}

    def find_column(self, name: str) -> str | None:
        """Return the key of `columns` that matches `name` after normalisation, or None."""
        if name in self.columns:
            return name
        return self._names_by_normalized_name.get(normalize_column_name(name))

    def require_column(self, name: str) -> str:
        """Return `find_column(name)`, or raise InputError if no column matches."""
        if (column_name := self.find_column(name)) is None:
            raise make_unknown_choice_error(f"column in {self.origin},", name, self.columns)
        return column_name

    def require_columns(self, names: Sequence[str]) -> list[str]:
        """Resolve `names` to keys of `columns`, or raise one InputError for all missing names."""
        if missing_names := [name for name in names if self.find_column(name) is None]:
            raise InputError(
                f"{self.origin} lacks the column {format_list(missing_names)}. Add it, with empty "
                f"cells if its values are unknown. It has: {format_list(self.columns)}."
            )
        return list(map(self.require_column, names))

    def get_row_names(self) -> Sequence[object]:
        """Return each row's identifier in messages: its line number, or else its index value."""
        return self.get_line_numbers()[self.index] if self.get_line_numbers else self.index

    def _describe_cell(self, name: str, row_index: int) -> str:
        text = str(self.columns[name][int(row_index)].as_py() or "")[:40]
        return f"row {self.get_row_names()[row_index]}, column '{name}': '{text}'"

    def make_cell_error(self, name: str, row_index: int, problem: str) -> InputError:
        """Return an error that gives the location and value of a cell, followed by `problem`."""
        return InputError(t"{self.origin}, {self._describe_cell(name, row_index)} {problem}")

    def get_string_array(self, name: str) -> pa.Array:
        """Return the column `name` as strings, or raise InputError for an unsupported dtype."""
        column = self.columns[name]
        if not (is_number_type(column) or pa.types.is_string(column.type)):
            raise InputError(
                f"{self.origin}, column '{name}' contains {column.type} values, which are neither "
                "numbers nor text. Convert the column, or exclude it."
            )
        return _combine_chunks(column.cast(pa.string()))

    def get_label_strings(self, name: str) -> pa.Array:
        """Return `get_string_array(name)`, but with list cells serialised as JSON."""
        if not is_list_type(self.columns[name]):
            return self.get_string_array(name)
        cells = self.columns[name].to_pylist()
        texts = [None if cell is None else json.dumps(cell, default=str) for cell in cells]
        return pa.array(texts, pa.string())

    def get_strings(self, name: str) -> list[str]:
        """Return the column that matches `name` as a list of strings, with "" for null."""
        return self.get_string_array(self.require_column(name)).fill_null("").to_pylist()

    def factorize_column(self, name: str) -> tuple[np.ndarray, list[str]]:
        """Return each row's code (−1 for null) and the distinct strings that the codes index."""
        encoded = self.get_string_array(name).dictionary_encode()
        return encoded.indices.fill_null(-1).to_numpy(), encoded.dictionary.to_pylist()

    def parse_numbers(self, names: Sequence[str]) -> ParsedNumbers:
        """Parse the columns `names` as floats. Invalid cells are masked instead of raising."""
        values = np.empty((len(names), len(self)))
        invalid_mask = np.zeros(values.shape, bool)
        slow_path_indices = []
        for column_index, name in enumerate(names):
            column = self.columns[name]
            is_castable = self.decimal == "." or is_number_type(column)
            floats = try_cast_to_floats(column) if is_castable else None
            if floats is None:
                slow_path_indices.append(column_index)
            else:
                values[column_index] = floats
        # The slow path processes columns in batches, since a wide table has thousands.
        batch_count = 1 + len(slow_path_indices) * len(self) // 1_000_000
        for column_indices in np.array_split(slow_path_indices, batch_count):
            if len(column_indices):
                parsed = self._parse_formatted_numbers([names[index] for index in column_indices])
                values[column_indices], invalid_mask[column_indices] = parsed
        infinite_mask = np.isinf(values)
        values[infinite_mask] = np.nan
        return ParsedNumbers(values, invalid_mask | infinite_mask)

    def require_numbers(
        self, names: Sequence[str], hint: str = "Correct it or leave it empty."
    ) -> np.ndarray:
        """Return the columns `names` as floats of shape (columns, rows), with booleans as 0 and 1.

        Raises:
            InputError: If a cell is invalid. The message lists the affected columns, then `hint`.
        """
        values, invalid_mask = self.parse_numbers(names)
        for column_index in np.flatnonzero(invalid_mask.any(1)).tolist():
            codes, texts = self.factorize_column(names[column_index])
            booleans = np.array([BOOLEAN_DIGITS.get(text.lower(), "nan") for text in texts], float)
            row_mask = invalid_mask[column_index]
            values[column_index, row_mask] = booleans[codes[row_mask]]
        invalid_mask &= np.isnan(values)
        if invalid_mask.any():
            self.reject_invalid_numbers(dict(zip(names, invalid_mask, strict=True)), hint)
        return values

    def reject_invalid_numbers(self, invalid_masks: dict[str, np.ndarray], hint: str) -> None:
        """Raise InputError with `hint` if any row mask in `invalid_masks` (by column) is set."""
        invalid_names = [name for name, mask in invalid_masks.items() if mask.any()]
        if not invalid_names:
            return
        first_cell, *other_cells = (
            self._describe_cell(name, int(invalid_masks[name].argmax()))
            for name in invalid_names[:10]
        )
        suffix = "".join(f"; nor is {cell}" for cell in other_cells)
        if len(invalid_names) > 10:
            suffix += f"; nor are cells of {format_list(invalid_names[10:])}"
        raise InputError(
            f"{self.origin}, {first_cell} is not a number like the others{suffix}.", hint
        )

    def detect_decimal_mark(self) -> DecimalMark | None:
        """Return the mark that the numbers use, `decimal` if neither occurs, or None if both do."""
        subsample = self.subsample_rows()
        names = [name for name, column in self.columns.items() if pa.types.is_string(column.type)]
        if not names or not len(self):
            return self.decimal
        strings = pa.concat_arrays([subsample.get_string_array(name) for name in names])
        return numerals.detect_decimal_mark(strings, len(names), self.decimal)

    def _parse_formatted_numbers(self, names: Sequence[str]) -> ParsedNumbers:
        strings = pa.concat_arrays([self.get_string_array(name) for name in names])
        try:
            return numerals.parse_numbers(strings, len(names), self.decimal)
        except numerals.AmbiguousDecimalMarkError as error:
            column_index, row_index = error.args
            problem = Message(
                "can mean a fraction or thousands.",
                t"Name the decimal mark: {Setting('data.decimal', 'point')} or "
                t"{Setting('data.decimal', 'comma')} (--decimal when using a model).",
                estimator_hint="Convert the column to numbers.",
            )
            raise self.make_cell_error(names[column_index], row_index, problem) from None
