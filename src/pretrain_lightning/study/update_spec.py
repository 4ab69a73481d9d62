"""Derivation of an update's training settings from those of the original run."""

from dataclasses import replace
from typing import Any

import numpy as np

from pretrain_lightning.data.rows import count_batches
from pretrain_lightning.data.splits import SplitSpec
from pretrain_lightning.errors import InputError, validate_config
from pretrain_lightning.model.model import Model
from pretrain_lightning.presets import read_group
from pretrain_lightning.semisupervised.settings import FinetuneSpec
from pretrain_lightning.training.budget import ComputeBudget
from pretrain_lightning.training.schedule import DISTILLATION, Schedule, get_step_name
from pretrain_lightning.training.spec import Spec

_LEARNING_RATE_MULTIPLIER = 0.5  # Relative to the learning rates of the original run.
_FINETUNE_STEP_COUNT = 2_000  # Approximate number of optimiser steps if `epochs` is None.


def build_update_spec(model: Model, labelled_count: int, epochs: int | None) -> Spec:
    """Return the settings for updating `model` on the CPU, without a validation or test set.

    Args:
        model: Model to update.
        labelled_count: Number of labelled samples, including replayed ones.
        epochs: Number of fine-tuning epochs, or None to derive it from `labelled_count`.
    """
    presets = read_group("objective")
    original_spec = validate_config(Spec, model.metadata.spec)
    steps = _build_pretraining_steps(original_spec, presets)
    finetune = _build_finetune_spec(original_spec, labelled_count, epochs)
    return replace(
        original_spec,
        seed=original_spec.seed + sum(model.metadata.rows_seen.values()),
        split=SplitSpec(val_fraction=0, test_fraction=0, folds=0),
        schedule=Schedule(steps=steps),
        objectives=presets,
        finetune=finetune,
        likelihood=None,
        trainer={"accelerator": "cpu"},
    )


def _build_pretraining_steps(original_spec: Spec, presets: dict[str, Any]) -> list[Any]:
    """Return the last step of `original_spec`, for one epoch at a reduced learning rate."""
    if not original_spec.schedule.steps:
        return []
    last_step = original_spec.schedule.steps[-1]
    name = get_step_name(last_step)
    if name == DISTILLATION:
        return []
    if name not in presets:  # A user-defined class would be imported by a name from a file.
        raise InputError(f"Only runs of the built-in objectives can be updated, not {name}.")
    step_overrides = last_step if isinstance(last_step, dict) else {}
    settings = {**presets[name], **original_spec.objectives.get(name, {}), **step_overrides}
    learning_rate = (np.array(settings["lr"]) * _LEARNING_RATE_MULTIPLIER).tolist()
    arguments = {key: value for key, value in settings.items() if key not in ("_target_", "code")}
    return [arguments | {"name": name, "lr": learning_rate, "epochs": 1}]


def _build_finetune_spec(
    original_spec: Spec, labelled_count: int, epochs: int | None
) -> FinetuneSpec:
    # An update may have too few samples for semi-supervised terms or for feature selection.
    finetune = replace(original_spec.finetune, virtual=0, entropy=0, column_cost=0, pseudo_labels=0)
    finetune = replace(finetune, batch_norm=False, blend=False, rounds=1).filled()
    if not finetune.epochs:
        return finetune
    default_epochs = ComputeBudget(original_spec.recipe).count_finetune_epochs(
        count_batches(labelled_count, int(finetune.batch_size)), _FINETUNE_STEP_COUNT
    )
    learning_rate = finetune.resolve().lr * _LEARNING_RATE_MULTIPLIER
    return replace(finetune, lr=learning_rate, epochs=epochs or default_epochs)
