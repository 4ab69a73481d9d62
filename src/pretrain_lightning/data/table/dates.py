"""Parses date columns as seconds since the Unix epoch, and computes calendar features."""

import re
from contextlib import suppress
from datetime import datetime
from functools import cache, lru_cache
from itertools import compress
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser
from pydantic import BaseModel

from pretrain_lightning.data.table.cells import Cells
from pretrain_lightning.data.table.numerals import MISSING_MARKERS, nullify_missing_markers
from pretrain_lightning.data.table.numeric_dates import (
    NumericLayout,
    find_numeric_layout,
    may_be_numeric_date,
    rewrite_numeric_date,
)

CALENDAR_FEATURES = ("hour", "weekday", "day of the year")

DateOrder = Literal["dmy", "mdy", "ymd"]

_SECONDS_PER_HOUR = 3_600.0
_SECONDS_PER_DAY = 86_400.0
_DAYS_PER_YEAR = 365.2425
_UNIX_EPOCH = datetime(1970, 1, 1)
_DEFAULT_DATETIME = datetime(4, 1, 1)  # Supplies absent fields. The year 4 is a sentinel.
_INVALID_DATE = (np.nan, np.nan)
_HEAD_ROW_COUNT = 8
_POSIX_MAX_YEAR = 2068
_MAX_FUTURE_YEARS = 10  # The median of a column's two-digit years is at most this far ahead.
_MIN_GAP_YEARS = 10  # A gap in two-digit years that is this much longer separates centuries.
_THREE_FIELD_PATTERN = re.compile(r"(?<![\d:])(\d\d?)([-/. ])(\d\d?)\2(\d{4}|\d\d?)(?![\d:])")
_MINUTES_SECONDS_PATTERN = r":(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:[.,]\d+)?))?"
# Regex substitutions for formats that dateutil rejects: EXIF, Chinese, Japanese and server logs.
_FORMAT_SUBSTITUTIONS = {
    r"^(\d{4})[:年](\d\d?)[:月](\d\d?)日?": r"\1-\2-\3",
    r"(/\d{4}):": r"\1 ",
}


class DateFormat(BaseModel):
    """Parameters that disambiguate the dates of one column."""

    order: DateOrder | None = None
    """Field order of a date such as 01/02/03. With None, only unambiguous dates are accepted."""
    utc_offset: float | None = None
    """UTC offset in seconds to which all dates are converted, or None to keep local times."""
    max_year: int = _POSIX_MAX_YEAR
    """Last year of the 100-year window to which two-digit years are mapped."""
    numeric_layout: NumericLayout | None = None
    """Layout of dates that also parse as numbers, such as 01.2020."""


class _FixedCenturyParserInfo(parser.parserinfo):
    def __init__(self, max_year: int) -> None:
        super().__init__()
        self.max_year = max_year

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """Expand `year` by `max_year`. dateutil's rule would make predictions date-dependent."""
        return year if year > 99 or century_specified else _expand_year(year, self.max_year)


@cache
def _get_parser(max_year: int) -> parser.parser:
    return parser.parser(_FixedCenturyParserInfo(max_year))


def _expand_year(year: Any, max_year: int) -> Any:
    """Return the latest year up to `max_year` with the last two digits of `year` (or an array)."""
    return max_year - (max_year - year) % 100


def choose_max_year(years: np.ndarray, is_abbreviated: np.ndarray, current_year: int) -> int:
    """Return `DateFormat.max_year` for a column.

    Two-digit years form one range, which ends by `current_year` unless it clearly extends past it.

    Args:
        years: Years of the column's distinct dates.
        is_abbreviated: Mask of the `years` that have two digits, and so an unknown century.
        current_year: Year of the current date.
    """
    if is_abbreviated.any():
        short_years = _expand_year(years[is_abbreviated], current_year)
        distinct_years = np.unique(short_years)
        gaps = np.diff(distinct_years, append=distinct_years[0] + 100)
        if gaps.max() >= gaps[-1] + _MIN_GAP_YEARS:
            short_years = _expand_year(short_years, distinct_years[gaps.argmax()])
        median = int(np.median(short_years))
        years = short_years + _expand_year(median, current_year + _MAX_FUTURE_YEARS) - median
    first_year = int(years.min())
    last_year = int(years.max())
    # New rows may lie outside the range, so the window is centred on it or reaches `current_year`.
    centred_max_year = (first_year + last_year) // 2 + 50
    return max(last_year, min(first_year + 99, max(centred_max_year, current_year)))


def compute_calendar_features(seconds: Any) -> list[Any]:
    """Return the `CALENDAR_FEATURES` of `seconds` since the Unix epoch.

    Only arithmetic operators are used, so arrays, tensors and graph export are all supported.
    """
    days = seconds // _SECONDS_PER_DAY
    hours = seconds % _SECONDS_PER_DAY / _SECONDS_PER_HOUR
    return [hours, (days + 3) % 7, days % _DAYS_PER_YEAR]


def is_date(text: str) -> bool:
    """Return whether `text` is a date with at least three fields, or a month such as 2024-01.

    The field count is checked because dateutil also accepts a range such as 10-50.
    """
    for pattern, replacement in _FORMAT_SUBSTITUTIONS.items():
        text = re.sub(pattern, replacement, text)
    fields = re.findall(r"\d+|[A-Za-z]{3,}", text)
    may_be_month = any(re.fullmatch(r"(19|20)\d\d", field) for field in fields) and "." not in text
    min_field_count = 2 if may_be_month else 3
    return len(fields) >= min_field_count and any(
        _parse_with_order(text, order) != _INVALID_DATE for order in get_args(DateOrder)
    )


def find_column_layout(cells: Cells, name: str) -> NumericLayout | None:
    """Return the layout of the column `name` if all its numerals are dates, such as 01.2020."""
    # The first cells reject most columns before the entire column is converted to strings.
    head_values = cells.columns[name][:_HEAD_ROW_COUNT].drop_null().to_pylist()
    head_texts = (
        text.removesuffix(".0")
        for text in map(str, head_values)
        if text.lower() not in MISSING_MARKERS
    )
    if not all(map(may_be_numeric_date, head_texts)):
        return None
    texts = nullify_missing_markers(cells.get_string_array(name))
    return find_numeric_layout(texts.drop_null().unique().to_pylist())


def infer_date_format(cells: Cells, name: str) -> DateFormat | None:
    """Return the format of the column `name`, or None if no single field order fits best."""
    layout = find_column_layout(cells, name)
    texts = _get_date_strings(cells, name, layout).drop_null()
    hour_texts = _truncate_to_hours(texts).unique().to_pylist()
    orders = get_args(DateOrder) if any(map(_THREE_FIELD_PATTERN.search, hour_texts)) else [None]
    parsed_by_order = {
        order: np.array([_parse_date(text, order) for text in hour_texts]) for order in orders
    }
    valid_counts = {
        order: np.isfinite(parsed[..., :1]).sum() for order, parsed in parsed_by_order.items()
    }
    candidates = {
        order: parsed
        for order, parsed in parsed_by_order.items()
        if valid_counts[order] == max(valid_counts.values()) > 0
    }
    if len(candidates) > 1 and "ymd" in candidates:
        has_dashes = "-" in hour_texts[0][:3]
        if _is_year_first_implausible(candidates, has_dashes=has_dashes):
            del candidates["ymd"]
    if len({parsed.tobytes() for parsed in candidates.values()}) != 1:
        return None
    order, parsed = next(iter(candidates.items()))
    offsets = parsed[np.isfinite(parsed[:, 1]), 1]
    is_single_zone = len(offsets) == valid_counts[order] and np.ptp(offsets) <= _SECONDS_PER_HOUR
    is_valid = np.isfinite(parsed[:, 0])
    years = parsed[is_valid, 0].astype("datetime64[s]").astype("datetime64[Y]").astype(int) + 1970
    year_text_pairs = zip(years, compress(hour_texts, is_valid), strict=True)
    is_abbreviated = np.array([str(year) not in text for year, text in year_text_pairs])
    return DateFormat(
        order=order,
        utc_offset=offsets.min() if is_single_zone else None,
        max_year=choose_max_year(years, is_abbreviated, datetime.now().year),
        numeric_layout=layout,
    )


def read_times(cells: Cells, name: str, *, is_numeric: bool) -> np.ndarray:
    """Return chronological sort keys for the column `name`, with NaN for empty cells."""
    if is_numeric and not find_column_layout(cells, name):
        texts = cells.get_string_array(name)
        is_padded = pc.match_substring_regex(texts, r"^0\d[.,]\d+$").fill_null(False)
        if pc.any(is_padded).as_py():  # 01.20 may be a month and a year, or a day and a month.
            problem = "is an ambiguous time. Write dates as 2024-01-31, or remove leading zeros."
            raise cells.make_cell_error(name, int(np.argmax(is_padded)), problem)
        return cells.require_numbers([name])[0]
    date_format = infer_date_format(cells, name)
    if date_format is None:
        date_format = DateFormat(numeric_layout=find_column_layout(cells, name))
    return read_dates(cells, name, date_format.model_copy(update={"utc_offset": 0}))


def read_dates(cells: Cells, name: str, date_format: DateFormat) -> np.ndarray:
    """Return the column `name` as seconds since the Unix epoch, with NaN for empty cells.

    Times are converted to `date_format.utc_offset`. If that is None, they remain local times.
    """
    texts = _get_date_strings(cells, name, date_format.numeric_layout)
    # dateutil is slow, so it parses each distinct hour once. Minutes and seconds are added below.
    hours = _truncate_to_hours(texts).dictionary_encode()
    parsed_hours = [
        _parse_date(text, date_format.order, date_format.max_year)
        for text in hours.dictionary.to_pylist()
    ]
    lookup_table = np.array([*parsed_hours, _INVALID_DATE])
    local_seconds, offsets = lookup_table[hours.indices.fill_null(-1).to_numpy()].T
    invalid_mask = np.isnan(local_seconds) & np.asarray(texts.is_valid())
    if invalid_mask.any():
        problem = "is an invalid or ambiguous date. Write dates as 2024-01-31."
        raise cells.make_cell_error(name, invalid_mask.argmax(), problem)
    minutes_and_seconds = pc.extract_regex(texts, _MINUTES_SECONDS_PATTERN)
    for seconds_per_unit, digits in zip((60, 1), minutes_and_seconds.flatten(), strict=True):
        padded_digits = pc.utf8_lpad(pc.replace_substring(digits.fill_null(""), ",", "."), 1, "0")
        values = np.asarray(padded_digits.cast(pa.float64()))
        local_seconds = local_seconds + seconds_per_unit * values
    if date_format.utc_offset is None:
        return local_seconds
    return local_seconds + np.nan_to_num(date_format.utc_offset - offsets)


def _get_date_strings(cells: Cells, name: str, layout: NumericLayout | None) -> pa.Array:
    """Return the column `name`, rewritten to formats that dateutil accepts."""
    texts = nullify_missing_markers(cells.get_string_array(name))
    if layout:
        encoded = texts.dictionary_encode()
        dates = [rewrite_numeric_date(text, layout) for text in encoded.dictionary.to_pylist()]
        texts = pa.array(dates, pa.string()).take(encoded.indices)
    for pattern, replacement in _FORMAT_SUBSTITUTIONS.items():
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def _truncate_to_hours(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(texts, _MINUTES_SECONDS_PATTERN, ":00", max_replacements=1)


def _is_year_first_implausible(parsed_by_order: dict[Any, np.ndarray], *, has_dashes: bool) -> bool:
    """Return whether the order "ymd" gives a longer time span than every other order.

    Days that are misparsed as years span three decades. Dashes often indicate "ymd", so with
    `has_dashes` the span must also exceed 20 years.
    """
    spans = {
        order: np.nanmax(parsed[:, 0]) - np.nanmin(parsed[:, 0])
        for order, parsed in parsed_by_order.items()
    }
    min_span = 20 * _DAYS_PER_YEAR * _SECONDS_PER_DAY if has_dashes else 0.0
    year_first_span = spans.pop("ymd")
    return year_first_span > max(*spans.values(), min_span)


@lru_cache(maxsize=1 << 16)
def _parse_date(
    text: str, order: DateOrder | None, max_year: int = _POSIX_MAX_YEAR
) -> tuple[float, float]:
    """Return the local time and the UTC offset of `text` in seconds, with NaN where unknown."""
    with suppress(ValueError):
        return _to_seconds(datetime.fromisoformat(text))
    is_order_unknown = not order and _THREE_FIELD_PATTERN.search(text)
    orders = get_args(DateOrder) if is_order_unknown else [order or "ymd"]
    results = {_parse_with_order(text, candidate, max_year) for candidate in orders}
    results -= {_INVALID_DATE}
    return results.pop() if len(results) == 1 else _INVALID_DATE


def _parse_with_order(
    text: str, order: DateOrder, max_year: int = _POSIX_MAX_YEAR
) -> tuple[float, float]:
    date_parser = _get_parser(max_year)
    # dateutil swaps an out-of-range day and month, so the fields are passed in ISO order.
    if match := _THREE_FIELD_PATTERN.search(text):
        fields = dict(zip(order, match.group(1, 3, 4), strict=True))
        if len(fields["y"]) < 2 or len(fields["d"]) > 2:
            return _INVALID_DATE
        year = date_parser.info.convertyear(int(fields["y"]), len(fields["y"]) == 4)
        text = text.replace(match[0], f"{year:04}-{fields['m']}-{fields['d']}", 1)
    try:
        # A time zone abbreviation is ambiguous, so only a numeric offset is used.
        time = date_parser.parse(text, _DEFAULT_DATETIME, tzinfos=lambda _, offset: offset)
        return _INVALID_DATE if time.year == _DEFAULT_DATETIME.year else _to_seconds(time)
    except ValueError, ArithmeticError:
        return _INVALID_DATE


def _to_seconds(time: datetime) -> tuple[float, float]:
    offset = time.utcoffset()
    local_seconds = (time.replace(tzinfo=None) - _UNIX_EPOCH).total_seconds()
    return local_seconds, np.nan if offset is None else offset.total_seconds()
