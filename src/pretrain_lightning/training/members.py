"""Batching of several seeds of a spec, or of the folds of one seed, as members of one model."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrain_lightning.data.folds import Folds
from pretrain_lightning.data.rows import LabelledRows, Rows
from pretrain_lightning.evaluation.evaluator import make_task
from pretrain_lightning.nn.members import join_members, split_members
from pretrain_lightning.nn.network import Network
from pretrain_lightning.nn.sampling import derive_seed
from pretrain_lightning.semisupervised.base import Term
from pretrain_lightning.semisupervised.tasks import Regression
from pretrain_lightning.training.hardware import Hardware
from pretrain_lightning.training.pipeline import Pipeline
from pretrain_lightning.training.stages.config import ExecutionConfig
from pretrain_lightning.training.stages.finetuning import FinetuneStage
from pretrain_lightning.training.trials import Trial


class SeedMembers:
    """The module and the data that a stage receives for `trials`.

    Args:
        trials: Trials that differ only in their seed.
        is_batched: Whether modules and tensors have a leading member axis. Otherwise there is
            exactly one trial.
    """

    def __init__(self, trials: Sequence[Trial], *, is_batched: bool) -> None:
        self.trials = trials
        self.is_batched = is_batched
        self.seeds = [trial.spec.seed for trial in trials]

    @property
    def seed(self) -> int | list[int]:
        """The value of `StageConfig.seed`."""
        return self.seeds if self.is_batched else self.seeds[0]

    def make_pipeline(self, **options: Any) -> Pipeline:
        spec = self.trials[0].spec
        config = spec.get_run_config()
        return Pipeline(
            batch_size=config.batch_size,
            precision=config.precision,
            seed=self.seed,
            trainer=Hardware(spec.trainer).trainer_arguments,
            **options,
        )

    def join_modules(self, modules: Sequence[Any]) -> Any:
        """Return the single module that a stage trains for `modules`, which has one per member."""
        return join_members(modules) if self.is_batched else modules[0]

    def split_module(self, joined_module: Any, modules: Sequence[Any]) -> None:
        """Copy the weights of `joined_module`, from `join_modules`, back to `modules`."""
        if self.is_batched:
            split_members(joined_module, modules)

    def get_inputs(self, partition: str) -> Rows:
        """Return the inputs of `partition`, which is a name that `Trial.get_indices` accepts."""
        inputs = [trial.data.get_rows(trial.get_indices(partition)) for trial in self.trials]
        if not self.is_batched:
            return inputs[0]
        return Rows.from_member_tensor(torch.stack([samples.to_tensor() for samples in inputs]))

    def get_validation_inputs(self) -> Rows | None:
        return self.get_inputs("validation") if len(self.trials[0].split.validation) else None

    def get_labelled_samples(self, partition: str) -> LabelledRows:
        targets = [
            trial.data.get_labelled_rows(getattr(trial.split, partition))[1]
            for trial in self.trials
        ]
        return self.get_inputs(partition), self._stack_members(targets)

    def estimate_class_prior(self) -> Tensor | None:
        estimates = [trial.estimate_class_prior() for trial in self.trials]
        priors = [prior for prior in estimates if prior is not None]
        return self._stack_members(priors) if priors else None

    def get_sampling_weights(self) -> Tensor | None:
        """Return the weight of each training sample, or None if no trial has weights."""
        trial_weights = [
            trial.data.get_sampling_weights(trial.split.train) for trial in self.trials
        ]
        if all(weights is None for weights in trial_weights):
            return None
        uniform_weights = torch.ones(len(self.trials[0].split.train))
        return self._stack_members(
            [uniform_weights if weights is None else weights for weights in trial_weights]
        )

    def get_pseudo_labels(self) -> Tensor | None:
        """Return the targets of the `unlabelled` partition, if there are any."""
        pseudo_labels = self.trials[0].pseudo_labels
        return pseudo_labels.targets if pseudo_labels else None

    def make_finetune_stage(
        self,
        network: Network,
        terms: Sequence[Term],
        execution: ExecutionConfig,
        name: str = "finetune",
    ) -> FinetuneStage:
        """Return the stage that fine-tunes `network`, from `join_modules`, with extra `terms`."""
        first_trial = self.trials[0]
        config = first_trial.spec.get_run_config()
        target_encoders = [trial.metadata.target for trial in self.trials if trial.metadata.target]
        task = make_task(target_encoders[0])
        weights = self.get_sampling_weights()
        if self.is_batched and isinstance(task, Regression):
            task = Regression([encoder.scales for encoder in target_encoders])
        return FinetuneStage(
            network,
            task,
            self.get_labelled_samples("train"),
            self.get_labelled_samples("validation") if self.get_validation_inputs() else None,
            config.finetune,
            terms=terms,
            unlabelled=self.get_inputs("unlabelled"),
            batch_size=config.finetune_batch_size,
            precision=config.precision,
            seed=self.seed,
            image_shape=first_trial.metadata.get_image_shape(network.stack),
            modality=first_trial.make_modality(network.stack),
            # Validation metrics are unweighted, so they cannot select an epoch for weighted data.
            selects=first_trial.split.allows_selection and weights is None,
            weights=weights,
            class_shares=self.estimate_class_prior(),
            pseudo_labels=self.get_pseudo_labels(),
            name=name,
            execution=execution,
        )

    def _stack_members(self, tensors: list[Tensor]) -> Tensor:
        return torch.stack(tensors) if self.is_batched else tensors[0]


class FoldMembers(SeedMembers):
    """Members that train on the samples of one trial, each without its validation fold.

    Args:
        trial: The data and the spec.
        member_count: Number of members.
        single_member: Index of the only member to train, for networks that cannot be batched.
    """

    def __init__(self, trial: Trial, member_count: int, single_member: int | None = None) -> None:
        super().__init__([trial], is_batched=single_member is None)
        self._folds = trial.split.folds or Folds(np.full(len(trial.split.train), -1), member_count)
        self._members = range(member_count) if single_member is None else [single_member]
        self.seeds = [derive_seed(trial.spec.seed, "fold", member) for member in self._members]

    def get_validation_inputs(self) -> None:
        return None  # Selecting an epoch on the validation folds would bias the out-of-fold error.

    def get_inputs(self, partition: str) -> Rows:
        data = self.trials[0].data
        source_indices = self.trials[0].get_indices(partition)
        member_indices = (
            self._get_train_indices() if partition == "train" else self._unlabelled_indices
        )
        if self.is_batched:
            return data.get_rows(source_indices).select_per_member(member_indices)
        return data.get_rows(source_indices[member_indices.numpy()])

    def get_labelled_samples(self, partition: str) -> LabelledRows:
        trial = self.trials[0]
        targets = trial.data.get_labelled_rows(trial.split.train)[1]
        return self.get_inputs(partition), targets[self._get_train_indices()]

    def get_sampling_weights(self) -> Tensor | None:
        weights = super().get_sampling_weights()
        return None if weights is None else weights.flatten()[self._get_train_indices()]

    def get_pseudo_labels(self) -> Tensor | None:
        targets = super().get_pseudo_labels()
        if targets is None:
            return None
        if self.is_batched:
            return targets.take_along_dim(self._unlabelled_indices[..., None], 1)
        return targets[self._members[0]][self._unlabelled_indices]

    @cached_property
    def _unlabelled_indices(self) -> Tensor:
        """Indices into the `unlabelled` partition, of shape (members, samples) if batched.

        A member's validation fold and the samples that depend on it are excluded. The member
        would otherwise memorise their pseudo-labels, and its out-of-fold error would be that of
        the pseudo-labels instead of its error on new samples.
        """
        trial = self.trials[0]
        exclusion_mask = self._folds.get_exclusion_mask(
            trial.source, trial.split.train, trial.get_indices("unlabelled")
        )
        indices = stack_mask_indices(~exclusion_mask[member] for member in self._members)
        return indices if self.is_batched else indices[0]

    def _get_train_indices(self) -> Tensor:
        """Return indices into `split.train`, of shape (members, samples) if batched."""
        indices = stack_mask_indices(self._folds.get_train_mask(member) for member in self._members)
        return indices if self.is_batched else indices[0]


def stack_mask_indices(masks: Iterable[np.ndarray]) -> Tensor:
    """Return the indices of the true elements of each mask, with shape (masks, samples).

    Batched members need equal sample counts, so shorter index arrays are padded by repetition.
    """
    index_arrays = [np.flatnonzero(mask) for mask in masks]
    max_length = max(map(len, index_arrays))
    return torch.from_numpy(np.stack([np.resize(indices, max_length) for indices in index_arrays]))
