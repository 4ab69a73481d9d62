"""Reads documents from a table column, a directory of files, or a list."""

from collections.abc import Iterator, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pretrain_lightning.data.dialect import Dialect, find_encoding, open_text
from pretrain_lightning.data.directories import DirectoryListing
from pretrain_lightning.data.image.files import get_image_suffixes
from pretrain_lightning.data.media import as_list
from pretrain_lightning.data.rows import iterate_slices
from pretrain_lightning.data.source import InputBlock
from pretrain_lightning.data.table.files import read_inference_blocks
from pretrain_lightning.data.table.preprocessor import read_column_slice
from pretrain_lightning.errors import InputError

TEXT_SUFFIXES = {".md", ".rst", ".text", ".txt"}


def read_document_blocks(
    samples: Any, column: str | None, width: int, dialect: Dialect
) -> Iterator[InputBlock]:
    """Yield `samples` in blocks whose `inputs` are lists of strings.

    Args:
        samples: Directory, text file, table, or list of strings or paths.
        column: Text column of a table. None selects the column "text".
        width: Feature count of an encoded document, which determines the block size.
        dialect: Overrides of the file format.
    """
    if _is_document_path(samples, column):
        for block in DirectoryListing.from_path(samples, TEXT_SUFFIXES).iterate_blocks(width):
            texts = as_texts(block.inputs, dialect)
            yield block._replace(inputs=texts, empty_mask=_find_blank_texts(texts))
    elif documents_and_index := as_list(samples):
        documents, index = documents_and_index
        for block_slice in iterate_slices(len(documents), width):
            texts = as_texts(documents[block_slice], dialect)
            yield InputBlock(texts, index[block_slice], empty_mask=_find_blank_texts(texts))
    else:
        for cells in read_inference_blocks(samples, [column or "text"], dialect):
            texts = cells.get_strings(column or "text")
            empty_mask = ~cells.get_nonempty_mask()
            for block_slice in iterate_slices(len(texts), width):
                yield InputBlock(
                    texts[block_slice],
                    cells.index[block_slice],
                    partial(read_column_slice, cells, block_slice),
                    empty_mask=empty_mask[block_slice],
                )


def _is_document_path(samples: Any, column: str | None) -> bool:
    """Return whether `samples` is the path of a document or a document directory, not a table."""
    if not isinstance(samples, Path):
        return False
    if samples.is_dir() and not any(samples.rglob("*.parquet")):
        return True
    return not column and samples.suffix.lower() in TEXT_SUFFIXES


def get_column_texts(block: InputBlock, name: str) -> list[str]:
    """Return the texts in the column `name` of `block`, with "" for an empty cell."""
    if block.index.name == "file" or (cells := block.read_column(name, False)) is None:
        raise InputError(f"The rows lack the column {name}, which the model reads. Add it.")
    return [cell or "" for cell in cells]


def _find_blank_texts(texts: Sequence[str]) -> np.ndarray:
    return np.array([not text.strip() for text in texts], bool)


def as_texts(documents: Sequence[Any], dialect: Dialect) -> list[str]:
    """Convert `documents` to strings: a `Path` is read, and a missing value becomes "".

    A `str` is always content, never a file name.
    """
    return [_read_document(document, dialect) for document in documents]


def _read_document(document: Any, dialect: Dialect) -> str:
    if isinstance(document, PathLike):
        if not (path := Path(document)).is_file():
            raise InputError(f"{path} does not exist. Check the path.")
        if path.suffix.lower() in get_image_suffixes():
            raise InputError(f"{path} is an image, and this model takes text. Pass a text file.")
        with open_text(path, dialect.encoding or find_encoding(path)) as file:
            return file.read()
    if not pd.api.types.is_scalar(document) or isinstance(document, bytes):
        raise InputError(f"A document must be a string or a Path, not {type(document).__name__}.")
    return "" if pd.isna(document) else str(document).encode(errors="replace").decode()
