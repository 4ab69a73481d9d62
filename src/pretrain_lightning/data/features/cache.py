"""Persistent cache of features, keyed by a hash of each sample's content."""

import os
import sqlite3
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import pooch
import xxhash

from pretrain_lightning.files import FORMAT_VERSION

MAX_ENTRY_COUNT = 1_000_000
"""Maximum number of entries per checkpoint. The oldest are evicted first."""

_LOCK_TIMEOUT_SECONDS = 60  # Other runs may be writing.
_ENVIRONMENT_ERRORS = {  # These do not indicate a corrupt file.
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_READONLY,
}


def get_cache_directory() -> Path:
    return pooch.os_cache("pretrain-lightning") / "features"


def read_or_compute(
    identity: str,
    keys: Sequence[bytes],
    compute: Callable[[list[int]], np.ndarray],
    *,
    store: bool,
) -> np.ndarray:
    """Return the features for `keys`, with shape (keys, features).

    Args:
        identity: The fingerprint of the backbone, which determines the cache file's name.
        keys: The hash of each sample's content.
        compute: Function from the indices of the uncached `keys` to their features.
        store: Whether to add the computed features to the cache.
    """
    path = get_cache_directory() / f"{identity}-{FORMAT_VERSION}.sqlite"
    indices = {key: index for index, key in enumerate(keys)}
    entries = _read_entries(path, list(indices))
    if missing_keys := [key for key in indices if key not in entries]:
        features = compute([indices[key] for key in missing_keys]).astype("<f4")
        new_entries = dict(zip(missing_keys, map(bytes, features), strict=True))
        if store:
            _write_entries(path, new_entries)
        entries |= new_entries
    return np.array([np.frombuffer(entries[key], "<f4") for key in keys])


def _read_entries(path: Path, keys: list[bytes]) -> dict[bytes, bytes]:
    """Return the features of those `keys` whose checksum is valid. SQLite itself has none."""
    records = []
    with _handle_errors(path):
        if path.exists():
            with _open_database(path) as connection:
                placeholders = ",".join("?" * len(keys))
                query = f"SELECT key, features, checksum FROM rows WHERE key IN ({placeholders})"
                records = connection.execute(query, keys).fetchall()
    return {
        key: features
        for key, features, checksum in records
        if isinstance(key, bytes)
        and isinstance(features, bytes)
        and checksum == _compute_checksum(key, features)
    }


def _write_entries(path: Path, entries: dict[bytes, bytes]) -> None:
    records = [(key, value, _compute_checksum(key, value)) for key, value in entries.items()]
    with _handle_errors(path):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with _open_database(path) as connection:
            connection.executemany("INSERT OR REPLACE INTO rows VALUES (?, ?, ?)", records)
            connection.execute(
                "DELETE FROM rows WHERE rowid <= (SELECT max(rowid) FROM rows) - ?",
                [MAX_ENTRY_COUNT],
            )


def _compute_checksum(key: bytes, features: bytes) -> bytes:
    return xxhash.xxh3_64_digest(key + features)


@contextmanager
def _open_database(path: Path) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS)) as connection, connection:
        connection.execute(
            "CREATE TABLE IF NOT EXISTS rows (key BLOB UNIQUE, features BLOB, checksum BLOB)"
        )
        yield connection


@contextmanager
def _handle_errors(path: Path) -> Iterator[None]:
    """Convert a cache error to a warning, and delete `path` if it is corrupt."""
    try:
        yield
    except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        is_unavailable = isinstance(error, OSError) or primary_code in _ENVIRONMENT_ERRORS
        # SQLite reports a corrupt version number in the file's header as a read-only database.
        if primary_code == sqlite3.SQLITE_READONLY and os.access(path, os.W_OK):
            is_unavailable = False
        if is_unavailable:
            warnings.warn(
                f"Features are not cached, since access to {path} failed: {error}.", stacklevel=1
            )
            return
        warnings.warn(f"The cache {path} is corrupt, and is rebuilt: {error}.", stacklevel=1)
        with suppress(OSError):
            path.unlink()
