"""A sequence of tied layers, and the folding of input scaling into weights."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from pretrain_lightning.errors import InputError
from pretrain_lightning.messages import Setting
from pretrain_lightning.nn.architecture import Activation, LayerSpec, build_layers
from pretrain_lightning.nn.layers import Dense, Layer
from pretrain_lightning.nn.units import Units
from pretrain_lightning.nn.user_module import UserModuleLayer


class Stack(nn.Module):
    """A sequence of tied layers, where the output of one layer is the visible units of the next.

    Args:
        layers: The layers, from the input to the output.

    Example:
        >>> stack = Stack.dense([64, 32, 16])
        >>> stack(torch.rand(5, 64)).shape
        torch.Size([5, 16])
    """

    def __init__(self, layers: Iterable[Layer]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.boltzmann = False
        """Whether the layers form a deep Boltzmann machine instead of a deep belief network."""
        self.columns: Tensor | None
        """Index of the table column of each input, or None if each input is a separate column."""
        self.register_buffer("columns", None, persistent=False)
        self.column_count = math.prod(self[0].input_shape)

    @classmethod
    def dense(
        cls, sizes: Sequence[int], activation: Activation = "sigmoid", visible: str = "sigmoid"
    ) -> Stack:
        """Build dense layers of `sizes`, input first. `visible="gaussian"` suits z-scores."""
        specs = [LayerSpec(size=size, activation=activation) for size in sizes[1:]]
        return cls(build_layers(sizes[:1], visible, specs))

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Layer]:
        return cast(Iterator[Layer], iter(self.layers))

    def __getitem__(self, index: int) -> Layer:
        return cast(Layer, self.layers[index])

    @property
    def mac_count(self) -> int:
        """Number of multiply-adds per sample in the largest product."""
        return max(layer.mac_count for layer in self)

    @property
    def max_width(self) -> int:
        """Maximum number of input or hidden values per sample in any layer."""
        return max(
            math.prod(shape) for layer in self for shape in (layer.input_shape, layer.hidden_shape)
        )

    @property
    def visible(self) -> Units:
        return self[0].visible

    def group_inputs(self, column_indices: Sequence[int]) -> None:
        """Assign input i to the table column `column_indices[i]`."""
        self.columns = torch.tensor(column_indices, device="cpu")
        self.column_count = max(column_indices) + 1

    def expand_to_inputs(self, values: Tensor) -> Tensor:
        """Expand `values` from shape (..., columns) to (..., inputs)."""
        return values if self.columns is None else values.index_select(-1, self.columns)

    def reshape_inputs(self, inputs: Tensor) -> Tensor:
        return self[0].reshape_inputs(inputs)

    def forward(self, x: Tensor, depth: int | None = None) -> Tensor:
        """Return the output of the first `depth` layers, by default of all."""
        for layer in list(self)[:depth]:
            x = layer(x)
        return x

    def compute_code(self, inputs: Tensor) -> Tensor:
        """Return the last pre-activation, which distinguishes samples whose outputs saturate."""
        last_layer = self[-1]
        return last_layer.up(last_layer.reshape_inputs(self(inputs, len(self) - 1))).flatten(1)

    def down(self, output: Tensor, depth: int | None = None) -> Tensor:
        """Decode `output`, from the first `depth` layers, to the pre-activation of the inputs."""
        first_layer, *upper_layers = list(self)[:depth]
        for layer in reversed(upper_layers):
            output = layer.decode(layer.unpool(output))
        return first_layer.down(first_layer.unpool(output))

    @property
    def is_dense(self) -> bool:
        return all(isinstance(layer, Dense) for layer in self)

    @property
    def is_tied(self) -> bool:
        return not isinstance(self[0], UserModuleLayer)

    def require_tied(self, purpose: str) -> None:
        if not self.is_tied:
            raise InputError(
                t"{purpose} needs a built-in model, and this one is {Setting('model', 'module')}."
            )

    def require_dense(self, purpose: str) -> None:
        if not self.is_dense:
            raise InputError(f"{purpose} needs dense layers. Use a model without convolutions.")

    def couple_layers(self) -> None:
        """Convert the stack to a DBM, whose inner units receive half of each adjacent input.

        `up` is unchanged, so the stack still encodes. The first layer's weight is therefore doubled
        in `up`, and the last layer's in `down` (Salakhutdinov and Hinton, 2009).
        """
        self.boltzmann = True
        if len(self) > 1:
            self[0].down_gain = 0.5
            self[-1].down_gain = 2.0

    @torch.no_grad()
    def scale_for_backprop(self) -> Stack:
        """Rescale the initial weights, which suit pretraining, for training without pretraining."""
        for layer_index, layer in enumerate(self):
            layer.weight.mul_(layer.hidden.gain)
            if layer_index > 0:  # Cancel the offset of the inputs: sigmoid(0) is 0.5.
                input_offset = layer.visible.mean(torch.zeros_like(layer.visible_bias))
                layer.hidden_bias.sub_(compute_weighted_sums(layer.weight, input_offset))
        return self


def compute_weighted_sums(weight: Tensor, values: Tensor) -> Tensor:
    """Return the input of each hidden channel, if the visible channels are constant at `values`."""
    return (weight * broadcast_over_inputs(values, weight)).flatten(1).sum(1)


@torch.no_grad()
def fold_input_scaling(weight: Tensor, bias: Tensor, offset: Tensor, scale: Tensor) -> None:
    """Update `weight` and `bias`, trained on `(x − offset) / scale`, in place to accept raw `x`."""
    weight /= broadcast_over_inputs(scale, weight)
    bias -= compute_weighted_sums(weight.double(), offset.double())


def broadcast_over_inputs(values: Tensor, like: Tensor) -> Tensor:
    """Reshape the per-channel `values` to broadcast along axis 1 of the weight or batch `like`."""
    return values.view(-1, *[1] * (like.dim() - 2))
