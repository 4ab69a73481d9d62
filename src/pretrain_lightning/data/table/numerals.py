"""Parsing of locale-formatted numbers and missing-value markers."""

from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

DecimalMark = Literal[".", ","]

MISSING_MARKERS = frozenset(
    {"na", "n/a", "nan", "null", "<na>", "?", "-", "--", "–", "—"}
    | {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!"}
)
"""Lower-case strings that denote a missing value, including spreadsheet error codes."""

_MISSING_MARKER_ARRAY = pa.array(sorted(MISSING_MARKERS))
_SPACES = " \u00a0\u202f"
_THOUSANDS_SEPARATORS = f"{_SPACES}'\u2019"
_AFFIX_PATTERN = f"^[{_SPACES}]+|[{_SPACES}]*[$€£¥%][{_SPACES}]*"
_NUMBER_TEMPLATE = (
    r"^[+-]?(?:(?:\d+|[1-9]\d{0,2}(?:[%s]\d{3})+)(?:[%s]\d*)?|[%s]\d+)(?:[eE][+-]?\d+)?$"
)
_POINT_NUMBER_PATTERN = _NUMBER_TEMPLATE % ("," + _THOUSANDS_SEPARATORS, ".", ".")
_COMMA_NUMBER_PATTERN = _NUMBER_TEMPLATE % ("." + _THOUSANDS_SEPARATORS, ",", ",")


class ParsedNumbers(NamedTuple):
    """Result of parsing columns as numbers. Both arrays have shape (columns, rows)."""

    values: np.ndarray
    """Parsed floats, with NaN for a missing or invalid cell."""
    invalid_mask: np.ndarray
    """Mask of the non-empty cells that are neither a finite number nor a missing-value marker."""


class AmbiguousDecimalMarkError(ValueError):
    """Error for a cell such as 1,234. `args` holds its column index and row index."""


def try_cast_to_floats(column: pa.Array) -> np.ndarray | None:
    """Cast `column` to float64, or return None if Arrow cannot cast every cell."""
    try:
        # A failing cast still scans the whole array, so try a short prefix first.
        column[:8].cast(pa.float64(), safe=False)
        return np.asarray(column.cast(pa.float64(), safe=False))
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        return None


def detect_decimal_mark(
    strings: pa.Array, column_count: int, default_mark: DecimalMark | None
) -> DecimalMark | None:
    """Return the decimal mark that the numeric columns use, or None if both marks occur.

    Args:
        strings: Cell texts in column-major order.
        column_count: Number of columns in `strings`.
        default_mark: Result if no cell determines the mark.
    """
    if default_mark == "." and not pc.any(pc.match_substring(strings, ",")).as_py():
        return "."
    strings = nullify_missing_markers(strings)
    _, point_mask, comma_mask = _match_number_patterns(strings, column_count)
    non_null_counts = _to_mask(strings.is_valid(), column_count).sum(1)
    is_numeric = (point_mask | comma_mask).sum(1) > non_null_counts / 2
    uses_point = (point_mask & ~comma_mask)[is_numeric].any()
    uses_comma = (comma_mask & ~point_mask)[is_numeric].any()
    if uses_point == uses_comma:
        return None if uses_point else default_mark
    return "." if uses_point else ","


def parse_numbers(strings: pa.Array, column_count: int, mark: DecimalMark | None) -> ParsedNumbers:
    """Parse `strings` as floats.

    Args:
        strings: Cell texts in column-major order.
        column_count: Number of columns in `strings`.
        mark: Decimal mark, or None to detect it per column.

    Raises:
        AmbiguousDecimalMarkError: If `mark` is None and a column's values do not determine it.
    """
    shape = (column_count, len(strings) // column_count)
    strings = nullify_missing_markers(strings)
    if mark == "." or not pc.any(pc.match_substring(strings, ".")).as_py():
        point_strings = pc.replace_substring(strings, ",", ".") if mark == "," else strings
        floats = try_cast_to_floats(point_strings)
        if floats is not None:
            return ParsedNumbers(floats.reshape(shape), np.zeros(shape, bool))

    stripped, point_mask, comma_mask = _match_number_patterns(strings, column_count)
    uses_point = (point_mask & ~comma_mask).any(1)
    uses_comma = (comma_mask & ~point_mask).any(1)
    if mark is None:
        has_mark = _to_mask(pc.match_substring_regex(stripped, "[.,]"), column_count)
        ambiguous_mask = point_mask & comma_mask & has_mark & (uses_point == uses_comma)[:, None]
        if ambiguous_mask.any():
            raise AmbiguousDecimalMarkError(*np.argwhere(ambiguous_mask)[0])
    prefers_point = uses_point[:, None] if mark is None else mark == "."
    has_decimal_comma = comma_mask & ~(point_mask & prefers_point)
    comma_converted = pc.replace_substring(pc.replace_substring(stripped, ".", ""), ",", ".")
    point_strings = pc.if_else(has_decimal_comma.ravel(), comma_converted, stripped)
    digits = pc.replace_substring_regex(point_strings, f"[,{_THOUSANDS_SEPARATORS}]|^\\+", "")
    number_mask = point_mask | comma_mask
    values = np.asarray(pc.if_else(number_mask.ravel(), digits, None).cast(pa.float64()))
    invalid_mask = _to_mask(strings.is_valid(), column_count) & ~number_mask
    return ParsedNumbers(values.reshape(shape), invalid_mask)


def nullify_missing_markers(strings: pa.Array) -> pa.Array:
    """Replace the `MISSING_MARKERS` in `strings` with null, ignoring case."""
    return pc.if_else(pc.is_in(pc.ascii_lower(strings), _MISSING_MARKER_ARRAY), None, strings)


def _to_mask(booleans: pa.Array, column_count: int) -> np.ndarray:
    return np.asarray(booleans.fill_null(False)).reshape(column_count, -1)


def _match_number_patterns(
    strings: pa.Array, column_count: int
) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Strip currency and percent signs from `strings`, and match the number patterns.

    Returns:
        The stripped strings, and masks of shape (columns, rows) of the cells that are valid
        numbers with a decimal point and with a decimal comma.
    """
    stripped = pc.replace_substring_regex(strings, _AFFIX_PATTERN, "")
    stripped = pc.replace_substring(stripped, "−", "-")
    point_mask = _to_mask(pc.match_substring_regex(stripped, _POINT_NUMBER_PATTERN), column_count)
    comma_mask = _to_mask(pc.match_substring_regex(stripped, _COMMA_NUMBER_PATTERN), column_count)
    return stripped, point_mask, comma_mask
