"""Conversion of polars, pyarrow and other data frames to pandas."""

from typing import Any

import narwhals
import pandas as pd


def as_pandas(data: Any) -> Any:
    """Convert a data frame or series to pandas, with its names. Return other `data` unchanged."""
    if isinstance(data, pd.DataFrame | pd.Series):
        return data
    wrapped = narwhals.from_native(data, pass_through=True, allow_series=True)
    wrapped = wrapped.collect() if isinstance(wrapped, narwhals.LazyFrame) else wrapped
    return (
        wrapped.to_pandas() if isinstance(wrapped, narwhals.DataFrame | narwhals.Series) else data
    )
