"""Conversion of a `Spec` to the flat settings that identify a run within a study."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from pretrain_lightning.files import fingerprint_value
from pretrain_lightning.model.module import fingerprint_module_source
from pretrain_lightning.training.hardware import Hardware
from pretrain_lightning.training.model_spec import ModelSpec
from pretrain_lightning.training.schedule import get_objective_class
from pretrain_lightning.training.spec import Spec


def flatten_spec(spec: Spec) -> dict[str, Any]:
    """Return the resolved `spec` with dotted keys, omitting the seed and unused settings."""
    settings = _flatten_section("data", spec.split)
    if spec.baseline:
        return settings | {"schedule.baseline": spec.baseline, "model.visible": spec.model.visible}
    finetune = {"probe": True} if spec.finetune.probe else spec.finetune
    settings |= {
        **_flatten_section("model", _get_model_settings(spec.model)),
        "batch_size": spec.batch_size,
        "precision": spec.precision,
        **_flatten_section("trainer", Hardware(spec.trainer).identity),
        **_flatten_section("likelihood", spec.likelihood or {}),
        **_flatten_section("finetune", finetune if spec.has_finetuning else {}),
        **_flatten_section("schedule", spec.to_dict()["schedule"] if spec.schedule.steps else {}),
    }
    for name, preset in spec.objectives.items():
        settings |= _flatten_section(f"objective.{name}", _get_objective_settings(name, preset))
    for name, overrides in spec.recipe.get_overrides().items():
        settings |= _flatten_section(f"recipe.{name}", overrides)
    return settings


def _flatten_section(prefix: str, section: Any) -> dict[str, Any]:
    values = section if isinstance(section, Mapping) else dataclasses.asdict(section)
    return {f"{prefix}.{key}": value for key, value in values.items() if value is not None}


def _get_model_settings(model: ModelSpec) -> Any:
    if not model.module:
        return model
    source_fingerprint = fingerprint_module_source(model.module["_target_"])
    return {**model.module, "visible": model.visible, "code": source_fingerprint}


def _get_objective_settings(name: str, preset: Mapping[str, Any]) -> dict[str, Any]:
    """Return `preset` merged over the scalar defaults of the objective `name`.

    A user-defined objective also has a source fingerprint, so editing it creates a new run.
    """
    objective_class = get_objective_class(name, {name: preset})
    settings = {
        key: value
        for key, value in objective_class.get_default_settings().items()
        if isinstance(value, bool | int | float | str)
    }
    if not objective_class.is_built_in():
        settings["code"] = fingerprint_value(inspect.getsource(objective_class))[:10]
    return settings | dict(preset)
