"""An update evaluates and calibrates only on samples whose labels no ancestor trained on."""

import numpy as np
import pandas as pd
import pytest
from cli_helpers import read_result

from pretrain_lightning import InputError, PretrainedRegressor, load
from pretrain_lightning.data.table.cells import Cells
from pretrain_lightning.data.table.row_keys import format_keys, hash_rows
from pretrain_lightning.study import updating

FEATURES = np.random.default_rng(0).normal(size=(220, 3)).round(3)
TABLE = pd.DataFrame(FEATURES[:, :2], columns=["a", "b"]).assign(y=FEATURES.sum(1))


@pytest.fixture(scope="module")
def estimator():
    regressor = PretrainedRegressor("none", hidden=[8], epochs=2)
    return regressor.fit(TABLE[["a", "b"]][:80], TABLE["y"][:80])


@pytest.fixture
def model(estimator):
    estimator.save("model")
    return load("model")


def test_chained_updates_evaluate_only_new_rows_of_cumulative_file(model):
    for start, stop in [(80, 150), (150, 220)]:
        residuals = (model.predict(TABLE)["prediction"] - TABLE["y"])[start:stop]
        TABLE[:stop].sample(frac=1, random_state=0).to_csv("rows.csv", index=False)
        model = model.update("rows.csv", epochs=1, keep=20)
        result = read_result(model.directory)
        assert result["rows_judged"] == stop - start
        assert result["metrics"]["rmse_before"] == pytest.approx((residuals**2).mean() ** 0.5, 1e-4)
        assert model.metadata.conformal[0].scores == pytest.approx(
            sorted(residuals.abs()), abs=1e-4
        )


def test_relabelled_training_rows_are_not_evaluated_or_calibrated_on(model):
    updated_model = model.update(TABLE[:80].assign(y=TABLE["y"] + 1), epochs=1)
    assert read_result(updated_model.directory)["metrics"] == {}
    assert updated_model.metadata.conformal == model.metadata.conformal


def test_model_without_fingerprints_reports_no_metrics(model):
    (model.directory / "labelled.safetensors").unlink()
    with pytest.warns(UserWarning, match="training samples cannot be identified"):
        updated_model = load(model.directory).update(TABLE, epochs=1)
    assert read_result(updated_model.directory)["metrics"] == {}
    assert updated_model.metadata.conformal == model.metadata.conformal


def run_second_update_during_first(model, monkeypatch, output_directory):
    original_fit = updating.fit

    def fit_after_second_update(*arguments, **options):
        monkeypatch.setattr(updating, "fit", original_fit)
        model.update(TABLE[80:90], epochs=1, output=output_directory)
        return original_fit(*arguments, **options)

    monkeypatch.setattr(updating, "fit", fit_after_second_update)
    return model.update(TABLE[90:110], epochs=1, output=output_directory)


def test_concurrent_updates_get_distinct_directories(model, monkeypatch):
    updated_model = run_second_update_during_first(model, monkeypatch, None)
    assert updated_model.directory.name == "model-update2"
    assert read_result(updated_model.directory.with_name("model-update1"))["rows_judged"] == 10


def test_concurrent_update_does_not_overwrite_output_directory(model, monkeypatch, tmp_path):
    with pytest.raises(InputError, match="exists already"):
        run_second_update_during_first(model, monkeypatch, "updated")
    assert read_result(tmp_path / "updated")["rows_judged"] == 10


def test_suggested_rows_are_not_evaluated(model):
    keys = format_keys(hash_rows(Cells.from_frame(TABLE[80:140]), ["a", "b"])) + [""] * 10
    TABLE[80:150].assign(suggestion_key=keys).to_csv("rows.csv", index=False)
    updated_model = model.update("rows.csv", epochs=1)
    assert read_result(updated_model.directory)["rows_judged"] == 10
    assert updated_model.metadata.conformal == model.metadata.conformal
