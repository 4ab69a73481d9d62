"""Studies with swept factors, linear probes, user-defined networks and the Python interface."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cli_helpers import (
    add_quick_overrides,
    get_train_error,
    list_runs,
    read_result,
    run_command,
    run_train,
    train_new_run,
)
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

from pretrain_lightning import InputError, load, sweep

ENCODER_SOURCE = """
from torch import nn

def build_encoder(width):
    layers = nn.Conv2d(1, width, 3), nn.BatchNorm2d(width), nn.GELU(), nn.Dropout(0.1)
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(32), nn.ReLU())
"""
DIGITS = load_digits()


def test_sweep_reports_swept_settings_as_factors(capsys):
    frame = sweep(*add_quick_overrides("schedule=none,s", "data.labels=200,50", "seed=range(2)"))
    assert frame["data.labels"].tolist() == [50] * 4 + [200] * 4
    assert frame["test_error"].tolist() == [
        read_result(run)["metrics"]["test_error"] for run in frame["folder"]
    ]
    assert list(pd.read_csv("outputs/s/summary.csv"))[:3] == ["schedule", "data.labels", "metric"]
    stdout = capsys.readouterr().out
    page = Path("outputs/s/report.html").read_text()
    assert "s data.labels=50 seed 1: validation" in stdout
    best_line = next(line for line in stdout.splitlines() if line.startswith("Best on validation"))
    assert all(text in page for text in (best_line, "labels to train", "data.labels=200,50"))
    assert "val_fraction" not in page
    assert Path("outputs/s/figures/data-labels.svg").exists()


def test_sweep_rejects_command_line_flag():
    with pytest.raises(InputError, match="not an override"):
        sweep("-m")


@pytest.mark.parametrize("schedule", ["none", "s"], ids=["random_weights", "pretrained"])
def test_probe_keeps_layers_frozen(schedule):
    run = train_new_run("finetune=probe", f"schedule={schedule}", "model.hidden=[64]")
    metrics = read_result(run)["metrics"]
    model = load(run)
    assert max(metrics["test_error"], metrics["test_knn_error"]) < 0.1
    assert (model.predict(DIGITS.images)["prediction"] == DIGITS.target).mean() > 0.9
    if schedule == "s":
        assert model.encode(DIGITS.images).equals(model.encode(DIGITS.images, pretrained=True))


@pytest.fixture
def regression_data():
    """Inputs whose target has a standard deviation of 5, and the overrides that read them."""
    x = np.random.default_rng(0).normal(size=(400, 3))
    np.savez("samples.npz", x=x, y=5 * x[:, 0] + 20)
    return x, ("data=arrays", "data.path=samples.npz", "data.target=y")


def test_probe_fits_regression_target(regression_data):
    _, overrides = regression_data
    assert read_result(train_new_run(*overrides, "finetune=probe"))["metrics"]["test_rmse"] < 2.5


def test_finetuned_features_differ_from_pretrained_features(regression_data):
    x, overrides = regression_data
    model = load(train_new_run(*overrides))
    assert not model.encode(x).equals(model.encode(x, pretrained=True))


def test_user_module_is_pretrained_and_loads_only_with_trust():
    Path("user_network.py").write_text(ENCODER_SOURCE)
    outcome = run_train(
        *("model=module", "model._target_=user_network.build_encoder", "+model.width=8"),
        *("logger=none", "study=s", "schedule=none,s", "schedule.epochs=3", "finetune.epochs=2"),
        "-m",
        use_quick_settings=False,
    )
    assert outcome.status == 0, outcome.err
    assert "s seed 0  layer1/step1-denoising  epoch 3/3" in outcome.err
    control_run, pretrained_run = list_runs()
    assert [len(read_result(run)["stages"]) for run in (control_run, pretrained_run)] == [1, 4]
    assert read_result(pretrained_run)["metrics"]["test_error"] < 0.15

    del sys.modules["user_network"]
    np.save("new.npy", DIGITS.images)
    assert "--trust" in run_command("predict", pretrained_run, "new.npy").err
    assert "user_network" not in sys.modules
    assert run_command("predict", pretrained_run, "new.npy", "--trust", "-o", "out.csv").status == 0
    assert (pd.read_csv("out.csv")["prediction"] == DIGITS.target).mean() > 0.85
    features = load(pretrained_run, trust=True).encode(DIGITS.images, pretrained=True)
    assert KNeighborsClassifier().fit(features, DIGITS.target).score(features, DIGITS.target) > 0.8
    assert "built-in model" in run_command("score", pretrained_run, "new.npy", "--trust").err


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        pytest.param(["model._target_=missing.net"], "No module named", id="missing_module"),
        pytest.param(
            ["model._target_=torch.nn.Linear", "+model.in_features=3", "+model.out_features=3"],
            "[1, 8, 8]",
            id="input_shape_mismatch",
        ),
    ],
)
def test_train_rejects_invalid_user_module(overrides, expected_message):
    outcome = run_train("model=module", *overrides, use_quick_settings=False)
    assert outcome.status == 2, outcome.err
    assert expected_message in outcome.err


def test_train_rejects_invalid_wandb_project():
    assert "logger.project" in get_train_error("logger=wandb", "logger.project=a/b")


def test_train_rejects_multiple_nodes_without_master_address():
    assert "MASTER_ADDR" in get_train_error("trainer.num_nodes=2")


def test_boosting_accepts_singleton_class_in_large_dataset():
    from pretrain_lightning.evaluation.baselines import _make_classifiers

    x = np.linspace(0, 1, 10_001)[:, None]
    y = np.r_[2, x[1:, 0] > 0.5].astype(int)
    classifier = next(_make_classifiers("boosting", x, 0)).set_params(max_iter=10)
    assert classifier.fit(x, y).score(x, y) > 0.9
