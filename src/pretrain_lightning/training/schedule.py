"""Schedules of objectives, and their expansion to a list of (layer, objective, epochs) stages."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from pkgutil import resolve_name
from typing import Any, Literal

from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from pretrain_lightning.errors import (
    STRICT_CONFIG,
    InputError,
    make_unknown_choice_error,
    validate_config,
)
from pretrain_lightning.messages import Setting
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.objectives import JointObjective, Objective
from pretrain_lightning.objectives.base import Scope
from pretrain_lightning.presets import read_group

Order = Literal["layer", "pass"]
ScheduleStep = str | Mapping[str, Any] | Objective
"""A preset name, an objective, or a mapping of `name` and settings (lists are per layer)."""
Presets = Mapping[str, Mapping[str, Any]]

SELF_TRAINING = "self_training"
DISTILLATION = "distillation"

_STEP_LETTERS = {"rbm": "d", "dae": "s"}  # d as in DBN, s as in SDA


@dataclasses.dataclass(frozen=True)
class StageSpec:
    """The layer, the objective and the length of one pretraining stage."""

    depth: int | None
    """Zero-based index of the trained layer, or None for the entire stack."""
    step: int | None
    """Zero-based index into `Schedule.steps`, or None for a stage whose title is `name`."""
    name: str
    objective: Objective
    epochs: int
    block_offset: int = 0
    """Number of blocks of a user's network that precede the stack."""

    @property
    def title(self) -> str:
        """The name of the stage in logs and records, such as `layer1/step2-dae`."""
        prefix = "stack" if self.depth is None else f"layer{self.block_offset + self.depth + 1}"
        return self.name if self.step is None else f"{prefix}/step{self.step + 1}-{self.name}"


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class Schedule:
    """The `schedule.*` settings."""

    steps: Sequence[Any] = ("rbm", "dae")
    epochs: PositiveInt | list[PositiveInt] | Literal["auto"] = "auto"
    """Number of epochs per step and layer. A list has one value per step."""
    order: Order = "layer"
    """Loop order: `layer` runs all steps on each layer; `pass` runs each step on all layers."""
    title: str | None = None
    """Name of a schedule preset. `name` returns it while `steps` equals that preset's steps."""
    for_tables: bool = False
    """Whether the last step is an automatically added `columns`, which `name` omits."""

    @property
    def name(self) -> str:
        """The preset's title, one letter per step, or the step names joined by `+`."""
        preset_steps = read_group("schedule").get(self.title or "", {}).get("steps")
        if self.title and preset_steps == list(self.steps):
            return self.title
        names = [get_step_name(step) for step in self.steps]
        names = names[:-1] if self.for_tables else names
        if all(name in _STEP_LETTERS for name in names):
            return "".join(_STEP_LETTERS[name] for name in names) or "none"
        return "+".join(names)

    @property
    def is_lettered(self) -> bool:
        """Whether `name` consists of `d` and `s`. Only such a schedule may gain a final step."""
        return not self.title and set(self.name) <= set(_STEP_LETTERS.values())

    @property
    def is_auto(self) -> bool:
        return list(self.steps) == ["auto"]

    def resolve_auto(self) -> Schedule:
        """Return this schedule, with the steps `rbm` and `dae` if its steps are `auto`."""
        return dataclasses.replace(self, steps=list(_STEP_LETTERS)) if self.is_auto else self

    def expand_stages(
        self,
        layer_count: int,
        auto_epochs: int,
        presets: Presets | None = None,
        step_indices: Sequence[int] | None = None,
    ) -> list[StageSpec]:
        """Return the stages in execution order, each with a new objective instance.

        Args:
            layer_count: Number of layers in the stack.
            auto_epochs: Epochs per stage if `epochs` is `auto`.
            presets: Objective presets by name. The default is `conf/objective/`.
            step_indices: Indices of the steps to expand. The default is all steps.
        """
        presets = read_group("objective") if presets is None else presets
        epochs = auto_epochs if self.epochs == "auto" else self.epochs
        scopes = [get_step_class(step, presets).get_requirements().scope for step in self.steps]
        stages = []
        for index in range(len(scopes)) if step_indices is None else step_indices:
            step = self.steps[index]
            is_joint = scopes[index] is not Scope.LAYER
            name = get_step_name(step)
            step_epochs = _select_value(epochs, index, len(self.steps), "schedule.epochs", "step")
            depths: Sequence[int | None] = [None] if is_joint else range(layer_count)
            for depth in depths:
                objective, layer_epochs = _build_objective(step, depth or 0, len(depths), presets)
                stages.append(StageSpec(depth, index, name, objective, layer_epochs or step_epochs))
        self._validate_step_order(scopes)
        if self.order == "layer":
            stages.sort(key=lambda stage: layer_count if stage.depth is None else stage.depth)
        return stages

    def _validate_step_order(self, scopes: Sequence[Scope]) -> None:
        for index, scope in enumerate(scopes[:-1]):
            # `Scope.ENCODER` objectives preserve the stack's structure, so they can be chained.
            is_encoder_chain = set(scopes[index:]) == {Scope.ENCODER}
            if scope is not Scope.LAYER and not is_encoder_chain:
                name = get_step_name(self.steps[index])
                raise InputError(
                    f"The step {name} trains the entire stack, so it must be the last step."
                )


def prepare_stack(stack: Stack, stages: Sequence[StageSpec]) -> None:
    """Let each joint objective in `stages` validate `stack`, and configure its layers."""
    for stage in stages:
        if isinstance(stage.objective, JointObjective):
            stage.objective.prepare_stack(stack)


def make_schedule(schedule: str | Sequence[ScheduleStep], **settings: Any) -> Schedule:
    """Return the schedule for a preset name, one step or a list of steps, with `settings` set."""
    if isinstance(schedule, str):
        presets = {
            name: preset
            for name, preset in read_group("schedule").items()
            if "baseline" not in preset
        }
        if schedule not in presets:
            raise make_unknown_choice_error("schedule", schedule, presets)
        return validate_config(Schedule, presets[schedule] | settings)
    steps = list(schedule) if isinstance(schedule, Sequence) else [schedule]
    return validate_config(Schedule, {"steps": steps, **settings})


def get_step_name(step: ScheduleStep) -> str:
    """Return the preset name of `step`, or the lower-case class name of an objective instance."""
    if isinstance(step, Objective):
        return type(step).__name__.lower()
    name = step.get("name") if isinstance(step, Mapping) else step
    if not isinstance(name, str):
        raise InputError(
            f"{step!r} is not a step. Pass a name such as rbm, a mapping such as "
            "{name: dae, noise: 0.3}, or an instance of a subclass of Objective."
        )
    return name


def get_step_class(step: ScheduleStep, presets: Presets) -> type[Objective]:
    if isinstance(step, Objective):
        return type(step)
    return get_objective_class(get_step_name(step), presets)


def get_objective_class(name: str, presets: Presets) -> type[Objective]:
    """Import the `_target_` of `presets[name]`. Raise InputError unless it is an `Objective`."""
    if name not in presets:
        raise make_unknown_choice_error("objective", name, presets)
    target = presets[name].get("_target_")
    try:
        objective_class = resolve_name(str(target))
    except (ImportError, AttributeError, ValueError) as error:
        setting = Setting(f"objective.{name}._target_", target)
        raise InputError(t"{setting} cannot be imported: {error}") from None
    if not (isinstance(objective_class, type) and issubclass(objective_class, Objective)):
        raise InputError(
            t"{Setting(f'objective.{name}._target_', target)} must be a subclass of "
            t"pretrain_lightning.Objective."
        )
    return objective_class


@dataclass(config=STRICT_CONFIG)
class _EpochsOverride:
    epochs: PositiveInt | None


def _build_objective(
    step: ScheduleStep, depth: int, layer_count: int, presets: Presets
) -> tuple[Objective, int | None]:
    """Return a new objective for the layer at `depth`, and the step's `epochs` setting, if any."""
    if isinstance(step, Objective):
        return copy.deepcopy(step), None
    name = get_step_name(step)
    objective_class = get_objective_class(name, presets)
    section = f"objective.{name}"
    step_settings = {**presets[name], **(step if isinstance(step, Mapping) else {})}
    settings = {
        key: _select_value(value, depth, layer_count, f"{section}.{key}", "layer")
        for key, value in step_settings.items()
        if key not in ("name", "_target_")
    }
    valid_keys = ["epochs", *objective_class.get_default_settings()]
    for key in settings.keys() - set(valid_keys):
        raise make_unknown_choice_error("setting", Setting(f"{section}.{key}"), valid_keys)
    override = validate_config(_EpochsOverride, {"epochs": settings.pop("epochs", None)}, section)
    return validate_config(objective_class, settings, section), override.epochs


def _select_value(value: Any, index: int, expected_length: int, key: str, unit: str) -> Any:
    """Return a scalar `value`, or element `index` of a list that has one element per `unit`."""
    if isinstance(value, str) or not isinstance(value, Sequence):
        return value
    if len(value) != expected_length:
        raise InputError(
            t"{Setting(key)} has {len(value)} values.",
            f"Pass one, or one per {unit} ({expected_length}).",
        )
    return value[index]
