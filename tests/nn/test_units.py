import itertools

import pytest
import torch
from network_helpers import enumerate_states, randomize_parameters
from scipy import stats

from pretrain_lightning.nn.pooling import PooledBernoulli, ProbabilisticMaxPool
from pretrain_lightning.nn.units import UNITS, Gaussian

UNIT_CASES = {name: (units_class, (4,)) for name, units_class in UNITS.items()} | {
    "gaussian": (lambda: randomize_parameters(Gaussian([4])), (4,)),
    "pooled": (lambda: PooledBernoulli([2, 2]), (2, 3, 4)),
}


def make_units_and_pre_activation(name):
    build_units, shape = UNIT_CASES[name]
    return build_units(), torch.randn(3, *shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("name", UNIT_CASES)
def test_mean_equals_gradient_of_log_partition(name):
    units, pre_activation = make_units_and_pre_activation(name)
    (expected,) = torch.autograd.grad(units.log_partition(pre_activation).sum(), pre_activation)
    torch.testing.assert_close(units.mean(pre_activation), expected)


@pytest.mark.parametrize("name", UNIT_CASES)
def test_backprop_matches_autograd(name):
    units, pre_activation = make_units_and_pre_activation(name)
    mean = units.mean(pre_activation)
    gradient = torch.randn_like(pre_activation)
    (expected,) = torch.autograd.grad(mean, pre_activation, gradient)
    torch.testing.assert_close(units.backpropagate_gradient(mean, gradient), expected)


@pytest.mark.parametrize("name", [name for name in UNIT_CASES if name != "relu"])
@torch.no_grad()
def test_sample_average_converges_to_mean(name, noise):
    units, pre_activation = make_units_and_pre_activation(name)
    samples = units.sample(pre_activation[:1].repeat_interleave(40_000, 0), noise)
    error = (samples.mean(0) - units.mean(pre_activation)[0]).abs()
    assert (error < 4.5 * samples.std(0) / 200).all()


@torch.no_grad()
def test_gaussian_cross_entropy_matches_scipy_log_density():
    units, pre_activation = make_units_and_pre_activation("gaussian")
    x = torch.randn_like(pre_activation)
    distribution = stats.norm(units.mean(pre_activation), (units.log_variance / 2).exp())
    expected = -distribution.logpdf(x).sum(1)
    assert units.cross_entropy(pre_activation, x).numpy() == pytest.approx(expected)


@pytest.mark.parametrize("scale", [1, 200], ids=["small logits", "saturated logits"])
def test_probabilistic_max_pooling_matches_enumeration(scale):
    # A 2×3 map has one full block and one partial block.
    pre_activation = scale * torch.randn(1, 1, 2, 3, dtype=torch.float64)
    states = enumerate_states(6).view(-1, 2, 3)
    active_counts = torch.stack([states[..., :2].sum((1, 2)), states[..., 2].sum(1)], 1)
    is_valid = (active_counts <= 1).all(1)
    log_weights = (states[is_valid] * pre_activation[0, 0]).sum((1, 2))
    probabilities = log_weights.softmax(0)
    units = PooledBernoulli([2, 2])
    expected_mean = torch.tensordot(probabilities, states[is_valid], 1)
    torch.testing.assert_close(units.mean(pre_activation)[0, 0], expected_mean)
    torch.testing.assert_close(units.log_partition(pre_activation)[0], log_weights.logsumexp(0))
    pooled = ProbabilisticMaxPool([2, 2])(pre_activation).flatten()
    torch.testing.assert_close(pooled, probabilities @ active_counts[is_valid])


def test_pooled_sample_has_at_most_one_active_unit_per_block(noise):
    samples = PooledBernoulli([2, 2]).sample(torch.randn(500, 3, 4, 4) + 2, noise)
    for row, column in itertools.product((0, 2), repeat=2):
        assert samples[..., row : row + 2, column : column + 2].sum((2, 3)).max() == 1
