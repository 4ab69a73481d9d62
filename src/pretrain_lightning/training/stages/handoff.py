"""The callback that connects the layer-wise stages of one stack."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor, nn

from pretrain_lightning.data.rows import Inputs, Rows, as_inputs, as_rows, get_chunk_size
from pretrain_lightning.errors import InputError
from pretrain_lightning.nn.layers import Layer
from pretrain_lightning.nn.matmul import autocast_to
from pretrain_lightning.nn.members import use_batch_invariant_matmul
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.training.stages.pretraining import (
    InputProvider,
    ObjectiveStage,
    StageInputs,
)

_MAX_MONITOR_SAMPLE_COUNT = 500


class Handoff(InputProvider):
    """A callback that freezes the layers below a stage's layer, and feeds it their output.

    Pass the same instance to the Trainer of every stage. Stages train the layers of `stack` in
    place, so each starts from the weights of the previous one. The output of the frozen layers is
    cached if it fits the memory budget, and is computed per batch otherwise.

    Args:
        stack: The layers that the stages train.
        inputs: Training inputs of the first layer.
        validation: Validation inputs, on which each stage records its objective's monitors.

    Example:
        >>> stack = Stack.dense([8, 6, 4])
        >>> handoff = Handoff(stack, torch.rand(64, 8))
        >>> for layer in stack:
        ...     Trainer(max_epochs=1, callbacks=handoff, **quiet).fit(PretrainStage(layer, RBM()))
    """

    def __init__(
        self, stack: Stack, inputs: Inputs | Tensor, validation: Rows | Tensor | None = None
    ) -> None:
        self.stack = stack
        self.inputs = as_inputs(inputs)
        self._monitor_inputs: list[Tensor] = []
        if validation is not None and isinstance(self.inputs, Rows):
            sample_count = min(_MAX_MONITOR_SAMPLE_COUNT, get_chunk_size(stack.max_width))
            self._monitor_inputs = [
                self.inputs.subsample_evenly(sample_count),
                as_rows(validation).subsample_evenly(sample_count),
            ]
        self._monitor_batches: tuple[Tensor, Tensor] | None = None
        self._frozen_parameters: list[nn.Parameter] = []
        self._features = self.inputs
        self._feature_depth = 0
        self._feature_format: tuple[torch.device, torch.dtype] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(pl_module, ObjectiveStage):
            self.clear_cache()  # Fine-tuning updates every layer.
            return
        layers = list(self.stack)
        if pl_module.layer not in (self.stack, *layers):
            raise InputError(
                f"{type(pl_module).__name__}.layer ({type(pl_module.layer).__name__}) must be "
                "Handoff.stack or one of the layers in it. Build the stage and Handoff from one "
                "stack."
            )
        depth = layers.index(pl_module.layer) if isinstance(pl_module.layer, Layer) else 0
        self._frozen_parameters = [
            parameter
            for layer in layers[:depth]
            for parameter in layer.parameters()
            if parameter.requires_grad
        ]
        for parameter in self._frozen_parameters:
            parameter.requires_grad_(False)

        device = trainer.strategy.root_device
        self.stack.to(device)
        self._update_features(depth, device, pl_module.compute_dtype)
        if self._monitor_inputs:
            encode = _make_encoder(layers[: depth + 1], device, torch.float32)
            train_inputs, validation_inputs = self._monitor_inputs
            self._monitor_batches = encode(train_inputs), encode(validation_inputs)

    def _update_features(self, depth: int, device: torch.device, dtype: torch.dtype) -> None:
        """Set `_features` to the inputs of the layer at `depth`, reusing the cache if possible."""
        if depth < self._feature_depth or self._feature_format != (device, dtype):
            self.clear_cache()
        if self._feature_format is None or depth > self._feature_depth:
            layers = list(self.stack)[self._feature_depth : depth + 1]
            features = self._features.map(_make_encoder(layers, device, dtype))
            if depth and isinstance(features, Rows):
                features = replace(features, sparse=False)
            self._features = features.cache_in_memory(self.stack.max_width)
            self._feature_depth = depth
            self._feature_format = (device, dtype)

    def get_stage_inputs(self) -> StageInputs:
        return StageInputs(self._features, self._monitor_batches)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        while self._frozen_parameters:
            self._frozen_parameters.pop().requires_grad_(True)
        if isinstance(pl_module, ObjectiveStage):
            self._monitor_batches = None
            self.stack.cpu().zero_grad()  # Lightning has moved only the trained layer to the CPU.

    def clear_cache(self) -> None:
        """Discard the cached output of the frozen layers. Required if their weights change."""
        self._features = self.inputs
        self._feature_depth = 0
        self._feature_format = None


def _make_encoder(
    layers: Sequence[Layer], device: torch.device, dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    """Return a function from the inputs of `layers[0]` to the visible units of `layers[-1]`."""

    @torch.no_grad()
    def encode(x: Tensor) -> Tensor:
        x = x.to(device, dtype)
        # Batch-invariant products make streamed and cached features bitwise equal.
        with autocast_to(dtype, device), use_batch_invariant_matmul():
            for layer in layers[:-1]:
                x = layer(x)
        return layers[-1].reshape_inputs(x).to(dtype)

    return encode
