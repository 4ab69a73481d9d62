"""Labels that cannot estimate the error on new samples give no test result and no interval."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cli_helpers import list_runs, read_result, run_command, run_train, train_new_run

from pretrain_lightning import InputError, PretrainedRegressor, load
from pretrain_lightning.model.suggestions import select_cluster_centres

FEATURES = np.random.default_rng(0).normal(size=(600, 2)).round(4)
POOL = pd.DataFrame(FEATURES, columns=["a", "b"])
TABLE = POOL.assign(y=np.where(FEATURES.sum(1) > 0, "high", "low"))
OVERRIDES = "data=table", "data.path=labels.csv", "data.target=y", "schedule=logistic"


def write_boundary_labels():
    POOL[:400].to_csv("pool.csv", index=False)
    TABLE[:400].query("abs(a + b) < 0.25").to_csv("labels.csv", index=False)


def test_boundary_labels_give_no_test_result_in_any_output():
    write_boundary_labels()
    sweep_overrides = "data.unlabelled=pool.csv", "data.folds=2,3", "-m"
    process = run_train(*OVERRIDES, *sweep_overrides, write_report_files=True)
    assert process.status == 0, process.err
    assert "no estimate for new rows" in process.out
    assert "data.test_path" in process.out
    assert "nan" not in process.out
    for record in map(read_result, list_runs()):
        assert all(name.startswith("val_") for name in record["metrics"])
        assert record["interval"] is record["confusion"] is None
    summary = pd.read_csv("outputs/s/summary.csv")
    assert summary[["test_mean", "test_ci_low", "test_ci_high"]].isna().all(axis=None)
    assert summary["val_mean"].notna().all()
    assert "no estimate of the error" in Path("outputs/s/report.html").read_text("utf-8")


def test_random_test_file_restores_the_test_result():
    write_boundary_labels()
    TABLE[400:].to_csv("test.csv", index=False)
    record = read_result(
        train_new_run(*OVERRIDES, "data.unlabelled=pool.csv", "data.test_path=test.csv")
    )
    lower_bound, upper_bound = record["interval"]
    assert lower_bound <= record["metrics"]["test_error"] <= upper_bound
    assert (record["rows_judged"], record["caveats"]) == (200, [])


@pytest.mark.parametrize(
    ("class_counts", "has_test_result"),
    [([2] * 6, False), ([4, 5, 4, 3], False), ([2, 12, 3, 2], True), ([10, 10], True)],
    ids=["two per class", "about four per class", "unequal counts", "ten per class"],
)
def test_small_quota_per_class_gives_no_test_result(class_counts, has_test_result):
    labels = np.repeat(list("uvwxyz")[: len(class_counts)], class_counts)
    POOL[: len(labels)].assign(y=labels).to_csv("labels.csv", index=False)
    record = read_result(train_new_run(*OVERRIDES, "data.folds=2"))
    assert ("test_error" in record["metrics"]) == has_test_result


def test_cluster_centres_give_no_prediction_intervals_until_an_update():
    values = FEATURES.sum(1)
    is_labelled = np.isin(np.arange(len(POOL)), select_cluster_centres(FEATURES, 60))
    regressor = PretrainedRegressor("none", hidden=[8], epochs=2)
    regressor.fit(POOL, np.where(is_labelled, values, np.nan))
    with pytest.raises(InputError, match=r"no prediction intervals.*random sample"):
        regressor.predict_interval(POOL)
    regressor.save("model")
    updated_model = load("model").update(POOL[:80], values[:80], epochs=1)
    bounds = updated_model.predict(POOL, interval=0.9)
    assert np.mean((bounds["low"] <= values) & (values <= bounds["high"])) > 0.8


@pytest.mark.parametrize("data_type", ["table", "text"])
def test_labels_with_suggestion_keys_give_no_test_result(data_type, monkeypatch):
    monkeypatch.setattr("pretrain_lightning.training.sampling_bias._Z_SCORE_THRESHOLD", np.inf)
    if data_type == "table":
        pool_path = Path("pool.csv")
        POOL[:60].to_csv(pool_path, index=False)
        label_overrides = "data.path=labels.csv", "data.target=label"
    else:
        pool_path = Path("pool")
        pool_path.mkdir()
        words = ["river", "stone", "garden", "winter", "music", "paper", "candle", "forest"]
        for index in range(60):
            text = " ".join(np.random.default_rng(index).choice(words, 12))
            (pool_path / f"{index}.txt").write_text(text)
        label_overrides = "data.path=pool", "data.target=labels.csv"
    data_overrides = f"data={data_type}", "backbone=none"
    run = train_new_run(*data_overrides, f"data.path={pool_path}")
    assert run_command("suggest", run, pool_path, "-n", 30, "-o", "suggested.csv").status == 0
    labels = pd.read_csv("suggested.csv").assign(label=["u", "v"] * 15)
    for table, has_test_result in [(labels, False), (labels.drop(columns="suggestion_key"), True)]:
        table.to_csv("labels.csv", index=False)
        run = train_new_run(*data_overrides, *label_overrides, "schedule=logistic", "data.folds=2")
        record = read_result(run)
        assert ("test_error" in record["metrics"]) == has_test_result
        assert (record["interval"] is not None) == has_test_result
