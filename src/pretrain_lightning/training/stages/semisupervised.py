"""The update rule of fine-tuning and self-training: a supervised loss plus a list of terms."""

import operator
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from pretrain_lightning.errors import InputError
from pretrain_lightning.semisupervised.batch import SemiSupervisedBatch
from pretrain_lightning.training.stages.base import Stage
from pretrain_lightning.training.stages.config import StageConfig

RAMP_FRACTION = 0.2
"""The fraction of a stage after which `SemiSupervisedBatch.ramp` reaches 1."""


class SemiSupervisedStage(Stage):
    """A stage that minimises the supervised loss plus `terms`. A subclass supplies the batches."""

    def __init__(self, config: StageConfig) -> None:
        super().__init__(config)
        self.terms: Any = nn.ModuleList()

    def make_batch(self, data: Any) -> SemiSupervisedBatch:
        """Build the batch of one update from one element of the training loader."""
        raise NotImplementedError

    def setup(self, stage: str) -> None:
        super().setup(stage)
        # A CUDA graph reads a tensor on each replay, but would capture a float as a constant.
        self.progress = torch.zeros((), device=self.trainer.strategy.root_device)

    def set_progress(self, progress: float) -> None:
        if self.terms:
            self.progress.fill_(progress)

    def compute_ramp(self) -> Tensor:
        """Return the value of `SemiSupervisedBatch.ramp` for the current update."""
        return (self.progress / RAMP_FRACTION).clamp(max=1) if self.terms else self.progress

    def compute_gradients(self, data: Any) -> Tensor:
        """Return the supervised loss, plus the terms if they share its forward pass."""
        batch = self.make_batch(data)
        if any(term.needs_input_gradient for term in self.terms):
            _enable_input_gradient(batch)
        if batch.joint_forward:
            term_loss = self._sum_terms(batch)
            loss = batch.compute_supervised_loss() + term_loss
            self.backpropagate(loss, batch)
            return loss.detach()
        loss = batch.compute_supervised_loss()
        self.backpropagate(loss, batch)
        if self.terms:
            self.backpropagate(self._sum_terms(batch), batch)
        return loss.detach()

    def backpropagate(self, loss: Tensor, batch: SemiSupervisedBatch) -> None:
        """Accumulate the gradients of `loss`, which has one value for each member."""
        loss.backward(torch.ones_like(loss))

    def _sum_terms(self, batch: SemiSupervisedBatch) -> Tensor:
        losses = (term.loss(batch) for term in self.terms)
        return reduce(operator.add, (loss.sum() if loss.dim() else loss for loss in losses))


def _enable_input_gradient(batch: SemiSupervisedBatch) -> None:
    """Make the supervised loss a separate pass, whose backward pass fills `batch.x.grad`."""
    if not (isinstance(batch.x, Tensor) and batch.x.is_floating_point()):
        raise InputError(
            "A term with needs_input_gradient=True requires a network whose input is one "
            "floating-point tensor. Remove that term from terms=."
        )
    batch.x.requires_grad_()
    batch.joint_forward = None
