"""The `recipe.*` settings, and the step counts that `ComputeBudget` derives from them."""

import math

import pytest
from cli_helpers import get_train_error, read_result, train_new_run

from pretrain_lightning.errors import InputError, validate_config
from pretrain_lightning.training.budget import ComputeBudget, StageLength, TimeBudget
from pretrain_lightning.training.recipe_config import load_default_recipe, load_recipe
from pretrain_lightning.training.spec import Spec


def test_override_changes_the_resolved_setting_and_is_recorded():
    run = train_new_run(
        "batch_size=auto", "recipe.sizing.max_batch_size=16", "recipe.sizing.min_width=64"
    )
    settings = read_result(run)["settings"]
    assert settings["batch_size"] == 16  # The default for the digits is 32.
    assert [key for key in settings if key.startswith("recipe")] == ["recipe.sizing.max_batch_size"]


def test_command_suggests_correction_for_misspelt_key():
    assert "Did you mean 'columns_steps'" in get_train_error("recipe.table.column_steps=1")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        pytest.param({"tables": {"lr": 1}}, "Did you mean 'table'", id="unknown section"),
        pytest.param({"table": {"lr": -1}}, "recipe.table.lr=-1", id="out of range"),
        pytest.param({"table": 3}, "recipe.SECTION.KEY", id="section is a scalar"),
        pytest.param("table", "recipe.SECTION.KEY", id="recipe is a scalar"),
    ],
)
def test_invalid_override_raises_input_error(overrides, message):
    with pytest.raises(InputError, match=message):
        validate_config(Spec, {"recipe": overrides})


def test_stored_spec_holds_only_overrides_and_restores_them():
    assert "recipe" not in Spec().to_dict()
    spec = Spec(recipe={"table": {"hidden": [8, 4]}})
    assert spec.to_dict()["recipe"] == {"table": {"hidden": [8, 4]}}
    assert validate_config(Spec, spec.to_dict()).recipe == spec.recipe


@pytest.mark.parametrize(
    ("device_type", "expected_steps"), [("cpu", 500), ("cuda", 1_000)], ids=["cpu", "cuda"]
)
def test_pretraining_stage_uses_its_fraction_of_the_macs(device_type, expected_steps):
    recipe = load_recipe({"budget": {"cpu_macs": 1e7, "accelerator_macs": 2e7}})
    length = ComputeBudget(recipe, device_type).size_pretraining_stage(0.5, 1_000, 10, 50)
    assert length == (expected_steps // 50, 50)


@pytest.mark.parametrize(
    ("macs_per_sample", "expected_steps"),
    [(1, 3_000), (1e12, 200)],
    ids=["upper bound", "lower bound"],
)
def test_pretraining_steps_are_bounded(macs_per_sample, expected_steps):
    budget = ComputeBudget(load_default_recipe())
    assert math.prod(budget.size_pretraining_stage(1, macs_per_sample, 10, 100)) == expected_steps


@pytest.mark.parametrize(
    ("fraction", "expected_steps"),
    [(1, 400), (0.3, 120), (1e-9, 1)],
    ids=["unscaled", "scaled", "minimum of one step"],
)
def test_scaled_length_keeps_its_fraction_of_the_steps(fraction, expected_steps):
    assert math.prod(StageLength(4, 100).scale(fraction)) == expected_steps


def test_holdout_evaluations_fit_into_holdout_seconds():
    budget = TimeBudget(100)
    steps, fold_count = budget.size_holdout_evaluation(2, 1_000, 0.1, 1)
    assert 0.9 < 2 * fold_count * (0.1 * steps + 1) / budget.holdout_seconds <= 1


def test_training_is_shortened_only_by_a_deadline():
    assert TimeBudget(math.inf).get_training_fraction(200, 10) == 1
    assert TimeBudget(100).get_training_fraction(200, 10) == pytest.approx(0.4)
