"""The labelled and unlabelled samples of one update, and the forward passes that terms share."""

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pretrain_lightning.nn.network import Perturbation
from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.transforms.modalities import Modality

type NetworkInputs = Any
"""A tensor, or a tuple of tensors for a network with several inputs."""


class TermTask(Protocol):
    """The operations on a network's output that terms need. Every `Task` implements them."""

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the mean loss. `target` holds labels, predictions or pseudo-labels."""

    def to_soft_targets(self, output: Tensor) -> Tensor:
        """Return the detached probabilities or regression values of `output`."""

    def make_pseudo_labels(self, predictions: Tensor) -> Tensor:
        """Convert the result of `to_soft_targets` into targets for consistency regularisation."""

    def get_logits(self, output: Tensor) -> Tensor:
        """Return the class logits in `output`, with shape (..., samples, classes)."""


class LabelledBatch(NamedTuple):
    """Labelled samples that share a loss function.

    Attributes:
        inputs: The augmented inputs.
        get_targets: A function that returns the labels, which only some terms need.
        compute_loss: A function from the network's output for `inputs` to the mean supervised loss.
        weight: This batch's fraction of the labelled samples of the update.
    """

    inputs: NetworkInputs
    get_targets: Callable[[], Tensor]
    compute_loss: Callable[[Tensor], Tensor]
    weight: float = 1.0


class UnlabelledBatch(NamedTuple):
    """Samples for the terms, with the pseudo-labels that were fixed before the stage, if any."""

    inputs: NetworkInputs
    pseudo_labels: Tensor | None = None


@dataclass(kw_only=True)
class SemiSupervisedBatch:
    """The argument of `Term.loss`. Samples and outputs are computed on first use, and cached.

    Attributes:
        network: `network(inputs)` is a forward pass. `network(inputs, perturbation)` adds the
            stage's dropout and noise.
        task: The conversion of outputs into losses and pseudo-labels.
        labelled_batches: One batch, or several if the labels come from several of a user's batches.
        draw_unlabelled: A function that returns the unlabelled samples, called at most once.
        modalities: The source of augmented views, one for each input tensor.
        perturbation: The stage's dropout and noise, and its random generator.
        progress: The completed fraction of the stage, as a scalar.
        ramp: A scalar that rises from 0 to 1 early in the stage. It scales the terms that depend on
            the network's predictions, which are unreliable at first.
        batch_axis: The sample axis of the inputs, negative because a member axis may precede it.
        prediction_mode: The context of the pass for `predictions`, such as evaluation mode.
        joint_forward: A function from several input batches to their outputs, in one forward pass
            if possible. If set, the first `forward_perturbed` call includes the labelled samples.
    """

    network: Callable[..., Tensor]
    task: TermTask
    labelled_batches: Sequence[LabelledBatch]
    draw_unlabelled: Callable[[], UnlabelledBatch]
    modalities: Sequence[Modality]
    perturbation: Perturbation
    progress: Tensor
    ramp: Tensor
    batch_axis: int
    prediction_mode: Callable[[], AbstractContextManager[Any]] = nullcontext
    joint_forward: Callable[[list[NetworkInputs]], Sequence[Tensor]] | None = None
    _labelled_outputs: Sequence[Tensor] = field(default=(), init=False)

    @property
    def x(self) -> NetworkInputs:
        """The inputs of the first labelled batch."""
        return self.labelled_batches[0].inputs

    @property
    def target(self) -> Tensor:
        """The labels of `x`."""
        return self.labelled_batches[0].get_targets()

    @property
    def noise(self) -> RandomGenerator:
        return self.perturbation.noise

    @cached_property
    def unlabelled_batch(self) -> UnlabelledBatch:
        return self.draw_unlabelled()

    @property
    def unlabelled(self) -> NetworkInputs:
        """The inputs of the unlabelled samples."""
        return self.unlabelled_batch.inputs

    @cached_property
    def predictions(self) -> Tensor:
        """The detached probabilities or values for `unlabelled`, without `perturbation`."""
        with torch.no_grad(), self.prediction_mode():
            return self.task.to_soft_targets(self.network(self.unlabelled))

    @cached_property
    def perturbed(self) -> Tensor:
        """The output for `unlabelled` under `perturbation`.

        A term may assign the output for a stronger augmentation, which later terms then reuse.
        """
        return self.forward_perturbed(self.unlabelled)

    def make_view(self, inputs: NetworkInputs, *, strong: bool = False) -> NetworkInputs:
        """Return an augmented view of `inputs`, at the maximum strength if `strong`."""
        return make_view(inputs, self.modalities, self.noise, strong=strong)

    def forward_perturbed(self, inputs: NetworkInputs) -> Tensor:
        """Return the output for `inputs` under `perturbation`."""
        if self.joint_forward is None or self._labelled_outputs:
            return self.network(inputs, self.perturbation)
        labelled_inputs = [batch.inputs for batch in self.labelled_batches]
        *self._labelled_outputs, output = self.joint_forward([*labelled_inputs, inputs])
        return output

    def compute_supervised_loss(self, x: NetworkInputs | None = None) -> Tensor:
        """Return the loss on all labelled batches or, if given, on `x` with labels `target`."""
        if x is not None:
            return self.labelled_batches[0].compute_loss(self.network(x, self.perturbation))
        outputs = self._labelled_outputs or [
            self.network(batch.inputs, self.perturbation) for batch in self.labelled_batches
        ]
        if len(outputs) == 1:
            return self.labelled_batches[0].compute_loss(outputs[0])
        pairs = zip(self.labelled_batches, outputs, strict=True)
        losses = (batch.weight * batch.compute_loss(output) for batch, output in pairs)
        return reduce(operator.add, losses)


def make_view(
    inputs: NetworkInputs,
    modalities: Sequence[Modality],
    noise: RandomGenerator,
    *,
    strong: bool = False,
) -> NetworkInputs:
    """Augment each tensor of `inputs` by its modality, at the maximum strength if `strong`."""
    is_single = isinstance(inputs, Tensor)
    views = tuple(
        modality.strong_transform(tensor, noise).inputs
        if strong
        else modality.transform(tensor, noise).inputs
        for modality, tensor in zip(modalities, [inputs] if is_single else inputs, strict=True)
    )
    return views[0] if is_single else views
