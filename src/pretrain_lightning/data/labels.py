"""Label normalisation, and parsing of multi-label targets."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from pretrain_lightning.data.label_lists import are_unquoted_lists, parse_label_list
from pretrain_lightning.data.table.cells import normalize_text
from pretrain_lightning.errors import InputError, format_list

MAX_CLASS_COUNT = 1_000
LABEL_SEPARATOR = ";"
"""Separator between the labels of one sample. On its own, it denotes an empty label set."""

_PROBABILITY = re.compile(r"0\.\d+")
_NUMBER = re.compile(r"[-+]?[\d.]+")
_INDICATOR_VALUES = {"0": 0.0, "false": 0.0, "no": 0.0, "1": 1.0, "true": 1.0, "yes": 1.0}


def normalize_label(label: object) -> str:
    return normalize_text(str(label)).lower()


def are_indicators(frame: pd.DataFrame) -> bool:
    """Return whether `frame` has several columns, all of indicators such as 0 and 1."""
    return frame.shape[1] > 1 and all(
        column.nunique() <= len(_INDICATOR_VALUES)
        and {*map(normalize_label, column.dropna())} <= _INDICATOR_VALUES.keys()
        for _, column in frame.items()
    )


def are_label_lists(column: pd.Series) -> bool:
    """Return whether every non-missing cell is a list of names, indicators or label ids.

    Lists of other numbers, such as coordinates or the bins `[0, 30]`, are not.
    """
    lists = []
    cells = column.dropna().unique()
    if column.dtype.kind == "O" and are_unquoted_lists(list(map(str, cells))):
        return True
    for cell in cells:
        try:
            label_list = parse_label_list(str(cell))
        except ValueError:
            return False
        if not label_list.is_literal:
            return False
        lists.append(label_list.items)
    items = [item for items in lists for item in items if item]
    if not items or _are_indicator_lists(lists):
        return bool(items)
    if all(map(_NUMBER.fullmatch, items)):
        return all(map(str.isdigit, items)) and len(set(map(len, lists))) > 1
    return True


def read_indicators(
    frame: pd.DataFrame, labels: Sequence[str] | None = None, *, allow_new: bool = False
) -> tuple[list[str], np.ndarray]:
    """Read a multi-label target from one indicator column per label, or one column of lists.

    Args:
        frame: The target columns, with missing values for unknown cells.
        labels: The labels of a trained model. By default they are inferred from `frame`.
        allow_new: Whether listed labels that are not in `labels` are appended, instead of raising.

    Returns:
        The label names, and an array of shape (rows, labels) with 0, 1, or NaN for unknown.
    """
    if frame.shape[1] == 1:
        return _read_list_column(frame.iloc[:, 0], labels, allow_new)
    if not are_indicators(frame):
        raise InputError(
            f"Several targets of classes need 0 or 1 in each of {format_list(frame)}. Correct "
            "them, or train a model for each target."
        )
    values = np.column_stack([_encode_indicator_column(column) for _, column in frame.items()])
    return list(map(str, frame)), values


def validate_missing_cells(labels: Sequence[str], values: np.ndarray, *, is_update: bool) -> None:
    """Raise InputError if the NaNs in `values`, of shape (samples, labels), may represent 0.

    A label without any 0 is ambiguous. With `is_update` there may be few samples, so a 0 in any
    label shows that the file records negatives.
    """
    values = values[~np.isnan(values).all(1)]
    has_negatives = (values == 0).any() if is_update else (values == 0).any(0)
    if (is_ambiguous := np.isnan(values).any(0) & ~has_negatives).any():
        ambiguous_labels = np.array(labels)[is_ambiguous].tolist()
        raise InputError(
            f"{format_list(ambiguous_labels)} has empty cells and no 0. Write 0 "
            "where a label does not apply: an empty cell means that it is unknown."
        )


def _encode_indicator_column(column: pd.Series) -> np.ndarray:
    codes, indicators = pd.factorize(column)
    return np.array(
        [*(_INDICATOR_VALUES[normalize_label(indicator)] for indicator in indicators), np.nan]
    )[codes]


def _read_list_column(
    column: pd.Series, labels: Sequence[str] | None, allow_new: bool
) -> tuple[list[str], np.ndarray]:
    codes, cells = pd.factorize(column)
    try:
        lists = [parse_label_list(str(cell)).items for cell in cells]
    except ValueError as error:
        raise InputError(
            f"The target '{column.name}' has the cell {str(error)[:60]}, which is not a flat list. "
            "Write a row's labels as ['a', 'b'] or a;b."
        ) from None
    if labels is None:
        is_positional = _are_indicator_lists(lists)
    else:
        is_positional = list(labels) == _make_positional_names(column, len(labels))
    if is_positional:
        labels = _make_positional_names(column, len(lists[0] if labels is None else labels))
        values = _encode_indicator_lists(column, lists, len(labels))
    else:
        names = [[item for item in items if item] for items in lists]
        labels, values = _encode_name_lists(column, names, labels, allow_new)
    return labels, np.vstack([values, np.full(len(labels), np.nan)])[codes]


def _make_positional_names(column: pd.Series, label_count: int) -> list[str]:
    return [f"{column.name}_{index + 1}" for index in range(label_count)]


def _has_only_indicators(items: Sequence[str | None]) -> bool:
    return all(item is None or normalize_label(item) in _INDICATOR_VALUES for item in items)


def _are_indicator_lists(lists: Sequence[Sequence[str | None]]) -> bool:
    """Return whether `lists` are indicator vectors.

    Lists of the label ids 0 and 1, by contrast, differ in length and have at most 2 items.
    """
    lengths = set(map(len, lists))
    is_matrix = lengths == {2} or max(lengths, default=0) > 2
    # Probabilities count too, so that they raise an error instead of becoming label names.
    indicators = [
        item for items in lists for item in items if not _PROBABILITY.fullmatch(item or "")
    ]
    return is_matrix and _has_only_indicators(indicators)


def _encode_indicator_lists(
    column: pd.Series, lists: Sequence[Sequence[str | None]], label_count: int
) -> np.ndarray:
    _validate_label_count(column, label_count)
    for items in lists:
        if len(items) != label_count or not _has_only_indicators(items):
            raise InputError(
                f"The target '{column.name}' has the list [{format_list(items, 10)}]; expected "
                f"{label_count} indicators. Write 0, 1 or None for each label in every row."
            )
    indicators = [
        [np.nan if item is None else _INDICATOR_VALUES[normalize_label(item)] for item in items]
        for items in lists
    ]
    return np.array(indicators).reshape(len(lists), label_count)


def _encode_name_lists(
    column: pd.Series, lists: Sequence[Sequence[str]], labels: Sequence[str] | None, allow_new: bool
) -> tuple[list[str], np.ndarray]:
    spellings = {
        normalize_label(name): normalize_text(name) for names in lists[::-1] for name in names
    }
    are_ids = all(map(str.isdecimal, spellings))
    existing_keys = set(map(normalize_label, labels or ()))
    new_keys = sorted(spellings.keys() - existing_keys, key=int if are_ids else str)
    new_labels = [spellings[key] for key in new_keys]
    if labels is not None and new_labels and not allow_new:
        raise make_unknown_labels_error(labels, new_labels)
    labels = [*(labels or ()), *new_labels]
    _validate_label_count(column, len(labels))
    indices = {normalize_label(label): index for index, label in enumerate(labels)}
    values = np.zeros((len(lists), len(labels)))
    for row, names in zip(values, lists, strict=True):
        row[[indices[normalize_label(name)] for name in names]] = 1
    return labels, values


def _validate_label_count(column: pd.Series, label_count: int) -> None:
    if not 2 <= label_count <= MAX_CLASS_COUNT:
        raise InputError(
            f"The target '{column.name}' lists {label_count:,} labels, and the limit is 2 to "
            f"{MAX_CLASS_COUNT:,}. Put {LABEL_SEPARATOR} between a row's labels."
        )


def make_unknown_labels_error(
    model_labels: Sequence[object], new_labels: Sequence[object]
) -> InputError:
    return InputError(
        f"The model knows {format_list(model_labels, 10)}, but not {format_list(new_labels, 5)}. "
        "Correct the label, or retrain to add a class."
    )
