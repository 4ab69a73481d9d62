"""The time to read CSV files, relative to `pandas.read_csv`.

python benchmarks/reading.py
"""

import tempfile
import timeit
from pathlib import Path

import numpy as np
import pandas as pd

from pretrain_lightning.data.dialect import Dialect
from pretrain_lightning.data.settings import read_source
from pretrain_lightning.data.source import InputSpec

# The row count and the numeric column count. Two categorical columns are added.
TABLE_SHAPES = {
    "60 × 10,000": (60, 9_998),
    "1,000 × 2,000": (1_000, 1_998),
    "1,000,000 × 12": (10**6, 10),
}
CSV_FORMATS = {"plain": {}, "`;`, decimal commas, `NA`": {"sep": ";", "decimal": ","}}


def measure_seconds(function):
    return min(timeit.repeat(function, number=1, repeat=2))


def write_table(path, row_count, column_count, csv_options):
    """Write a random table. With non-default `csv_options`, 2% of the numbers are missing."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(row_count, column_count)).round(4)).add_prefix("x")
    if csv_options:
        table = table.mask(rng.random(table.shape) < 0.02)
    categorical_columns = {
        name: rng.choice(["red", "green", "blue"], row_count) for name in ("colour", "y")
    }
    table.assign(**categorical_columns).to_csv(path, index=False, na_rep="NA", **csv_options)


def benchmark_table(path, row_count, csv_options):
    """Return the formatted time of pandas, and our relative times for training and prediction."""
    settings = {"name": "table", "path": path, "target": "y"}
    preprocessor = read_source(settings).inputs.fit_preprocessor(np.arange(row_count), InputSpec())
    pandas_seconds = measure_seconds(lambda: pd.read_csv(path, **csv_options))
    train_seconds = measure_seconds(lambda: read_source(settings))
    predict_seconds = measure_seconds(lambda: all(preprocessor.read_blocks(path, Dialect())))
    return [
        f"{pandas_seconds:.2f} s",
        f"{train_seconds / pandas_seconds:.1f}×",
        f"{predict_seconds / pandas_seconds:.1f}×",
    ]


def main():
    print("| Table | Saved as | pandas | Our time, to train | to predict |\n|:--|:--|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        for shape_name, (row_count, column_count) in TABLE_SHAPES.items():
            for format_name, csv_options in CSV_FORMATS.items():
                write_table(path, row_count, column_count, csv_options)
                cells = benchmark_table(path, row_count, csv_options)
                print("|", " | ".join([shape_name, format_name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
