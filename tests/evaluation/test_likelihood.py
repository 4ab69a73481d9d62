"""Likelihood estimates, against enumeration and numerical integration."""

import math

import network_helpers
import pytest
import torch

from pretrain_lightning import Stack
from pretrain_lightning.evaluation.likelihood import (
    AnnealingConfig,
    compute_log_weights,
    estimate_log_partition,
)


@pytest.mark.parametrize("layer_sizes", [(6, 4), (5, 4, 3)], ids=["rbm", "dbm"])
@torch.no_grad()
def test_log_partition_estimates_match_enumeration(layer_sizes, noise):
    stack = network_helpers.make_stack(*layer_sizes, scale=1.2)
    stack.couple_layers()
    expected = float(network_helpers.compute_joint_log_weights(stack).flatten().logsumexp(0))
    state_indices = network_helpers.compute_log_probabilities(stack).exp().multinomial(500, True)
    samples = network_helpers.enumerate_states(layer_sizes[0])[state_indices]
    config = AnnealingConfig(steps=300, chains=500)
    estimates = estimate_log_partition(stack, samples, config, noise)
    assert estimates["exact"] == pytest.approx(expected)
    assert estimates["ais"] == pytest.approx(expected, abs=0.03)
    assert estimates["reverse_ais"] == pytest.approx(expected, abs=0.08)
    assert estimates["ais_high"] < estimates["ais"] < estimates["ais_low"] < expected + 0.05


@torch.no_grad()
def test_gaussian_rbm_density_integrates_to_one(noise):
    stack = network_helpers.randomize_parameters(Stack.dense([1, 3], visible="gaussian"))
    grid = torch.linspace(-20, 20, 4001, dtype=torch.float64)[:, None]
    config = AnnealingConfig(steps=200, chains=300)
    estimates = estimate_log_partition(stack, torch.randn(50, 1).double(), config, noise)
    log_integral = float(compute_log_weights(stack, grid, noise).logsumexp(0)) + math.log(0.01)
    assert estimates["exact"] == pytest.approx(log_integral, abs=1e-4)
    assert estimates["ais"] == pytest.approx(log_integral, abs=0.05)


@torch.no_grad()
def test_dbn_variational_bound_matches_enumeration(noise):
    stack = network_helpers.make_stack(4, 3, 2)
    v = network_helpers.enumerate_states(4)[[6]]
    h = network_helpers.enumerate_states(3)
    log_q = torch.where(h.bool(), stack[0](v), 1 - stack[0](v)).log().sum(1)
    log_likelihood = torch.where(v.bool(), stack[0].decode(h), 1 - stack[0].decode(h)).log().sum(1)
    log_prior = network_helpers.compute_joint_log_weights([stack[1]]).logsumexp(1)
    expected = log_q.exp() @ (log_likelihood + log_prior - log_q)
    actual = compute_log_weights(stack, v.repeat(100_000, 1), noise).mean()
    assert float(actual) == pytest.approx(float(expected), abs=0.02)
