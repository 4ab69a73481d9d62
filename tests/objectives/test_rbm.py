import numpy as np
import pytest
import torch
from network_helpers import (
    LAYERS,
    assert_gradients,
    compute_log_probabilities,
    enumerate_states,
    make_inputs,
    make_layer,
    make_sklearn_rbm,
    train_module,
)

from pretrain_lightning import RBM, Stack
from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.objectives.rbm import estimate_pseudo_likelihood

LAYER_CASES = [(layer_name, "sigmoid", "sigmoid") for layer_name in LAYERS] + [
    ("dense", "gaussian", "relu"),
    ("dense", "tanh", "tanh"),
    ("dense", "counts", "linear"),
    ("strided", "gaussian", "sigmoid"),
]


def run_objective(objective, layer, v):
    """Return the gradients, and the free energy of `v` minus that of the model's samples."""
    v_model, gradients = objective.run_contrastive_divergence(layer, v, RandomGenerator(0))
    return gradients, layer.free_energy(v).mean() - layer.free_energy(v_model).mean()


@pytest.mark.parametrize("layer_case", LAYER_CASES, ids="-".join)
@pytest.mark.parametrize("k", [1, 3], ids=["CD-1", "CD-3"])
def test_cd_gradient_matches_autograd_of_free_energy_difference(layer_case, k):
    layer = make_layer(*layer_case)
    gradients, loss = run_objective(RBM(k=k), layer, make_inputs(layer))
    assert_gradients(gradients, layer, loss)


def test_persistent_gradient_is_unbiased_for_partial_batch():
    layer = make_layer()
    objective = RBM(persistent=True)
    run_objective(objective, layer, make_inputs(layer, 10))
    gradients, loss = run_objective(objective, layer, make_inputs(layer, 3))
    assert_gradients(gradients, layer, loss)
    assert len(objective.state["chains"]) == 10


def test_variance_gradient_matches_autograd():
    layer = make_layer(visible="gaussian")
    gradients, loss = run_objective(RBM(learn_variance=True), layer, make_inputs(layer))
    assert_gradients(gradients, layer, loss, ["weight", "visible.log_variance"])


@pytest.mark.parametrize("layer_name", ["dense", "pooled"])
def test_sparsity_gradient_matches_autograd(layer_name):
    layer = make_layer(layer_name)
    v = make_inputs(layer)
    activations = layer.encode(v).transpose(0, 1).flatten(1)
    penalty = 3 / 2 * activations.shape[1] / len(v) * (activations.mean(1) - 0.1).square().sum()
    gradients, loss = run_objective(RBM(sparsity=0.1, sparsity_cost=3), layer, v)
    assert_gradients(gradients, layer, loss + penalty)


@torch.no_grad()
def test_centred_gradient_subtracts_mean_activations():
    layer = make_layer()
    v = make_inputs(layer)
    v_model, gradients = RBM(centred=True).run_contrastive_divergence(layer, v, RandomGenerator(0))
    h = layer.encode(v)
    h_model = layer.encode(v_model)
    v_mean = v.mean(0)
    h_mean = h.mean(0)
    negative_phase = (h_model - h_mean).T @ (v_model - v_mean)
    positive_phase = (h - h_mean).T @ (v - v_mean)
    weight_gradient = (negative_phase - positive_phase) / len(v)
    expected = [
        weight_gradient,
        (h_model - h).mean(0) - weight_gradient @ v_mean,
        (v_model - v).mean(0) - h_mean @ weight_gradient,
    ]
    actual = [gradients[parameter] for parameter in layer.parameters()]
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [{}, {"persistent": True}, {"persistent": True, "centred": True}],
    ids=["CD", "PCD", "centred PCD"],
)
def test_training_increases_exact_likelihood(settings):
    stack = Stack.dense([6, 4]).double()
    train_indices = torch.tensor([7, 56, 21] * 50)
    objective = RBM(optimizer="sgd", lr=0.2, momentum=0, **settings)
    assert compute_log_probabilities(stack)[train_indices].mean() < -3.5
    train_module(objective, stack[0], enumerate_states(6)[train_indices], 800, RandomGenerator(0))
    assert compute_log_probabilities(stack)[train_indices].mean() > -2


@torch.no_grad()
def test_pseudo_likelihood_matches_sklearn():
    layer = make_layer()
    v = enumerate_states(5)
    expected = make_sklearn_rbm(layer, random_state=1).score_samples(v.numpy())
    flip_indices = torch.from_numpy(np.random.RandomState(1).randint(0, 5, len(v)))
    assert estimate_pseudo_likelihood(layer, v, flip_indices).numpy() == pytest.approx(expected)
