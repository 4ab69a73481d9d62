"""The wake-sleep algorithm, which trains all layers of a deep belief network jointly."""

from typing import Any

import torch
from torch import Tensor

from pretrain_lightning.nn.boltzmann import reconstruct_inputs
from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.objectives.base import MAX_LOGGED_SAMPLES, Gradients, JointObjective
from pretrain_lightning.objectives.rbm import RBM


class WakeSleep(JointObjective, RBM):
    """The up-down algorithm for a deep belief network (Hinton et al., 2006).

    The settings of `RBM` apply to the top layer, which remains an RBM.
    """

    takes_members = False

    def prepare_stack(self, stack: Stack) -> None:
        stack.require_dense("wake_sleep")

    def setup(self, layer: Stack, v: Tensor) -> None:
        for directed_layer in list(layer)[:-1]:
            directed_layer.untie()

    @torch.no_grad()
    def compute_gradients(self, layer: Stack, v: Tensor, rng: RandomGenerator) -> Gradients:  # type: ignore[override]
        *directed_layers, top_layer = layer
        x = v
        gradients: dict[Any, Tensor] = {}
        # Wake phase: train the generative weights on states that are inferred from the data.
        for directed_layer in directed_layers:
            h = directed_layer.hidden.sample(directed_layer.up(x), rng)
            delta = (directed_layer.decode(h) - x) / len(x)
            gradients[directed_layer.down_weight] = directed_layer.correlate(delta, h)
            gradients[directed_layer.visible_bias] = delta.sum(0)
            x = h
        h, top_gradients = self.run_contrastive_divergence(top_layer, x, rng)
        # Sleep phase: train the recognition weights on states that the model generates.
        for directed_layer in reversed(directed_layers):
            x = directed_layer.visible.sample(directed_layer.down(h), rng)
            delta = (directed_layer.encode(x) - h) / len(x)
            gradients[directed_layer.weight] = directed_layer.correlate(x, delta)
            gradients[directed_layer.hidden_bias] = delta.sum(0)
            h = x
        logged_v = v[:MAX_LOGGED_SAMPLES]
        errors = layer.visible.compute_squared_error(logged_v, reconstruct_inputs(layer, logged_v))
        return Gradients(errors.mean(), gradients | top_gradients)
