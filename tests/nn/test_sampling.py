import pytest
import torch
from scipy import stats

from pretrain_lightning.nn.sampling import ForkedRng, RandomGenerator
from pretrain_lightning.nn.units import Bernoulli


@pytest.mark.parametrize(
    "probability",
    [2e-6, 1e-3, 0.3, 0.5, 1 - 2e-6],
    ids=["near zero", "small", "non-dyadic", "half", "near one"],
)
def test_bernoulli_is_unbiased_beyond_16_bit_resolution(probability, noise):
    like = torch.empty(50_000)
    draw_count = 400
    success_count = sum(int(noise.bernoulli(probability, like).sum()) for _ in range(draw_count))
    assert stats.binomtest(success_count, draw_count * len(like), probability).pvalue > 1e-4


def test_bernoulli_is_deterministic_at_probabilities_zero_and_one(noise):
    like = torch.empty(1_000_000)
    assert noise.bernoulli(1.0, like).all()
    assert not noise.bernoulli(0.0, like).any()


def test_bfloat16_sampling_does_not_round_probability_to_one(noise):
    pre_activation = torch.full((2_000_000,), 7.0, dtype=torch.bfloat16)
    zero_count = int((Bernoulli().sample(pre_activation, noise) == 0).sum())
    zero_probability = float(torch.tensor(-7.0).sigmoid())
    assert stats.binomtest(zero_count, len(pre_activation), zero_probability).pvalue > 1e-4


@pytest.mark.parametrize(
    ("draw_values", "distribution"),
    [(RandomGenerator.uniform, "uniform"), (RandomGenerator.normal, "norm")],
    ids=["uniform", "normal"],
)
def test_draws_follow_distribution_without_autocorrelation(draw_values, distribution):
    values = draw_values(RandomGenerator(0), torch.empty(301, 333)).flatten().numpy()
    assert stats.kstest(values, distribution).pvalue > 1e-3
    assert stats.pearsonr(values[1:], values[:-1]).pvalue > 1e-3


def test_member_draws_are_unique_and_independent_of_other_members():
    def draw_batches(seeds, *member_shape):
        rng = RandomGenerator(seeds)
        batches = []
        for batch_size in (3, 100, 300, 100, 100):
            like = torch.empty(*member_shape, batch_size, 70)
            batches += [rng.uniform(like), rng.normal(like)]
        return torch.cat(batches, -2)

    member_draws = draw_batches([4, 5, 6], 3)
    assert torch.equal(member_draws[1], draw_batches(5))
    assert len(member_draws.flatten(0, 1).unique(dim=0)) == 3 * member_draws.shape[1]


def test_forked_rng_resumes_its_sequence_and_restores_global_state():
    initial_state = torch.get_rng_state()
    forked_rng = ForkedRng("key")
    values = []
    for _ in range(2):
        with forked_rng:
            values.append(torch.rand(1))
    assert torch.equal(torch.get_rng_state(), initial_state)
    with ForkedRng("key"):
        assert [torch.rand(1), torch.rand(1)] == values


def test_dropout_preserves_mean(noise):
    output = noise.dropout(torch.ones(500_000), 0.3)
    assert float(output.mean()) == pytest.approx(1, abs=0.005)
    assert float((output == 0).float().mean()) == pytest.approx(0.3, abs=0.005)
