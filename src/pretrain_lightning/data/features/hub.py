"""Lookup of a checkpoint's files, in a local directory or on the Hugging Face Hub."""

import glob
import math
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pretrain_lightning._compat import clamp_hub_timeouts
from pretrain_lightning.errors import InputError
from pretrain_lightning.files import fingerprint_file
from pretrain_lightning.nn.checkpoint_loading import (
    MODULES_FILE,
    list_weighted_subdirectories,
    read_modules,
)

# These match neither code nor pickles.
_FILE_PATTERNS = ["*.json", "*.jinja", "vocab*.txt", "merges.txt", "*.model", "model*.safetensors"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*"]


def is_local(name: str) -> bool:
    """Return whether `name` is a local path. Hub names never start with "/", "." or "~"."""
    return Path(name).is_absolute() or name.startswith((".", "~")) or Path(name).is_dir()


def get_local_directory(path: str) -> Path:
    directory = Path(path).expanduser().absolute()
    if not directory.is_dir():
        raise InputError("there is no such directory")
    return directory


def fetch_checkpoint(name: str, revision: str | None = None) -> Path:
    """Return the cached snapshot of `name` at `revision`, whose directory name is the commit.

    Missing files are downloaded. Without a network, the Hub client returns what it has cached.
    """
    directory = _download_snapshot(name, revision, _FILE_PATTERNS)
    if subdirectories := [path for path in list_weighted_subdirectories(directory) if path != "."]:
        patterns = [
            f"{glob.escape(path)}/{pattern}"
            for path in subdirectories
            for pattern in _FILE_PATTERNS
        ]
        _download_snapshot(name, directory.name, patterns)
    return directory


def fetch_files(name: str, commit: str | None, file_names: Collection[str]) -> Path:
    """Return the snapshot of `name` at `commit`, with no request if `file_names` are all cached."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    patterns = list(map(glob.escape, file_names))
    paths = (try_to_load_from_cache(name, file_name, revision=commit) for file_name in file_names)
    if all(isinstance(path, str) for path in paths):
        return Path(
            snapshot_download(name, revision=commit, allow_patterns=patterns, local_files_only=True)
        )
    return _download_snapshot(name, commit, patterns)


def validate_modules_are_cached(name: str, directory: Path) -> None:
    """Raise InputError if the snapshot `directory` may lack a modules.json that `name` has.

    This occurs without a network, where only transformers has cached the checkpoint.
    """
    from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

    if try_to_load_from_cache(name, MODULES_FILE, revision=directory.name) is None:
        try:
            get_cached_repo_tree(name, revision=directory.name)
        except errors.CachedRepoTreeNotFoundError as error:
            raise InputError(
                f"the Hub did not list its files, and the cached ones may lack {MODULES_FILE}, "
                f"which defines the pooling. To use them as they are, name {directory}"
            ) from error


def compute_fingerprints(directory: Path, *, with_modules: bool = True) -> dict[str, str]:
    """Return the fingerprint of each file that can affect the features, by its relative path.

    `with_modules` includes the subdirectories that modules.json lists.
    """
    subdirectories = read_modules(directory) if with_modules else {}
    paths = {
        path
        for subdirectory in (".", *subdirectories)
        for pattern in _FILE_PATTERNS
        for path in (directory / subdirectory).glob(pattern)
        if path.is_file()
    }
    return {
        path.relative_to(directory).as_posix(): fingerprint_file(path) for path in sorted(paths)
    }


def _download_snapshot(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """Download the files that match `patterns`, after printing their size to standard error."""
    from huggingface_hub import errors, snapshot_download, utils

    download: Callable[..., Any] = partial(
        snapshot_download,
        name,
        revision=revision,
        allow_patterns=list(patterns),
        ignore_patterns=_OTHER_RUNTIMES,
    )
    with clamp_hub_timeouts():
        with utils.disable_progress_bars():
            byte_count = 0
            with suppress(errors.DryRunError):  # The next call uses the cache, or raises the cause.
                byte_count = sum(
                    file.file_size for file in download(dry_run=True) if file.will_download
                )
            if not byte_count:
                return Path(download())
        print(f"Downloading {name} ({math.ceil(byte_count / 1e6):,} MB).", file=sys.stderr)
        return Path(download())
