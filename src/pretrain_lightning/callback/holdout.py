"""Holdout runs, which evaluate initial weights by running the user's fit without one fold."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrain_lightning.callback.labelled_batches import LabelledBatches
from pretrain_lightning.callback.module_adapter import LightningModuleAdapter
from pretrain_lightning.callback.simulated_fit import SimulatedFit, TrainingStep
from pretrain_lightning.data.batches.pytree import clone_tree
from pretrain_lightning.tracing.encoder_graph import EncoderGraph
from pretrain_lightning.tracing.graph_tracer import StopForward
from pretrain_lightning.tracing.isolation import evaluation_mode

_UPDATE_TO_FORWARD_TIME_RATIO = 3


class HoldoutEvaluator:
    """`WeightEvaluator` that holds out a fold of the fit's training labels."""

    def __init__(
        self,
        adapter: LightningModuleAdapter,
        labelled_batches: LabelledBatches,
        graph: EncoderGraph,
    ) -> None:
        assert graph.output
        self._adapter = adapter
        self._labelled_batches = labelled_batches
        self._output_node = graph.output.node
        self.simulated_fit = SimulatedFit(adapter)
        split = labelled_batches.split
        self.cluster_ids = None if split.cluster_type == "sample" else split.cluster_ids

    def compute_validation_losses(self, validation_fold: int, update_count: int) -> np.ndarray:
        """Train a copy of the current weights for `update_count` updates, and evaluate it.

        Returns:
            Per-sample losses of shape (samples,), which are NaN outside `validation_fold`.
        """
        with self._adapter.fork_training_state():
            steps = self._iterate_steps(validation_fold, update_count)
            for _ in self.simulated_fit.iterate_updates(steps, update_count):
                pass
            submodules = list(self._adapter.module.modules())[1:]
            with evaluation_mode(submodules), torch.no_grad():
                masks = self._labelled_batches.get_validation_masks(validation_fold)
                losses = [self._evaluate_batch(index, mask) for index, mask in enumerate(masks)]
                return torch.cat(losses).numpy()

    def estimate_seconds(self, timed_update_count: int) -> tuple[float, float]:
        """Return the seconds per update, and the seconds for one run's set-up and scoring."""
        steps = self._iterate_steps(0, timed_update_count)
        fit = self.simulated_fit
        update_seconds, setup_seconds = fit.measure_seconds(steps, timed_update_count)
        batch_count = len(self._labelled_batches.batches)
        epoch_seconds = batch_count * update_seconds / fit.batches_per_update
        return update_seconds, setup_seconds + epoch_seconds / _UPDATE_TO_FORWARD_TIME_RATIO

    def _iterate_steps(self, validation_fold: int, update_count: int) -> Iterator[TrainingStep]:
        """Yield the training steps of `update_count` updates without `validation_fold`."""
        batch_count = update_count * self.simulated_fit.batches_per_update
        for batch in self._labelled_batches.draw_train_batches(validation_fold, batch_count):
            yield partial(self._adapter.run_training_step, clone_tree(batch))

    def _evaluate_batch(self, batch_index: int, validation_mask: Tensor) -> Tensor:
        """Return the per-sample losses of one batch, which are NaN outside `validation_mask`."""
        labelled_batches = self._labelled_batches
        outputs: list[Tensor] = []

        def capture_output(output: Tensor) -> None:
            outputs.append(output)
            if len(outputs) > self._output_node.call_index:
                raise StopForward

        if validation_mask.any():
            with self._register_output_hook(capture_output), suppress(StopForward):
                batch = clone_tree(labelled_batches.batches[batch_index])
                self._adapter.run_training_step(batch, 0)
        if not (outputs and labelled_batches.task):
            return torch.full(validation_mask.shape, torch.nan, dtype=torch.float64)
        targets = labelled_batches.targets[batch_index]
        losses = labelled_batches.task.compute_sample_losses(outputs[-1], targets)
        return losses.where(validation_mask, torch.nan)

    @contextmanager
    def _register_output_hook(self, hook: Callable[[Tensor], None]) -> Iterator[None]:
        """Call `hook` with every output of the network's output layer, inside the block."""
        output_layer: Any = self._output_node.target
        with output_layer.register_forward_hook(lambda _, __, output: hook(output)):
            yield
