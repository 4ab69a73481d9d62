"""Dates and durations parse to the same values in every supported format."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pretrain_lightning import InputError
from pretrain_lightning.data.dialect import Dialect
from pretrain_lightning.data.settings import read_source
from pretrain_lightning.data.source import InputSpec

TIMES = pd.Series(pd.date_range("2020-05-01 00:07:09", periods=90, freq="1171min"))
ISO_TEXTS = TIMES.astype(str)
EPOCH_SECONDS = (TIMES - pd.Timestamp(0)).dt.total_seconds().to_numpy()
SECONDS_PER_DAY = 86_400
DURATIONS = TIMES - TIMES[3]


def read_time_column(values, **settings):
    frame = pd.DataFrame({"when": values, "x": np.sqrt(range(len(values)))})
    frame.to_csv("table.csv", index=False)
    return read_source({"name": "table", "path": Path("table.csv")} | settings)


def encode_times(train_values, values):
    """Fit a preprocessor on `train_values`, and return its network inputs for `values`."""
    inputs = read_time_column(train_values).inputs
    preprocessor = inputs.fit_preprocessor(np.arange(len(train_values)), InputSpec())
    return next(preprocessor.read_blocks(pd.DataFrame({"when": values, "x": 1}), Dialect())).inputs


@pytest.mark.parametrize(
    ("date_format", "resolution_seconds"),
    [
        pytest.param("%Y-%m-%dT%H:%M:%S.%f", 1, id="iso_8601"),
        pytest.param("%m/%d/%Y %I:%M:%S %p", 1, id="12_hour_clock"),
        pytest.param("%a, %d %b %Y %H:%M:%S GMT", 1, id="http_date"),
        pytest.param("%m/%d/%y %H:%M", 60, id="mdy_with_minutes"),
        pytest.param("%d.%m.%Y %H:%M", 60, id="dmy_with_minutes"),
        pytest.param("%Y:%m:%d %H:%M:%S", 1, id="exif"),
        pytest.param("%d/%b/%Y:%H:%M:%S +0000", 1, id="server_log"),
        pytest.param("%Y年%m月%d日", SECONDS_PER_DAY, id="cjk"),
        pytest.param("%Y%m%d", SECONDS_PER_DAY, id="compact"),
        pytest.param("%d-%b-%y", SECONDS_PER_DAY, id="month_name_two_digit_year"),
        pytest.param("%b %d %Y", SECONDS_PER_DAY, id="month_name_first"),
        pytest.param("%d %b %Y", SECONDS_PER_DAY, id="month_name_second"),
        pytest.param("%A, %B %d, %Y", SECONDS_PER_DAY, id="weekday_name"),
        pytest.param("%d/%m/%y", SECONDS_PER_DAY, id="dmy_slashes"),
        pytest.param("%d-%m-%y", SECONDS_PER_DAY, id="dmy_dashes"),
        pytest.param("%d.%m.%y", SECONDS_PER_DAY, id="dmy_points"),
        pytest.param("%Y/%m/%d", SECONDS_PER_DAY, id="ymd_slashes"),
    ],
)
def test_date_format_parses_to_epoch_seconds(date_format, resolution_seconds):
    source = read_time_column(TIMES.dt.strftime(date_format))
    assert "Dates: when" in source.notes
    expected = EPOCH_SECONDS // resolution_seconds * resolution_seconds
    assert source.inputs.numbers[:, 0].tolist() == expected.tolist()


def test_months_and_year_9999_parse_as_dates():
    seconds = read_time_column(["May 2020", "Jun 2020", "9999-12-31", "NA"]).inputs.numbers[:, 0]
    expected = np.array(["2020-05", "2020-06", "9999-12-31"], "datetime64[s]").astype(float)
    np.testing.assert_array_equal(seconds, [*expected, np.nan])


@pytest.mark.parametrize(
    "date_format", ["%y-%m-%d", "01/%m/%Y"], ids=["two_digit_year_first", "constant_day"]
)
def test_time_split_rejects_ambiguous_date_order(date_format):
    with pytest.raises(InputError, match="ambiguous date"):
        read_time_column(TIMES.dt.strftime(date_format), time="when")


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(["2.0.11", "2.1.10", "3.10.12"], id="versions_with_zero_field"),
        pytest.param(["1.2.10", "1.3.11"], id="versions_with_ambiguous_order"),
        pytest.param(["1.13.2", "1.14.0"], id="versions_with_one_digit_patch"),
        pytest.param(["May", "June"], id="month_names"),
        pytest.param(["P001", "P002"], id="prefixed_ids"),
        pytest.param(["1-2 days", "3-5 days"], id="day_ranges"),
        pytest.param(["1-50", "10-100"], id="number_ranges"),
        pytest.param(["12D", "14H"], id="seat_codes"),
        pytest.param(["5 m", "10 m"], id="metres"),
    ],
)
def test_time_like_strings_are_categorical(values):
    assert list(read_time_column(values * 10).inputs.categories) == ["when"]


def test_preprocessor_accepts_any_unambiguous_date_format():
    texts = ["2020-06-18", "18 Jun 2020", "18/06/2020", "6/18/2020", "June 18th, 2020"]
    inputs = encode_times(ISO_TEXTS, texts)
    assert (inputs == inputs[0]).all()


@pytest.mark.parametrize(
    "text", ["05/06/2020", "18 June", "14:30"], ids=["ambiguous_order", "no_year", "no_date"]
)
def test_preprocessor_rejects_ambiguous_date(text):
    with pytest.raises(InputError, match="ambiguous date"):
        encode_times(ISO_TEXTS, [text])


def test_preprocessor_applies_training_date_order():
    inputs = encode_times(TIMES.dt.strftime("%d/%m/%Y"), ["05/06/2020", "2020-06-05"])
    assert np.array_equal(inputs[0], inputs[1])


def test_single_time_zone_column_converts_utc_offsets():
    times = ("09:30-08", "09:30:00-08:00", "17:30Z", "23:00+0530")
    inputs = encode_times(ISO_TEXTS + "-08:00", [f"2020-06-01 {time}" for time in times])
    assert (inputs == inputs[0]).all()


def test_mixed_time_zone_column_keeps_local_times():
    source = read_time_column(ISO_TEXTS + np.resize(["+09:00", "-05"], len(ISO_TEXTS)))
    assert source.inputs.numbers[:, 0].tolist() == EPOCH_SECONDS.tolist()


@pytest.mark.parametrize(
    "texts",
    [DURATIONS.astype(str), [str(duration.to_pytimedelta()) for duration in DURATIONS[3:]]],
    ids=["pandas_format", "datetime_format"],
)
def test_duration_strings_parse_to_seconds(texts):
    expected = DURATIONS.dt.total_seconds()[-len(texts) :]
    assert read_time_column(texts).inputs.numbers[:, 0].tolist() == expected.tolist()


def test_duration_strings_encode_like_timedelta():
    texts = ["1 days 02:30:00", "26:30", "P1DT2H30M", "95400"]
    expected = encode_times(DURATIONS.astype(str), [pd.Timedelta(hours=26.5)])
    assert (encode_times(DURATIONS.astype(str), texts) == expected).all()


def test_12_hour_times_parse_to_seconds_since_midnight():
    source = read_time_column(["12:30 AM", "1:05:01 pm"])
    assert source.inputs.numbers[:, 0].tolist() == [1_800, 47_101]


def test_preprocessor_rejects_invalid_duration():
    with pytest.raises(InputError, match="'soon' is not a duration"):
        encode_times(DURATIONS.astype(str), ["soon"])
