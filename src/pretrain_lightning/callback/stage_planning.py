"""Choice of the callback's stages and their lengths, from the network, its weights and the data."""

from collections.abc import Callable

import torch
from torch import Tensor

from pretrain_lightning.callback.context import StageContext
from pretrain_lightning.callback.feature_bank import FeatureBank
from pretrain_lightning.callback.linear_probe_stage import LinearProbeStage
from pretrain_lightning.callback.pretraining_stage import UnsupervisedPretrainingStage
from pretrain_lightning.callback.self_training_stage import (
    ADAPTATION_BATCH_SIZE,
    UNLABELLED_BATCH_SIZE,
    SelfTrainingStage,
)
from pretrain_lightning.callback.stage_base import CallbackStage
from pretrain_lightning.callback.teacher import Teacher
from pretrain_lightning.data.batches.inputs import (
    EncoderInputs,
    concatenate_to_rows,
    count_stream_batches,
    draw_batches,
)
from pretrain_lightning.data.rows import Rows, count_batches
from pretrain_lightning.errors import InputError, NothingToPretrainError
from pretrain_lightning.tracing.encoder_tracer import WeightState
from pretrain_lightning.training.budget import DISTILLATION_FRACTION, PRETRAINING_FRACTION
from pretrain_lightning.training.pseudo_labels import MAX_GRAPH_SAMPLES

_MAX_TEACHER_SAMPLES_ON_CPU = 4_000
_TEACHER_RESERVED_TIME_FRACTION = 0.5  # Encoding stops when this fraction of `max_time` remains.
_MIN_RUNS_FOR_CROSS_VALIDATION = 3


def plan_stages(
    context: StageContext, weight_state: WeightState, teacher: Teacher | None, *, has_data: bool
) -> list[CallbackStage]:
    """Return the stages to run, in order.

    Args:
        context: The traced network and its data. With `teacher`, the encoder's inputs are replaced.
        weight_state: State of the network's initial weights.
        teacher: The checkpoint to distil, or None.
        has_data: Whether the user passed `data=`.

    Raises:
        NothingToPretrainError: No stage applies.
    """
    teacher_bank = None
    if teacher and (weight_state is WeightState.RANDOM or _supports_label_propagation(context)):
        teacher_bank = _compute_teacher_features(context, teacher)
    if weight_state is WeightState.RANDOM:
        stages = _plan_for_random_weights(context, teacher_bank)
    elif weight_state is WeightState.PRETRAINED:
        stages = _plan_for_pretrained_weights(context, teacher_bank, has_data=has_data)
    else:
        stages = _plan_for_finetuned_weights(context, teacher_bank)
    if not stages:
        raise NothingToPretrainError("no stage of the schedule applies to this network and loss")
    return stages


def _plan_for_random_weights(
    context: StageContext, teacher_bank: FeatureBank | None
) -> list[CallbackStage]:
    spec = context.spec
    stages: list[CallbackStage] = []
    has_views = any(modality.has_views for modality in context.encoder.modalities)
    has_self_training = _supports_pseudo_labels(context) and has_views and not spec.is_literal
    if spec.schedule.steps:
        length_fraction: float = 1
        if has_self_training and spec.final_stage_epochs == "auto":
            length_fraction = DISTILLATION_FRACTION if teacher_bank else PRETRAINING_FRACTION
        features = Rows.from_tensor(torch.cat(teacher_bank.features)) if teacher_bank else None
        is_optional = has_self_training and spec.is_auto and not teacher_bank
        stages.append(
            UnsupervisedPretrainingStage(
                context, length_fraction, features, is_optional=is_optional
            )
        )
    if has_self_training:
        feature_bank = teacher_bank if _supports_label_propagation(context) else None
        stages.append(_make_self_training_stage(context, feature_bank))
    return stages


def _plan_for_pretrained_weights(
    context: StageContext, teacher_bank: FeatureBank | None, *, has_data: bool
) -> list[CallbackStage]:
    encoder = context.encoder
    stages: list[CallbackStage] = []
    encoder_bank = None
    if has_data and not teacher_bank and _supports_label_propagation(context):
        sample_budget = context.compute_budget.count_feature_bank_samples(context.macs_per_sample)
        sample_count = min(MAX_GRAPH_SAMPLES, sample_budget)
        encoder_bank = _make_feature_bank(
            context, sample_count, ADAPTATION_BATCH_SIZE, encoder.compute_feature_candidates
        )
    if encoder.graph.head_parameters:
        stages.append(LinearProbeStage(context, encoder_bank))
    is_trainable = any(parameter.requires_grad for parameter in encoder.graph.parameters)
    if (encoder_bank and is_trainable) or (teacher_bank and _supports_label_propagation(context)):
        stages.append(
            _make_adaptation_stage(
                context,
                encoder_bank or teacher_bank,
                requires_improvement=not context.labelled_batches.is_single_label,
            )
        )
    return stages


def _plan_for_finetuned_weights(
    context: StageContext, teacher_bank: FeatureBank | None
) -> list[CallbackStage]:
    if not _supports_pseudo_labels(context):
        return []
    feature_bank = teacher_bank if _supports_label_propagation(context) else None
    return [_make_adaptation_stage(context, feature_bank, requires_improvement=True)]


def _make_self_training_stage(
    context: StageContext, feature_bank: FeatureBank | None
) -> SelfTrainingStage:
    """Return self-training for randomly initialised weights."""
    encoder = context.encoder
    budget = context.compute_budget
    batch_size = UNLABELLED_BATCH_SIZE
    max_update_count = budget.get_max_self_training_steps(is_tabular=context.is_tabular)
    update_budget = budget.count_self_training_capacity(context.macs_per_sample, batch_size)
    if not encoder.is_batch_independent:
        update_budget *= batch_size / (2 * encoder.graph.batch_size)
    elif update_budget < max_update_count and not feature_bank:
        # At equal compute, more updates on smaller batches give a lower error.
        batch_size //= 2
        update_budget *= 2
    batches_per_epoch = _count_batches_per_epoch(context, batch_size)
    default_update_count = budget.count_self_training_steps(
        min(max_update_count, update_budget), batches_per_epoch
    )
    update_count = _resolve_update_count(context, default_update_count, batches_per_epoch)
    requires_improvement = not feature_bank and (
        context.is_tabular or not context.labelled_batches.is_single_label
    )
    can_cross_validate = update_budget >= _MIN_RUNS_FOR_CROSS_VALIDATION * update_count
    return SelfTrainingStage(
        context,
        update_count,
        batch_size,
        feature_bank,
        is_adaptation=False,
        requires_improvement=requires_improvement,
        runs_all_folds=requires_improvement and can_cross_validate,
    )


def _make_adaptation_stage(
    context: StageContext, feature_bank: FeatureBank | None, *, requires_improvement: bool
) -> SelfTrainingStage:
    """Return self-training at a low learning rate, for pretrained or fine-tuned weights."""
    if feature_bank:
        batches_per_epoch = len(feature_bank.batches)
    else:
        batches_per_epoch = _count_batches_per_epoch(context, ADAPTATION_BATCH_SIZE)
    default_update_count = context.compute_budget.count_adaptation_steps(
        context.macs_per_sample, ADAPTATION_BATCH_SIZE, batches_per_epoch
    )
    return SelfTrainingStage(
        context,
        _resolve_update_count(context, default_update_count, batches_per_epoch),
        ADAPTATION_BATCH_SIZE,
        feature_bank,
        is_adaptation=True,
        requires_improvement=requires_improvement,
        runs_all_folds=False,
    )


def _compute_teacher_features(context: StageContext, teacher: Teacher) -> FeatureBank:
    """Encode unlabelled samples with `teacher`, and make them `context.encoder.inputs`."""
    encoder = context.encoder
    if not encoder.is_batch_independent:
        raise InputError(
            "teacher= requires batch-independent features, but the output of "
            f"{type(context.adapter.module).__name__} for one sample depends on the rest of its "
            "batch. Remove teacher=."
        )
    is_cpu = encoder.device.type == "cpu"
    sample_count = _MAX_TEACHER_SAMPLES_ON_CPU if is_cpu else MAX_GRAPH_SAMPLES
    feature_bank = _make_feature_bank(
        context,
        sample_count,
        UNLABELLED_BATCH_SIZE,
        lambda inputs: [teacher.compute_features(inputs)],
    )
    reserved_seconds = context.deadline.convert_fraction_to_seconds(_TEACHER_RESERVED_TIME_FRACTION)
    feature_bank.encode_pending_batches(reserved_seconds)
    if not (encoded_samples := concatenate_to_rows(feature_bank.batches)):
        raise InputError("teacher= needs images of one size. Resize them, or remove teacher=.")
    encoder.inputs = encoded_samples
    return feature_bank


def _make_feature_bank(
    context: StageContext,
    sample_count: int,
    batch_size: int,
    encode_batch: Callable[[EncoderInputs], list[Tensor]],
) -> FeatureBank:
    sample_count = 1 if context.is_dev_run else sample_count
    batches = draw_batches(context.encoder.inputs, sample_count, batch_size)
    return FeatureBank(batches, context.labelled_batches, encode_batch, context.deadline)


def _resolve_update_count(context: StageContext, default_count: int, batches_per_epoch: int) -> int:
    """Return `default_count`, unless `fast_dev_run` or an explicit `epochs` overrides it."""
    if context.is_dev_run:
        return 1
    epochs = context.spec.final_stage_epochs
    return default_count if epochs == "auto" else int(epochs) * batches_per_epoch


def _count_batches_per_epoch(context: StageContext, batch_size: int) -> int:
    encoder = context.encoder
    if isinstance(encoder.inputs, Rows):
        return count_batches(len(encoder.inputs), batch_size)
    stream_batch_count = count_stream_batches(encoder.inputs, context.spec.max_batches)
    if not encoder.is_batch_independent:
        return stream_batch_count
    stream_batch_size = len(encoder.sample_batches[0][0])
    return stream_batch_count * count_batches(stream_batch_size, batch_size)


def _supports_pseudo_labels(context: StageContext) -> bool:
    task = context.labelled_batches.task
    return task is not None and not task.is_dense


def _supports_label_propagation(context: StageContext) -> bool:
    return _supports_pseudo_labels(context) and context.labelled_batches.is_batch_independent
