"""Validation of the run named by `init_from`, and inheritance of its settings."""

from dataclasses import replace
from typing import Any

from pretrain_lightning.data.features.backbone import Backbone
from pretrain_lightning.data.features.source import FeatureInputs
from pretrain_lightning.data.source import DataSource
from pretrain_lightning.errors import InputError
from pretrain_lightning.messages import Message, Setting
from pretrain_lightning.study.runs import Result, RunDirectory
from pretrain_lightning.training.schedule import Schedule
from pretrain_lightning.training.spec import Spec
from pretrain_lightning.weights import PRETRAINED_FILE, read_weights

_DEFAULT_SCHEDULE = "auto"


def inherit_parent_settings(spec: Spec, source: DataSource, parent: RunDirectory) -> Spec:
    """Return `spec` with the architecture and split of `parent`, and without pretraining steps.

    Reusing the split keeps the parent's training samples out of the validation and test sets.

    Raises:
        InputError: `parent` is incompatible with `spec` or `source`.
    """
    result = parent.read_result()
    if reason := _describe_incompatibility(spec, source, parent, result):
        raise InputError(t"{Setting('init_from', parent.path)} {reason}")
    parent_settings = {"data.split_seed": result.seed, "data.folds": 0, **result.settings}

    def inherit_section(section: str, section_spec: Any, keys: tuple[str, ...]) -> Any:
        parent_values = {}
        for key in keys:
            parent_values[key] = parent_settings[f"{section}.{key}"]
            if getattr(section_spec, key) not in ("auto", "dense", None, parent_values[key]):
                setting = Setting(f"{section}.{key}", parent_values[key])
                raise InputError(
                    t"{Setting('init_from', parent.path)} has {setting}.",
                    t"Set {setting}, or omit it.",
                )
        return replace(section_spec, **parent_values)

    return replace(
        spec,
        schedule=Schedule(steps=[]),
        model=inherit_section("model", spec.model, ("hidden", "activation", "visible")),
        split=inherit_section(
            "data", spec.split, ("split_seed", "val_fraction", "test_fraction", "folds")
        ),
    )


def _describe_incompatibility(
    spec: Spec, source: DataSource, parent: RunDirectory, result: Result
) -> str | None:
    """Return why `parent`, whose result is `result`, cannot initialise this run, or None."""
    if "schedule.steps" not in result.settings:
        return "was not pretrained. Specify a pretrained run."
    if "model._target_" in result.settings:
        return Message(t"has {Setting('model', 'module')}, whose weights no other run can use.")
    if result.updated_from:
        return "was updated, possibly on test samples. Specify the original run."
    if spec.schedule.name not in (_DEFAULT_SCHEDULE, result.schedule):
        return Message("determines the schedule.", t"Remove {Setting('schedule')}.")
    if result.settings["data.content"] != source.digest:
        return (
            f"was pretrained on other data ({result.data}). "
            "Use the data settings in its config.yaml."
        )
    if mismatch := _describe_backbone_mismatch(source, parent):
        return mismatch
    if result.format == 1 and source.first_duplicate_indices is not None:
        return "had duplicates of its test samples in its training set. Pretrain again."
    return None


def _describe_backbone_mismatch(source: DataSource, parent: RunDirectory) -> str | None:
    """Return why the layers of `parent` do not fit the backbone of `source`, or None if they do."""
    record = read_weights(parent.path / PRETRAINED_FILE)[1]["inputs"].get("backbone")
    expected = Backbone.model_validate(record) if record else None
    actual = source.inputs.backbone if isinstance(source.inputs, FeatureInputs) else None
    if expected is None:
        return (
            Message("has no backbone.", t"Set {Setting('backbone', 'none')}.") if actual else None
        )
    if actual and (actual.identity == expected.identity or actual.has_same_features(expected)):
        return None
    if actual and expected.pooling != "checkpoint" and actual.name == expected.name:
        return (
            f"was pretrained on other features than {actual.display_name} now computes. "
            "Pretrain again."
        )
    prefix_text = "" if expected.prefix is None else f" with text_prefix={expected.prefix!r}"
    backbone_name = expected.folder or expected.display_name
    return f"has the backbone {backbone_name}{prefix_text}. Use the same backbone."
