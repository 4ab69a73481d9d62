"""Pretraining on tables with swap noise."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from pretrain_lightning.errors import validate_arguments
from pretrain_lightning.nn.matmul import linear
from pretrain_lightning.nn.members import apply_with_simd_padding
from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.objectives.base import Gradients, JointObjective, differentiate_loss
from pretrain_lightning.objectives.optimizer import Fraction
from pretrain_lightning.transforms.tabular import SwapNoise


class SwapDenoising(JointObjective):
    """Detection and reconstruction of columns that were swapped between rows (Yoon et al., 2020).

    The decoder is discarded afterwards. The first layer also learns to reconstruct its inputs,
    which `score` requires.

    Args:
        noise: Fraction of columns that are swapped.
    """

    takes_members = True
    is_static = True

    @validate_arguments
    def __init__(self, *, noise: Fraction = 0.3, **optimizer: Any) -> None:
        super().__init__(**optimizer)
        self.noise = noise

    def prepare_stack(self, stack: Stack) -> None:
        stack.require_dense("columns")

    def setup(self, layer: Stack, v: Tensor) -> None:
        output_count = v.shape[-1] + layer.column_count
        last_layer = layer[-1]
        weight_shape = (*last_layer.weight.shape[:-2], output_count, *last_layer.output_shape)
        self.weight = nn.Parameter(v.new_zeros(weight_shape))
        self.bias = nn.Parameter(v.new_zeros(*last_layer.hidden_bias.shape[:-1], output_count))

    def compute_gradients(self, layer: Stack, v: Tensor, rng: RandomGenerator) -> Gradients:
        corrupted, swap_mask = SwapNoise.from_stack(layer, self.noise).swap_columns(v, rng)
        first_layer, *upper_layers = layer
        first_hidden = first_layer(corrupted)
        features = first_hidden
        for upper_layer in upper_layers:
            features = upper_layer(features)
        outputs = linear(features, self.weight, self.bias).float()
        reconstruction, swap_logits = outputs.split([v.shape[-1], swap_mask.shape[-1]], -1)
        variance = (v - v.mean(-2, keepdim=True)).square().mean((-2, -1)).float() + 1e-6
        errors = (reconstruction - v).square() + (first_layer.decode(first_hidden) - v).square()
        signed_logits = swap_logits * (1 - 2 * swap_mask)
        cross_entropy = apply_with_simd_padding(functional.softplus, signed_logits)
        loss = errors.mean((-2, -1)) / variance + cross_entropy.mean((-2, -1))
        return differentiate_loss(loss, [*layer.parameters(), *self.parameters()])
