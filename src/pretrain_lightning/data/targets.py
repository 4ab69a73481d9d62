"""Prediction targets: task inference, and encoding of labels and regression values."""

from dataclasses import dataclass as stdlib_dataclass
from typing import Annotated, Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field, FiniteFloat
from pydantic.dataclasses import dataclass
from torch import Tensor

from pretrain_lightning.data.labels import (
    LABEL_SEPARATOR,
    MAX_CLASS_COUNT,
    are_indicators,
    are_label_lists,
    make_unknown_labels_error,
    normalize_label,
    read_indicators,
    validate_missing_cells,
)
from pretrain_lightning.data.table.cells import add_boolean_aliases
from pretrain_lightning.data.table.numerals import MISSING_MARKERS
from pretrain_lightning.data.target_range import TargetRange
from pretrain_lightning.errors import STRICT_CONFIG, InputError, format_list
from pretrain_lightning.messages import Message, Setting

Label = bool | int | float | str
Weight = Annotated[FiniteFloat, Field(ge=0)]

MAX_INFERRED_CLASS_COUNT = 20
"""Maximum number of distinct integers for which the task is inferred as classification."""

_MAX_TARGET_MAGNITUDE = 1e30


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class TargetSpec:
    task: Literal["auto", "classification", "multilabel", "regression"] = "auto"
    no_label: tuple[Label, ...] | None = None
    """Values that mark unlabelled samples, besides empty cells. None infers them."""
    weight: str | None = None
    """Name of the column or array of sample weights."""
    class_weight: Literal["balanced"] | dict[Label, Weight] | None = None


class TargetEncoder(BaseModel):
    """Class names, or each regression target's mean and std on the training samples."""

    names: list[str]
    classes: list[Label] | None = None
    means: list[float] = []
    scales: list[float] = []
    value_range: TargetRange | None = None
    """Range of the regression labels. Stored since format 4."""
    no_label: list[Label] = []
    labels: list[str] | None = None
    """Label names of a multi-label task."""
    class_weights: list[float] = []
    """Weight of each output, whose logarithm is included in its logit."""
    weight: str | None = None
    """Name of the sample weight column."""

    @property
    def output_count(self) -> int:
        return len(self.classes or self.labels or self.names)

    def encode(self, values: np.ndarray) -> np.ndarray:
        values = (values - self.means) / self.scales if self.scales else values
        return values if self.classes else values.astype(np.float32)

    def decode(self, encoded: np.ndarray) -> np.ndarray:
        return encoded * np.array(self.scales) + self.means if self.scales else encoded

    @property
    def floors(self) -> np.ndarray:
        """Lower limit of each output's predictions and bounds, in target units, or −inf."""
        return self.value_range.floors if self.value_range else np.full(self.output_count, -np.inf)

    def decode_predictions(self, outputs: np.ndarray) -> np.ndarray:
        """Convert regression `outputs` of shape (samples, targets) to values above `floors`."""
        return np.maximum(self.decode(outputs), self.floors)

    def clip_outputs(self, outputs: Tensor) -> Tensor:
        """Apply `floors` to a network's `outputs`, which remain standardised."""
        if not self.value_range:
            return outputs
        return outputs.maximum(outputs.new_tensor(self.encode(self.floors)))

    def extend_range(self, targets: Targets, train_indices: np.ndarray) -> TargetEncoder:
        """Return a copy whose `value_range` also covers the labels of `targets`."""
        if not (self.value_range and len(train_indices)):
            return self
        value_range = self.value_range.merge(TargetRange.fit(targets.values, train_indices))
        return self.model_copy(update={"value_range": value_range})

    def read_targets(self, frame: pd.DataFrame) -> Targets:
        """Parse new labels or regression values from `frame`, using the fitted classes."""
        frame = mask_labels(frame, self.no_label)
        if self.labels:
            frame = mask_labels(frame, list(MISSING_MARKERS)).set_axis(self.names, axis="columns")
            values = read_indicators(frame, self.labels)[1]
            validate_missing_cells(self.labels, values, is_update=True)
            return Targets(self.names, values, None, labels=self.labels)
        if not self.classes:
            try:
                return Targets(self.names, frame.to_numpy(np.float64, na_value=np.nan), None)
            except ValueError:
                raise InputError(
                    f"The regression target {format_list(self.names)} must contain numbers. "
                    "Correct its non-numeric values."
                ) from None
        codes, labels = pd.factorize(frame.iloc[:, 0])
        class_indices = dict.fromkeys(MISSING_MARKERS, -1)
        class_indices |= add_boolean_aliases(
            {normalize_label(label): index for index, label in enumerate(self.classes)}
        )
        exact_indices = {label: index for index, label in enumerate(self.classes)}
        if new_labels := [label for label in labels if normalize_label(label) not in class_indices]:
            raise make_unknown_labels_error(self.classes, new_labels)
        label_indices = [
            exact_indices.get(label, class_indices[normalize_label(label)]) for label in labels
        ]
        return Targets(self.names, np.array([*label_indices, -1])[codes], self.classes)


@stdlib_dataclass
class Targets:
    names: list[str]
    values: np.ndarray
    """Class indices (samples,) with −1 if missing, or floats (samples, targets) with NaN."""
    classes: list[Label] | None
    no_label: tuple[Label, ...] = ()
    labels: list[str] | None = None
    """Label names of a multi-label task, for which `values` are 0, 1, or NaN if missing."""
    weights: np.ndarray | None = None
    """Positive weight of each sample."""
    weight: str | None = None
    """Name of the sample weight column."""
    class_weights: np.ndarray | None = None
    """Weight of each class, or of each label's positives relative to its negatives."""

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, spec: TargetSpec) -> Targets:
        """Infer the task and parse the numeric or text columns of `frame`. NA means unlabelled."""
        names = [str(name) for name in frame]
        task = spec.task
        no_label = spec.no_label or ()
        frame = mask_labels(frame, no_label)
        first_column = frame.iloc[:, 0]
        has_indicators = are_indicators(frame) and frame.notna().any(axis=None)
        if frame.dropna().empty and not (has_indicators and task != "regression"):
            raise InputError(
                f"No row has a value for {format_list(names)}.",
                t"Check {Setting('data.target')}. To start without labels, omit it, and then "
                t"suggest rows to label.",
                estimator_hint="Check y. To start without labels, use a Pretrainer, and "
                "then suggest rows to label.",
            )
        has_multiple_class_targets = len(names) > 1 and task == "classification"
        if task == "auto":
            is_multilabel = are_indicators(frame) if names[1:] else are_label_lists(first_column)
            if is_multilabel:
                task = "multilabel"
        if task == "multilabel" or has_multiple_class_targets:
            labels, values = read_indicators(frame)
            validate_missing_cells(labels, values, is_update=False)
            return cls(names, values, None, no_label, labels)
        if spec.no_label is None:
            _reject_ambiguous_minus_one(first_column, names[0])
        if task == "auto":
            task = (
                "classification" if len(names) == 1 and _are_classes(first_column) else "regression"
            )
        if task == "regression":
            return cls(names, _read_regression_values(frame), None, no_label)
        codes, uniques = pd.factorize(first_column, sort=True)
        if len(uniques) == 1 and first_column.isna().any():
            raise InputError(
                f"The labelled rows of '{names[0]}' have only one class. Label more until a second "
                "class occurs: a model without labels can suggest a larger number."
            )
        if not 2 <= len(uniques) <= MAX_CLASS_COUNT:
            description = (
                "only one class" if len(uniques) == 1 else f"{len(uniques):,} distinct labels"
            )
            raise InputError(
                f"The target '{names[0]}' has {description}; classification takes 2 to "
                f"{MAX_CLASS_COUNT:,}.",
                t"Check {Setting('data.target')} and {Setting('data.task')}, or that each class "
                t"has a directory.",
                estimator_hint="Check y.",
            )
        are_integers = pd.api.types.is_float_dtype(uniques) and (uniques % 1 == 0).all()
        classes = list(map(int, uniques)) if are_integers else uniques.tolist()
        return cls(names, codes.astype(np.int64), classes, no_label)

    @property
    def output_count(self) -> int:
        return len(self.classes or self.labels or self.names)

    @property
    def label_mask(self) -> np.ndarray:
        """Mask of the labelled samples. In a multi-label task, one non-missing cell suffices."""
        if self.classes:
            return self.values >= 0
        is_present = ~np.isnan(self.values)
        return is_present.any(axis=1) if self.labels else is_present.all(axis=1)

    def get_error_weights(self, index: np.ndarray) -> np.ndarray | None:
        """Return error weights of mean 1 for the labelled `index`, or None if they are uniform."""
        weights = np.ones(len(index)) if self.weights is None else self.weights[index]
        if self.classes and self.class_weights is not None:
            weights = weights * self.class_weights[self.values[index]]
        return weights / weights.mean() if len(index) and np.ptp(weights) else None

    def get_sampling_weights(self, index: np.ndarray) -> np.ndarray | None:
        """Return sampling weights for `index`, of mean 1 within each class, or None if uniform."""
        if self.weights is None or not len(index):
            return None
        weights = self.weights[index]
        mean_weights = (
            self._compute_class_mean_weights(index)[self.values[index]]
            if self.classes
            else weights.mean()
        )
        return None if np.allclose(weights, mean_weights) else weights / mean_weights

    def _compute_class_mean_weights(self, index: np.ndarray) -> np.ndarray:
        assert self.weights is not None
        sums = np.bincount(self.values[index], self.weights[index], self.output_count)
        counts = np.bincount(self.values[index], minlength=self.output_count)
        return np.where(counts, sums / counts.clip(1), 1)

    def fit_encoder(self, index: np.ndarray) -> TargetEncoder:
        """Fit a `TargetEncoder` on the labelled training samples at `index`."""
        encoder = TargetEncoder(
            names=self.names, classes=self.classes, no_label=list(self.no_label)
        )
        encoder.labels = self.labels
        encoder.weight = self.weight
        if not (self.classes or self.labels):
            scales = self.values[index].std(axis=0)
            encoder.means = self.values[index].mean(axis=0).tolist()
            encoder.scales = np.where(scales, scales, 1).tolist()
            encoder.value_range = TargetRange.fit(self.values, index)
        factors = [] if self.class_weights is None else [self.class_weights]
        if self.classes and self.weights is not None:
            factors.append(self._compute_class_mean_weights(index))
        encoder.class_weights = np.prod(factors, 0).tolist() if factors else []
        return encoder

    def format_summary(self) -> str:
        if self.labels:
            text = f"Task: multi-label classification into {format_list(self.labels, 10)}"
            missing_count = np.isnan(self.values[self.label_mask]).sum()
            return f"{text}, without {missing_count:,} unknown cells" if missing_count else text
        if not self.classes:
            text = f"Task: regression on {format_list(self.names)}"
            if len(self.names) == 1 and not (self.values[self.label_mask] % 1).any():
                return Message(
                    text,
                    t"(if its integers are class codes, set "
                    t"{Setting('data.task', 'classification')})",
                )
            return text
        text = f"Task: classification of {self.names[0]} into {format_list(self.classes, 10)}"
        if any(
            LABEL_SEPARATOR in str(label) or str(label).startswith("[") for label in self.classes
        ):
            return Message(
                text, t"(if a cell lists several labels, set {Setting('data.task', 'multilabel')})"
            )
        is_numeric = not isinstance(self.classes[0], str | bool)
        hint = t"(if it is a quantity, set {Setting('data.task', 'regression')})"
        return Message(text, hint) if is_numeric else text


def mask_labels(frame: pd.DataFrame, labels: tuple[Label, ...] | list[Label]) -> pd.DataFrame:
    """Return `frame` with the cells that match any of `labels` set to NA."""
    if not labels:
        return frame
    keys = set(map(normalize_label, labels))
    return frame.apply(
        lambda column: column.mask(column.astype(object).map(normalize_label).isin(keys))
    )


def _reject_ambiguous_minus_one(column: pd.Series, name: str) -> None:
    """Raise InputError if −1 in `column` may mean "unlabelled".

    With only one other value, −1 is a class. With other negative values, it is an ordinary value
    unless it fills at least half of the cells.
    """
    labels = column.dropna()
    is_minus_one = labels.isin([-1, "-1"])
    is_only_negative = not (pd.to_numeric(labels[~is_minus_one], errors="coerce") < 0).any()
    if (
        is_minus_one.any()
        and (is_only_negative or is_minus_one.mean() >= 0.5)
        and labels.nunique() > 2
    ):
        extent = "mostly" if is_minus_one.mean() >= 0.5 else "partly"
        raise InputError(
            f"The target '{name}' is {extent} -1, which scikit-learn uses for rows without a "
            "label.",
            t"Set {Setting('data.no_label', [-1])} if it means that, and "
            t"{Setting('data.no_label', [])} if it does not.",
        )


def _read_regression_values(frame: pd.DataFrame) -> np.ndarray:
    for name in frame:
        if not pd.api.types.is_numeric_dtype(frame[name]):
            raise InputError(
                f"The target '{name}' contains text, but regression needs numbers. To classify, "
                "pass it as the only target."
            )
    values = frame.to_numpy(np.float64, na_value=np.nan)
    if (max_magnitude := np.nanmax(np.abs(values))) > _MAX_TARGET_MAGNITUDE:
        raise InputError(
            f"The target {format_list(frame)} contains {max_magnitude:g}, which looks like a fill "
            "value. Leave such cells empty."
        )
    return values


def _are_classes(column: pd.Series) -> bool:
    if not pd.api.types.is_numeric_dtype(column):
        return True
    labels = column.dropna()
    distinct_count = labels.nunique()
    if distinct_count > MAX_INFERRED_CLASS_COUNT or (labels.astype(float) % 1).any():
        return False
    # Consecutive codes from 0 or 1 are classes, so that adding labels does not change the task.
    are_codes = labels.min() in (0, 1) and labels.max() - labels.min() + 1 == distinct_count
    return bool(distinct_count <= len(labels) / 2 or (are_codes and distinct_count < len(labels)))
