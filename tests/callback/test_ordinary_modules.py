"""Modules that use autocast, half-precision casts, activation checkpoints or joined views."""

import pytest
import torch
from lightning_helpers import ToyModule, fit_module, make_clusters
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import CheckpointFunction, checkpoint
from torch.utils.data import DataLoader, TensorDataset

from pretrain_lightning import PretrainCallback, pretrain

X, Y = make_clusters(60)


class Network(nn.Module):
    def __init__(self, run_layers):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(8, 16), nn.GELU())
        self.second = nn.Sequential(nn.Linear(16, 16), nn.GELU())
        self.head = nn.Linear(16, 3)
        self.run_layers = run_layers

    def forward(self, x):
        return self.run_layers(self, x)


def run_plain(net, x):
    return net.head(net.second(net.first(x)))


def run_with_autocast(net, x):
    with torch.autocast("cpu", torch.bfloat16):
        return run_plain(net, x)


def run_with_cast(net, x):
    return run_plain(net, x.bfloat16())


def run_with_checkpoint(net, x):
    return net.head(checkpoint(net.second, net.first(x), use_reentrant=True))


def run_with_autocast_and_checkpoint(net, x):
    with torch.autocast("cpu", torch.bfloat16):
        return run_with_checkpoint(net, x)


def fit_network(run_layers, *, is_in_step=False, precision="32-true", **settings):
    """Return the weights after the callback, for inputs that bfloat16 represents exactly."""

    def compute_loss(net, batch):
        logits = run_layers(net, batch[0]) if is_in_step else net(batch[0])
        return functional.cross_entropy(logits, batch[1])

    torch.manual_seed(0)
    network = Network(run_plain if is_in_step else run_layers)
    callback = PretrainCallback(epochs=1)
    inputs = X.bfloat16().float()
    fit_module(
        ToyModule(network, compute_loss), (inputs, Y), callback, precision=precision, **settings
    )
    assert callback.history[-1].name == "self_training"
    assert not any("forward" in vars(module) for module in network.modules())
    assert "apply" not in vars(CheckpointFunction)
    return network, callback


@pytest.mark.parametrize(
    ("run_layers", "is_in_step", "precision"),
    [
        (run_with_autocast, False, "32-true"),
        (run_with_autocast, True, "32-true"),
        (run_with_cast, False, "bf16-mixed"),
        (run_with_cast, True, "bf16-mixed"),
        (run_with_checkpoint, False, "32-true"),
        (run_with_checkpoint, True, "32-true"),
        (run_with_autocast_and_checkpoint, False, "32-true"),
    ],
)
def test_all_layers_train_as_in_float32(run_layers, is_in_step, precision):
    torch.manual_seed(0)
    initial_weights = Network(run_plain).state_dict()
    network, _ = fit_network(
        run_layers, is_in_step=is_in_step, precision=precision, fast_dev_run=True
    )
    for name, weight in network.state_dict().items():
        assert not torch.equal(weight, initial_weights[name]), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run_layers", "precision"),
    [(run_with_cast, "bf16-mixed"), (run_with_autocast_and_checkpoint, "32-true")],
)
def test_verdict_matches_that_of_the_float32_network(run_layers, precision):
    network, callback = fit_network(run_layers, precision=precision)
    reference, reference_callback = fit_network(run_plain)
    assert callback.verdict.overall.after == reference_callback.verdict.overall.after
    torch.testing.assert_close(network.state_dict(), reference.state_dict(), atol=0.05, rtol=0)


def test_pretrain_function_gives_the_float32_weights():
    networks = []
    for run_layers in (run_plain, run_with_autocast_and_checkpoint):
        torch.manual_seed(0)
        networks.append(Network(run_layers))
        assert pretrain(networks[-1], X, epochs=1, progress=False)
    torch.testing.assert_close(networks[0].state_dict(), networks[1].state_dict())


def test_data_replaces_all_views_that_the_step_joins():
    def compute_loss(net, batch):
        inputs, labels = batch["labelled"]
        logits = net(torch.cat([inputs, *batch["views"]]))
        weak, strong = logits[len(inputs) :].chunk(2)
        consistency = functional.cross_entropy(strong, weak.argmax(1))
        return functional.cross_entropy(logits[: len(inputs)], labels) + consistency

    data = make_clusters(100)[0] + 0.02
    network = Network(run_plain)
    received_batches = []
    network.first.register_forward_pre_hook(lambda _, args: received_batches.append(args[0]))
    loaders = {
        "labelled": DataLoader(TensorDataset(X, Y), 10),
        "views": DataLoader(TensorDataset(X + 0.01, X - 0.1), 30),
    }
    callback = PretrainCallback(["denoising"], data=data, epochs=1)
    fit_module(ToyModule(network, compute_loss), loaders, callback)
    assert callback.history
    assert any(torch.equal(batch, data[:10].repeat(3, 1)) for batch in received_batches)
