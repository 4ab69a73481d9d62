"""Inference of the modality of a user's tensors, for which no preprocessor declares one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pretrain_lightning.tracing.encoder_graph import EncoderGraph
from pretrain_lightning.transforms.modalities import (
    CategoricalModality,
    ImageModality,
    Modality,
    SignalModality,
    TabularModality,
    TokenModality,
)
from pretrain_lightning.transforms.signal import MIN_SPATIAL_LENGTH


def infer_modalities(graph: EncoderGraph, samples: Sequence[Tensor]) -> list[Modality]:
    """Return a fitted modality for every input of `graph`. Only content inputs get augmentations.

    Args:
        graph: The traced encoder.
        samples: One tensor of shape (samples, ...) per entry of `graph.inputs`.
    """
    input_samples = list(zip(graph.inputs, samples, strict=True))
    varying_inputs = [spec for spec, x in input_samples if spec.content and _is_varying(x)]
    # If non-binary inputs exist, a binary input is a mask or a segment ID.
    nonbinary_inputs = [
        spec for spec, x in input_samples if spec in varying_inputs and len(x.unique()) > 2
    ]
    content_inputs = nonbinary_inputs or varying_inputs
    modalities = []
    for spec, x in input_samples:
        modality = Modality(x.shape[1:])
        if spec.content and spec in content_inputs:
            x = x.nan_to_num(0, 0, 0)
            modality = infer_modality(x, *spec.content).fit(x)
            if spec.value.tensor.shape[spec.batch_axis] != graph.feature_batch_size:
                # Node attributes cannot be reconstructed from graph-level features.
                modality.output_count = 0
        modalities.append(modality)
    return modalities


def infer_modality(samples: Tensor, vocabulary_size: int, padding_index: int | None) -> Modality:
    """Infer the modality from the values, since images can be flat and tables multidimensional.

    Args:
        samples: Inputs of shape (samples, ...).
        vocabulary_size: Size of the embedding that `samples` indexes, or 0 for continuous values.
        padding_index: The embedding's padding index, if any.
    """
    shape = samples.shape[1:]
    if vocabulary_size:
        if samples.dim() == 2 and samples.shape[1] > 4 and _has_similar_columns(samples):
            return TokenModality(shape, vocabulary_size, padding_index)
        return CategoricalModality(shape, vocabulary_size)
    if not (samples.is_floating_point() or samples.dtype == torch.uint8):
        return Modality(shape)
    for image_shape in _list_candidate_image_shapes(shape):
        image_modality = ImageModality(image_shape)
        if _is_smooth(image_modality.to_channels_first(samples), (2, 3)):
            return image_modality
    is_signal = len(shape) > 1 and _is_smooth(samples.float(), [1 + shape.index(max(shape))])
    return SignalModality(shape) if is_signal else TabularModality(shape)


def _is_varying(samples: Tensor) -> bool:
    if samples.layout != torch.strided:
        return False
    return bool((samples != samples[:1]).any() or len(samples) == 1)


def _has_similar_columns(tokens: Tensor) -> bool:
    """Return whether the columns use one vocabulary, as in text and unlike in a table."""
    overlap_fraction = torch.isin(tokens[:, 1], tokens[:, 2]).float().mean()
    unique_counts = [len(column.unique()) for column in tokens[:, 1:5].T]
    return bool(overlap_fraction > 0.2) and max(unique_counts) < 1.5 * min(unique_counts)


def _list_candidate_image_shapes(shape: torch.Size) -> list[tuple[int, ...]]:
    """Return the 3-D shapes that `shape` can represent. A flat image must be square."""
    if len(shape) > 1:
        return [(1, *shape)[-3:]] if len(shape) < 4 else []
    candidates: list[tuple[int, ...]] = []
    for channel_count in (1, 3):
        side_length = math.isqrt(shape.numel() // channel_count)
        if channel_count * side_length**2 == shape.numel():
            candidates.append((channel_count, side_length, side_length))
    return candidates


def _is_smooth(values: Tensor, axes: Sequence[int]) -> bool:
    """Return whether all `axes` are long enough to be spatial, and autocorrelated at lag 1."""
    values = values - values.mean(0)
    return all(
        values.shape[axis] >= MIN_SPATIAL_LENGTH
        and values.diff(dim=axis).square().mean() < values.square().mean()
        for axis in axes
    )
