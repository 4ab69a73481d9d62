"""The user's fit as a plain training loop, from which every evaluator scores initial weights."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrain_lightning.callback.module_adapter import LightningModuleAdapter
from pretrain_lightning.training.stages.updater import clip_gradients

TrainingStep = Callable[[int], Any]
"""Function that runs `training_step` on one batch, with the `batch_idx` that it receives."""


class SimulatedFit:
    """Training loop with the fit's `training_step`, optimisers and schedulers, but no callbacks.

    Attributes:
        fit_update_count: Number of optimiser updates in the user's fit, or infinity if unknown.
        batches_per_update: The Trainer's `accumulate_grad_batches`. With automatic optimisation,
            this is multiplied by the number of ranks, since each rank simulates the whole fit.
        frozen_epoch_counts: Number of initial epochs without updates, by parameter name.
    """

    def __init__(self, adapter: LightningModuleAdapter) -> None:
        self._adapter = adapter
        trainer = adapter.trainer
        update_count = trainer.estimated_stepping_batches
        self.fit_update_count = update_count if 0 < update_count < math.inf else math.inf
        self._rank_count = trainer.world_size if adapter.module.automatic_optimization else 1
        self.batches_per_update = trainer.accumulate_grad_batches * self._rank_count
        self.frozen_epoch_counts: Mapping[str, int] = {}
        updates_per_epoch = np.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        self._updates_per_epoch = max(1, updates_per_epoch)

    def iterate_updates(self, steps: Iterable[TrainingStep], update_count: int) -> Iterator[None]:
        """Train, and yield after each update. Valid only inside `adapter.fork_training_state`.

        Args:
            steps: At least `update_count * batches_per_update` training steps.
            update_count: Number of optimiser updates.
        """
        module = self._adapter.module
        indexed_steps = ((index // self._rank_count, step) for index, step in enumerate(steps))
        for update_index in range(update_count):
            micro_steps = [next(indexed_steps) for _ in range(self.batches_per_update)]
            step_index, step = micro_steps[-1]
            epoch_index = int(update_index // self._updates_per_epoch)
            self._adapter.override_trainer(global_step=update_index, current_epoch=epoch_index)
            if module.automatic_optimization:
                closure = partial(self._accumulate_gradients, micro_steps)
                module.optimizer_step(epoch_index, step_index, module.optimizers(), closure)
                self._step_schedulers(update_index + 1)
            else:
                with ExitStack() as stack:
                    for optimizer in self._adapter.trainer.optimizers:
                        stack.enter_context(
                            optimizer.register_step_pre_hook(self._clear_frozen_gradients)
                        )
                    step(step_index)
            yield

    def measure_seconds(
        self, steps: Iterable[TrainingStep], update_count: int
    ) -> tuple[float, float]:
        """Time `update_count` updates. Return the seconds per update, and for one run's set-up."""
        start_time = time.perf_counter()
        with self._adapter.fork_training_state():
            setup_end_time = time.perf_counter()
            end_times = [time.perf_counter() for _ in self.iterate_updates(steps, update_count)]
        teardown_seconds = time.perf_counter() - end_times[-1]
        durations = np.diff([setup_end_time, *end_times])
        update_seconds = float(np.median(durations[1:] if len(durations) > 1 else durations))
        return update_seconds, setup_end_time - start_time + teardown_seconds

    def _step_schedulers(self, completed_updates: int) -> None:
        completed_epochs = completed_updates // self._updates_per_epoch
        is_epoch_end = completed_epochs > (completed_updates - 1) // self._updates_per_epoch
        for config in self._adapter.trainer.lr_scheduler_configs:
            if config.interval == "step":
                is_due = completed_updates % config.frequency == 0
            else:
                is_due = is_epoch_end and completed_epochs % config.frequency == 0
            if is_due and not config.reduce_on_plateau:
                self._adapter.module.lr_scheduler_step(config.scheduler, None)

    def _accumulate_gradients(self, micro_steps: list[tuple[int, TrainingStep]]) -> Tensor:
        """Compute the clipped gradients of one update, and return the sum of its losses."""
        total_loss = torch.zeros(())
        parameters = list(self._adapter.module.parameters())
        for parameter in parameters:
            parameter.grad = None
        for step_index, step in micro_steps:
            step_output = step(step_index)
            loss = step_output["loss"] if isinstance(step_output, Mapping) else step_output
            if loss is not None and loss.requires_grad:
                (loss / len(micro_steps)).sum().backward()
                total_loss = total_loss + loss.detach().cpu()
        self._clear_frozen_gradients()
        clip_gradients(self._adapter.trainer, parameters)
        return total_loss

    def _clear_frozen_gradients(self, *_: Any) -> None:
        module = self._adapter.module
        for name, epoch_count in self.frozen_epoch_counts.items():
            if module.current_epoch < epoch_count:
                module.get_parameter(name).grad = None
