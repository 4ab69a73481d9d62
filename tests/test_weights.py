"""Sample weights and class weights, in every training method and interface."""

import numpy as np
import pandas as pd
import pytest
import torch
from cli_helpers import get_train_error, read_result, train_new_run
from sklearn.utils.class_weight import compute_sample_weight

from pretrain_lightning import InputError, PretrainedClassifier, PretrainedRegressor, load
from pretrain_lightning.evaluation.intervals import linearize_weighted_losses

rng = np.random.default_rng(0)
ESTIMATOR_OPTIONS = {"schedule": "none", "hidden": [16], "epochs": 20, "finetune": {"lr": 0.03}}
X = rng.normal(size=(400, 2))
IMBALANCED_Y = (X[:, 0] + rng.logistic(size=400) > 2).astype(int)
IS_TRUSTED = rng.random(400) < 0.3
TABLE_OVERRIDES = (
    "data=table",
    "data.path=t.csv",
    "data.target=y",
    "finetune.epochs=20",
    "finetune.lr=0.03",
)


def fit_classifier(class_weight=None, sample_weight=None):
    classifier = PretrainedClassifier(**ESTIMATOR_OPTIONS, class_weight=class_weight)
    return classifier.fit(X, IMBALANCED_Y, sample_weight)


def compute_log_odds(classifier):
    return np.diff(np.log(classifier.predict_proba(X)))[:, 0]


def test_class_weight_multiplies_odds():
    baseline_log_odds = compute_log_odds(fit_classifier())
    weighted_log_odds = compute_log_odds(fit_classifier({1: 5}))
    assert weighted_log_odds - baseline_log_odds == pytest.approx(np.log(5), abs=0.05)


def test_balanced_class_weight_equals_balanced_sample_weight():
    class_weighted = fit_classifier("balanced")
    sample_weighted = fit_classifier(sample_weight=compute_sample_weight("balanced", IMBALANCED_Y))
    expected = compute_log_odds(sample_weighted)
    assert compute_log_odds(class_weighted) == pytest.approx(expected, abs=1e-3)
    metrics = class_weighted.model_.record.metrics
    assert metrics["test_error"] == pytest.approx(1 - metrics["test_balanced_accuracy"])
    assert metrics["test_constant_error"] == pytest.approx(0.5)


@pytest.mark.parametrize("override", ["data.folds=3", "data.folds=0", "finetune.blend=true"])
def test_regression_fits_minority_with_large_weights(override):
    y = np.where(IS_TRUSTED, X[:, 0], -X[:, 0])
    weights = np.where(IS_TRUSTED, 1e3, 1)
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "w": weights, "y": y})[:150]
    table.to_csv("t.csv", index=False)
    run_directory = train_new_run(*TABLE_OVERRIDES, "data.weight=w", override)
    assert read_result(run_directory)["metrics"]["test_rmse"] < 0.4
    predictions = load(run_directory).predict(table[["a", "b"]])["prediction"]
    assert np.std(predictions - table["a"]) < 0.3


@pytest.mark.parametrize("override", ["schedule=logistic", "schedule=gmm", "finetune=probe"])
def test_baselines_and_probe_use_array_sample_weights(override):
    np.savez("a.npz", x=X, y=(X[:, 0] > 0) == IS_TRUSTED, w=np.where(IS_TRUSTED, 1e3, 1))
    overrides = "data=arrays", "data.path=a.npz", "data.key=x", "data.target=y", "data.weight=w"
    assert read_result(train_new_run(*overrides, override))["metrics"]["test_error"] < 0.2


def test_zero_sample_weight_equals_missing_label():
    zero_weighted = PretrainedRegressor(**ESTIMATOR_OPTIONS).fit(X, X[:, 0], IS_TRUSTED.astype(int))
    masked_y = np.where(IS_TRUSTED, X[:, 0], np.nan)
    partially_labelled = PretrainedRegressor(**ESTIMATOR_OPTIONS).fit(X, masked_y)
    assert zero_weighted.predict(X) == pytest.approx(partially_labelled.predict(X))


def test_update_preserves_class_weights():
    table = pd.DataFrame({"a": X[:, 0], "y": np.array(["no", "yes"])[IMBALANCED_Y]})
    table.to_csv("t.csv", index=False)
    model = load(train_new_run(*TABLE_OVERRIDES, "data.class_weight={yes: 9}"))
    updated_model = model.update(table)
    initial_probability = model.predict(table)["probability_yes"].mean()
    updated_probability = updated_model.predict(table)["probability_yes"].mean()
    assert initial_probability > 2 * IMBALANCED_Y.mean()
    assert updated_probability == pytest.approx(initial_probability, abs=0.04)


def test_update_error_uses_class_weights_with_and_without_weight_column():
    table = pd.DataFrame({"a": X[:, 0], "w": 1, "y": IMBALANCED_Y})
    table.to_csv("t.csv", index=False)
    new_rows = table.assign(a=table["a"] + 0.01)

    def measure_error_before_update(*overrides):
        model = load(train_new_run(*TABLE_OVERRIDES, "data.class_weight={1: 9}", *overrides))
        return read_result(model.update(new_rows, epochs=1).directory)["metrics"]["error_before"]

    error_without_column = measure_error_before_update()
    error_with_column = measure_error_before_update("data.weight=w", "study=both")
    assert error_without_column == pytest.approx(error_with_column, 0.3)


def test_linearized_losses_match_weighted_mean_and_bootstrap_standard_error():
    losses = rng.exponential(size=(300, 1))
    weights = rng.exponential(size=300)
    bootstrap_indices = rng.integers(300, size=(4_000, 300))
    bootstrap_means = np.average(losses[bootstrap_indices, 0], 1, weights[bootstrap_indices])
    linearized = linearize_weighted_losses(torch.from_numpy(losses), weights)
    assert float(linearized.mean()) == pytest.approx(np.average(losses[:, 0], weights=weights))
    assert float(linearized.std()) / 300**0.5 == pytest.approx(bootstrap_means.std(), rel=0.06)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((*TABLE_OVERRIDES, "data.weight=w"), "weight of 0 or more"),
        ((*TABLE_OVERRIDES, "data.class_weight={yes: 9}"), "the classes are 0, 1"),
        ((*TABLE_OVERRIDES[:2], "data.target=a", "data.class_weight=balanced"), "needs classes"),
    ],
    ids=["negative weight", "unknown class", "class weight for regression"],
)
def test_train_rejects_invalid_weights(overrides, message):
    pd.DataFrame({"a": X[:, 0], "w": X[:, 1], "y": IMBALANCED_Y}).to_csv("t.csv", index=False)
    assert message in get_train_error(*overrides)


def test_fit_rejects_sample_weight_of_wrong_length():
    with pytest.raises(InputError, match=r"sample_weight has the shape \(3,\)"):
        PretrainedRegressor().fit(X, IMBALANCED_Y, [1, 2, 3])
