"""Commands that use the model of a finished run."""

import argparse
import io
import math
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from PIL import Image

from pretrain_lightning.data.table.preprocessor import TablePreprocessor
from pretrain_lightning.errors import InputError, format_list
from pretrain_lightning.files import STDIN, escape_formula
from pretrain_lightning.model.export import get_input_dtype, to_sequential
from pretrain_lightning.model.model import Model
from pretrain_lightning.model.onnx import TABLE_INPUTS
from pretrain_lightning.outputs import open_output, write_output
from pretrain_lightning.study.image_grid import render_sample_grid
from pretrain_lightning.study.loading import load
from pretrain_lightning.study.overwrite_guard import list_training_paths, validate_output_path
from pretrain_lightning.study.runs import RunDirectory


def run_model_command(options: argparse.Namespace) -> None:
    """Load the model in `options.run`, and execute `options.command` with it."""
    if options.trust:
        sys.path.append(str(Path.cwd()))  # `train` imports user code from the same directory.
    model = load(options.run, trust=options.trust, backbone=options.backbone)
    arguments = {
        name: value
        for name, value in vars(options).items()
        if value is not None and name not in ("run", "trust", "backbone")
    }
    command = arguments.pop("command")
    output_path = arguments.pop("output", None)
    input_path = arguments.pop("input", None)
    if command == "update":
        updated_model = model.update(input_path, output=output_path, **arguments)
        _print_update_summary(model, updated_model.directory)
        return
    if output_path:
        protected_paths = list_training_paths(RunDirectory(options.run))
        if input_path:
            protected_paths.insert(0, Path("/dev/stdin") if input_path == STDIN else input_path)
        validate_output_path(output_path, protected_paths)
    if command == "export":
        _export_model(model, output_path)
    elif command == "suggest":
        from pretrain_lightning.cli.suggest import run_suggest_command

        run_suggest_command(model, input_path, output_path, **arguments)
    elif command == "sample":
        _write_samples(model.sample(**arguments), output_path)
    elif command == "search":
        write_csv([model.search(**arguments)], output_path)
    else:
        blocks = getattr(model, f"{command}_blocks")(input_path, **arguments)
        write_csv(map(_add_row_key, blocks), output_path)


def _add_row_key(block: pd.DataFrame) -> pd.DataFrame:
    """Append the column `row` with each input row's index, unless file names identify the rows."""
    return block if block.index.name == "file" else block.assign(row=block.index)


def _print_update_summary(old_model: Model, new_directory: Path) -> None:
    result = RunDirectory(new_directory).read_result()
    old_counts = old_model.metadata.rows_seen
    sample_count = result.rows_seen["all"] - old_counts["all"]
    labelled_count = result.rows_seen["labelled"] - old_counts["labelled"]
    print(f"Trained on {sample_count:,} samples, {labelled_count:,} of them labelled.")
    for value in result.metrics.values():
        low, high = result.interval or (value, value)
        print(
            f"On the {result.rows_judged:,} labelled samples that it had not trained on, the old "
            f"model's {result.metric} was {value:.4g} (95% interval {low:.4g} to {high:.4g})."
        )
        print("This estimate does not apply to new data if these samples were suggested.")
    print(f"Wrote {new_directory}")


def _write_samples(samples: np.ndarray | pd.DataFrame, output_path: Path | None) -> None:
    """Write generated `samples` as PNG, NPY or CSV, by the suffix of `output_path`."""
    column_count = math.ceil(math.sqrt(len(samples)))
    image = render_sample_grid(samples, column_count) if isinstance(samples, np.ndarray) else None
    suffix = output_path.suffix.lower() if output_path else None
    if image is not None and suffix not in (".png", ".npy", ".csv"):
        raise InputError(
            f"The samples are images, but -o is {output_path or 'not set'}. Name a .png file, as "
            "in -o samples.png."
        )
    if output_path is None or suffix not in (".png", ".npy"):
        if isinstance(samples, np.ndarray):
            samples = pd.DataFrame(samples.reshape(len(samples), -1)).add_prefix("input_")
        write_csv([samples], output_path)
        return
    buffer = io.BytesIO()
    if suffix == ".npy" and isinstance(samples, np.ndarray):
        np.save(buffer, samples)
    elif image is not None:
        Image.fromarray(image).save(buffer, "png")
    else:
        raise InputError(f"The samples are table rows, so {output_path} must end in .csv.")
    write_output(output_path, buffer.getvalue())
    print(f"Wrote {len(samples):,} samples to {output_path}", file=sys.stderr)


def write_csv(blocks: Iterable[pd.DataFrame], output_path: Path | None) -> None:
    """Write `blocks` atomically to `output_path`, or to stdout if it is None."""
    if output_path and output_path.suffix.lower() not in (".csv", ".txt", ""):
        raise InputError(f"The output is CSV, so {output_path} must end in .csv.")
    row_count = 0
    with open_output(output_path) if output_path else nullcontext(sys.stdout.buffer) as file:
        for block_index, block in enumerate(blocks):
            frame = block.reset_index(drop=block.index.name != "file")
            for name in frame.select_dtypes(exclude=["number", "bool"]):
                values = frame[name].dropna().unique()
                frame[name] = frame[name].map({value: escape_formula(value) for value in values})
            if block_index == 0:
                header = pd.DataFrame(columns=[escape_formula(name) for name in frame])
                file.write(header.to_csv(index=False, lineterminator="\n").encode())
            table = pa.Table.from_pandas(frame, preserve_index=False)
            pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False))
            row_count += len(frame)
    if output_path:
        print(f"Wrote {row_count:,} rows to {output_path}", file=sys.stderr)


def _export_model(model: Model, output_path: Path) -> None:
    """Export `model`, and print its layers, inputs and outputs."""
    model.export(output_path)
    preprocessor = model.metadata.inputs
    target = model.metadata.target
    shape_text = "×".join(map(str, model.stack[0].input_shape))
    dtype_name = str(get_input_dtype(model.metadata)).removeprefix("torch.")
    inputs_text = f"rows of {dtype_name} {preprocessor.describe_inputs()}"
    if not isinstance(preprocessor, TablePreprocessor):
        inputs_text += f", of shape {shape_text}"
    elif output_path.suffix == ".onnx":
        column_names = format_list(preprocessor.columns, len(preprocessor.columns))
        inputs_text = f"a vector for each of {column_names}: {TABLE_INPUTS}"
    outputs_text = "the top layer's features"
    if target:
        names = format_list(target.classes or target.labels or target.names, target.output_count)
        outputs_text = names if target.scales else f"logits of {names}"
    layers = to_sequential(model.module, model.metadata)
    print(f"Wrote {output_path}\n{layers}\nInputs: {inputs_text}\nOutputs: {outputs_text}")
