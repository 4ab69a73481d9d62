"""Listing of a directory tree, whose top-level directories may be classes."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from pretrain_lightning.data.rows import iterate_slices
from pretrain_lightning.data.source import InputBlock
from pretrain_lightning.errors import InputError, format_list
from pretrain_lightning.messages import Message, NoteKind, Setting

_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
_UNLABELLED_PATTERN = re.compile(
    r"(?i)[\W_\d]*(?:(?:un|no[nt]?|without|to)[\W_]?label(?:s|l?ed)?|unsup(?:ervised)?|unannotated)"
    r"(?:(?:[\W_]|(?-i:[A-Z])).*)?"
)
_IGNORED_PREFIXES = ("__macosx", "thumbs.db", "desktop.ini", ".")


class DirectoryListing(NamedTuple):
    root: Path
    files: list[Path]
    """File paths in sorted order."""
    notes: list[str]
    """Notes with the counts of excluded files."""

    @classmethod
    def from_path(cls, path: Path, suffixes: Collection[str]) -> DirectoryListing:
        """List the files below `path` that have one of `suffixes`.

        Symbolic links are followed. Hidden files and operating system metadata files are ignored.
        """
        all_files = [path] if path.is_file() else list(_walk_directory(path, frozenset()))
        files = [file for file in all_files if file.suffix.lower() in suffixes]
        if not files:
            raise InputError(
                f"{path} contains no file that ends in {', '.join(sorted(suffixes))}. Check the "
                "path."
            )
        excluded_counts = Counter(
            file.suffix.lower() for file in all_files if file.suffix.lower() not in suffixes
        )
        counts = format_list(
            f"{count:,} {suffix or 'without a suffix'}" for suffix, count in excluded_counts.items()
        )
        text = f"Left out: files of other kinds in {path.name} ({counts})"
        notes: list[str] = [Message(text, kind=NoteKind.EXCLUDED_DATA)] if excluded_counts else []
        return cls(path.parent if path.is_file() else path, files, notes)

    @property
    def names(self) -> pd.Index:
        start = len(self.root.parts)
        return pd.Index(["/".join(file.parts[start:]) for file in self.files], name="file")

    def iterate_blocks(self, width: int) -> Iterator[InputBlock]:
        """Yield blocks of paths, sized for `width` inputs per sample, then warn with `notes`."""
        names = self.names
        for chunk in iterate_slices(len(names), width):
            yield InputBlock(
                self.files[chunk],
                names[chunk],
                lambda *_, block_names=names[chunk]: get_top_directories(block_names),
            )
        for note in self.notes:
            warnings.warn(f"{note}.", stacklevel=1)

    def get_labels(self) -> np.ndarray | None:
        """Return the name of each file's top-level directory, or "" for an unlabelled file.

        Return None if no file has a label.
        """
        labels = np.array([label or "" for label in get_top_directories(self.names)])
        splits = sorted(name for name in set(labels) if name.lower() in _SPLIT_NAMES)
        if len(splits) > 1:
            raise InputError(
                f"{self.root} contains the splits {format_list(splits)}, which are not classes.",
                t"Pass each as {Setting('data.path')}, {Setting('data.val_path')} or "
                t"{Setting('data.test_path')}.",
            )
        return labels if (labels != "").any() else None


def get_top_directories(names: Sequence[str] | pd.Index) -> list[str | None]:
    """Return the first directory of each relative path in `names`.

    The entry is None if there is no directory, or its name means "unlabelled".
    """
    directories = (name.partition("/")[0] if "/" in name else None for name in names)
    return [
        None if not directory or _UNLABELLED_PATTERN.fullmatch(directory) else directory
        for directory in directories
    ]


def _walk_directory(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    if directory.resolve() in ancestors:  # A symbolic link forms a cycle.
        return
    with os.scandir(directory) as scanner:
        entries = sorted((entry.name, entry.is_dir()) for entry in scanner)
    for name, is_directory in entries:
        if name.lower().startswith(_IGNORED_PREFIXES):
            continue
        if is_directory:
            yield from _walk_directory(directory / name, ancestors | {directory.resolve()})
        else:
            yield directory / name
