"""A test of whether augmented views preserve the label, which fails if position is the label."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from pretrain_lightning.data.source import DataSource, InputSpec, Partition
from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.transforms.modalities import Modality, TabularModality

_MAX_SAMPLE_COUNT = 300
_MAX_VALUE_COUNT = 2_000_000
_VIEW_COUNT = 8
_MIN_RETAINED_SKILL = 0.5  # Fraction of the accuracy above chance that views must retain.
_MIN_ACCURACY_DROP = 0.2
_NOISE_FACTOR = 1.5  # Three standard errors of an accuracy on n samples are at most this / √n.


def select_label_preserving_modality(
    source: DataSource, max_label_count: int | None
) -> Modality | None:
    """Return the image or signal modality of `source`, or None if its views destroy the label.

    A nearest-mean classifier on at most `max_label_count` samples is evaluated on the original
    samples and on their views. Tabular data returns None.
    """
    assert source.targets
    shape = source.inputs.shape
    sample_count = min(
        max_label_count or _MAX_SAMPLE_COUNT,
        _MAX_SAMPLE_COUNT,
        max(40, _MAX_VALUE_COUNT // math.prod(shape)),
    )
    indices = np.flatnonzero(source.label_mask & (source.partitions == Partition.UNASSIGNED))
    indices = np.sort(np.random.default_rng(0).permutation(indices)[:sample_count])
    input_spec = InputSpec(spatial_axis_count=min(2, len(shape)))
    preprocessor = source.inputs.fit_preprocessor(indices, input_spec)
    view_shape = preprocessor.input_shape if len(shape) > 1 else (1, *shape)
    modality = preprocessor.make_modality(view_shape)
    if isinstance(modality, TabularModality):
        return None
    x = torch.from_numpy(source.inputs.make_sample_reader(preprocessor)(indices))
    y = source.targets.values[indices]
    rng = RandomGenerator(0)
    class_indices = torch.from_numpy(np.unique(y, return_inverse=True)[1])
    views = torch.stack([modality.transform(x, rng).inputs for _ in range(_VIEW_COUNT)], 1)
    original_accuracy = _compute_nearest_mean_accuracy(x[:, None], class_indices)
    view_accuracy = _compute_nearest_mean_accuracy(views, class_indices)
    chance_accuracy = 1 / len(set(y))
    max_accuracy_drop = max(
        _MIN_ACCURACY_DROP,
        _NOISE_FACTOR / math.sqrt(len(y)),
        (1 - _MIN_RETAINED_SKILL) * (original_accuracy - chance_accuracy),
    )
    return None if original_accuracy - view_accuracy > max_accuracy_drop else modality


def _compute_nearest_mean_accuracy(views: Tensor, class_indices: Tensor) -> float:
    """Return the leave-one-out accuracy on `views`, of shape (samples, views, features)."""
    one_hot = nn.functional.one_hot(class_indices).float()
    sample_means = views.mean(1)
    class_sums = one_hot.T @ sample_means
    class_sizes = one_hot.sum(0)
    distances = torch.cdist(views, (class_sums / class_sizes[:, None])[None])
    leave_one_out_sizes = (class_sizes[class_indices, None] - 1).clamp(min=1)
    leave_one_out_means = (class_sums[class_indices] - sample_means) / leave_one_out_sizes
    true_class_distances = (views - leave_one_out_means[:, None]).norm(dim=-1)
    distances[range(len(views)), :, class_indices] = true_class_distances
    return float((distances.argmin(-1) == class_indices[:, None]).float().mean())
