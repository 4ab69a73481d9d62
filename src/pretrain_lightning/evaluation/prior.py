"""Estimation of the class prior of unlabelled samples under label shift."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pretrain_lightning.data.components import compute_principal_axes
from pretrain_lightning.evaluation.calibration import fit_temperature
from pretrain_lightning.semisupervised.tasks import estimate_shrunk_prior

_COMPONENT_COUNT = 40
_MAX_LANDMARK_COUNT = 300
_KERNEL_FEATURE_COUNT = 150
_RIDGE_PENALTY = 0.1
_RESAMPLE_COUNT = 30
_EM_STEP_COUNT = 100
_MIN_LABELS_PER_CLASS = 3
_SHIFT_THRESHOLD = 4.0  # Minimum ratio of the squared shift to the estimate's variance.
_MIN_RELATIVE_PRIOR = 0.02  # Relative to the uniform prior.


class FeatureSample(NamedTuple):
    """Features of shape (samples, ...) of labelled and unlabelled samples, with the labels."""

    labelled: Tensor
    labels: Tensor
    unlabelled: Tensor


def estimate_class_prior(
    labels: Tensor,
    class_count: int,
    draw_features: Callable[[], FeatureSample] | None,
    *,
    known_prior: Tensor | None = None,
    labelled_fraction: float = 0.0,
) -> Tensor:
    """Return the class prior of the samples that self-training draws from, with shape (classes,).

    Args:
        labels: The class indices of the training labels.
        class_count: The number of classes.
        draw_features: Supplies the evidence for a label shift. It is not called if a class has no
            label, since that class's likelihood is unknown. With None, no shift is estimated.
        known_prior: The prior of the labelled samples, if `labels` are a balanced subset of them.
        labelled_fraction: The fraction of labelled samples among those that are drawn from.
    """
    label_prior = estimate_shrunk_prior(labels, class_count) if known_prior is None else known_prior
    has_all_classes = torch.bincount(labels, minlength=class_count).all()
    if draw_features is None or labelled_fraction == 1 or not has_all_classes:
        return label_prior
    return estimate_prior(*draw_features(), label_prior).lerp(label_prior, labelled_fraction)


def estimate_prior(
    labelled_inputs: Tensor, labels: Tensor, unlabelled_inputs: Tensor, default_prior: Tensor
) -> Tensor:
    """Return the class prior of `unlabelled_inputs`, if it differs significantly from the default.

    The EM algorithm of Saerens et al. (2002) runs on the outputs of a calibrated kernel ridge
    classifier. A Bayesian bootstrap over the labels estimates the variance of the result.

    Args:
        labelled_inputs: Features of shape (labelled samples, ...).
        labels: The class indices of `labelled_inputs`.
        unlabelled_inputs: Features of shape (unlabelled samples, ...).
        default_prior: The result without a significant shift, of shape (classes,).
    """
    class_count = len(default_prior)
    labels_per_class = len(labels) / class_count
    if labels_per_class < _MIN_LABELS_PER_CLASS or len(unlabelled_inputs) < len(labels):
        return default_prior
    x, unlabelled_x = _compute_kernel_features(labelled_inputs, unlabelled_inputs)
    targets = nn.functional.one_hot(labels, class_count).double()

    def solve_ridge(weights: Tensor) -> Tensor:
        """Return the matrix that maps targets to coefficients, with balanced class weights."""
        weighted_x = x.T * weights / (weights @ targets)[labels] * labels_per_class
        gram_matrix = weighted_x @ x + _RIDGE_PENALTY * torch.eye(x.shape[1])
        return torch.linalg.solve(gram_matrix, weighted_x)

    ridge_matrix = solve_ridge(x.new_ones(len(x)))
    coefficients = ridge_matrix @ targets
    leverage = (x * ridge_matrix.T).sum(1, keepdim=True)
    leave_one_out_logits = (x @ coefficients - leverage * targets) / (1 - leverage)
    unlabelled_x = unlabelled_x / fit_temperature(leave_one_out_logits, labels)
    estimate = _run_em(unlabelled_x @ coefficients)

    generator = torch.Generator().manual_seed(0)
    bootstrap_weights = x.new_empty(_RESAMPLE_COUNT, len(x)).exponential_(generator=generator)
    bootstrap_estimates = torch.stack(
        [_run_em(unlabelled_x @ (solve_ridge(weights) @ targets)) for weights in bootstrap_weights]
    )
    # The bootstrap underestimates the variance for a small class, and if EM ends at a boundary.
    min_variance = 2 * (leave_one_out_logits.argmax(1) != labels).double().mean() / len(labels)
    variance = bootstrap_estimates.var(0).sum().maximum(min_variance)
    variance = variance * (labels_per_class + 1) / (labels_per_class - 1)

    shift = estimate - default_prior
    squared_shift = shift.square().sum()
    if not squared_shift > _SHIFT_THRESHOLD * variance:
        return default_prior
    shrunk_estimate = estimate - shift * variance / squared_shift
    prior = shrunk_estimate.clamp(min=_MIN_RELATIVE_PRIOR / class_count)
    return (prior / prior.sum()).float()


def _compute_kernel_features(
    labelled_inputs: Tensor, unlabelled_inputs: Tensor
) -> tuple[Tensor, ...]:
    """Return Nyström features of a Gaussian kernel on the principal components, and a constant."""
    x = torch.cat([labelled_inputs, unlabelled_inputs]).flatten(1)
    x = x - x.mean(0)
    axes = compute_principal_axes(x.numpy(), _COMPONENT_COUNT)
    x = (x @ torch.from_numpy(axes.T)).double()
    x = x / x.square().sum(1).mean().sqrt().clamp(min=1e-12)
    landmark_stride = -(-len(x) // _MAX_LANDMARK_COUNT)
    landmarks = x[::landmark_stride]
    landmark_kernel = (-torch.cdist(landmarks, landmarks).square()).exp()
    eigenvalues, eigenvectors = torch.linalg.eigh(landmark_kernel)
    whitening = (eigenvectors / eigenvalues.clamp(min=1e-6).sqrt())[:, -_KERNEL_FEATURE_COUNT:]
    features = (-torch.cdist(x, landmarks).square()).exp() @ whitening
    features = nn.functional.pad(features, (0, 1), value=1)
    return features.split([len(labelled_inputs), len(unlabelled_inputs)])


def _run_em(logits: Tensor) -> Tensor:
    """Return the maximum-likelihood prior for class log-likelihoods of shape (samples, classes)."""
    likelihoods = logits.softmax(1)
    prior = logits.new_ones(logits.shape[1])
    for _ in range(_EM_STEP_COUNT):
        prior = prior * (likelihoods.T @ (likelihoods @ prior).reciprocal()) / len(logits)
    return prior
