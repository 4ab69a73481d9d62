"""Pairwise coverage of the supported options. Every case must learn its task."""

from itertools import combinations, product
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from checkpoint_helpers import WORDS
from cli_helpers import add_quick_overrides, list_runs, read_result, run_train
from PIL import Image

from pretrain_lightning import PretrainedClassifier, PretrainedRegressor, load, sweep

OPTIONS = {
    "data_type": ["table", "arrays", "images", "text", "backbone", "table with text"],
    "task": ["classification", "regression"],
    "split": ["default", "holdout", "few labels", "test file", "group", "time"],
    "seed_count": [1, 3],
    "schedule": ["none", "ds", "probe", "logistic", "svm"],
    "interface": ["command", "sweep", "estimator"],
}
SPLIT_OVERRIDES = {
    "holdout": "data.folds=0",
    "few labels": "data.labels=40",
    "group": "data.group=site",
    "time": "data.time=row",
}
BASELINES = ("logistic", "svm")
TABLE_TYPES = ["table", "table with text"]
DATA_TYPES_BY_SPLIT = {
    "holdout": [*TABLE_TYPES, "backbone"],
    "group": TABLE_TYPES,
    "time": [*TABLE_TYPES, "arrays"],
}
SAMPLE_COUNT = 120


def is_supported(data_type, task, split, seed_count, schedule, interface):
    if interface == "estimator":
        is_single_network = (split, seed_count) == ("default", 1) and schedule not in BASELINES
        return is_single_network and data_type not in ("images", "text")
    supports_split = data_type in DATA_TYPES_BY_SPLIT.get(split, [data_type])
    return supports_split and (data_type, task) != ("images", "regression")


def generate_pairwise_cases():
    """Yield the case with the most uncovered option pairs, until every pair is covered."""
    cases = [case for case in product(*OPTIONS.values()) if is_supported(*case)]
    pairs_by_case = {case: set(combinations(case, 2)) for case in cases}
    uncovered_pairs = set().union(*pairs_by_case.values())
    while uncovered_pairs:
        best_case = max(cases, key=lambda case: len(pairs_by_case[case] & uncovered_pairs))
        uncovered_pairs -= pairs_by_case[best_case]
        yield best_case


def write_dataset(data_type, task, name, seed):
    """Write a dataset, and return its path, and its inputs and targets for an estimator."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(SAMPLE_COUNT) % 2
    y = labels if task == "classification" else 5 * labels + rng.normal(0, 0.1, SAMPLE_COUNT)
    images = rng.integers(0, 80, (SAMPLE_COUNT, 4, 4), "u1")
    images[np.arange(SAMPLE_COUNT), labels] += 150
    if data_type == "arrays":
        np.savez(f"{name}.npz", x=images, y=y)
        return f"{name}.npz", images, y
    if data_type == "images":
        for index, image in enumerate(images):
            Path(name, str(y[index])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(f"{name}/{y[index]}/{index}.png")
        return name, images, y
    if data_type != "table":
        documents = rng.integers(0, 12, (SAMPLE_COUNT, 10)) + 12 * labels[:, None]
        texts = [" ".join(WORDS[word_id] for word_id in word_ids) for word_ids in documents]
        x = pd.DataFrame({"note": texts})
    else:
        x = pd.DataFrame(images[:, :2, 0] + rng.random((SAMPLE_COUNT, 2)), columns=["a", "b"])
    if data_type in TABLE_TYPES:
        x["site"] = rng.choice(list("pqrstuvwxyz"), SAMPLE_COUNT)
    x.assign(y=y).to_csv(f"{name}.csv", index=False)
    return f"{name}.csv", x, y


@pytest.mark.parametrize(list(OPTIONS), list(generate_pairwise_cases()))
def test_option_combination_learns_its_task(
    data_type, task, split, seed_count, schedule, interface, request
):
    uses_backbone = data_type in ("backbone", "table with text")
    backbone = request.getfixturevalue("bert") if uses_backbone else "none"
    train_path, x, y = write_dataset(data_type, task, "train", 0)
    test_path, test_x, test_y = write_dataset(data_type, task, "test", 1)
    is_probe = schedule == "probe"
    schedule_name = "ds" if is_probe else schedule
    if interface == "estimator":
        estimator_class = PretrainedClassifier if task == "classification" else PretrainedRegressor
        estimator = estimator_class(
            schedule_name,
            backbone=backbone,
            hidden=[16],
            pretrain_epochs=1,
            epochs=12,
            finetune={"probe": is_probe, "lr": 0.03},
        )
        assert estimator.fit(x, y).score(test_x, test_y) > 0.8
        return

    data_preset = {"backbone": "text", "table with text": "table"}.get(data_type, data_type)
    epochs = 36 if split == "few labels" else 12  # About the same update count for every split.
    overrides = [
        f"data={data_preset}",
        f"backbone={backbone}",
        f"data.path={train_path}",
        f"schedule={schedule_name}",
        f"seed=range({seed_count})",
        f"finetune.epochs={epochs}",
        "batch_size=16",
        "finetune.lr=0.03",
        "model.hidden=[16]",
    ]
    if data_type != "images":
        overrides.append("data.target=y")
    if is_probe:
        overrides.append("finetune.probe=true")
    if split in SPLIT_OVERRIDES:
        overrides.append(SPLIT_OVERRIDES[split])
    if split == "test file":
        overrides.append(f"data.test_path={test_path}")
    if interface == "sweep":
        with mock.patch("pretrain_lightning.cli.report.write_report"):
            assert "failure" not in sweep(*add_quick_overrides(*overrides))
    else:
        process = run_train(*overrides, "-m")
        assert process.status == 0, process.err
    assert len(list_runs()) == seed_count
    for result in map(read_result, list_runs()):
        lower_bound, upper_bound = result["interval"]
        metrics = result["metrics"]
        metric = result["metric"]
        assert lower_bound <= metrics[f"test_{metric}"] <= upper_bound
        assert metrics[f"test_{metric}"] < 0.5 * metrics[f"test_constant_{metric}"]
    if schedule not in BASELINES:
        assert len(load(list_runs()[-1]).predict(test_path)) == SAMPLE_COUNT
