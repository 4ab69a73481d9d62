"""The deep Boltzmann machine, which trains all layers of a pretrained stack jointly."""

from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from pretrain_lightning.errors import validate_arguments
from pretrain_lightning.nn.boltzmann import BoltzmannMachine
from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.objectives.base import Gradients, JointObjective
from pretrain_lightning.objectives.rbm import (
    centre_gradients,
    compute_contrastive_gradients,
    update_running_mean,
)


class DBM(JointObjective):
    """The deep Boltzmann machine (Salakhutdinov and Hinton, 2009).

    Earlier steps pretrain the first and the last layer with doubled weights. Units are centred
    (Montavon and Müller, 2012); otherwise the top layer tends to degenerate into a bias.

    Args:
        mean_field_steps: Number of mean-field updates that infer the hidden units from the data.
        k: Number of Gibbs steps of the persistent chains per update.
    """

    @validate_arguments
    def __init__(
        self, *, mean_field_steps: PositiveInt = 10, k: PositiveInt = 5, **optimizer: Any
    ) -> None:
        super().__init__(**optimizer)
        self.mean_field_steps = mean_field_steps
        self.k = k

    def prepare_stack(self, stack: Stack) -> None:
        stack.require_dense("dbm")
        stack.couple_layers()

    @torch.no_grad()
    def compute_gradients(self, layer: Stack, v: Tensor, rng: RandomGenerator) -> Gradients:
        machine = BoltzmannMachine.from_stack(layer)
        state = self.state
        means, _ = machine.run_mean_field(v, self.mean_field_steps)
        chains = [state.get(f"level{level}", mean) for level, mean in enumerate(means)]
        chains = machine.run_gibbs(chains, self.k, rng)
        centres = [
            update_running_mean(state.get(f"centre{level}"), layer[0], mean)
            for level, mean in enumerate(means)
        ]
        for level, (chain, centre) in enumerate(zip(chains, centres, strict=True)):
            state[f"level{level}"] = chain
            state[f"centre{level}"] = centre

        gradients: dict[Tensor, Tensor] = {}
        bias_gradients = [
            chain.mean(0) - mean.mean(0) for mean, chain in zip(means, chains, strict=True)
        ]
        for level, tied_layer in enumerate(layer):
            next_level = level + 1
            uncentred = compute_contrastive_gradients(
                tied_layer, means[level], means[next_level], chains[level], chains[next_level]
            )
            centred = centre_gradients(tied_layer, centres[level], centres[next_level], uncentred)
            gradients[tied_layer.weight] = centred.weight
            # An inner level uses half of each adjacent weight.
            weight_scale = 1 if next_level == machine.top_level else 0.5
            visible_correction = weight_scale * (centred.visible_bias - uncentred.visible_bias)
            hidden_correction = weight_scale * (centred.hidden_bias - uncentred.hidden_bias)
            bias_gradients[level] = bias_gradients[level] + visible_correction
            bias_gradients[next_level] = bias_gradients[next_level] + hidden_correction
        for level, tied_layer in enumerate(layer):
            gradients[tied_layer.visible_bias] = bias_gradients[level]
            gradients[tied_layer.hidden_bias] = bias_gradients[level + 1]
        errors = layer.visible.compute_squared_error(v, layer[0].decode(means[1]))
        return Gradients(errors.mean(), gradients)
