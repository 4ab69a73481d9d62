"""Detects rows that have two different labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pretrain_lightning.data.table.cells import Cells
from pretrain_lightning.data.targets import Targets
from pretrain_lightning.errors import InputError, format_list

# Between-file conflicts are tolerated up to factor * expected count + count, where the expected
# count is extrapolated from the within-file conflicts.
_TOLERATED_FACTOR = 3
_TOLERATED_COUNT = 5
_FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_LOCALISED_BOOLEANS = {
    "true": {"wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "sant", "prawda", "истина"},
    "false": {"falsch", "faux", "falso", "onwaar", "falskt", "fałsz", "ложь"},
}
"""Boolean literals that spreadsheets write under a non-English locale."""


@dataclass
class RowIdentities:
    """Keys and content hashes of the rows of `files`: one uint64 per row, or 0 if absent."""

    files: Sequence[Cells]
    keys: np.ndarray
    content_hashes: np.ndarray

    def reject_conflicts(self, targets: Targets) -> None:
        """Raise InputError if one row has two labels.

        Rows with the same key are the same row. Rows with equal cells are separate observations
        within a file. Across files they are the same row, unless equal rows within the files have
        different labels at a comparable rate.
        """
        _reject_similar_classes(targets)
        file_indices = np.repeat(np.arange(len(self.files)), list(map(len, self.files)))
        values = targets.values
        if targets.classes:
            values = np.where(values < 0, np.nan, values)
        for labels in values.reshape(len(values), -1).T:
            rows = pd.DataFrame(
                {
                    "key": self.keys,
                    "content": self.content_hashes,
                    "file": file_indices,
                    "label": labels.astype(np.float32),
                }
            ).dropna()
            self._reject_conflicting_groups(rows[rows["key"] != 0], "key", "Keep one label.")
            rows = rows[rows["content"] != 0]
            if _has_excess_conflicts(rows):
                hint = "Keep one label, or if they are separate observations, merge the files."
                self._reject_conflicting_groups(rows, "content", hint)

    def _reject_conflicting_groups(self, rows: pd.DataFrame, column: str, hint: str) -> None:
        groups = rows.groupby(column)
        is_conflict = groups["label"].transform("nunique") > 1
        if column == "content":
            is_conflict &= groups["file"].transform("nunique") > 1
        conflicts = rows[is_conflict]
        if conflicts.empty:
            return
        group = conflicts[conflicts[column] == conflicts[column].iloc[0]]
        differing_rows = group[group["label"] != group["label"].iloc[0]]
        first_row = self._describe_row(group.index[0])
        second_row = self._describe_row(differing_rows.index[-1])
        raise InputError(
            f"{first_row} and {second_row} are the same row with different labels "
            f"({conflicts[column].nunique():,} such rows). {hint}"
        )

    def _describe_row(self, index: int) -> str:
        file_offsets = np.cumsum([0, *map(len, self.files)])
        file_index = int(np.searchsorted(file_offsets, index, "right")) - 1
        cells = self.files[file_index]
        return f"{cells.origin}, row {cells.get_row_names()[index - file_offsets[file_index]]}"


def _reject_similar_classes(targets: Targets) -> None:
    """Raise InputError for classes that differ only in a final period, width or locale."""
    spellings: dict[str, str] = {}
    for label in map(str, targets.classes or ()):
        key = label.translate(_FULL_WIDTH_TO_ASCII).rstrip(".。").lower()
        key = next((name for name, words in _LOCALISED_BOOLEANS.items() if key in words), key)
        first_label = spellings.setdefault(key, label)
        if key and first_label.lower() != label.lower():
            raise InputError(
                f"The target {format_list(targets.names)} has the classes '{first_label}' and "
                f"'{label}'. Write them identically, or rename one if they are different classes."
            )


def _has_excess_conflicts(rows: pd.DataFrame) -> bool:
    """Return whether equal rows disagree more often between files than within them."""

    def count_pairs(*columns: str) -> float:
        sizes = rows.groupby(list(columns)).size().to_numpy(float)
        return (sizes * (sizes - 1) / 2).sum()

    within_count = count_pairs("content", "file") - count_pairs("content", "file", "label")
    between_count = count_pairs("content") - count_pairs("content", "label") - within_count
    if not within_count:
        return between_count > 0
    pair_ratio = len(rows) * (len(rows) - 1) / 2 / count_pairs("file") - 1
    return between_count > _TOLERATED_FACTOR * within_count * pair_ratio + _TOLERATED_COUNT
