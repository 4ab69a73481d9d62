"""Coverage of conformal prediction intervals."""

import numpy as np
import pandas as pd
import pytest
from cli_helpers import run_command, train_new_run
from scipy import special, stats

from pretrain_lightning import InputError, PretrainedRegressor, load
from pretrain_lightning.evaluation.conformal import ConformalCalibration

rng = np.random.default_rng(0)


@pytest.mark.parametrize("sample_count", [19, 100, 5_000], ids="{}_residuals".format)
def test_mean_coverage_equals_level(sample_count):
    coverages = []
    for _ in range(20_000 // sample_count):
        predictions = rng.uniform(1, 9, sample_count + 1_000)
        targets = predictions + predictions * rng.standard_t(3, len(predictions))
        calibration = ConformalCalibration.fit(predictions[:sample_count], targets[:sample_count])
        low, high = calibration.compute_bounds(predictions[sample_count:], 0.9)
        test_targets = targets[sample_count:]
        coverages.append(np.mean((low <= test_targets) & (test_targets <= high)))
    assert np.mean(coverages) == pytest.approx(0.9, abs=0.015)


@pytest.mark.parametrize("sample_count", [9, 60, 99, 119, 200], ids="{}_residuals".format)
def test_expected_coverage_is_at_least_level(sample_count):
    generator = np.random.default_rng(sample_count)
    coverages = []
    for _ in range(1_500):
        predictions, noise = generator.normal(size=(2, sample_count))
        calibration = ConformalCalibration.fit(predictions, predictions + noise)
        low, high = calibration.compute_bounds(generator.normal(size=50), 0.9)
        coverages.append(special.erf((high - low) / 2 / 2**0.5).mean())
    assert np.mean(coverages) >= 0.9 - 3 * stats.sem(coverages)


@pytest.mark.parametrize("sample_count", [99, 119, 130], ids="{}_residuals".format)
def test_99_residuals_allow_level_of_99_percent(sample_count):
    predictions, targets = np.random.default_rng(0).normal(size=(2, sample_count))
    low, high = ConformalCalibration.fit(predictions, targets).compute_bounds(predictions, 0.99)
    assert (low < high).all()


def test_multi_target_intervals_have_nominal_coverage_and_adaptive_width():
    x = rng.uniform(0, 1, (2_400, 1))
    y = np.hstack([100 * x + 20 * x * rng.normal(size=x.shape), x + 0.1 * rng.normal(size=x.shape)])
    regressor = PretrainedRegressor("none", hidden=[16], epochs=40, finetune={"lr": 0.03})
    low, high = regressor.fit(x[:400], y[:400]).predict_interval(x[400:], 0.8).transpose(2, 0, 1)
    assert np.mean((low <= y[400:]) & (y[400:] <= high), 0) == pytest.approx(0.8, abs=0.05)
    assert np.corrcoef((high - low)[:, 0], x[400:, 0])[0, 1] > 0.8
    for invalid_level, message in {90: "such as 0.9", 0.9999: "at most 0.996"}.items():
        with pytest.raises(InputError, match=message):
            regressor.predict_interval(x, invalid_level)


def test_predict_command_writes_bounds_and_update_recalibrates_them():
    x = rng.normal(size=200)
    pd.DataFrame({"x": x, "y": x, "kind": x > 0}).to_csv("table.csv", index=False)
    x = rng.normal(size=200)
    pd.DataFrame({"x": x, "y": x + 9 * rng.normal(size=200), "kind": x > 0}).to_csv("noisy.csv")
    run = train_new_run("data=table", "data.path=table.csv", "data.target=y")
    result = run_command("predict", run, "table.csv", "--interval", 0.9)
    assert result.out.startswith("prediction,low,high")
    original_width, updated_width = (
        model.predict("table.csv", interval=0.9).eval("high - low").mean()
        for model in (load(run), load(run).update("noisy.csv", epochs=1))
    )
    assert updated_width > 3 * original_width


def test_predict_command_rejects_interval_for_classifier():
    x = rng.normal(size=200)
    pd.DataFrame({"x": x, "y": x, "kind": x > 0}).to_csv("table.csv", index=False)
    run = train_new_run("data=table", "data.path=table.csv", "data.target=kind")
    assert "for regression" in run_command("predict", run, "table.csv", "--interval", 0.9).err
