"""Pseudo-labels from a backbone's features, by linear models weighted by out-of-fold loss."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pretrain_lightning.data.features.preprocessor import FeatureOrigin, FeaturePreprocessor
from pretrain_lightning.data.folds import assign_stratified_folds, mark_singleton_labels
from pretrain_lightning.data.splits import PreprocessedDataset, make_inner_folds
from pretrain_lightning.evaluation.calibration import fit_temperature
from pretrain_lightning.evaluation.estimates import compute_paired_t_statistic
from pretrain_lightning.evaluation.evaluator import make_task
from pretrain_lightning.semisupervised.propagation import (
    LinearModel,
    NeighbourGraph,
    compute_sample_losses,
    fit_linear_model,
)
from pretrain_lightning.semisupervised.tasks import (
    Classification,
    Regression,
    Task,
    estimate_shrunk_prior,
)

MAX_GRAPH_SAMPLES = 10_000
"""Maximum number of samples in the neighbour graph, whose cost is quadratic in that number."""

_INNER_FOLD_COUNT = 5
_DIFFUSION_ALPHAS = 0.0, 0.6, 0.9
_CLASSIFICATION_PENALTIES = [0.1]
_REGRESSION_PENALTIES = [0.3, 3.0]
_INVERSE_TEMPERATURE = 2.0
_MIN_CANDIDATE_WEIGHT = 0.01


class PseudoLabels(NamedTuple):
    """Soft targets for a subset of the samples."""

    indices: np.ndarray
    """Indices of the samples in the data source."""
    targets: Tensor
    """Probabilities or values of shape (samples, outputs), or (members, samples, outputs)."""
    is_text_useful: bool
    """False if the non-text columns of a table perform as well without the text."""


class _LabelledSet(NamedTuple):
    """The labels to which every candidate is fitted, with their fold assignment."""

    y: Tensor
    task: Task
    output_count: int
    train_weights: Tensor
    """Mask or weights of each member's training samples, of shape (members, samples)."""
    fold_ids: Tensor
    """Index of the member that each sample validates, or −1 for none."""
    log_prior: Tensor | None
    """Logarithm of the class prior, for single-label classification."""


class _Candidate(NamedTuple):
    """A linear model per member, on one set of features."""

    features: Tensor
    model: LinearModel
    losses: Tensor
    """Out-of-fold loss of each validation sample."""
    origins: set[FeatureOrigin]


def propagate_labels(data: PreprocessedDataset, seed: int) -> PseudoLabels:
    """Return pseudo-labels from linear models on features diffused over their neighbour graph.

    Under cross-validation, neither a member's models nor their weights use the labels of its
    validation fold. Training samples retain their true labels.

    Args:
        data: A dataset with labels, whose preprocessor is a `FeaturePreprocessor`.
        seed: Seed of the subsampling and of the inner folds.
    """
    split = data.split
    target_encoder = data.target_encoder
    rng = np.random.default_rng(seed)
    assert target_encoder and isinstance(data.preprocessor, FeaturePreprocessor)
    output_count = target_encoder.output_count
    train_subset = np.sort(rng.permutation(len(split.train))[: MAX_GRAPH_SAMPLES // 2])
    labelled_indices = split.train[train_subset]
    unlabelled_indices = rng.permutation(np.setdiff1d(split.pretrain, split.train))
    indices = np.concatenate([labelled_indices, unlabelled_indices])[:MAX_GRAPH_SAMPLES]

    folds = split.folds or make_inner_folds(data.source, split.train, _INNER_FOLD_COUNT, rng)
    masks = [folds.get_train_mask(member)[train_subset] for member in range(folds.member_count)]
    if not split.folds:
        masks.append(np.ones(len(train_subset), dtype=bool))  # A final member uses all labels.
    train_masks = torch.from_numpy(np.array(masks))
    fold_ids = torch.from_numpy(folds.fold_ids[train_subset])
    y = data.get_labelled_rows(labelled_indices)[1]
    sample_weights = data.get_sampling_weights(labelled_indices)
    train_weights = train_masks if sample_weights is None else train_masks * sample_weights
    log_prior = None
    if target_encoder.classes:
        fold_ids[mark_singleton_labels(y)] = -1
        # The linear models are class-balanced, so the prior is added to their logits.
        log_prior = estimate_shrunk_prior(y, output_count).log()
    task = make_task(target_encoder)
    labelled_set = _LabelledSet(y, task, output_count, train_weights, fold_ids, log_prior)
    penalties = _REGRESSION_PENALTIES if target_encoder.scales else _CLASSIFICATION_PENALTIES
    feature_sets = _iterate_feature_sets(data.get_rows(indices).to_tensor(), data.preprocessor)
    candidates = [
        _fit_candidate(features, origins, penalty, labelled_set)
        for features, origins in feature_sets
        for penalty in penalties
    ]

    if split.class_prior is not None:
        log_prior = torch.from_numpy(split.class_prior).log().float()
    members = range(len(train_masks)) if split.folds else [len(train_masks) - 1]
    true_targets = (functional.one_hot(y, output_count) if target_encoder.classes else y).half()
    targets = torch.empty(len(members), len(indices), output_count, dtype=torch.float16)
    for member_targets, member in zip(targets, members, strict=True):
        selection_mask = fold_ids[fold_ids >= 0] != member
        predictions = _average_candidates(candidates, member, selection_mask, log_prior)
        if target_encoder.labels:
            predictions = (_INVERSE_TEMPERATURE * predictions).sigmoid()
        member_targets.copy_(predictions)
        label_mask = train_masks[member][:, None] & ~true_targets.isnan()
        member_targets[: len(y)][label_mask] = true_targets[label_mask]
    is_text_useful = _is_text_useful(candidates)
    return PseudoLabels(indices, targets if split.folds else targets[0], is_text_useful)


def compute_pseudo_labels(feature_sets: Sequence[Tensor], y: Tensor, class_count: int) -> Tensor:
    """Return pseudo-labels for the samples after the first `len(y)`.

    Args:
        feature_sets: Alternative L2-normalised features, each of shape (samples, features).
        y: Labels of the first samples: class indices, or standardised regression targets of
            shape (labels, outputs).
        class_count: Number of classes, or 0 for regression.
    """
    strata = y if class_count else torch.zeros(len(y))
    sort_keys = torch.randperm(len(y)).argsort()
    fold_ids = torch.from_numpy(assign_stratified_folds(strata, sort_keys, _INNER_FOLD_COUNT))
    log_prior = None
    if class_count:
        fold_ids[mark_singleton_labels(y)] = -1
        log_prior = estimate_shrunk_prior(y, class_count).log()
    task = Classification() if class_count else Regression()
    # The last member has no validation fold, and so trains on all labels.
    train_masks = fold_ids != torch.arange(_INNER_FOLD_COUNT + 1)[:, None]
    output_count = class_count or y.shape[1]
    labelled_set = _LabelledSet(y, task, output_count, train_masks, fold_ids, log_prior)
    penalties = _CLASSIFICATION_PENALTIES if class_count else _REGRESSION_PENALTIES
    candidates = [
        _fit_candidate(features, set(), penalty, labelled_set)
        for x in feature_sets
        for features in _diffuse_features(x)
        for penalty in penalties
    ]
    selection_mask = torch.ones_like(fold_ids[fold_ids >= 0], dtype=torch.bool)
    return _average_candidates(candidates, _INNER_FOLD_COUNT, selection_mask, log_prior)[len(y) :]


def _diffuse_features(x: Tensor) -> Iterator[Tensor]:
    graph = NeighbourGraph.from_features(x)
    return (functional.normalize(graph.diffuse(x, alpha)) for alpha in _DIFFUSION_ALPHAS)


def _fit_candidate(
    features: Tensor, origins: set[FeatureOrigin], penalty: float, labelled_set: _LabelledSet
) -> _Candidate:
    """Fit linear models to the first samples of `features`, and calibrate them out of fold."""
    y, task, output_count, train_weights, fold_ids, log_prior = labelled_set
    validation_indices = (fold_ids >= 0).nonzero()[:, 0]
    validation_y = y[validation_indices]
    labelled_features = features[: len(y)]
    model = fit_linear_model(labelled_features, y, train_weights, task, output_count, penalty)
    out_of_fold_outputs = model(labelled_features)[fold_ids[validation_indices], validation_indices]
    if log_prior is not None:
        temperature = fit_temperature(out_of_fold_outputs, validation_y, log_prior)
        model = LinearModel(*(parameter / temperature for parameter in model))
        out_of_fold_outputs = out_of_fold_outputs / temperature + log_prior
    losses = compute_sample_losses(out_of_fold_outputs, validation_y, task)
    return _Candidate(features, model, losses, origins)


def _iterate_feature_sets(
    x: Tensor, preprocessor: FeaturePreprocessor
) -> Iterator[tuple[Tensor, set[FeatureOrigin]]]:
    """Yield alternative features of about unit norm, with the origins of their columns of `x`."""
    column_origins = torch.tensor(preprocessor.origins)
    table_features = x[:, column_origins == FeatureOrigin.TABLE]
    if preprocessor.table:
        total_std = table_features.var(0, correction=0).sum().sqrt()
        table_features = table_features / total_std.clamp(min=1e-6)
        yield table_features, {FeatureOrigin.TABLE}
    non_table_origins = set(preprocessor.origins) - {FeatureOrigin.TABLE}
    # With two origins, the backbone alone is a second candidate.
    origin_sets = [non_table_origins, {FeatureOrigin.BACKBONE}][: len(non_table_origins)]
    for origins in origin_sets:
        column_mask = torch.isin(column_origins, torch.tensor(list(origins)))
        for features in _diffuse_features(functional.normalize(x[:, column_mask])):
            yield features, origins
            # Table columns are not diffused, since neighbours in text can differ in them.
            if preprocessor.table:
                yield torch.cat([features, table_features], 1), origins | {FeatureOrigin.TABLE}


def _average_candidates(
    candidates: list[_Candidate], member: int, selection_mask: Tensor, log_prior: Tensor | None
) -> Tensor:
    """Return the weighted mean of the candidates' outputs, as probabilities given `log_prior`.

    A candidate's weight decreases with the t statistic of its loss against the lowest loss, over
    the validation samples in `selection_mask`.
    """
    losses = torch.stack([candidate.losses[selection_mask] for candidate in candidates])
    best_losses = losses[losses.sum(1).argmin()]
    t_statistics = torch.tensor(
        [compute_paired_t_statistic(candidate_losses, best_losses) for candidate_losses in losses]
    )
    weights = (-t_statistics.square() / 2).softmax(0)
    outputs = torch.zeros(())
    for weight, candidate in zip(weights, candidates, strict=True):
        if weight > _MIN_CANDIDATE_WEIGHT:
            model = candidate.model
            member_model = LinearModel(model.weight[:, member, None], model.bias[member, None])
            outputs = outputs + weight * member_model(candidate.features)[0]
    if log_prior is None:
        return outputs
    return (_INVERSE_TEMPERATURE * (outputs + log_prior)).softmax(1)


def _is_text_useful(candidates: list[_Candidate]) -> bool:
    """Return whether text alone matches the table's columns, or any candidate improves on them."""
    table_candidates = [
        candidate for candidate in candidates if candidate.origins == {FeatureOrigin.TABLE}
    ]
    if not table_candidates:
        return True
    table_losses = _get_best_losses(table_candidates)
    text_losses = _get_best_losses(
        [candidate for candidate in candidates if FeatureOrigin.TABLE not in candidate.origins]
    )
    if compute_paired_t_statistic(text_losses, table_losses) < 1:
        return True
    return compute_paired_t_statistic(_get_best_losses(candidates), table_losses) < -1


def _get_best_losses(candidates: list[_Candidate]) -> Tensor:
    return min(candidates, key=lambda candidate: float(candidate.losses.sum())).losses
