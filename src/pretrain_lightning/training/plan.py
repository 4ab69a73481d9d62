"""The pretraining stages of a spec on an encoder, with their step budgets."""

from collections.abc import Iterator, Sequence
from dataclasses import field, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass

from pretrain_lightning.data.batches.inputs import count_stream_batches
from pretrain_lightning.data.rows import Rows, count_batches
from pretrain_lightning.errors import STRICT_CONFIG, InputError, NothingToPretrainError, format_list
from pretrain_lightning.nn.matmul import Precision
from pretrain_lightning.objectives.base import Scope
from pretrain_lightning.objectives.distillation import DistillationBatch
from pretrain_lightning.presets import read_group
from pretrain_lightning.training.budget import ComputeBudget, StageLength
from pretrain_lightning.training.encoder import Encoder
from pretrain_lightning.training.recipe_config import Recipe, load_default_recipe, load_recipe
from pretrain_lightning.training.schedule import (
    Schedule,
    ScheduleStep,
    StageSpec,
    get_step_class,
    get_step_name,
)
from pretrain_lightning.training.sizing import choose_module_batch_size

if TYPE_CHECKING:  # The pipeline imports Lightning, which resolving a spec does not need.
    from pretrain_lightning.training.pipeline import Pipeline

DEFAULT_ENCODER_STEP = "denoising"


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class PretrainSpec:
    """The settings of pretraining."""

    seed: NonNegativeInt = 0
    batch_size: PositiveInt | Literal["auto"] = "auto"
    precision: Precision = "auto"
    schedule: Schedule = field(default_factory=Schedule)
    objectives: dict[str, dict[str, Any]] = field(default_factory=lambda: read_group("objective"))
    """Objective presets, by the name that `schedule.steps` uses."""
    recipe: Annotated[Recipe, BeforeValidator(load_recipe)] = field(
        default_factory=load_default_recipe
    )
    """Constants from which `auto` is resolved. A mapping holds overrides, by section and key."""


class StageGroup(NamedTuple):
    """The stages of adjacent tied blocks, or a single stage that trains any blocks jointly."""

    blocks: range
    stages: list[StageSpec]
    is_tied: bool
    batch_count: int
    """Number of batches per epoch."""


class Plan:
    """Stage groups in execution order: layer-wise stages, then stages on the entire encoder.

    Args:
        spec: The schedule and its settings.
        encoder: The network to pretrain, with its inputs.
        add_final_stage: Whether to add a joint final stage even if all blocks are tied.
        max_batches: Number of batches per epoch, for a stream of unknown length.
        teacher: The teacher's features for `encoder.inputs`, in order. Required by `distillation`.
    """

    def __init__(
        self,
        spec: PretrainSpec,
        encoder: Encoder,
        *,
        add_final_stage: bool = False,
        max_batches: int | None = None,
        teacher: Rows | None = None,
    ) -> None:
        self._teacher_features = teacher
        self.spec = spec
        self.encoder = encoder
        inputs = encoder.inputs
        self._budget = ComputeBudget(spec.recipe, encoder.device.type)
        if isinstance(inputs, Rows):
            default_batch_size = choose_module_batch_size(spec.recipe.sizing, len(inputs))
            self.batch_size = default_batch_size if spec.batch_size == "auto" else spec.batch_size
            self._batch_count = count_batches(len(inputs), self.batch_size)
        else:
            self.batch_size = len(inputs.get_example_batch()[0])
            self._batch_count = count_stream_batches(inputs, max_batches)
        self._all_blocks = range(len(encoder.is_tied))
        steps = spec.schedule.steps
        self._presets = {**read_group("objective"), **spec.objectives}
        layerwise_step_count = sum(not self._trains_entire_encoder(step) for step in steps)
        self.groups = self._make_groups(layerwise_step_count, add_final_stage)
        self.skipped_message = self._format_skipped_steps(steps[:layerwise_step_count])
        """Message that names the steps that cannot apply to some blocks, or None."""

    @property
    def stage_macs(self) -> dict[str, float]:
        """Multiply-adds of each stage by title, to estimate the remaining time."""
        return {
            stage.title: (5 if group.is_tied else 6)
            * stage.epochs
            * group.batch_count
            * self.batch_size
            * self.encoder.count_macs(self._get_stage_blocks(group, stage))
            for group in self.groups
            for stage in group.stages
        }

    def format_summary(self) -> list[str]:
        """Return one line per trained layer or stack, followed by `skipped` if it is set."""
        lines = []
        for group in self.groups:
            for title, stages in groupby(group.stages, lambda stage: stage.title.partition("/")[0]):
                layer_stages = list(stages)
                names = ", then ".join(stage.name for stage in layer_stages)
                blocks = self._get_stage_blocks(group, layer_stages[0])
                lines.append(f"{title}: {names} for {self.encoder.format_blocks(blocks)}")
        if self.skipped_message:
            lines.append(self.skipped_message)
        return lines

    @property
    def stage_steps(self) -> dict[str, int]:
        """Number of optimiser updates of each stage, by title."""
        return {
            stage.title: stage.epochs * group.batch_count
            for group in self.groups
            for stage in group.stages
        }

    def scale_steps(self, fraction: float) -> None:
        """Reduce every stage to `fraction` of its updates, with a minimum of one."""
        for index, group in enumerate(self.groups):
            lengths = [StageLength(stage.epochs, group.batch_count) for stage in group.stages]
            stages = [
                replace(stage, epochs=length.scale(fraction).epochs)
                for stage, length in zip(group.stages, lengths, strict=True)
            ]
            batch_count = max(lengths).scale(fraction).batches_per_epoch
            self.groups[index] = group._replace(stages=stages, batch_count=batch_count)

    def run_stages(self, pipeline: Pipeline) -> None:
        for group in self.groups:
            self.run_group(group, pipeline)

    def run_group(
        self, group: StageGroup, pipeline: Pipeline, checkpoint: Path | None = None
    ) -> None:
        """Run the stages of `group`, and append their records to `pipeline.history`.

        Args:
            group: An element of `groups`.
            pipeline: Runs the stages.
            checkpoint: Path from which `group` resumes. If it is set, `pipeline.history` must
                contain no record of another group.
        """
        is_truncated = group.batch_count < self._batch_count
        limits = {"limit_train_batches": group.batch_count} if is_truncated else {}
        # The copy is shallow, so it appends to the same `history` list.
        pipeline = replace(pipeline, trainer={**limits, **pipeline.trainer})
        if not group.is_tied:
            (stage,) = group.stages
            if pipeline.precision == "auto":
                pipeline.precision = "float32"
            with self.encoder.open_module(group.blocks) as (module, inputs):
                pipeline = pipeline.with_checkpoint(checkpoint, module)
                pipeline.pretrain_module(module, self._add_teacher_features(inputs, stage), stage)
            return
        with self.encoder.open_tied_blocks(group.blocks, is_last=group is self.groups[-1]) as (
            stack,
            inputs,
        ):
            if is_truncated and isinstance(inputs, Rows):
                inputs = inputs.take_every(self._batch_count // group.batch_count)
            pipeline = pipeline.with_checkpoint(checkpoint, stack)
            pipeline.pretrain_stack(stack, inputs, group.stages, self.encoder.validation)

    def _add_teacher_features(self, inputs: Any, stage: StageSpec) -> Any:
        """Return `inputs`, paired with the teacher's features if the objective needs them."""
        if not stage.objective.get_requirements().needs_teacher:
            return inputs
        assert self._teacher_features is not None
        features = self._teacher_features.cache_in_memory()

        def read_batch(indices: Any) -> Any:
            return DistillationBatch(inputs.read(indices), features.read(indices))

        return replace(inputs, read=read_batch)

    def _trains_entire_encoder(self, step: ScheduleStep) -> bool:
        scope = get_step_class(step, self._presets).get_requirements().scope
        if scope is Scope.STACK_OR_ENCODER:
            return not all(self.encoder.is_tied)
        return scope is Scope.ENCODER

    def _make_groups(self, layerwise_step_count: int, add_final_stage: bool) -> list[StageGroup]:
        """Divide the budget between the layer-wise steps and the final, joint steps."""
        step_count = len(self.spec.schedule.steps)
        final_step_indices = list(range(layerwise_step_count, step_count))
        needs_final_stage = len(self._all_blocks) > 1 and (
            add_final_stage or not all(self.encoder.is_tied)
        )
        if step_count and not final_step_indices and needs_final_stage:
            final_step_indices = [step_count]
        groups: list[StageGroup] = []
        layerwise_fraction = 0.0
        if layerwise_step_count:
            config = self.spec.recipe.budget
            layerwise_fraction = config.layerwise_fraction if final_step_indices else 1.0
            groups += self._make_layerwise_groups(layerwise_step_count, layerwise_fraction)
        for step_index in final_step_indices:
            fraction = (1 - layerwise_fraction) / len(final_step_indices)
            groups.append(self._make_joint_group(self._all_blocks, step_index, fraction))
        return groups

    def _make_layerwise_groups(self, step_count: int, fraction: float) -> Iterator[StageGroup]:
        """Yield a group for each range of adjacent tied blocks, and for each untied block."""
        for is_tied, adjacent_blocks in groupby(self._all_blocks, self.encoder.is_tied.__getitem__):
            indices = list(adjacent_blocks)
            if not is_tied:
                block_fraction = fraction / len(self._all_blocks)
                for index in indices:
                    yield self._make_joint_group(range(index, index + 1), None, block_fraction)
                continue
            macs_per_sample = self.encoder.count_macs(self._all_blocks) * step_count
            epochs, batch_count = self._size_stage(fraction, macs_per_sample)
            epochs = min(epochs, self._budget.count_layerwise_epochs(self._batch_count))
            stages = self.spec.schedule.expand_stages(
                len(indices), epochs, self._presets, range(step_count)
            )
            yield StageGroup(
                blocks=range(indices[0], indices[-1] + 1),
                stages=[replace(stage, block_offset=indices[0]) for stage in stages],
                is_tied=True,
                batch_count=batch_count,
            )

    def _make_joint_group(
        self, blocks: range, step_index: int | None, fraction: float
    ) -> StageGroup:
        """Return a group with one stage that trains `blocks` with `fraction` of the budget.

        The objective is `DEFAULT_ENCODER_STEP` if `step_index` is None or past the last step.
        """
        schedule = self.spec.schedule
        schedule_index = step_index or 0
        if step_index is None or step_index == len(schedule.steps):
            step_epochs = schedule.epochs
            last_epochs = step_epochs[-1] if isinstance(step_epochs, list) else step_epochs
            schedule = Schedule(steps=[DEFAULT_ENCODER_STEP], epochs=last_epochs)
            schedule_index = 0
        objective_class = get_step_class(schedule.steps[schedule_index], self._presets)
        requirements = objective_class.get_requirements()
        macs_per_sample = requirements.forward_pass_count * self.encoder.count_macs(blocks)
        epochs, batch_count = self._size_stage(fraction, macs_per_sample)
        (stage,) = schedule.expand_stages(1, epochs, self._presets, [schedule_index])
        if requirements.needs_views:
            if not any(modality.has_views for modality in self.encoder.modalities):
                raise NothingToPretrainError(
                    "its inputs are constant, or are integers that are not embedding indices"
                )
            stage.objective.bind_modalities(
                self.encoder.modalities, is_batch_independent=self.encoder.is_batch_independent
            )
        if requirements.needs_teacher and self._teacher_features is None:
            raise InputError("The step distillation needs teacher=. Set it, or remove the step.")
        depth = blocks.start if step_index is None else None
        stage = replace(stage, depth=depth, step=step_index or 0)
        return StageGroup(blocks, [stage], is_tied=False, batch_count=batch_count)

    def _size_stage(self, fraction: float, macs_per_sample: float) -> StageLength:
        """Return the length that takes `fraction` of the budget.

        Explicit `schedule.epochs` replace the returned epochs, and each is a full pass.
        """
        if self.spec.schedule.epochs != "auto":
            return StageLength(1, self._batch_count)
        return self._budget.size_pretraining_stage(
            fraction, macs_per_sample, self.batch_size, self._batch_count
        )

    def _get_stage_blocks(self, group: StageGroup, stage: StageSpec) -> range:
        if stage.depth is None:
            return group.blocks
        index = stage.block_offset + stage.depth
        return range(index, index + 1)

    def _format_skipped_steps(self, layerwise_steps: Sequence[Any]) -> str | None:
        untied_names = dict.fromkeys(
            self.encoder.format_blocks(range(index, index + 1))
            for index in self._all_blocks
            if not self.encoder.is_tied[index]
        )
        if not (layerwise_steps and untied_names):
            return None
        step_names = format_list(map(get_step_name, layerwise_steps))
        return (
            f"{step_names} cannot apply to {format_list(untied_names, 1)}, for lack of a tied "
            f"layer; {DEFAULT_ENCODER_STEP} is used there instead"
        )
