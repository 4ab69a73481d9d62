"""Intervals, two-digit years, numeric dates, and integer column names."""

from datetime import datetime

import numpy as np
import pandas as pd
import pytest

from pretrain_lightning import InputError, PretrainedClassifier, load
from pretrain_lightning.data.settings import read_source
from pretrain_lightning.data.table.cells import Cells
from pretrain_lightning.data.table.dates import (
    DateFormat,
    choose_max_year,
    infer_date_format,
    read_dates,
)
from pretrain_lightning.data.table.roles import infer_roles

MONTHS = pd.date_range("2019-01-01", periods=36, freq="MS")


def make_cells(values):
    return Cells.from_frame(pd.DataFrame({"column": values}))


def parse_dates(values, date_format):
    return read_dates(make_cells(values), "column", date_format).astype("datetime64[s]").tolist()


def get_role(values):
    return infer_roles(make_cells(values), ["column"], use_all=False)[0]["column"]


@pytest.mark.parametrize("is_right_closed", [True, False], ids=["right_closed", "left_closed"])
def test_intervals_are_read_as_string_categories(is_right_closed):
    edges = [1990, 2000, 2010, 2020]
    bins = pd.Series(pd.cut([1995, 2005, 2015] * 10, edges, right=is_right_closed))
    pd.DataFrame({"column": pd.arrays.IntervalArray(bins)}).to_parquet("table.parquet")
    expected = list(map(str, bins))
    for values in (bins, bins.astype(object), pd.arrays.IntervalArray(bins)):
        assert make_cells(values).get_strings("column") == expected
        assert get_role(values) == "category"
    source = read_source({"name": "table", "path": "table.parquet"})
    assert source.inputs.categories["column"] == expected[:3]


@pytest.mark.parametrize(
    ("first_year", "last_year"),
    [
        (1940, 1999),
        (1930, 1950),
        (1960, 2005),
        (1928, 2027),
        (1920, 1999),
        (2023, 2035),
        (2028, 2036),
    ],
    ids=[
        "spans_posix_pivot",
        "before_posix_pivot",
        "spans_2000",
        "full_century",
        "starts_over_100_years_ago",
        "spans_present",
        "future_only",
    ],
)
def test_century_window_contains_all_two_digit_years(first_year, last_year):
    years = np.arange(first_year, last_year + 1)
    max_year = choose_max_year(years % 100 + 2000, np.ones(len(years), bool), current_year=2027)
    assert max_year - 99 <= first_year <= last_year <= max_year


@pytest.mark.parametrize(
    "pattern",
    ["%d/%m/%y", "%m-%d-%y", "%d-%b-%y", "%d.%m.%y %H:%M"],
    ids=["dmy", "mdy", "month_name", "with_time"],
)
def test_two_and_four_digit_birth_years_parse_identically(pattern):
    dates = pd.date_range("1940-01-13", "1999-12-31", periods=50).floor("D")
    two_digit_texts = dates.strftime(pattern)
    four_digit_texts = dates.strftime(pattern.replace("%y", "%Y"))
    for training_texts in (two_digit_texts, four_digit_texts):
        date_format = infer_date_format(make_cells(training_texts), "column")
        assert parse_dates(two_digit_texts, date_format) == dates.tolist()
        assert parse_dates(four_digit_texts, date_format) == dates.tolist()


def test_stored_format_without_max_year_uses_posix_pivot():
    date_format = DateFormat.model_validate({"order": "dmy", "utc_offset": None})
    assert parse_dates(["13/01/68", "13/01/69"], date_format) == [
        datetime(2068, 1, 13),
        datetime(1969, 1, 13),
    ]


@pytest.mark.parametrize(
    "values",
    [
        MONTHS.strftime("%m.%Y"),
        MONTHS.strftime("%m.%Y").astype(float),
        MONTHS.strftime("%-m.%Y"),
        MONTHS.strftime("%Y.%m").astype(float),
        MONTHS.strftime("%Y.%-m"),
        MONTHS.strftime("%m%Y"),
        MONTHS.strftime("%m%Y").astype(int),
        MONTHS.strftime("%m/%Y"),
        MONTHS.strftime("%m-%Y"),
        MONTHS.strftime("15%m%Y"),
        MONTHS.strftime("%m15%Y").astype(int),
    ],
    ids=[
        "mm.yyyy",
        "mm.yyyy_float",
        "m.yyyy",
        "yyyy.mm_float",
        "yyyy.m",
        "mmyyyy",
        "mmyyyy_integer",
        "mm/yyyy",
        "mm-yyyy",
        "ddmmyyyy",
        "mmddyyyy_integer",
    ],
)
def test_numeric_dates_are_ordered_chronologically(values):
    assert get_role(values) == "date"
    pd.DataFrame({"when": values, "x": np.sin(range(36))}).to_csv("table.csv", index=False)
    times = read_source({"name": "table", "path": "table.csv", "time": "when"}).times
    assert times.astype("datetime64[s]").astype("datetime64[M]").tolist() == MONTHS.date.tolist()


@pytest.mark.parametrize(
    "values",
    [[1.2020, 1.1995, 1.2034], [12000, 22000, 32000], [1.2, 2.2, 3.2], [2020.1, 2020.2, 2020.3]],
    ids=["exchange_rates", "round_amounts", "one_decimal", "decimal_years"],
)
def test_numbers_matching_date_pattern_have_number_role(values):
    assert get_role(values * 10) == "number"


@pytest.mark.parametrize("pattern", ["%m.%y", "01%m%Y"], ids=["month_or_day_first", "constant_day"])
def test_ambiguous_time_column_is_rejected(pattern):
    table = pd.DataFrame({"when": MONTHS.strftime(pattern), "x": np.sin(range(36))})
    table.to_csv("table.csv", index=False)
    with pytest.raises(InputError, match=r"ambiguous (time|date)"):
        read_source({"name": "table", "path": "table.csv", "time": "when"})


def test_integer_column_names_are_not_positions():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)), columns=[2, 0, 1])
    classifier = PretrainedClassifier("none", hidden=[4], epochs=2, finetune={"blend": False})
    expected = classifier.fit(frame, frame[2] > 0).predict_proba(frame)
    assert expected.std(0).min() > 0
    for inputs in (frame.to_numpy(), frame.to_numpy().tolist(), frame[[0, 1, 2]]):
        np.testing.assert_array_equal(classifier.predict_proba(inputs), expected)
    classifier.save("model")
    predictions = load("model").predict(frame.to_numpy())
    np.testing.assert_allclose(predictions.iloc[:, 1:], expected, atol=1e-6)

    classifier.fit(frame.to_numpy(), frame[2] > 0)
    np.testing.assert_array_equal(*map(classifier.predict_proba, (frame, frame.to_numpy())))

    frame.insert(0, 3, 1.0)
    with pytest.warns(UserWarning, match="constant"):
        classifier.fit(frame, frame[2] > 0)
    np.testing.assert_array_equal(*map(classifier.predict_proba, (frame, frame.to_numpy())))


def test_label_file_uses_numeric_date_layout_of_pool():
    pd.DataFrame({"when": MONTHS.strftime("%-m%Y"), "x": np.sin(range(36))}).to_csv(
        "pool.csv", index=False
    )
    labels = pd.DataFrame({"when": [42022, 12023, 42023], "x": [2, 3, 4], "y": list("aba")})
    labels.to_csv("labels.csv", index=False)
    settings = {"name": "table", "path": "labels.csv", "unlabelled": "pool.csv", "target": "y"}
    dates = read_source(settings).inputs.to_float_columns()["when"][:3].astype("datetime64[s]")
    assert dates.tolist() == [datetime(2022, 4, 1), datetime(2023, 1, 1), datetime(2023, 4, 1)]
