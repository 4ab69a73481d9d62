"""Layer-wise pretraining through `Pipeline` and `Plan`."""

import copy

import pytest
import torch
from pytorch_lightning import Callback

from pretrain_lightning import DivergenceError, Rows, Stack
from pretrain_lightning.data import rows
from pretrain_lightning.nn.boltzmann import reconstruct_inputs
from pretrain_lightning.presets import read_group
from pretrain_lightning.training.encoder import StackEncoder
from pretrain_lightning.training.pipeline import Pipeline
from pretrain_lightning.training.plan import Plan, PretrainSpec
from pretrain_lightning.training.schedule import Schedule
from pretrain_lightning.transforms.modalities import TabularModality

X = torch.rand(70, 12, generator=torch.Generator().manual_seed(0))


def pretrain_stack(stack, steps, *callbacks, order="layer", validation=None, **trainer_arguments):
    """Train `stack` on `X` for 2 epochs per stage, and return the record of each stage."""
    pipeline = Pipeline(
        batch_size=16,
        precision="auto",
        seed=0,
        trainer={"accelerator": "cpu", **trainer_arguments},
        callbacks=callbacks,
    )
    stages = Schedule(steps=steps, order=order).expand_stages(len(stack), 2)
    pipeline.pretrain_stack(stack, Rows.from_tensor(X), stages, validation)
    return [records[0] for records in pipeline.history]


class StateRecorder(Callback):
    """A callback that checks each stage's inputs, and copies the weights before and after it."""

    def __init__(self, stack):
        self.stack = stack
        self.depths = []
        self.initial_states = []
        self.final_states = []

    def on_train_start(self, trainer, stage):
        depth = list(self.stack).index(stage.layer)
        stage_inputs = torch.cat(list(stage._inputs.train.iterate_chunks()))
        torch.testing.assert_close(stage_inputs, self.stack(X, depth))
        self.depths.append(depth)
        self.initial_states.append(copy.deepcopy(self.stack.state_dict()))

    def on_train_end(self, trainer, stage):
        self.final_states.append(copy.deepcopy(self.stack.state_dict()))


@pytest.mark.parametrize("order", ["layer", "pass"])
def test_stage_starts_from_previous_weights_and_updates_only_its_layer(order):
    stack = Stack.dense([12, 8, 6, 4])
    recorder = StateRecorder(stack)
    pretrain_stack(stack, ["rbm", "dae"], recorder, order=order)
    initial_states = recorder.initial_states
    final_states = recorder.final_states
    assert len(final_states) == 6
    torch.testing.assert_close(initial_states[1:], final_states[:-1], atol=0, rtol=0)
    for depth, initial, final in zip(recorder.depths, initial_states, final_states, strict=True):
        changed_names = {name for name in initial if not torch.equal(initial[name], final[name])}
        assert changed_names == {name for name in initial if name.startswith(f"layers.{depth}.")}
    assert all(parameter.requires_grad for parameter in stack.parameters())


def test_streamed_and_cached_features_give_equal_weights(monkeypatch):
    cached_stack = Stack.dense([12, 8, 6])
    streamed_stack = copy.deepcopy(cached_stack)
    pretrain_stack(cached_stack, ["dae"])
    monkeypatch.setattr(rows, "MEMORY_BUDGET_BYTES", 0)
    pretrain_stack(streamed_stack, ["dae"])
    torch.testing.assert_close(cached_stack.state_dict(), streamed_stack.state_dict())


def test_grouping_batches_into_steps_gives_identical_weights():
    grouped_stack = Stack.dense([12, 8])
    ungrouped_stack = copy.deepcopy(grouped_stack)
    pretrain_stack(grouped_stack, ["pcd"])
    pretrain_stack(ungrouped_stack, ["pcd"], max_steps=1000)
    torch.testing.assert_close(
        grouped_stack.state_dict(), ungrouped_stack.state_dict(), atol=0, rtol=0
    )


def test_rbm_records_validation_monitors():
    stack = Stack.dense([12, 8])
    (record,) = pretrain_stack(stack, ["rbm"], validation=Rows.from_tensor(torch.rand(9, 12)))
    monitors = {"val_reconstruction", "val_free_energy_gap", "val_pseudo_likelihood"}
    assert record.curves.keys() == {"loss", *monitors}


def test_divergence_error_names_stage_and_learning_rate_setting():
    steps = [{"name": "rbm", "optimizer": "sgd", "lr": [0.01, 1e5]}]
    with pytest.raises(DivergenceError, match=r"layer2/step1-rbm.*Lower objective\.rbm\.lr"):
        pretrain_stack(Stack.dense([12, 8, 4]), steps)


@pytest.mark.parametrize("objective", read_group("objective"))
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_objective_reduces_reconstruction_error(objective, precision):
    x = (torch.rand(4, 12) < 0.5).float().repeat(64, 1)
    stack = Stack.dense([12, 16])
    step = {"name": objective, "lr": 0.3 if objective == "dbm" else 0.03}

    def compute_error():
        return float((reconstruct_inputs(stack, x) - x).square().mean().detach())

    initial_error = compute_error()
    pipeline = Pipeline(batch_size=16, precision=precision, seed=0, trainer={})
    encoder = StackEncoder(
        stack, Rows.from_tensor(x), None, TabularModality([12]), torch.device("cpu")
    )
    spec = PretrainSpec(schedule=Schedule(steps=[step], epochs=8))
    Plan(spec, encoder, teacher=Rows.from_tensor(x - 0.5)).run_stages(pipeline)
    assert compute_error() < 0.5 * initial_error
    assert all(parameter.dtype == torch.float32 for parameter in stack.parameters())
