"""Reader of an Excel worksheet, which converts each cell to its displayed value."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from pretrain_lightning.data.table.header import Header, Record
from pretrain_lightning.data.table.numerals import DecimalMark
from pretrain_lightning.errors import InputError, format_list, make_unknown_choice_error
from pretrain_lightning.messages import Setting


class WorksheetReader:
    """Reader of one worksheet. The value of a merged range is copied to all its cells.

    Args:
        path: Workbook file.
        expected_names: Column names that identify the header and the worksheet.
        sheet_name: Worksheet title, or None to select the best match of `expected_names`.
        scale_percentages: Whether a cell that displays 57% is 57 instead of the stored 0.57.
    """

    default_decimal_mark: DecimalMark | None = "."

    def __init__(
        self,
        path: Path,
        expected_names: Sequence[str],
        sheet_name: str | None,
        scale_percentages: bool,
    ):
        self._path = path
        self._scale_percentages = scale_percentages
        sheets = {sheet.title: sheet for sheet in _load_workbook(path, data_only=True).worksheets}
        if sheet_name is not None and sheet_name not in sheets:
            raise make_unknown_choice_error("sheet", sheet_name, sheets)
        headers = {
            title: Header.from_records(self._iterate_records(sheets[title]), expected_names)
            for title in ([sheet_name] if sheet_name else sheets)
        }
        max_match_count = max(header.score[0] for header in headers.values())
        titles = [title for title, header in headers.items() if header.score[0] == max_match_count]
        if max_match_count >= 0 and len(titles) > 1:
            raise InputError(
                f"{path} has tables in the sheets {format_list(titles)}.",
                t"Choose one with {Setting('data.sheet')} (--sheet when using a model).",
            )
        self.header = headers[titles[0]]
        sheet = sheets[titles[0]]
        self._reject_unevaluated_formulas(sheet)
        self._records = self._read_data_records(sheet)

    def get_line_numbers(self) -> np.ndarray:
        return np.array([line_number for line_number, _ in self._records])

    def iterate_blocks(self) -> Iterator[pa.Array]:
        """Yield blocks of the data rows as cleaned strings in column-major order."""
        return self.header.iterate_blocks(iter(self._records), str(self._path))

    def _read_data_records(self, sheet: Any) -> list[Record]:
        """Return the rows below the header, without trailing empty rows."""
        rows = {
            line_number: cells
            for line_number, cells in self._iterate_records(sheet)
            if line_number > self.header.line_number
        }
        for merged_range in sheet.merged_cells.ranges:
            if merged_range.min_row in rows:
                text = rows[merged_range.min_row][merged_range.min_col - 1]
                for line_number, column_number in merged_range.cells:
                    rows[line_number][column_number - 1] = text
        records = list(rows.items())
        while records and not any(records[-1][1]):
            records.pop()
        return records

    def _iterate_records(self, sheet: Any) -> Iterator[Record]:
        return enumerate((list(map(self._format_cell, row)) for row in sheet.iter_rows()), start=1)

    def _format_cell(self, cell: Any) -> str:
        value = cell.value
        unit = ""
        if value is None:
            return ""
        # A quoted or escaped % in the number format is a literal, and does not scale the value.
        is_percent = cell.data_type == "n" and "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format)
        if self._scale_percentages and is_percent:
            value = float(f"{100 * value:.15g}")
            unit = "%"
            value = int(value) if value.is_integer() else value
        text = str(value)
        if isinstance(value, float) and re.search(r"\.\d{3}$", text):
            text += "0"  # The point in 1.234 could be parsed as a thousands separator.
        return text + unit

    def _reject_unevaluated_formulas(self, sheet: Any) -> None:
        """Raise InputError for a formula without a cached value, as libraries write them."""
        cells = (cell for row in sheet.iter_rows(self.header.line_number + 1) for cell in row)
        empty_coordinates = [
            cell.coordinate for cell in cells if cell.value is None and cell.data_type == "n"
        ]
        if not empty_coordinates:
            return
        formula_sheet = _load_workbook(self._path, data_only=False)[sheet.title]
        for coordinate in empty_coordinates:
            if formula_sheet[coordinate].data_type == "f":
                raise InputError(
                    f"{self._path}, cell {coordinate} has a formula but no value. Open the "
                    "workbook in a spreadsheet program, and save it."
                )


def _load_workbook(path: Path, *, data_only: bool) -> Any:
    import openpyxl  # Deferred: the import is slow, and only workbooks need it.

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # openpyxl warns about styles and extensions.
            return openpyxl.load_workbook(path, data_only=data_only)
    except zipfile.BadZipFile, KeyError, SyntaxError:
        raise InputError(f"{path} is not a valid Excel workbook. Save it again as .xlsx.") from None
