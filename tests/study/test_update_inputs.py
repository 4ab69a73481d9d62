"""An update validates its rows as training does, and recalibrates class probabilities."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

from pretrain_lightning import InputError, PretrainedClassifier, PretrainedRegressor, load
from pretrain_lightning.study import recalibration, updating

RNG = np.random.default_rng(0)
INPUTS = pd.DataFrame(RNG.normal(3, 1, (2_000, 12)).round(3)).add_prefix("x")
TABLE = INPUTS[:60].assign(y=INPUTS["x0"] + 1)
LABELS = np.where(INPUTS["x0"] + RNG.normal(0, 1, len(INPUTS)) > 3, "high", "low")


@pytest.fixture(scope="module")
def regressor():
    return PretrainedRegressor("none", hidden=[8], epochs=1).fit(INPUTS[:30], TABLE["y"][:30])


@pytest.fixture
def model(regressor):
    regressor.save("model")
    return load("model")


def test_totals_row_is_rejected(model):
    pd.concat([TABLE, TABLE.sum().to_frame().T]).to_csv("rows.csv", index=False)
    with pytest.raises(InputError, match="row of totals"):
        model.update("rows.csv")


def test_conflicting_labels_of_one_key_are_rejected(model):
    with pytest.raises(InputError, match="different labels for the suggestion_key k1"):
        model.update(TABLE[:3].assign(suggestion_key=["k1", "k2", "k1"]))


def test_empty_rows_are_excluded_from_training_and_prediction(model):
    separator_rows = "," * 12 + "\n" + ",".join(["NA"] * 13) + "\n"
    blocks = [TABLE[30:40].to_csv(index=False), TABLE[40:50].to_csv(index=False)]
    Path("rows.csv").write_text(separator_rows.join(blocks))
    assert np.flatnonzero(model.predict("rows.csv")["prediction"].isna()).tolist() == [10, 11, 12]
    updated_model = model.update("rows.csv", epochs=1)
    assert updated_model.metadata.rows_seen["all"] - model.metadata.rows_seen["all"] == 20


@pytest.fixture(scope="module")
def classifier():
    estimator = PretrainedClassifier("none", hidden=[64], epochs=20, class_weight={"low": 2})
    return estimator.fit(INPUTS[:100], LABELS[:100])


@pytest.mark.parametrize("row_count", [110, 200], ids=["matched_temperature", "fitted_temperature"])
def test_overconfident_update_is_recalibrated(classifier, monkeypatch, row_count):
    classifier.save("model")
    original_fit = updating.fit

    def fit_overconfident_model(*arguments, **options):
        model = original_fit(*arguments, **options)
        recalibration.apply_temperature(model, 0.1)
        return model

    monkeypatch.setattr(updating, "fit", fit_overconfident_model)

    def compute_log_loss():
        updated_model = load("model").update(INPUTS[:row_count], LABELS[:row_count], epochs=1)
        probabilities = updated_model.predict(INPUTS[200:])["probability_low"]
        labels = LABELS[200:] == "low"
        return log_loss(labels, probabilities, sample_weight=1 + labels)

    calibrated_loss = compute_log_loss()
    monkeypatch.setattr(updating, "apply_temperature", lambda *_: None)
    assert calibrated_loss < np.log(2) < compute_log_loss()


def test_temperature_preserves_class_weights(classifier):
    classifier.save("model")
    model = load("model")
    recalibration.apply_temperature(model, 1e6)
    assert model.predict(INPUTS[:5])["probability_low"].tolist() == pytest.approx([2 / 3] * 5, 1e-3)
