"""Conversion of a network's outputs to the columns that `predict` returns."""

import warnings

import numpy as np
import pandas as pd
from torch import Tensor

from pretrain_lightning.data.labels import LABEL_SEPARATOR
from pretrain_lightning.errors import InputError
from pretrain_lightning.model.storage import ModelMetadata


def to_frame(outputs: Tensor, metadata: ModelMetadata, level: float | None) -> pd.DataFrame:
    """Return the prediction columns for `outputs`.

    Args:
        outputs: Logits or standardised regression values, of shape (samples, outputs).
        metadata: The metadata of a fine-tuned model.
        level: The coverage of the prediction intervals in regression, or None to omit them.
    """
    target = metadata.target
    assert target is not None
    if target.classes:
        column_names = [f"probability_{label}" for label in target.classes]
        frame = pd.DataFrame(outputs.softmax(-1).numpy(), columns=column_names)
        frame.insert(0, "prediction", np.array(target.classes)[outputs.argmax(-1).numpy()])
        return frame
    if target.labels:
        column_names = [f"probability_{label}" for label in target.labels]
        labels = np.array(target.labels)
        frame = pd.DataFrame(outputs.sigmoid().numpy(), columns=column_names)
        label_lists = [LABEL_SEPARATOR.join(labels[mask]) for mask in frame.to_numpy() > 0.5]
        frame.insert(0, "prediction", np.array(label_lists, str))
        return frame
    suffixes = [f"_{name}" for name in target.names] if len(target.names) > 1 else [""]
    values_by_target = target.decode_predictions(outputs.numpy()).T
    columns = {
        f"prediction{suffix}": values
        for suffix, values in zip(suffixes, values_by_target, strict=True)
    }
    if level is not None:
        for index, suffix in enumerate(suffixes):
            low, high = metadata.conformal[index].compute_bounds(values_by_target[index], level)
            columns[f"low{suffix}"] = np.maximum(low, target.floors[index])
            columns[f"high{suffix}"] = high
    return pd.DataFrame(columns)


def clear_rows(frame: pd.DataFrame, empty_mask: np.ndarray) -> pd.DataFrame:
    """Return `frame` with missing values in the rows where `empty_mask` is true.

    Integer and boolean columns become nullable, so that class labels keep their values.
    """
    if not empty_mask.any():
        return frame
    discrete_names = frame.select_dtypes(["integer", "bool"]).columns
    frame = frame.assign(**{name: frame[name].convert_dtypes() for name in discrete_names})
    return frame.mask(np.broadcast_to(empty_mask[:, None], frame.shape))


def check_interval(metadata: ModelMetadata, level: float) -> None:
    """Raise InputError if the model has no intervals at `level`, and warn of its caveats."""
    if not (metadata.target and metadata.target.scales):
        raise InputError(
            f"interval={level} is for regression only. Omit it: a classifier returns probabilities."
        )
    if not metadata.conformal and metadata.caveats:
        raise InputError(
            t"This model has no prediction intervals. {metadata.caveats[-1]}",
            "`update` with 50 or more randomly chosen labels also calibrates them.",
            estimator_hint="After save(), load(directory).update() with 50 or more "
            "randomly chosen labels also calibrates them.",
        )
    if not metadata.conformal:
        raise InputError(
            "This model has no calibration residuals. Train it again, with 3 labels or more."
        )
    metadata.conformal[0].compute_bounds(np.empty(0), level)  # Validates `level`.
    for caveat in metadata.caveats:
        warnings.warn(f"{caveat} This also applies to the intervals.", stacklevel=1)
