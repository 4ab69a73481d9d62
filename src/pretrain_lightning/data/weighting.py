"""Sample weights and class weights.

The mean weight of a class shifts its logit, which is Bayes' rule for weighted errors. As a loss
weight, it would barely affect a network that fits all its labels. Within a class, a sample's
relative weight sets its sampling frequency.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pretrain_lightning.data.labels import normalize_label
from pretrain_lightning.data.targets import Targets
from pretrain_lightning.errors import InputError, format_list
from pretrain_lightning.messages import Setting

# Lower bound of a class weight, relative to the largest, so that every logit is finite.
_MIN_WEIGHT_RATIO = 1e-6


def with_sample_weights(targets: Targets, weights: np.ndarray, name: str) -> Targets:
    """Return a copy of `targets` with `weights`, normalised to a mean of 1.

    Args:
        targets: The targets of all samples.
        weights: Shape (samples,). A weight of 0 removes the label. Unlabelled samples are ignored.
        name: The name of the weights in error messages.
    """
    if weights.shape != (len(targets.values),):
        raise InputError(
            f"{name} has the shape {weights.shape}. Pass one number for each of the "
            f"{len(targets.values):,} rows."
        )
    if (is_invalid := targets.label_mask & ~(np.isfinite(weights) & (weights >= 0))).any():
        raise InputError(
            f"{name} is {weights[is_invalid][0]:g} at index {is_invalid.argmax()}. Give every "
            "labelled row a weight of 0 or more."
        )
    if not (positive_mask := targets.label_mask & (weights > 0)).any():
        raise InputError(
            f"{name} is zero for all labelled rows. Set at least one weight above zero."
        )
    values = targets.values.copy()
    values[~positive_mask] = -1 if targets.classes else np.nan
    scaled = np.where(positive_mask, weights, 0) / weights[positive_mask].max()
    return replace(
        targets,
        values=values,
        weights=np.where(positive_mask, scaled / scaled[positive_mask].mean(), 1),
    )


def with_class_weights(targets: Targets, class_weight: Any) -> Targets:
    """Return a copy of `targets` with class weights.

    `class_weight` is "balanced", or a mapping from class to weight that defaults to 1.
    """
    if not (classes := targets.classes or targets.labels):
        raise InputError(
            t"{Setting('data.class_weight')} needs classes.",
            t"Weight rows with {Setting('data.weight')} instead.",
        )
    labels = targets.values[targets.label_mask]
    sample_weights = (
        np.ones(len(labels)) if targets.weights is None else targets.weights[targets.label_mask]
    )
    if isinstance(class_weight, Mapping):
        weights = _order_class_weights(class_weight, classes)
    elif targets.classes:
        totals = np.bincount(labels, sample_weights, len(classes))
        weights = totals.mean() / np.where(totals, totals, totals.mean())
    else:
        negative_totals = sample_weights @ (labels == 0)
        positive_totals = sample_weights @ (labels == 1)
        weights = (negative_totals + 0.5) / (positive_totals + 0.5)
    return replace(targets, class_weights=weights.clip(_MIN_WEIGHT_RATIO * weights.max()))


def _order_class_weights(class_weight: Mapping[Any, float], classes: list[Any]) -> np.ndarray:
    class_indices = {normalize_label(label): index for index, label in enumerate(classes)}
    if unknown_labels := [
        label for label in class_weight if normalize_label(label) not in class_indices
    ]:
        raise InputError(
            t"{Setting('data.class_weight')} names {format_list(unknown_labels)}, but the classes "
            t"are {format_list(classes, 10)}.",
            "Correct the name.",
        )
    weights = np.ones(len(classes))
    weights[[class_indices[normalize_label(label)] for label in class_weight]] = list(
        class_weight.values()
    )
    if not weights.any():
        raise InputError(
            t"{Setting('data.class_weight')} is zero for all classes.",
            "Set at least one weight above 0.",
        )
    return weights
