"""Tiny models in float64, and oracles for them that share no code with the package."""

import itertools

import torch
from sklearn.neural_network import BernoulliRBM

from pretrain_lightning import Classification, Stack
from pretrain_lightning.nn.architecture import LayerSpec, build_layers
from pretrain_lightning.nn.network import Perturbation
from pretrain_lightning.semisupervised.batch import SemiSupervisedBatch, UnlabelledBatch

LAYERS = {
    "dense": ([5], {"size": 4}),
    "conv2d": ([2, 5, 6], {"size": 3, "kernel": 3}),
    "strided": ([2, 7, 6], {"size": 3, "kernel": [3, 2], "stride": [3, 2], "padding": [1, 2]}),
    "channels": ([5, 6, 5], {"size": 2, "kernel": 3, "stride": 2, "padding": 1}),
    "conv1d": ([2, 9], {"size": 3, "kernel": [4], "stride": 2, "padding": 1}),
    "pooled": ([1, 6, 5], {"size": 2, "kernel": 2, "pool": 2, "pooling": "probabilistic"}),
}


def randomize_parameters(module, scale=0.6):
    with torch.no_grad():
        for parameter in module.double().parameters():
            parameter.normal_(0, scale)
    return module


def make_layer(layer_name="dense", visible="sigmoid", hidden="sigmoid"):
    """Return the layer `LAYERS[layer_name]`, with random float64 parameters."""
    shape, spec = LAYERS[layer_name]
    (layer,) = build_layers(shape, visible, [LayerSpec(**spec, activation=hidden)])
    return randomize_parameters(layer)


def make_stack(*sizes, scale=0.6):
    return randomize_parameters(Stack.dense(sizes), scale)


def make_inputs(layer, sample_count=7):
    return torch.rand(sample_count, *layer.input_shape, dtype=torch.float64)


def enumerate_states(unit_count):
    return torch.tensor(list(itertools.product([0.0, 1.0], repeat=unit_count)), dtype=torch.float64)


def compute_joint_log_weights(stack):
    """Return the negative energy of every state of an RBM or two-layer DBM, one axis per level."""
    first = stack[0]
    v = enumerate_states(first.weight.shape[1])
    h = enumerate_states(first.weight.shape[0])
    if len(stack) == 1:
        return v @ first.weight.T @ h.T + (v @ first.visible_bias)[:, None] + h @ first.hidden_bias
    second = stack[1]
    top = enumerate_states(second.weight.shape[0])
    middle_bias = (first.hidden_bias + second.visible_bias) / 2
    lower = v @ first.weight.T @ h.T / 2 + (v @ first.visible_bias)[:, None] + h @ middle_bias
    return lower[..., None] + h @ second.weight.T @ top.T + top @ second.hidden_bias


def compute_log_probabilities(stack):
    """Return the exact log-probability of every visible state."""
    return compute_joint_log_weights(stack).flatten(1).logsumexp(1).log_softmax(0)


def make_sklearn_rbm(layer, **options):
    """Return a `BernoulliRBM` with the parameters of the dense `layer`."""
    rbm = BernoulliRBM(len(layer.weight), **options)
    rbm.components_ = layer.weight.detach().numpy()
    rbm.intercept_hidden_ = layer.hidden_bias.detach().numpy()
    rbm.intercept_visible_ = layer.visible_bias.detach().numpy()
    return rbm


def assert_gradients(gradients, module, loss, names=("weight", "hidden_bias", "visible_bias")):
    """Assert that `gradients` equal autograd's gradients of `loss`, for the parameters `names`."""
    parameters = [module.get_parameter(name) for name in names]
    expected = torch.autograd.grad(loss, parameters)
    torch.testing.assert_close([gradients[parameter] for parameter in parameters], list(expected))


def train_module(objective, module, v, step_count, rng):
    """Perform `step_count` optimiser steps of `objective` on the batch `v`."""
    groups = [{"params": list(module.parameters()), "weight_decay": 0}]
    optimizer = objective.optimizer.build_optimizer(groups)
    for _ in range(step_count):
        gradients = objective.compute_gradients(module, v, rng).by_parameter
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        optimizer.step()


def make_term_batch(network, unlabelled_inputs, rng, modality=None):
    """Return the argument of `Term.loss` for a classifier at the end of its stage."""
    return SemiSupervisedBatch(
        network=network,
        task=Classification(),
        labelled_batches=[],
        draw_unlabelled=lambda: UnlabelledBatch(unlabelled_inputs),
        modalities=[modality],
        perturbation=Perturbation(rng),
        progress=torch.ones(()),
        ramp=torch.ones(()),
        batch_axis=-2,
    )
