"""Trained weights are detected from their values alone, and are not overwritten."""

import copy
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from lightning_helpers import has_warning
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pretrain_lightning import PretrainCallback, pretrain
from pretrain_lightning.tracing.pretrained_detection import (
    has_spectral_structure,
    is_aligned_with_inputs,
)

X, Y = map(torch.tensor, load_digits(return_X_y=True))
X = X.float() / 16


class SequentialClassifier(pl.LightningModule):
    """Classifier with a learning rate of 0, so that only the callback changes its weights."""

    def __init__(self, *layers):
        super().__init__()
        self.net = nn.Sequential(*layers)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def train_network(*layers, update_count=400, lr=0.005):
    net = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(net.parameters(), lr)
    for indices in torch.randint(len(X), (update_count, 32)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(X[indices]), Y[indices]).backward()
        optimizer.step()
    return net


def make_mlp_layers(*normalisation_layers):
    return nn.Linear(64, 48), *normalisation_layers, nn.ReLU(), nn.Linear(48, 10)


def get_updated_layers(*layers_in_order, **callback_arguments):
    """Run the callback on a network of these layers, and return the names of those it changes."""
    module = SequentialClassifier(*layers_in_order)
    initial_parameters = copy.deepcopy(dict(module.net.named_parameters()))
    callback = PretrainCallback(epochs=1, **callback_arguments)
    trainer = pl.Trainer(max_steps=1, callbacks=callback, accelerator="cpu", barebones=True)
    trainer.fit(module, DataLoader(TensorDataset(X[:128], Y[:128]), 64))
    return {
        name.rpartition(".")[0]
        for name, parameter in module.net.named_parameters()
        if not torch.equal(parameter, initial_parameters[name])
    }


INITIALISERS = {
    "uniform": nn.init.uniform_,
    "kaiming normal": nn.init.kaiming_normal_,
    "xavier uniform": nn.init.xavier_uniform_,
    "truncated normal": nn.init.trunc_normal_,
    "orthogonal": nn.init.orthogonal_,
    "identity": nn.init.eye_,
    "zeros": nn.init.zeros_,
    "scaled columns": lambda weight: weight.normal_() * torch.logspace(-2, 0, weight.shape[1]),
    "sparse": partial(nn.init.sparse_, sparsity=0.5),
}


@pytest.mark.parametrize("initialiser_name", INITIALISERS)
def test_initialised_weights_are_not_detected_as_trained(initialiser_name):
    for shape in [(2, 3), (5, 6), (10, 64), (32, 9), (64, 64), (300, 20), (1, 50)] * 30:
        weight = INITIALISERS[initialiser_name](torch.empty(shape))
        inputs = torch.randn(32, 1) + 0.5 * torch.randn(32, weight.shape[1])
        assert not (has_spectral_structure(weight) or is_aligned_with_inputs(weight, inputs))


def test_small_trained_convolutions_are_preserved_under_new_head():
    def make_convolution_layers():
        convolutions = [nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU()]
        return nn.Unflatten(1, (1, 8, 8)), *convolutions, nn.Flatten()

    backbone = train_network(*make_convolution_layers(), nn.Linear(128, 10))[:-1]
    assert get_updated_layers(backbone, nn.Linear(128, 10)) == {"1"}
    assert len(get_updated_layers(*make_convolution_layers(), nn.Linear(128, 10))) == 3


def test_narrow_trained_layers_are_detected_without_their_head():
    layers = [nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 10)]
    backbone = train_network(*layers, lr=0.001)[:-1]
    assert get_updated_layers(backbone, nn.Linear(16, 10)) == {"1"}


@pytest.mark.parametrize(
    ("update_count", "lr"), [(400, 0.005), (30, 0.001)], ids=["long training", "short training"]
)
def test_callback_skips_trained_network_with_warning(update_count, lr, recwarn):
    net = train_network(*make_mlp_layers(), update_count=update_count, lr=lr)
    assert not get_updated_layers(*net)
    assert has_warning(recwarn, "trained already")
    assert get_updated_layers(*make_mlp_layers()) == {"0", "2"}


@pytest.mark.parametrize(
    "norm_class",
    [nn.Identity, nn.LayerNorm, nn.BatchNorm1d],
    ids=["no norm", "layer norm", "batch norm"],
)
def test_only_random_layers_above_trained_backbone_are_pretrained(norm_class, capsys):
    backbone = train_network(*make_mlp_layers(norm_class(48)))[:-1]
    new_layers = [nn.Linear(48, 16), nn.ReLU(), nn.Linear(16, 10)]
    assert get_updated_layers(backbone, *new_layers, schedule="ds") == {"1", "3"}
    assert "(trained already, and kept)" in capsys.readouterr().err
    assert get_updated_layers(backbone, nn.Linear(48, 10)) == {"1"}


def test_random_layer_below_trained_backbone_is_preserved():
    backbone = train_network(*make_mlp_layers())[:-1].requires_grad_(False)
    assert get_updated_layers(nn.Linear(64, 64), nn.ReLU(), backbone, nn.Linear(48, 10)) == {"3"}


class ParallelSum(nn.ModuleList):
    def forward(self, x):
        return sum(branch(x) for branch in self)


def test_adapter_parallel_to_trained_layer_is_preserved():
    adapter = nn.Sequential(nn.Linear(64, 4, bias=False), nn.Linear(4, 48, bias=False))
    nn.init.zeros_(adapter[1].weight)
    base_layer = train_network(*make_mlp_layers())[0].requires_grad_(False)
    adapted_layer = ParallelSum([base_layer, adapter])
    assert get_updated_layers(adapted_layer, nn.ReLU(), nn.Linear(48, 10)) == {"2"}


@pytest.mark.usefixtures("keep_unevaluated_stages")
def test_head_training_preserves_trained_branch_outside_selected_layers():
    branches = ParallelSum([train_network(*make_mlp_layers()), nn.Sequential(*make_mlp_layers())])
    assert get_updated_layers(branches, layers="net.0.1") == {"0.1.0", "0.1.2"}


def test_random_layers_followed_by_functional_operation_are_pretrained():
    class NormalisedSequential(nn.Sequential):
        def forward(self, x):
            return nn.functional.normalize(super().forward(x))

    backbone = train_network(*make_mlp_layers())[:-1]
    encoder = NormalisedSequential(backbone, nn.Linear(48, 8), nn.GELU())
    assert pretrain(encoder, X[:200], epochs=1, progress=False)


def test_pretrain_preserves_trained_weights_unless_selected_by_layers():
    encoder = train_network(*make_mlp_layers())[:-1]
    trained_weight = encoder[0].weight.clone()
    with pytest.warns(UserWarning, match="trained already"):
        assert pretrain(encoder, X, epochs=1, progress=False) == []
    assert pretrain(nn.Sequential(encoder, nn.Linear(48, 8), nn.Tanh()), X[:200], epochs=1)
    assert torch.equal(encoder[0].weight, trained_weight)
    assert pretrain(encoder, X[:200], layers="", epochs=1, progress=False)
    assert not torch.equal(encoder[0].weight, trained_weight)
