"""The convolutional layer, for signals and images, with the pooling that follows it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional, grad

from pretrain_lightning.errors import InputError
from pretrain_lightning.nn.layers import Layer
from pretrain_lightning.nn.pooling import ProbabilisticMaxPool
from pretrain_lightning.nn.units import Units

_MAX_NARROW_CHANNELS = 4


class Convolution(Layer):
    """A 1D or 2D convolution. Objectives train the feature maps before pooling.

    Args:
        input_shape: Shape of one sample, as (channels, *spatial sizes).
        channel_count: Number of output channels.
        visible: Units of the inputs.
        hidden: Units of the feature maps.
        kernel: Kernel size per spatial axis.
        stride: Stride per spatial axis.
        padding: Zero padding at both ends, per spatial axis.
        pooling: Module without parameters that is applied to the feature maps.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        channel_count: int,
        visible: Units,
        hidden: Units,
        *,
        kernel: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        pooling: nn.Module | None = None,
    ) -> None:
        super().__init__((channel_count, input_shape[0], *kernel), visible, hidden)
        self.stride = list(stride)
        self.padding = list(padding)
        self.pooling = pooling
        self.input_shape = tuple(input_shape)
        max_offsets = [
            size + 2 * pad_size - kernel_size
            for size, pad_size, kernel_size in zip(input_shape[1:], padding, kernel, strict=True)
        ]
        if min(max_offsets) < 0:
            raise InputError(
                f"A kernel of {_format_shape(kernel)} does not fit an input of "
                f"{_format_shape(input_shape[1:])}. "
                "Use a smaller kernel, more padding, or less pooling in earlier layers."
            )
        map_sizes = [offset // step + 1 for offset, step in zip(max_offsets, stride, strict=True)]
        self.hidden_shape = (channel_count, *map_sizes)
        self._output_padding = [
            offset % step for offset, step in zip(max_offsets, stride, strict=True)
        ]
        try:
            maps = torch.zeros(1, *self.hidden_shape, device="cpu")
            self.output_shape = tuple((pooling(maps) if pooling else maps).shape[1:])
        except RuntimeError:
            raise InputError(
                f"Feature maps of {_format_shape(map_sizes)} are smaller than the pooling window. "
                "Reduce pool or overlap, or increase padding."
            ) from None

    def up(self, v: Tensor, *, bias: bool = True) -> Tensor:
        convolve = functional.conv1d if v.dim() == 3 else functional.conv2d
        hidden_bias = self.hidden_bias if bias else None
        return convolve(_to_channels_last(v), self.weight, hidden_bias, self.stride, self.padding)

    def transposed(self, h: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if h.dim() == 4 and h.is_cpu and weight.shape[1] <= _MAX_NARROW_CHANNELS:
            return self._convolve_transposed_by_rows(h, weight, bias)
        convolve = functional.conv_transpose1d if h.dim() == 3 else functional.conv_transpose2d
        return convolve(h, weight, bias, self.stride, self.padding, self._output_padding)

    def _convolve_transposed_by_rows(
        self, h: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        """Compute `transposed` with separate output channels per kernel row, and sum those.

        A direct convolution with few output channels would leave most SIMD lanes idle.
        """
        row_stride = self.stride[0]
        row_padding = self.padding[0]
        channel_count, height, width = self.input_shape
        row_kernels = weight.transpose(1, 2).flatten(1, 2).unsqueeze(2)
        row_outputs = functional.conv_transpose2d(
            h,
            row_kernels,
            stride=(1, self.stride[1]),
            padding=(0, self.padding[1]),
            output_padding=(0, self._output_padding[1]),
        ).contiguous()
        output = row_outputs.new_zeros(len(h), channel_count, height + 2 * row_padding, width)
        if bias is not None:
            output += self.broadcast_over_channels(bias)
        for row_index, row_output in enumerate(row_outputs.split(channel_count, dim=1)):
            output[:, :, row_index : row_index + row_stride * h.shape[2] : row_stride] += row_output
        return output[:, :, row_padding : row_padding + height]

    def correlate(self, v: Tensor, h: Tensor) -> Tensor:
        compute_weight_gradient = grad.conv1d_weight if v.dim() == 3 else grad.conv2d_weight
        v = _to_channels_last(v.to(h.dtype))
        return compute_weight_gradient(v, self.weight.shape, h, self.stride, self.padding)

    def activate(self, pre_activation: Tensor) -> Tensor:
        if isinstance(self.pooling, ProbabilisticMaxPool):
            return self.pooling(pre_activation)
        if isinstance(self.pooling, nn.MaxPool1d | nn.MaxPool2d):
            # Max pooling commutes with a monotonic activation, and pooling first is cheaper.
            return self.hidden.mean(self.pooling(pre_activation))
        mean = self.hidden.mean(pre_activation)
        return self.pooling(mean) if self.pooling else mean

    def unpool(self, output: Tensor) -> Tensor:
        maps = functional.interpolate(super().unpool(output), self.hidden_shape[1:])
        if isinstance(self.pooling, ProbabilisticMaxPool):
            # Divide the probability of a block equally among its units.
            return maps / torch.Size(self.pooling.units.block_shape).numel()
        return maps


def _to_channels_last(maps: Tensor) -> Tensor:
    return maps.to(memory_format=torch.channels_last) if maps.dim() == 4 else maps


def _format_shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))
