"""Small layers are pretrained only if a standard initialiser explains their weights."""

from functools import partial

import pytest
import torch
from sklearn.datasets import load_iris
from torch import nn

from pretrain_lightning import pretrain
from pretrain_lightning.tracing.initialisers import is_plausible_initialisation

X, Y = map(torch.tensor, load_iris(return_X_y=True))
X = ((X - X.mean(0)) / X.std(0)).float()


@pytest.mark.parametrize("has_zero_bias", [False, True])
@pytest.mark.parametrize(
    "initialise",
    [
        lambda weight: weight,
        nn.init.kaiming_normal_,
        partial(nn.init.kaiming_normal_, mode="fan_out"),
        nn.init.kaiming_uniform_,
        nn.init.xavier_uniform_,
        partial(nn.init.xavier_normal_, gain=5 / 3),
        nn.init.orthogonal_,
        partial(nn.init.trunc_normal_, std=0.02),
        nn.init.normal_,
    ],
)
def test_standard_initialisations_are_plausible(initialise, has_zero_bias):
    torch.manual_seed(0)
    for _ in range(10):
        for layer in (nn.Linear(4, 3), nn.Linear(8, 32), nn.Linear(300, 2), nn.Conv2d(1, 8, 3)):
            initialise(layer.weight)
            if has_zero_bias:
                nn.init.zeros_(layer.bias)
            default_bound = layer.weight[0].numel() ** -0.5
            assert is_plausible_initialisation(layer.weight, layer.bias, default_bound)


@pytest.mark.parametrize("seed", range(3))
def test_trained_layer_of_32_weights_is_preserved(seed):
    torch.manual_seed(seed)
    encoder = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
    nn.init.kaiming_normal_(encoder[0].weight)
    network = nn.Sequential(encoder, nn.Linear(8, 3))
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(X), Y).backward()
        optimizer.step()
    trained_weight = encoder[0].weight.clone()
    with pytest.warns(UserWarning, match="trained already"):
        pretrain(encoder, X, epochs=1, progress=False)
    assert torch.equal(encoder[0].weight, trained_weight)


def test_head_with_a_class_prior_as_bias_does_not_prevent_pretraining():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    nn.init.xavier_uniform_(network[2].weight)
    network[2].bias.data = torch.tensor([0.7, 0.2, 0.1]).log()
    assert pretrain(network, X, epochs=1, progress=False)
