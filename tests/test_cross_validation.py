"""SemiSupervisedKFold, and the estimators' use of scikit-learn's public interfaces."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.tree import DecisionTreeClassifier

from pretrain_lightning import (
    InputError,
    PretrainedClassifier,
    PretrainedRegressor,
    SemiSupervisedKFold,
)

X = np.zeros((100, 1))
TARGETS_BY_SCENARIO = {
    "text": ["a"] * 10 + ["b"] * 10 + [None] * 40 + [""] * 40,
    "nullable": pd.Series([0, 1] * 10 + [None] * 80, dtype="Int64"),
    "continuous": np.r_[np.linspace(0, 1, 20), [np.nan] * 80],
    "unique_integers": np.r_[np.arange(20), [np.nan] * 80],
    "multiple_targets": np.r_[np.ones((20, 2)), np.full((80, 2), np.nan)],
    "no_label_marker": [0, 1] * 10 + [-1] * 80,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scenario", TARGETS_BY_SCENARIO)
def test_labelled_samples_are_distributed_evenly_over_folds(scenario):
    splits = SemiSupervisedKFold(5, no_label=[-1]).split(X, TARGETS_BY_SCENARIO[scenario])
    folds = [test_indices for _, test_indices in splits]
    assert sorted(np.concatenate(folds)) == list(range(100))
    assert [(indices < 20).sum() for indices in folds] == [4] * 5
    if scenario == "text":
        assert [(indices < 10).sum() for indices in folds] == [2] * 5


def test_fully_labelled_folds_match_stratified_k_fold():
    y = np.random.default_rng(0).integers(3, size=100)
    np.testing.assert_equal(
        list(SemiSupervisedKFold(4).split(X, y)), list(StratifiedKFold(4).split(X, y))
    )


def test_split_rejects_fewer_labels_than_folds():
    with pytest.raises(InputError, match="n_splits=5 exceeds the 2 labelled"):
        SemiSupervisedKFold(5).split(X, [0, 1] + [None] * 98)


@pytest.mark.filterwarnings("ignore")
def test_sklearn_estimators_still_reject_nan_targets():
    with pytest.raises(ValueError, match="Input y contains NaN"):
        cross_val_score(DecisionTreeClassifier(), X, np.r_[np.nan, np.arange(99) % 2])


@pytest.mark.parametrize("estimator_class", [PretrainedClassifier, PretrainedRegressor])
def test_sample_weight_can_be_requested(estimator_class):
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = estimator_class().set_fit_request(sample_weight=True)
        estimator.set_score_request(sample_weight=False)
    assert estimator.get_metadata_routing().fit.requests == {"sample_weight": True}
