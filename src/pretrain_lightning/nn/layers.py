"""Layers with one tied weight between visible and hidden units."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pretrain_lightning.nn.matmul import linear, matmul
from pretrain_lightning.nn.units import Units

MACS_PER_ACTIVATION = 60
"""Number of multiply-adds that take as long as writing one activation."""


class Layer(nn.Module, ABC):
    """A layer with the energy `E(v, h) = −hᵀWv − bᵀh − cᵀv`, plus the energies of its units.

    `v` has shape (batch, *input_shape), and `h` has shape (batch, *hidden_shape). Biases apply to
    axis 1: the units of a dense layer, or the channels of a convolution. `weight` has torch's
    layout. A dense layer may also have a leading member axis; see `nn.members`.
    """

    input_shape: tuple[int, ...]
    hidden_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    """Shape of one sample's hidden units after pooling."""
    down_weight: nn.Parameter | None

    def __init__(self, weight_shape: Sequence[int], visible: Units, hidden: Units) -> None:
        super().__init__()
        self.visible = visible
        self.hidden = hidden
        visible.axes = len(weight_shape) - 1
        hidden.axes = len(weight_shape) - 1
        self.row_axis = -len(weight_shape)
        """Negative index of the batch axis."""
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(tuple(weight_shape))))
        self.hidden_bias = nn.Parameter(torch.zeros(weight_shape[0]))
        self.visible_bias = nn.Parameter(torch.zeros(weight_shape[1]))
        self.register_parameter("down_weight", None)
        self.down_gain = 1.0
        """Factor on the weight in `down`. Only the first and last layers of a DBM change it."""

    @abstractmethod
    def up(self, v: Tensor, *, bias: bool = True) -> Tensor:
        """Return the pre-activation of the hidden units: `Wv + b`, or `Wv` if `bias` is False."""

    @abstractmethod
    def transposed(self, h: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `weightᵀ h + bias`, for any `weight` with the shape of this layer's."""

    @abstractmethod
    def correlate(self, v: Tensor, h: Tensor) -> Tensor:
        """Return `Σ hvᵀ` over the batch, with the shape of `weight`."""

    def down(self, h: Tensor) -> Tensor:
        """Return the pre-activation of the visible units, `Wᵀh + c`."""
        weight = self.weight if self.down_weight is None else self.down_weight
        h = h if self.down_gain == 1 else h * self.down_gain
        return self.transposed(h, weight, self.visible_bias)

    def reshape_inputs(self, inputs: Tensor) -> Tensor:
        """Reshape the batch `inputs` to (batch, *input_shape)."""
        return inputs.reshape(len(inputs), *self.input_shape)

    def encode(self, v: Tensor) -> Tensor:
        return self.hidden.mean(self.up(v))

    def decode(self, h: Tensor) -> Tensor:
        return self.visible.mean(self.down(h))

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the hidden activations after pooling, which are the next layer's inputs."""
        return self.activate(self.up(self.reshape_inputs(inputs)))

    def activate(self, pre_activation: Tensor) -> Tensor:
        """Apply the activation and any pooling to the hidden units' `pre_activation`."""
        return self.hidden.mean(pre_activation)

    def unpool(self, output: Tensor) -> Tensor:
        """Return hidden activations whose pooled values approximate `output`."""
        return output.reshape(len(output), *self.output_shape)

    def free_energy(self, v: Tensor) -> Tensor:
        """Return `−log Σₕ exp(−E(v, h))` per sample. More probable samples have lower values."""
        bias_term = self.visible.sum_per_sample(v * self.broadcast_over_channels(self.visible_bias))
        visible_energy = self.visible.energy(v) - bias_term
        return visible_energy - self.hidden.log_partition(self.up(v))

    @property
    def mac_count(self) -> int:
        """Number of multiply-adds in one product, per sample and member."""
        return self.weight.shape[self.row_axis :].numel() * math.prod(self.hidden_shape[1:])

    def broadcast_over_channels(self, values: Tensor) -> Tensor:
        """Reshape the per-channel `values` so that they broadcast against a batch."""
        return values if self.row_axis == -2 else values.view(-1, *[1] * (-self.row_axis - 2))

    def compute_channel_sums(self, x: Tensor) -> Tensor:
        """Sum `x` over samples and positions, as the gradient of a bias requires."""
        if self.row_axis == -2:
            return x.sum(-2, keepdim=x.dim() > 2)
        return x.sum((0, *range(2, x.dim())))

    def compute_channel_means(self, x: Tensor) -> Tensor:
        sums = self.compute_channel_sums(x)
        return sums * (sums.numel() / x.numel())

    def compute_reconstruction_error(self, v: Tensor) -> Tensor:
        return self.visible.compute_squared_error(v, self.decode(self.encode(v)))

    def untie(self) -> None:
        """Give the decoder a separate copy of the weight, `down_weight`."""
        if self.down_weight is None:
            self.down_weight = nn.Parameter(self.weight.detach().clone())

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}down_weight" in state_dict:
            self.untie()
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"{self.input_shape} -> {self.output_shape}"


class Dense(Layer):
    """A fully connected layer."""

    def __init__(self, input_count: int, output_count: int, visible: Units, hidden: Units) -> None:
        super().__init__((output_count, input_count), visible, hidden)
        self.input_shape = (input_count,)
        self.hidden_shape = (output_count,)
        self.output_shape = (output_count,)

    def reshape_inputs(self, inputs: Tensor) -> Tensor:
        return inputs.flatten(self.weight.dim() - 1) if inputs.dim() > 1 else inputs[:, None]

    def up(self, v: Tensor, *, bias: bool = True) -> Tensor:
        return linear(v, self.weight, self.hidden_bias if bias else None)

    def unpool(self, output: Tensor) -> Tensor:
        return output

    def transposed(self, h: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return matmul(h, weight, bias)

    def correlate(self, v: Tensor, h: Tensor) -> Tensor:
        return matmul(h.mT, v)
