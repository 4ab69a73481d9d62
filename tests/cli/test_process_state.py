"""The command exits cleanly with the correct status, and the library restores global state."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

HELP_COMMAND = [sys.executable, "-B", "-m", "pretrain_lightning", "--help"]
WRITER_SCRIPT = """
import sys
from pretrain_lightning.cli import commands
commands.main = lambda _: sys.stdout.buffer.write(b"x" * 200) and 0
commands.run()
"""


@pytest.mark.parametrize("unbuffered", ["", "1"], ids=["buffered", "unbuffered"])
def test_truncated_stdout_is_reported_as_error(unbuffered):
    with Path("out.csv").open("wb") as output_file:
        process = subprocess.run(
            [sys.executable, "-B", "-c", WRITER_SCRIPT],
            stdout=output_file,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        )
    assert process.returncode == 2
    assert process.stderr == "Error: [Errno 27] File too large\n"


def test_closed_pipe_exits_without_message():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    process = subprocess.run(HELP_COMMAND, stdout=write_descriptor, stderr=subprocess.PIPE)
    os.close(write_descriptor)
    assert (process.returncode, process.stderr) == (141, b"")


def test_exit_runs_handlers_and_flushes_files_in_reference_cycles():
    setup = (
        "import atexit; atexit.register(print, 'handler')\n"
        "cycle = [open('log.txt', 'w')]; cycle.append(cycle); cycle[0].write('logged')\n"
    )
    process = subprocess.run(
        [sys.executable, "-c", setup + WRITER_SCRIPT], capture_output=True, text=True
    )
    assert process.stdout.endswith("handler\n")
    assert Path("log.txt").read_text() == "logged"


@pytest.mark.slow
def test_exit_prints_no_nanobind_leak_report():
    setup = "import pretrain_lightning.study.training, pretrain_lightning.cli.model_commands\n"
    process = subprocess.run(
        [sys.executable, "-c", setup + WRITER_SCRIPT], capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")


@pytest.mark.slow
def test_library_calls_restore_process_state():
    script_path = Path(__file__).with_name("process_snapshot.py")
    process = subprocess.run([sys.executable, script_path], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout.splitlines()[-1]) == []
