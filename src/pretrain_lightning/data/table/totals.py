"""Detects a spreadsheet's row of totals, which would otherwise be read as a row of data."""

from collections.abc import Sequence

import numpy as np

from pretrain_lightning.data.source import InputBlock
from pretrain_lightning.data.table.cells import Cells
from pretrain_lightning.errors import InputError


def reject_totals_row(cells: Cells, names: Sequence[str], numbers: np.ndarray) -> None:
    """Raise InputError if the last row of `numbers`, of shape (rows, names), sums the others."""
    preceding_rows = numbers[:-1]
    max_magnitudes = _compute_max_magnitudes(preceding_rows)
    column_indices = _find_sum_columns(numbers[-1], np.nansum(preceding_rows, 0), max_magnitudes)
    if len(column_indices):
        problem = "is the sum of its column. Remove the row of totals."
        name = cells.require_column(names[column_indices[0]])
        raise cells.make_cell_error(name, len(cells) - 1, problem)


class RunningTotals:
    """Streaming detector of a final row of totals in the columns `names`, in constant memory."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.sums = np.zeros(len(names))
        self.max_magnitudes = np.zeros(len(names))
        self.last_row = np.full(len(names), np.nan)

    def add_block(self, block: InputBlock) -> None:
        numbers = np.full((len(block.inputs), len(self.names)), np.nan)
        for index, name in enumerate(self.names):
            if (column := block.read_column(name, True)) is not None:
                numbers[:, index] = column
        numbers = np.vstack([self.last_row, numbers[np.isfinite(numbers).any(1)]])
        self.sums += np.nansum(numbers[:-1], 0)
        self.max_magnitudes = np.fmax(self.max_magnitudes, _compute_max_magnitudes(numbers[:-1]))
        self.last_row = numbers[-1]

    def reject_totals_row(self, origin: str) -> None:
        if len(indices := _find_sum_columns(self.last_row, self.sums, self.max_magnitudes)):
            raise InputError(
                f"{origin}, last row, column '{self.names[indices[0]]}' is the sum of its column. "
                "Remove the row of totals."
            )


def _compute_max_magnitudes(numbers: np.ndarray) -> np.ndarray:
    return np.fmax(np.fmax.reduce(numbers, initial=0), -np.fmin.reduce(numbers, initial=0))


def _find_sum_columns(
    last_row: np.ndarray, sums: np.ndarray, max_magnitudes: np.ndarray
) -> np.ndarray:
    """Return the columns in which `last_row` equals `sums`, or none if it is a row of data."""
    is_large = np.abs(last_row) > 3 * max_magnitudes
    indices = np.flatnonzero(is_large & np.isclose(sums, last_row, rtol=1e-4))
    return indices if len(indices) >= np.isfinite(last_row).sum() / 2 else indices[:0]
