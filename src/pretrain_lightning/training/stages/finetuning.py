"""The stage that trains the entire network with labels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pretrain_lightning.data.rows import LabelledRows, Rows, as_rows, get_chunk_size
from pretrain_lightning.evaluation.evaluator import compute_sample_losses
from pretrain_lightning.nn.batch_norm import update_batch_norm_statistics
from pretrain_lightning.nn.gated import FeatureGatedNetwork
from pretrain_lightning.nn.matmul import Precision, parse_precision
from pretrain_lightning.nn.network import Network, Perturbation
from pretrain_lightning.semisupervised.base import Term
from pretrain_lightning.semisupervised.batch import (
    LabelledBatch,
    SemiSupervisedBatch,
    UnlabelledBatch,
    make_view,
)
from pretrain_lightning.semisupervised.settings import FinetuneConfig, FinetuneSpec
from pretrain_lightning.semisupervised.tasks import Task, estimate_shrunk_prior
from pretrain_lightning.training.stages.base import EpochLoader
from pretrain_lightning.training.stages.config import ExecutionConfig, Seeds, StageConfig
from pretrain_lightning.training.stages.selection import BestEpochSelector
from pretrain_lightning.training.stages.semisupervised import SemiSupervisedStage
from pretrain_lightning.transforms.image import ShiftAndFlip
from pretrain_lightning.transforms.modalities import Modality, TabularModality
from pretrain_lightning.transforms.tabular import SwapNoise

_SEMI_SUPERVISED_NOISE_STD = 0.3
_GATE_LR = 0.03  # High enough for a feature gate to reach 0 within a short stage.
_MAX_STATISTICS_SAMPLE_COUNT = 4_000
_GOLDEN_RATIO = 0.618_034
_UNLABELLED_RATIO = 2  # Unlabelled samples for each labelled sample of an update.


class FinetuneStage(SemiSupervisedStage):
    """A stage that trains `network` in place, on the supervised loss plus a list of terms.

    The final weights are those of the last epoch, unless an earlier epoch is significantly better
    on `validation`.

    Args:
        network: A stack with its head.
        task: `Classification()` or `Regression()`.
        train: The training inputs, as a tensor or as `Rows`, and their targets.
        validation: The validation inputs and their targets, or None.
        settings: The optimiser and regularisation settings.
        terms: Loss terms in addition to those that `settings` enables.
        unlabelled: The samples that terms draw from. The default is the training inputs.
        batch_size: Number of labelled samples per batch.
        precision: Precision of the matrix products. Weights stay in float32.
        seed: Seed of the batch order and the noise. The global RNG state is not modified.
        image_shape: Shape of a sample, required to shift the inputs of a dense network.
        modality: The augmentation for `consistency` and `augment`. The default is swap noise.
        selects: Whether `validation` may select an earlier epoch. If False, it is only recorded.
        class_shares: The class prior of all samples. By default it is estimated from the labels.
        pseudo_labels: One target per sample of `unlabelled`, weighted by `settings.pseudo_labels`.
        weights: Relative sampling probability of each training sample.
        name: Prefix of the logged metrics.
        execution: Execution settings of the command line. Omit it in your own Trainer.

    Example:
        >>> x = torch.rand(64, 8)
        >>> network = Network(Stack.dense([8, 4]), outputs=2)
        >>> stage = FinetuneStage(network, Classification(), (x, (x[:, 0] > 0.5).long()))
        >>> Trainer(max_epochs=2, **quiet).fit(stage)
        >>> stage.best_epochs
        [2]
    """

    _pseudo_labels: Tensor | None

    def __init__(
        self,
        network: Network,
        task: Task,
        train: tuple[Rows | Tensor, Tensor],
        validation: tuple[Rows | Tensor, Tensor] | None = None,
        settings: FinetuneSpec | FinetuneConfig | None = None,
        *,
        terms: Sequence[Term] = (),
        unlabelled: Rows | Tensor | None = None,
        batch_size: int = 128,
        precision: Precision = "auto",
        seed: Seeds = 0,
        image_shape: Sequence[int] | None = None,
        modality: Modality | None = None,
        selects: bool = True,
        class_shares: Tensor | None = None,
        pseudo_labels: Tensor | None = None,
        weights: Tensor | None = None,
        name: str = "finetune",
        execution: ExecutionConfig | None = None,
    ) -> None:
        if not isinstance(settings, FinetuneConfig):
            settings = (settings or FinetuneSpec()).resolve()
        training_copy = settings.make_training_copy(network)
        lr_multipliers: dict[Tensor, float] = {}
        if isinstance(training_copy, FeatureGatedNetwork):
            lr_multipliers[training_copy.gain] = _GATE_LR / settings.lr
        config = StageConfig(
            name=name,
            optimizer=settings,
            batch_size=batch_size,
            dtype=parse_precision(precision),
            seed=seed,
            execution=execution or ExecutionConfig(),
            lr_multipliers=lr_multipliers,
            lr_setting="finetune.lr",
            max_loss=task.divergence_threshold,
            uses_global_rng=bool(terms) or not network.stack.is_tied,
        )
        super().__init__(config)
        self.settings = settings
        self.network = network
        self.task = task
        self.training_copy = training_copy
        """Module that trains instead of `network`, and is folded into it after each epoch."""
        labels = train[1]
        class_prior = class_shares
        if class_prior is None and not labels.is_floating_point():
            class_prior = estimate_shrunk_prior(labels, network.head.out_features)
        self.terms.extend([*settings.make_terms(class_prior, pseudo_labels), *terms])
        self.register_buffer("_pseudo_labels", pseudo_labels, persistent=False)
        if class_prior is not None and settings.is_semi_supervised:
            weights = _reweight_to_prior(labels.cpu(), class_prior.cpu(), weights)
        self._sampling_cdf = None if weights is None else _compute_sampling_cdf(weights)
        self.modality = modality or TabularModality(network.stack[0].input_shape)
        self._datasets: Any = train, validation, unlabelled
        self._epoch_selector = BestEpochSelector(len(self.seeds))
        self._allows_selection = selects
        self.best_epochs: list[int] = []
        """One-based epoch of each member's final weights."""

        self._batch_axis = network.stack[0].row_axis
        self._shift_and_flip = ShiftAndFlip.from_input_shape(
            network.stack[0].input_shape, image_shape, settings.shift, settings.flip
        )

    @property
    def mac_count(self) -> int:
        return self.network.stack.mac_count

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.train()
        train, validation, unlabelled = self._datasets
        self._train = self._move_to_device(*train)
        self._validation = validation and self._move_to_device(*validation)
        if unlabelled is not None and any(term.needs_unlabelled for term in self.terms):
            self._unlabelled = self._move_to_device(unlabelled, torch.empty(0))[0]
        else:
            self._unlabelled = self._train[0]

    @property
    def is_static(self) -> bool:  # type: ignore[override]
        return self._unlabelled.index_device == self.trainer.strategy.root_device

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        """Return the trainable parameters, without those of `network` if a copy trains instead."""
        return {
            name: parameter
            for name, parameter in super().get_trainable_parameters().items()
            if not (self.training_copy and name.startswith("network."))
        }

    def _move_to_device(self, inputs: Rows | Tensor, targets: Tensor) -> LabelledRows:
        device = self.trainer.strategy.root_device
        dtype = self.compute_dtype
        samples = as_rows(inputs).map(lambda x: x.to(device, dtype)).cache_in_memory()
        return samples, targets.to(samples.index_device)

    def train_dataloader(self) -> EpochLoader:
        inputs, targets = self._train
        rounds = self.settings.rounds
        samples_per_epoch = rounds * len(inputs)
        cdf = None if self._sampling_cdf is None else self._sampling_cdf.to(inputs.index_device)
        wrap_targets = Rows.from_member_tensor if self.member_count else Rows.from_tensor
        read_targets = wrap_targets(targets).read

        def read_batch(indices: Tensor) -> Any:
            if cdf is not None:  # Systematic sampling, with another grid offset in each epoch.
                offset = (self.current_epoch + 1) * _GOLDEN_RATIO % 1
                quantiles = (indices + offset) / samples_per_epoch
                indices = torch.searchsorted(cdf, quantiles.contiguous())
            elif rounds > 1:
                indices = indices % len(inputs)
            return inputs.read(indices), read_targets(indices).to(self.device)

        return self.make_shuffled_loader(replace(inputs, count=samples_per_epoch), read_batch)

    def on_train_epoch_start(self) -> None:
        super().on_train_epoch_start()
        self.train()

    def make_batch(self, data: tuple[Tensor, Tensor]) -> SemiSupervisedBatch:
        inputs, targets = data
        settings = self.settings
        modalities = [self.modality]
        inputs = self._shift_and_flip(inputs, self.noise).inputs
        if settings.augment:
            inputs = make_view(inputs, modalities, self.noise)
        compute_loss = partial(
            self.task.loss, target=targets, label_smoothing=settings.label_smoothing
        )
        noise_std = _SEMI_SUPERVISED_NOISE_STD if settings.is_semi_supervised else 0.0
        labelled_count = targets.shape[1 if self.member_count else 0]
        return SemiSupervisedBatch(
            network=self.training_copy or self.network,
            task=self.task,
            labelled_batches=[LabelledBatch(inputs.detach(), lambda: targets, compute_loss)],
            draw_unlabelled=partial(self._draw_unlabelled, _UNLABELLED_RATIO * labelled_count),
            modalities=modalities,
            perturbation=Perturbation(
                self.noise,
                settings.input_dropout,
                settings.dropout,
                noise_std,
                self._swap_columns if settings.swap else None,
            ),
            progress=self.progress,
            ramp=self.compute_ramp(),
            batch_axis=self._batch_axis,
        )

    def _draw_unlabelled(self, sample_count: int) -> UnlabelledBatch:
        """Draw `sample_count` samples for each member, with replacement."""
        indices = self.noise.integers(len(self._unlabelled), sample_count)
        inputs = self._unlabelled.read(indices.to(self._unlabelled.index_device))
        inputs = self.network.stack.reshape_inputs(self._shift_and_flip(inputs, self.noise).inputs)
        if self._pseudo_labels is None:
            return UnlabelledBatch(inputs)
        pseudo_labels = self._pseudo_labels.take_along_dim(indices[..., None], -2)
        return UnlabelledBatch(inputs, pseudo_labels.float())

    def _swap_columns(self, inputs: Tensor) -> Tensor:
        swap_noise = SwapNoise.from_stack(self.network.stack, self.settings.swap)
        return swap_noise(inputs, self.noise).inputs

    def compute_epoch_metrics(self) -> dict[str, Tensor]:
        """Return the validation metrics, and update epoch selection and early stopping."""
        self._prepare_network_for_evaluation()
        self.network.eval()
        if not self._validation:
            return {}
        sample_count = len(self._validation[0])
        shard = (self.global_rank, self.trainer.world_size)
        losses = compute_sample_losses(
            self.network, self.task, self._validation, self.compute_dtype, shard
        )
        local_sums = torch.stack([losses.sum(-2), losses.square().sum(-2)])
        sums = self.trainer.strategy.reduce(local_sums, reduce_op="sum")
        means, mean_squares = sums.cpu().double() / sample_count
        epoch = self.current_epoch + 1
        self._epoch_selector.record_epoch(
            self.network, self.task, epoch, means, mean_squares, sample_count
        )
        self._check_early_stopping(epoch)
        return {f"val_{name}": value for name, value in self.task.compute_metrics(means).items()}

    def _prepare_network_for_evaluation(self) -> None:
        """Fold `training_copy` into `network`, or recompute its batch-norm statistics."""
        samples = self._unlabelled
        if self.training_copy:
            chunk_size = get_chunk_size(self.network.stack.max_width)
            sample_count = min(_MAX_STATISTICS_SAMPLE_COUNT, 8 * chunk_size)
            inputs = samples.subsample_evenly(sample_count).float()
            self.training_copy.fold_into(self.network, inputs)
        elif self.terms or self.settings.augment:
            update_batch_norm_statistics(
                self.network,
                lambda indices: self.network(samples.read(indices.to(samples.index_device))),
                len(samples),
            )

    def _check_early_stopping(self, epoch_count: int) -> None:
        """Stop the Trainer if no member has improved in the last `settings.patience` epochs."""
        selector = self._epoch_selector
        max_stale_epochs = self.settings.patience
        stale_epoch_count = epoch_count - max(selector.epochs)
        if max_stale_epochs and selector.weights and stale_epoch_count >= max_stale_epochs:
            self.trainer.should_stop = True

    def on_fit_end(self) -> None:
        self.network.eval().zero_grad()
        uses_early_stopping = bool(self.settings.patience)
        self.best_epochs = [self.record.epochs] * len(self.seeds)
        if self._epoch_selector.weights and (self._allows_selection or uses_early_stopping):
            self.best_epochs = self._epoch_selector.restore_weights(
                self.network, self.record.epochs, force=uses_early_stopping
            )

    def release_memory(self) -> None:
        super().release_memory()
        del self._datasets, self._train, self._validation, self._unlabelled, self._epoch_selector

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["best"] = vars(self._epoch_selector)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        vars(self._epoch_selector).update(checkpoint["best"])
        self._check_early_stopping(self.record.epochs)


def _compute_sampling_cdf(weights: Tensor) -> Tensor:
    """Return the cumulative distribution of `weights` along the last axis, without the final 1."""
    cumulative_weights = weights.cumsum(-1)
    return (cumulative_weights / cumulative_weights[..., -1:])[..., :-1].contiguous()


def _reweight_to_prior(labels: Tensor, prior: Tensor, weights: Tensor | None) -> Tensor:
    """Scale `weights` per class, so that the sampled `labels` follow the class `prior`.

    Batch normalisation standardises labelled and unlabelled batches separately. If their class
    distributions differed, a class would have different normalised features in each.
    """
    weights = torch.ones(labels.shape) if weights is None else weights
    class_totals = torch.zeros(*labels.shape[:-1], prior.shape[-1])
    class_totals.scatter_add_(-1, labels, weights)
    return weights * (prior / class_totals).gather(-1, labels)
