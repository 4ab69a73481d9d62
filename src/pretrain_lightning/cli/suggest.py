"""The `suggest` command, which writes a label file for the user to complete."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pretrain_lightning.cli.contact_sheet import render_contact_sheet
from pretrain_lightning.cli.next_steps import (
    build_sample_overrides,
    build_table_overrides,
    drop_target,
    read_run_overrides,
)
from pretrain_lightning.command_line import PROGRAM, format_command
from pretrain_lightning.data.annotations import (
    DEFAULT_TARGET_COLUMN,
    FILE_COLUMN,
    ROW_COLUMN,
    format_file_names,
)
from pretrain_lightning.data.array.files import is_array_file
from pretrain_lightning.data.array.preprocessor import KeyedPreprocessor
from pretrain_lightning.data.dialect import Dialect
from pretrain_lightning.data.image.decoder import ImageDecoder
from pretrain_lightning.data.image.pages import is_image_array
from pretrain_lightning.data.source import hash_feature_blocks
from pretrain_lightning.data.table.cells import Cells, normalize_column_name
from pretrain_lightning.data.table.files import read_blocks
from pretrain_lightning.data.table.label_files import find_labelled_rows
from pretrain_lightning.data.table.row_keys import (
    KEY_COLUMN,
    format_keys,
    hash_rows,
    list_key_columns,
)
from pretrain_lightning.errors import InputError, validate_config
from pretrain_lightning.files import STDIN, escape_formula
from pretrain_lightning.model.model import Model
from pretrain_lightning.outputs import check_replaceable, write_output
from pretrain_lightning.presets import read_group
from pretrain_lightning.study.loading import StoredModel
from pretrain_lightning.study.runs import RunDirectory

_NUMBER_PATTERN = re.compile(r"[-+]?[\d.,]*(?:[eE][-+]?\d+)?%?")


@dataclass
class _Suggestions:
    """Selected samples, as rows of a label file."""

    frame: pd.DataFrame
    data_name: str
    """Value of the `data` override that reads the pool."""
    pool_path: Path
    """Path of the pool for the next training command."""
    images: list[Any] | None = None
    """Image paths or pixel arrays, if the samples are images."""
    is_table: bool = False
    separator: str = ","
    pool_has_labels: bool = False


def run_suggest_command(
    model: StoredModel,
    pool_path: Path,
    output_path: Path | None,
    count: int,
    target: str | None = None,
    **dialect: str,
) -> None:
    """Select samples to label, write them as CSV, and print the next training command.

    Args:
        model: Model that ranks the samples.
        pool_path: Table, array or directory of candidate samples.
        output_path: CSV file, or None for stdout. Images also get an HTML page beside it.
        count: Number of samples to select.
        target: Name of the label column, or None for the model's targets.
        **dialect: Settings for reading a table file.
    """
    target_names = _get_target_names(model, target)
    is_stream = pool_path.exists() and not (pool_path.is_file() or pool_path.is_dir())
    if pool_path == STDIN or is_stream:
        raise InputError(
            f"The pool {pool_path} is read twice, so it cannot be a pipe. Save it as a file."
        )
    decoder = _get_image_decoder(model)
    if output_path:
        _validate_output_paths(output_path, has_page=decoder is not None)
    run_overrides = read_run_overrides(RunDirectory(model.directory))
    suggestions = _select_samples(model, pool_path, count, target_names, dialect, run_overrides)
    frame = suggestions.frame
    column_names = {normalize_column_name(name): name for name in frame}
    frame[[column_names.get(normalize_column_name(name), name) for name in target_names]] = ""
    escaped_frame = frame.map(_escape_cell).rename(columns=_escape_cell)
    csv_text = escaped_frame.to_csv(sep=suggestions.separator, index=False)
    if output_path is None:
        sys.stdout.buffer.write(csv_text.encode())
        return
    page_note = ""
    if suggestions.images:
        page_path = output_path.with_suffix(".html")
        page = render_contact_sheet(
            frame, suggestions.images, decoder or ImageDecoder(), output_path.name
        )
        write_output(page_path, page)
        page_note = f", and their images to {page_path}"
    # Without a byte order mark, Excel reads UTF-8 as Windows-1252, and corrupts it on saving.
    write_output(output_path, csv_text.encode("ascii" if csv_text.isascii() else "utf-8-sig"))
    print(
        f"Wrote {len(frame):,} rows to {output_path}{page_note}. They are not a random sample, so "
        "an error measured on them does not apply to new data.",
        file=sys.stderr,
    )
    _print_training_command(model, suggestions, output_path, target_names, dialect, run_overrides)


def _select_samples(
    model: StoredModel,
    pool_path: Path,
    count: int,
    target_names: list[str],
    dialect: dict[str, str],
    run_overrides: dict[str, Any],
) -> _Suggestions:
    selection = model.choose_samples(pool_path, count, target_names, dialect)
    preprocessor = model.metadata.inputs
    if selection.files is not None:
        directory = pool_path if pool_path.is_dir() else pool_path.parent
        frame = pd.DataFrame({FILE_COLUMN: format_file_names(directory, selection.files)})
        # The name identifies a file, so its key only records that it was suggested.
        frame.insert(0, KEY_COLUMN, format_keys(hash_rows(Cells.from_frame(frame), [FILE_COLUMN])))
        if not _get_image_decoder(model):
            return _Suggestions(frame, "text", directory)
        image_paths = [directory / name for name in selection.files]
        return _Suggestions(frame, "images", directory, image_paths)
    if is_array_file(pool_path) and isinstance(preprocessor, KeyedPreprocessor):
        samples = preprocessor.load_inputs(pool_path)[selection.indices]
        flat_samples = samples.reshape(len(samples), -1).astype(np.float32)
        keys = format_keys(hash_feature_blocks([flat_samples], None))
        frame = pd.DataFrame(
            {KEY_COLUMN: keys, FILE_COLUMN: pool_path.name, ROW_COLUMN: selection.indices}
        )
        images = list(samples) if all(map(is_image_array, samples)) else None
        return _Suggestions(frame, "arrays", pool_path, images)
    is_text = run_overrides.get("data") == "text" or preprocessor.kind == "text"
    frame, separator, pool_has_labels = _read_table_rows(
        model, pool_path, selection.indices, target_names, validate_config(Dialect, dialect)
    )
    return _Suggestions(
        frame,
        "text" if is_text else "table",
        pool_path,
        is_table=True,
        separator=separator,
        pool_has_labels=pool_has_labels,
    )


def _print_training_command(
    model: Model,
    suggestions: _Suggestions,
    label_file: Path,
    target_names: list[str],
    dialect: dict[str, str],
    run_overrides: dict[str, Any],
) -> None:
    """Print the command that trains on the data of `run_overrides` and on `label_file`."""
    input_columns = model.metadata.inputs.required_columns
    data_name = suggestions.data_name
    has_other_text_layout = data_name == "text" and suggestions.is_table != bool(input_columns)
    if run_overrides.get("data") != data_name or has_other_text_layout:
        run_overrides = {}
    if suggestions.is_table:
        if model.metadata.target and model.metadata.target.names != target_names:
            run_overrides = drop_target(run_overrides)
        overrides = build_table_overrides(
            run_overrides,
            suggestions.pool_path,
            label_file,
            target_names,
            pool_has_labels=suggestions.pool_has_labels,
        )
        read_settings = dict(dialect)
        if data_name == "text" and input_columns:
            read_settings["column"] = input_columns[0]
        overrides |= {
            f"data.{key}": value
            for key, value in read_settings.items()
            if key in read_group("data")[data_name]
        }
    else:
        overrides = build_sample_overrides(run_overrides, suggestions.pool_path, label_file)
    all_overrides = {"data": data_name} | run_overrides | overrides
    print(
        f"Fill in {', '.join(target_names)}, and train again with "
        f"{format_command(overrides=overrides)}\n"
        "With default training settings, the command is:\n"
        f"  {format_command(PROGRAM, 'train', overrides=all_overrides)}",
        file=sys.stderr,
    )
    if model.metadata.target and not run_overrides:
        print("The model's original label files are not recorded, so add them.", file=sys.stderr)


def _get_target_names(model: Model, requested_name: str | None) -> list[str]:
    if model.metadata.target and requested_name is None:
        return model.metadata.target.names
    name = requested_name or DEFAULT_TARGET_COLUMN
    input_columns = map(normalize_column_name, model.metadata.inputs.required_columns)
    if normalize_column_name(name) in input_columns:
        raise InputError(
            f"The column {name} is an input of the model. Pass another column as --target, or if "
            "it contains labels, train with it as data.target."
        )
    return [name]


def _validate_output_paths(output_path: Path, *, has_page: bool) -> None:
    if output_path.suffix.lower() != ".csv":
        raise InputError(f"The output is CSV, so {output_path} must end in .csv.")
    check_replaceable(output_path)
    if has_page:
        check_replaceable(output_path.with_suffix(".html"))


def _read_table_rows(
    model: Model, pool_path: Path, indices: np.ndarray, target_names: list[str], dialect: Dialect
) -> tuple[pd.DataFrame, str, bool]:
    """Read the rows of `pool_path` at `indices`.

    Returns:
        The rows' keys and unparsed cells, a separator that is compatible with their decimal mark,
        and whether any row of the pool has a label.
    """
    frames = []
    has_labels = False
    no_label = model.metadata.target.no_label if model.metadata.target else None
    for block in read_blocks(pool_path, model.metadata.inputs.required_columns, dialect):
        has_labels |= bool(find_labelled_rows(block, target_names, no_label or None).any())
        cells = block.take_rows(np.flatnonzero(block.index.isin(indices)))
        if len(cells):
            frame = _as_text_frame(cells).drop(columns=cells.find_column(KEY_COLUMN) or [])
            hashes = hash_rows(cells, list_key_columns(cells, target_names))
            frame.insert(0, KEY_COLUMN, format_keys(hashes))
            frames.append(frame)
    separator = ";" if block.decimal == "," else ","
    return pd.concat(frames).loc[indices], separator, has_labels


def _as_text_frame(cells: Cells) -> pd.DataFrame:
    columns = {name: column.to_pylist() for name, column in cells.columns.items()}
    frame = pd.DataFrame(columns, cells.index, dtype=object)
    return frame.map(lambda cell: "" if cell is None else cell)


def _escape_cell(cell: Any) -> Any:
    """Escape `cell` against spreadsheet formulas, unless it is a number such as "-1,5"."""
    return cell if _NUMBER_PATTERN.fullmatch(str(cell)) else escape_formula(cell)


def _get_image_decoder(model: Model) -> ImageDecoder | None:
    return getattr(model.metadata.inputs, "decoder", None)
