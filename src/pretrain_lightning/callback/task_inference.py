"""Inference of the task and of each sample's target from the gradient of a user's loss.

The loss is arbitrary code, so it is treated as a black box and evaluated at probe outputs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

LossFunction = Callable[[Tensor], Tensor]
GradientFunction = Callable[[Tensor], Tensor]

_PROBE_VALUE = 0.3  # Positive, since a ReLU may follow the output layer.
_SATURATED_LOGIT = 8.0
_MAX_SATURATED_GRADIENT_RATIO = 0.02
_SEARCH_BOUND = math.asinh(1e9)
_BISECTION_STEP_COUNT = 30
_PERTURBATION_COUNT = 4


@dataclass(frozen=True)
class HeadTask:
    """Interpretation of the head's outputs.

    Targets have shape (groups, samples). A group is one position of a dense output, one binary
    label, or one regression target. A missing class index is −1, and a missing regression target
    is NaN.
    """

    task_type: Literal["multiclass", "multilabel", "regression"]
    unit_axis: int
    """Axis of the output that indexes the head's units."""
    is_dense: bool
    """Whether a sample has outputs at several positions, which an augmentation would displace."""

    @classmethod
    def from_loss(cls, loss: LossFunction, output: Tensor, unit_axis: int) -> HeadTask | None:
        """Return the first task whose targets explain `loss`, or None, as for a contrastive loss.

        Args:
            loss: Function from the head's output to the user's loss.
            output: An output of the head, with the sample axis first.
            unit_axis: Axis of `output` that indexes the head's units.
        """
        if output.dim() < 2 or unit_axis % output.dim() == 0:
            return None
        is_dense = output[0].numel() > output.shape[unit_axis]
        for task_type in ("multiclass", "multilabel", "regression"):
            task = cls(task_type, unit_axis, is_dense)
            targets = task.infer_targets(loss, output)
            if targets is not None and task.get_label_mask(targets).any():
                return task
        return None

    @property
    def is_classification(self) -> bool:
        return self.task_type != "regression"

    def infer_targets(self, loss: LossFunction, output: Tensor) -> Tensor | None:
        """Return the targets of `loss`, or None if its gradient contradicts `task_type`."""
        compute_gradient = partial(_compute_gradient, loss, output)
        try:
            probe_gradient = compute_gradient(_PROBE_VALUE)
            if self.task_type == "multiclass":
                return _infer_class_indices(self.reshape_output(probe_gradient))
            if self.task_type == "multilabel":
                return _infer_binary_labels(compute_gradient, probe_gradient)
            minima = _find_minima(compute_gradient, probe_gradient)
            return None if minima is None else _move_groups_first(minima)
        except ValueError, RuntimeError:  # A likelihood rejects extreme probe values as its scale.
            return None

    def reshape_output(self, output: Tensor) -> Tensor:
        """Return logits as (groups, samples, classes), or real values as (groups, samples)."""
        if self.task_type == "multiclass":
            logits = output.movedim(self.unit_axis, -1)
            return logits.reshape(len(logits), -1, logits.shape[-1]).transpose(0, 1)
        values = _move_groups_first(output)
        return functional.pad(values[..., None], (1, 0)) if self.is_classification else values

    def get_label_mask(self, targets: Tensor) -> Tensor:
        return targets >= 0 if self.is_classification else ~targets.isnan()

    def compute_sample_losses(self, output: Tensor, targets: Tensor) -> Tensor:
        """Return each sample's misclassification rate or mean squared error, over its groups."""
        targets = targets.cpu()  # Some accelerators do not support float64.
        predictions = self.reshape_output(output).cpu()
        label_mask = self.get_label_mask(targets)
        if self.is_classification:
            losses = ((predictions.argmax(-1) != targets) | predictions.isnan().any(-1)).double()
        else:
            losses = (predictions - targets).double().square().nan_to_num(math.inf)
        return losses.where(label_mask, 0).sum(0) / label_mask.sum(0)

    def compute_loss_scale(
        self, loss: LossFunction, output: Tensor, targets: Tensor, target_std: float
    ) -> float:
        """Return the factor that gives `loss` the gradient norm of a reference loss.

        The reference is the mean cross-entropy, or the mean squared error in units of
        `target_std`. The factor cancels the reduction and the units of `loss`.
        """
        label_mask = self.get_label_mask(targets)
        if self.is_classification:
            probe = torch.full_like(output, _PROBE_VALUE)
        else:
            probe = (targets.nan_to_num() + target_std).T.reshape(output.shape).to(output.dtype)
        predictions = self.reshape_output(probe.requires_grad_())[label_mask]
        if self.is_classification:
            reference_loss = functional.cross_entropy(predictions, targets[label_mask])
        else:
            reference_loss = ((predictions - targets[label_mask]) / target_std).square().mean()
        (user_gradient,) = torch.autograd.grad(loss(probe).sum(), probe)
        (reference_gradient,) = torch.autograd.grad(reference_loss, probe)
        return float(reference_gradient.abs().sum() / user_gradient.abs().sum())


def _compute_gradient(loss: LossFunction, output: Tensor, value: Tensor | float) -> Tensor:
    """Return the gradient of `loss` at `value`, which is broadcast to the shape of `output`."""
    probe = (torch.zeros_like(output) + value).requires_grad_()
    return torch.autograd.grad(loss(probe).sum(), probe, materialize_grads=True)[0]


def _infer_class_indices(gradient: Tensor) -> Tensor | None:
    """Return the classes from a `gradient` of shape (groups, samples, classes), or None.

    The gradient of a softmax loss sums to 0 over the classes, and is negative only for the target.
    """
    negative_count = (gradient < 0).sum(-1)
    norm = gradient.abs().sum(-1)
    label_mask = norm > 0
    is_shift_invariant = gradient.sum(-1).abs() <= 1e-3 * norm
    if not (is_shift_invariant & (negative_count == label_mask)).all():
        return None
    return torch.where(label_mask, gradient.argmin(-1), -1)


def _infer_binary_labels(
    compute_gradient: GradientFunction, probe_gradient: Tensor
) -> Tensor | None:
    """Return the 0/1 labels of a sigmoid loss, with or without label smoothing, or None."""
    # Towards a hard label, the gradient vanishes without changing its sign.
    saturated_gradient = compute_gradient(-_SATURATED_LOGIT * probe_gradient.sign())
    has_same_sign = saturated_gradient * probe_gradient >= 0
    has_vanished = saturated_gradient.abs() <= _MAX_SATURATED_GRADIENT_RATIO * probe_gradient.abs()
    if (has_same_sign & has_vanished).all():
        return _move_groups_first(torch.where(probe_gradient == 0, -1, (probe_gradient < 0).long()))
    # With smoothed labels, all minima are at one logit or at its negative.
    minima = _find_minima(compute_gradient, probe_gradient)
    if minima is None:
        return None
    magnitudes = minima[~minima.isnan()].abs()
    has_both_signs = (minima < 0).any() and (minima > 0).any()
    if not (has_both_signs and magnitudes.allclose(magnitudes[0], 1e-3)):
        return None
    return _move_groups_first(torch.where(minima.isnan(), -1, (minima > 0).long()))


def _find_minima(compute_gradient: GradientFunction, probe_gradient: Tensor) -> Tensor | None:
    """Find the zero of each output's gradient by bisection in asinh space.

    Returns:
        The minima, with NaN for outputs that the loss ignores. None if a minimum is unbounded or
        depends on other outputs.
    """
    lower_bound = torch.full_like(probe_gradient, -_SEARCH_BOUND)
    upper_bound = torch.full_like(probe_gradient, _SEARCH_BOUND)
    used_mask = probe_gradient != 0
    for _ in range(_BISECTION_STEP_COUNT):
        midpoint = (lower_bound + upper_bound) / 2
        gradient = compute_gradient(midpoint.sinh())
        used_mask |= gradient.nan_to_num() != 0
        lower_bound = torch.where(gradient > 0, lower_bound, midpoint)
        upper_bound = torch.where(gradient > 0, midpoint, upper_bound)
    if not used_mask.any() or (upper_bound.abs() > _SEARCH_BOUND - 1)[used_mask].any():
        return None
    # A target is invariant to perturbations of the other outputs, unlike an optimal variance.
    minima = upper_bound.sinh()
    generator = torch.Generator().manual_seed(0)
    for _ in range(_PERTURBATION_COUNT):
        noise = torch.randn(minima.shape, generator=generator).to(minima)
        perturbation = noise.sign() * (2 * noise.abs()).exp() * (0.01 + 0.01 * minima.abs())
        if (compute_gradient(minima + perturbation) * perturbation < 0)[used_mask].any():
            return None
    return minima.masked_fill(~used_mask, torch.nan)


def _move_groups_first(values: Tensor) -> Tensor:
    """Reshape (samples, ...) to (groups, samples)."""
    return values.reshape(len(values), -1).T
