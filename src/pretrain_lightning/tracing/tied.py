"""Conversion of a user's Linear and Conv modules to tied layers, for RBMs and manual gradients."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from pretrain_lightning._compat import has_only_weight_norm
from pretrain_lightning.data.scaling import Scaling
from pretrain_lightning.nn.architecture import make_visible_units
from pretrain_lightning.nn.convolution import Convolution
from pretrain_lightning.nn.layers import Dense, Layer
from pretrain_lightning.nn.stack import Stack, fold_input_scaling
from pretrain_lightning.nn.units import UNITS
from pretrain_lightning.tracing.encoder_graph import EncoderGraph
from pretrain_lightning.tracing.graph_tracer import Node
from pretrain_lightning.tracing.heads import PASSTHROUGH_OPERATIONS

_ACTIVATION_OPERATIONS = {"sigmoid", "tanh", "relu"}
_POOLING_OPERATIONS = {
    f"{prefix}{reduction}pool{dimension}d"
    for prefix in ("", "adaptive")
    for reduction in ("max", "avg")
    for dimension in (1, 2)
}
_SUPPORTED_FORWARD_METHODS = (nn.Linear.forward, nn.Conv1d.forward, nn.Conv2d.forward)
# Folding multiplies weights by at most the inverse, so those below 16 stay finite in float16.
_MIN_RELATIVE_SCALE = 2.0**-12
_MIN_INPUT_MAGNITUDE = 1e-9  # Squared weights then stay finite in float32.
_CALIBRATION_SAMPLE_COUNT = 256


class _FunctionalPooling(nn.Module):
    """A module that calls a traced pooling function with its traced arguments."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self._function = node.target
        self._args, self._kwargs = node.arguments

    def forward(self, feature_maps: Tensor) -> Tensor:
        return self._function(feature_maps, *self._args[1:], **self._kwargs)


@dataclass
class TiedLayer:
    """A user's layer, with its activation and pooling, that has an equivalent `Layer`."""

    module: Any
    """A Linear, Conv1d or Conv2d module."""
    input_shape: tuple[int, ...]
    """Shape of one input sample."""
    activation: str = ""
    pooling: nn.Module | None = None

    @property
    def padding(self) -> list[int]:
        """Padding per spatial axis. Empty for a linear layer."""
        kernel_size = getattr(self.module, "kernel_size", ())
        if not kernel_size:
            return []
        if self.module.padding == "same":
            return [size // 2 for size in kernel_size]
        if self.module.padding == "valid":
            return [0] * len(kernel_size)
        return list(self.module.padding)

    def build_layer(self, visible_units_name: str) -> Layer:
        """Return a float32 `Layer` with a copy of the weights of `module`."""
        module = self.module
        hidden_units = UNITS[self.activation]()
        visible_units = make_visible_units(visible_units_name, self.input_shape)
        layer: Layer
        if isinstance(module, nn.Linear):
            layer = Dense(module.in_features, module.out_features, visible_units, hidden_units)
        else:
            layer = Convolution(
                self.input_shape,
                module.out_channels,
                visible_units,
                hidden_units,
                kernel=module.kernel_size,
                stride=module.stride,
                padding=self.padding,
                pooling=self.pooling,
            )
        layer.float().weight.data.copy_(module.weight.detach())
        if module.bias is not None:
            layer.hidden_bias.data.copy_(module.bias.detach())
        layer.hidden_bias.requires_grad_(module.bias is not None)
        return layer

    @torch.no_grad()
    def load_weights(self, layer: Layer) -> None:
        """Copy the weights of `layer` into `module`, through any weight norm or pruning hook.

        The copy is in place, because optimisers already reference the parameters.
        """
        module = self.module
        weight = layer.weight.detach().to(module.weight)
        if is_parametrized(module, "weight"):
            module.weight = weight
        elif hasattr(module, "weight_v"):
            module.weight_v.copy_(weight)
            module.weight_g.copy_(weight.square().sum_to_size(module.weight_g.shape).sqrt())
        else:
            getattr(module, "weight_orig", module.weight).copy_(weight)
        if module.bias is not None:
            getattr(module, "bias_orig", module.bias).copy_(layer.hidden_bias)


def find_tied_layer(nodes: Sequence[Node], graph: EncoderGraph) -> TiedLayer | None:
    """Return a `TiedLayer` if `nodes` are a layer, an activation, and any pooling or dropout."""
    layer_node, *following_nodes = nodes
    module: Any = layer_node.target
    if type(module).forward not in _SUPPORTED_FORWARD_METHODS:
        return None
    if not graph.trainable_parameters.issuperset(layer_node.parameters):
        return None
    inputs = layer_node.inputs[0].tensor
    is_shared = sum(module is node.target for node in graph.nodes) > 1
    if is_shared or inputs.dim() != module.weight.dim() or not _is_weight_assignable(module):
        return None
    tied_layer = TiedLayer(module, tuple(inputs.shape[1:]))
    for node in following_nodes:
        is_first_pooling = node.operation in _POOLING_OPERATIONS and not tied_layer.pooling
        if node.operation in _ACTIVATION_OPERATIONS and not tied_layer.activation:
            tied_layer.activation = node.operation
        # Only max pooling commutes with the activation, so only it may precede the activation.
        elif is_first_pooling and (tied_layer.activation or "max" in node.operation):
            tied_layer.pooling = (
                node.target if isinstance(node.target, nn.Module) else _FunctionalPooling(node)
            )
        elif node.operation not in PASSTHROUGH_OPERATIONS:
            return None
        if len(node.inputs) > 1:
            return None
    if tied_layer.activation and (inputs.dim() == 2 or _is_supported_convolution(module)):
        return tied_layer
    return None


def _is_supported_convolution(module: Any) -> bool:
    has_even_kernel = any(size % 2 == 0 for size in module.kernel_size)
    has_asymmetric_padding = module.padding == "same" and has_even_kernel
    return (
        module.groups == max(module.dilation) == 1
        and module.padding_mode == "zeros"
        and not has_asymmetric_padding
    )


def _is_weight_assignable(module: Any) -> bool:
    """Return False if spectral norm or a pruning mask would alter an assigned weight."""
    if is_parametrized(module):
        return has_only_weight_norm(module)
    if hasattr(module, "weight_u"):
        return False
    return bool(getattr(module, "weight_mask", torch.ones(1)).all())


def _limit_amplification(scale: Tensor, offset: Tensor, magnitude: float) -> Tensor:
    """Return `scale`, increased for the channels that are almost constant.

    Standardising such a channel would put `1 / scale` into the weights and `offset / scale` into
    the bias. Below the threshold the amplification falls again, to that of a constant channel.

    Args:
        scale: The standard deviation of each channel.
        offset: The mean of each channel.
        magnitude: The typical absolute input value, at most 1.
    """
    threshold = _MIN_RELATIVE_SCALE * offset.abs().clamp(min=magnitude)
    increased_scale = torch.minimum(threshold.square() / scale, threshold.clamp(min=1))
    return torch.where(scale < threshold, increased_scale, scale)


class TiedCopy:
    """A `Stack` copy of consecutive tied layers, which trains on scaled inputs.

    Args:
        tied_layers: The user's layers, in the order of the forward pass.
        samples: Inputs of the first layer, of shape (samples, *tied_layers[0].input_shape).
        is_image: Whether `samples` are images.
        is_raw_input: Whether `samples` are in the data's units, and not the output of trainable
            layers.
    """

    def __init__(
        self,
        tied_layers: Sequence[TiedLayer],
        samples: Tensor,
        *,
        is_image: bool,
        is_raw_input: bool,
    ) -> None:
        self._tied_layers = tied_layers
        self._example_input = samples[:1].clone()
        first_layer = tied_layers[0]
        values = samples.flatten(1).float().numpy(force=True)
        sample_count, feature_count = values.shape
        position_count = math.prod(first_layer.input_shape[1:])
        can_fold_offset = first_layer.module.bias is not None and not any(first_layer.padding)
        # Normalised pixels are treated as intensities, relative to their minimum.
        has_black_level = is_image and can_fold_offset and position_count == 1
        black_level = min(0, float(values.min())) if has_black_level else 0
        scaling = Scaling.fit(
            (values - black_level).__getitem__,
            sample_count,
            feature_count,
            units="sigmoid" if black_level else "auto",
            shape=first_layer.input_shape,
            positions=position_count,
            linear=True,
        ).pad_to_width(feature_count, feature_count)
        self._offset = torch.tensor(scaling.offset[::position_count]) + black_level
        self._scale = torch.tensor(scaling.scale[::position_count])
        if not can_fold_offset:  # Scale by the root mean square, without centring.
            self._scale = self._offset.hypot(self._scale)
            self._offset = 0 * self._offset
        magnitude: float = 1
        if is_raw_input:
            magnitude = min(1, max(_MIN_INPUT_MAGNITUDE, float(abs(values).max())))
        self._scale = _limit_amplification(self._scale, self._offset, magnitude)

        visible_units_names = [scaling.units, *(layer.activation for layer in tied_layers[:-1])]
        self.stack = Stack(
            tied_layer.build_layer(units_name)
            for tied_layer, units_name in zip(tied_layers, visible_units_names, strict=True)
        )
        self._unfold_input_scaling(samples.float().cpu())

    def scale_inputs(self, x: Tensor) -> Tensor:
        offset = self.stack[0].broadcast_over_channels(self._offset).to(x.device)
        scale = self.stack[0].broadcast_over_channels(self._scale).to(x.device)
        return (x.float() - offset) / scale

    @torch.no_grad()
    def normalize_relu_outputs(self, samples: Tensor) -> None:
        """Rescale every ReLU layer to unit RMS output on `samples`, compensating in the next layer.

        Otherwise the next optimiser reduces large outputs by permanently deactivating units.
        """
        x = self.scale_inputs(samples[:_CALIBRATION_SAMPLE_COUNT]).cpu()
        factor = 1.0
        for tied_layer, layer in zip(self._tied_layers, self.stack, strict=True):
            layer.weight.div_(factor)  # Compensate for the rescaling of the previous layer.
            rms = float(layer(x).square().mean().sqrt())
            factor = 1 / rms if tied_layer.activation == "relu" and rms > _MIN_RELATIVE_SCALE else 1
            layer.weight.mul_(factor)
            layer.hidden_bias.mul_(factor)
            x = layer(x)

    @torch.no_grad()
    def copy_weights_to_modules(self) -> None:
        """Fold the input scaling into `stack`, and copy its weights into the user's modules."""
        first_layer = self.stack[0]
        fold_input_scaling(first_layer.weight, first_layer.hidden_bias, self._offset, self._scale)
        for tied_layer, layer in zip(self._tied_layers, self.stack, strict=True):
            tied_layer.load_weights(layer)

    @contextmanager
    def scale_module_inputs(self) -> Iterator[None]:
        """Scale the inputs of the user's first layer, and fold the scaling into it on exit."""
        tied_layer = self._tied_layers[0]

        def scale_input(_: nn.Module, args: Any, kwargs: Any) -> Any:
            inputs = args[0] if args else kwargs["input"]
            return (self.scale_inputs(inputs).to(inputs.dtype),), {}

        tied_layer.load_weights(self.stack[0])
        with tied_layer.module.register_forward_pre_hook(scale_input, with_kwargs=True):
            yield
        with torch.no_grad():
            tied_layer.module(self._example_input)  # Recompute a weight that a hook derives.
            layer = tied_layer.build_layer("gaussian").cpu()
            fold_input_scaling(layer.weight, layer.hidden_bias, self._offset, self._scale)
            tied_layer.load_weights(layer)

    @torch.no_grad()
    def _unfold_input_scaling(self, samples: Tensor) -> None:
        """Remove the input scaling from the first layer, if an earlier stage has folded it in.

        That is assumed if the pre-activation RMS is closer to 1 for raw than for scaled `samples`.
        Randomly initialised weights already expect scaled inputs.
        """
        first_layer = self.stack[0]
        samples = samples[:_CALIBRATION_SAMPLE_COUNT]

        def compute_scale_error(x: Tensor) -> Tensor:
            return first_layer.up(x).square().mean().log().abs()

        if compute_scale_error(samples) < compute_scale_error(self.scale_inputs(samples)):
            inverse_offset = -self._offset / self._scale
            inverse_scale = 1 / self._scale
            fold_input_scaling(
                first_layer.weight, first_layer.hidden_bias, inverse_offset, inverse_scale
            )
