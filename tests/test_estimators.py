"""The scikit-learn estimators."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import polars
import pytest
from cli_helpers import run_command
from sklearn.datasets import load_digits
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from pretrain_lightning import (
    InputError,
    PretrainedClassifier,
    PretrainedRegressor,
    Pretrainer,
    SemiSupervisedKFold,
    load,
)

PRETRAIN_PARAMETERS = {"schedule": "s", "hidden": (16,), "pretrain_epochs": 1}
FAST_PARAMETERS = {**PRETRAIN_PARAMETERS, "epochs": 8, "finetune": {"lr": 0.05}}

rng = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "size": np.where(rng.random(200) < 0.05, np.nan, rng.normal(size=200)),
        "noise": rng.normal(size=200),
        "colour": rng.choice(["red", "blue", None], 200),
        "shop": pd.Categorical(rng.choice([3, 7], 200)),
    }
)
Y = pd.Series(np.where((X["size"] > 0) & (X["colour"] != "red"), "yes", "no"), name="bought")
PARTIAL_Y = Y.where(np.arange(200) % 3 > 0)


def make_classifier(**parameters):
    return PretrainedClassifier(**FAST_PARAMETERS | parameters)


@parametrize_with_checks(
    [make_classifier(), PretrainedRegressor(**FAST_PARAMETERS), Pretrainer(**PRETRAIN_PARAMETERS)],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "Repeated samples change the batches."
    },
)
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


def test_fit_writes_no_output_and_saved_model_loads_in_python_and_cli(capfd):
    classifier = make_classifier().fit(X, PARTIAL_Y)
    assert tuple(capfd.readouterr()) == ("", "")
    assert list(Path().iterdir()) == []
    assert classifier.score(X, Y) > 0.9
    classifier.save("model")
    assert load("model").predict(X)["prediction"].tolist() == classifier.predict(X).tolist()
    X.assign(bought=Y).to_csv("new.csv", index=False)
    assert len(run_command("predict", "model", "new.csv").out.splitlines()) == 201
    assert "200 of them labelled" in run_command("update", "model", "new.csv", "--epochs", 1).out
    with pytest.raises(InputError, match="exists already"):
        classifier.save("model")


def test_classifier_supports_cross_val_score():
    scores = cross_val_score(
        make_classifier(epochs=30),
        X,
        PARTIAL_Y.astype(object),
        cv=SemiSupervisedKFold(2),
        error_score="raise",
    )
    assert scores.min() > 0.8


def test_classifier_supports_grid_search_and_permutation_importance():
    grid = {"finetune": [{"lr": 1e-7}, {"lr": 0.05}]}
    search = GridSearchCV(make_classifier(epochs=30), grid, cv=2).fit(X, Y)
    assert search.best_params_["finetune"] == {"lr": 0.05}
    importances = permutation_importance(search.best_estimator_, X, Y, n_repeats=2).importances_mean
    assert importances[[0, 2]].min() > importances[[1, 3]].max()


def test_pretrainer_supports_pipeline_with_pandas_output():
    pretrainer = Pretrainer(**PRETRAIN_PARAMETERS).set_output(transform="pandas")
    pipeline = make_pipeline(pretrainer, LogisticRegression(alpha=0.01))
    assert pipeline.fit(X, Y).score(X, Y) > 0.85


def test_majority_label_minus_one_requires_no_label():
    y = np.where(np.arange(200) % 4, -1, Y == "yes")
    with pytest.raises(InputError, match="mostly -1"):
        make_classifier().fit(X, y)
    assert make_classifier(no_label=[-1]).fit(X, y).classes_.tolist() == [0, 1]


@pytest.mark.parametrize(
    "finetune",
    [pytest.param({}, marks=pytest.mark.slow), {"probe": True}],
    ids=["default", "frozen"],
)
def test_pretraining_lowers_error_with_few_labels(finetune):
    x, y = load_digits(return_X_y=True)
    errors_by_schedule = {"none": [], "ds": []}
    for seed in range(3):
        order = np.random.default_rng(seed).permutation(len(y))
        labelled_indices = np.concatenate([order[y[order] == digit][:5] for digit in range(10)])
        partial_y = np.where(np.isin(np.arange(len(y)), labelled_indices), y, np.nan)
        for schedule, errors in errors_by_schedule.items():
            classifier = PretrainedClassifier(schedule, finetune=finetune, random_state=seed)
            errors.append(1 - classifier.fit(x, partial_y).score(x, y))
    assert np.mean(errors_by_schedule["ds"]) < 0.9 * np.mean(errors_by_schedule["none"])


@pytest.mark.parametrize(
    "missing_value", [None, np.nan, "", pd.NA], ids=["none", "nan", "empty_string", "pandas_na"]
)
def test_fit_score_and_cross_validation_accept_missing_labels(missing_value):
    # With KFold, one of the two folds would have no labels.
    y = pd.Series([*Y[:100], *[missing_value] * 100], dtype=object)
    classifier = make_classifier(epochs=20).fit(X, y)
    assert classifier.classes_.tolist() == ["no", "yes"]
    assert classifier.score(X, y) == classifier.score(X[:100], Y[:100])
    scores = cross_val_score(classifier, X, y, cv=SemiSupervisedKFold(2), error_score="raise")
    assert scores.min() > 0.7


@pytest.mark.parametrize("estimator_class", [PretrainedClassifier, PretrainedRegressor])
def test_grid_search_accepts_nan_targets(estimator_class):
    y = (Y == "yes").astype(float).where(X.index < 100)
    estimator = estimator_class(**FAST_PARAMETERS)
    search = GridSearchCV(
        estimator, {"epochs": [20]}, cv=SemiSupervisedKFold(2), error_score="raise"
    )
    assert search.fit(X, y).best_score_ > 0.2


def test_polars_and_arrow_columns_are_matched_by_name():
    pandas_frame = X.drop(columns="shop")
    polars_frame = polars.from_pandas(pandas_frame)
    classifier = make_classifier().fit(polars_frame, polars.from_pandas(PARTIAL_Y))
    expected = make_classifier().fit(pandas_frame, PARTIAL_Y).predict(pandas_frame).tolist()
    reversed_frame = polars_frame[polars_frame.columns[::-1]]
    assert classifier.predict(reversed_frame).tolist() == expected
    for inputs in (reversed_frame, reversed_frame.lazy(), reversed_frame.to_arrow()):
        assert classifier.model_.predict(inputs)["prediction"].tolist() == expected


@pytest.mark.parametrize(
    ("fit_dtype", "predict_dtype"),
    [(bool, int), (int, bool), (bool, float)],
    ids=["bool_to_int", "int_to_bool", "bool_to_float"],
)
def test_boolean_and_numeric_flags_are_interchangeable(fit_dtype, predict_dtype):
    fit_inputs = X.assign(flag=(Y == "yes").astype(fit_dtype))
    predict_inputs = X.assign(flag=(Y == "yes").astype(predict_dtype))
    classifier = make_classifier().fit(fit_inputs, Y)
    expected = classifier.predict_proba(fit_inputs)
    assert np.array_equal(classifier.predict_proba(predict_inputs), expected)


def test_fit_accepts_interval_labels_and_index_as_categorical():
    y = pd.cut(X["size"], [-9, 0, 9])
    classifier = make_classifier(categorical=X.columns[2:]).fit(X, y)
    assert classifier.score(X, y) > 0.9
    assert (classifier.predict(X) == y)[y.notna()].mean() > 0.9


def test_excluded_column_warning_names_estimator_argument():
    with pytest.warns(UserWarning, match=r"Left out: key \(id\).*categorical="):
        make_classifier().fit(X.assign(key=[f"k{index}" for index in X.index]), Y)


@pytest.mark.parametrize(
    ("parameters", "x", "y", "message"),
    [
        ({}, X, np.resize([0, 1, 0, 1, -1], 200), r"Set no_label=\[-1\] if"),
        ({}, X.assign(noise=[f"{index} kg" for index in X.index]), Y, "column in categorical=,"),
        ({}, X, ["a"] * 200, r"Check y\."),
        ({"hidden": [15_000] * 2}, X, Y, "^hidden= gives 2,25.* weights in 10 folds"),
    ],
    ids=["minus_one_label", "numbers_with_units", "single_class", "oversized_network"],
)
def test_error_names_estimator_argument(parameters, x, y, message):
    with pytest.raises(InputError, match=message):
        PretrainedClassifier(**parameters).fit(x, y)


def test_concurrent_fits_with_same_seed_are_identical():
    def fit_and_predict(_):
        return make_classifier().fit(X, Y).predict_proba(X)

    with ThreadPoolExecutor(3) as executor:
        expected, *results = executor.map(fit_and_predict, range(3))
    assert all(np.array_equal(probabilities, expected) for probabilities in results)
