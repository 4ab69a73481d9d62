"""Detects dates such as 01.2020, which parse as numbers but sort incorrectly as numbers."""

import re
from collections.abc import Sequence
from typing import Literal, get_args

NumericLayout = Literal["month.year", "year.0month", "year.month", "monthyear", "year last"]

_YEAR = r"(?P<year>(?:19|20)\d\d)"
_MONTH = r"(?P<month>0?[1-9]|1[0-2])"
_PATTERNS: dict[NumericLayout, re.Pattern[str]] = {
    "month.year": re.compile(rf"{_MONTH}\.{_YEAR}"),
    "year.0month": re.compile(rf"{_YEAR}\.{_MONTH}"),
    "year.month": re.compile(rf"{_YEAR}\.{_MONTH}"),
    "monthyear": re.compile(rf"{_MONTH}{_YEAR}"),
    # The first two fields are the day and the month, in the order that `DateFormat.order` sets.
    "year last": re.compile(rf"(?P<day>[0-3]?\d)(?P<month>[0-3]\d){_YEAR}"),
}
_FRACTION_WIDTHS = {"month.year": 4, "year.0month": 2}
"""Digit counts for restoring the trailing zeros of floats: 1.202 is 01.2020, 2020.1 is 2020.10."""
_MIN_MONTH_COUNT = 3


def may_be_numeric_date(text: str) -> bool:
    return any(_match_layout(text, layout) for layout in _PATTERNS)


def find_numeric_layout(texts: Sequence[str]) -> NumericLayout | None:
    """Return the layout in which all the distinct `texts` are dates, if chance cannot explain it.

    Round amounts such as 12000, decimal years and rates such as 1.2020 match a pattern too.
    """
    for layout in get_args(NumericLayout):
        if not texts or not all(_match_layout(text, layout) for text in texts):
            continue
        matches = [match for text in texts if (match := _match_layout(text, layout))]
        months = {match.groupdict().get("day", "") + match["month"] for match in matches}
        if layout == "year.0month":
            is_unambiguous = len(months) >= _MIN_MONTH_COUNT
        elif layout == "year.month":
            is_unambiguous = not months.isdisjoint({"11", "12"}) and len(months) >= _MIN_MONTH_COUNT
        else:
            has_padded_month = layout == "month.year" and any(text[0] == "0" for text in texts)
            is_round = all(int(match["year"]) % 50 == 0 for match in matches)
            is_unambiguous = has_padded_month or (len(months) >= _MIN_MONTH_COUNT and not is_round)
        if is_unambiguous:
            return layout
    return None


def rewrite_numeric_date(text: str, layout: NumericLayout) -> str:
    """Return `text` with the separators that dateutil needs, or unchanged if not in `layout`."""
    if not (match := _match_layout(text, layout)):
        return text
    if layout == "year last":
        return f"{match['day']}/{match['month']}/{match['year']}"
    return f"{match['year']}-{int(match['month']):02}-01"


def _match_layout(text: str, layout: NumericLayout) -> re.Match[str] | None:
    integer, point, fraction = text.replace(",", ".").partition(".")
    if point:
        fraction = fraction.ljust(_FRACTION_WIDTHS.get(layout, 0), "0")
    match = _PATTERNS[layout].fullmatch(integer + point + fraction)
    if match and layout == "year last":
        min_field, max_field = sorted([int(match["day"]), int(match["month"])])
        return match if 1 <= min_field <= 12 and max_field <= 31 else None
    return match
