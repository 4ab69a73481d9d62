"""A stack with a supervised head, and the noise that regularises its training."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pretrain_lightning.nn.layers import Dense
from pretrain_lightning.nn.matmul import linear
from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.nn.stack import Stack

_QUANTILES = torch.special.ndtri((torch.arange(16) + 0.5) / 16).tolist()


class Perturbation(NamedTuple):
    """The stochastic regularisation of one forward pass in training."""

    noise: RandomGenerator
    input_dropout: float = 0.0
    dropout: float = 0.0
    """Dropout probability of hidden activations, except for the inputs of a convolution."""
    noise_std: float = 0.0
    """Standard deviation of the noise that `BatchNormNetwork` adds to its pre-activations."""
    corrupt_inputs: Callable[[Tensor], Tensor] | None = None
    """Corruption of the batch before the first layer, such as swap noise."""


class Network(nn.Module):
    """A stack with a linear head.

    Args:
        stack: The layers below the head, which are not copied.
        outputs: Number of classes, or of regression targets.
        dropconnect: Probability of dropping each weight of a dense layer, per training sample.

    Example:
        >>> Network(Stack.dense([64, 32]), 10)(torch.rand(5, 64)).shape
        torch.Size([5, 10])
    """

    def __init__(self, stack: Stack, outputs: int, dropconnect: float = 0) -> None:
        super().__init__()
        self.stack = stack
        self.dropconnect = dropconnect
        self.head = nn.Linear(math.prod(stack[-1].output_shape), outputs)

    def forward(self, x: Tensor, perturbation: Perturbation | None = None) -> Tensor:
        x = self.compute_features(x, perturbation).flatten(self.head.weight.dim() - 1)
        if perturbation:
            x = perturbation.noise.dropout(x, perturbation.dropout)
        return linear(x, self.head.weight, self.head.bias)

    def compute_features(
        self, x: Tensor, perturbation: Perturbation | None = None, layer_count: int | None = None
    ) -> Tensor:
        """Return the output of the first `layers` layers for the batch `x`, by default of all."""
        if perturbation and perturbation.corrupt_inputs:
            x = perturbation.corrupt_inputs(x)
        for layer_index, layer in enumerate(list(self.stack)[:layer_count]):
            if perturbation and layer_index == 0:
                x = perturbation.noise.dropout(x, perturbation.input_dropout)
            elif perturbation and isinstance(layer, Dense):
                x = perturbation.noise.dropout(x, perturbation.dropout)
            x = self.apply_layer(layer_index, x, perturbation)
        return x

    def apply_layer(self, layer_index: int, x: Tensor, perturbation: Perturbation | None) -> Tensor:
        """Return the output of the layer at `layer_index` for its input `x`."""
        layer = self.stack[layer_index]
        if not (self.dropconnect and isinstance(layer, Dense)):
            return layer.activate(layer.up(layer.reshape_inputs(x)))
        mean, std = compute_pre_activation_moments(
            layer.reshape_inputs(x), layer.weight, layer.hidden_bias, self.dropconnect
        )
        if perturbation:
            return layer.activate(mean.addcmul(std, perturbation.noise.normal(std)))
        return compute_expected_activation(layer.activate, mean, std)


class Ensemble(nn.Module):
    """The average of networks that were fine-tuned on different folds."""

    def __init__(self, members: Iterable[nn.Module], *, is_classifier: bool) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(members)
        self.is_classifier = is_classifier

    def forward(self, x: Tensor) -> Tensor:
        """Return the log of the mean probabilities for a classifier, otherwise the mean output."""
        outputs = torch.stack([member(x) for member in self.members])
        if self.is_classifier:
            return outputs.log_softmax(-1).logsumexp(0) - math.log(len(self.members))
        return outputs.mean(0)


TrainedModule = Stack | Network | Ensemble


def get_networks(module: TrainedModule) -> list[Network]:
    if isinstance(module, Ensemble):
        return list(module.members)
    return [module] if isinstance(module, Network) else []


def get_stack(module: TrainedModule) -> Stack:
    """Return the stack of `module`, or of its first member if it is an ensemble."""
    return module if isinstance(module, Stack) else get_networks(module)[0].stack


def compute_pre_activation_moments(
    x: Tensor, weight: Tensor, bias: Tensor, drop_probability: float
) -> tuple[Tensor, Tensor]:
    """Return the mean and standard deviation of `linear(x, weight, bias)` under DropConnect.

    A sum over many masked weights is approximately Gaussian, so two products simulate an
    independent mask per sample (Wan et al., 2013).
    """
    variance = linear(x * x, weight * weight) * (drop_probability / (1 - drop_probability))
    return linear(x, weight, bias), (variance + 1e-12).sqrt()


def compute_expected_activation(
    activation: Callable[[Tensor], Tensor], mean: Tensor, std: Tensor
) -> Tensor:
    """Average `activation` over fixed quantiles of N(`mean`, `std`²), for DropConnect inference."""
    total = torch.zeros_like(mean, dtype=torch.promote_types(mean.dtype, torch.float32))
    for quantile in _QUANTILES:
        total = total + activation(mean.add(std, alpha=quantile))
    return total / len(_QUANTILES)
