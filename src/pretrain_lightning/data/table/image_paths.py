"""Detects a table that lists image files, which is a label file for `data=images`."""

import os
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from pretrain_lightning.command_line import PROGRAM, format_command
from pretrain_lightning.data.image.files import get_image_suffixes
from pretrain_lightning.data.table.cells import Cells
from pretrain_lightning.messages import Message, Setting

_SAMPLED_PATH_COUNT = 20


def find_image_columns(cells: Cells) -> list[str]:
    """Return the columns whose first values all end in the suffix of an image format."""
    names = []
    for name, column in cells.columns.items():
        if not pa.types.is_string(column.type):
            continue
        texts = column[:_SAMPLED_PATH_COUNT].drop_null().to_pylist()
        file_suffixes = {Path(text).suffix.lower() for text in texts}
        if file_suffixes and file_suffixes <= get_image_suffixes():
            names.append(name)
    return names


def describe_image_command(cells: Cells, name: str, target_names: Sequence[str]) -> str:
    """Return a hint to use `data=images`, for a table whose column `name` has image paths."""
    table_path = Path(cells.origin)
    paths = [text.replace("\\", "/") for text in cells.get_strings(name) if text]
    subdirectories = sorted(path for path in table_path.parent.glob("*") if path.is_dir())
    problem = f"The column {name} of {cells.origin} holds the paths of images"
    sampled_paths = paths[:_SAMPLED_PATH_COUNT]
    for root in (table_path.parent, Path(), *subdirectories):
        if table_path.is_file() and all((root / path).is_file() for path in sampled_paths):
            parent_directories = [os.path.normpath((root / path).parent) for path in paths]
            directory = os.path.commonpath(parent_directories)
            overrides: dict[str, object] = {"data": "images", "data.path": directory or "."}
            if target_names or len(cells.columns) > 1:
                overrides["data.target"] = [table_path, *target_names]
            command = format_command(PROGRAM, "train", overrides=overrides)
            return f"{problem}. To train on those, run: {command}"
    return Message(
        f"{problem}, but {paths[0]} was not found.",
        t"To train on them, set {Setting('data', 'images')}, {Setting('data.path')} to their "
        t"directory, and {Setting('data.target')} to this table.",
        estimator_hint="To train on them, pass the paths as a list.",
    )
