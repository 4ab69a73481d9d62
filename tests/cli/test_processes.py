"""Sweeps with joblib, DDP and Slurm, all on the local machine."""

import gzip
import io
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from cli_helpers import (
    ROOT,
    add_quick_overrides,
    assert_same_weights,
    list_runs,
    read_result,
    run_train_process,
    start_train_process,
    train_new_run,
)

DDP_OVERRIDES = ("trainer.accelerator=cpu", "trainer.strategy=ddp", "trainer.devices=2")


@pytest.mark.slow
def test_joblib_weights_equal_serial_weights():
    outcome = run_train_process(
        "seed=0,1", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "-m"
    )
    assert outcome.status == 0, outcome.out
    assert_same_weights(list_runs("s")[1], train_new_run("seed=1", "study=serial"))


@pytest.mark.slow
def test_forked_workers_do_not_deadlock_after_multithreaded_parent():
    overrides = add_quick_overrides("schedule=logistic,ds", "seed=range(4)", "finetune.probe=true")
    code = f"import torch, pretrain_lightning as p; torch.set_num_threads(4); p.sweep(*{overrides})"
    environment = os.environ | {"OMP_NUM_THREADS": "4", "OMP_WAIT_POLICY": "passive"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=200)
    assert len(list_runs()) == 8


def test_ddp_writes_one_run_and_counts_each_sample_once():
    outcome = run_train_process(
        *DDP_OVERRIDES, "schedule.steps=[pcd,unroll]", "data.labels=100", "finetune.entropy=0.1"
    )
    assert outcome.status == 0, outcome.out
    (result,) = map(read_result, list_runs())
    assert result["settings"]["finetune.virtual"] > 0
    # The curve is reduced over both ranks, and the metric is computed by rank 0 alone.
    curve = result["stages"][-1]["curves"]["val_error"]
    assert curve[result["best_epoch"] - 1] == result["metrics"]["val_error"]


@pytest.mark.slow
def test_ddp_ranks_have_different_noise_and_equal_weights():
    script_path = Path(__file__).with_name("two_ranks.py")
    environment = os.environ | {"PYTHONPATH": str(script_path.parents[1])}
    process = subprocess.run(
        [sys.executable, script_path],
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
        timeout=240,
    )
    assert process.returncode == 0, process.stderr
    rank0_state, rank1_state = (torch.load(f"rank{rank}.pt") for rank in range(2))
    assert rank0_state.pop("noise_sum") != rank1_state.pop("noise_sum")
    torch.testing.assert_close(rank0_state, rank1_state, atol=0, rtol=0)
    assert rank0_state["accessed_indices"] == list(range(64))
    assert rank0_state["z_score"] > 2
    torch.testing.assert_close(
        rank0_state["failed_pretraining"], rank0_state["baseline"], atol=0, rtol=0
    )
    assert process.stderr.count("PretrainCallback failed") == process.stderr.count("Verdict") == 1


@pytest.mark.slow
def test_killed_ddp_run_resumes_to_same_weights():
    overrides = (*DDP_OVERRIDES, "schedule.steps=[pcd]", "schedule.epochs=60")
    with start_train_process(*overrides) as process:
        while not list(Path().rglob("checkpoint.ckpt")):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert run_train_process(*overrides).status == 0
    assert run_train_process(*overrides, "study=uninterrupted").status == 0
    assert "continued" in (list_runs("s")[0] / "run.log").read_text()
    assert_same_weights(*list_runs())


@pytest.fixture
def slurm_environment(tmp_path):
    if not shutil.which("slurmctld") or os.geteuid():
        pytest.skip("needs root and Debian's slurm-wlm")
    script_path = ROOT / "tests/cli/one-node-slurm.sh"
    with subprocess.Popen(
        [script_path, tmp_path / "slurm"], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield os.environ | {"SLURM_CONF": process.stdout.readline().strip()}
        finally:
            process.terminate()


@pytest.mark.slow
def test_requeued_slurm_job_resumes(slurm_environment):
    overrides = ("schedule.epochs=150", "schedule=s", "trainer.accelerator=cpu")
    launcher_overrides = ("hydra/launcher=submitit_slurm", "hydra.launcher.mem_gb=1")
    with start_train_process(
        *overrides, *launcher_overrides, "seed=0,1", "-m", env=slurm_environment
    ) as process:
        try:
            while not any(Path().rglob("checkpoint.ckpt")):
                assert process.poll() is None, process.stdout.read()
                time.sleep(0.05)
            for signal_name in ("TERM", "USR2"):  # Slurm sends these when it preempts a job.
                command = ["scancel", f"--signal={signal_name}", "--name=pretrain"]
                subprocess.run(command, env=slurm_environment, check=True)
                time.sleep(0.5)
            output, _ = process.communicate(timeout=400)
        finally:
            process.kill()
    assert process.returncode == 0, output
    assert any("continued" in (run / "run.log").read_text() for run in list_runs("s"))
    assert_same_weights(list_runs("s")[0], train_new_run(*overrides, "study=local"))


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_gpu_job_is_submitted_from_node_without_gpu(slurm_environment):
    outcome = run_train_process(
        "trainer.accelerator=cuda", "hydra/launcher=submitit_slurm", "-m", env=slurm_environment
    )
    # The compute node has no GPU either, so the error is raised in the submitted job.
    assert any(Path("outputs/s/launcher").rglob("*_submission.sh"))
    assert "0 cuda devices" in outcome.out
    assert "Traceback" not in outcome.out


@pytest.mark.slow
def test_two_node_weights_equal_two_local_rank_weights():
    with socket.socket() as temporary_socket:
        temporary_socket.bind(("127.0.0.1", 0))
        port = temporary_socket.getsockname()[1]
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    overrides = ("trainer.accelerator=cpu", "schedule=s")
    node_overrides = ("trainer.num_nodes=2", *overrides)
    with start_train_process(*node_overrides, env=environment | {"NODE_RANK": "1"}) as second_node:
        try:
            outcome = run_train_process(*node_overrides, env=environment | {"NODE_RANK": "0"})
            exit_statuses = (outcome.status, second_node.wait(60))
            assert exit_statuses == (0, 0), outcome.out + second_node.stdout.read()
        finally:
            second_node.kill()
    (run,) = list_runs()
    assert_same_weights(run, train_new_run(*overrides, "trainer.devices=2", "study=one_node"))


@pytest.mark.parametrize("module", [io, gzip], ids=["uncompressed", "gzip"])
def test_fast_exit_preserves_status_and_flushes_open_files(module):
    code = f"import {module.__name__} as m; file = m.open('log', 'wt'); file.write('buffered')"
    code += "; from pretrain_lightning.cli import run; run(['train', 'sed=1'])"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 2
    with module.open("log", "rt") as file:
        assert file.read() == "buffered"
