"""Command-line parsing, and conversion of errors to messages and exit statuses.

Commands import their dependencies lazily, so that `--help` is fast.
"""

import argparse
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from pretrain_lightning._compat import patch_warning_format
from pretrain_lightning.cli.processes import (
    buffer_standard_output,
    exit_on_signal,
    flush_standard_output,
    skip_final_collection,
)
from pretrain_lightning.errors import DivergenceError, InputError

_GC_THRESHOLDS = 100_000, 20, 100
_INFERENCE_COMMANDS = {
    "predict": "predict labels and probabilities, or values, for new samples",
    "encode": "compute the features of a layer for new samples",
    "score": "compute reconstruction error and free energy, for anomaly detection",
}


def run(argv: Sequence[str] | None = None) -> NoReturn:
    """Call `main` and exit, with the garbage collector tuned for fast start-up and shutdown.

    Imports create about a million long-lived objects. With default thresholds, Python scans them
    repeatedly during import, and takes 2 seconds to free them at exit.
    """
    gc.set_threshold(*_GC_THRESHOLDS)
    buffer_standard_output()
    exit_status: int | str | None
    try:
        exit_status = main(argv)
    except SystemExit as exit_request:  # Raised by argparse and Hydra after printing their help.
        exit_status = exit_request.code
    try:
        flush_standard_output()
    except OSError as error:
        exit_status = exit_status or _report_error(error)
    skip_final_collection()
    sys.exit(exit_status)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv[1:]`), and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    patch_warning_format()
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # torchmetrics imports onnxruntime.
    os.environ.setdefault("WANDB_SILENT", "true")
    for stream in (sys.stdout, sys.stderr):
        # The console's encoding may not cover "±" or the characters of a label.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, exit_on_signal)
    try:
        if arguments[:1] == ["train"]:
            from pretrain_lightning.cli.train import run_train_command

            return run_train_command(arguments[1:])
        options = build_parser().parse_args(arguments)
        if options.command == "report":
            from pretrain_lightning.cli.report import run_report

            run_report(options.studies, options.output, to_wandb=options.wandb)
        else:
            from pretrain_lightning.cli.model_commands import run_model_command

            run_model_command(options)
    except (InputError, DivergenceError, OSError) as error:
        return _report_error(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _report_error(error: Exception) -> int:
    """Print `error` and return the exit status. A closed pipe, as after `| head`, is silent."""
    if isinstance(error, BrokenPipeError):
        return 128 + signal.SIGPIPE
    print(f"Error: {error}", file=sys.stderr)
    return 2


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands. The arguments of `train` are parsed by Hydra instead."""
    parser = argparse.ArgumentParser(
        prog="pretrain-lightning", description="Layer-wise unsupervised pretraining."
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    subparsers.add_parser("train", help="pretrain and fine-tune, once or as a sweep (train --help)")
    _add_report_arguments(
        subparsers.add_parser("report", help="write tables, statistics and a page for studies")
    )

    def add_model_command(name: str, description: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=description, description=description)
        _add_model_arguments(subparser)
        return subparser

    for name, description in _INFERENCE_COMMANDS.items():
        _add_inference_arguments(add_model_command(name, description), name)
    _add_suggest_arguments(
        add_model_command("suggest", "select the rows, files or documents to label next")
    )
    _add_sample_arguments(
        add_model_command("sample", "generate rows or images from the pretrained model")
    )
    _add_search_arguments(
        add_model_command("search", "find the documents or images nearest to a query")
    )
    _add_update_arguments(
        add_model_command("update", "continue training on new samples, and write a new run")
    )
    export_parser = add_model_command("export", "export the network to PyTorch or ONNX")
    _add_output_argument(export_parser, "FILE", ".pt, .safetensors or .onnx", required=True)
    return parser


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", type=Path, metavar="RUN_DIR", help="a finished run, or a saved estimator"
    )
    parser.add_argument(
        "--trust", action="store_true", help="import the code that a run of model=module names"
    )
    parser.add_argument(
        "--backbone", type=Path, metavar="DIR", help="directory of the run's backbone checkpoint"
    )


def _add_input_arguments(
    parser: argparse.ArgumentParser,
    metavar: str = "INPUT",
    help_text: str = "a table, an array, a directory, or - for stdin",
) -> None:
    parser.add_argument("input", type=Path, metavar=metavar, help=help_text)
    parser.add_argument("--decimal", choices=["point", "comma"], help="the table's decimal mark")
    parser.add_argument("--encoding", help="the table's encoding")
    parser.add_argument("--sheet", help="the sheet of a workbook")


def _add_output_argument(
    parser: argparse.ArgumentParser,
    metavar: str = "OUT.csv",
    help_text: str = "default: stdout",
    *,
    required: bool = False,
) -> None:
    parser.add_argument(
        "-o", "--output", type=Path, required=required, metavar=metavar, help=help_text
    )


def _add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "studies", nargs="+", type=Path, metavar="STUDY_DIR", help="one or more study directories"
    )
    _add_output_argument(parser, "DIR", "default: the study, or report/ for several")
    parser.add_argument("--wandb", action="store_true", help="also publish a W&B Report")


def _add_inference_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    _add_input_arguments(parser)
    _add_output_argument(parser)
    if command == "predict":
        parser.add_argument(
            "--interval",
            type=float,
            metavar="LEVEL",
            help="coverage, such as 0.9; adds the columns low and high",
        )
    if command == "encode":
        parser.add_argument(
            "--layer", type=int, help="layer index, with 0 for the inputs; default: the top layer"
        )
        parser.add_argument(
            "--pretrained", action="store_true", help="use the weights before fine-tuning"
        )


def _add_suggest_arguments(parser: argparse.ArgumentParser) -> None:
    _add_input_arguments(parser, "POOL", "a table, an array or a directory")
    parser.add_argument("-n", "--count", type=int, default=50, help="sample count; default: 50")
    parser.add_argument("--target", help="label column; default: the run's target, or label")
    _add_output_argument(parser, "NEXT.csv")


def _add_sample_arguments(parser: argparse.ArgumentParser) -> None:
    _add_output_argument(parser, "FILE", ".png, .csv or .npy")
    parser.add_argument("-n", "--count", type=int, default=100, help="sample count; default: 100")
    parser.add_argument("--steps", type=int, default=1000, help="Gibbs steps; default: 1000")
    parser.add_argument("--seed", type=int, default=0, help="random seed; default: 0")


def _add_search_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("query", metavar="QUERY", help="a text, or an image file")
    parser.add_argument("-n", "--top", type=int, default=10, help="result count; default: 10")
    parser.add_argument(
        "--rerank", action="store_true", help="rerank the nearest documents by TF-IDF"
    )
    _add_output_argument(parser)


def _add_update_arguments(parser: argparse.ArgumentParser) -> None:
    _add_input_arguments(parser)
    parser.add_argument("--targets", type=Path, metavar="Y.npy", help="the labels of an array")
    parser.add_argument(
        "--keep", type=int, help="number of samples to store for replay in the next update"
    )
    parser.add_argument(
        "--epochs", type=int, help="fine-tuning epochs; default: derived from the label count"
    )
    _add_output_argument(parser, "NEW_DIR", "default: STUDY/updates/")
