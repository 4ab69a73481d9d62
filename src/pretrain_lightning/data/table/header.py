"""Detects the header among the first rows of a worksheet or a delimited text file."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import pandas as pd
import pyarrow as pa

from pretrain_lightning.data.table.cells import (
    Cells,
    clean_strings,
    normalize_column_name,
    validate_column_names,
)
from pretrain_lightning.errors import InputError

UNNAMED_PREFIX = "unnamed column "

_MAX_SEARCHED_ROW_COUNT = 100
_BLOCK_CELL_COUNT = 500_000

Record = tuple[int, list[str]]
"""One-based line number and cells of a row."""


@dataclass
class Header:
    """Header row of a table. `cells` is empty if the table has no non-blank row."""

    score: tuple[int, bool, int]
    """Sort key: count of expected names, whether most later rows fit the width, and the width."""
    line_number: int = 0
    cells: Sequence[str] = ()

    @classmethod
    def from_records(cls, records: Iterable[Record], expected_names: Sequence[str]) -> Header:
        """Return the best-scoring header among the first non-blank `records`."""
        nonblank_records = (record for record in records if any(map(str.strip, record[1])))
        candidates = list(islice(nonblank_records, _MAX_SEARCHED_ROW_COUNT))
        normalized_names = set(map(normalize_column_name, expected_names))
        widths = [_get_trimmed_width(cells) for _, cells in candidates]
        best_header = cls((-1, False, 0))
        for index, (line_number, cells) in enumerate(candidates):
            width = widths[index]
            fit_mask = [
                widths[later_index] <= width <= len(candidates[later_index][1])
                for later_index in range(index + 1, len(candidates))
            ]
            fits_body = sum(fit_mask) > len(fit_mask) / 2 or not fit_mask
            match_count = 0
            if normalized_names:
                match_count = len(normalized_names.intersection(map(normalize_column_name, cells)))
            # Under a wrong separator every row has width 1, so a fit at that width is no evidence.
            score = match_count, fits_body and width > 1, width
            # The width only ranks separators. For one separator, the first fitting row is chosen.
            if score[:2] > best_header.score[:2]:
                best_header = cls(score, line_number, cells[:width])
            if score[1] and match_count >= len(normalized_names) / 2:
                break
        return best_header

    def get_column_names(self, origin: str, *, has_expected_names: bool) -> list[str]:
        """Return the validated column names.

        Args:
            origin: Name of the table in messages.
            has_expected_names: If False, a mostly numeric header other than 0, 1, 2, ... is
                rejected as a data row.
        """
        if not self.cells:
            raise InputError(f"{origin} is empty. It needs a header row and rows of data.")
        names = [
            " ".join(cell.split()) or f"{UNNAMED_PREFIX}{column_number}"
            for column_number, cell in enumerate(self.cells, 1)
        ]
        if not has_expected_names and names != list(map(str, range(len(names)))):
            name_cells = Cells({"": pa.array(names)}, pd.RangeIndex(len(names)))
            if name_cells.parse_numbers([""]).invalid_mask.mean() < 0.5:
                raise InputError(
                    f"{origin}, row {self.line_number} contains numbers; expected column names. "
                    "Add a header row above it."
                )
        validate_column_names(names, origin)
        return names

    def iterate_blocks(self, records: Iterator[Record], origin: str) -> Iterator[pa.Array]:
        """Yield blocks of the data `records` as cleaned strings in column-major order."""
        width = len(self.cells)
        while block := list(islice(records, max(1, _BLOCK_CELL_COUNT // width))):
            rows = [
                cells if len(cells) == width else self._resize_row(line_number, cells, origin)
                for line_number, cells in block
            ]
            column_major_cells = [cell for column in zip(*rows, strict=True) for cell in column]
            yield clean_strings(pa.array(column_major_cells, pa.string()))

    def _resize_row(self, line_number: int, cells: list[str], origin: str) -> list[str]:
        """Pad a blank row or drop trailing blank cells. Raise InputError for other mismatches."""
        width = len(self.cells)
        trimmed_width = _get_trimmed_width(cells)
        if trimmed_width > width or (trimmed_width and len(cells) < width):
            column_name = self.cells[min(len(cells), width - 1)].strip()
            raise InputError(
                f"{origin}, row {line_number} has {len(cells)} cells, but the header has {width} "
                f"(see column '{column_name}'). Fix or remove the row, and quote cells that "
                "contain the separator."
            )
        return cells[:width] + [""] * (width - len(cells))


def _get_trimmed_width(cells: Sequence[str]) -> int:
    """Return the length of `cells` without trailing blank cells."""
    return next((width for width in range(len(cells), 0, -1) if cells[width - 1].strip()), 0)
