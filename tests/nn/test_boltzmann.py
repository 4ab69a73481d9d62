import pytest
import torch
from network_helpers import (
    compute_joint_log_weights,
    compute_log_probabilities,
    enumerate_states,
    make_stack,
)

from pretrain_lightning.nn.boltzmann import BoltzmannMachine, sample_inputs


@pytest.fixture
def dbm():
    stack = make_stack(4, 3, 2, scale=1).requires_grad_(False)
    stack.couple_layers()
    return stack


def compute_factorial_probabilities(means):
    """Return the probability of every binary state under independent units with `means`."""
    is_active = enumerate_states(means.shape[1]).bool()
    return torch.where(is_active, means[:, None], 1 - means[:, None]).prod(2)


def test_conditionals_match_enumeration(dbm):
    joint = compute_joint_log_weights(dbm)
    machine = BoltzmannMachine.from_stack(dbm)
    level_states = [enumerate_states(unit_count) for unit_count in (4, 3, 2)]
    states = [level_states[0][[5]], level_states[1][[6]], level_states[2][[1]]]
    for level, log_weights in enumerate((joint[:, 6, 1], joint[5, :, 1], joint[5, 6])):
        expected = log_weights.softmax(0) @ level_states[level]
        actual = machine.compute_pre_activation(level, states).sigmoid()[0]
        torch.testing.assert_close(actual, expected)


def test_mean_field_maximises_enumerated_variational_bound(dbm):
    joint = compute_joint_log_weights(dbm)
    machine = BoltzmannMachine.from_stack(dbm)
    v = enumerate_states(4)
    means = [mean.requires_grad_() for mean in machine.run_mean_field(v, 100)[0][1:]]
    middle_posterior, top_posterior = map(compute_factorial_probabilities, means)
    posterior = middle_posterior[:, :, None] * top_posterior[:, None]
    bound = (posterior * (joint - posterior.log())).sum((1, 2))
    torch.testing.assert_close(machine.compute_log_weight_bound(v, 100), bound.detach())
    assert (bound <= joint.flatten(1).logsumexp(1)).all()
    assert all(gradient.abs().max() < 1e-6 for gradient in torch.autograd.grad(bound.sum(), means))


def test_dbm_sample_mean_matches_enumeration(dbm, noise):
    expected = compute_log_probabilities(dbm).exp() @ enumerate_states(4)
    samples = sample_inputs(dbm, 20_000, 30, noise)
    torch.testing.assert_close(samples.mean(0), expected, atol=0.01, rtol=0)


@torch.no_grad()
def test_belief_network_sample_mean_matches_enumeration(noise):
    stack = make_stack(4, 3, 2, scale=1)
    expected = compute_log_probabilities([stack[1]]).exp() @ stack[0].decode(enumerate_states(3))
    samples = sample_inputs(stack, 20_000, 30, noise)
    torch.testing.assert_close(samples.mean(0), expected, atol=0.01, rtol=0)
