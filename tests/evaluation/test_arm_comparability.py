"""All arms of a study get the same logit corrections and the same metrics."""

import numpy as np
import pandas as pd
import pytest
from cli_helpers import list_runs, read_result, run_train, train_new_run

rng = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("data_overrides", "sweep_overrides"),
    [
        pytest.param(["data=table", "data.path=data.csv"], ["data.folds=3"], id="table"),
        pytest.param(["data=arrays", "data.path=data.npz"], [], id="arrays"),
    ],
)
def test_all_arms_correct_for_class_prior(data_overrides, sweep_overrides):
    # With balanced labels and no correction, the optimal classifier has an error rate of 31%.
    y = (rng.random(1500) < 0.1).astype(int)
    x = rng.normal(size=(1500, 1)) + y[:, None]
    pd.DataFrame({"x": x[:, 0], "y": y}).to_csv("data.csv", index=False)
    np.savez("data.npz", x=x, y=y)
    overrides = [*data_overrides, "data.target=y", "data.labels=80"]
    schedules = "schedule=none,logistic,svm,gmm,boosting"
    assert run_train(*overrides, *sweep_overrides, schedules, "-m").status == 0
    train_new_run(*overrides, "schedule=none", "finetune.probe=true")
    arm_metrics = [read_result(run)["metrics"] for run in list_runs()]
    assert max(metrics["test_error"] for metrics in arm_metrics) < 0.17
    assert max(metrics["test_loss"] for metrics in arm_metrics) < 0.45
    key_sets = {frozenset(key for key in metrics if "knn" not in key) for metrics in arm_metrics}
    assert len(key_sets) == 1


def test_precision_at_100_requires_more_than_100_documents():
    texts = [" ".join(f"w{word_id}" for word_id in rng.integers(0, 30, 8)) for _ in range(120)]
    pd.DataFrame({"text": texts, "y": list("ab") * 60}).to_csv("data.csv", index=False)
    run = train_new_run("data=text", "backbone=none", "data.path=data.csv", "data.target=y")
    assert not any("precision" in key for key in read_result(run)["metrics"])
