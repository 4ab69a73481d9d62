"""Content hashes that identify a table's rows, and the key column that `suggest` writes.

Label files store these hashes, so the hash function is part of their format (docs/formats.md).
"""

import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import xxhash

from pretrain_lightning.data.table.cells import Cells, is_number_type, normalize_column_name
from pretrain_lightning.data.table.header import UNNAMED_PREFIX
from pretrain_lightning.data.table.numerals import MISSING_MARKERS

KEY_COLUMN = "suggestion_key"

_KEY_PATTERN = re.compile(r"(?i)k([0-9a-f]{16})")
_INDEX_COLUMN_PATTERN = re.compile(rf"(?:{UNNAMED_PREFIX}|Unnamed: )\d+")


def list_scalar_columns(cells: Cells) -> list[str]:
    """Return the names of the columns that hold numbers or strings."""
    return [
        name
        for name, column in cells.columns.items()
        if is_number_type(column) or pa.types.is_string(column.type)
    ]


def list_key_columns(cells: Cells, excluded_names: Collection[str]) -> list[str]:
    """Return the columns that identify a row, except an unnamed index, which sorting renumbers."""
    normalized_exclusions = {normalize_column_name(name) for name in (KEY_COLUMN, *excluded_names)}
    return [
        name
        for name in list_scalar_columns(cells)
        if normalize_column_name(name) not in normalized_exclusions
        and not _INDEX_COLUMN_PATTERN.fullmatch(name)
    ]


def hash_rows(cells: Cells, names: Iterable[str]) -> np.ndarray:
    """Return a uint64 for each row, computed from its cells in the columns `names`.

    The hash is independent of other rows, the column order, empty cells, letter case and the
    notation of numbers. Integers are hashed in float64, and other numbers in float32.
    """
    cells = replace(cells, decimal=cells.decimal or ".")
    row_hashes = np.zeros(len(cells), np.uint64)
    for name in map(cells.require_column, names):
        (values,), (is_text,) = cells.parse_numbers([name])
        with np.errstate(over="ignore"):
            values = np.where(values % 1 == 0, values, values.astype(np.float32)) + 0.0
        cell_hashes = values.view(np.uint64)
        is_present = ~np.isnan(values)
        if is_text.any():
            codes, texts = cells.factorize_column(name)
            text_hashes = np.fromiter(map(_hash_text, texts), np.uint64, len(texts))
            cell_hashes[is_text] = text_hashes[codes[is_text]]
            is_marker = np.array([text.lower() in MISSING_MARKERS for text in texts])
            is_present |= is_text & ~is_marker[codes]
        name_hash = np.uint64(_hash_text(normalize_column_name(name)))
        row_hashes += _mix_bits(cell_hashes ^ name_hash) * is_present
    return row_hashes


def format_keys(row_hashes: np.ndarray) -> list[str]:
    """Format `row_hashes` as keys. The prefix "k" prevents type conversion by spreadsheets."""
    return [f"k{row_hash:016x}" for row_hash in row_hashes.tolist()]


def parse_keys(cells: Cells) -> np.ndarray:
    """Return the uint64 in each row's key, or 0 where the row has no key."""
    keys = np.zeros(len(cells), np.uint64)
    if not cells.find_column(KEY_COLUMN):
        return keys
    for index, text in enumerate(cells.get_strings(KEY_COLUMN)):
        if match := _KEY_PATTERN.fullmatch(text):
            keys[index] = int(match[1], 16)
        elif text and text.lower() not in MISSING_MARKERS:
            problem = "is not a key that `suggest` wrote. Restore the key, or remove the row."
            raise cells.make_cell_error(cells.require_column(KEY_COLUMN), index, problem)
    return keys


def _hash_text(text: str) -> int:
    normalized_text = unicodedata.normalize("NFC", " ".join(text.split())).lower()
    return xxhash.xxh3_64_intdigest(normalized_text.encode())


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """Apply the SplitMix64 finaliser to uint64 `values`."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)
