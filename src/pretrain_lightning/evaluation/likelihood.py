"""The log-likelihood of an RBM, and lower bounds on that of a DBN and of a DBM."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from pretrain_lightning.errors import STRICT_CONFIG, InputError
from pretrain_lightning.messages import Setting
from pretrain_lightning.nn.boltzmann import BoltzmannMachine, States
from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.nn.units import Bernoulli

MAX_ENUMERATED_UNIT_COUNT = 20
_BOOTSTRAP_RESAMPLE_COUNT = 2_000
_ENUMERATION_BATCH_SIZE = 4096
_MEAN_FIELD_STEP_COUNT = 50


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class AnnealingConfig:
    steps: int = Field(default=10_000, ge=1)
    chains: int = Field(default=100, ge=2)


def check_stack(stack: Stack) -> None:
    """Raise InputError unless the layers of `stack` define a likelihood."""
    stack.require_dense("A likelihood")
    if not all(layer.visible.is_exact and layer.hidden.is_exact for layer in stack):
        raise InputError(
            t"A likelihood needs {Setting('model.activation', 'sigmoid')}, tanh or linear."
        )


class AnnealingPath:
    """The intermediate distributions from independent units (β = 0) to `machine` (β = 1).

    A chain's state consists of the odd levels. The even levels are marginalised, which lowers the
    variance.

    Args:
        machine: The target distribution.
        data: Visible states of shape (samples, units), which set the base rates of binary units.
        rng: The generator for all sampling.
    """

    def __init__(self, machine: BoltzmannMachine, data: Tensor, rng: RandomGenerator) -> None:
        self.machine = machine
        self.rng = rng
        self.even_levels = range(0, machine.top_level + 1, 2)
        self.odd_levels = range(1, machine.top_level + 1, 2)
        self.biases = [machine.get_bias(level) for level in range(machine.top_level + 1)]
        self.base_biases = [torch.zeros_like(bias) for bias in self.biases]
        if isinstance(machine.units[0], Bernoulli):  # The data's marginals shorten the path.
            self.base_biases[0] = ((data.sum(0) + 1) / (len(data) + 2)).logit()

    @property
    def log_base_partition(self) -> float:
        """The log partition function at β = 0."""
        levels = zip(self.machine.units, self.base_biases, strict=True)
        return sum(float(units.log_partition(bias[None].double())) for units, bias in levels)

    def sample_base_states(self, chain_count: int) -> States:
        levels = zip(self.machine.units, self.base_biases, strict=True)
        return [units.sample(bias.repeat(chain_count, 1), self.rng) for units, bias in levels]

    def compute_log_weight(
        self, states: States, pre_activations: Sequence[Tensor], beta: float
    ) -> Tensor:
        """Return the unnormalised log probability at `beta` of the odd levels of `states`.

        `pre_activations` are those of the even levels at β = 1.
        """
        units = self.machine.units
        log_weight = states[1].new_zeros(len(states[1]), dtype=torch.float64)
        for level, pre_activation in zip(self.even_levels, pre_activations, strict=True):
            tempered_input = self.base_biases[level].lerp(pre_activation, beta)
            log_weight += units[level].log_partition(tempered_input)
        for level in self.odd_levels:
            x = states[level]
            log_weight += beta * (x @ self.biases[level]) - units[level].energy(x)
        return log_weight

    def anneal(self, states: States, betas: Iterable[float]) -> Tensor:
        """Run the chains from `states` through `betas`, and return their log importance weights."""
        machine = self.machine
        states = list(states)
        log_weights = states[1].new_zeros(len(states[1]), dtype=torch.float64)
        for previous_beta, beta in pairwise(betas):
            pre_activations = [
                machine.compute_pre_activation(level, states) for level in self.even_levels
            ]
            log_numerator = self.compute_log_weight(states, pre_activations, beta)
            log_denominator = self.compute_log_weight(states, pre_activations, previous_beta)
            log_weights += log_numerator - log_denominator
            for level, pre_activation in zip(self.even_levels, pre_activations, strict=True):
                tempered_input = self.base_biases[level].lerp(pre_activation, beta)
                states[level] = machine.units[level].sample(tempered_input, self.rng)
            for level in self.odd_levels:
                tempered_input = beta * machine.compute_pre_activation(level, states)
                states[level] = machine.units[level].sample(tempered_input, self.rng)
        return log_weights


def compute_exact_log_partition(machine: BoltzmannMachine) -> float | None:
    """Return `log Z` by enumerating the states of the odd or the even levels.

    Return None unless one of these sets has at most `MAX_ENUMERATED_UNIT_COUNT` units, all binary.
    """
    level_sizes = [len(machine.get_bias(level)) for level in range(machine.top_level + 1)]
    for parity in (1, 0):
        levels = range(parity, machine.top_level + 1, 2)
        unit_counts = [level_sizes[level] for level in levels]
        is_binary = all(isinstance(machine.units[level], Bernoulli) for level in levels)
        if is_binary and sum(unit_counts) <= MAX_ENUMERATED_UNIT_COUNT:
            break
    else:
        return None
    visible_bias = machine.get_bias(0)
    device = visible_bias.device
    bit_count = sum(unit_counts)
    bit_indices = torch.arange(bit_count, device=device)
    batch_log_sums = []
    for state_ids in torch.arange(1 << bit_count, device=device).split(_ENUMERATION_BATCH_SIZE):
        bits = (state_ids[:, None] >> bit_indices & 1).to(visible_bias.dtype)
        states = [visible_bias] * len(level_sizes)  # Placeholders for the marginalised levels.
        for level, x in zip(levels, bits.split(unit_counts, 1), strict=True):
            states[level] = x
        log_weights = sum(states[level] @ machine.get_bias(level) for level in levels)
        for level in range(1 - parity, machine.top_level + 1, 2):
            pre_activation = machine.compute_pre_activation(level, states)
            log_weights += machine.units[level].log_partition(pre_activation)
        batch_log_sums.append(torch.as_tensor(log_weights).double().logsumexp(0))
    return float(torch.stack(batch_log_sums).logsumexp(0))


@torch.no_grad()
def estimate_log_partition(
    stack: Stack, holdout_inputs: Tensor, config: AnnealingConfig, rng: RandomGenerator
) -> dict[str, float]:
    """Return estimates of `log Z`, keyed by method.

    AIS (Neal, 2001) tends to underestimate `log Z`, and so to overestimate the likelihood. Reverse
    AIS (Burda et al., 2015) starts from `holdout_inputs`, and has the opposite bias.
    """
    machine = BoltzmannMachine.from_stack(stack)
    visible_states = _sample_directed_layers(stack, machine, holdout_inputs, rng)[0]
    path = AnnealingPath(machine, visible_states, rng)
    betas = torch.linspace(0, 1, config.steps + 1).tolist()
    log_offset = path.log_base_partition - math.log(config.chains)

    log_weights = path.anneal(path.sample_base_states(config.chains), betas).cpu()
    resamples = log_weights[rng.integers(config.chains, _BOOTSTRAP_RESAMPLE_COUNT, config.chains)]
    low, high = resamples.logsumexp(1).quantile(log_weights.new_tensor([0.025, 0.975])).tolist()

    initial_states = visible_states[rng.integers(len(visible_states), config.chains)]
    _, pre_activations = machine.run_mean_field(initial_states, _MEAN_FIELD_STEP_COUNT)
    posterior_states = [
        units.sample(pre_activation, rng)
        for units, pre_activation in zip(machine.units, pre_activations, strict=True)
    ]
    reverse_log_weights = path.anneal(posterior_states, betas[::-1])
    estimates = {
        "ais": log_offset + float(log_weights.logsumexp(0)),
        "ais_low": log_offset + high,  # "low" and "high" refer to the resulting likelihood.
        "ais_high": log_offset + low,
        "reverse_ais": path.log_base_partition - float(reverse_log_weights.mean()),
    }
    exact_value = compute_exact_log_partition(machine)
    return estimates if exact_value is None else {"exact": exact_value, **estimates}


@torch.no_grad()
def compute_log_weights(stack: Stack, v: Tensor, rng: RandomGenerator) -> Tensor:
    """Return `log p(v) + log Z` per sample: exact for an RBM, and otherwise a variational bound."""
    machine = BoltzmannMachine.from_stack(stack)
    x, log_ratio = _sample_directed_layers(stack, machine, v, rng)
    return log_ratio + machine.compute_log_weight_bound(x)


def _sample_directed_layers(
    stack: Stack, machine: BoltzmannMachine, x: Tensor, rng: RandomGenerator
) -> tuple[Tensor, Tensor]:
    """Return sampled visible states of `machine`, and `log p − log q` of the layers below it."""
    log_ratio = x.new_zeros(len(x))
    for layer in list(stack)[: len(stack) - machine.top_level]:
        pre_activation = layer.up(x)
        h = layer.hidden.sample(pre_activation, rng)
        negative_log_q = layer.hidden.cross_entropy(pre_activation, h)
        negative_log_p = layer.visible.cross_entropy(layer.down(h), x)
        log_ratio += negative_log_q - negative_log_p
        x = h
    return x, log_ratio
