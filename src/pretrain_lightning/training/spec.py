"""`Spec`: the frozen, nested settings that, together with the data, determine a run's result."""

import dataclasses
from collections.abc import Sequence
from dataclasses import field, replace
from typing import Any, Literal, NamedTuple

import torch
from pydantic.dataclasses import dataclass

from pretrain_lightning.data.array.source import ConcatenatedArrays
from pretrain_lightning.data.features.checkpoint_spec import CheckpointSpec
from pretrain_lightning.data.source import DataSource
from pretrain_lightning.data.splits import SplitSpec
from pretrain_lightning.data.text.documents import DocumentInputs
from pretrain_lightning.errors import STRICT_CONFIG, InputError, validate_config
from pretrain_lightning.evaluation.baselines import BaselineName
from pretrain_lightning.evaluation.likelihood import AnnealingConfig, check_stack
from pretrain_lightning.messages import Setting
from pretrain_lightning.nn.matmul import select_compute_dtype
from pretrain_lightning.nn.network import Network
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.objectives import Objective
from pretrain_lightning.semisupervised.settings import FinetuneConfig, FinetuneSpec
from pretrain_lightning.training import auto_settings
from pretrain_lightning.training.hardware import Hardware
from pretrain_lightning.training.model_spec import ModelSpec
from pretrain_lightning.training.plan import DEFAULT_ENCODER_STEP, PretrainSpec
from pretrain_lightning.training.schedule import (
    DISTILLATION,
    SELF_TRAINING,
    Schedule,
    StageSpec,
    get_objective_class,
    get_step_name,
    prepare_stack,
)
from pretrain_lightning.training.sizing import choose_module_batch_size


class _BatchingLimits(NamedTuple):
    """Sizes up to which training members as one batched model is faster than one by one."""

    max_macs_per_batch: int
    """Multiply-adds of one member's largest matrix product."""
    max_activation_count: int
    """Activations of all samples at the widest layer, summed over members."""
    max_weight_count: int
    """Weights of the largest layer, summed over members."""


_CPU_BATCHING_LIMITS = _BatchingLimits(4_500_000, 50_000_000, 500_000)
_ACCELERATOR_BATCHING_LIMITS = _BatchingLimits(10**9, 5 * 10**8, 10**8)

BLEND_STAGE = "blend"


def format_fold_title(fold: int | None) -> str:
    """Return the name of the stage that fine-tunes `fold`, where None means all folds."""
    return f"finetune-fold{fold + 1}" if fold else "finetune"


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class RunConfig:
    """The values of a resolved `Spec` from which a run's stages are built. No value is `auto`."""

    batch_size: int
    """The batch size of pretraining."""
    precision: Literal["float32", "bfloat16"]
    finetune_epochs: int
    finetune_batch_size: int
    finetune: FinetuneConfig


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class Spec(PretrainSpec):
    """The settings of a run. A spec is "resolved" once `resolve_auto` has returned it."""

    split: SplitSpec = field(default_factory=SplitSpec)
    model: ModelSpec = field(default_factory=ModelSpec)
    finetune: FinetuneSpec = field(default_factory=FinetuneSpec)
    likelihood: AnnealingConfig | None = None
    baseline: BaselineName | None = None
    """Name of a shallow model that replaces the network."""
    trainer: dict[str, Any] = field(default_factory=dict)

    @property
    def has_finetuning(self) -> bool:
        return self.finetune.epochs != 0

    def get_run_config(self) -> RunConfig:
        """Return the resolved values. Raise ValidationError for an unresolved or baseline spec."""
        values: dict[str, Any] = {
            "batch_size": self.batch_size,
            "precision": self.precision,
            "finetune_epochs": self.finetune.epochs,
            "finetune_batch_size": self.finetune.batch_size,
        }
        return RunConfig(**values, finetune=self.finetune.resolve())

    def make_checkpoint_spec(self, backbone: Any, teacher: Any) -> CheckpointSpec:
        """Return the validated `backbone` and `teacher` settings, where None means `none`.

        `backbone=auto` resolves to no backbone if this spec requires raw pixels or words.
        """
        finetune = self.finetune
        uses_augmentation = finetune.shift or finetune.flip or finetune.augment is True
        is_classic_schedule = self.schedule.title not in (None, SELF_TRAINING)
        needs_raw_inputs = (
            self.model.kind != "dense"
            or uses_augmentation
            or is_classic_schedule
            or self.likelihood
        )
        settings = {
            "backbone": backbone or "none",
            "teacher": teacher or "none",
            "device": str(Hardware(self.trainer).device),
        }
        checkpoint_spec = validate_config(CheckpointSpec, settings)
        return checkpoint_spec.resolve_for_network(takes_features=not needs_raw_inputs)

    def expand_stages(self) -> list[StageSpec]:
        """Return the pretraining stages of a resolved spec. A `Plan` assigns their budgets."""
        if self.model.module:
            return []  # The stages depend on the module's blocks, which require tracing.
        return self.schedule.expand_stages(len(self.model.hidden), 0, self.objectives)

    def resolve_auto(self, source: DataSource, *, has_start: bool = False) -> Spec:
        """Return this spec with every `auto` replaced. Raise InputError for invalid combinations.

        Args:
            source: The dataset. Sizes depend on all of it, not on the split, so seeds agree.
            has_start: Whether training continues from an existing model.
        """
        has_finetuning = self.has_finetuning and source.targets is not None
        split = self._resolve_split(source, has_finetuning)
        if self.baseline:
            return replace(self, precision="float32", split=split)
        model = self.model
        if model.hidden == "auto" and (has_finetuning or source.teacher) and not model.module:
            layers = auto_settings.choose_convolutional_layers(self.recipe, source, split)
            model = replace(model, hidden=layers or "auto")

        uses_self_training = (
            model.kind == "convolutional"
            and has_finetuning
            and self._uses_unlabelled(source, split, model)
        )
        schedule = auto_settings.resolve_schedule(self.schedule, source, uses_self_training)
        uses_table_recipe = has_finetuning and auto_settings.is_table(source)
        allows_columns_step = schedule.is_lettered and not (self.likelihood or model.module)
        if uses_table_recipe and allows_columns_step and not schedule.for_tables:
            schedule = auto_settings.append_columns_step(self.recipe, schedule, source)
        objectives = self._select_objectives(schedule)

        finetune = self.finetune if has_finetuning else replace(self.finetune, epochs=0)
        finetune = replace(finetune, batch_size=_replace_auto(finetune.batch_size, self.batch_size))
        is_control = schedule.name == "none" and not has_start
        finetune = auto_settings.resolve_finetuning(
            self.recipe, finetune, source, split, model.kind, is_control=is_control
        )
        spec = replace(
            self, split=split, schedule=schedule, objectives=objectives, finetune=finetune
        )
        if not has_start:
            spec._validate_self_training()
        if has_finetuning:
            spec._validate_blend(source, model)
        spec._validate_checkpoints(source, has_start)
        if model.module:
            return spec._resolve_for_module(source, has_start)

        if isinstance(model.hidden, str):
            widths = auto_settings.choose_dense_layers(self.recipe, source, uses_table_recipe)
            model = replace(model, hidden=widths)
        default_batch_size = auto_settings.choose_pretraining_batch_size(
            self.recipe, source, uses_table_recipe
        )
        batch_size = _replace_auto(self.batch_size, default_batch_size)
        return replace(spec, batch_size=batch_size, model=model)._resolve_for_stack(source)

    def _select_objectives(self, schedule: Schedule) -> dict[str, dict[str, Any]]:
        """Return the presets that `schedule` can use. Raise InputError for an invalid one."""
        names = [get_step_name(step) for step in schedule.steps if not isinstance(step, Objective)]
        if self.model.module and names:
            names.append(DEFAULT_ENCODER_STEP)
        for name in names:
            get_objective_class(name, self.objectives)
        return {name: self.objectives[name] for name in names}

    def _resolve_for_stack(self, source: DataSource) -> Spec:
        """Resolve the pretraining epochs, the activation and the precision of a built-in model."""
        spec = self
        stages = self.expand_stages()
        batch_size = int(self.batch_size)
        has_views = any(stage.objective.get_requirements().needs_views for stage in stages)
        if not has_views:  # With views, the plan derives the epochs from its compute budget.
            default_epochs = auto_settings.choose_pretraining_epochs(
                self.recipe, source, batch_size
            )
            epochs = _replace_auto(self.schedule.epochs, default_epochs)
            spec = replace(spec, schedule=replace(self.schedule, epochs=epochs))
        # ReLU units classify best, but only binary units define a valid generative model.
        has_joint_stage = any(stage.depth is None and stage.name != "columns" for stage in stages)
        is_joint_model = (has_joint_stage and not has_views) or spec.schedule.name == "dbn"
        is_generative = not (
            spec.has_finetuning or source.teacher or auto_settings.has_features(source)
        )
        needs_binary_units = is_joint_model or spec.likelihood or is_generative
        default_activation = "sigmoid" if needs_binary_units else "relu"
        activation = _replace_auto(self.model.activation, default_activation)
        model = replace(self.model, activation=activation)
        meta_stack = model.build_on_meta_device(source.inputs.shape, max(1, int(spec.split.folds)))
        hardware = Hardware(self.trainer)
        macs_per_batch = batch_size * meta_stack.mac_count
        dtype = select_compute_dtype(self.precision, hardware.device, macs_per_batch)
        spec = replace(spec, model=model, precision=str(dtype).removeprefix("torch."))  # type: ignore[arg-type]
        prepare_stack(meta_stack, stages)
        spec._validate_stack(source, meta_stack, hardware.world_size)
        return spec

    def _resolve_split(self, source: DataSource, has_finetuning: bool) -> SplitSpec:
        # A linear probe and its k-NN baseline are evaluated on the test set, if there is one.
        needs_holdout = (self.finetune.probe and self.split.test_fraction) or self.likelihood
        if needs_holdout and self.split.folds not in ("auto", 0):
            raise InputError(
                t"{Setting('finetune', 'probe')} and {Setting('likelihood')} need a holdout set.",
                t"Remove {Setting('data.folds')}.",
            )
        default_fold_count = 0
        if not needs_holdout:
            monitors_validation = bool(self.finetune.patience or self.trainer.get("callbacks"))
            default_fold_count = auto_settings.choose_fold_count(
                source, self.split, monitors_validation=monitors_validation
            )
        split = replace(self.split, folds=_replace_auto(self.split.folds, default_fold_count))
        if split.folds == 1:
            raise InputError(t"{Setting('data.folds')} must be 0, or 2 or more, not {split.folds}.")
        return split if has_finetuning else replace(split, folds=0)

    def _uses_unlabelled(self, source: DataSource, split: SplitSpec, model: ModelSpec) -> bool:
        finetune = auto_settings.resolve_finetuning(
            self.recipe, self.finetune, source, split, model.kind, is_control=False
        )
        return finetune.resolve().uses_unlabelled and auto_settings.has_few_labels(source, split)

    def _resolve_for_module(self, source: DataSource, has_start: bool) -> Spec:
        if (
            has_start
            or self.likelihood
            or Hardware(self.trainer).world_size > 1
            or not self.has_finetuning
        ):
            raise InputError(
                t"{Setting('model', 'module')} needs labels and one device, and no "
                t"{Setting('init_from')} or {Setting('likelihood')}.",
                "Without labels, call pretrain(network, samples) in Python.",
            )
        default_batch_size = choose_module_batch_size(self.recipe.sizing, len(source))
        batch_size = _replace_auto(self.batch_size, default_batch_size)
        return replace(self, batch_size=batch_size, precision="float32")

    def _validate_self_training(self) -> None:
        if self.schedule.name == SELF_TRAINING and not self.finetune.resolve().uses_unlabelled:
            raise InputError(
                t"{Setting('schedule', 'self_training')} would be the control here, since no term "
                t"on unlabelled samples is enabled.",
                t"Choose another schedule, or set {Setting('finetune.consistency', 1)}.",
            )

    def _validate_blend(self, source: DataSource, model: ModelSpec) -> None:
        if self.finetune.blend and not auto_settings.can_blend(source, self.split, model.kind):
            raise InputError(
                t"{Setting('finetune.blend')} needs a dense model and a cross-validated table "
                t"with at most 2,000 inputs, 2,000 labels and 100 classes.",
                "Set it to auto.",
            )

    def _validate_checkpoints(self, source: DataSource, has_start: bool) -> None:
        """Raise InputError if the backbone or the teacher of `source` conflicts with this spec."""
        uses_distillation = DISTILLATION in self.objectives
        uses_pseudo_labels = self.has_finetuning and self.finetune.pseudo_labels
        if uses_distillation and not source.teacher:
            raise InputError(
                "The step distillation needs a teacher.",
                t"Set {Setting('teacher', 'auto')}, or a checkpoint name.",
            )
        if uses_pseudo_labels and not (source.teacher or auto_settings.has_features(source)):
            raise InputError(
                t"{Setting('finetune.pseudo_labels')} needs a backbone or a teacher.",
                "Set it to 0.",
            )
        uses_teacher = uses_distillation or uses_pseudo_labels
        if source.teacher and not (uses_teacher or has_start or self.schedule.name == "none"):
            raise InputError(
                t"No stage of {Setting('schedule', self.schedule.name)} uses the teacher.",
                t"Remove {Setting('schedule')} or {Setting('teacher')}.",
            )
        if auto_settings.has_features(source) and (
            self.likelihood or self.model.kind == "convolutional"
        ):
            raise InputError(
                "A backbone's features require dense layers, and have no likelihood.",
                t"Set {Setting('backbone', 'none')}, or use the checkpoint as the teacher.",
            )

    def _validate_stack(self, source: DataSource, meta_stack: Stack, world_size: int) -> None:
        """Raise InputError if `meta_stack` cannot be trained on `source` with these settings."""
        if int(self.batch_size) < world_size:
            raise InputError(
                t"{Setting('batch_size', self.batch_size)} is divided among the ranks, so it must "
                t"be at least {Setting('trainer.devices')} ({world_size} ranks)."
            )
        if self.model.layers[0].kernel and not isinstance(source.inputs, ConcatenatedArrays):
            raise InputError(
                "A convolution needs images or signals.",
                t"Use {Setting('data', 'arrays')} or {Setting('data', 'images')}, or "
                t"{Setting('model', 'mlp')}.",
                estimator_hint=t"Pass those as X, or set {Setting('model.hidden')} to integers.",
            )
        if self.likelihood:
            check_stack(meta_stack)
            if isinstance(source.inputs, DocumentInputs):
                raise InputError(
                    "The likelihood is not supported for text.", t"Remove {Setting('likelihood')}."
                )
        if source.targets:
            self.finetune.resolve().check_task(is_classification=bool(source.targets.classes))
            if self.finetune.probe and source.targets.labels:
                raise InputError(
                    t"{Setting('finetune.probe')} requires one label per sample.", "Disable it."
                )
        with torch.device("meta"):
            self.finetune.resolve().make_training_copy(Network(meta_stack, 1))
        uses_augmentation = self.finetune.shift or self.finetune.flip
        if uses_augmentation and len(source.inputs.shape) == len(meta_stack[0].input_shape) == 1:
            raise InputError(
                t"{Setting('finetune.shift')} and flip need images, or a convolutional model."
            )

    def can_batch(self, shape: Sequence[int]) -> bool:
        """Return whether a resolved spec can fine-tune batched members on samples of `shape`."""
        finetune = self.finetune
        uses_views = (finetune.augment or finetune.consistency) and len(shape) > 1
        return self.model.kind == "dense" and not (uses_views or finetune.shift or finetune.flip)

    def get_max_member_count(self, source: DataSource) -> int:
        """Return how many seeds of a resolved spec can train as one batched model, or 0.

        Batching is faster where the overhead of torch calls dominates the time of an update.
        """
        hardware = Hardware(self.trainer)
        if self.baseline or not hardware.allows_batching:
            return 0
        if isinstance(source.inputs, DocumentInputs):
            return 0
        if source.teacher or auto_settings.has_features(source):
            return 0
        if self.finetune.patience or not self.can_batch(source.inputs.shape):
            return 0
        meta_stack = self.model.build_on_meta_device(source.inputs.shape)
        if not all(map(_supports_members, self.expand_stages())):
            return 0
        is_cpu = hardware.device.type == "cpu"
        limits = _CPU_BATCHING_LIMITS if is_cpu else _ACCELERATOR_BATCHING_LIMITS
        if int(self.batch_size) * meta_stack.mac_count > limits.max_macs_per_batch:
            return 0
        max_count = min(
            limits.max_activation_count // (len(source) * meta_stack.max_width),
            limits.max_weight_count // meta_stack.mac_count,
        )
        # Under cross-validation, the members are the folds of a single seed.
        return min(max_count, 1) if self.split.folds else max_count

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as JSON types, with objective instances replaced by their names."""
        steps = [
            get_step_name(step) if isinstance(step, Objective) else step
            for step in self.schedule.steps
        ]
        serializable_spec = replace(self, schedule=replace(self.schedule, steps=steps), trainer={})
        settings = dataclasses.asdict(serializable_spec)
        del settings["recipe"]
        if overrides := self.recipe.get_overrides():
            settings["recipe"] = overrides
        return settings


def _supports_members(stage: StageSpec) -> bool:
    """Return the objective's `takes_members`, which a user's subclass does not inherit."""
    return vars(type(stage.objective)).get("takes_members", False)


def _replace_auto(value: Any, default: Any) -> Any:
    return default if isinstance(value, str) and value == "auto" else value
