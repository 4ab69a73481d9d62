"""Runs the supervised stages: fine-tuning, per fold under cross-validation, and the blend."""

import time
from collections.abc import Sequence

from torch import nn

from pretrain_lightning.data.rows import Rows
from pretrain_lightning.evaluation.evaluator import make_task
from pretrain_lightning.nn.network import Network
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.semisupervised.base import Term
from pretrain_lightning.semisupervised.settings import FinetuneSpec
from pretrain_lightning.training import blending
from pretrain_lightning.training.budget import ComputeBudget
from pretrain_lightning.training.members import FoldMembers, SeedMembers, stack_mask_indices
from pretrain_lightning.training.pipeline import Pipeline
from pretrain_lightning.training.spec import BLEND_STAGE, format_fold_title
from pretrain_lightning.training.stages.finetuning import FinetuneStage
from pretrain_lightning.training.trials import Trial


def run_finetuning(
    members: SeedMembers, networks: Sequence[Network], pipeline: Pipeline, terms: Sequence[Term]
) -> Sequence[int]:
    """Fine-tune `networks` in place, and return the selected epoch of each trial.

    Args:
        members: The trials.
        networks: One network per trial, or one per fold of a single trial.
        pipeline: Runs the stages, and records their history.
        terms: Loss terms in addition to those of the spec.
    """
    trial = members.trials[0]
    network_count = len(networks)
    epochs = trial.spec.get_run_config().finetune_epochs
    execution = pipeline.execution
    if network_count == len(members.trials):
        stage = members.make_finetune_stage(members.join_modules(networks), terms, execution)
        return _run_stage(members, stage, epochs, networks, pipeline)
    if pipeline.checkpoint:
        pipeline.checkpoint.register_networks(nn.ModuleList(networks))
    for fold in _get_stage_folds(trial, network_count):
        fold_members = FoldMembers(trial, network_count, fold)
        fold_networks = networks if fold is None else networks[fold : fold + 1]
        stage = fold_members.make_finetune_stage(
            fold_members.join_modules(fold_networks), terms, execution, format_fold_title(fold)
        )
        _run_stage(fold_members, stage, epochs, fold_networks, pipeline)
    if trial.uses_blend and not any(record.failure for record in pipeline.history[-1]):
        _distil_blend(FoldMembers(trial, network_count), networks, pipeline)
    return [epochs]


def estimate_stage_macs(trial: Trial, stack: Stack) -> dict[str, float]:
    """Return the multiply-adds of each supervised stage by name, to estimate the remaining time."""
    spec = trial.spec
    folds = trial.split.folds
    label_count = len(trial.split.train)
    if not spec.has_finetuning or spec.finetune.probe:
        return {}
    member_count = folds.member_count if folds else 1
    macs_per_sample = 4 * sum(layer.mac_count for layer in stack)
    config = spec.get_run_config()
    sample_count = config.finetune_epochs * config.finetune.rounds * label_count
    if config.finetune.is_semi_supervised:
        sample_count *= 6
    titles = [format_fold_title(fold) for fold in _get_stage_folds(trial, member_count)]
    finetune_macs = macs_per_sample * sample_count * member_count
    stage_macs: dict[str, float] = dict.fromkeys(titles, finetune_macs / len(titles))
    if trial.uses_blend:
        blend_sample_count = _count_blend_epochs(trial) * blending.count_blend_rows(label_count)
        stage_macs[BLEND_STAGE] = macs_per_sample * member_count * blend_sample_count
    return stage_macs


def _get_stage_folds(trial: Trial, fold_count: int) -> Sequence[int | None]:
    """Return the fold that each stage trains, where None means all folds as one batched model."""
    can_batch = trial.spec.can_batch(trial.data.preprocessor.input_shape)
    return [None] if can_batch else range(fold_count)


def _count_blend_epochs(trial: Trial) -> int:
    return ComputeBudget(trial.spec.recipe).count_blend_epochs(trial.data.preprocessor.width)


def _run_stage(
    members: SeedMembers,
    stage: FinetuneStage,
    epochs: int,
    networks: Sequence[Network],
    pipeline: Pipeline,
) -> Sequence[int]:
    """Fit `stage`, copy its weights to `networks`, and return each member's selected epoch."""
    pipeline.fit_stage(stage, epochs)
    members.split_module(stage.network, networks)
    return stage.best_epochs


def _distil_blend(members: FoldMembers, networks: Sequence[Network], pipeline: Pipeline) -> None:
    """Train `networks` on the blend's pseudo-labels, so that the model stores no training row."""
    trial = members.trials[0]
    start_time = time.perf_counter()
    spec = trial.spec
    target_encoder = trial.data.target_encoder
    assert target_encoder
    blend = blending.compute_blend(
        trial.data, networks, spec.seed, uses_unlabelled=spec.schedule.name != "none"
    )
    trial.seconds += time.perf_counter() - start_time
    member_indices = stack_mask_indices(~blend.exclusion_mask)
    inputs = Rows.from_tensor(blend.x).select_per_member(member_indices)
    targets = blend.targets.take_along_dim(member_indices[..., None], 1)
    config = spec.recipe.blend
    settings = FinetuneSpec(lr=config.lr, weight_decay=config.weight_decay, dropout=config.dropout)
    stage = FinetuneStage(
        members.join_modules(networks),
        make_task(target_encoder),
        (inputs, targets),
        settings=settings,
        batch_size=config.batch_size,
        precision=spec.precision,
        seed=members.seed,
        name=BLEND_STAGE,
        execution=pipeline.execution,
    )
    _run_stage(members, stage, _count_blend_epochs(trial), networks, pipeline)
