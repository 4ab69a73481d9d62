"""Orders six-digit dates such as 310120, which also parse as numbers, chronologically."""

from datetime import datetime
from typing import get_args

import numpy as np
import pandas as pd

from pretrain_lightning.data.table.dates import DateOrder
from pretrain_lightning.errors import InputError
from pretrain_lightning.messages import Setting

_MAX_SPAN_YEARS = 20  # Days that are misread as years span three decades.
_MIN_COUNTER_DENSITY = 0.5  # Dates use at most 31 of 100 consecutive numbers.


def order_six_digit_dates(times: np.ndarray, name: str) -> np.ndarray:
    """Return floats in the chronological order of `times`, the numeric values of the column `name`.

    `times` is returned unless all values are ddmmyy, mmddyy or yymmdd dates. NaN is preserved.

    Raises:
        InputError: If the plausible date orders sort the values differently.
    """
    values = np.unique(times[~np.isnan(times)])
    if (
        len(values) < 2
        or values[0] < 0
        or not 10_100 <= values[-1] <= 999_999
        or (values % 1).any()
    ):
        return times
    is_counter = len(values) > _MIN_COUNTER_DENSITY * (np.ptp(values) + 1)
    is_year_month = values[0] > 190_000 and values[-1] < 210_000 and (values % 100 <= 12).all()
    candidates = [
        days for order in get_args(DateOrder) if (days := _parse_days(values, order)) is not None
    ]
    if is_counter or is_year_month or not candidates:
        return times
    plausible_candidates = [days for days in candidates if np.ptp(days) <= _MAX_SPAN_YEARS * 365.25]
    # Without a plausible date order, the values may also be ordinary numbers.
    candidates = plausible_candidates or [*candidates, values]
    if len({np.argsort(days).tobytes() for days in candidates}) > 1:
        raise InputError(
            t"{Setting('data.time', name)} has values such as {values[0]:06.0f} and "
            t"{values[-1]:06.0f}, whose order of day, month and year is ambiguous.",
            "Write dates as 2024-01-31.",
        )
    return np.interp(times, values, candidates[0])


def _parse_days(values: np.ndarray, order: DateOrder) -> np.ndarray | None:
    """Return `values` as days since 1970, or None if any is not a date in `order`."""
    digits = values.astype(int)
    fields = dict(zip(order, [digits // 10_000, digits // 100 % 100, digits % 100], strict=True))
    # The century begins after the longest gap between the two-digit years.
    distinct_years = np.unique(fields["y"])
    first_year = distinct_years[np.diff(distinct_years, prepend=distinct_years[-1] - 100).argmax()]
    years = 2000 + first_year + (fields["y"] - first_year) % 100
    if years.max() >= 2100:
        years -= 100
    components = pd.DataFrame({"year": years, "month": fields["m"], "day": fields["d"]})
    dates = pd.to_datetime(components, errors="coerce")
    if dates.isna().any():
        return None
    return (dates - datetime(1970, 1, 1)).dt.days.to_numpy(float)
