"""The cache in `dirpath`, which stores each stage's result under a fingerprint of its inputs."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from pretrain_lightning.errors import InputError
from pretrain_lightning.files import FORMAT_VERSION, fingerprint_value, write_atomically
from pretrain_lightning.tracing.isolation import Weights
from pretrain_lightning.training.stages.process_group import ProcessGroup
from pretrain_lightning.weights import read_weights, serialize_weights

CacheEntry = tuple[Weights, Any]
"""Tensors by name, and JSON-serialisable metadata."""


class StageCache:
    """File cache of stage results. Under DDP, only rank 0 accesses the files.

    Args:
        directory: The cache directory, or None to disable caching.
        run_key: Result of `compute_cache_key`, which is combined with the key of each entry.
        process_group: The ranks that receive the entries.
    """

    def __init__(
        self, directory: Path | None, run_key: str | None, process_group: ProcessGroup
    ) -> None:
        self._directory = directory
        self._run_key = run_key
        self._process_group = process_group
        self.hit_count = 0

    @contextmanager
    def use_checkpoint(self, key: Any) -> Iterator[Path | None]:
        """Yield the checkpoint path of a running stage, and delete the file if the block succeeds.

        The path is None under DDP, or if caching is disabled.
        """
        path = self._get_path(key, ".ckpt") if self._process_group.world_size == 1 else None
        yield path
        if path:
            path.unlink(missing_ok=True)

    def get_or_compute(self, key: Any, compute_entry: Callable[[], CacheEntry]) -> CacheEntry:
        """Return the entry stored under `key`, or else store and return `compute_entry()`."""
        if not (path := self._get_path(key, ".safetensors")):
            return compute_entry()
        is_rank_zero = self._process_group.global_rank == 0
        if entry := self._process_group.broadcast(_read_entry(path) if is_rank_zero else None):
            self.hit_count += 1
            return entry
        entry = compute_entry()
        if is_rank_zero:
            _write_entry(path, entry)
        return entry

    def _get_path(self, key: Any, suffix: str) -> Path | None:
        if self._directory is None:
            return None
        return self._directory / f"{fingerprint_value([self._run_key, key])}{suffix}"


def create_cache_directory(path: Path) -> Path:
    """Create `path` if necessary and return it. Raise InputError if it is not writable."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path):
            return path
    except OSError as error:
        raise InputError(
            f"dirpath={path} cannot be written: {error.strerror}. Choose another directory."
        ) from None


def _write_entry(path: Path, entry: CacheEntry) -> None:
    tensors, metadata = entry
    arrays = {name: tensor.contiguous().numpy() for name, tensor in tensors.items()}
    header = json.dumps({"format": FORMAT_VERSION, "facts": metadata})
    write_atomically(path, serialize_weights(arrays, header))


def _read_entry(path: Path) -> CacheEntry | None:
    """Return the entry in `path`, or None if the file is missing or corrupt."""
    with suppress(InputError):
        arrays, header = read_weights(path)
        return {name: torch.tensor(array) for name, array in arrays.items()}, header["facts"]
    return None
