"""Encodes table columns as network inputs, identically for training and inference."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from pydantic import Field

from pretrain_lightning.data.dialect import Dialect
from pretrain_lightning.data.rows import iterate_slices
from pretrain_lightning.data.scaling import Scaling
from pretrain_lightning.data.source import (
    MAX_INPUT_COUNT,
    InputBlock,
    InputSpec,
    Preprocessor,
    hash_feature_blocks,
)
from pretrain_lightning.data.table.categories import CategoricalColumn, normalize_category
from pretrain_lightning.data.table.cells import Cells, add_boolean_aliases, normalize_column_name
from pretrain_lightning.data.table.dates import (
    CALENDAR_FEATURES,
    DateFormat,
    compute_calendar_features,
    read_dates,
)
from pretrain_lightning.data.table.durations import read_durations
from pretrain_lightning.data.table.embedding import PiecewiseLinearEmbedding
from pretrain_lightning.data.table.files import read_inference_blocks
from pretrain_lightning.data.table.numerals import MISSING_MARKERS, nullify_missing_markers
from pretrain_lightning.errors import InputError, format_list

MAX_CATEGORY_COUNT = 1_000
RARE_CATEGORY = "(rare)"
"""Category into which the least frequent ones are merged above `MAX_CATEGORY_COUNT`."""

_SAMPLED_ROW_COUNT = 20_000


class TablePreprocessor(Preprocessor):
    """Encoder of a row as scaled numbers, one-hot categories and a numeric embedding, in order.

    Dates and durations are numbers in seconds, and each date appends its calendar features to the
    numbers. An unknown category is all zeros, unless its column has `RARE_CATEGORY`.
    """

    kind: Literal["table"] = "table"
    columns: list[str]
    """Names of all input columns, in the order of the training file."""
    categories: dict[str, list[str]]
    """Normalised categories of each categorical column, in one-hot order."""
    scaling: Scaling
    embedding: PiecewiseLinearEmbedding = PiecewiseLinearEmbedding()
    dates: dict[str, DateFormat] = Field(default_factory=dict)
    durations: list[str] = Field(default_factory=list)
    spellings: dict[str, list[str]] = Field(default_factory=dict)
    """Original spellings of each column's categories, for the lookup in an exported graph."""
    percent: bool = True
    """Whether a workbook cell that displays 57% is 57. Format 1 models were trained on 0.57."""

    @cached_property
    def numeric_columns(self) -> list[str]:
        return [name for name in self.columns if name not in self.categories]

    @cached_property
    def scaled_width(self) -> int:
        return len(self.numeric_columns) + len(CALENDAR_FEATURES) * len(self.dates)

    @cached_property
    def one_hot_width(self) -> int:
        return sum(map(len, self.categories.values()))

    @property
    def input_shape(self) -> list[int]:
        return [self.scaled_width + self.one_hot_width + len(self.embedding.source_columns)]

    @property
    def input_columns(self) -> list[int]:
        category_counts = list(map(len, self.categories.values()))
        categorical_indices = self.scaled_width + np.arange(len(category_counts))
        one_hot_columns = np.repeat(categorical_indices, category_counts).tolist()
        return [*range(self.scaled_width), *one_hot_columns, *self.embedding.source_columns]

    @property
    def required_columns(self) -> list[str]:
        return self.columns

    @property
    def units(self) -> str:
        return self.scaling.units

    def get_input_scaling(self) -> Scaling:
        return self.scaling.pad_to_width(self.scaled_width, self.scaled_width + self.one_hot_width)

    def describe_inputs(self) -> str:
        one_hot_names = [
            f"{name}={category}"
            for name, categories in self.categories.items()
            for category in categories
        ]
        feature_names = format_list([*self.numeric_columns, *one_hot_names], self.width)
        return f"values in the data's own units: {feature_names}"

    def encode(self, numbers: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Return float32 network inputs of shape (rows, `width`).

        Args:
            numbers: Unscaled values of shape (rows, numeric columns), with NaN where missing.
            codes: Indices into `categories`, or −1, of shape (rows, categorical columns).
        """
        inputs = np.zeros((len(numbers), self.width), np.float32)
        numbers = self.append_calendar_features(numbers)
        scaled_numbers = self.scaling.transform(numbers)
        inputs[:, : self.scaled_width] = scaled_numbers
        if self.embedding.source_columns:
            embedded = self.embedding.transform(
                torch.from_numpy(scaled_numbers), torch.from_numpy(np.isnan(numbers))
            )
            inputs[:, self.scaled_width + self.one_hot_width :] = embedded.numpy()
        offsets = np.cumsum([self.scaled_width, *map(len, self.categories.values())])
        row_indices, column_indices = np.nonzero(codes >= 0)
        inputs[row_indices, offsets[column_indices] + codes[row_indices, column_indices]] = 1
        return inputs

    def append_calendar_features(
        self, numbers: Any, concatenate: Callable[..., Any] = np.concatenate
    ) -> Any:
        """Append the calendar features of each date column to `numbers`.

        Args:
            numbers: Unscaled array or tensor of shape (rows, numeric columns).
            concatenate: `np.concatenate` or `torch.cat`, to match `numbers`.
        """
        date_indices = [self.numeric_columns.index(name) for name in self.dates]
        features = [
            feature
            for index in date_indices
            for feature in compute_calendar_features(numbers[:, index : index + 1])
        ]
        return concatenate([numbers, *features], 1) if features else numbers

    def decode(self, inputs: np.ndarray) -> pd.DataFrame:
        numbers = self.scaling.inverse_transform(inputs[:, : self.scaled_width])
        columns = dict(zip(self.numeric_columns, numbers.T, strict=False))
        columns |= {name: columns[name].round().astype("datetime64[s]") for name in self.dates}
        start = self.scaled_width
        for name, categories in self.categories.items():
            probabilities = inputs[:, start : start + len(categories)]
            start += len(categories)
            if len(categories) < 2:  # A binary indicator also decodes to None.
                probabilities = np.column_stack([probabilities, 1 - probabilities.sum(1)])
            columns[name] = np.array([*categories, None])[probabilities.argmax(1)]
        return pd.DataFrame(columns)[self.columns]

    def get_category_indices(self, name: str, categories: list[str]) -> np.ndarray:
        """Map normalised `categories` to indices into `self.categories[name]`, or −1.

        The result has a trailing −1, so that indexing it with the missing code −1 gives −1.
        """
        lookup = {category: index for index, category in enumerate(self.categories[name])}
        # pandas parses the code 007 as 7.
        unpadded_lookup = {
            category.lstrip("0") or "0": index
            for category, index in lookup.items()
            if category.isdigit()
        }
        lookup = add_boolean_aliases(unpadded_lookup | lookup)
        rare_index = lookup.get(RARE_CATEGORY, -1)
        indices = (
            lookup.get(category, -1 if category in MISSING_MARKERS else rare_index)
            for category in categories
        )
        return np.array([*indices, -1], np.int32)

    def read_blocks(self, samples: Any, dialect: Dialect) -> Iterator[InputBlock]:
        unknown_counts: Counter[str] = Counter()
        outlier_counts = np.zeros(len(self.numeric_columns), int)
        for cells in read_inference_blocks(
            samples, self.columns, dialect, scale_percentages=self.percent
        ):
            cells.require_columns(self.columns)
            numbers = read_numbers(cells, self.numeric_columns, self.dates, self.durations)
            codes = np.empty((len(cells), len(self.categories)), np.int32)
            for column_index, name in enumerate(self.categories):
                codes[:, column_index], unknown_count = self._read_category_codes(cells, name)
                unknown_counts[name] += unknown_count
            empty_mask = _find_empty_rows(cells, np.isnan(numbers).all(1) & (codes < 0).all(1))
            for row_slice in iterate_slices(len(cells), self.width):
                inputs = self.encode(numbers[row_slice], codes[row_slice])
                outlier_counts += self.scaling.is_outlier(inputs[:, : len(outlier_counts)]).sum(0)
                read_column = partial(read_column_slice, cells, row_slice)
                yield InputBlock(
                    inputs, cells.index[row_slice], read_column, empty_mask=empty_mask[row_slice]
                )
        if unknown_counts.total():
            summary = format_list(
                f"{count:,} in {name}" for name, count in unknown_counts.items() if count
            )
            warnings.warn(
                f"Categories unseen in training count as missing: {summary}.", stacklevel=1
            )
        named_counts = zip(self.numeric_columns, outlier_counts, strict=True)
        self.scaling.warn_about_outliers(
            [f"{count:,} in {name}" for name, count in named_counts if count]
        )

    def _read_category_codes(self, cells: Cells, name: str) -> tuple[np.ndarray, int]:
        """Return the codes of the column `name`, and the count of rows with an unknown category."""
        block_codes, texts = cells.factorize_column(cells.require_column(name))
        categories = list(map(normalize_category, texts))
        category_indices = self.get_category_indices(name, categories)
        unknown_codes = [
            code
            for code, category in enumerate(categories)
            if category_indices[code] < 0 and category not in MISSING_MARKERS
        ]
        return category_indices[block_codes], int(np.isin(block_codes, unknown_codes).sum())


def _find_empty_rows(cells: Cells, candidate_mask: np.ndarray) -> np.ndarray:
    """Return which rows of `candidate_mask` have only empty cells or markers such as NA."""
    empty_mask = candidate_mask.copy()
    for column in cells.columns.values():
        if not empty_mask.any():
            break
        values = nullify_missing_markers(column) if pa.types.is_string(column.type) else column
        empty_mask &= np.asarray(values.is_null())
    return empty_mask


def read_numbers(
    cells: Cells, names: list[str], dates: dict[str, DateFormat], durations: list[str]
) -> np.ndarray:
    """Return the columns `names` as (rows, columns) floats; `dates` and `durations` in seconds."""
    time_columns = {
        name: read_dates(cells, cells.require_column(name), date_format)
        for name, date_format in dates.items()
    }
    time_columns |= {name: read_durations(cells, cells.require_column(name)) for name in durations}
    number_names = cells.require_columns([name for name in names if name not in time_columns])
    numbers = cells.require_numbers(number_names)
    if not time_columns:
        return numbers.T
    number_columns = iter(numbers)
    return np.column_stack(
        [time_columns[name] if name in time_columns else next(number_columns) for name in names]
    )


def read_column_slice(cells: Cells, row_slice: slice, name: str, is_numeric: bool) -> Any:
    """Return `row_slice` of the column `name` as floats or strings, or None if it is absent."""
    if (column_name := cells.find_column(name)) is None:
        return None
    if is_numeric:
        return cells.require_numbers([column_name])[0, row_slice]
    return cells.get_label_strings(column_name)[row_slice].to_pylist()


class TableInputs:
    """Unscaled input columns of a table.

    Args:
        columns: Names of all input columns, in file order.
        numbers: Values of the non-categorical columns, of shape (rows, numeric columns).
        categorical_columns: Encoded categorical columns by name.
        dates: Format of each date column.
        durations: Names of the duration columns.
    """

    def __init__(
        self,
        columns: list[str],
        numbers: np.ndarray,
        categorical_columns: dict[str, CategoricalColumn],
        dates: dict[str, DateFormat],
        durations: list[str],
    ) -> None:
        self.columns = columns
        self.numbers = numbers
        self._categorical_columns = categorical_columns
        self.dates = dates
        self.durations = durations
        self.id_columns: dict[str, np.ndarray] = {}
        """Identifier columns as one float per row, used only for leakage detection."""
        self.categories = {name: column.names for name, column in categorical_columns.items()}
        self.codes = np.empty((len(numbers), len(categorical_columns)), np.int32)
        for column_index, column in enumerate(categorical_columns.values()):
            self.codes[:, column_index] = column.codes
        one_hot_width = sum(
            min(MAX_CATEGORY_COUNT, len(categories)) for categories in self.categories.values()
        )
        self.shape: tuple[int, ...] = (numbers.shape[1] + one_hot_width,)
        if self.shape[0] > MAX_INPUT_COUNT:
            raise InputError(
                f"The one-hot encoded table has {self.shape[0]:,} inputs, and the limit is "
                f"{MAX_INPUT_COUNT:,}. Drop columns with many categories."
            )

    def to_float_columns(self) -> dict[str, np.ndarray]:
        """Return each column as floats, with categories as codes and NaN for missing values."""
        numeric_names = [name for name in self.columns if name not in self.categories]
        codes = np.where(self.codes < 0, np.nan, self.codes)
        names = [*numeric_names, *self.categories]
        return dict(zip(names, [*self.numbers.T, *codes.T], strict=True))

    def fit_preprocessor(self, indices: np.ndarray, spec: InputSpec) -> TablePreprocessor:
        preprocessor = TablePreprocessor(
            columns=self.columns,
            categories={},
            scaling=Scaling(units="gaussian"),
            dates=self.dates,
            durations=self.durations,
        )
        named_columns = self._categorical_columns.items()
        for (name, column), codes in zip(named_columns, self.codes[indices].T, strict=True):
            preprocessor.categories[name], preprocessor.spellings[name] = _select_categories(
                column, codes
            )

        def read_features(positions: Any) -> np.ndarray:
            return preprocessor.append_calendar_features(self.numbers[indices[positions]])

        units = "gaussian" if spec.use_embedding and spec.units == "auto" else spec.units
        preprocessor.scaling = Scaling.fit(
            read_features, len(indices), preprocessor.scaled_width, units
        )
        if spec.use_embedding and units == "gaussian":
            subsample = read_features(slice(None, None, 1 + len(indices) // _SAMPLED_ROW_COUNT))
            preprocessor.embedding = PiecewiseLinearEmbedding.fit(
                preprocessor.scaling.transform(subsample), np.isnan(subsample)
            )
        return preprocessor

    def make_sample_reader(self, preprocessor: Preprocessor) -> Callable[[np.ndarray], np.ndarray]:
        assert isinstance(preprocessor, TablePreprocessor)
        column_lookups = [
            preprocessor.get_category_indices(name, categories)
            for name, categories in self.categories.items()
        ]
        offsets = np.cumsum([0, *map(len, column_lookups)])[:-1] + 1
        # A column's code −1 selects the trailing −1 of the previous lookup, or the leading −1.
        lookup = np.concatenate([[-1], *column_lookups])
        return lambda indices: preprocessor.encode(
            self.numbers[indices], lookup[self.codes[indices] + offsets]
        )

    def hash_rows(self, rng: np.random.Generator | None = None) -> np.ndarray:
        # Hash in float32, since a copy of the same rows may have been saved in that precision.
        with np.errstate(over="ignore"):
            float32_numbers = self.numbers.astype(np.float32)
        return hash_feature_blocks([float32_numbers, self.codes.astype(np.float32)], rng)

    def iterate_content(self) -> Iterator[bytes | memoryview]:
        number_columns = iter(self.numbers.T)
        code_columns = iter(self.codes.T)
        columns = {
            name: pd.Categorical.from_codes(next(code_columns), self.categories[name])
            if name in self.categories
            else next(number_columns)
            for name in self.columns
        }
        yield repr([normalize_column_name(name) for name in self.columns]).encode()
        frame = pd.DataFrame(columns, copy=False)
        yield pd.util.hash_pandas_object(frame, index=False).to_numpy().data


def _select_categories(column: CategoricalColumn, codes: np.ndarray) -> tuple[list[str], list[str]]:
    """Return at most `MAX_CATEGORY_COUNT` categories that occur in `codes`, and their spellings."""
    counts = np.bincount(codes + 1, minlength=len(column.names) + 1)[1:]
    selected_codes = np.flatnonzero(counts)
    has_rare_category = len(selected_codes) > MAX_CATEGORY_COUNT
    if has_rare_category:
        selected_codes = np.sort(np.argsort(-counts, kind="stable")[: MAX_CATEGORY_COUNT - 1])
    categories = [column.names[code] for code in selected_codes]
    if has_rare_category:
        categories.append(RARE_CATEGORY)
    return categories, [spelling for code in selected_codes for spelling in column.spellings[code]]
