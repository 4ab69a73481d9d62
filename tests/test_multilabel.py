"""Multi-label classification."""

import numpy as np
import pandas as pd
import pytest
import torch
from cli_helpers import get_train_error, read_result, train_new_run
from sklearn.metrics import hamming_loss, log_loss

from pretrain_lightning import PretrainedClassifier, load
from pretrain_lightning.semisupervised.tasks import MultiLabel

X = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)), columns=list("abc"))
Y = pd.DataFrame({"blue": X["a"] > 0, "large": X["b"] > 0.5, "round": X["a"] + X["c"] > 1})
LABEL_LISTS = Y.apply(lambda row: "; ".join(row.index[row]) or ";", axis=1)
TABLE_OVERRIDES = (
    "data=table",
    "data.path=table.csv",
    "finetune.epochs=20",
    "finetune.lr=0.03",
    "data.folds=3",
)
INDICATOR_TARGETS = "data.target=[blue,large,round]"


def test_losses_match_sklearn():
    logits = torch.randn(40, 3)
    targets = torch.rand(40, 3).round()
    error, cross_entropy = MultiLabel().compute_sample_losses(logits, targets).mean(0).tolist()
    assert error == pytest.approx(hamming_loss(targets, logits > 0))
    assert cross_entropy == pytest.approx(log_loss(targets.flatten(), logits.sigmoid().flatten()))
    assert float(MultiLabel().loss(logits, targets)) == pytest.approx(cross_entropy)


def test_indicator_columns_and_label_lists_give_identical_predictions():
    X.join(Y[:200]).to_csv("table.csv", index=False)
    indicator_model = load(train_new_run(*TABLE_OVERRIDES, INDICATOR_TARGETS))
    X.assign(tags=LABEL_LISTS[:200]).to_csv("table.csv", index=False)
    run = train_new_run(*TABLE_OVERRIDES, "data.target=tags", "data.task=multilabel", "study=lists")
    predictions = load(run).predict(X)
    metrics = read_result(run)["metrics"]
    pd.testing.assert_frame_equal(predictions, indicator_model.predict(X))
    expected_lists = LABEL_LISTS.str.replace(" ", "").str.strip(";")
    assert np.mean(predictions["prediction"] == expected_lists) > 0.8
    assert metrics["test_error"] < metrics["test_constant_error"] / 3
    assert metrics["test_micro_f1"] > 0.85
    exported_logits = load(run).to_sequential()(torch.tensor(X.to_numpy())).detach()
    np.testing.assert_allclose(exported_logits.sigmoid(), predictions.iloc[:, 1:], atol=1e-4)
    updated_model = load(run).update(X.assign(tags=LABEL_LISTS), epochs=1)
    assert updated_model.metadata.rows_seen["labelled"] == 500


def test_logistic_baseline_learns_multilabel_targets():
    X.join(Y).to_csv("table.csv", index=False)
    run = train_new_run(*TABLE_OVERRIDES, INDICATOR_TARGETS, "schedule=logistic")
    assert read_result(run)["metrics"]["test_error"] < 0.04


def test_classifier_score_is_subset_accuracy():
    partial_y = Y.astype(float).where(X.index.to_series() < 60)
    classifier = PretrainedClassifier("none", hidden=[32]).fit(X, partial_y)
    assert classifier.classes_.tolist() == list(Y)
    assert classifier.score(X, Y) == (classifier.predict(X) == Y).all(axis=1).mean() > 0.7


def test_balanced_class_weight_raises_probability_of_rare_label():
    partial_y = Y.astype(float).where(X.index.to_series() < 60)
    classifier = PretrainedClassifier("none", hidden=[32], epochs=3)
    unweighted_probabilities = classifier.fit(X, partial_y).predict_proba(X)
    classifier.set_params(class_weight="balanced")
    balanced_probabilities = classifier.fit(X, partial_y).predict_proba(X)
    assert (balanced_probabilities > unweighted_probabilities)[:, 2].all()


def test_text_backbone_learns_multilabel_targets(bert):
    from checkpoint_helpers import make_messages

    table = make_messages(90)
    indicators = pd.get_dummies(table.iloc[:50, 1]).set_axis(list("pqr"), axis=1)
    table.join(indicators).to_csv("table.csv")
    overrides = "data=text", "data.path=table.csv", "data.target=[p,q,r]", f"backbone={bert}"
    run = train_new_run(*overrides, "data.folds=3", "logger=none", use_quick_settings=False)
    metrics = read_result(run)["metrics"]
    assert metrics["test_error"] < metrics["test_constant_error"] / 2


def test_train_rejects_indicator_columns_without_negatives():
    X.join(Y.where(Y)).to_csv("table.csv", index=False)
    error = get_train_error(*TABLE_OVERRIDES, INDICATOR_TARGETS)
    assert "Write 0 where a label does not apply" in error
