"""The `train` command: sweeps, run identity, setting validation and batched seeds."""

import sys

import pandas as pd
import pytest
import torch
from cli_helpers import (
    ROOT,
    assert_same_weights,
    get_train_error,
    list_runs,
    read_result,
    run_train,
    train_new_run,
)

from pretrain_lightning import load
from pretrain_lightning.training.trials import Trial

# These sizes are not multiples of the SIMD width.
UNALIGNED_OVERRIDES = ("model.hidden=[13,7]", "batch_size=50", "trainer.accelerator=cpu")


def test_sweep_writes_report_and_matches_single_run(tmp_path):
    cpu_override = "trainer.accelerator=cpu"  # GPU results are not bitwise reproducible.
    outcome = run_train("schedule=none,ds", "seed=1,0", cpu_override, "-m", write_report_files=True)
    assert outcome.status == 0
    assert "±" in outcome.out
    assert "pretrain-lightning predict outputs/s/runs/" in outcome.out
    assert "GPU available" not in outcome.err
    summary = pd.read_csv("outputs/s/summary.csv")
    assert summary[["schedule", "n"]].to_numpy().tolist() == [["none", 2], ["ds", 2]]
    assert "<img" in (tmp_path / "outputs/s/report.html").read_text()

    single_run = train_new_run("seed=0", "study=single", cpu_override)
    assert_same_weights(single_run, tmp_path / "outputs/s/runs" / single_run.name)
    assert {"config.yaml", "model.safetensors"} <= {path.name for path in single_run.iterdir()}
    assert not (single_run / "checkpoint.ckpt").exists()


def test_default_settings_reach_low_error_on_digits():
    assert (
        read_result(train_new_run("logger=none", use_quick_settings=False))["metrics"]["test_error"]
        < 0.04
    )


def test_reported_error_equals_error_of_best_epoch():
    run = train_new_run("finetune.epochs=30", "finetune.lr=0.2", "finetune.patience=2")
    result = read_result(run)
    curve = result["stages"][-1]["curves"]["val_error"]
    assert result["metrics"]["val_error"] == min(curve) == curve[result["best_epoch"] - 1]
    assert len(curve) == result["best_epoch"] + 2 < 30


def test_only_settings_that_affect_result_create_new_run():
    first_run = train_new_run()
    outcome = run_train("logger=csv", "trainer.enable_progress_bar=false", "objective.cae.lr=0.1")
    assert "finished earlier" in outcome.out
    assert list_runs() == [first_run]
    assert train_new_run("objective.dae.noise=0.3") != first_run


def test_sweep_continues_after_failed_run(tmp_path):
    outcome = run_train("objective.rbm.optimizer=sgd", "objective.rbm.lr=1e5,0.01", "-m")
    assert outcome.status == 1
    assert "failed" in outcome.out
    assert "Lower objective.rbm.lr" in outcome.err
    assert len(list_runs()) == 1
    assert sum("Traceback" in log.read_text() for log in tmp_path.rglob("run.log")) == 1


def test_init_from_matches_end_to_end_run():
    parent_run = train_new_run()
    child_run = train_new_run(f"init_from={parent_run}", "finetune.lr=0.01")
    assert [stage["name"] for stage in read_result(child_run)["stages"]] == ["finetune"]
    assert_same_weights(child_run, train_new_run("finetune.lr=0.01"))
    # Another seed must reuse the parent's split, or it would test on pretraining samples.
    other_seed_result = read_result(train_new_run(f"init_from={parent_run}", "seed=5"))
    assert other_seed_result["settings"]["data.split_seed"] == 0


INVALID_OVERRIDES = {
    "misspelt_key": ("sed=1", "Did you mean 'seed'"),
    "misspelt_appended_key": ("+sed=1", "Did you mean 'seed'"),
    "unknown_schedule": ("schedule=xy", "Choose from"),
    "misspelt_objective": ("objective.rmb.lr=1", "Did you mean 'rbm'"),
    "unknown_objective_key": (
        "objective.rbm.learning_rate=1",
        "Choose from: epochs, optimizer, lr",
    ),
    "noise_out_of_range": ("objective.dae.noise=1.5", "less than 1"),
    "zero_batch_size": ("batch_size=0", "batch_size=0 is invalid"),
    "unknown_precision": ("precision=half", "'float32' or 'bfloat16'"),
    "zero_layer_width": ("model.hidden=[8,0]", "model.hidden.1.size=0"),
    "oversized_model": ("model.hidden=[100000,100000]", "the limit is"),
    "oversized_kernel": ("model.hidden=[{size:4,kernel:9}]", "does not fit"),
    "too_many_labels": ("data.labels=5000", "more than the"),
    "misspelt_trainer_key": ("trainer.max_epoch=1", "Did you mean 'max_epochs'"),
    "trainer_precision": ("trainer.precision=16", "use precision="),
    "missing_data_path": ("data=table", "data.path is missing"),
    "path_as_study_name": ("study=../x", "must be a name, not a path"),
}


@pytest.mark.parametrize(
    ("override", "expected_message"), INVALID_OVERRIDES.values(), ids=INVALID_OVERRIDES
)
def test_train_rejects_invalid_setting_before_training(override, expected_message):
    assert expected_message in get_train_error(override)


def test_invalid_job_aborts_sweep_before_first_run():
    assert "is invalid" in get_train_error("finetune.dropout=0.1,2", "-m")
    assert not list_runs()


def test_train_rejects_joblib_with_ddp():
    assert "joblib" in get_train_error(
        "hydra/launcher=joblib", "trainer.accelerator=cpu", "trainer.devices=2", "-m"
    )
    assert not list_runs()


def test_baselines_are_compared_with_schedules():
    outcome = run_train("schedule=ds,logistic,svm,gmm", "data.labels=200", "seed=0,1", "-m")
    assert outcome.status == 0
    baseline_runs = [run for run in list_runs() if "ds-" not in run.name]
    assert all(read_result(run)["metrics"]["test_error"] < 0.15 for run in baseline_runs)
    expected_phrases = ("svm is better than ds by", "do not differ", "cannot be compared")
    assert any(phrase in outcome.out for phrase in expected_phrases)
    assert "runs/ds-" in outcome.out.splitlines()[-1]  # Baselines store no model to recommend.


def test_generative_run_reports_likelihoods_and_samples(tmp_path):
    overrides = ["schedule.steps=[pcd]", "model.hidden=[10]", "data.binarise=threshold"]
    run = train_new_run(
        *overrides,
        "finetune.epochs=0",
        "likelihood=ais",
        "likelihood.steps=200",
        write_report_files=True,
    )
    metrics = read_result(run)["metrics"]
    assert metrics["test_log_likelihood_ais"] == pytest.approx(-metrics["test_nll"], abs=0.2)
    page = (tmp_path / "outputs/s/report.html").read_text()
    for expected_text in ("log likelihood reverse ais", 'alt="samples"', "reconstructions"):
        assert expected_text in page


def test_user_objective_is_loaded_from_config_dir(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "examples")])
    overrides = "schedule.steps=[rbm,winners]", "objective.winners.winners=4"
    run = train_new_run("--config-dir", str(ROOT / "examples/conf"), *overrides)
    assert read_result(run)["stages"][1]["name"] == "layer1/step2-winners"


def test_exploding_loss_with_small_weights_fails_run():
    model_overrides = ("schedule=none", "model.hidden=[1000,1000]", "model.activation=sigmoid")
    outcome = run_train(*model_overrides, "finetune.optimizer=sgd", "finetune.lr=20")
    assert outcome.status == 1
    assert "Lower finetune.lr" in outcome.err
    assert not list_runs()


def test_second_command_in_process_rereads_data():
    for row_count in (40, 60):
        table = pd.DataFrame({"a": torch.randn(row_count), "y": ["p", "q"] * (row_count // 2)})
        table.to_csv("table.csv", index=False)
        outcome = run_train("data=table", "data.path=table.csv", "data.target=y")
        assert f"{row_count} rows" in outcome.err


def test_dbn_supports_sampling_with_default_settings():
    assert load(train_new_run("schedule=dbn")).sample(2, steps=5).shape == (2, 8, 8)


def test_numeric_study_name_is_parsed_as_string():
    assert train_new_run("study=1.10").parents[1].name == "1.10"


def test_trainer_accepts_clipping_accumulation_and_callbacks(tmp_path):
    callback = "{_target_:pytorch_lightning.callbacks.ModelCheckpoint,dirpath:checkpoints}"
    overrides = "trainer.gradient_clip_val=1", "trainer.accumulate_grad_batches=2"
    run = train_new_run(*overrides, f"trainer.callbacks=[{callback}]", "finetune.epochs=30")
    assert read_result(run)["metrics"]["test_error"] < 0.2
    assert list(tmp_path.glob("checkpoints/*.ckpt"))


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        ("model.activation=sigmoid", "schedule.steps=[centred,cae]", "finetune.optimizer=sgd"),
        ("model.visible=gaussian", "schedule.steps=[grbm,sparse]", "finetune.adversarial=0.1"),
        ("finetune.entropy=0.1", "data.labels=40"),
        ("data.labels=30", "finetune.dropconnect=0.2", "objective.dae.corruption=salt_and_pepper"),
    ],
    ids=["defaults", "sigmoid_sgd", "gaussian_adversarial", "entropy", "dropconnect"],
)
def test_batched_seed_equals_single_run(overrides):
    overrides = (*UNALIGNED_OVERRIDES, *overrides)
    assert "seed 0 to 2" in run_train(*overrides, "seed=range(3)", "-m").err
    single_run = train_new_run(*overrides, "seed=1", "study=single")
    batched_runs = list_runs("s")
    assert_same_weights(single_run, batched_runs[1])
    assert read_result(single_run)["metrics"] == read_result(batched_runs[1])["metrics"]
    assert len({str(read_result(run)["stages"][0]["curves"]) for run in batched_runs}) == 3


def test_extended_sweep_trains_only_new_seeds():
    run_train("seed=range(2)", "-m")
    outcome = run_train("seed=range(4)", "-m")
    assert outcome.out.count("finished earlier") == 2
    assert "seed 2 to 3" in outcome.err


def test_diverging_member_does_not_affect_other_members(monkeypatch):
    build_initial_stack = Trial.build_initial_stack

    def build_stack_with_nan_for_seed_1(self):
        stack = build_initial_stack(self)
        stack[0].weight.data.mul_(float("nan") if self.spec.seed == 1 else 1)
        return stack

    monkeypatch.setattr(Trial, "build_initial_stack", build_stack_with_nan_for_seed_1)
    outcome = run_train(*UNALIGNED_OVERRIDES, "seed=range(3)", "-m")
    assert outcome.status == 1
    assert len(list_runs()) == 2
    assert "seed 1 failed: Training diverged in stage layer1/step1-rbm, epoch 1" in outcome.err
    single_run = train_new_run(*UNALIGNED_OVERRIDES, "seed=2", "study=single")
    assert_same_weights(list_runs("s")[1], single_run)
