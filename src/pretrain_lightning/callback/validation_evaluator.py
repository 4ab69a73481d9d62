"""Evaluation of initial weights by a simulated fit on all labels, and the fit's validation data."""

import time
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import chain, count, islice
from typing import Any

import numpy as np
from torch.utils import data

from pretrain_lightning.callback.config import CallbackConfig
from pretrain_lightning.callback.labelled_batches import LabelledBatches
from pretrain_lightning.callback.module_adapter import LightningModuleAdapter
from pretrain_lightning.callback.simulated_fit import SimulatedFit, TrainingStep
from pretrain_lightning.callback.validation_batches import (
    UnusableValidationError,
    read_validation_batches,
)
from pretrain_lightning.callback.validation_scorers import Monitor, Scorer, ScorerFactory
from pretrain_lightning.data.batches.loaders import (
    copy_loader,
    get_sampled_indices,
    has_index_batches,
    replace_sampler,
)
from pretrain_lightning.data.batches.pytree import clone_tree
from pretrain_lightning.errors import InputError
from pretrain_lightning.nn.sampling import ForkedRng
from pretrain_lightning.tracing.encoder_tracer import EncoderTracer
from pretrain_lightning.tracing.snapshot import Snapshot
from pretrain_lightning.training.budget import ComputeBudget

_SCORING_TIME_FRACTION = 0.05  # Fraction of `max_time` for one traced pass over a loader's subset.
_MIN_SAMPLE_COUNT = 64  # `max_time` never reduces a subset below this.


class ValidationEvaluator:
    """`WeightEvaluator` that scores a simulated fit on the user's validation data.

    It has no folds. Its runs differ in their seed, which sets the batch order, the augmentation and
    the dropout. Runs with the same index get the same random numbers, whatever their weights.

    Args:
        adapter: The user's module and Trainer.
        train_loader: A copy of the fit's training loader.
        scorer: The metric on the validation batches.
        seed: The callback's `seed`.
    """

    cluster_ids: np.ndarray | None = None

    def __init__(
        self, adapter: LightningModuleAdapter, train_loader: Any, scorer: Scorer, seed: int
    ) -> None:
        self.simulated_fit = SimulatedFit(adapter)
        self.scorer = scorer
        self._adapter = adapter
        self._train_loader = _cover_all_ranks(train_loader)
        self._loader_snapshot = Snapshot(
            [train_loader], [*adapter.excluded_objects, adapter.module]
        )
        self._seed = seed

    def compute_validation_losses(self, run_index: int, update_count: int) -> np.ndarray:
        """Train a copy of the current weights for `update_count` updates, and score it."""
        self._loader_snapshot.restore()  # A dataset may have its own generator.
        with self._adapter.fork_training_state():
            with ForkedRng(self._seed, "simulated fit", run_index, device=self._adapter.device):
                steps = self._iterate_steps(update_count)
                for _ in self.simulated_fit.iterate_updates(steps, update_count):
                    pass
            return self.scorer.compute_losses()

    def estimate_seconds(self, timed_update_count: int) -> tuple[float, float]:
        """Return the seconds per update, and the seconds for one run's set-up and scoring."""
        steps = self._iterate_steps(timed_update_count)
        update_seconds, setup_seconds = self.simulated_fit.measure_seconds(
            steps, timed_update_count
        )
        start_time = time.perf_counter()
        with self._adapter.fork_training_state():
            self.scorer.compute_losses()
        scoring_seconds = time.perf_counter() - start_time
        self._loader_snapshot.restore()
        return update_seconds, setup_seconds + scoring_seconds

    def _iterate_steps(self, update_count: int) -> Iterator[TrainingStep]:
        loader = self._train_loader
        batch_count = update_count * self.simulated_fit.batches_per_update
        if has_index_batches(loader):  # One pass over all epochs starts the workers only once.
            index_batches = [
                list(batch) for batch in _repeat_epochs(loader.batch_sampler, batch_count)
            ]
            batches = copy_loader(loader, batch_sampler=index_batches)
        else:
            batches = _repeat_epochs(loader, batch_count)
        for batch in batches:
            yield partial(self._adapter.run_training_step, clone_tree(batch))


def make_validation_evaluator(
    adapter: LightningModuleAdapter,
    tracer: EncoderTracer,
    labelled_batches: LabelledBatches,
    train_loader: Any,
    spec: CallbackConfig,
    monitor: Monitor | None,
) -> ValidationEvaluator | None:
    """Return the evaluator, or None if the fit has no validation that can evaluate the stages.

    Args:
        adapter: The user's module and Trainer.
        tracer: The tracer of the user's `training_step`.
        labelled_batches: The traced training batches.
        train_loader: A copy of the fit's training loader.
        spec: The callback's settings.
        monitor: The metric that the user named, or None for the default.

    Raises:
        InputError: The fit does not log `monitor`.
    """
    trainer = adapter.trainer
    if trainer.fast_dev_run:
        return None
    if not trainer.enable_validation:
        if monitor and trainer.limit_val_batches:
            raise InputError(
                f"monitor={monitor.name!r} needs a validation_step and a validation loader. "
                "Add them, or remove monitor=."
            )
        if monitor and adapter.process_group.should_log:
            warnings.warn("monitor= has no effect, since limit_val_batches=0.", stacklevel=1)
        return None
    budget = ComputeBudget(spec.recipe, adapter.device.type)
    macs_per_sample = tracer.graph.count_macs(tracer.graph.nodes)
    max_sample_count = budget.count_labelled_samples(macs_per_sample)
    if adapter.deadline.is_limited:
        batch_seconds = labelled_batches.tracing_seconds / len(labelled_batches.batches)
        batch_count = _SCORING_TIME_FRACTION * adapter.deadline.max_seconds / batch_seconds
        deadline_sample_count = max(_MIN_SAMPLE_COUNT, int(batch_count * tracer.graph.batch_size))
        max_sample_count = adapter.process_group.broadcast(
            min(max_sample_count, deadline_sample_count)
        )
    max_block_count = budget.count_jackknife_blocks(macs_per_sample, max_sample_count)
    try:
        with ForkedRng(spec.seed, "validation", device=adapter.device):
            batches = read_validation_batches(adapter, train_loader, max_sample_count)
            factory = ScorerFactory(
                adapter, tracer, labelled_batches.task, batches, max_block_count
            )
            scorer = (
                factory.make_monitor_scorer(monitor) if monitor else factory.make_default_scorer()
            )
    except UnusableValidationError as reason:
        if adapter.process_group.should_log:
            ignored = "the validation loader and monitor=" if monitor else "the validation loader"
            warnings.warn(f"PretrainCallback ignores {ignored}, since {reason}.", stacklevel=1)
        return None
    return ValidationEvaluator(adapter, train_loader, scorer, spec.seed)


def _cover_all_ranks(loader: Any) -> Any:
    """Replace a DistributedSampler, which yields one rank's samples in one fixed order."""
    indices = get_sampled_indices(loader)
    if indices and isinstance(sampler := loader.batch_sampler.sampler, data.DistributedSampler):
        return replace_sampler(
            loader, data.SubsetRandomSampler(indices) if sampler.shuffle else indices
        )
    return loader


def _repeat_epochs(batches: Any, batch_count: int) -> Iterator[Any]:
    """Return `batch_count` batches from successive passes over `batches`, none of them empty."""
    epochs = (batches for _ in count())
    return islice(chain.from_iterable(islice(epochs, batch_count)), batch_count)
