"""The callback stage that configures self-training: batches, learning rates and loss terms."""

import copy
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from pretrain_lightning.callback.allocation import REFIT_FRACTION, StageAllocation
from pretrain_lightning.callback.context import StageContext
from pretrain_lightning.callback.deadline import DeadlineExceededError
from pretrain_lightning.callback.feature_bank import FeatureBank
from pretrain_lightning.callback.holdout_folds import NO_HOLDOUT
from pretrain_lightning.callback.self_training_module import SelfTrainingModule
from pretrain_lightning.callback.stage_base import TRAINER_SETUP_SECONDS, CallbackStage
from pretrain_lightning.data.batches.inputs import EncoderInputs, iterate_shuffled_batches
from pretrain_lightning.data.rows import BatchStream
from pretrain_lightning.errors import InputError, format_list
from pretrain_lightning.evaluation.prior import FeatureSample, estimate_class_prior
from pretrain_lightning.objectives.heads import pool_features
from pretrain_lightning.objectives.optimizer import OptimizerConfig
from pretrain_lightning.semisupervised.base import Term
from pretrain_lightning.semisupervised.batch import UnlabelledBatch
from pretrain_lightning.semisupervised.unlabelled import Consistency, Entropy, FixedPseudoLabels
from pretrain_lightning.tracing.blocks import TracedSubmodule
from pretrain_lightning.training.pipeline import Pipeline
from pretrain_lightning.training.schedule import SELF_TRAINING
from pretrain_lightning.training.stages.base import StageRecord
from pretrain_lightning.training.stages.learning_rates import compute_embedding_lr_multipliers
from pretrain_lightning.training.stages.semisupervised import RAMP_FRACTION
from pretrain_lightning.transforms.modalities import (
    CategoricalModality,
    ImageModality,
    Modality,
    SignalModality,
    TabularModality,
    TokenModality,
)

UNLABELLED_BATCH_SIZE = 96
"""Number of unlabelled samples per update, for randomly initialised weights."""
ADAPTATION_BATCH_SIZE = 24
"""Number of unlabelled samples per update, for pretrained weights."""

_UNLABELLED_RATIO = 3  # Unlabelled samples per labelled sample in an update.
_RANDOM_INIT_OPTIMIZER = OptimizerConfig(lr=0.004, lr_schedule="one_cycle", weight_decay=0.05)
_PRETRAINED_LR = 5e-5
_ADAPTER_LR = 5e-4
_HEAD_LR = 1e-3
_MAX_ADAPTER_FRACTION = 0.1  # Below this trainable fraction, the parameters count as adapters.
_MAX_AUTO_EPOCHS = 10
_PRIOR_SAMPLE_COUNT = 2_000
_MODALITY_DISPLAY_NAMES: dict[type[Modality], str] = {
    TabularModality: "columns",
    ImageModality: "images",
    SignalModality: "signals",
    CategoricalModality: "categories",
    TokenModality: "tokens",
}


class SelfTrainingStage(CallbackStage):
    """Training of all trainable parameters on the user's loss and on pseudo-labels.

    Args:
        context: The traced network and its data.
        update_count: Number of updates per fold.
        batch_size: Number of unlabelled samples per update, summed over all ranks.
        feature_bank: Source of fixed pseudo-labels. With None, the network predicts them.
        is_adaptation: Whether the weights are pretrained, and so get a low learning rate.
        requires_improvement: See `CallbackStage`.
        runs_all_folds: See `CallbackStage`.
    """

    name = SELF_TRAINING

    def __init__(
        self,
        context: StageContext,
        update_count: int,
        batch_size: int,
        feature_bank: FeatureBank | None,
        *,
        is_adaptation: bool,
        requires_improvement: bool,
        runs_all_folds: bool,
    ) -> None:
        super().__init__(
            context, requires_improvement=requires_improvement, runs_all_folds=runs_all_folds
        )
        self._update_count = update_count
        self._feature_bank = feature_bank
        self._is_adaptation = is_adaptation
        world_size = context.adapter.process_group.world_size
        self._batch_size = max(ADAPTATION_BATCH_SIZE, batch_size // world_size)
        graph = context.encoder.graph
        assert graph.output
        parameters: list[Any] = context.trainable_parameters
        self._network = TracedSubmodule(graph, graph.output, parameters, context.macs_per_sample)
        for term in context.spec.terms:
            if not set(parameters).isdisjoint(term.parameters()):
                raise InputError(
                    f"{type(term).__name__} in terms= holds layers of the network, but terms are "
                    "copied for training. Call batch.network in its loss instead."
                )

    @property
    def mac_counts(self) -> dict[str, float]:
        return {SELF_TRAINING: 9 * self._update_count * self._batch_size * self._network.mac_count}

    @property
    def used_arguments(self) -> set[str]:
        names = {"data", "terms", "epochs", "precision"}
        if not self.context.spec.schedule.steps:
            names.add("schedule")
        if self._feature_bank:
            names.add("teacher")
        return names

    def format_plan(self) -> list[str]:
        label_source = "fixed" if self._feature_bank else "its own"
        line = (
            f"{SELF_TRAINING}: {self._update_count:,} updates with your loss and "
            f"{label_source} pseudo-labels"
        )
        modality_names = {
            _MODALITY_DISPLAY_NAMES.get(type(modality), type(modality).__name__)
            for modality in self.context.encoder.modalities
            if modality.has_views
        }
        if modality_names:
            line += f", for inputs that look like {format_list(sorted(modality_names))}"
        return [line]

    def scale_length(self, fraction: float) -> None:
        self._update_count = math.ceil(fraction * self._update_count)

    def estimate_seconds(self, allocation: StageAllocation) -> tuple[float, float]:
        train = partial(self._fit_module, validation_fold=NO_HOLDOUT, is_timing_run=True)
        timings = self.context.measure_update_seconds(self._batch_size, self._update_count, train)
        (update_seconds,) = timings.values()
        run_seconds = self._update_count * update_seconds + TRAINER_SETUP_SECONDS
        return self.estimate_tracing_seconds(allocation), run_seconds

    def fit(
        self, validation_fold: int, allocation: StageAllocation, cache_key: Any
    ) -> list[StageRecord]:
        context = self.context
        pipeline = context.make_pipeline(
            self._batch_size,
            should_log=validation_fold == allocation.folds[0],
            reserved_seconds=self._compute_reserved_seconds(validation_fold, allocation),
        )
        with context.cache.use_checkpoint(cache_key) as checkpoint_path:
            self._fit_module(
                pipeline.with_checkpoint(checkpoint_path, self._network),
                validation_fold,
                is_refit=validation_fold not in allocation.folds,
            )
        return pipeline.history[-1]

    def _compute_reserved_seconds(self, validation_fold: int, allocation: StageAllocation) -> float:
        """Return the seconds that this run must leave, so that later runs get equal time."""
        deadline = self.context.deadline
        if not (deadline.is_limited and validation_fold in allocation.folds):
            return allocation.margin_seconds
        later_run_count = allocation.run_count - 1 - allocation.folds.index(validation_fold)
        stage_seconds = deadline.get_remaining_seconds(allocation.reserved_seconds)
        return allocation.reserved_seconds + stage_seconds * later_run_count / (later_run_count + 1)

    def _fit_module(
        self,
        pipeline: Pipeline,
        validation_fold: int,
        *,
        is_refit: bool = False,
        is_timing_run: bool = False,
    ) -> None:
        """Build a `SelfTrainingModule`, and train it with `pipeline`."""
        encoder = self.context.encoder
        feature_bank = self._feature_bank
        fraction = REFIT_FRACTION if is_refit else 1
        update_count = math.ceil(fraction * self._update_count)
        epoch_count = math.ceil(fraction * min(self._update_count, self._epoch_count))
        batch_count = math.ceil(update_count / epoch_count)
        optimizer, lr_multipliers = self._make_optimizer_config()
        terms = self._make_terms(validation_fold, is_timing_run=is_timing_run)
        modalities = encoder.modalities
        if self._is_adaptation and feature_bank:
            # Swap noise and random tokens are out of distribution for a pretrained network.
            modalities = [Modality(modality.shape) for modality in modalities]
        pseudo_labels = None
        if feature_bank:
            pseudo_labels = feature_bank.get_pseudo_labels(
                validation_fold, is_timing_run=is_timing_run
            )

        def open_epoch() -> Iterator[Any]:
            return islice(self._repeat_unlabelled_batches(pseudo_labels), batch_count)

        module = SelfTrainingModule(
            self._network,
            encoder,
            self.context.labelled_batches.trace_train_batches(validation_fold),
            BatchStream(open_epoch, batch_count),
            terms=terms,
            modalities=modalities,
            labelled_batch_size=self._batch_size // _UNLABELLED_RATIO,
            ramp_updates=1 if is_refit else RAMP_FRACTION * update_count,
            optimizer=replace(optimizer, lr=fraction * optimizer.lr),
            lr_multipliers=lr_multipliers,
            batch_size=pipeline.batch_size,
            precision="float32" if pipeline.precision == "auto" else pipeline.precision,
            seed=pipeline.seed,
            execution=pipeline.execution,
        )
        try:
            with encoder.train_only(self._network):
                pipeline.fit_stage(module, epoch_count)
                if not (is_timing_run or self._is_adaptation):
                    encoder.update_batch_norm_statistics()
        except DeadlineExceededError:  # The weights are valid after every update.
            if is_timing_run:
                raise
            if not pipeline.history:
                pipeline.history.append(module.records)

    def _make_terms(self, validation_fold: int, *, is_timing_run: bool) -> list[Term]:
        """Return the built-in terms, and copies of the user's terms.

        Without copies, a term's parameters would leak labels from one fold into the next.
        """
        user_terms = copy.deepcopy(self.context.spec.terms)
        if self._feature_bank:
            return [FixedPseudoLabels(1.0, augment=True), *user_terms]
        terms: list[Term] = [Consistency(1.0, strong_view=True)]
        if not (self._is_adaptation or is_timing_run):
            class_prior = self._estimate_class_prior(validation_fold)
            if class_prior is not None:
                terms.append(Entropy(1.0, class_prior, prior_weight=1.0, entropy_weight=0.2))
        return [*terms, *user_terms]

    @property
    def _epoch_count(self) -> int:
        """Number of epochs. A stream restarts in every epoch, so its epochs are complete passes."""
        requested_epochs = self.context.spec.final_stage_epochs
        if requested_epochs != "auto":
            return int(requested_epochs)
        if self._feature_bank:
            batches_per_pass = len(self._feature_bank.batches)
        else:
            batches_per_pass = getattr(self.context.encoder.inputs, "batch_count", 1)
        pass_count = self._update_count // (batches_per_pass or self._update_count)
        return max(1, min(_MAX_AUTO_EPOCHS, pass_count))

    def _repeat_unlabelled_batches(
        self, pseudo_labels: list[Tensor] | None
    ) -> Iterator[UnlabelledBatch]:
        """Yield shuffled passes over the unlabelled data, until a pass is empty."""
        encoder = self.context.encoder
        has_batches = True
        while has_batches:
            batches: Iterable[UnlabelledBatch]
            if self._feature_bank and pseudo_labels:
                pairs = zip(self._feature_bank.batches, pseudo_labels, strict=True)
                bank_batches = [UnlabelledBatch(inputs, targets) for inputs, targets in pairs]
                batches = random.sample(bank_batches, len(bank_batches))
            else:
                batch_size = self._batch_size if encoder.is_batch_independent else None
                batches = map(UnlabelledBatch, iterate_shuffled_batches(encoder.inputs, batch_size))
            has_batches = False
            for batch in batches:
                has_batches = True
                yield batch

    def _make_optimizer_config(self) -> tuple[OptimizerConfig, dict[Tensor, float]]:
        """Return the optimiser's settings, and the learning-rate multipliers of some parameters."""
        if not self._is_adaptation:
            return _RANDOM_INIT_OPTIMIZER, compute_embedding_lr_multipliers(self._network)
        graph = self.context.encoder.graph
        total_count = sum(parameter.numel() for parameter in graph.parameters)
        trainable_count = sum(
            parameter.numel() for parameter in graph.parameters if parameter.requires_grad
        )
        has_adapters = trainable_count / total_count < _MAX_ADAPTER_FRACTION
        lr = _ADAPTER_LR if has_adapters else _PRETRAINED_LR
        optimizer = OptimizerConfig(lr=lr, lr_schedule="one_cycle")
        return optimizer, dict.fromkeys(graph.head_parameters, _HEAD_LR / lr)

    def _estimate_class_prior(self, validation_fold: int) -> Tensor | None:
        """Return the prior for distribution alignment, or None if alignment does not apply."""
        labelled_batches = self.context.labelled_batches
        encoder = self.context.encoder
        train_mask, targets = labelled_batches.get_fully_labelled_samples(validation_fold)
        # On text, distribution alignment increased the error.
        is_image_or_signal = any(
            isinstance(modality, ImageModality | SignalModality) for modality in encoder.modalities
        )
        if not (is_image_or_signal and labelled_batches.class_count) or len(targets) > 1:
            return None

        def encode_batches(batches: Iterable[EncoderInputs]) -> Tensor:
            features = [pool_features(encoder.compute_features(batch)) for batch in batches]
            return torch.cat(features).float().cpu()

        def draw_features() -> FeatureSample:
            labelled_features = encode_batches(trace.inputs for trace in labelled_batches.traces)
            batch_count = _PRIOR_SAMPLE_COUNT // UNLABELLED_BATCH_SIZE
            unlabelled_batches = iterate_shuffled_batches(encoder.inputs, UNLABELLED_BATCH_SIZE)
            unlabelled_features = encode_batches(islice(unlabelled_batches, batch_count))
            return FeatureSample(labelled_features[train_mask], targets[0], unlabelled_features)

        return estimate_class_prior(
            targets[0],
            labelled_batches.class_count,
            draw_features if labelled_batches.is_batch_independent else None,
        )
