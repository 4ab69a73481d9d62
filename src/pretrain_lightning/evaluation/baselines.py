"""Shallow scikit-learn baselines, with a small hyperparameter search on validation samples."""

import warnings
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from pretrain_lightning.errors import InputError
from pretrain_lightning.messages import Message, Setting

BaselineName = Literal["logistic", "svm", "gmm", "boosting"]
Estimator = Any

INNER_HOLDOUT_FRACTION = 0.2
"""Fraction of the training samples used for model selection if there is no validation set."""

_MAX_VALUE_COUNT = 500_000_000
_MAX_FULL_COVARIANCE_WIDTH = 1_024
_SECONDS_PER_OPERATION = 1e-9


class Examples(NamedTuple):
    """Inputs, targets and sample weights, in the argument order of an estimator's `fit`."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_arrays(cls, x: Any, y: Any, weights: Any) -> Examples:
        """Convert array-likes to NumPy. `weights=None` selects uniform weights."""
        if weights is None:
            weights = np.ones(len(y))
        return cls(np.asarray(x), np.asarray(y), np.asarray(weights))

    def take(self, indices: np.ndarray) -> Examples:
        return Examples(*(array[indices] for array in self))


class ClassMixtures:
    """A Bayes classifier with one Gaussian mixture per class.

    Args:
        component_count: The maximum number of components per class.
        covariance_type: The `covariance_type` of `GaussianMixture`.
        variance_floor: The value added to the diagonal of each covariance matrix.
        seed: The seed of the initialisation.
    """

    def __init__(
        self, component_count: int, covariance_type: str, variance_floor: float, seed: int
    ) -> None:
        self.component_count = component_count
        self.settings = {
            "covariance_type": covariance_type,
            "reg_covar": variance_floor,
            "random_state": seed,
        }

    def fit(self, x: np.ndarray, y: np.ndarray, weights: Any = None) -> ClassMixtures:
        from sklearn.mixture import GaussianMixture

        if weights is not None and np.ptp(weights):
            # GaussianMixture accepts no sample weights, so resample systematically.
            grid = (np.arange(len(y)) + 0.5) / len(y) * weights.sum()
            indices = np.searchsorted(weights.cumsum(), grid)
            x = x[indices]
            y = y[indices]
        self.classes_, class_sizes = np.unique(y, return_counts=True)
        self.log_priors = np.log(class_sizes / len(y))
        self.mixtures = []
        for label, class_size in zip(self.classes_, class_sizes, strict=True):
            repeat_count = 2 if class_size == 1 else 1  # GaussianMixture requires 2 samples.
            samples = x[y == label].astype(np.float64).repeat(repeat_count, axis=0)
            mixture = GaussianMixture(min(self.component_count, class_size), **self.settings)
            self.mixtures.append(mixture.fit(samples))
        return self

    def compute_log_likelihoods(self, x: np.ndarray) -> np.ndarray:
        return np.stack([mixture.score_samples(x) for mixture in self.mixtures], axis=1)

    def decision_function(self, x: np.ndarray) -> np.ndarray:
        return self.compute_log_likelihoods(x) + self.log_priors

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.classes_[self.decision_function(x).argmax(axis=1)]


def validate_baseline(
    name: BaselineName, sample_count: int, feature_count: int, class_count: int
) -> list[str]:
    """Raise InputError if the baseline cannot run, and return a warning if it would take hours.

    `class_count` is 0 for regression.
    """
    if name == "gmm" and not class_count:
        raise InputError(
            t"{Setting('schedule', 'gmm')} only classifies.", "For regression, use svm or boosting."
        )
    value_count = sample_count * feature_count
    if value_count > _MAX_VALUE_COUNT:
        raise InputError(
            t"{Setting('schedule', name)} would hold {value_count:,} values in memory, and the "
            t"limit is {_MAX_VALUE_COUNT:,}.",
            t"Use fewer samples with {Setting('data.labels')}.",
        )
    operation_counts = {
        "logistic": 400 * value_count * max(1, class_count),
        "svm": 3 * sample_count**2 * (feature_count + 30),
        "gmm": 30 * value_count * min(feature_count, _MAX_FULL_COVARIANCE_WIDTH),
        "boosting": 3_000 * value_count * max(1, class_count),
    }
    hours = operation_counts[name] * _SECONDS_PER_OPERATION / 3600
    warning = Message(
        t"{Setting('schedule', name)} may take about {hours:.0f} h for each seed on "
        t"{sample_count:,} samples.",
        t"To shorten it, stop now and use fewer samples with {Setting('data.labels')}.",
    )
    return [warning] if hours >= 1 else []


def fit_best_candidate(
    name: BaselineName, train_set: Examples, validation_set: Examples, seed: int
) -> Estimator:
    """Fit all candidates on `train_set`, and return the one with the lowest validation error.

    Integer targets are class indices, and float targets are regression values.
    """
    from sklearn.exceptions import ConvergenceWarning

    x, y, weights = validation_set
    is_classification = train_set.y.dtype.kind == "i"

    def compute_error(model: Estimator) -> float:
        predictions = model.predict(x)
        errors = predictions != y if is_classification else ((predictions - y) ** 2).mean(1)
        return weights @ errors

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        make_candidates = _make_classifiers if is_classification else _make_regressors
        candidates = make_candidates(name, train_set.x, seed)
        # The first fold of a chronological split may contain a single class.
        if is_classification and len(np.unique(train_set.y)) == 1:
            return ClassMixtures(1, "diag", 1.0, seed).fit(*train_set)
        return min((model.fit(*train_set) for model in candidates), key=compute_error)


def fit_constant(x: np.ndarray, seed: int) -> Estimator:
    """Return a classifier that always predicts class 0, for a label without training values."""
    return ClassMixtures(1, "diag", 1.0, seed).fit(x, np.zeros(len(x), int))


def tune_and_refit(
    name: BaselineName, train_set: Examples, holdout_mask: np.ndarray, seed: int
) -> Estimator:
    """Select a candidate on the samples in `holdout_mask`, and refit it on all of `train_set`."""
    from sklearn.exceptions import ConvergenceWarning

    train_mask = holdout_mask.copy() if holdout_mask.all() else ~holdout_mask
    if train_set.y.dtype.kind == "i":  # Every class needs at least one training sample.
        train_mask[np.unique(train_set.y, return_index=True)[1]] = True
    validation_mask = holdout_mask if holdout_mask.any() else train_mask
    model = fit_best_candidate(
        name, train_set.take(train_mask), train_set.take(validation_mask), seed
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return model.fit(*train_set)


def compute_outputs(model: Estimator, x: np.ndarray, class_count: int) -> np.ndarray:
    """Return uncalibrated logits of shape (samples, classes), or values if `class_count` is 0."""
    if not class_count:
        return model.predict(x).astype(np.float32)
    scores = model.decision_function(x)
    if scores.ndim == 1:  # With two classes, scikit-learn scores only the second.
        scores = np.column_stack([np.zeros(len(x)), scores])
    # A class without training samples scores below all other classes.
    logits = np.tile(scores.min(1, keepdims=True) - 1, class_count)
    logits[:, model.classes_] = scores
    return (logits - logits.max(1, keepdims=True)).astype(np.float32)


def _make_classifiers(name: BaselineName, x: np.ndarray, seed: int) -> Iterator[Estimator]:
    """Yield the unfitted candidate classifiers for the training inputs `x`."""
    from sklearn import ensemble, linear_model, svm

    if name == "logistic":
        for alpha in (1, 10, 0.1, 0.01):
            yield linear_model.LogisticRegression(alpha=alpha, max_iter=500)
    elif name == "svm":
        for parameters in _make_svm_grid(x):
            yield svm.SVC(**parameters)
    elif name == "gmm":
        for covariance_type, component_count in (("full", 1), ("full", 4), ("diag", 16)):
            if covariance_type == "full" and x.shape[1] > _MAX_FULL_COVARIANCE_WIDTH:
                continue
            for relative_floor in (0.03, 0.3):
                variance_floor = relative_floor * float(x.var())
                yield ClassMixtures(component_count, covariance_type, variance_floor, seed)
    else:
        for parameters in _make_boosting_grid(x, seed):
            yield ensemble.HistGradientBoostingClassifier(**parameters)


def _make_regressors(name: BaselineName, x: np.ndarray, seed: int) -> Iterator[Estimator]:
    """Return the unfitted candidate regressors for the training inputs `x`."""
    from sklearn import ensemble, linear_model, svm
    from sklearn.multioutput import MultiOutputRegressor

    if name == "logistic":
        models = [linear_model.Ridge(alpha) for alpha in (1, 0.01, 10, 100)]
    elif name == "svm":
        models = [svm.SVR(**parameters) for parameters in _make_svm_grid(x)]
    else:
        grid = _make_boosting_grid(x, seed)
        models = [ensemble.HistGradientBoostingRegressor(**parameters) for parameters in grid]
    return map(MultiOutputRegressor, models)


def _make_svm_grid(x: np.ndarray) -> list[dict[str, Any]]:
    default_gamma = 1 / (x.shape[1] * float(x.var()) or 1)
    return [{"C": c, "gamma": default_gamma * factor} for c in (1, 10) for factor in (1, 0.3, 3)]


def _make_boosting_grid(x: np.ndarray, seed: int) -> list[dict[str, Any]]:
    fixed_parameters = {
        "min_samples_leaf": min(20, 1 + len(x) // 20),
        "random_state": seed,
        "early_stopping": False,  # Its stratified split fails for a class with one sample.
    }
    return [
        {"max_leaf_nodes": leaf_count, "max_iter": tree_count, **fixed_parameters}
        for leaf_count in (31, 7)
        for tree_count in (100, 300)
    ]
