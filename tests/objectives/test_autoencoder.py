import pytest
import torch
from network_helpers import LAYERS, assert_gradients, make_inputs, make_layer
from torch.nn import functional

from pretrain_lightning import Autoencoder
from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.transforms.corruption import ElementNoise


def run_objective(objective, layer, v):
    """Return the gradients of `objective`, and the corrupted inputs that it used."""
    corruption = ElementNoise(objective.corruption, objective.noise, layer.row_axis)
    corrupted = corruption(v, RandomGenerator(1)).inputs
    return objective.compute_gradients(layer, v, RandomGenerator(1)).by_parameter, corrupted


@pytest.mark.parametrize("layer_name", LAYERS)
@pytest.mark.parametrize("corruption", ["masking", "gaussian", "salt_and_pepper"])
def test_cross_entropy_gradient_matches_autograd(layer_name, corruption):
    layer = make_layer(layer_name)
    v = make_inputs(layer)
    gradients, corrupted = run_objective(Autoencoder(corruption=corruption), layer, v)
    logits = layer.down(layer.encode(corrupted))
    loss = functional.binary_cross_entropy_with_logits(logits, v, reduction="sum")
    assert_gradients(gradients, layer, loss / len(v))


@pytest.mark.parametrize(
    ("visible", "hidden"), [("sigmoid", "tanh"), ("gaussian", "relu"), ("relu", "relu")]
)
@pytest.mark.parametrize("down_gain", [1, 2], ids=["unit gain", "doubled decoder"])
def test_squared_error_gradient_matches_autograd(visible, hidden, down_gain):
    layer = make_layer("dense", visible, hidden)
    layer.down_gain = down_gain
    v = make_inputs(layer)
    gradients, corrupted = run_objective(Autoencoder(criterion="squared_error"), layer, v)
    loss = (layer.decode(layer.encode(corrupted)) - v).square().sum() / 2
    assert_gradients(gradients, layer, loss / len(v))


@pytest.mark.parametrize(
    ("layer_name", "hidden"), [("dense", "sigmoid"), ("dense", "tanh"), ("conv2d", "sigmoid")]
)
def test_contraction_and_sparsity_gradients_match_autograd(layer_name, hidden):
    layer = make_layer(layer_name, hidden=hidden)
    v = make_inputs(layer, 2)
    settings = {"criterion": "squared_error", "noise": 0, "sparsity": 0.1, "sparsity_cost": 2}
    gradients, _ = run_objective(Autoencoder(contraction=0.3, **settings), layer, v)
    jacobian = torch.autograd.functional.jacobian(layer.encode, v, create_graph=True)
    activations = layer.encode(v).transpose(0, 1).flatten(1)
    loss = (layer.decode(layer.encode(v)) - v).square().sum() / 2 + 0.3 * jacobian.square().sum()
    loss += activations.shape[1] * (activations.mean(1) - 0.1).square().sum()
    assert_gradients(gradients, layer, loss / len(v))


def test_element_noise_applies_configured_level():
    v = torch.rand(500, 400) * 0.8 + 0.1

    def corrupt_inputs(corruption):
        return ElementNoise(corruption, 0.3, -2)(v, RandomGenerator(0)).inputs

    masks = [
        corrupt_inputs("masking") == 0,
        corrupt_inputs("salt_and_pepper") == v.max(),
        corrupt_inputs("salt_and_pepper") != v,
    ]
    fractions = [float(mask.float().mean()) for mask in masks]
    assert fractions == pytest.approx([0.3, 0.15, 0.3], abs=0.01)
    assert float((corrupt_inputs("gaussian") - v).std()) == pytest.approx(0.3, abs=0.01)
