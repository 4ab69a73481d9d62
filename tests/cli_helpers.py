"""Helpers that run the command line, in this process or in a subprocess, and inspect its runs."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors.torch
import torch

from pretrain_lightning.cli import main

ROOT = Path(__file__).parents[1]
DATA_DIRECTORY = Path(os.environ.get("PRETRAIN_LIGHTNING_DATA", ROOT.parent / "shared" / "data"))
QUICK_SETTINGS = {
    "schedule.epochs": 2,
    "finetune.epochs": 2,
    "model.hidden": "[24,16]",
    "batch_size": 128,
    "logger": "none",
    "study": "s",
    "trainer.accelerator": "auto" if torch.cuda.is_available() else "cpu",
}


def require_dataset(name):
    """Return the path of the data set `name`, or skip the test if it is missing."""
    if not (DATA_DIRECTORY / name).exists():
        pytest.skip(f"{name} is not in {DATA_DIRECTORY}; set PRETRAIN_LIGHTNING_DATA")
    return DATA_DIRECTORY / name


def add_quick_overrides(*overrides):
    """Return `overrides`, preceded by the `QUICK_SETTINGS` that they do not set."""
    overridden_keys = {override.partition("=")[0] for override in overrides}
    quick_overrides = [
        f"{key}={value}" for key, value in QUICK_SETTINGS.items() if key not in overridden_keys
    ]
    return [*quick_overrides, *overrides]


def run_command(*arguments, encoding="utf-8"):
    """Run the command in this process, and return its `status`, `out` and `err`."""
    stdout = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    stderr = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["pretrain-lightning"]),
        mock.patch("warnings.formatwarning"),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        exit_status = main(list(map(str, arguments)))
    return SimpleNamespace(
        status=exit_status, out=stdout.buffer.getvalue().decode(), err=stderr.getvalue()
    )


def run_train(*overrides, use_quick_settings=True, write_report_files=False, **options):
    """Run `train` in this process.

    Args:
        *overrides: Arguments of the command.
        small: Whether to add `QUICK_SETTINGS`.
        figures: Whether to write the report's files, which takes longer than a small run.
        **options: Keyword arguments of `run_command`.
    """
    arguments = add_quick_overrides(*overrides) if use_quick_settings else overrides
    with contextlib.ExitStack() as patches:
        if not write_report_files:
            patches.enter_context(mock.patch("pretrain_lightning.cli.report.write_report"))
        return run_command("train", *arguments, **options)


def train_new_run(*overrides, **options):
    """Run `train`, assert that it adds exactly one run, and return that run's directory."""
    existing_runs = set(list_runs())
    outcome = run_train(*overrides, **options)
    assert outcome.status == 0, outcome.err
    (run,) = set(list_runs()) - existing_runs
    return run


def get_train_error(*overrides):
    """Assert that `train` fails with a short message before any run starts, and return stderr."""
    outcome = run_train(*overrides)
    assert outcome.status == 2, outcome.err
    assert not Path("outputs").exists() or not list(Path("outputs").rglob("unfinished.json"))
    assert len(outcome.err.splitlines()) <= 2
    return outcome.err


def start_train_process(*overrides, **popen_options):
    """Start `train.py` with `QUICK_SETTINGS`, with stdout and stderr in one pipe."""
    command = [sys.executable, ROOT / "train.py", *add_quick_overrides(*overrides)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **popen_options
    )


def run_train_process(*overrides, **popen_options):
    """Run `train.py` to completion, and return its `status` and its combined output, `out`."""
    with start_train_process(*overrides, **popen_options) as process:
        try:
            output, _ = process.communicate(timeout=240)
        finally:
            process.kill()
    return SimpleNamespace(status=process.returncode, out=output)


def list_runs(study="*"):
    return sorted(
        path.parent.resolve() for path in Path().glob(f"outputs/{study}/runs/*/result.json")
    )


def read_result(run):
    return json.loads((run / "result.json").read_text())


def assert_same_weights(first_run, second_run, file_stem="model"):
    first_weights = safetensors.torch.load_file(first_run / f"{file_stem}.safetensors")
    second_weights = safetensors.torch.load_file(second_run / f"{file_stem}.safetensors")
    torch.testing.assert_close(first_weights, second_weights, atol=0, rtol=0)
