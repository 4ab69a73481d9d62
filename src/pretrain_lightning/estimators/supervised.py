"""The semi-supervised classifier and regressor."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.base import (
    ClassifierMixin,
    RegressorMixin,
)
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from pretrain_lightning.data.array.source import make_target_frame
from pretrain_lightning.data.frames import as_pandas
from pretrain_lightning.data.label_lists import serialise_list_cells
from pretrain_lightning.data.labels import are_label_lists, read_indicators
from pretrain_lightning.data.settings import apply_class_weights
from pretrain_lightning.data.table.leaks import split_by_structure
from pretrain_lightning.data.targets import Targets, TargetSpec, mask_labels
from pretrain_lightning.data.weighting import with_sample_weights
from pretrain_lightning.errors import InputError, validate_config
from pretrain_lightning.estimators.base import Estimator
from pretrain_lightning.estimators.error_messages import format_errors_for_estimator
from pretrain_lightning.semisupervised.settings import FinetuneSpec


@dataclass(repr=False, eq=False, kw_only=True)
class _Supervised(Estimator):
    """The target handling that is common to the classifier and the regressor."""

    epochs: Any = "auto"
    finetune: dict[str, Any] | None = None
    no_label: Any = None

    @format_errors_for_estimator()
    def _fit_with_labels(self, X: Any, y: Any, sample_weight: Any, task: str) -> Targets:
        """Train for `task`, "classification" or "regression", and return the parsed targets."""
        if y is None:
            raise InputError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        y = as_pandas(y)
        source = self._make_source(X)
        target_frame = _to_target_frame(y, len(source), task)
        target_spec = self._make_target_spec(y, target_frame, task)
        source.targets = Targets.from_frame(target_frame, target_spec)
        if sample_weight is not None:
            weights = np.asarray(as_pandas(sample_weight), float)
            source.targets = with_sample_weights(source.targets, weights, "sample_weight")
        apply_class_weights(source, target_spec)
        assert source.targets
        split_by_structure(source)
        finetune_settings = {"epochs": self.epochs, **(self.finetune or {})}
        self._fit_source(source, validate_config(FinetuneSpec, finetune_settings, "finetune"))
        return source.targets

    def _make_target_spec(self, y: Any, target_frame: pd.DataFrame, task: str) -> TargetSpec:
        """Return the spec for `task`, which becomes "multilabel" if `y` contains label lists."""
        no_label = None if self.no_label is None else tuple(np.ravel(self.no_label).tolist())
        if task == "classification" and target_frame.shape[1] == 1:
            column = mask_labels(target_frame, no_label or ()).iloc[:, 0]
            if serialise_list_cells(y) is not None or are_label_lists(column):
                task = "multilabel"
        class_weight = getattr(self, "class_weight", None)
        if isinstance(class_weight, Mapping):
            class_weight = {
                _as_label(label): float(weight) for label, weight in class_weight.items()
            }
        return validate_config(
            TargetSpec, {"task": task, "no_label": no_label, "class_weight": class_weight}
        )

    def _predict_labelled(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        """Return the targets, predictions and weights of the labelled samples."""
        target_frame = pd.DataFrame(as_target_array(y))
        label_mask = self._mask_unlabelled(y).notna().all(axis=1).to_numpy()
        _require_labels(label_mask)
        targets = target_frame[label_mask].infer_objects().to_numpy()
        if target_frame.shape[1] == 1:
            targets = targets.squeeze(axis=1)
        weights = None if sample_weight is None else np.asarray(sample_weight)[label_mask]
        return targets, self.predict(X)[label_mask], weights

    def _mask_unlabelled(self, y: Any) -> pd.DataFrame:
        """Return `y` as a frame in which the values of `no_label` are missing."""
        markers = [] if self.no_label is None else np.ravel(self.no_label).tolist()
        return mask_labels(pd.DataFrame(as_target_array(y)), markers)


def _to_target_frame(y: Any, sample_count: int, task: str) -> pd.DataFrame:
    """Validate `y` for `task`, and return a frame with one column per target."""
    values = as_target_array(y)
    if task == "classification" and (values.ndim != 2 or values.shape[1] < 2):
        values = column_or_1d(values, warn=True)
        labels = pd.Series(values).dropna().infer_objects().to_numpy()
        if labels.dtype.kind == "f" and np.isfinite(labels).all():
            check_classification_targets(labels)
    if values.dtype == bool:
        values = values.astype(object)
    frame = make_target_frame(values, sample_count)
    if isinstance(y, pd.Series | pd.DataFrame) and getattr(y, "name", "") is not None:
        frame.columns = pd.DataFrame(y).columns
    return frame


def _require_labels(label_mask: np.ndarray) -> None:
    if not label_mask.any():
        raise InputError("y has no labelled sample to score on. Shuffle the samples of the folds.")


def as_target_array(y: Any) -> np.ndarray:
    """Return `y` as an array whose objects are strings, numbers, or None for a missing label."""
    values = _to_array(y)
    return np.frompyfunc(_as_label, 1, 1)(values) if values.dtype == object else values


def _to_array(y: Any) -> np.ndarray:
    """Convert `y` without coercing NaN among strings to "nan", or nullable integers to floats."""
    y = y.toarray() if issparse(y) else as_pandas(y)
    if (label_lists := serialise_list_cells(y)) is not None:
        return label_lists
    if isinstance(getattr(y, "dtype", None), pd.api.extensions.ExtensionDtype):
        y = pd.Series(y).astype(object).to_numpy(object, na_value=None)
    array = np.asarray(y)
    return np.array(y, object) if array.dtype.kind == "U" else array


def _get_multilabel_classes(targets: Targets, *, has_column_names: bool) -> np.ndarray:
    """Return `classes_`: the listed labels, or else the names or indices of the indicators."""
    labels = np.array(targets.labels)
    if len(targets.names) > 1:
        return labels if has_column_names else np.arange(len(labels))
    if labels[0] == f"{targets.names[0]}_1":
        return np.arange(len(labels))
    are_ids = all(label.isdecimal() and label == str(int(label)) for label in labels)
    return labels.astype(int) if are_ids else labels


def _as_label(value: Any) -> Any:
    """Return `value` as a serialisable label. An object such as `pd.Interval` becomes a string."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str):
        return value if value.strip() else None
    if isinstance(value, Number):
        return value
    return None if pd.isna(value) is True else str(value)


@dataclass(repr=False, eq=False, kw_only=True)
class PretrainedClassifier(ClassifierMixin, _Supervised):
    """A network that is pretrained on all samples, and fine-tuned on the labelled samples.

    `X` is a data frame, which may contain text, categories and missing values; an array; or a list
    of texts, images or their paths. In `y`, None, NaN or "" marks an unlabelled sample. `fit`
    writes only to the checkpoint and feature caches, and warns if it excludes a column.

    Args:
        schedule: A name such as "ds" or "none", or a list of steps. "auto" selects one for the
            network.
        backbone: A frozen pretrained encoder below the layers: a name on the Hub, a directory or
            "none". "auto" downloads a small one for text and for natural images. "NAME@REVISION"
            pins a revision.
        teacher: A pretrained encoder to distil into the network. Inference does not need it.
        text_prefix: The string that precedes each text for that encoder, such as "query: " for e5.
            None selects the checkpoint's default prompt.
        hidden: The sizes of the hidden layers, or mappings for convolutions.
        activation: "sigmoid", "tanh" or "relu".
        pretrain_epochs: Number of epochs per pretraining step and layer.
        epochs: Number of fine-tuning epochs.
        finetune: Additional `finetune.*` settings, such as `{"lr": 0.001}`.
        batch_size: Number of samples per batch.
        categorical: The numeric columns to treat as categorical.
        class_weight: "balanced", or a mapping from labels to weights. The default weight is 1.
        no_label: Additional values of `y` that mark an unlabelled sample, such as `[-1]`.
        device: "cpu", "cuda" or "mps". "auto" selects an accelerator if one is available.
        random_state: The seed for the initial weights, the batch order and the noise.
        verbose: Whether to show progress on standard error.

    Attributes:
        classes_: The labels, in the order of `predict_proba`'s columns.
        model_: The trained model, which also has `encode`, `score` and `export`.
        notes_: Messages on how `X` was interpreted, and which columns were excluded.

    Example:
        >>> X = pd.DataFrame({"size": [1, 2, 3, 7, 8, 9.5], "colour": list("rrrbbb")})
        >>> y = ["small", None, "small", "large", None, "large"]
        >>> PretrainedClassifier().fit(X, y).predict(X[1::3]).tolist()
        ['small', 'large']
    """

    class_weight: Any = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Pretrain on all samples in `X`, and fine-tune on those that have a label in `y`.

        For multi-label classification, `y` has one column of 0, 1 or NaN (unknown) per label, or a
        list of labels per sample. `classes_` then names the columns of `predict`.
        """
        targets = self._fit_with_labels(X, y, sample_weight, "classification")
        raw_labels = _to_array(y).ravel()
        if not targets.classes:
            has_column_names = isinstance(as_pandas(y), pd.DataFrame)
            self.classes_ = _get_multilabel_classes(targets, has_column_names=has_column_names)
            is_numeric = raw_labels.dtype.kind in "biuf"
            self._indicator_dtype = raw_labels.dtype if is_numeric else np.dtype(int)
            return self
        # Restore the objects that `_as_label` converted to strings.
        unique_labels = set(raw_labels) if raw_labels.dtype == object else ()
        objects_by_text: dict[Any, Any] = {
            str(label): label for label in unique_labels if not isinstance(label, str | Number)
        }
        self.classes_ = np.array([objects_by_text.get(label, label) for label in targets.classes])
        return self

    @format_errors_for_estimator()
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities of shape (samples, classes)."""
        inputs = self._validate_inputs(X, reset=False)
        frame = self.model_.predict(inputs, include_empty=True)
        probabilities = frame.iloc[:, 1:].to_numpy(np.float64)
        if self._is_multilabel:
            return probabilities
        return probabilities / probabilities.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class per sample, or multi-label indicators of 0 and 1."""
        probabilities = self.predict_proba(X)
        if self._is_multilabel:
            return (probabilities > 0.5).astype(self._indicator_dtype)
        return self.classes_[probabilities.argmax(1)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on the labelled samples, or the multi-label subset accuracy."""
        check_is_fitted(self)
        if self._is_multilabel:
            return self._compute_subset_accuracy(X, y, sample_weight)
        labels, predictions, weights = self._predict_labelled(X, y, sample_weight)
        if predictions.dtype == object:
            predictions = as_target_array(predictions)
        return accuracy_score(labels, predictions, sample_weight=weights)

    def _compute_subset_accuracy(self, X: Any, y: Any, sample_weight: Any) -> float:
        """Return the fraction of labelled samples whose known labels are all predicted correctly.

        A label in `y` that did not occur in `fit` counts as not predicted.
        """
        target = self.model_.metadata.target
        assert target
        frame = self._mask_unlabelled(y).rename(columns={0: target.names[0]})
        labels, indicators = read_indicators(frame, target.labels, allow_new=True)
        predictions = self.predict(X)
        if frame.shape[1] == 1:
            predictions = np.pad(predictions, ((0, 0), (0, len(labels) - target.output_count)))
        label_mask = ~np.isnan(indicators).all(axis=1)
        _require_labels(label_mask)
        is_correct = ((indicators == predictions) | np.isnan(indicators)).all(axis=1)
        weights = None if sample_weight is None else np.asarray(sample_weight)[label_mask]
        return float(np.average(is_correct[label_mask], weights=weights))

    @property
    def _is_multilabel(self) -> bool:
        target = self.model_.metadata.target
        return bool(target and target.labels)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class PretrainedRegressor(RegressorMixin, _Supervised):
    """The counterpart of `PretrainedClassifier` for one or more numeric targets.

    Example:
        >>> X = np.linspace(-1, 1, 200)[:, None]
        >>> y = np.where(np.arange(200) % 2, np.nan, 3 * X[:, 0])
        >>> PretrainedRegressor().fit(X, y).score(X, y) > 0.9
        True
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Pretrain on all samples in `X`, and fine-tune on those that have values in `y`."""
        self._fit_with_labels(X, y, sample_weight, "regression")
        self._is_target_1d = as_target_array(y).ndim == 1
        return self

    @format_errors_for_estimator()
    def predict(self, X: Any) -> np.ndarray:
        """Return predictions in the units and the shape of `y`."""
        inputs = self._validate_inputs(X, reset=False)
        predictions = self.model_.predict(inputs, include_empty=True).to_numpy()
        return predictions[:, 0] if self._is_target_1d else predictions

    @format_errors_for_estimator()
    def predict_interval(self, X: Any, level: float = 0.9) -> np.ndarray:
        """Return conformal bounds that contain the fraction `level` of the true values.

        The shape is (samples, 2), or (samples, targets, 2) for multiple targets.
        """
        inputs = self._validate_inputs(X, reset=False)
        frame = self.model_.predict(inputs, interval=level, include_empty=True)
        bounds = frame.filter(regex="^(low|high)").to_numpy()
        return bounds if bounds.shape[1] == 2 else bounds.reshape(len(bounds), -1, 2)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R² on the labelled samples."""
        targets, predictions, weights = self._predict_labelled(X, y, sample_weight)
        return r2_score(targets, predictions, sample_weight=weights)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
