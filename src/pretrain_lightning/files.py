"""Atomic file writes, content fingerprints, and the storage format version."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Buffer, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from pretrain_lightning.errors import InputError

STDIN = Path("-")
FORMAT_VERSION = 4
"""Format version of all files in a run directory. See docs/formats.md before changing it."""

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def atomic_path(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds.

    Args:
        path: Destination. A symlink is followed, and an existing file's mode is preserved.
        durable: Whether to fsync the file, so that it survives a power failure. This is slower.
    """
    path = path.resolve()
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"{path} is read-only. Choose another name.")
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name[:200]}.partial")
    try:
        yield temporary_path
        if durable:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace a file of a run or a cache atomically. Users' paths need `outputs.write_output`."""
    with atomic_path(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def fingerprint_value(value: Any) -> str:
    """Return a digest of the JSON-serialisable `value`, independent of the order of its keys."""
    return fingerprint_bytes(json.dumps(value, sort_keys=True).encode())


def fingerprint_bytes(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def fingerprint_chunks(chunks: Iterable[Buffer]) -> str:
    """Return the digest of the concatenation of `chunks`, without holding them all in memory."""
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def fingerprint_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def escape_formula(cell: Any) -> Any:
    """Prefix `cell` with a quote if it is a string that a spreadsheet would evaluate."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) else cell


def check_format(content: Mapping[str, Any], path: Path) -> None:
    """Raise InputError if `content`, read from `path`, has a format above `FORMAT_VERSION`."""
    if content["format"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {content['format']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade pretrain-lightning."
        )
