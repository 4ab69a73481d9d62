"""Commands overwrite only their own output files, and detect corrupt run files."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cli_helpers import (
    assert_same_weights,
    get_train_error,
    list_runs,
    run_command,
    run_train,
    train_new_run,
)

from pretrain_lightning import DivergenceError
from pretrain_lightning.study.runs import RunDirectory

TABLE_OVERRIDES = ("data=table", "data.path=rows.csv", "data.target=y")
CORRUPTIONS = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-50]),
    "zeroed": lambda path: path.write_bytes(path.read_bytes()[:-50] + bytes(50)),
    "deleted": Path.unlink,
}


@pytest.fixture
def run():
    x = np.random.default_rng(0).normal(size=60)
    pd.DataFrame({"x": x, "y": x > 0}).to_csv("rows.csv", index=False)
    shutil.copy("rows.csv", "new.csv")
    return train_new_run(*TABLE_OVERRIDES)


def test_report_overwrites_only_report_files(run):
    Path("user").mkdir()
    Path("user/summary.csv").write_text("user content")
    assert "did not write" in run_command("report", "outputs/s", "-o", "user").err
    assert Path("user/summary.csv").read_text() == "user content"
    assert not Path("user/report.html").exists()
    for _ in range(2):
        assert run_command("report", "outputs/s").status == 0


def test_train_rejects_data_path_that_report_would_overwrite(run):
    shutil.copy("rows.csv", "outputs/s/runs.csv")
    error = get_train_error("data=table", "data.path=outputs/s/runs.csv", "data.target=y")
    assert "which is data" in error


def test_output_path_cannot_be_input_training_data_or_run_artifact(run, monkeypatch):
    other_run = train_new_run(*TABLE_OVERRIDES, "seed=1")
    base_directory = Path.cwd()
    Path("link.csv").symlink_to("rows.csv")
    monkeypatch.chdir("outputs")
    for name in ("new.csv", "rows.csv", "link.csv", other_run / "wandb-id.txt"):
        outcome = run_command(
            "predict", run, base_directory / "new.csv", "-o", base_directory / name
        )
        assert outcome.status == 2
    outcome = run_command("export", run, "-o", other_run / "model.safetensors")
    assert "part of the run" in outcome.err
    for _ in range(2):
        assert run_command("export", run, "-o", "model.safetensors").status == 0


def test_output_preserves_file_mode_and_symlink(run):
    Path("target.csv").touch(0o600)
    Path("link.csv").symlink_to("target.csv")
    assert run_command("predict", run, "new.csv", "-o", "link.csv").status == 0
    assert Path("link.csv").is_symlink()
    assert len(pd.read_csv("target.csv")) == 60
    assert Path("target.csv").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("file_name", ["model.safetensors", "pretrained.safetensors"])
def test_corrupt_model_is_rejected_and_retrained(run, file_name, corruption):
    intact_run = shutil.copytree(run, Path("intact"))
    CORRUPTIONS[corruption](run / file_name)
    outcome = run_command("score", run, "new.csv")
    assert outcome.status == 2
    assert file_name in outcome.err
    (run / "checkpoint.ckpt").touch()
    assert run_train(*TABLE_OVERRIDES).status == 0
    assert_same_weights(run, intact_run)


def test_report_skips_corrupt_images_and_does_not_recommend_corrupt_run(run):
    for file_name in ("pictures.npz", "model.safetensors"):
        CORRUPTIONS["truncated"](run / file_name)
    outcome = run_command("report", "outputs/s")
    assert outcome.status == 0
    assert "predict" not in outcome.out.replace("always predicting", "")


def test_run_with_corrupt_result_is_retrained(run):
    CORRUPTIONS["truncated"](run / "result.json")
    assert "is corrupt" in run_command("report", "outputs/s").err
    assert run_train(*TABLE_OVERRIDES).status == 0
    assert list_runs() == [run]


def test_write_result_rejects_non_finite_metric(run):
    result = RunDirectory(run).read_result()
    result.metrics["test_loss"] = float("inf")
    with pytest.raises(DivergenceError, match="test_loss is not finite"):
        RunDirectory(run).write_result(result)
    assert RunDirectory(run).is_intact()
