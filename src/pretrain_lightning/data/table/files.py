"""Reads a table in any supported format, in blocks of bounded size."""

import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from pretrain_lightning.data.array.files import is_array_file, load_array
from pretrain_lightning.data.dialect import Dialect
from pretrain_lightning.data.table.cells import Cells, validate_column_names
from pretrain_lightning.data.table.delimited import DelimitedReader
from pretrain_lightning.data.table.workbook import WorksheetReader
from pretrain_lightning.errors import InputError, format_list
from pretrain_lightning.files import STDIN
from pretrain_lightning.messages import Message, NoteKind

_BLOCK_CELL_COUNT = 500_000
_DECIMAL_MARKS = {"point": ".", "comma": ","}
_UNSUPPORTED_SUFFIXES = {".xls", ".ods", ".numbers", ".npy", ".npz", ".json", ".zip", ".tar", ".xz"}


def read_blocks(
    path: Path, expected_names: Sequence[str], dialect: Dialect, *, scale_percentages: bool = True
) -> Iterator[Cells]:
    """Yield the table at `path` in blocks. An empty table yields one empty block.

    Args:
        path: Delimited text file, workbook, Parquet file or directory, or `STDIN`.
        expected_names: Column names that identify the header.
        dialect: Overrides of the encoding, decimal mark and worksheet.
        scale_percentages: Whether a workbook cell that displays 57% is 57 instead of 0.57.
    """
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise InputError(
            f"{path} is not a supported table format. Save it as CSV, .xlsx or Parquet."
        )
    try:
        if suffix in (".parquet", ".pq") or path.is_dir():
            blocks = _read_parquet_blocks(path)
        elif suffix in (".xlsx", ".xlsm"):
            worksheet = WorksheetReader(path, expected_names, dialect.sheet, scale_percentages)
            blocks = _read_string_blocks(worksheet, str(path), expected_names)
        else:
            origin = "Standard input" if path == STDIN else str(path)
            reader = _open_delimited(path, origin, expected_names, dialect)
            blocks = _read_string_blocks(reader, origin, expected_names)
        blocks = map(Cells.clear_repeated_headers, blocks)
        first_block = next(blocks)
        decimal_mark = (
            _DECIMAL_MARKS[dialect.decimal]
            if dialect.decimal
            else first_block.detect_decimal_mark()
        )
        for block in chain([first_block], blocks):
            yield replace(block, decimal=decimal_mark)  # type: ignore[arg-type]
    except (pa.ArrowException, OSError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{path} cannot be read ({cause}). Save it again.") from None


def _open_delimited(
    path: Path, origin: str, expected_names: Sequence[str], dialect: Dialect
) -> DelimitedReader:
    if path != STDIN and path.is_file():
        return DelimitedReader(path, origin, expected_names, dialect.encoding)
    # A pipe can be read only once, and header detection takes several passes.
    temporary_directory = Path(tempfile.mkdtemp())
    spool_path = temporary_directory / "rows"
    try:
        with spool_path.open("wb") as spool_file:
            shutil.copyfileobj(sys.stdin.buffer if path == STDIN else path.open("rb"), spool_file)
        reader = DelimitedReader(spool_path, origin, expected_names, dialect.encoding)
    except BaseException:
        shutil.rmtree(temporary_directory)
        raise
    weakref.finalize(reader, shutil.rmtree, temporary_directory)
    return reader


def _read_string_blocks(
    reader: DelimitedReader | WorksheetReader, origin: str, expected_names: Sequence[str]
) -> Iterator[Cells]:
    names = reader.header.get_column_names(origin, has_expected_names=bool(expected_names))
    get_line_numbers = cache(reader.get_line_numbers)
    start = 0
    blocks = reader.iterate_blocks()
    for block in chain([next(blocks, pa.array([], pa.string()))], blocks):
        row_count = len(block) // len(names)
        columns = {
            name: block.slice(column_index * row_count, row_count)
            for column_index, name in enumerate(names)
        }
        index = pd.RangeIndex(start, start + row_count)
        start += row_count
        yield Cells(columns, index, origin, reader.default_decimal_mark, get_line_numbers)


def _read_parquet_blocks(path: Path) -> Iterator[Cells]:
    import pyarrow.dataset  # Deferred: the import is slow, and only Parquet needs it.

    dataset = pyarrow.dataset.dataset(path, format="parquet", partitioning="hive")
    if not dataset.files:
        raise InputError(
            f"{path} contains no Parquet file. Specify a table, or a directory of Parquet files."
        )
    # By default, pyarrow uses the first file's schema and drops any other columns.
    schemas = [dataset.schema, *(fragment.physical_schema for fragment in dataset.get_fragments())]
    if len(schemas) > 2:
        dataset = dataset.replace_schema(pa.unify_schemas(schemas, promote_options="permissive"))
    names = [name for name in dataset.schema.names if not name.startswith("__index_level_")]
    validate_column_names(names, path)

    def get_line_numbers() -> np.ndarray:
        return np.arange(1, dataset.count_rows() + 1)

    block_size = max(1_000, _BLOCK_CELL_COUNT // len(names))
    start = 0
    batches = dataset.to_batches(
        names, batch_size=block_size, batch_readahead=1, fragment_readahead=1
    )
    empty_batch = pa.RecordBatch.from_pylist([], dataset.schema).select(names)
    for batch in chain([next(batches, empty_batch)], batches):
        columns = dict(zip(names, batch.columns, strict=True))
        index = pd.RangeIndex(start, start + len(batch))
        start += len(batch)
        yield Cells.from_arrow(columns, index, origin=str(path), get_line_numbers=get_line_numbers)


def read_all_rows(
    path: Path, expected_names: Sequence[str], dialect: Dialect
) -> tuple[Cells, list[str]]:
    """Return the non-empty rows at `path`, and notes on the excluded ones. See `read_blocks`."""
    cells = Cells.concatenate_blocks(list(read_blocks(path, expected_names, dialect)))
    nonempty_mask = cells.get_nonempty_mask()
    if not nonempty_mask.any():
        raise InputError(f"{cells.origin} has a header but no rows. Add at least one row.")
    if nonempty_mask.all():
        return cells, []
    empty_count = (~nonempty_mask).sum()
    note = Message(
        f"Left out: {empty_count:,} rows of {path.name} that are empty or repeat the header",
        kind=NoteKind.EXCLUDED_DATA,
    )
    return cells.take_rows(np.flatnonzero(nonempty_mask)), [note]


def stack_tables(tables: Sequence[Cells], optional_names: Sequence[str]) -> Cells:
    """Concatenate the rows of `tables` as strings, matching columns by name.

    Every table must have the columns of the first, except for `optional_names`.
    """
    first_table = tables[0]
    present_names = [
        name for name in optional_names if any(table.find_column(name) for table in tables)
    ]
    label_names = {first_table.find_column(name) or name for name in present_names}
    required_names = [name for name in first_table.columns if name not in label_names]
    for table in tables:
        table.require_columns(required_names)

    def read_strings(table: Cells, name: str) -> pa.Array:
        if not (column_name := table.find_column(name)):
            return pa.nulls(len(table), pa.string())
        if name in label_names:
            return table.get_label_strings(column_name)
        return table.get_string_array(column_name)

    def get_row_names() -> np.ndarray:
        row_names = [
            f"{row_name} of {Path(table.origin).name}"
            for table in tables
            for row_name in table.get_row_names()
        ]
        return np.array(row_names)

    extra_names = [name for name in present_names if not first_table.find_column(name)]
    columns = {
        name: pa.concat_arrays([read_strings(table, name) for table in tables])
        for name in [*first_table.columns, *extra_names]
    }
    decimal_mark = first_table.decimal if len({table.decimal for table in tables}) == 1 else None
    index = pd.RangeIndex(sum(map(len, tables)))
    origin = format_list(table.origin for table in tables)
    return Cells(columns, index, origin, decimal_mark, get_row_names, first_table.duration_columns)


def read_inference_blocks(
    rows: object, names: Sequence[str], dialect: Dialect, *, scale_percentages: bool = True
) -> Iterator[Cells]:
    """Yield `rows` in blocks, for a model with the input columns `names`.

    `rows` is the path of a table (see `read_blocks`) or of an array, or in-memory data. Unnamed
    columns match by position.
    """
    if isinstance(rows, Path) and is_array_file(rows):
        rows = _load_table_array(rows)
    if isinstance(rows, Path):
        yield from read_blocks(rows, names, dialect, scale_percentages=scale_percentages)
        return
    frame = as_frame(rows)
    if _is_positional(rows, frame, names):
        if frame.shape[1] != len(names):
            raise InputError(
                f"The rows have {frame.shape[1]} columns without names, and the model takes "
                f"{len(names)}: {format_list(names)}. Pass those columns, in that order."
            )
        frame = frame.set_axis(names, axis="columns")
    block_size = max(1_000, _BLOCK_CELL_COUNT // max(1, frame.shape[1]))
    for start in range(0, max(1, len(frame)), block_size):
        yield Cells.from_frame(frame.iloc[start : start + block_size]).clear_repeated_headers()


def _load_table_array(path: Path) -> np.ndarray:
    """Return the array in the .npy or .npz file `path`. A 1-D array is a single column."""
    array = load_array(path)
    if array.ndim not in (1, 2):
        raise InputError(
            f"{path} has shape {array.shape}, and the model takes (rows, columns). Save a 2-D "
            "array."
        )
    return array.astype(array.dtype.newbyteorder("="), copy=False)  # Arrow needs native byte order.


def _is_positional(rows: object, frame: pd.DataFrame, names: Sequence[str]) -> bool:
    """Return whether the columns of `frame`, converted from `rows`, match `names` by position."""
    if not frame.columns.equals(pd.RangeIndex(frame.shape[1])):
        return False
    indices = list(map(str, frame))
    if isinstance(rows, pd.DataFrame | dict):
        return not set(names) <= set(indices)
    # The columns of an array have no names, so `names` select among them only in ascending order.
    name_set = set(names)
    return [index for index in indices if index in name_set] != list(names)


def as_frame(rows: object) -> pd.DataFrame:
    """Convert `rows` to a DataFrame. A dict of scalars is a single row."""
    if isinstance(rows, dict) and not any(map(pd.api.types.is_list_like, rows.values())):
        return pd.DataFrame([rows])
    return pd.DataFrame(np.asarray(rows) if hasattr(rows, "numpy") else rows, copy=False)
