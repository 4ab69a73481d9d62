"""Export of a model to torch.nn modules or ONNX, for use without this package."""

import io
import math
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from pretrain_lightning.data.scaling import OUTLIER_LIMIT, Scaling
from pretrain_lightning.data.table.preprocessor import TablePreprocessor
from pretrain_lightning.errors import InputError
from pretrain_lightning.model import onnx
from pretrain_lightning.model.storage import ModelMetadata
from pretrain_lightning.nn.convolution import Convolution
from pretrain_lightning.nn.layers import Layer
from pretrain_lightning.nn.network import (
    Ensemble,
    Network,
    TrainedModule,
    compute_expected_activation,
    compute_pre_activation_moments,
    get_stack,
)
from pretrain_lightning.nn.stack import fold_input_scaling
from pretrain_lightning.outputs import check_replaceable, write_output

_MAX_FLOAT32_OFFSET = 5_000  # In units of the column's scale.


class DropConnectLinear(nn.Linear):
    """A linear layer and its activation with DropConnect's inference rule, which torch lacks."""

    drop_probability: float
    activation: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        moments = compute_pre_activation_moments(
            x.flatten(1), self.weight, self.bias, self.drop_probability
        )
        return compute_expected_activation(self.activation, *moments)


class InputScaling(nn.Module):
    """Input scaling in float64, for warped columns and for offsets too large for float32."""

    offset: Tensor
    scale: Tensor
    centre: Tensor
    width: Tensor
    warped: Tensor

    def __init__(self, scaling: Scaling) -> None:
        super().__init__()
        self.limit = scaling.limit
        column_count = len(scaling.offset)
        centres = np.zeros(column_count)
        widths = np.ones(column_count)
        warp_mask = np.zeros(column_count, bool)
        for column_index, centre, width in scaling.warps:
            centres[column_index] = centre
            widths[column_index] = width
            warp_mask[column_index] = True
        self.register_buffer("offset", torch.from_numpy(np.array(scaling.offset, float)))
        self.register_buffer("scale", torch.from_numpy(np.array(scaling.scale, float)))
        self.register_buffer("centre", torch.from_numpy(centres))
        self.register_buffer("width", torch.from_numpy(widths))
        self.register_buffer("warped", torch.from_numpy(warp_mask))

    def forward(self, x: Tensor) -> Tensor:
        values = x.flatten(1).double()
        warp_inputs = ((values - self.centre) / self.width).float()
        values = torch.where(self.warped, warp_inputs.asinh().double(), values)
        scaled_values = ((values - self.offset) / self.scale).float()
        return scaled_values.clamp(-self.limit, self.limit).view(x.shape)


class TableEncoding(nn.Module):
    """Preprocessing of a table's numeric columns (NaN if missing) and one-hot categories."""

    def __init__(self, preprocessor: TablePreprocessor) -> None:
        super().__init__()
        self._preprocessor = preprocessor
        utc_offsets = [
            getattr(preprocessor.dates.get(name), "utc_offset", 0) or 0
            for name in preprocessor.numeric_columns
        ]
        self._utc_offsets = utc_offsets if any(utc_offsets) else None
        width = preprocessor.scaled_width
        self.scaling = InputScaling(preprocessor.scaling.pad_to_width(width, width))

    def forward(self, x: Tensor) -> Tensor:
        preprocessor = self._preprocessor
        numeric_count = len(preprocessor.numeric_columns)
        if not numeric_count:
            return x.float()
        values = x[:, :numeric_count].double()
        if self._utc_offsets:
            values = values + values.new_tensor(self._utc_offsets)
        values = preprocessor.append_calendar_features(values, torch.cat)
        scaled_values = self.scaling(values)
        missing_mask = values.isnan()
        scaled_values = scaled_values.masked_fill(missing_mask, 0)
        embeddings = []
        if preprocessor.embedding.source_columns:
            embeddings.append(preprocessor.embedding.transform(scaled_values, missing_mask))
        return torch.cat([scaled_values, x[:, numeric_count:].float(), *embeddings], 1)


class OutputFloors(nn.Module):
    """A lower bound per output. The state dict has no entry for `floors`."""

    floors: Tensor

    def __init__(self, floors: Tensor) -> None:
        super().__init__()
        self.register_buffer("floors", floors, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x.maximum(self.floors)


def get_input_dtype(metadata: ModelMetadata) -> torch.dtype:
    """Return float64 if float32 would lose small differences on a large offset, as in dates."""
    scaling = metadata.inputs.get_input_scaling()
    offsets_and_scales = [
        *zip(scaling.offset, scaling.scale, strict=True),
        *(warp[1:] for warp in scaling.warps),
    ]
    has_dates = bool(getattr(metadata.inputs, "dates", None))
    has_large_offset = any(
        abs(offset) > _MAX_FLOAT32_OFFSET * scale for offset, scale in offsets_and_scales
    )
    return torch.float64 if has_dates or has_large_offset else torch.float32


@torch.no_grad()
def to_sequential(module: TrainedModule, metadata: ModelMetadata) -> nn.Sequential:
    """Convert `module`, folding input and target scaling into its outer layers where exact."""
    first_layer = get_stack(module)[0]
    preprocessor = metadata.inputs
    layers = _convert_module(module, metadata)
    scaling = preprocessor.get_input_scaling()
    offset, scale = _get_channel_scaling(scaling, first_layer)
    input_layers = [member[0] for member in layers[0].members] if metadata.members else layers[:1]
    has_padding = isinstance(first_layer, Convolution) and any(first_layer.padding)
    has_dropconnect = isinstance(input_layers[0], DropConnectLinear)
    has_clipping = scaling.units == "gaussian" and scaling.limit <= OUTLIER_LIMIT
    if isinstance(preprocessor, TablePreprocessor) and (
        preprocessor.embedding.source_columns or preprocessor.dates or metadata.members
    ):
        layers.insert(0, TableEncoding(preprocessor))
    elif scaling.warps or get_input_dtype(metadata) == torch.float64:
        layers.insert(0, InputScaling(scaling))
    elif has_clipping or (offset.any() and (has_padding or has_dropconnect)):
        layers.insert(0, _build_normalization(offset, scale, first_layer))
        if has_clipping:
            layers.insert(1, nn.Hardtanh(-OUTLIER_LIMIT, OUTLIER_LIMIT))
    else:
        for input_layer in input_layers:
            fold_input_scaling(input_layer.weight, input_layer.bias, offset, scale)
    return nn.Sequential(*layers, *_build_floor_layers(metadata)).eval()


def write_file(module: TrainedModule, metadata: ModelMetadata, path: Path) -> None:
    """Export `module` to `path`, in the format that the suffix of `path` selects."""
    check_replaceable(path)
    if path.suffix == ".onnx":
        write_output(path, _serialize_onnx(module, metadata))
    elif path.suffix == ".safetensors":
        write_output(path, safetensors.torch.save(to_sequential(module, metadata).state_dict()))
    elif path.suffix in (".pt", ".pth"):
        buffer = io.BytesIO()
        torch.save(to_sequential(module, metadata).state_dict(), buffer)
        write_output(path, buffer.getvalue())
    else:
        raise InputError(f"{path} must end in .onnx, .pt or .safetensors.")


@torch.no_grad()
def _serialize_onnx(module: TrainedModule, metadata: ModelMetadata) -> bytes:
    preprocessor = metadata.inputs
    metadata_json = metadata.model_dump_json(exclude={"spec", "codes", "conformal"})
    if isinstance(preprocessor, TablePreprocessor):
        sequential = nn.Sequential(
            TableEncoding(preprocessor),
            *_convert_module(module, metadata),
            *_build_floor_layers(metadata),
        )
        return onnx.serialize_table_model(sequential.eval(), preprocessor, metadata_json)
    input_shape = get_stack(module)[0].input_shape
    scaled_inputs = torch.rand(16, preprocessor.width, generator=torch.Generator().manual_seed(0))
    raw_inputs = preprocessor.get_input_scaling().inverse_transform(scaled_inputs.numpy())
    example = torch.from_numpy(raw_inputs).view(-1, *input_shape).to(get_input_dtype(metadata))
    return onnx.serialize_tensor_model(to_sequential(module, metadata), example, metadata_json)


def _convert_module(module: TrainedModule, metadata: ModelMetadata) -> list[Any]:
    """Return the torch layers of `module`, with the target scaling folded into the head."""
    if isinstance(module, Ensemble):
        members = (nn.Sequential(*_convert_module(member, metadata)) for member in module.members)
        return [Ensemble(members, is_classifier=module.is_classifier)]
    stack = get_stack(module)
    target = metadata.target
    layers: list[nn.Module] = []
    for layer_index, layer in enumerate(stack):
        if layer_index > 0 and layer.input_shape != stack[layer_index - 1].output_shape:
            layers.append(nn.Flatten())
        layers += _convert_layer(layer, metadata.dropconnect if target else 0)
    if isinstance(module, Network) and target:
        scales = torch.tensor(target.scales or [1.0])
        bias = module.head.bias * scales + torch.tensor(target.means or [0.0])
        if len(stack[-1].output_shape) > 1:
            layers.append(nn.Flatten())
        layers.append(_build_with_weights(nn.Linear, module.head.weight * scales[:, None], bias))
    return layers


def _build_floor_layers(metadata: ModelMetadata) -> list[nn.Module]:
    """Return the layer that applies the targets' floors, if any. One floor needs only torch.nn."""
    if metadata.target is None or np.isinf(metadata.target.floors).all():
        return []
    floors = torch.from_numpy(metadata.target.floors)
    # A positive floor must not underflow to 0 in float32.
    floors = torch.where(floors > 0, floors.clamp(min=torch.finfo().tiny), floors).float()
    return [nn.Hardtanh(floors.item(), math.inf) if len(floors) == 1 else OutputFloors(floors)]


def _convert_layer(layer: Layer, drop_probability: float) -> list[nn.Module]:
    """Return the torch modules that compute `layer`. `drop_probability` is DropConnect's."""
    weight = layer.weight
    bias = layer.hidden_bias
    activation = layer.hidden.torch_module()
    if isinstance(layer, Convolution):
        convolution_class = nn.Conv1d if weight.dim() == 3 else nn.Conv2d
        geometry = [tuple(sizes) for sizes in (weight.shape[2:], layer.stride, layer.padding)]
        modules = [_build_with_weights(convolution_class, weight, bias, *geometry), activation]
        return [*modules, layer.pooling] if layer.pooling else modules
    if not drop_probability:
        return [_build_with_weights(nn.Linear, weight, bias), activation]
    linear = _build_with_weights(DropConnectLinear, weight, bias)
    linear.drop_probability = drop_probability
    linear.activation = activation
    return [linear]


def _build_with_weights(module_class: Any, weight: Tensor, bias: Tensor, *arguments: Any) -> Any:
    """Instantiate `module_class` with copies of `weight` and `bias`, skipping initialisation."""
    module = module_class(weight.shape[1], weight.shape[0], *arguments, device="meta")
    module.load_state_dict({"weight": weight.clone(), "bias": bias.clone()}, assign=True)
    return module


def _build_normalization(offset: Tensor, scale: Tensor, first_layer: Layer) -> nn.Module:
    """Return a batch norm that computes `(x - offset) / scale` per channel in evaluation mode."""
    norm_class = nn.BatchNorm2d if len(first_layer.input_shape) == 3 else nn.BatchNorm1d
    norm = norm_class(len(offset), eps=1e-30, affine=False)
    norm.running_mean = offset.float()
    norm.running_var = scale.square().float()
    return norm


def _get_channel_scaling(scaling: Scaling, first_layer: Layer) -> tuple[Tensor, Tensor]:
    """Return the offset and the scale of each input channel of `first_layer`."""
    channel_size = math.prod(first_layer.input_shape[1:])
    offset = np.array(scaling.offset[::channel_size], float)
    scale = np.array(scaling.scale[::channel_size], float)
    return torch.from_numpy(offset), torch.from_numpy(scale)
