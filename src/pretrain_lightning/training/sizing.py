"""Automatic batch sizes and layer widths, as functions of the sample count."""

import math

from pretrain_lightning.training.recipe_config import SizingRecipe


def choose_batch_size(recipe: SizingRecipe, sample_count: int) -> int:
    batch_size = math.sqrt(sample_count) * recipe.batch_size_factor
    return _round_to_power_of_two(batch_size, recipe.min_batch_size, recipe.max_batch_size)


def choose_module_batch_size(recipe: SizingRecipe, sample_count: int) -> int:
    """Return the batch size at which a user's module is pretrained."""
    batch_size = 2 * choose_batch_size(recipe, sample_count)
    return min(batch_size, recipe.max_module_batch_size, sample_count)


def choose_hidden_sizes(recipe: SizingRecipe, sample_count: int, input_count: int) -> list[int]:
    """Return the width of each dense layer, for samples of `input_count` values."""
    width = min(
        recipe.width_factor * math.sqrt(sample_count), recipe.max_width_per_input * input_count
    )
    return [_round_to_power_of_two(width, recipe.min_width, recipe.max_width)] * recipe.layer_count


def _round_to_power_of_two(value: float, minimum: int, maximum: int) -> int:
    return max(minimum, min(2 ** round(math.log2(value)), maximum))
