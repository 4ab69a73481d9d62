"""List-valued labels, unknown multi-label entries, and task inference for integer targets."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from cli_helpers import read_result, train_new_run
from sklearn.metrics import f1_score
from torch.nn import functional

from pretrain_lightning import InputError, PretrainedClassifier, load
from pretrain_lightning.data.settings import read_source
from pretrain_lightning.data.targets import Targets, TargetSpec
from pretrain_lightning.data.weighting import with_class_weights
from pretrain_lightning.evaluation.calibration import compute_multilabel_metrics, fit_temperature
from pretrain_lightning.semisupervised.tasks import MultiLabel

LABEL_NAMES = np.array(["billing", "it's late, again", "qualité"])
INPUTS = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 4)), columns=list("abcd"))
INDICATORS = INPUTS.to_numpy()[:, :3] > 0
PARTIAL_TARGETS = pd.DataFrame(INDICATORS.astype(float), columns=list("pqr"))
PARTIAL_TARGETS.loc[np.random.default_rng(1).random(400) < 0.6, "r"] = np.nan
LIST_FORMATTERS = {
    "Python": lambda mask: str(LABEL_NAMES[mask].tolist()),
    "JSON": lambda mask: json.dumps(LABEL_NAMES[mask].tolist()),
    "tuple": lambda mask: str(tuple(LABEL_NAMES[mask].tolist())),
    "set": lambda mask: str(set(LABEL_NAMES[mask].tolist())),
    "NumPy array": lambda mask: str(LABEL_NAMES[mask]),
    "NumPy scalars": lambda mask: str(list(LABEL_NAMES[mask])),
    "ids": lambda mask: str(np.array([2, 10, 11])[mask].tolist()),
    "indicators": lambda mask: str(mask.astype(int).tolist()),
    "NumPy indicators": lambda mask: str(mask.astype(float)),
    "NumPy booleans": str,
    "JSON booleans": lambda mask: json.dumps(mask.tolist()),
}


def read_targets(tags, path="table.csv", **settings):
    table = INPUTS[: len(tags)].assign(tags=tags)
    if path.endswith("csv"):
        table.to_csv(path, index=False)
    else:
        table.to_parquet(path)
    return read_source({"name": "table", "path": path, "target": "tags", **settings}).targets


@pytest.mark.parametrize("task", ["auto", "multilabel"])
@pytest.mark.parametrize("list_format", LIST_FORMATTERS)
def test_csv_lists_are_parsed_as_labels(list_format, task):
    targets = read_targets([*map(LIST_FORMATTERS[list_format], INDICATORS[:30]), None], task=task)
    np.testing.assert_array_equal(targets.values, [*INDICATORS[:30], [np.nan] * 3])
    assert targets.labels in (
        LABEL_NAMES.tolist(),
        ["2", "10", "11"],
        ["tags_1", "tags_2", "tags_3"],
    )


def test_parquet_lists_are_parsed_as_labels():
    for tags in (
        [LABEL_NAMES[mask] for mask in INDICATORS[:30]],
        list(INDICATORS[:30].astype(int)),
    ):
        targets = read_targets([*tags, None], "table.parquet")
        np.testing.assert_array_equal(targets.values, [*INDICATORS[:30], [np.nan] * 3])


def test_unquoted_lists_are_parsed_as_labels():
    targets = read_targets(["[a b, c]", "{c}", "x (y);c"], task="multilabel")
    assert targets.labels == ["a b", "c", "x (y)"]


def test_null_and_nan_indicators_are_unknown():
    targets = read_targets(["[1, null]", "[0, 1]", "[nan, 0]"])
    np.testing.assert_array_equal(targets.values, [[1, np.nan], [0, 1], [np.nan, 0]])


@pytest.mark.parametrize(
    "tags",
    [["[0, 30]", "[30, 60]"], ["(0, 1]", "(1, 2]"], ["[deleted]", "a"]],
    ids=["closed_intervals", "half_open_intervals", "bracketed_word"],
)
def test_intervals_and_bracketed_words_are_classes(tags):
    assert read_targets(tags * 5).classes == tags


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        (["[1, 0, 1]", "[1, 0]"], "expected 3 indicators"),
        (["[0.2, 0.8]", "[1, 0]"], "expected 2 indicators"),
        (["[['a'], ['b']]", "['a']"], "not a flat list"),
        (['{"a": 1, "b": 0}', '{"a": 0, "b": 1}'], "not a flat list"),
        (["['a', 'b'", "['a']"], "not a flat list"),
    ],
    ids=["unequal_lengths", "probabilities", "nested_list", "mapping", "unclosed_bracket"],
)
def test_malformed_lists_raise_input_error(tags, message):
    with pytest.raises(InputError, match=message):
        read_targets(tags * 5, task="multilabel")


def test_fit_score_and_update_accept_label_lists():
    label_lists = [LABEL_NAMES[mask].tolist() for mask in INDICATORS]
    classifier = PretrainedClassifier("none", hidden=[16], epochs=30, finetune={"lr": 0.02})
    classifier.fit(INPUTS[:100], [*label_lists[:99], None])
    assert classifier.classes_.tolist() == LABEL_NAMES.tolist()
    accuracy = (classifier.predict(INPUTS) == INDICATORS).all(1).mean()
    assert accuracy > 0.7
    for y in (
        label_lists,
        pd.Series(map(set, label_lists)),
        pd.DataFrame({"tags": label_lists}),
        INDICATORS,
    ):
        assert classifier.score(INPUTS, y) == accuracy
    assert classifier.score(INPUTS[:2], [["unseen"], None]) == 0
    classifier.save("model")
    updated_model = load("model").update(INPUTS[100:120], label_lists[100:120], epochs=1)
    updated_model = updated_model.update(
        INPUTS[120:140].assign(target=label_lists[120:140]), epochs=1
    )
    assert updated_model.metadata.rows_seen["labelled"] == 139


def test_loss_metrics_and_calibration_ignore_unknown_entries():
    logits = torch.randn(400, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    target = torch.tensor(PARTIAL_TARGETS.to_numpy(np.float32))
    mask = ~target.isnan()
    loss = MultiLabel().loss(logits, target)
    expected = functional.binary_cross_entropy_with_logits(logits[mask], target[mask])
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, logits) for value in (loss, expected)))
    logits = logits.detach()
    errors = np.ma.array((logits > 0).numpy() != INDICATORS, mask=~mask.numpy())
    np.testing.assert_allclose(
        MultiLabel().compute_sample_losses(logits, target)[:, 0], errors.mean(1), 1e-6
    )
    metrics = compute_multilabel_metrics(logits, target)
    assert metrics["micro_f1"] == pytest.approx(f1_score(target[mask], logits[mask] > 0))
    assert metrics["subset_accuracy"] == pytest.approx((errors.sum(1) == 0).mean())
    flat_temperature = fit_temperature(logits[mask][:, None], target[mask][:, None])
    assert fit_temperature(logits, target) == pytest.approx(flat_temperature)


def test_balanced_class_weights_ignore_unknown_entries():
    targets = with_class_weights(Targets.from_frame(PARTIAL_TARGETS, TargetSpec()), "balanced")
    counts = PARTIAL_TARGETS["r"].value_counts()
    assert targets.class_weights[2] == pytest.approx((counts[0] + 0.5) / (counts[1] + 0.5))


def test_baseline_learns_from_partially_labelled_samples():
    INPUTS.join(PARTIAL_TARGETS).to_csv("table.csv", index=False)
    overrides = ["data=table", "data.path=table.csv", "data.target=[p,q,r]", "data.folds=0"]
    metrics = read_result(train_new_run(*overrides, "schedule=logistic"))["metrics"]
    assert metrics["test_error"] < 0.08 < 0.4 < metrics["test_constant_error"] < 0.7


@pytest.mark.slow
def test_default_training_and_update_learn_from_partially_labelled_samples():
    INPUTS.join(PARTIAL_TARGETS)[:150].to_csv("table.csv", index=False)
    overrides = ["data=table", "data.path=table.csv", "data.target=[p,q,r]", "data.folds=3"]
    run = train_new_run(*overrides, "logger=none", use_quick_settings=False)
    assert np.isfinite(list(read_result(run)["metrics"].values())).all()
    INPUTS.join(PARTIAL_TARGETS)[150:200].to_csv("new.csv", index=False, na_rep="NA")
    updated_model = load(run).update("new.csv", epochs=2)
    assert updated_model.metadata.rows_seen["labelled"] == 200
    for model in (load(run), updated_model):
        predictions = model.predict(INPUTS[200:])["probability_r"] > 0.5
        assert predictions[INDICATORS[200:, 2]].mean() > 0.8
        assert predictions[~INDICATORS[200:, 2]].mean() < 0.2


@pytest.mark.slow
def test_pseudo_labels_impute_unknown_entries(bert):
    from checkpoint_helpers import make_messages

    table = make_messages(90)
    targets = pd.get_dummies(table.iloc[:60, 1]).set_axis(list("pqr"), axis=1).astype(float)
    targets.iloc[::2, 2] = np.nan
    table.join(targets).to_csv("table.csv")
    overrides = ["data=text", "data.path=table.csv", "data.target=[p,q,r]", f"backbone={bert}"]
    run = train_new_run(*overrides, "data.folds=3", "logger=none", use_quick_settings=False)
    metrics = read_result(run)["metrics"]
    assert metrics["test_error"] < metrics["test_constant_error"] / 2


@pytest.mark.parametrize(
    ("values", "task", "hint"),
    [
        ([*range(11), 0, 0, 1], "classification", "data.task=regression"),
        ([3, 40, 7] * 4, "classification", "data.task=regression"),
        (list(range(30)) * 2, "regression", "data.task=classification"),
        ([0.0, 4.0, 9.0, 10.0], "regression", "data.task=classification"),
    ],
    ids=["11_consecutive_values", "3_repeated_values", "30_consecutive_values", "unique_values"],
)
def test_summary_reports_inferred_task_of_integer_targets(values, task, hint):
    np.savez("arrays.npz", x=INPUTS[: len(values)], y=values)
    array_source = read_source({"name": "arrays", "path": "arrays.npz", "target": "y"})
    for targets in (array_source.targets, read_targets(values)):
        assert targets.format_summary().startswith(f"Task: {task}")
        assert hint in targets.format_summary()
