"""Withholds the test metrics if the labels cannot estimate the error on new samples."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pretrain_lightning.data.folds import mark_singleton_labels
from pretrain_lightning.data.shift import draw_comparison_samples
from pretrain_lightning.data.source import Partition
from pretrain_lightning.data.splits import PreprocessedDataset
from pretrain_lightning.evaluation.evaluator import Evaluator, OutputFunction
from pretrain_lightning.messages import Message, Setting
from pretrain_lightning.model.suggestions import compute_margin_uncertainty, project_for_clustering

_Z_SCORE_THRESHOLD = 2.8  # Randomly sampled labels pass both tests in 99% of runs.
# Fewer singletons estimate how often a new sample has a class without a label (Good–Turing).
_MAX_SINGLETON_FRACTION = 0.2
_MAX_SMALL_QUOTA = 5  # Up to this label count per class, one label fewer raises the error clearly.
_RANDOM_SAMPLE_HINT = Message(
    t"To get one, label a random sample too, and pass it as {Setting('data.test_path')}."
)


def withhold_biased_results(
    evaluator: Evaluator,
    output_functions: Sequence[OutputFunction],
    compute_features: OutputFunction,
) -> list[str]:
    """Remove the test metrics, their interval and the conformal scores if the labels bias them.

    The validation metrics are retained, since they still rank runs on the same labels.

    Args:
        evaluator: Holds the results, and is modified in place.
        output_functions: One function per fold's model, or a single one. Empty without fine-tuning.
        compute_features: Maps sample indices to features that do not depend on any label.

    Returns:
        A caveat with the cause and the fix, or an empty list if no result is removed.
    """
    data = evaluator.data
    has_random_test_set = (
        Partition.TEST in data.source.partitions
        and Partition.TEST not in data.source.suggested_partitions
    )
    if has_random_test_set or not (output_functions and data.target_encoder):
        return []
    cause = _find_sampling_bias(data, output_functions, compute_features)
    cause = cause or _find_small_class_bias(data)
    if cause is None:
        return []
    evaluator.metrics = {
        name: value for name, value in evaluator.metrics.items() if not name.startswith("test_")
    }
    evaluator.details = {}
    evaluator.conformal = []
    return [
        Message(
            f"{cause} The validation metric therefore only ranks runs, and there is no estimate "
            "of the error on new samples.",
            _RANDOM_SAMPLE_HINT,
            estimator_hint="To get one, label a random sample too, and score on that.",
        )
    ]


def _find_small_class_bias(data: PreprocessedDataset) -> str | None:
    """Return why few labels per class make cross-validation overstate the error, or None.

    A sample is predicted by a member that has one label fewer of its class. In a random sample,
    whose class counts have about Poisson variance, that is unbiased. With a quota per class, the
    true class is always the rarest one.
    """
    split = data.split
    targets = data.source.targets
    if len(split.test) or not (split.folds and targets and targets.classes):
        return None
    labels = targets.values[split.train]
    singleton_count = int(mark_singleton_labels(labels).sum())
    if singleton_count > _MAX_SINGLETON_FRACTION * len(split.train):
        return (
            f"{singleton_count} of the {len(split.train):,} labels are the only one of their "
            "class, which cross-validation always counts as wrong."
        )
    class_counts = np.unique_counts(labels).counts
    mean_count = class_counts.mean()
    if mean_count <= _MAX_SMALL_QUOTA and class_counts.var() < mean_count / 2:
        return (
            f"Each class has about {mean_count:.0f} labels, and cross-validation without one of "
            "them overstates the error."
        )
    return None


def _find_sampling_bias(
    data: PreprocessedDataset,
    output_functions: Sequence[OutputFunction],
    compute_features: OutputFunction,
) -> str | None:
    """Return how the labelled samples differ from a random sample, or None.

    Labels of unknown origin are compared with the unlabelled samples. Uncertainty has a far lower
    variance than the error, so it detects a bias that the confidence interval would not.
    """
    source = data.source
    split = data.split
    assert data.target_encoder
    if source.suggested_partitions:
        return "The labels include suggested samples, which are not drawn at random."
    if source.times is not None:
        return None
    unlabelled_indices = split.pretrain[~source.label_mask[split.pretrain]]
    if (duplicate_ids := source.first_duplicate_indices) is not None:
        is_duplicate = np.isin(duplicate_ids[unlabelled_indices], duplicate_ids[source.label_mask])
        unlabelled_indices = unlabelled_indices[~is_duplicate]
    if (samples := draw_comparison_samples(split.train, unlabelled_indices)) is None:
        return None
    labelled_indices, unlabelled_indices = samples
    if not data.target_encoder.scales:
        z_score = _compute_uncertainty_z_score(data, output_functions, unlabelled_indices)
        if abs(z_score) > _Z_SCORE_THRESHOLD:
            difficulty = "harder" if z_score > 0 else "easier"
            return (
                f"The labelled samples are {difficulty} than the unlabelled ones, as suggested "
                "samples can be."
            )
    z_score = _compute_distance_z_score(compute_features, labelled_indices, unlabelled_indices)
    if z_score > _Z_SCORE_THRESHOLD:
        return "The labelled samples lie further apart than random ones, as suggested samples do."
    return None


def _compute_uncertainty_z_score(
    data: PreprocessedDataset,
    output_functions: Sequence[OutputFunction],
    unlabelled_indices: np.ndarray,
) -> float:
    """Return the z-score of the uncertainty on held-out labels against unlabelled samples.

    Every member predicts its held-out samples and an equal shard of `unlabelled_indices`.
    """
    split = data.split
    target_encoder = data.target_encoder
    assert target_encoder
    holdout_shards = [split.test if len(split.test) else split.validation]
    if folds := split.folds:
        holdout_shards = [split.train[folds.fold_ids == fold] for fold in folds.evaluated_members]
    shard_count = len(holdout_shards)
    unlabelled_shards = [unlabelled_indices[offset::shard_count] for offset in range(shard_count)]

    def predict_shards(shards: Sequence[np.ndarray]) -> list[Tensor]:
        return [
            compute_outputs(indices)
            for compute_outputs, indices in zip(output_functions, shards, strict=False)
            if len(indices)
        ]

    holdout_outputs = predict_shards(holdout_shards)
    unlabelled_outputs = predict_shards(unlabelled_shards)
    if not holdout_outputs:
        return 0.0
    return _compute_rank_sum_z_score(
        compute_margin_uncertainty(torch.cat(holdout_outputs), target_encoder),
        compute_margin_uncertainty(torch.cat(unlabelled_outputs), target_encoder),
    )


def _compute_distance_z_score(
    compute_features: OutputFunction, labelled_indices: np.ndarray, unlabelled_indices: np.ndarray
) -> float:
    """Return the z-score of the distance to the nearest label, labelled against unlabelled.

    If the labels are a random sample, both distances have the same distribution.
    """
    indices = np.concatenate([labelled_indices, unlabelled_indices])
    points = torch.from_numpy(project_for_clustering(compute_features(indices).numpy()))
    label_count = len(labelled_indices)
    distances = torch.cdist(points, points[:label_count])
    # Every sample excludes one label, and a labelled sample excludes itself.
    point_indices = torch.arange(len(indices))
    distances[point_indices, point_indices % label_count] = torch.inf
    min_distances = distances.amin(1)
    z_score = _compute_rank_sum_z_score(min_distances[:label_count], min_distances[label_count:])
    # Labels are often mutual nearest neighbours, which raises the variance by about half.
    return z_score / 1.25


def _compute_rank_sum_z_score(values: Tensor, reference_values: Tensor) -> float:
    from scipy.stats import ranksums  # Deferred, since the import is slow.

    return float(ranksums(values.numpy(), reference_values.numpy()).statistic)
