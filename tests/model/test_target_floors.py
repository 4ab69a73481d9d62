"""Positive regression targets get positive predictions and bounds, in every interface."""

import numpy as np
import pandas as pd
import pytest
import torch
from cli_helpers import read_result, run_command, train_new_run

from pretrain_lightning import PretrainedRegressor, load
from pretrain_lightning.data.target_range import MIN_LABEL_COUNT, TargetRange
from pretrain_lightning.data.targets import Targets
from pretrain_lightning.evaluation.conformal import ConformalCalibration

TARGET_NAMES = ["price", "count", "profit"]
FAST_OVERRIDES = "schedule=none", "finetune.epochs=15", "finetune.lr=0.02", "batch_size=32"


def make_table(row_count=200, seed=0):
    """Return a table with a positive `price`, a non-negative `count` and a signed `profit`."""
    rng = np.random.default_rng(seed)
    size, age = rng.normal(size=(2, row_count))
    price = np.exp(10 + size - age + rng.normal(0, 0.3, row_count))
    count = np.maximum(0, 5 * size + rng.normal(size=row_count)).round()
    return pd.DataFrame({"size": size, "age": age, "price": price, "count": count, "profit": age})


def train_run(table, target_names, *overrides):
    table[["size", "age", *target_names]].to_csv("table.csv", index=False)
    data_overrides = "data=table", "data.path=table.csv", f"data.target=[{','.join(target_names)}]"
    return train_new_run(*data_overrides, "data.task=regression", *FAST_OVERRIDES, *overrides)


def make_inputs():
    return 2 * make_table(seed=1)[["size", "age"]]


def test_floor_depends_on_sign_of_target():
    values = np.tile([200.0, 0.0, -3.0], (MIN_LABEL_COUNT, 1))
    indices = np.arange(MIN_LABEL_COUNT)
    assert TargetRange.fit(values, indices).floors.tolist() == [2, 0, -np.inf]
    assert np.isneginf(TargetRange.fit(values, indices[1:]).floors).all()


@pytest.mark.parametrize(
    ("holdout_label", "expected"),
    [(50, 2), (np.nan, 2), (0, 0), (-1, -np.inf)],
    ids=["positive", "missing", "zero", "negative"],
)
def test_holdout_label_affects_floor_only_by_sign(holdout_label, expected):
    values = np.append(np.full(30, 200.0), holdout_label)[:, None]
    assert TargetRange.fit(values, np.arange(30)).floors.tolist() == [expected]


@pytest.mark.parametrize("label_count", [10, 20, 40], ids="{}_labels".format)
def test_intervals_retain_coverage_if_labels_are_positive_by_chance(label_count):
    rng = np.random.default_rng(0)
    coverages = []
    for labels in rng.normal(1.7, 1, (1_500, label_count)):  # 4.5% of the values are negative.
        calibration = ConformalCalibration.fit(np.full(label_count, 1.7), labels)
        low, high = calibration.compute_bounds(np.array([1.7]), 0.9)
        low = np.maximum(low, TargetRange.fit(labels[:, None], np.arange(label_count)).floors)
        values = rng.normal(1.7, 1, 200)
        coverages.append(np.mean((low <= values) & (values <= high)))
    assert np.mean(coverages) > 0.89


def test_stored_encoder_without_value_range_has_no_floor():
    encoder = Targets(["y"], np.arange(1.0, 31)[:, None], None).fit_encoder(np.arange(30))
    legacy_encoder = type(encoder)(**encoder.model_dump(exclude={"value_range"}))
    outputs = np.array([[-5.0]])
    assert encoder.decode_predictions(outputs) > 0 > legacy_encoder.decode_predictions(outputs)


def test_floors_apply_in_cli_and_torch_export_without_increasing_error():
    run = train_run(make_table(), TARGET_NAMES)
    make_inputs().to_csv("new.csv", index=False)
    assert run_command("predict", run, "new.csv", "--interval", 0.9, "-o", "out.csv").status == 0
    output = pd.read_csv("out.csv")
    assert (output.filter(like="_price") > 0).all(axis=None)
    assert output["prediction_count"].min() == output["low_count"].min() == 0
    assert output["prediction_profit"].min() < 0

    model = load(run)
    exported = model.to_sequential()(torch.tensor(make_inputs().to_numpy()).float()).detach()
    np.testing.assert_allclose(exported, output.filter(like="prediction"), rtol=1e-3, atol=0.1)
    assert exported[:, 0].min() > 0 == exported[:, 1].min()

    table = make_table(1_000, seed=2)
    clipped = model.predict(table, interval=0.9)
    model.metadata.target.value_range = None
    unclipped = model.predict(table, interval=0.9)
    for name in ("price", "count"):
        assert unclipped[f"low_{name}"].min() < 0
        errors = [
            (frame[f"prediction_{name}"] - table[name]).abs() for frame in (clipped, unclipped)
        ]
        assert (errors[0] <= errors[1]).all()
        is_covered = [
            table[name].between(frame[f"low_{name}"], frame[f"high_{name}"])
            for frame in (clipped, unclipped)
        ]
        assert is_covered[0].sum() >= is_covered[1].sum()


def test_reported_rmse_uses_clipped_predictions():
    test_table = make_table(seed=3)[["size", "age", "count"]]
    test_table.to_csv("test.csv", index=False)
    run = train_run(make_table(), ["count"], "data.test_path=test.csv")
    predictions = load(run).predict(test_table)["prediction"]
    assert (predictions == 0).any()
    expected = np.sqrt(np.mean((predictions - test_table["count"]) ** 2))
    assert read_result(run)["metrics"]["test_rmse"] == pytest.approx(expected, rel=1e-5)


def test_update_retains_floor_until_label_is_negative():
    model = load(train_run(make_table(), ["price", "count"]))
    for seed in (4, 5):  # The second update also replays labels of the first.
        model = model.update(make_table(60, seed), epochs=1)
        assert model.metadata.target.floors[0] > 0 == model.metadata.target.floors[1]
    table = make_table(60, seed=6)
    model = model.update(table.assign(count=table["count"] - 5), epochs=1)
    bounds = model.predict(make_inputs(), interval=0.9)
    assert bounds["low_price"].min() > 0 > bounds["low_count"].min()


@pytest.mark.slow
@pytest.mark.parametrize(
    "target_names", [["price"], TARGET_NAMES], ids=["single_target", "multiple_targets"]
)
def test_floors_apply_in_onnx_export(target_names):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = load(train_run(make_table(), target_names))
    model.export("model.onnx")
    inputs = make_inputs()
    feeds = {name: inputs[name].to_numpy() for name in inputs}
    (outputs,) = onnxruntime.InferenceSession("model.onnx").run(None, feeds)
    assert outputs[:, 0].min() == pytest.approx(model.metadata.target.floors[0])
    np.testing.assert_allclose(outputs, model.predict(inputs), rtol=1e-3, atol=0.1)


@pytest.mark.slow
def test_default_regressor_predicts_positive_prices():
    table = make_table()
    estimator = PretrainedRegressor(random_state=0).fit(table[["size", "age"]], table["price"])
    assert estimator.predict(make_inputs()).min() > 0
    assert estimator.predict_interval(make_inputs()).min() > 0
