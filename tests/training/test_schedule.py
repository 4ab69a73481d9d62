"""Expansion of a `Schedule` to stages."""

import pytest

from pretrain_lightning import RBM, Autoencoder, InputError
from pretrain_lightning.training.schedule import Schedule, make_schedule


def test_ds_expands_to_rbm_then_denoising_autoencoder():
    objectives = [stage.objective for stage in make_schedule("ds").expand_stages(1, 1)]
    assert [type(objective) for objective in objectives] == [RBM, Autoencoder]
    assert objectives[1].noise > 0


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("layer", [(0, "rbm"), (0, "dae"), (1, "rbm"), (1, "dae"), (None, "unroll")]),
        ("pass", [(0, "rbm"), (1, "rbm"), (0, "dae"), (1, "dae"), (None, "unroll")]),
    ],
    ids=["layer", "pass"],
)
def test_order_determines_stage_sequence(order, expected):
    stages = Schedule(steps=["rbm", "dae", "unroll"], order=order).expand_stages(2, 1)
    assert [(stage.depth, stage.name) for stage in stages] == expected


def test_settings_differ_by_step_and_by_layer():
    steps = [{"name": "dae", "noise": [0.1, 0.3]}, {"name": "dae", "epochs": [5, 6]}]
    stages = Schedule(steps=steps, epochs=[2, 3]).expand_stages(2, 1)
    settings = [(stage.objective.noise, stage.epochs) for stage in stages]
    assert settings == [(0.1, 2), (0.25, 5), (0.3, 2), (0.25, 6)]


def test_name_is_preset_title_only_while_steps_match_preset():
    assert Schedule(steps=["rbm"], title="dbn").name == "dbn"
    assert Schedule(steps=["rbm", "cae"], title="dbn").name == "rbm+cae"


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (["dbm", "rbm"], "must be the last step"),
        ([{"name": "dae", "noise": [0.1]}], r"one per layer \(2\)"),
        (["rmb"], "Did you mean 'rbm'"),
    ],
    ids=["joint step not last", "wrong list length", "misspelt objective"],
)
def test_invalid_schedule_raises_input_error(steps, message):
    with pytest.raises(InputError, match=message):
        Schedule(steps=steps).expand_stages(2, 1)
