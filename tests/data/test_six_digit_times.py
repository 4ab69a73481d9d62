"""Six-digit dates in data.time sort chronologically, and other numbers sort numerically."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pretrain_lightning import InputError
from pretrain_lightning.data.settings import read_source


def read_times(cells):
    pd.DataFrame({"when": cells, "x": np.sqrt(range(len(cells)))}).to_csv("t.csv", index=False)
    return read_source({"name": "table", "path": Path("t.csv"), "time": "when"}).times


@pytest.mark.parametrize(
    "date_format", ["%d%m%y", "%m%d%y", "%y%m%d"], ids=["day_first", "month_first", "year_first"]
)
@pytest.mark.parametrize(
    "start", ["1999-10-01", "2011-11-20"], ids=["across_century", "across_year"]
)
@pytest.mark.parametrize("cell_type", [str, int], ids=["text", "integer"])
def test_dates_sort_chronologically(date_format, start, cell_type):
    dates = pd.date_range(start, periods=90, freq="5D")
    assert (np.diff(read_times(dates.strftime(date_format).map(cell_type))) > 0).all()


@pytest.mark.parametrize(
    "numbers",
    [
        list(range(41_090, 41_130)),
        list(range(100_000, 900_000, 7_919)),
        [year * 100 + month for year in (2010, 2011, 2012) for month in range(1, 13)],
    ],
    ids=["five_digit_counter", "six_digit_counter", "year_month"],
)
def test_non_date_numbers_are_unchanged(numbers):
    assert read_times(numbers).tolist() == numbers


def test_ambiguous_order_is_rejected():
    with pytest.raises(InputError, match="ambiguous"):
        read_times([f"{day:02}{month:02}21" for month in range(1, 7) for day in range(1, 7)])
