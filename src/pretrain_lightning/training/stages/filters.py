"""Snapshots of first-layer filters, for the images in a report."""

from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from pretrain_lightning.nn.layers import Layer
from pretrain_lightning.nn.user_module import UserModuleLayer
from pretrain_lightning.training.stages.pretraining import ObjectiveStage

MAX_FILTER_COUNT = 16


class Filters(Callback):
    """A callback that copies the filters of `layer` initially and after each stage on it."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._snapshots: dict[str, Tensor] = {}
        self.record_snapshot("initial", layer)

    def record_snapshot(self, title: str, layer: Layer) -> None:
        """Store the first `MAX_FILTER_COUNT` filters of each member of `layer` under `title`."""
        if isinstance(layer, UserModuleLayer):
            return
        weights = layer.weight.detach().reshape(-1, *layer.weight.shape[layer.row_axis :])
        self._snapshots[title] = weights[:, :MAX_FILTER_COUNT].to("cpu", torch.float16, copy=True)

    def get_snapshots(self, member: int) -> dict[str, Tensor]:
        return {title: weights[member] for title, weights in self._snapshots.items()}

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, ObjectiveStage) and self._layer in pl_module.layer.modules():
            self.record_snapshot(f"after {pl_module.record.name.partition('/')[2]}", self._layer)

    def state_dict(self) -> dict[str, Any]:
        return self._snapshots

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._snapshots = state_dict
