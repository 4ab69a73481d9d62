"""Loss terms on unlabelled samples."""

import math

import torch
from torch import Tensor

from pretrain_lightning.semisupervised.base import Term
from pretrain_lightning.semisupervised.batch import SemiSupervisedBatch

# Approximate upper bound on the fraction of samples that are perturbed across a decision boundary.
_MAX_CROSSING_FRACTION = 0.15


class VirtualAdversarial(Term):
    """Virtual adversarial training: consistency under a worst-case step (Miyato et al., 2018).

    The perturbation follows the negative gradient of the margin to the runner-up classes. This
    needs one pass fewer than the published power iteration, whose direction has a random sign.

    Args:
        radius: The perturbation norm, relative to the mean distance of samples from the batch
            mean. It is reduced if over `_MAX_CROSSING_FRACTION` of the samples would change class.
    """

    def __init__(self, radius: float) -> None:
        super().__init__()
        self.radius = radius

    def loss(self, batch: SemiSupervisedBatch) -> Tensor:
        x = batch.unlabelled
        batch_axis = batch.batch_axis
        feature_axes = tuple(range(batch_axis + 1, 0))

        def compute_norms(values: Tensor) -> Tensor:
            return values.float().square().sum(feature_axes, keepdim=True).sqrt() + 1e-20

        differentiable_x = x.detach().requires_grad_()
        output = batch.network(differentiable_x)
        logits = output.detach()
        top_class = output.argmax(-1, keepdim=True)
        runner_up_probabilities = logits.scatter(-1, top_class, -math.inf).softmax(-1)
        logit_weights = runner_up_probabilities.scatter(-1, top_class, -1)
        (gradient,) = torch.autograd.grad(output, differentiable_x, logit_weights)
        margins = -(logits * logit_weights).sum(-1)
        gradient_norms = compute_norms(gradient)
        boundary_distances = margins.view_as(gradient_norms) / gradient_norms
        quantile_index = int(_MAX_CROSSING_FRACTION * x.shape[batch_axis])
        max_step = boundary_distances.sort(batch_axis).values.narrow(batch_axis, quantile_index, 1)
        centred_x = x - x.mean(batch_axis, keepdim=True)
        mean_distance = compute_norms(centred_x).mean(batch_axis, keepdim=True)
        step_size = max_step.minimum(self.radius * mean_distance)
        adversarial_x = torch.addcmul(x, gradient, step_size / gradient_norms)
        batch.perturbed = batch.forward_perturbed(adversarial_x)
        return batch.ramp * batch.task.loss(batch.perturbed, batch.task.to_soft_targets(output))


class Entropy(Term):
    """Entropy minimisation, with a penalty that keeps the mean prediction near the class prior.

    This maximises the mutual information of inputs and predictions (Hu et al., 2017). Entropy
    minimisation alone would assign one class to all samples.

    Args:
        weight: The overall weight of the term.
        class_prior: Class probabilities of shape (classes,), after any member axis.
        prior_weight: The relative weight of the mean prediction's KL divergence from `class_prior`.
        entropy_weight: The relative weight of the mean entropy.
    """

    log_prior: Tensor

    def __init__(
        self,
        weight: float,
        class_prior: Tensor,
        *,
        prior_weight: float = 3.0,
        entropy_weight: float = 1.0,
    ) -> None:
        super().__init__()
        self.weight = weight
        self.prior_weight = prior_weight
        self.entropy_weight = entropy_weight
        self.register_buffer("log_prior", class_prior.log(), persistent=False)

    def loss(self, batch: SemiSupervisedBatch) -> Tensor:
        log_probabilities = batch.task.get_logits(batch.perturbed).float().log_softmax(-1)
        probabilities = log_probabilities.exp()
        marginal = probabilities.mean(-2) + 1e-8
        divergence = (marginal * (marginal.log() - self.log_prior)).sum(-1)
        entropy = -(probabilities * log_probabilities).sum(-1).mean(-1)
        total = torch.add(self.prior_weight * divergence, entropy, alpha=self.entropy_weight)
        return batch.ramp * self.weight * total


class Consistency(Term):
    """The loss of an augmented view against the pseudo-label of the unaugmented sample.

    Args:
        weight: The weight of the term.
        strong_view: Whether the view has the maximum strength instead of a random one.
    """

    def __init__(self, weight: float, *, strong_view: bool = False) -> None:
        super().__init__()
        self.weight = weight
        self.strong_view = strong_view

    def loss(self, batch: SemiSupervisedBatch) -> Tensor:
        pseudo_labels = batch.task.make_pseudo_labels(batch.predictions)
        view = batch.make_view(batch.unlabelled, strong=self.strong_view)
        batch.perturbed = batch.forward_perturbed(view)
        return self.weight * batch.ramp * batch.task.loss(batch.perturbed, pseudo_labels)


class FixedPseudoLabels(Term):
    """The loss of unlabelled samples against pseudo-labels that were computed before the stage.

    Args:
        weight: The weight of the term.
        augment: Whether the network receives an augmented view of the sample.
    """

    def __init__(self, weight: float, *, augment: bool) -> None:
        super().__init__()
        self.weight = weight
        self.augment = augment

    def loss(self, batch: SemiSupervisedBatch) -> Tensor:
        inputs, pseudo_labels = batch.unlabelled_batch
        assert pseudo_labels is not None
        if self.augment:
            inputs = batch.make_view(inputs)
        return self.weight * batch.task.loss(batch.forward_perturbed(inputs), pseudo_labels)
