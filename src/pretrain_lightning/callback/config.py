"""Validated arguments of `pretrain` and `PretrainCallback`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from pydantic import InstanceOf, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import nn

from pretrain_lightning.data.batches.pytree import find_leaves
from pretrain_lightning.data.rows import Rows
from pretrain_lightning.errors import STRICT_CONFIG, InputError, validate_config
from pretrain_lightning.objectives import Objective
from pretrain_lightning.semisupervised.base import Term
from pretrain_lightning.tracing.encoder import TracedEncoder
from pretrain_lightning.training.pipeline import Pipeline
from pretrain_lightning.training.plan import Plan, PretrainSpec
from pretrain_lightning.training.schedule import (
    DISTILLATION,
    SELF_TRAINING,
    ScheduleStep,
    make_schedule,
)


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class CallbackConfig(PretrainSpec):
    """Settings of `pretrain` and `PretrainCallback`. The field names are part of the cache key."""

    max_batches: PositiveInt | None
    teacher: str | None = None
    max_time: PositiveFloat | None = None
    terms: Sequence[InstanceOf[Term]] = ()
    is_auto: bool
    """Whether `schedule` was "auto" before it was resolved."""
    is_literal: bool
    """Whether `schedule` runs without additional stages, as a list or a classic stack does."""

    @classmethod
    def from_arguments(
        cls, schedule: str | Sequence[ScheduleStep], epochs: Any, order: str, **fields: Any
    ) -> CallbackConfig:
        """Resolve `schedule`, `epochs` and `order` to a schedule, and validate it with `fields`."""
        if not isinstance(schedule, Sequence | Mapping | Objective):
            raise InputError(
                f"schedule= must be a name or a list of steps, not a {type(schedule).__name__}. "
                "Pass unlabelled samples as data=."
            )
        parsed_schedule = make_schedule(schedule, epochs=epochs, order=order)
        allows_extra_stages = isinstance(schedule, str) and (
            parsed_schedule.resolve_auto().is_lettered or schedule == SELF_TRAINING
        )
        is_literal = not allows_extra_stages
        is_auto = parsed_schedule.is_auto
        teacher = fields.get("teacher")
        if is_auto and teacher:
            resolved_schedule = replace(parsed_schedule, steps=[DISTILLATION])
        else:
            resolved_schedule = parsed_schedule.resolve_auto()
        if teacher and is_literal and DISTILLATION not in resolved_schedule.name:
            raise InputError(
                f"teacher={teacher} is unused, since schedule= has no {DISTILLATION} step. "
                "Remove schedule= or teacher=."
            )
        return validate_config(
            cls,
            {"schedule": resolved_schedule, "is_auto": is_auto, "is_literal": is_literal, **fields},
        )

    @property
    def final_stage_epochs(self) -> int | str:
        """Number of epochs, or "auto", of a stage that follows the schedule's steps."""
        epochs = self.schedule.epochs
        return epochs[-1] if isinstance(epochs, list) else epochs

    def serialize_settings(self) -> str:
        """Return all settings for the cache key, including those of objective instances."""
        steps = [
            _get_module_settings(step) if isinstance(step, Objective) else step
            for step in self.schedule.steps
        ]
        schedule = {**vars(self.schedule), "steps": steps}
        terms = [[_get_module_settings(module) for module in term.modules()] for term in self.terms]
        settings = [{**vars(self), "schedule": schedule, "terms": terms}]
        return repr(find_leaves(settings, int | float | str))

    def make_plan(self, encoder: TracedEncoder, teacher_features: Rows | None = None) -> Plan:
        options: Any = {"max_batches": self.max_batches, "teacher": teacher_features}
        return Plan(self, encoder, add_final_stage=not self.is_literal, **options)

    def make_pipeline(
        self, device: torch.device, batch_size: int, **trainer_arguments: Any
    ) -> Pipeline:
        devices = [device.index or 0] if device.type == "cuda" else 1
        return Pipeline(
            batch_size=batch_size,
            precision=self.precision,
            seed=self.seed,
            trainer={"accelerator": device.type, "devices": devices, **trainer_arguments},
        )


def _get_module_settings(module: nn.Module) -> list[Any]:
    """Return the class, the attributes and the code of any `loss` method, for the cache key."""
    settings: list[Any] = [type(module).__qualname__, vars(module)]
    if isinstance(module, Objective | Term):
        code = type(module).loss.__code__
        settings += [code.co_code.hex(), code.co_names, code.co_consts]
    return settings
