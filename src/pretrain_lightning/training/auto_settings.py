"""Resolves `auto` settings for tables, backbone features, few labels and all other data."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from pretrain_lightning.data.array.source import ConcatenatedArrays
from pretrain_lightning.data.features.source import FeatureInputs, get_table
from pretrain_lightning.data.rows import count_batches
from pretrain_lightning.data.source import DataSource, Partition
from pretrain_lightning.data.splits import SplitSpec
from pretrain_lightning.evaluation.views import select_label_preserving_modality
from pretrain_lightning.presets import read_group
from pretrain_lightning.semisupervised.settings import FinetuneSpec
from pretrain_lightning.training.budget import ComputeBudget
from pretrain_lightning.training.recipe_config import Recipe
from pretrain_lightning.training.schedule import DISTILLATION, SELF_TRAINING, Schedule
from pretrain_lightning.training.sizing import choose_batch_size, choose_hidden_sizes
from pretrain_lightning.transforms.image import is_channels_last
from pretrain_lightning.transforms.modalities import Modality, SignalModality
from pretrain_lightning.transforms.signal import MIN_SPATIAL_LENGTH

NetworkType = Literal["dense", "convolutional", "module"]

MIN_HOLDOUT_LABEL_COUNT = 800
"""Label count from which a holdout set suffices to evaluate and calibrate a large network."""

_MAX_CROSS_VALIDATION_LABEL_COUNT = 2_000
_SMALL_NETWORK_FOLD_COUNT = 10
_LARGE_NETWORK_FOLD_COUNT = 5
_MAX_BLEND_INPUT_COUNT = 2_000
_MAX_BLEND_OUTPUT_COUNT = 100
_COLUMN_COST_REFERENCE_LABELS = 200  # `recipe.table.column_cost` applies at this label count.


def is_table(source: DataSource) -> bool:
    return get_table(source.inputs) is not None


def has_features(source: DataSource) -> bool:
    """Return whether the inputs of `source` are the features of a pretrained backbone."""
    return isinstance(source.inputs, FeatureInputs)


def has_small_networks(source: DataSource) -> bool:
    """Return whether the networks for `source` are small enough to train one per fold cheaply."""
    return is_table(source) or has_features(source)


def choose_fold_count(source: DataSource, split: SplitSpec, *, monitors_validation: bool) -> int:
    """Return the number of cross-validation folds, or 0 for a holdout split.

    An explicit time column or a validation file defines the split itself, so the result is then 0.

    Args:
        source: The dataset.
        split: The `data.*` settings of the split.
        monitors_validation: Whether early stopping or a callback reads validation metrics.
    """
    unassigned_label_mask = source.label_mask & (source.partitions == Partition.UNASSIGNED)
    label_count = split.labels or int(unassigned_label_mask.sum())
    has_explicit_time = source.times is not None and not source.is_time_inferred
    has_validation_set = Partition.VALIDATION in source.partitions or split.val_labels
    if has_explicit_time or has_validation_set or label_count <= 2:
        return 0
    if not has_small_networks(source):
        # With `data.labels`, the many held-out labels give a better estimate than folds would.
        prefers_holdout = split.labels or monitors_validation or source.is_named_dataset
        if prefers_holdout or label_count >= MIN_HOLDOUT_LABEL_COUNT:
            return 0
        return _LARGE_NETWORK_FOLD_COUNT
    if label_count > _MAX_CROSS_VALIDATION_LABEL_COUNT:
        # One member is evaluated on the latest samples, and the other also trains on them.
        return 2 if source.is_time_inferred else 0
    return _SMALL_NETWORK_FOLD_COUNT


def can_blend(source: DataSource, split: SplitSpec, network_type: NetworkType) -> bool:
    """Return whether the blend stage applies to `source`.

    The cost of its shallow models is linear in the inputs and outputs, and cubic in the labels.
    """
    table = get_table(source.inputs)
    targets = source.targets
    if not (table and targets and split.folds and network_type == "dense"):
        return False
    label_count = split.labels or int(source.label_mask.sum())
    return (
        table.shape[0] <= _MAX_BLEND_INPUT_COUNT
        and targets.output_count <= _MAX_BLEND_OUTPUT_COUNT
        and label_count <= _MAX_CROSS_VALIDATION_LABEL_COUNT
    )


def choose_pretraining_batch_size(
    recipe: Recipe, source: DataSource, uses_table_recipe: bool
) -> int:
    batch_size = choose_batch_size(recipe.sizing, len(source))
    if uses_table_recipe:
        return max(batch_size, min(recipe.table.min_batch_size, len(source) // 2))
    return batch_size


def has_few_labels(source: DataSource, split: SplitSpec) -> bool:
    """Return whether the task is classification with under half of the samples labelled."""
    label_count = split.labels or int(source.label_mask.sum())
    return (
        bool(source.targets and source.targets.classes)
        and label_count < (source.partitions <= Partition.TRAIN).sum() / 2
    )


def select_view_modality(source: DataSource, split: SplitSpec) -> Modality | None:
    """Return the modality of augmented views, for images and signals with few labels or a teacher.

    Return None for other data, or if the views would change a sample's class.
    """
    has_spatial_axis = (
        isinstance(source.inputs, ConcatenatedArrays)
        and max(source.inputs.shape) >= MIN_SPATIAL_LENGTH
    )
    needs_views = has_few_labels(source, split) or (
        source.teacher and source.targets and source.targets.classes
    )
    if has_spatial_axis and needs_views:
        return select_label_preserving_modality(source, split.labels)
    return None


def choose_convolutional_layers(
    recipe: Recipe, source: DataSource, split: SplitSpec
) -> list[Any] | None:
    """Return `model.hidden` for a teacher's student or for spectrograms, and otherwise None.

    Dense layers gain nothing from unlabelled spectrograms, so these use the layers of LeNet.
    """
    shape = source.inputs.shape
    if source.teacher and isinstance(source.inputs, ConcatenatedArrays):
        return _make_student_layers(shape, recipe.features.student_channels)
    is_2d = len(shape) == 2 and min(shape) >= MIN_SPATIAL_LENGTH
    is_spectrogram = is_2d and isinstance(select_view_modality(source, split), SignalModality)
    return read_group("model")["lenet"]["hidden"] if is_spectrogram else None


def _make_student_layers(shape: Sequence[int], channel_counts: Sequence[int]) -> list[Any] | None:
    """Return convolutions with 2×2 pooling, except for global average pooling in the last one."""
    spatial_sizes = list(shape[:2] if is_channels_last(shape) else shape[-2:])
    if min(spatial_sizes) < MIN_SPATIAL_LENGTH:
        return None
    layers: Any = [
        {"size": channel_count, "kernel": 3, "padding": 1, "pool": 2}
        for channel_count in channel_counts
    ]
    stride = 2 ** (len(channel_counts) - 1)
    layers[-1] |= {"pool": [max(1, size // stride) for size in spatial_sizes], "pooling": "mean"}
    return layers


def choose_dense_layers(recipe: Recipe, source: DataSource, uses_table_recipe: bool) -> list[int]:
    """Return the width of each dense layer."""
    if has_features(source) and not is_table(source):
        return list(recipe.features.hidden)
    if uses_table_recipe:
        return list(recipe.table.hidden)
    return choose_hidden_sizes(recipe.sizing, len(source), math.prod(source.inputs.shape))


def resolve_schedule(schedule: Schedule, source: DataSource, uses_self_training: bool) -> Schedule:
    """Return `schedule` with concrete steps instead of `auto`.

    With `uses_self_training` and no teacher there are no pretraining steps: with few labels, every
    objective that was tried made a convolutional network worse.
    """
    if schedule.is_auto and source.teacher:
        return replace(schedule, steps=[DISTILLATION])
    if schedule.is_auto and uses_self_training:
        return replace(schedule, steps=[], title=SELF_TRAINING)
    return schedule.resolve_auto()


def choose_pretraining_epochs(recipe: Recipe, source: DataSource, batch_size: int) -> int:
    """Return the epochs of each layer-wise stage."""
    budget = ComputeBudget(recipe)
    batch_count = count_batches(len(source), batch_size)
    if has_features(source) and source.targets:
        return budget.count_short_layerwise_epochs(batch_count, recipe.features.layerwise_steps)
    return budget.count_layerwise_epochs(batch_count)


def append_columns_step(recipe: Recipe, schedule: Schedule, source: DataSource) -> Schedule:
    """Return `schedule` with a final `columns` step, which gets most of the `auto` epochs."""
    batch_size = choose_pretraining_batch_size(recipe, source, uses_table_recipe=True)
    batch_count = count_batches(len(source), batch_size)
    epochs = schedule.epochs
    if epochs == "auto":
        budget = ComputeBudget(recipe)
        min_steps = recipe.table.layerwise_steps
        layer_epochs = budget.count_short_layerwise_epochs(batch_count, min_steps)
        epochs = [layer_epochs] * len(schedule.steps) + [budget.count_columns_epochs(batch_count)]
    elif isinstance(epochs, list):
        epochs = [*epochs, epochs[-1]]
    return replace(schedule, steps=[*schedule.steps, "columns"], epochs=epochs, for_tables=True)


def resolve_finetuning(
    recipe: Recipe,
    spec: FinetuneSpec,
    source: DataSource,
    split: SplitSpec,
    network_type: NetworkType,
    *,
    is_control: bool,
) -> FinetuneSpec:
    """Return `spec` with every `auto` replaced.

    With `is_control`, the settings and steps are the same, but no term uses unlabelled samples.
    """
    label_count = split.labels or int(source.label_mask.sum()) or 1
    if spec.probe or spec.dropconnect:
        return _resolve_supervised(recipe, spec, label_count)
    has_pseudo_labels = (has_features(source) or bool(source.teacher)) and not is_control
    if spec.pseudo_labels == "auto":
        weight = recipe.features.pseudo_labels if has_pseudo_labels else 0.0
        spec = replace(spec, pseudo_labels=weight)
    input_rank = len(source.inputs.shape)
    if not is_table(source) and (has_features(source) or (source.teacher and input_rank == 1)):
        return _resolve_for_features(recipe, spec, label_count)
    is_few_label = has_few_labels(source, split)
    if is_table(source) and network_type != "module":
        # Explicit epochs request the result of exactly that training, without a further stage.
        prefers_blend = spec.epochs == "auto" and label_count >= recipe.blend.min_labels
        return _resolve_for_table(
            recipe,
            spec,
            label_count,
            uses_blend=prefers_blend and can_blend(source, split, network_type),
            uses_unlabelled=is_few_label and not is_control,
        )

    steps = recipe.few_labels.steps
    if (is_few_label or source.teacher) and isinstance(source.inputs, ConcatenatedArrays):
        is_spatial = network_type == "convolutional" or (
            network_type == "module" and input_rank > 1
        )
        if is_spatial and select_view_modality(source, split):
            steps = recipe.views.steps
            defaults = _get_fields(recipe.views, "weight_decay", "dropout", "batch_size")
            defaults["augment"] = True
            term_weights = _get_fields(recipe.views, "consistency", "entropy")
        else:
            defaults = _get_fields(recipe.few_labels, "weight_decay", "input_dropout", "dropout")
            term_weights = _get_fields(recipe.few_labels, "virtual", "entropy")
        defaults["batch_norm"] = network_type != "module"
        if not (is_control or has_pseudo_labels):
            defaults |= term_weights
    elif spec.resolve().is_semi_supervised:
        defaults = {}
    else:
        return _resolve_supervised(recipe, spec, label_count)

    sample_count = int((source.partitions <= Partition.TRAIN).sum())
    half_batch_size = choose_batch_size(recipe.sizing, sample_count) // 2
    defaults.setdefault("batch_size", max(recipe.few_labels.min_batch_size, half_batch_size))
    # The terms draw two unlabelled samples for each label, so an epoch draws `sample_count`.
    defaults["rounds"] = max(1, round(sample_count / 2 / label_count))
    steps = ComputeBudget(recipe).count_fold_steps(steps, int(split.folds))
    return _resolve_epochs(recipe, spec.filled(defaults), label_count, steps=steps)


def _resolve_supervised(recipe: Recipe, spec: FinetuneSpec, label_count: int) -> FinetuneSpec:
    spec = spec.filled({"batch_size": choose_batch_size(recipe.sizing, label_count)})
    return _resolve_epochs(recipe, spec, label_count)


def _resolve_for_features(recipe: Recipe, spec: FinetuneSpec, label_count: int) -> FinetuneSpec:
    config = recipe.features
    is_small_dataset = label_count < _MAX_CROSS_VALIDATION_LABEL_COUNT
    batch_size = config.batch_size if is_small_dataset else config.large_batch_size
    defaults = _get_fields(config, "lr", "weight_decay", "input_dropout", "dropout", "epochs")
    defaults["batch_size"] = batch_size
    defaults["rounds"] = ComputeBudget(recipe).count_feature_rounds(label_count, batch_size)
    return spec.filled(defaults)


def _resolve_for_table(
    recipe: Recipe, spec: FinetuneSpec, label_count: int, *, uses_blend: bool, uses_unlabelled: bool
) -> FinetuneSpec:
    config = recipe.table
    batch_size = choose_batch_size(recipe.sizing, label_count)
    defaults = _get_fields(config, "lr", "weight_decay", "dropout", "swap")
    defaults["batch_size"] = max(batch_size, config.min_finetune_batch_size)
    defaults["blend"] = uses_blend
    if not spec.resolve().uses_batch_norm:
        penalty_scale = config.column_cost * math.sqrt(_COLUMN_COST_REFERENCE_LABELS)
        defaults["column_cost"] = penalty_scale / math.sqrt(label_count)
        defaults["consistency"] = config.consistency if uses_unlabelled else 0.0
    spec = spec.filled(defaults)
    return _resolve_epochs(recipe, spec, label_count, min_steps=config.min_finetune_steps)


def _resolve_epochs(
    recipe: Recipe,
    spec: FinetuneSpec,
    label_count: int,
    *,
    steps: int | None = None,
    min_steps: int = 0,
) -> FinetuneSpec:
    """Resolve `spec.epochs`. `spec.rounds` and `spec.batch_size` must be resolved already."""
    batch_count = count_batches(label_count * int(spec.rounds), int(spec.batch_size))
    epochs = ComputeBudget(recipe).count_finetune_epochs(batch_count, steps, min_steps=min_steps)
    return spec.filled({"epochs": epochs})


def _get_fields(section: object, *keys: str) -> dict[str, Any]:
    return {key: getattr(section, key) for key in keys}
