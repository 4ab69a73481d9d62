"""The `model.*` settings, and the layers that they describe."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass

from pretrain_lightning.data.scaling import VisibleUnitsName
from pretrain_lightning.data.source import InputSpec
from pretrain_lightning.errors import STRICT_CONFIG, InputError, validate_config
from pretrain_lightning.messages import Setting
from pretrain_lightning.nn.architecture import Activation, LayerSpec, build_layers
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.training import auto_settings
from pretrain_lightning.transforms.image import is_channels_last

MAX_WEIGHT_COUNT = 1_000_000_000


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class ModelSpec:
    """The `model.*` settings."""

    hidden: Annotated[list[Any], Field(min_length=1)] | Literal["auto", "dense"] = "auto"
    """One entry per layer: its size, or the fields of a `LayerSpec`."""
    activation: Activation | Literal["auto"] = "auto"
    visible: VisibleUnitsName = "auto"
    module: dict[str, Any] | None = None
    """The `_target_` and the arguments of a user's module, which replaces `hidden`."""

    @property
    def layers(self) -> list[LayerSpec]:
        """The validated entries of `hidden`. Empty if `module` is set."""
        layer_specs = []
        for index, entry in enumerate(() if self.module else self.hidden):
            overrides = entry if isinstance(entry, dict) else {"size": entry}
            is_probabilistic = overrides.get("pooling") == "probabilistic"
            default_activation = "sigmoid" if is_probabilistic else self.activation
            settings = {"activation": default_activation, **overrides}
            layer_specs.append(validate_config(LayerSpec, settings, f"model.hidden.{index}"))
        return layer_specs

    @property
    def kind(self) -> auto_settings.NetworkType:
        if self.module:
            return "module"
        has_kernel = any(isinstance(entry, dict) and entry.get("kernel") for entry in self.hidden)
        return "convolutional" if has_kernel else "dense"

    def make_input_spec(self, shape: Sequence[int]) -> InputSpec:
        """Return the preprocessing that the first layer requires for samples of `shape`."""
        if self.module:
            return InputSpec(self.visible, 2 if len(shape) > 1 else 0)
        first_layer = self.layers[0]
        spatial_axis_count = len(first_layer.get_map_shape(shape)) - 1 if first_layer.kernel else 0
        return InputSpec(self.visible, spatial_axis_count)

    def build_on_meta_device(self, shape: Sequence[int], network_count: int = 1) -> Stack:
        """Return a stack without storage for samples of `shape`, to validate and measure it.

        Raise InputError if `network_count` such stacks exceed `MAX_WEIGHT_COUNT`.
        """
        if self.make_input_spec(shape).spatial_axis_count == 2 and is_channels_last(shape):
            shape = (shape[-1], *shape[:-1])
        with torch.device("meta"):
            stack = Stack(build_layers(shape, "sigmoid", self.layers))
        weight_count = network_count * sum(layer.weight.numel() for layer in stack)
        if weight_count > MAX_WEIGHT_COUNT:
            fold_suffix = f" in {network_count} folds" if network_count > 1 else ""
            raise InputError(
                t"{Setting('model.hidden')} gives {weight_count:,} weights{fold_suffix}; the limit "
                t"is {MAX_WEIGHT_COUNT:,}.",
                "Choose smaller layers.",
            )
        return stack
