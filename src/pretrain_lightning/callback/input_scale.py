"""Detection of `data=` that is preprocessed differently from the fit's batches."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pretrain_lightning.data.batches.inputs import EncoderInputs
from pretrain_lightning.errors import NothingToPretrainError
from pretrain_lightning.tracing.encoder import TracedEncoder
from pretrain_lightning.transforms.modalities import Modality, TabularModality

_MAX_VALUES_PER_FEATURE = 4_096
_MAX_VALUE_COUNT = 2_000_000
_RANGE_QUANTILES = (0.01, 0.99)
_DISTANCE_QUANTILE = 0.6  # A minority of outliers does not move this quantile.
_MIN_TOLERANCE = 0.1  # In range widths.
_UNIT_TOLERANCE_SAMPLE_COUNT = 8  # The range of fewer samples underestimates the true range more.
_SINGLE_FEATURE_TOLERANCE_FACTOR = 30
_SINGLE_FEATURE_MIN_SAMPLE_COUNT = 10


def check_input_scale(encoder: TracedEncoder, labelled_inputs: Sequence[EncoderInputs]) -> None:
    """Raise NothingToPretrainError if the unlabelled inputs differ in scale from the labelled.

    Both are the tensors that the encoder receives, after any preprocessing in `training_step`.

    Args:
        encoder: The encoder, whose `sample_batches` come from `data=`.
        labelled_inputs: The encoder's inputs for each batch of the fit.
    """
    for input_index, modality in enumerate(encoder.modalities):
        content = encoder.graph.inputs[input_index].content
        labelled = [batch[input_index] for batch in labelled_inputs]
        unlabelled = [batch[input_index] for batch in encoder.sample_batches]
        is_dense = all(tensor.layout == torch.strided for tensor in (*labelled, *unlabelled))
        if not content or content.vocabulary_size or not is_dense:
            continue
        if mismatch := find_scale_mismatch(labelled, unlabelled, modality):
            raise NothingToPretrainError(
                f"data= is on another scale than the fit's inputs: {mismatch}. "
                "Preprocess both in the same way"
            )


def find_scale_mismatch(
    labelled: Sequence[Tensor], unlabelled: Sequence[Tensor], modality: Modality
) -> str | None:
    """Return a description of the ranges that differ, or None if the scales are compatible.

    Scales differ if many values of one source are outside the range of the other: moderately in
    most features, or by far in any feature.

    Args:
        labelled: Batches of one encoder input, each of shape (samples, ...).
        unlabelled: Batches of the same input from `data=`.
        modality: The modality of that input.
    """
    feature_axis = _find_feature_axis([*labelled, *unlabelled], modality)
    labelled_values, labelled_counts = _sample_nonzero_values(labelled, feature_axis)
    unlabelled_values, unlabelled_counts = _sample_nonzero_values(unlabelled, feature_axis)
    labelled_range = _compute_range(labelled_values)
    unlabelled_range = _compute_range(unlabelled_values)
    distances = torch.fmax(
        _compute_distance(unlabelled_values, labelled_range),
        _compute_distance(labelled_values, unlabelled_range),
    )
    sample_counts = torch.minimum(labelled_counts, unlabelled_counts)
    scores = distances / (_MIN_TOLERANCE + (_UNIT_TOLERANCE_SAMPLE_COUNT / sample_counts) ** 2)
    is_extreme = scores > _SINGLE_FEATURE_TOLERANCE_FACTOR
    is_extreme &= sample_counts >= _SINGLE_FEATURE_MIN_SAMPLE_COUNT
    if not (scores.nanmedian() > 1 or is_extreme.any()):
        return None
    feature_index = int(scores.nan_to_num().argmax())
    subject = f"feature {feature_index} of " if len(scores) > 1 else ""
    return (
        f"{subject}the network's input is {_format_range(unlabelled_range[:, feature_index])} in "
        f"data=, and {_format_range(labelled_range[:, feature_index])} in the fit"
    )


def _find_feature_axis(batches: Sequence[Tensor], modality: Modality) -> int | None:
    """Return the axis of the columns or channels, or None if all values have one unit."""
    shape = batches[0].shape
    if len(shape) < (2 if isinstance(modality, TabularModality) else 3):
        return None
    fixed_axes = [
        axis for axis in (1, -1) if all(batch.shape[axis] == shape[axis] for batch in batches)
    ]
    return min(fixed_axes, key=shape.__getitem__, default=None)


def _sample_nonzero_values(
    batches: Sequence[Tensor], feature_axis: int | None
) -> tuple[Tensor, Tensor]:
    """Subsample `batches`, with NaN for missing values and zeros, which no factor changes.

    Returns:
        Values of shape (values, features), and the number of independent values per feature.
    """
    generator = torch.Generator().manual_seed(0)
    chunks = []
    for batch in batches:
        batch = batch[..., None] if feature_axis is None else batch.movedim(feature_axis, -1)
        matrix = batch.flatten(0, -2).cpu()
        max_row_count = min(_MAX_VALUES_PER_FEATURE, _MAX_VALUE_COUNT / matrix.shape[1])
        row_count = math.ceil(max_row_count / len(batches))
        chunks.append(matrix[torch.randperm(len(matrix), generator=generator)[:row_count]])
    values = torch.cat(chunks).double()
    is_valid = values.isfinite() & (values != 0)
    sample_count = sum(len(batch) for batch in batches)
    return values.where(is_valid, math.nan), is_valid.sum(0).clamp(max=sample_count)


def _compute_range(values: Tensor) -> Tensor:
    """Return bounds of shape (2, features). They include 0 if a feature has a NaN in `values`."""
    low, high = values.nanquantile(values.new_tensor(_RANGE_QUANTILES), dim=0)
    zeros = torch.zeros_like(low).where(values.isnan().any(0), math.nan)
    return torch.stack([low.fmin(zeros), high.fmax(zeros)])


def _compute_distance(values: Tensor, bounds: Tensor) -> Tensor:
    """Return each feature's distance from `bounds` in range widths, or NaN if the width is 0."""
    low, high = bounds
    distances = (values - values.clamp(low, high)).abs().nanquantile(_DISTANCE_QUANTILE, dim=0)
    return (distances / (high - low)).where(high > low, math.nan)


def _format_range(bounds: Tensor) -> str:
    return f"{bounds[0]:.3g} to {bounds[1]:.3g}"
