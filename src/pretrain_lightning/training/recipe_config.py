"""The `recipe.*` settings, from which each `auto` is resolved.

The files in `conf/recipe/` hold the default and the description of every field.
"""

import dataclasses
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from pretrain_lightning.errors import (
    STRICT_CONFIG,
    InputError,
    make_unknown_choice_error,
    validate_config,
)
from pretrain_lightning.messages import Setting
from pretrain_lightning.objectives.optimizer import Fraction
from pretrain_lightning.presets import read_group

LayerSizes = Annotated[tuple[PositiveInt, ...], Field(min_length=1)]


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class SizingRecipe:
    """Schema of `conf/recipe/sizing.yaml`."""

    batch_size_factor: PositiveFloat
    min_batch_size: PositiveInt
    max_batch_size: PositiveInt
    max_module_batch_size: PositiveInt
    layer_count: PositiveInt
    width_factor: PositiveFloat
    max_width_per_input: PositiveFloat
    min_width: PositiveInt
    max_width: PositiveInt


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class BudgetRecipe:
    """Schema of `conf/recipe/budget.yaml`."""

    cpu_macs: PositiveFloat
    accelerator_macs: PositiveFloat
    layerwise_fraction: Annotated[float, Field(gt=0, lt=1)]
    min_pretraining_steps: PositiveInt
    max_pretraining_steps: PositiveInt
    max_pretraining_epochs: PositiveInt
    layerwise_steps: PositiveInt
    max_layerwise_epochs: PositiveInt
    finetune_steps: PositiveInt
    min_finetune_epochs: PositiveInt
    max_finetune_epochs: PositiveInt
    fold_step_factor: PositiveInt


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class FewLabelsRecipe:
    """Schema of `conf/recipe/few_labels.yaml`."""

    steps: PositiveInt
    min_batch_size: PositiveInt
    weight_decay: NonNegativeFloat
    input_dropout: Fraction
    dropout: Fraction
    virtual: NonNegativeFloat
    entropy: NonNegativeFloat


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class ViewsRecipe:
    """Schema of `conf/recipe/views.yaml`."""

    steps: PositiveInt
    batch_size: PositiveInt
    weight_decay: NonNegativeFloat
    dropout: Fraction
    consistency: NonNegativeFloat
    entropy: NonNegativeFloat


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class TableRecipe:
    """Schema of `conf/recipe/table.yaml`."""

    hidden: LayerSizes
    min_batch_size: PositiveInt
    layerwise_steps: PositiveInt
    columns_steps: PositiveInt
    max_columns_epochs: PositiveInt
    min_finetune_steps: NonNegativeInt
    min_finetune_batch_size: PositiveInt
    lr: PositiveFloat
    weight_decay: NonNegativeFloat
    dropout: Fraction
    swap: Fraction
    column_cost: NonNegativeFloat
    consistency: NonNegativeFloat


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class FeaturesRecipe:
    """Schema of `conf/recipe/features.yaml`."""

    hidden: LayerSizes
    student_channels: LayerSizes
    layerwise_steps: PositiveInt
    steps: PositiveInt
    epochs: PositiveInt
    batch_size: PositiveInt
    large_batch_size: PositiveInt
    lr: PositiveFloat
    weight_decay: NonNegativeFloat
    input_dropout: Fraction
    dropout: Fraction
    pseudo_labels: NonNegativeFloat


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class BlendRecipe:
    """Schema of `conf/recipe/blend.yaml`."""

    min_labels: PositiveInt
    values_per_sample: PositiveInt
    min_epochs: PositiveInt
    max_epochs: PositiveInt
    batch_size: PositiveInt
    lr: PositiveFloat
    weight_decay: NonNegativeFloat
    dropout: Fraction


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class Recipe:
    """One section for each file in `conf/recipe/`."""

    sizing: SizingRecipe
    budget: BudgetRecipe
    few_labels: FewLabelsRecipe
    views: ViewsRecipe
    table: TableRecipe
    features: FeaturesRecipe
    blend: BlendRecipe

    def get_overrides(self) -> dict[str, dict[str, Any]]:
        """Return the values that differ from `conf/recipe/`, by section and key, as JSON types."""
        overrides: dict[str, dict[str, Any]] = {}
        for section_name, section in vars(self).items():
            default_section = getattr(load_default_recipe(), section_name)
            for key, value in vars(section).items():
                if value != getattr(default_section, key):
                    json_value = list(value) if isinstance(value, tuple) else value
                    overrides.setdefault(section_name, {})[key] = json_value
        return overrides


def load_recipe(overrides: object) -> Recipe:
    """Return the defaults of `conf/recipe/` with `overrides`, a mapping by section and key.

    If `overrides` is a `Recipe`, return it unchanged.
    """
    if isinstance(overrides, Recipe):
        return overrides
    is_nested_mapping = isinstance(overrides, Mapping) and all(
        isinstance(section, Mapping) for section in overrides.values()
    )
    if not is_nested_mapping:
        raise InputError(
            t"{Setting('recipe', overrides)} is invalid.",
            t"Set {Setting('recipe.SECTION.KEY', 'VALUE')}, such as "
            t"{Setting('recipe.table.columns_steps', 1600)}.",
        )
    assert isinstance(overrides, Mapping)
    defaults = read_group("recipe")
    for section_name in overrides.keys() - defaults.keys():
        raise make_unknown_choice_error("setting", f"recipe.{section_name}", defaults)
    sections: dict[str, Any] = {}
    for field in dataclasses.fields(Recipe):
        values = {**defaults[field.name], **overrides.get(field.name, {})}
        section_class: Any = field.type
        sections[field.name] = validate_config(section_class, values, f"recipe.{field.name}")
    return Recipe(**sections)


@cache
def load_default_recipe() -> Recipe:
    return load_recipe({})
