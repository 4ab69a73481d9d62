"""Stages in a user's Trainer."""

import copy
import math

import pytest
import torch
from pytorch_lightning import Callback, Trainer, seed_everything
from torch import nn

from pretrain_lightning import (
    RBM,
    Autoencoder,
    Classification,
    FinetuneSpec,
    FinetuneStage,
    Handoff,
    Network,
    Objective,
    PretrainStage,
    Stack,
)
from pretrain_lightning.data.rows import BatchStream

X = torch.rand(64, 12, generator=torch.Generator().manual_seed(0))
NOISELESS_SGD = {"noise": 0, "optimizer": "sgd", "momentum": 0, "lr": 0.5}


def fit_stage(stage, *callbacks, **trainer_arguments):
    Trainer(
        callbacks=list(callbacks),
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        **trainer_arguments,
    ).fit(stage)
    return stage


def pretrain_first_layer(
    stack, objective, inputs=X, *callbacks, batch_size=16, **trainer_arguments
):
    stage = PretrainStage(stack[0], objective, batch_size=batch_size)
    return fit_stage(stage, Handoff(stack, inputs), *callbacks, **trainer_arguments)


class UntiedAutoencoder(Objective):
    def __init__(self, **optimizer):
        super().__init__(**optimizer)
        self.decoder = nn.LazyLinear(12)

    def loss(self, layer, v):
        return (self.decoder(layer(v + 0.01 * torch.randn_like(v))) - v).square().mean()


def test_stage_trains_parameters_of_objective():
    stack = Stack.dense([12, 12], "linear").requires_grad_(False)
    stage = pretrain_first_layer(stack, UntiedAutoencoder(lr=0.05), max_epochs=30)
    losses = stage.record.curves["loss"]
    assert losses[-1] < 0.1 * losses[0]


@pytest.mark.parametrize(
    "inputs",
    [X, BatchStream(lambda: (torch.rand(8, 12) for _ in range(3)), None)],
    ids=["tensor", "stream"],
)
def test_stage_preserves_global_rng_state(inputs):
    stack = Stack.dense([12, 8])
    objective = UntiedAutoencoder()
    seed_everything(5)
    expected = torch.rand(3)
    seed_everything(5)
    pretrain_first_layer(stack, objective, inputs, max_epochs=2)
    assert torch.equal(torch.rand(3), expected)


class LearningRateRecorder(Callback):
    def __init__(self):
        self.learning_rates = []

    def on_train_batch_end(self, trainer, *_):
        self.learning_rates.append(trainer.optimizers[0].param_groups[0]["lr"])


@pytest.mark.parametrize(
    "inputs", [X, BatchStream(lambda: iter(X.split(16)), None)], ids=["tensor", "stream"]
)
@pytest.mark.parametrize(
    "limits",
    [{"max_steps": 12}, {"max_epochs": 3}, {"max_steps": 12, "max_epochs": 90}],
    ids=["step limit", "epoch limit", "step limit before epoch limit"],
)
def test_lr_schedule_spans_entire_fit(inputs, limits):
    recorder = LearningRateRecorder()
    stack = Stack.dense([12, 8])
    pretrain_first_layer(stack, RBM(lr=0.1, lr_schedule="cosine"), inputs, recorder, **limits)
    expected = [0.05 * (1 + math.cos(math.pi * (step + 0.5) / 12)) for step in range(12)]
    assert recorder.learning_rates == pytest.approx(expected)


def test_gradient_accumulation_matches_one_large_batch():
    accumulated_stack = Stack.dense([12, 8])
    large_batch_stack = copy.deepcopy(accumulated_stack)
    stage = pretrain_first_layer(
        accumulated_stack, Autoencoder(**NOISELESS_SGD), max_epochs=2, accumulate_grad_batches=4
    )
    pretrain_first_layer(
        large_batch_stack, Autoencoder(**NOISELESS_SGD), batch_size=64, max_epochs=2
    )
    torch.testing.assert_close(accumulated_stack.state_dict(), large_batch_stack.state_dict())
    assert stage.trainer.global_step == 2


def test_gradient_clipping_limits_update_norm():
    stack = Stack.dense([12, 8])
    initial_weights = nn.utils.parameters_to_vector(stack.parameters())
    pretrain_first_layer(stack, Autoencoder(**NOISELESS_SGD), max_steps=1, gradient_clip_val=0.01)
    weight_delta = nn.utils.parameters_to_vector(stack.parameters()) - initial_weights
    assert float(weight_delta.detach().norm()) == pytest.approx(0.5 * 0.01, rel=1e-3)


def test_adversarial_training_lowers_error_under_gradient_sign_perturbation():
    y = torch.arange(400) % 2
    # Feature 0 is large but noisy. The others predict `y` exactly, but a step of 0.2 flips them.
    feature_means = torch.tensor([1, *[0.1] * 11])
    feature_stds = torch.tensor([0.6, *[0.01] * 11])
    x = (2 * y[:, None] - 1) * feature_means + torch.randn(400, 12) * feature_stds

    def compute_adversarial_error(training_step_size):
        network = Network(Stack.dense([12, 16], "relu"), 2)
        settings = FinetuneSpec(adversarial=training_step_size, lr=0.03, dropout=0)
        fit_stage(FinetuneStage(network, Classification(), (x, y), None, settings), max_epochs=25)
        inputs = x.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(Classification().loss(network(inputs), y), inputs)
        return (network(x + 0.2 * gradient.sign()).argmax(1) != y).float().mean()

    assert compute_adversarial_error(0.2) < 0.3 < 0.5 < compute_adversarial_error(0)


@pytest.mark.parametrize(
    ("validation_count", "allows_selection", "expects_earlier_epoch"),
    [
        pytest.param(400, True, True, id="large validation set"),
        pytest.param(10, True, False, id="small validation set"),
        pytest.param(400, False, False, id="selection disabled"),
    ],
)
def test_earlier_epoch_is_selected_only_if_significantly_better(
    validation_count, allows_selection, expects_earlier_epoch
):
    x = torch.randn(400, 12)
    y = (x[:, 0] > 0).long()
    # The labels are inverted, so the validation error increases during training.
    validation = x[:validation_count], 1 - y[:validation_count]
    stage = FinetuneStage(
        Network(Stack.dense([12, 8], "relu"), 2),
        Classification(),
        (x, y),
        validation,
        selects=allows_selection,
    )
    assert (fit_stage(stage, max_epochs=20).best_epochs[0] < 20) == expects_earlier_epoch
