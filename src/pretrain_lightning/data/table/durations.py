"""Parses durations and times of day, such as `2 days 03:00:00`, `PT5M` or `14:30`, as seconds."""

import numpy as np
import pandas as pd

from pretrain_lightning.data.table.cells import Cells

# Stricter than pandas, which also accepts P001 and "3-5 days".
_DURATION_PATTERN = (
    r"-?(?:\d+(?:\.\d+)? ?(?:(?i:days?|hours?|hrs?|min(?:ute)?s?|sec(?:ond)?s?)|ms|[dhms]),? ?)*"
    r"(?:\+?\d+:\d\d(?::\d\d(?:\.\d+)?)?)?|-?P(?:\d+[WD])*(?:T(?:[\d.]+[HMS])+)?"
)
_HOURS_MINUTES_PATTERN = r"^(-?\d+:\d\d)$"


def compute_duration_fraction(texts: list[str]) -> float:
    """Return the fraction of `texts` that parse as durations, or 0 if their unit is ambiguous."""
    series = pd.Series(texts, dtype=object)
    has_two_fields = series.str.match(_HOURS_MINUTES_PATTERN)
    has_three_fields = series.str.contains(r":\d\d:")
    if has_two_fields.any() and has_three_fields.any():
        return 0.0  # In a column with 1:02:03, 4:13 may be hh:mm or mm:ss.
    if series.str.fullmatch(r"[\d. ]+m").all():
        return 0.0  # Without other units, "m" may be metres.
    return np.isfinite(_parse_durations(series)).mean()


def read_durations(cells: Cells, name: str) -> np.ndarray:
    """Return the column `name` in seconds. Unitless numbers are seconds, as in `Cells.columns`."""
    (seconds,), (text_mask,) = cells.parse_numbers([name])
    if text_mask.any():
        codes, texts = cells.factorize_column(name)
        seconds[text_mask] = _parse_durations(pd.Series(texts, dtype=object))[codes[text_mask]]
    invalid_mask = text_mask & np.isnan(seconds)
    if invalid_mask.any():
        problem = "is not a duration. Write durations as 26:30:00."
        raise cells.make_cell_error(name, invalid_mask.argmax(), problem)
    return seconds


def _parse_durations(texts: pd.Series) -> np.ndarray:
    """Return `texts` in seconds, with NaN for an invalid text."""
    texts = texts.str.replace(r"\s+", " ", regex=True)
    valid_texts = texts.where(texts.str.fullmatch(_DURATION_PATTERN), "")
    valid_texts = valid_texts.str.replace(_HOURS_MINUTES_PATTERN, r"\1:00", regex=True)
    total_seconds = pd.to_timedelta(valid_texts, errors="coerce").dt.total_seconds()
    # 12-hour times are parsed separately, since pandas ignores AM and PM.
    fields = texts.str.extract(r"(?i)^(\d\d?):(\d\d)(?::(\d\d))? ?([ap])m$")
    hours, minutes, seconds = fields[[0, 1, 2]].astype(float).fillna(0).to_numpy().T
    meridiem = fields[3]
    hours = hours % 12 + 12 * meridiem.isin(["p", "P"])
    return np.where(meridiem.notna(), 3_600 * hours + 60 * minutes + seconds, total_seconds)
