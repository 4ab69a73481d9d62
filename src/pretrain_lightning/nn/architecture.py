"""Serialisable layer specifications, from which layers are built and their shapes inferred."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass
from torch import nn

from pretrain_lightning.errors import STRICT_CONFIG, InputError
from pretrain_lightning.messages import Setting
from pretrain_lightning.nn.convolution import Convolution
from pretrain_lightning.nn.layers import Dense, Layer
from pretrain_lightning.nn.pooling import PooledBernoulli, ProbabilisticMaxPool
from pretrain_lightning.nn.units import UNITS, Gaussian, Units

Activation = Literal["sigmoid", "tanh", "relu", "linear"]
PerAxisSize = PositiveInt | Annotated[list[PositiveInt], Field(min_length=1, max_length=2)]


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class LayerSpec:
    """A dense layer, or a convolution if `kernel` is set. Lists have one value per spatial axis."""

    size: PositiveInt
    """Number of units of a dense layer, or of output channels of a convolution."""
    activation: Activation = "sigmoid"
    kernel: PerAxisSize | None = None
    stride: PerAxisSize = 1
    padding: NonNegativeInt | list[NonNegativeInt] = 0
    pool: PerAxisSize = 1
    overlap: NonNegativeInt = 0
    """Number of positions by which adjacent max or mean pooling windows overlap."""
    pooling: Literal["max", "mean", "probabilistic"] = "max"

    def get_map_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the sample shape `shape` as (channels, *spatial sizes)."""
        axis_count = len(self.kernel) if isinstance(self.kernel, list) else min(2, len(shape))
        if len(shape) - axis_count not in (0, 1):
            raise InputError(
                f"kernel={self.kernel} is incompatible with samples of shape {list(shape)}. Pass "
                "one kernel size per spatial axis."
            )
        return (1, *shape)[-axis_count - 1 :]

    def build_layer(self, shape: Sequence[int], visible: str) -> Layer:
        """Build the layer for samples of `shape`, with visible units of the type `visible`."""
        if self.kernel is None:
            return self._build_dense(shape, visible)
        return self._build_convolution(shape, visible)

    def _build_dense(self, shape: Sequence[int], visible: str) -> Dense:
        if (self.stride, self.padding, self.pool) != (1, 0, 1):
            raise InputError(
                f"stride={self.stride}, padding={self.padding} and pool={self.pool} require a "
                "kernel. Set kernel, or remove them."
            )
        input_count = math.prod(shape)
        visible_units = make_visible_units(visible, (input_count,))
        return Dense(input_count, self.size, visible_units, UNITS[self.activation]())

    def _build_convolution(self, shape: Sequence[int], visible: str) -> Convolution:
        map_shape = self.get_map_shape(shape)
        axis_count = len(map_shape) - 1
        geometry = {
            field_name: self._expand_per_axis(field_name, axis_count)
            for field_name in ("kernel", "stride", "padding")
        }
        pool_shape = self._expand_per_axis("pool", axis_count)
        hidden_units = UNITS[self.activation]()
        pooling = None
        if max(pool_shape) > 1 and self.pooling == "probabilistic":
            if self.activation != "sigmoid":
                raise InputError(
                    f"pooling=probabilistic needs activation=sigmoid, not {self.activation}."
                )
            hidden_units = PooledBernoulli(pool_shape)
            pooling = ProbabilisticMaxPool(pool_shape)
        elif max(pool_shape) > 1:
            reduction = "Max" if self.pooling == "max" else "Avg"
            pooling_class = getattr(nn, f"{reduction}Pool{axis_count}d")
            pooling = pooling_class([size + self.overlap for size in pool_shape], pool_shape)
        visible_units = make_visible_units(visible, map_shape)
        return Convolution(
            map_shape, self.size, visible_units, hidden_units, pooling=pooling, **geometry
        )

    def _expand_per_axis(self, field_name: str, axis_count: int) -> list[int]:
        """Return the field `field_name` as a list of `axis_count` values."""
        value = getattr(self, field_name)
        if isinstance(value, list) and len(value) != axis_count:
            raise InputError(
                f"{field_name}={value} needs one value for each of the {axis_count} axes."
            )
        return value if isinstance(value, list) else [value] * axis_count


def make_visible_units(name: str, shape: Sequence[int]) -> Units:
    """Return units of the type `name`. Gaussian units have one variance per channel of `shape`."""
    if name == "gaussian":
        return Gaussian([shape[0], *[1] * len(shape[1:])])
    return UNITS[name]()


def build_layers(shape: Sequence[int], visible: str, specs: Sequence[LayerSpec]) -> list[Layer]:
    """Build one layer per spec, and infer its input shape from the previous layer.

    Args:
        shape: Shape of one input sample.
        visible: Type of the first layer's visible units: "gaussian" or a key of `UNITS`.
        specs: Layer specifications, from the input to the output.
    """
    layers: list[Layer] = []
    for layer_number, spec in enumerate(specs, start=1):
        try:
            if layers and spec.kernel:
                if isinstance(layers[-1], Dense):
                    raise InputError(
                        "A convolution cannot follow a dense layer. List the layer with "
                        f"kernel={spec.kernel} before the dense layers."
                    )
                spec = replace(spec, kernel=spec._expand_per_axis("kernel", len(shape) - 1))
            layers.append(spec.build_layer(shape, visible))
        except InputError as error:
            raise InputError(t"{Setting('model.hidden')}, layer {layer_number}: {error}") from None
        shape = layers[-1].output_shape
        visible = spec.activation
    return layers
