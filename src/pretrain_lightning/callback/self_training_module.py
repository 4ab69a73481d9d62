"""The LightningModule that runs self-training on a user's network and loss."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pretrain_lightning.callback.task_adapter import TracedTask
from pretrain_lightning.callback.traced_batches import TracedBatches
from pretrain_lightning.data.batches.inputs import EncoderInputs, concatenate_batches, take_samples
from pretrain_lightning.data.rows import BatchStream
from pretrain_lightning.nn.matmul import Precision, parse_precision
from pretrain_lightning.nn.network import Perturbation
from pretrain_lightning.objectives.optimizer import OptimizerConfig
from pretrain_lightning.semisupervised.base import Term
from pretrain_lightning.semisupervised.batch import (
    LabelledBatch,
    NetworkInputs,
    SemiSupervisedBatch,
    UnlabelledBatch,
    make_view,
)
from pretrain_lightning.tracing.blocks import TracedSubmodule
from pretrain_lightning.tracing.encoder import TracedEncoder
from pretrain_lightning.tracing.isolation import evaluation_mode
from pretrain_lightning.training.schedule import SELF_TRAINING
from pretrain_lightning.training.stages.base import EpochLoader
from pretrain_lightning.training.stages.config import ExecutionConfig, Seeds, StageConfig
from pretrain_lightning.training.stages.semisupervised import SemiSupervisedStage
from pretrain_lightning.transforms.modalities import Modality


class SelfTrainingModule(SemiSupervisedStage):
    """`SemiSupervisedStage` that trains a user's network on the user's loss plus `terms`.

    Predictions for pseudo-labels come from evaluation mode. Labelled and unlabelled views share one
    forward pass, which is faster and gives them the same batch-norm statistics.

    Args:
        network: The parameters to train, and the forward pass up to the head's output.
        encoder: The traced encoder that `network` is part of.
        labelled_batches: The labelled batches to train on, with their traced losses.
        unlabelled_batches: The `UnlabelledBatch`es of one epoch, with tuples as inputs.
        terms: The losses on unlabelled samples.
        modalities: The source of views, one for each input tensor.
        labelled_batch_size: The number of labelled samples in an update.
        ramp_updates: The number of updates after which `SemiSupervisedBatch.ramp` is 1.
        optimizer: The optimiser's settings.
        lr_multipliers: A factor on the learning rate, for the parameters that have one.
        batch_size: The number of unlabelled samples in an update.
        precision: The precision of matrix products.
        seed: The seed of batches and noise.
        execution: The `Pipeline.execution` of the pipeline that runs the stage.
    """

    is_static = False

    def __init__(
        self,
        network: TracedSubmodule,
        encoder: TracedEncoder,
        labelled_batches: TracedBatches,
        unlabelled_batches: BatchStream,
        *,
        terms: Sequence[Term],
        modalities: Sequence[Modality],
        labelled_batch_size: int,
        ramp_updates: float,
        optimizer: OptimizerConfig,
        lr_multipliers: Mapping[Tensor, float],
        batch_size: int,
        precision: Precision,
        seed: Seeds,
        execution: ExecutionConfig,
    ) -> None:
        config = StageConfig(
            name=SELF_TRAINING,
            optimizer=optimizer,
            batch_size=batch_size,
            dtype=parse_precision(precision),
            seed=seed,
            execution=execution,
            lr_multipliers=lr_multipliers,
            lr_setting=f"objective.{SELF_TRAINING}.lr",
            max_weight=math.inf,
            uses_global_rng=True,
        )
        super().__init__(config)
        self.network = network
        self.terms.extend(terms)
        self.modalities: Any = nn.ModuleList(modalities)
        self._graph = encoder.graph
        self._evaluation_mode = partial(evaluation_mode, list(encoder.module.modules()))
        self._labelled_batches = labelled_batches
        self._task = TracedTask(labelled_batches)
        self._unlabelled_batches = unlabelled_batches
        self._labelled_batch_size = labelled_batch_size
        self._ramp_updates = ramp_updates
        self._train_indices = [mask.nonzero()[:, 0] for mask in labelled_batches.get_label_masks()]

    @property
    def mac_count(self) -> int:
        return self.network.mac_count

    def train_dataloader(self) -> EpochLoader:
        return self.make_shuffled_loader(self._unlabelled_batches)

    def on_train_epoch_start(self) -> None:
        super().on_train_epoch_start()
        assert self._unlabelled_batches.batch_count
        self._update_count = self.current_epoch * self._unlabelled_batches.batch_count

    def compute_ramp(self) -> Tensor:
        """Return the ramp from the update count, since a refit must reach 1 at its first update."""
        return torch.tensor(min(1.0, self._update_count / self._ramp_updates))

    def make_batch(self, data: UnlabelledBatch) -> SemiSupervisedBatch:
        self._update_count += 1
        selections = list(self._draw_labelled_indices())
        labelled_count = sum(len(indices) for _, indices in selections)
        unlabelled_batch = data._replace(inputs=self._make_inputs(data.inputs))
        return SemiSupervisedBatch(
            network=self._forward,
            task=self._task,
            labelled_batches=[
                self._make_labelled_batch(batch_index, indices, len(indices) / labelled_count)
                for batch_index, indices in selections
            ],
            draw_unlabelled=lambda: unlabelled_batch,
            modalities=self.modalities,
            perturbation=Perturbation(self.noise),
            progress=self.progress,
            ramp=self.compute_ramp(),
            batch_axis=-data.inputs[0].dim(),
            prediction_mode=self._evaluation_mode,
            joint_forward=self._forward_jointly,
        )

    def backpropagate(self, loss: Tensor, batch: SemiSupervisedBatch) -> None:
        """Restrict the gradients, so that no other tensor of the user's gets a `.grad`."""
        leaves: list[Tensor] = [*self._updater.parameters]
        if isinstance(batch.x, Tensor) and batch.x.requires_grad:
            leaves.append(batch.x)
        loss.backward(inputs=leaves)
        for leaf in leaves:
            if leaf.grad is not None and leaf.grad.is_sparse:  # Fused optimisers need dense ones.
                leaf.grad = leaf.grad.to_dense()

    def _draw_labelled_indices(self) -> Iterator[tuple[int, Tensor]]:
        """Yield (batch index, sample indices) until the update has about `labelled_batch_size`."""
        batch_sizes = [len(indices) for indices in self._train_indices]
        min_count = self._labelled_batch_size // 3  # Fewer samples do not justify another replay.
        missing_count = self._labelled_batch_size
        while missing_count > min_count:
            (batch_index,) = random.choices(range(len(batch_sizes)), batch_sizes)
            indices = self._train_indices[batch_index]
            if self._labelled_batches.is_batch_independent:
                indices = indices[torch.randperm(len(indices))[:missing_count]]
            yield batch_index, indices
            missing_count -= max(len(indices), min_count)

    def _make_labelled_batch(
        self, batch_index: int, indices: Tensor, weight: float
    ) -> LabelledBatch:
        """Select `indices` of a traced batch. Its other samples keep their traced outputs."""
        labelled_batches = self._labelled_batches
        is_batch_independent = labelled_batches.is_batch_independent
        trace = labelled_batches.traces[batch_index]
        loss_scale, traced_loss, labelled_count = labelled_batches.loss_statistics[batch_index]
        indices = indices.to(trace.output.device)
        inputs = take_samples(trace.inputs, indices) if is_batch_independent else trace.inputs

        def get_targets() -> Tensor:
            all_targets = self._task.move_samples_first(labelled_batches.targets[batch_index])
            return all_targets[indices] if is_batch_independent else all_targets

        def compute_loss(output: Tensor) -> Tensor:
            selected_output = output if is_batch_independent else output[indices]
            loss = trace.replay_loss(trace.output.index_copy(0, indices, selected_output)).sum()
            loss_change = (loss - traced_loss) * labelled_count / len(indices)
            return loss_scale * (traced_loss + loss_change)

        view = make_view(self._make_inputs(inputs), self.modalities, self.noise)
        return LabelledBatch(view, get_targets, compute_loss, weight)

    def _make_inputs(self, inputs: EncoderInputs) -> NetworkInputs:
        """Copy `inputs` to the network's device and dtypes, and unwrap a single tensor."""
        tensors = self._graph.move_to_device(inputs)
        return tensors[0] if len(tensors) == 1 else tensors

    def _forward(self, inputs: NetworkInputs, perturbation: Perturbation | None = None) -> Tensor:
        """Pass a copy of `inputs`, since the user's code may modify it in place.

        `perturbation` is unused: a user's network has its own dropout.
        """
        return self.network(self._graph.move_to_device(_as_tuple(inputs)))

    def _forward_jointly(self, batches: list[NetworkInputs]) -> Sequence[Tensor]:
        """Return each batch's output, from one pass if the batches can be concatenated."""
        batches = [_as_tuple(batch) for batch in batches]
        can_concatenate = self._labelled_batches.is_batch_independent
        concatenated = concatenate_batches(batches) if can_concatenate else None
        if concatenated is None:
            return [self._forward(batch) for batch in batches]
        return self.network(concatenated).split([len(batch[0]) for batch in batches])


def _as_tuple(inputs: NetworkInputs) -> EncoderInputs:
    return (inputs,) if isinstance(inputs, Tensor) else inputs
