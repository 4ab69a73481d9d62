"""The `Term` base class, and the regularisers that are not self-training."""

import copy

from torch import Tensor, nn

from pretrain_lightning.nn.gated import FeatureGatedNetwork
from pretrain_lightning.semisupervised.batch import SemiSupervisedBatch


class Term(nn.Module):
    """A loss that is added to the supervised loss. It may own parameters, which are trained too.

    Pass it in `terms=` of `FinetuneStage` or `PretrainCallback`. Its `loss` receives a batch with:

    - `network`, the function from inputs to outputs;
    - `unlabelled`, `x` and `target`: unlabelled inputs, labelled inputs and their labels. Inputs
      are a tensor, or a tuple if the network takes several;
    - `predictions`, the detached probabilities or values for `unlabelled`;
    - `make_view(inputs, strong=False)`, which augments inputs;
    - `task.loss(output, target)`, where `target` holds labels or predictions;
    - `ramp`, which rises from 0 to 1 during the first fifth of the stage.

    Example:
        >>> class SmallOutputs(Term):
        ...     def loss(self, batch):
        ...         return 0.01 * batch.network(batch.unlabelled).square().mean()
    """

    needs_input_gradient = False
    """Whether `batch.x.grad` must contain the gradient of the supervised loss."""
    needs_unlabelled = True
    """Whether `loss` reads unlabelled samples."""

    def loss(self, batch: SemiSupervisedBatch) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} needs a method loss(self, batch).")


class Adversarial(Term):
    """The supervised loss after a fast gradient sign step of `size` (Goodfellow et al., 2015)."""

    needs_input_gradient = True
    needs_unlabelled = False

    def __init__(self, size: float) -> None:
        super().__init__()
        self.size = size

    def loss(self, batch: SemiSupervisedBatch) -> Tensor:
        adversarial_inputs = batch.x.detach().add(batch.x.grad.sign(), alpha=self.size)
        return batch.compute_supervised_loss(adversarial_inputs)


class Distillation(Term):
    """Distillation from a frozen `teacher` on mixup samples, which limits forgetting.

    The mixup samples substitute for the teacher's training data, and need no labels.
    """

    def __init__(self, teacher: nn.Module, weight: float) -> None:
        super().__init__()
        self.teacher = copy.deepcopy(teacher).requires_grad_(False)
        self.weight = weight

    def loss(self, batch: SemiSupervisedBatch) -> Tensor:
        first_half, second_half = batch.unlabelled.chunk(2, batch.batch_axis)
        leading_shape = first_half.shape[: batch.batch_axis + 1]
        feature_axis_count = -1 - batch.batch_axis
        mixup_shape = (*leading_shape, *[1] * feature_axis_count)
        mixup_weights = batch.noise.uniform(first_half.new_empty(mixup_shape))
        mixed_inputs = first_half.lerp(second_half, mixup_weights.to(first_half.dtype))
        teacher_predictions = batch.task.to_soft_targets(self.teacher(mixed_inputs))
        return self.weight * batch.task.loss(batch.network(mixed_inputs), teacher_predictions)


class GateL1Penalty(Term):
    """An L1 penalty on the column gates, which drives those of irrelevant columns to zero."""

    needs_unlabelled = False

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight

    def loss(self, batch: SemiSupervisedBatch) -> Tensor:
        assert isinstance(batch.network, FeatureGatedNetwork)
        return self.weight * batch.ramp * batch.network.gain.abs().sum()
