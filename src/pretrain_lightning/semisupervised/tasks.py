"""Training losses and evaluation metrics for classification and regression.

Outputs and targets may have a leading member axis, which losses and metrics preserve.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from pretrain_lightning.nn.members import apply_with_simd_padding


class _BaseTask:
    """Default implementations of the methods that only loss terms call."""

    def make_pseudo_labels(self, predictions: Tensor) -> Tensor:
        """Convert the result of `to_soft_targets` into targets for consistency regularisation."""
        return predictions

    def get_logits(self, output: Tensor) -> Tensor:
        return output


class _CategoricalTask(_BaseTask):
    """Base class of the tasks that are evaluated by error rate and cross-entropy."""

    metric = "error"
    divergence_threshold = 100.0
    """Loss in nats above which training has diverged. A uniform prediction scores a few nats.

    The gradient is bounded, so the weights can remain small after divergence.
    """

    def compute_metrics(self, mean_losses: Tensor) -> dict[str, Tensor]:
        """Return the metrics by name, given the sample mean of `compute_sample_losses`."""
        return {"error": mean_losses[..., 0], "loss": mean_losses[..., 1]}

    def compute_scores(self, mean_losses: Tensor) -> Tensor:
        """Return the sort keys for model selection: the error rate, then the loss for ties."""
        return mean_losses


class Classification(_CategoricalTask):
    """Single-label classification, with class indices of shape (samples,) as targets.

    Example:
        >>> Classification().loss(torch.zeros(3, 2), torch.tensor([0, 1, 1]))
        tensor(0.6931)
    """

    def loss(self, output: Tensor, target: Tensor, label_smoothing: float = 0) -> Tensor:
        """Return the mean cross-entropy. `target` contains class indices or probabilities."""
        cross_entropy = partial(functional.cross_entropy, label_smoothing=label_smoothing)
        if output.dim() == 2:
            return cross_entropy(output.float(), target)
        losses = cross_entropy(output.float().flatten(0, 1), target.flatten(0, 1), reduction="none")
        return losses.view(len(output), -1).mean(1)

    def to_soft_targets(self, output: Tensor) -> Tensor:
        """Return the detached class probabilities of the logits `output`."""
        return output.detach().float().softmax(-1)

    def make_pseudo_labels(self, predictions: Tensor) -> Tensor:
        return compute_softmatch_labels(predictions)

    def compute_sample_losses(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the 0-1 loss and the cross-entropy, stacked in shape (samples, 2)."""
        cross_entropy = -output.log_softmax(-1).gather(-1, target[..., None])
        return torch.cat([(output.argmax(-1) != target)[..., None], cross_entropy], -1)


class MultiLabel(_CategoricalTask):
    """Multi-label classification, with binary targets of shape (samples, labels).

    A NaN target is a missing label, which all losses and metrics ignore.
    """

    def loss(self, output: Tensor, target: Tensor, label_smoothing: float = 0) -> Tensor:
        smoothed_target = target + label_smoothing * (0.5 - target)
        label_counts = (~target.isnan()).sum((-2, -1)).clamp(min=1)
        return self._compute_cross_entropy(output, smoothed_target).sum((-2, -1)) / label_counts

    def to_soft_targets(self, output: Tensor) -> Tensor:
        return output.detach().float().sigmoid()

    def compute_sample_losses(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the Hamming loss and the mean cross-entropy, stacked in shape (samples, 2)."""
        label_mask = ~target.isnan()
        errors = (((output > 0) != (target > 0.5)) & label_mask).float()
        cross_entropy = self._compute_cross_entropy(output, target)
        loss_sums = torch.stack([errors.sum(-1), cross_entropy.sum(-1)], -1)
        return loss_sums / label_mask.sum(-1, keepdim=True).clamp(min=1)

    def _compute_cross_entropy(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the elementwise binary cross-entropy, which is 0 where `target` is NaN."""
        logits = output.float()
        losses = apply_with_simd_padding(functional.softplus, logits) - target.nan_to_num() * logits
        return losses * ~target.isnan()


class Regression(_BaseTask):
    """Regression, with standardised targets of shape (samples, targets).

    Args:
        scales: The standard deviation per target, which converts the RMSE to the original units.

    Example:
        >>> Regression().loss(torch.zeros(3, 1), torch.ones(3, 1))
        tensor(1.)
    """

    metric = "rmse"
    divergence_threshold = math.inf

    def __init__(self, scales: Sequence[float] | Sequence[Sequence[float]] = (1.0,)) -> None:
        self.scales = torch.tensor(scales, dtype=torch.float64)

    def loss(self, output: Tensor, target: Tensor, label_smoothing: float = 0) -> Tensor:
        return (output.float() - target).square().mean((-2, -1))

    def to_soft_targets(self, output: Tensor) -> Tensor:
        return output.detach().float()

    def compute_sample_losses(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).square()

    def compute_metrics(self, mean_losses: Tensor) -> dict[str, Tensor]:
        """Return the metrics by name, given the sample mean of `compute_sample_losses`."""
        unscaled_mse = mean_losses * self.scales.square()
        metrics = {"rmse": unscaled_mse.mean(-1).sqrt(), "loss": mean_losses.mean(-1)}
        if mean_losses.shape[-1] > 1:
            for target_index, rmse in enumerate(unscaled_mse.sqrt().unbind(-1), start=1):
                metrics[f"rmse_{target_index}"] = rmse
        return metrics

    def compute_scores(self, mean_losses: Tensor) -> Tensor:
        """Return the standardised MSE, so that no target dominates model selection by its scale."""
        return mean_losses.mean(-1, keepdim=True)


Task = Classification | MultiLabel | Regression


def compute_softmatch_labels(probabilities: Tensor) -> Tensor:
    """Return one-hot pseudo-labels, weighted by confidence as in SoftMatch (Chen et al., 2023).

    `probabilities` has shape (..., samples, classes). The mean and the standard deviation of the
    confidence are computed per batch, so the function is stateless.
    """
    confidence, labels = probabilities.max(-1, keepdim=True)
    std, mean = torch.std_mean(confidence, -2, keepdim=True, correction=0)
    z_scores = (mean - confidence).clamp(min=0) / (std + 1e-6)
    weights = apply_with_simd_padding(torch.exp, -2 * z_scores.square())
    return torch.zeros_like(probabilities).scatter(-1, labels, weights)


def estimate_shrunk_prior(labels: Tensor, class_count: int) -> Tensor:
    """Estimate the class prior, with James–Stein shrinkage towards the uniform distribution.

    Args:
        labels: Class indices of shape (samples,) or (members, samples).
        class_count: Number of classes, which is the last dimension of the result.
    """
    counts = torch.stack(
        [
            torch.bincount(member_labels, minlength=class_count)
            for member_labels in torch.atleast_2d(labels)
        ]
    )
    sample_count = labels.shape[-1]
    uniform_probability = 1 / class_count
    residuals = counts.view(*labels.shape[:-1], class_count) / sample_count - uniform_probability
    sampling_variance = (1 - uniform_probability) / sample_count
    squared_norm = residuals.square().sum(-1, keepdim=True).clamp(min=sampling_variance)
    shrinkage_factor = 1 - sampling_variance / squared_norm
    return (uniform_probability + shrinkage_factor * residuals).clamp(min=0.1 / sample_count)
