"""Layers as one undirected model: an RBM for a single layer, and otherwise a DBM."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pretrain_lightning.nn.layers import Layer
from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.nn.stack import Stack

States = list[Tensor]
"""One batch per level of units. Level 0 is visible; level i is the hidden units of layer i - 1."""


class BoltzmannMachine:
    """An RBM or a DBM over `layers`.

    An inner level averages its bottom-up and top-down pre-activations; see `Stack.couple_layers`.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = list(layers)
        self.units = [layers[0].visible, *(layer.hidden for layer in layers)]
        self.top_level = len(self.layers)

    @classmethod
    def from_stack(cls, stack: Stack) -> BoltzmannMachine:
        """Return the full DBM if `stack` is one, and otherwise the top RBM of a belief network."""
        return cls(list(stack) if stack.boltzmann else [stack[-1]])

    def compute_pre_activation(
        self, level: int, states: States, bottom_up: Tensor | None = None
    ) -> Tensor:
        """Return the pre-activation of `level`, given the `states` of its adjacent levels.

        `bottom_up` is the contribution of the level below, if it is already computed.
        """
        if level == 0:
            return self.layers[0].down(states[1])
        if bottom_up is None:
            bottom_up = self.layers[level - 1].up(states[level - 1])
        if level == self.top_level:
            return bottom_up
        return bottom_up.lerp(self.layers[level].down(states[level + 1]), 0.5)

    def get_bias(self, level: int) -> Tensor:
        """Return the mean of the biases that the adjacent layers have for `level`."""
        biases: list[Tensor] = []
        if level > 0:
            biases.append(self.layers[level - 1].hidden_bias)
        if level < self.top_level:
            biases.append(self.layers[level].visible_bias)
        return torch.stack(biases).mean(0)

    def run_mean_field(self, v: Tensor, step_count: int) -> tuple[States, States]:
        """Return the means and the pre-activations of all levels after `steps` updates.

        Level 0 of both lists is `v`.
        """
        means = [v]
        pre_activations = [v]
        for layer in self.layers:
            pre_activations.append(layer.up(means[-1]))
            means.append(layer.hidden.mean(pre_activations[-1]))
        first_bottom_up = pre_activations[1]
        for _ in range(step_count if self.top_level > 1 else 0):
            for level in range(1, self.top_level + 1):
                pre_activations[level] = self.compute_pre_activation(
                    level, means, first_bottom_up if level == 1 else None
                )
                means[level] = self.units[level].mean(pre_activations[level])
        return means, pre_activations

    def run_gibbs(self, states: States, step_count: int, rng: RandomGenerator) -> States:
        """Return the states after `step_count` block Gibbs steps from `states`.

        Levels of equal parity are conditionally independent. Even levels are sampled first.
        """
        states = list(states)
        for _ in range(step_count):
            for level in (*range(0, self.top_level + 1, 2), *range(1, self.top_level + 1, 2)):
                pre_activation = self.compute_pre_activation(level, states)
                states[level] = self.units[level].sample(pre_activation, rng)
        return states

    def sample_initial_states(self, chain_count: int, rng: RandomGenerator) -> States:
        """Sample `chain_count` states of every level at zero pre-activation."""
        shapes = [self.layers[0].input_shape, *(layer.hidden_shape for layer in self.layers)]
        return [
            units.sample(self.layers[0].weight.new_zeros(chain_count, *shape), rng)
            for units, shape in zip(self.units, shapes, strict=True)
        ]

    def compute_log_weight_bound(self, v: Tensor, step_count: int = 50) -> Tensor:
        """Return the per-sample mean-field bound on `log p(v) + log Z`, exact for an RBM."""
        means, pre_activations = self.run_mean_field(v, step_count)
        bound = (v * self.get_bias(0)).sum(-1) - self.units[0].energy(v)
        for level, layer in enumerate(self.layers, start=1):
            weight_scale = 1.0 if level == self.top_level else 0.5
            bottom_up = weight_scale * layer.up(means[level - 1], bias=False) + self.get_bias(level)
            bound += layer.hidden.log_partition(pre_activations[level])
            bound += (means[level] * (bottom_up - pre_activations[level])).sum(-1)
        return bound


def reconstruct_inputs(stack: Stack, inputs: Tensor) -> Tensor:
    """Encode and decode `inputs`, through the mean field if `stack` is a DBM. Keep their shape."""
    if stack.boltzmann:
        means, _ = BoltzmannMachine.from_stack(stack).run_mean_field(inputs, step_count=10)
        return stack[0].decode(means[1])
    return stack[0].visible.mean(stack.down(stack(inputs))).reshape(inputs.shape)


def can_sample(stack: Stack) -> bool:
    """Return whether all hidden units of `stack` define an exact distribution."""
    return all(layer.hidden.is_exact for layer in stack)


@torch.no_grad()
def sample_inputs(stack: Stack, sample_count: int, step_count: int, rng: RandomGenerator) -> Tensor:
    """Run `step_count` Gibbs steps in the undirected layers, and then one ancestral pass.

    Return the means of the visible units, with shape (`sample_count`, inputs).
    """
    machine = BoltzmannMachine.from_stack(stack)
    states = machine.run_gibbs(machine.sample_initial_states(sample_count, rng), step_count, rng)
    pre_activation = machine.compute_pre_activation(0, states)
    for layer_index in reversed(range(len(stack) - machine.top_level)):
        layer = stack[layer_index]
        layer_output = stack[layer_index + 1].visible.sample(pre_activation, rng)
        pre_activation = layer.down(layer.unpool(layer_output))
    return stack[0].visible.mean(pre_activation).flatten(1)
