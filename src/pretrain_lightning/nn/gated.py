"""Learned gates on the columns of a table, which are folded into the weights after training."""

import copy

import torch
from torch import Tensor, nn

from pretrain_lightning.nn.network import Network, Perturbation


class FeatureGatedNetwork(Network):
    """A copy of `network` with one multiplicative gate per column, shared by its inputs."""

    def __init__(self, network: Network) -> None:
        nn.Module.__init__(self)
        self.stack = copy.deepcopy(network.stack)
        self.head = copy.deepcopy(network.head)
        self.dropconnect = network.dropconnect
        bias = self.stack[0].hidden_bias
        self.gain = nn.Parameter(bias.new_ones(*bias.shape[:-1], self.stack.column_count))

    def apply_layer(self, layer_index: int, x: Tensor, perturbation: Perturbation | None) -> Tensor:
        if layer_index == 0:
            x = x * self.stack.expand_to_inputs(self.gain)
        return super().apply_layer(layer_index, x, perturbation)

    @torch.no_grad()
    def fold_into(self, network: Network, x: Tensor) -> None:
        """Copy the weights to `network`, folding the gates into its first layer. Ignore `x`."""
        network.stack.load_state_dict(self.stack.state_dict())
        network.head.load_state_dict(self.head.state_dict())
        network.stack[0].weight.mul_(self.stack.expand_to_inputs(self.gain))
