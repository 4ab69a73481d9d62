"""Reader of delimited text files, with a pyarrow fast path and a `csv` module slow path."""

import csv
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from pretrain_lightning.data.dialect import choose_encoding, open_text
from pretrain_lightning.data.table.cells import clean_strings
from pretrain_lightning.data.table.header import Header, Record
from pretrain_lightning.data.table.numerals import DecimalMark
from pretrain_lightning.errors import InputError

_SEPARATORS = ",;\t|"
_SAMPLED_ROW_COUNT = 1_000
_MAX_CELL_LENGTH = 1 << 30


class DelimitedReader:
    """Reader that detects the separator and the header of a delimited text file.

    Args:
        path: Regular file, which is opened several times.
        origin: Name of the file in messages.
        expected_names: Column names that identify the header.
        encoding: Text encoding, or None to detect it.
    """

    def __init__(
        self, path: Path, origin: str, expected_names: Sequence[str], encoding: str | None
    ):
        self._path = path
        self._origin = origin
        self._encoding = choose_encoding(path, encoding)
        headers = {
            separator: Header.from_records(self._iterate_records(separator), expected_names)
            for separator in _SEPARATORS
        }
        self._separator = max(headers, key=lambda separator: headers[separator].score)
        self.header = headers[self._separator]
        self.default_decimal_mark: DecimalMark | None = "." if self._separator == "," else None

    def get_line_numbers(self) -> np.ndarray:
        return np.fromiter((line_number for line_number, _ in self._iterate_body()), int)

    def iterate_blocks(self) -> Iterator[pa.Array]:
        """Yield blocks of the data rows as cleaned strings in column-major order."""
        row_count = yield from self._iterate_arrow_blocks()
        if row_count is not None:
            remaining_records = islice(self._iterate_body(validate_quotes=True), row_count, None)
            yield from self.header.iterate_blocks(remaining_records, self._origin)

    def _iterate_arrow_blocks(self) -> Generator[pa.Array, None, int | None]:
        """Yield blocks with pyarrow until one needs the slow path.

        Returns:
            The number of rows yielded, or None if the file was read to its end.
        """
        first_line_number, first_cells = next(self._iterate_body(), (0, []))
        width = len(self.header.cells)
        row_count = 0
        if width < 2 or len(first_cells) < width:
            return 0
        names = list(map(str, range(len(first_cells))))
        read_options = pyarrow.csv.ReadOptions(
            skip_rows=first_line_number - 1,
            column_names=names,
            encoding=self._encoding.lower().removesuffix("-sig"),
            block_size=max(1 << 20, 4_000 * width),
        )
        parse_options = pyarrow.csv.ParseOptions(delimiter=self._separator, newlines_in_values=True)
        convert_options = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        try:
            for batch in pyarrow.csv.open_csv(
                str(self._path), read_options, parse_options, convert_options
            ):
                cells = pa.concat_arrays(batch.columns)
                content = cells.buffers()[2].to_pybytes()
                block = clean_strings(cells[: width * len(batch)])
                extra_cells = cells[width * len(batch) :]
                has_irregular_quotes = b"\n" in content or b"\r" in content or b' "' in content
                if has_irregular_quotes or any(extra_cells.to_pylist()):
                    return row_count
                row_count += len(batch)
                yield block
        except pa.ArrowInvalid, UnicodeError:
            return row_count
        return None

    def _iterate_body(self, *, validate_quotes: bool = False) -> Iterator[Record]:
        records = self._iterate_records(
            self._separator, validate_quotes=validate_quotes, keep_blank=len(self.header.cells) == 1
        )
        return (record for record in records if record[0] > self.header.line_number)

    def _iterate_records(
        self, separator: str, *, validate_quotes: bool = False, keep_blank: bool = False
    ) -> Iterator[Record]:
        """Yield the records. Blank lines are skipped, as in pandas, unless `keep_blank` is set.

        In a one-column file, a blank line is a row with an empty cell.
        """
        record_lines: list[str] = []

        def capture_lines(lines: Iterable[str]) -> Iterator[str]:
            for line in lines:
                record_lines.append(line)
                yield line

        line_number = 1
        with open_text(self._path, self._encoding) as file:
            lines = chain([file.readline().lstrip("\ufeff")], file)
            try:
                for cells in _parse_records(capture_lines(lines), separator):
                    if validate_quotes and len(record_lines) > 1:
                        self._validate_quotes(record_lines)
                    if keep_blank or len(cells) > 1 or record_lines[0].strip():
                        yield line_number, cells
                    line_number += len(record_lines)
                    record_lines.clear()
            except csv.Error:
                raise InputError(
                    f"{self._origin}, row {line_number}: a quotation mark is not closed in its "
                    "cell. Remove it, or double it inside a quoted cell."
                ) from None

    def _validate_quotes(self, lines: list[str]) -> None:
        """Raise csv.Error if the record in `lines` is malformed, or is several complete rows."""
        list(_parse_records(lines, self._separator, strict=True))
        rows = [line.split(self._separator) for line in lines if line.strip()]
        width = len(self.header.cells)
        if width > 1 and len(rows) > 1 and all(len(row) == width for row in rows):
            # In a narrow table, multi-line text can have `width - 1` separators per line by chance.
            row_index, column_index = (0, width - 1) if '"' in rows[0][0] else (1, 0)
            cell = rows[row_index][column_index]
            if width > 3 or (column_index, _mask_numbers(cell)) in self._cell_patterns:
                raise csv.Error

    @cached_property
    def _cell_patterns(self) -> set[tuple[int, str]]:
        """Pairs of column index and number-masked cell that occur in the first rows."""
        return {
            (column_index, _mask_numbers(cell))
            for _, cells in islice(self._iterate_body(), _SAMPLED_ROW_COUNT)
            for column_index, cell in enumerate(cells)
        }


def _mask_numbers(cell: str) -> str:
    return re.sub(r"[\d.,-]+", "0", cell.strip())


def _parse_records(
    lines: Iterable[str], separator: str, *, strict: bool = False
) -> Iterator[list[str]]:
    """Yield the cells of each record in `lines`.

    `csv.field_size_limit` is process-wide, so it is raised only while a record is parsed.
    """
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    while True:
        previous_limit = csv.field_size_limit(_MAX_CELL_LENGTH)
        try:
            cells = next(reader, None)
        finally:
            csv.field_size_limit(previous_limit)
        if cells is None:
            return
        yield cells
