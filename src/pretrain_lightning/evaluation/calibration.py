"""Probability calibration and classification metrics."""

import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor, nn

_TEMPERATURE_BOUNDS = 0.03, 10_000.0  # Covers both SVM margins and mixture log-likelihoods.


class LogitCorrection(NamedTuple):
    """Temperature scaling, followed by a shift from the labels' class prior to the true prior."""

    temperature: float = 1.0
    shift: Tensor | float = 0.0

    def __call__(self, logits: Tensor) -> Tensor:
        return logits / self.temperature + self.shift

    @torch.no_grad()
    def fold_into(self, head: nn.Linear) -> None:
        """Modify `head` in place so that it outputs corrected logits."""
        head.weight /= self.temperature
        head.bias.copy_(self(head.bias))


def fit_temperature(
    logits: Tensor, labels: Tensor, shift: Tensor | float = 0.0, weights: Tensor | None = None
) -> float:
    """Return the temperature that minimises the log loss, with label smoothing (Platt, 1999).

    Args:
        logits: Held-out logits of shape (samples, outputs).
        labels: Class indices of shape (samples,), or multi-label indicators of shape
            (samples, outputs) with the values 0, 1 and NaN (unknown).
        shift: The offset that is added to the logits after scaling.
        weights: Sample weights of shape (samples,). None selects uniform weights.
    """
    from scipy.optimize import minimize_scalar  # Deferred: slow to import, unused in inference.

    loss_weights = torch.ones(len(labels)) if weights is None else weights
    if labels.dim() > 1:
        label_mask = ~labels.isnan()
        loss_weights = loss_weights[:, None].expand_as(labels)[label_mask]
        logits = nn.functional.pad(logits[label_mask][:, None], (1, 0))
        labels = labels[label_mask].long()

    def compute_loss(log_temperature: float) -> float:
        corrected_logits = LogitCorrection(math.exp(log_temperature), shift)(logits.double())
        smoothing = 1 / (len(labels) + 2)
        total_loss = loss_weights.double() @ nn.functional.cross_entropy(
            corrected_logits, labels, reduction="none", label_smoothing=smoothing
        )
        # A weak log-normal prior prevents a few errors from making all probabilities uniform.
        return float(total_loss) + log_temperature**2 / 2

    log_bounds = tuple(map(math.log, _TEMPERATURE_BOUNDS))
    return math.exp(minimize_scalar(compute_loss, bounds=log_bounds).x)


def compute_multiclass_metrics(logits: Tensor, labels: Tensor) -> dict[str, float]:
    """Return balanced accuracy and macro AUROC over the classes that occur in `labels`."""
    from torchmetrics.functional.classification import multiclass_auroc  # Deferred: slow to import.

    class_count = logits.shape[1]
    class_sizes = torch.bincount(labels, minlength=class_count)
    correct_counts = torch.bincount(labels[logits.argmax(1) == labels], minlength=class_count)
    present_mask = class_sizes > 0
    metrics = {"balanced_accuracy": float((correct_counts / class_sizes)[present_mask].mean())}
    if class_sizes.count_nonzero() > 1:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torchmetrics warns of absent classes, masked below.
            class_aurocs = multiclass_auroc(
                logits.softmax(1), labels, class_count, "none", validate_args=False
            )
        metrics["auroc"] = float(class_aurocs[present_mask].mean())
    return metrics


def compute_multilabel_metrics(logits: Tensor, targets: Tensor) -> dict[str, float]:
    """Return F1 and subset accuracy over the non-NaN entries of `targets` (samples, labels)."""
    from sklearn.metrics import accuracy_score, f1_score  # Deferred: slow to import.

    # An unknown entry becomes a true negative, which neither metric depends on.
    y_true = targets.numpy() > 0.5
    y_pred = ((logits > 0) & ~targets.isnan()).numpy()
    return {
        "subset_accuracy": accuracy_score(y_true, y_pred),
        "micro_f1": f1_score(y_true, y_pred, average="micro", zero_division=0),
        "macro_f1": f1_score(y_true, y_pred, average="macro", zero_division=0),
    }
