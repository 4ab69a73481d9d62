"""Runs resume exactly after signals and write errors, and tolerate concurrent processes."""

import contextlib
import os
import resource
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from cli_helpers import (
    ROOT,
    add_quick_overrides,
    assert_same_weights,
    list_runs,
    read_result,
    run_train,
    run_train_process,
    start_train_process,
    train_new_run,
)

from pretrain_lightning.training.stages import checkpoint

LONG_RUN_OVERRIDES = ("schedule.steps=[pcd,dae]", "schedule.epochs=25", "finetune.epochs=25")


def wait_for_checkpoint(process):
    deadline = time.monotonic() + 120
    while not list(Path().glob("outputs/s/runs/*/checkpoint.ckpt")):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


def train_until_interrupted(epoch_count, *overrides, **options):
    """Run `train`, and raise KeyboardInterrupt after it has saved `epoch_count` epochs."""
    save_checkpoint = checkpoint.PipelineCheckpoint.on_epoch_recorded
    saved_count = 0

    def save_and_interrupt(self, stage):
        nonlocal saved_count
        self._next_save_time = 0
        save_checkpoint(self, stage)
        saved_count += 1
        if saved_count == epoch_count:
            raise KeyboardInterrupt

    with mock.patch.object(checkpoint.PipelineCheckpoint, "on_epoch_recorded", save_and_interrupt):
        assert run_train(*overrides, **options).status == 130


def read_curves(run):
    return [stage["curves"] for stage in read_result(run)["stages"]]


@pytest.mark.parametrize(
    ("steps", "epoch_count"),
    [
        pytest.param("centred,dae", 1, id="within_first_stage"),
        pytest.param("centred,dae", 2, id="after_first_stage"),
        pytest.param("centred,dae", 5, id="within_second_layer"),
        pytest.param("centred,dae", 9, id="within_finetuning"),
        pytest.param("centred,dae", 10, id="after_finetuning"),
        pytest.param("rbm,dbm", 5, id="dbm"),
        pytest.param("rbm,wake_sleep", 5, id="wake_sleep"),
        pytest.param("rbm,unroll", 7, id="unroll"),
    ],
)
def test_resumed_run_equals_uninterrupted_run(steps, epoch_count):
    overrides = (f"schedule.steps=[{steps}]", "trainer.accelerator=cpu")
    train_until_interrupted(epoch_count, *overrides)
    assert not list_runs()
    resumed_run = train_new_run(*overrides)
    reference_run = train_new_run(*overrides, "study=uninterrupted")
    assert "continued" in (resumed_run / "run.log").read_text()
    assert_same_weights(resumed_run, reference_run)
    assert read_curves(resumed_run) == read_curves(reference_run)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_semi_supervised_run_resumes_exactly(precision):
    overrides = (
        "schedule=s",
        "data.labels=100",
        "finetune.entropy=0.1",
        "finetune.epochs=6",
        f"precision={precision}",
        "finetune.lr=0.03",
        "trainer.accelerator=cpu",
    )
    train_until_interrupted(7, *overrides)
    resumed_run = train_new_run(*overrides)
    assert_same_weights(resumed_run, train_new_run(*overrides, "study=uninterrupted"))
    assert read_result(resumed_run)["metrics"]["test_error"] < 0.3


def test_user_module_is_not_pretrained_again_on_resume():
    layers = "{_target_:torch.nn.Flatten},{_target_:torch.nn.LazyLinear,out_features:8}"
    overrides = (
        "model=module",
        "model._target_=torch.nn.Sequential",
        "schedule=s",
        "schedule.epochs=1",
        f"+model._args_=[{layers},{{_target_:torch.nn.GELU}}]",
        "finetune.epochs=3",
        "logger=none",
        "trainer.accelerator=cpu",
    )
    train_until_interrupted(1, *overrides, "study=s", use_quick_settings=False)
    resumed_run = train_new_run(*overrides, "study=s", use_quick_settings=False)
    reference_run = train_new_run(*overrides, "study=uninterrupted", use_quick_settings=False)
    assert_same_weights(resumed_run, reference_run)
    assert_same_weights(resumed_run, reference_run, "pretrained")


@pytest.mark.parametrize(
    "signal_number",
    [
        pytest.param(signal.SIGKILL, id="SIGKILL"),
        pytest.param(signal.SIGTERM, id="SIGTERM"),
        pytest.param(signal.SIGINT, id="SIGINT", marks=pytest.mark.slow),
    ],
)
def test_run_resumes_exactly_after_signal(signal_number):
    def reset_sigint_handler():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with start_train_process(*LONG_RUN_OVERRIDES, preexec_fn=reset_sigint_handler) as process:
        wait_for_checkpoint(process)
        process.send_signal(signal_number)
        output, _ = process.communicate(timeout=60)
    assert process.returncode in (128 + signal_number, -signal.SIGKILL)
    assert not list_runs()
    if signal_number != signal.SIGKILL:
        assert "Traceback" not in output
        assert "study=s" in shlex.split(output.partition("To continue:")[2])
    resumed_run = train_new_run(*LONG_RUN_OVERRIDES)
    assert_same_weights(resumed_run, train_new_run(*LONG_RUN_OVERRIDES, "study=uninterrupted"))


@pytest.mark.slow
def test_write_error_leaves_no_partial_run():
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8_000, 8_000))

    outcome = run_train_process(preexec_fn=limit_file_size)
    assert outcome.status != 0
    assert "File too large" in outcome.out
    assert not list_runs()
    assert not list(Path().rglob("*.partial"))
    assert_same_weights(train_new_run(), train_new_run("study=uninterrupted"))


@pytest.mark.slow
def test_concurrent_processes_train_each_run_once():
    with contextlib.ExitStack() as exit_stack:
        processes = [
            exit_stack.enter_context(start_train_process("seed=range(3)", "-m")) for _ in range(2)
        ]
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert [(run / "run.log").read_text().count("started") for run in list_runs()] == [1, 1, 1]


@pytest.mark.slow
def test_printed_command_resumes_unnamed_study():
    overrides = add_quick_overrides(*LONG_RUN_OVERRIDES)
    overrides.remove("study=s")
    command = [sys.executable, ROOT / "train.py", *overrides, "seed=0,1", "-m"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not list_runs():
            time.sleep(0.01)
        process.terminate()
        resume_command = shlex.split(process.communicate()[1].partition("To continue:")[2])
    subprocess.run([sys.executable, *resume_command[1:]], check=True)
    assert len(list(Path("outputs").iterdir())) == 1
    assert len(list_runs()) == 2


@pytest.mark.slow
def test_killed_seed_groups_resume_to_same_weights():
    overrides = (*LONG_RUN_OVERRIDES, "trainer.accelerator=cpu")
    sweep_overrides = (*overrides, "seed=range(4)", "-m")
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    with start_train_process(*sweep_overrides, env=environment) as process:
        wait_for_checkpoint(process)
        process.kill()
    assert run_train_process(*sweep_overrides, env=environment).status == 0
    assert any("continued" in (run / "run.log").read_text() for run in list_runs())
    assert_same_weights(list_runs()[2], train_new_run(*overrides, "seed=2", "study=uninterrupted"))
