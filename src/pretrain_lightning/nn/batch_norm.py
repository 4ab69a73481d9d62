"""Batch normalisation during training, which is folded into the weights afterwards."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pretrain_lightning.nn.layers import Layer
from pretrain_lightning.nn.members import get_simd_padding
from pretrain_lightning.nn.network import Network, Perturbation

_EPSILON = 1e-5
_MAX_STATISTICS_BATCH_COUNT = 30
_STATISTICS_BATCH_SIZE = 64


def normalize_batch(
    layer: Layer, x: Tensor, gain: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """Normalise each channel of the pre-activation `x` of `layer` with its batch statistics.

    The result has the mean `bias` (default 0) and the standard deviation `gain` (default 1).
    """
    if x.dim() == -layer.row_axis:
        return torch.batch_norm(x, gain, bias, None, None, True, 0, _EPSILON, True)
    # Concatenate the members' channels, and pad to the SIMD width so that all round identically.
    member_count, _, width = x.shape
    channel_count = member_count * width
    padding = (0, get_simd_padding(channel_count))
    flat_x = functional.pad(x.transpose(0, 1).flatten(1), padding)
    flat_gain = None if gain is None else functional.pad(gain.flatten(), padding)
    flat_bias = None if bias is None else functional.pad(bias.flatten(), padding)
    normalized = normalize_batch(layer, flat_x, flat_gain, flat_bias)[:, :channel_count]
    return normalized.unflatten(1, (member_count, width)).transpose(0, 1).contiguous()


class BatchNormNetwork(Network):
    """A copy of `network` with batch normalisation before the activation of each layer."""

    def __init__(self, network: Network) -> None:
        nn.Module.__init__(self)
        self.stack = copy.deepcopy(network.stack)
        self.head = copy.deepcopy(network.head)
        self.dropconnect = 0
        self.gain = nn.ParameterList(torch.ones_like(layer.hidden_bias) for layer in self.stack)
        self.bias = nn.ParameterList(torch.zeros_like(layer.hidden_bias) for layer in self.stack)

    def apply_layer(self, layer_index: int, x: Tensor, perturbation: Perturbation | None) -> Tensor:
        layer = self.stack[layer_index]
        gain = self.gain[layer_index]
        pre_activation = layer.up(layer.reshape_inputs(x), bias=False)
        pre_activation = normalize_batch(layer, pre_activation, gain, self.bias[layer_index])
        if perturbation and perturbation.noise_std:
            noise_std = perturbation.noise_std * layer.broadcast_over_channels(gain)
            noise = perturbation.noise.normal(pre_activation)
            pre_activation = pre_activation.addcmul(noise, noise_std)
        return layer.activate(pre_activation)

    @torch.no_grad()
    def fold_into(self, network: Network, x: Tensor) -> None:
        """Copy the weights to `network`, folding in the statistics of the uncorrupted batch `x`."""
        for source_layer, target_layer, gain, bias in zip(
            self.stack, network.stack, self.gain, self.bias, strict=True
        ):
            pre_activation = source_layer.up(source_layer.reshape_inputs(x), bias=False)
            mean = source_layer.compute_channel_means(pre_activation)
            centred = pre_activation - source_layer.broadcast_over_channels(mean)
            inverse_std = (source_layer.compute_channel_means(centred**2) + _EPSILON).rsqrt()
            channel_shape = source_layer.weight.shape[: source_layer.row_axis + 1]
            scales = (gain * inverse_std).view(*channel_shape, *[1] * source_layer.visible.axes)
            target_layer.weight.copy_(source_layer.weight * scales)
            target_layer.hidden_bias.copy_(bias - mean * gain * inverse_std)
            x = target_layer(x)
        network.head.load_state_dict(self.head.state_dict())


@torch.no_grad()
def update_batch_norm_statistics(
    module: nn.Module,
    forward: Callable[[Tensor], object],
    sample_count: int,
    max_sample_count: float = math.inf,
) -> None:
    """Re-estimate the running statistics on uncorrupted samples, after training on corrupted ones.

    `swa_utils.update_bn` would also reset frozen norms and those that `forward` does not reach.

    Args:
        module: Module whose normalisation layers are updated.
        forward: Function that runs `module` on the samples with the given indices.
        sample_count: Number of samples to draw indices from.
        max_sample_count: Limit on the number of samples processed. At least 2 batches run.
    """
    norms: Any = [
        submodule
        for submodule in module.modules()
        if getattr(submodule, "track_running_stats", False)
    ]
    if not norms:
        return
    momenta = [norm.momentum for norm in norms]
    generator = torch.Generator().manual_seed(0)
    batch_limit = min(_MAX_STATISTICS_BATCH_COUNT, max_sample_count / _STATISTICS_BATCH_SIZE)
    try:
        for batch_index in range(int(max(2, batch_limit))):
            for norm in norms:
                norm.momentum = 1 / (batch_index + 1)  # The cumulative mean over the batches.
            forward(torch.randperm(sample_count, generator=generator)[:_STATISTICS_BATCH_SIZE])
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
