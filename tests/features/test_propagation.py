"""Label propagation: diffusion, linear models, and isolation of the folds' labels."""

import numpy as np
import pytest
import torch
from checkpoint_helpers import make_messages
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import NearestNeighbors

from pretrain_lightning import Classification, Regression
from pretrain_lightning.data.features.checkpoint_spec import CheckpointSpec
from pretrain_lightning.data.splits import SplitSpec
from pretrain_lightning.data.targets import Targets, TargetSpec
from pretrain_lightning.estimators.lists import make_list_source
from pretrain_lightning.semisupervised import propagation
from pretrain_lightning.semisupervised.propagation import NeighbourGraph, fit_linear_model
from pretrain_lightning.training.spec import Spec
from pretrain_lightning.training.trials import Trial


def test_diffusion_converges_to_the_closed_form(monkeypatch):
    monkeypatch.setattr(propagation, "_DIFFUSION_STEPS", 80)
    x = torch.nn.functional.normalize(torch.randn(60, 5))
    neighbour_indices = NearestNeighbors(n_neighbors=15).fit(x).kneighbors()[1]
    adjacency = np.zeros((60, 60))
    np.put_along_axis(adjacency, neighbour_indices, 1 / np.arange(2, 17)[None], 1)
    adjacency += adjacency.T
    adjacency /= np.sqrt(np.outer(adjacency.sum(0), adjacency.sum(0)))
    expected = 0.3 * np.linalg.solve(np.eye(60) - 0.7 * adjacency, x.numpy())
    np.testing.assert_allclose(NeighbourGraph.from_features(x).diffuse(x, 0.7), expected, atol=1e-5)


@pytest.mark.parametrize(
    "width", [6, 90], ids=["more_samples_than_features", "more_features_than_samples"]
)
def test_linear_members_match_scikit_learn(width):
    x = torch.nn.functional.normalize(torch.randn(50, width))
    train_masks = torch.rand(3, 50) < 0.8
    classes = torch.bucketize(x[:, 0], x[:, 0].sort().values[[8, 20]])
    values = 3 * x[:, :2] + 1
    logits = fit_linear_model(x, classes, train_masks, Classification(), 3, 0.1)(x)
    predictions = fit_linear_model(x, values, train_masks, Regression(), 2, 0.3)(x)
    for member, train_mask in enumerate(train_masks):
        oracle = LogisticRegression(alpha=0.1, class_weight="balanced", tol=1e-8)
        expected = oracle.fit(x[train_mask], classes[train_mask]).predict_proba(x)
        np.testing.assert_allclose(logits[member].softmax(1), expected, atol=0.01)
        expected = (
            Ridge(0.3).fit(x[train_mask].numpy(), values[train_mask].numpy()).predict(x.numpy())
        )
        np.testing.assert_allclose(predictions[member], expected, atol=0.01)


def test_pseudo_labels_do_not_leak_validation_labels(bert):
    table = make_messages(200)
    table["topic"] = np.random.default_rng(0).permutation(table["topic"])
    source = make_list_source(table["text"].tolist())
    source.targets = Targets.from_frame(table[["topic"]], TargetSpec())
    CheckpointSpec(backbone=str(bert)).attach_features(source)
    trial = Trial(source, Spec(split=SplitSpec(folds=5)).resolve_auto(source))
    indices, targets, _ = trial.pseudo_labels
    is_correct = targets.argmax(-1).numpy() == source.targets.values[indices]
    validation_masks = trial.split.folds.fold_ids == np.arange(5)[:, None]
    assert is_correct[~validation_masks].all() and is_correct[validation_masks].mean() < 0.45
