"""A single checkpoint file for all stages of a pipeline, from which it resumes bit for bit."""

import io
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.plugins import TorchCheckpointIO
from torch import nn

from pretrain_lightning.files import atomic_path
from pretrain_lightning.training.stages.base import RecordObserver, Stage, StageRecord

_MAX_SAVE_TIME_FRACTION = (
    0.03  # Maximum fraction of the time spent saving. Short epochs are saved less often.
)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Checkpoint I/O with an atomic rename in the destination directory.

    Lightning's writer uses the temporary directory, which may be on another file system.
    """

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return torch.load(path, map_location="cpu", weights_only=True)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, *_: Any, **__: Any) -> None:
        # Serialise to a buffer, since torch's file writer reports a full disk as an obscure error.
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(Path(path), durable=False) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())


class PipelineCheckpoint(RecordObserver):
    """A callback that saves the running stage, the records of earlier stages, and a module.

    The constructor restores `pretrained_module` if the file at `path` is intact and has the same
    `seeds`. Otherwise the run restarts, and produces the same weights.

    Attributes:
        path: The checkpoint file.
        finished_records: Records of the finished stages, indexed by stage and then by member.
        should_resume: Whether the first unfinished stage resumes from `path`.
    """

    def __init__(self, path: Path, pretrained_module: nn.Module, seeds: Sequence[int]) -> None:
        self.path = path
        self._pretrained_module = pretrained_module
        self._seeds = list(seeds)
        self.finished_records: list[list[StageRecord]] = []
        self._next_save_time = 0.0
        state = torch.load(path, map_location="cpu", weights_only=True) if _is_intact(path) else {}
        self.should_resume = state.get("seeds") == self._seeds
        if self.should_resume:
            pretrained_module.load_state_dict(state["pretrained"])
            self.finished_records = [
                [StageRecord(**fields) for fields in records] for records in state["finished"]
            ]
        self._networks: nn.Module = nn.Identity()
        self._saved_network_state = state.get("networks") if self.should_resume else None

    def register_networks(self, networks: nn.Module) -> None:
        """Restore `networks`, which several stages train, and include them in later saves."""
        self._networks = networks
        if self._saved_network_state:
            networks.load_state_dict(self._saved_network_state)

    def on_epoch_recorded(self, stage: Stage) -> None:
        start_time = time.perf_counter()
        if stage.trainer.strategy.broadcast(start_time >= self._next_save_time):
            stage.trainer.save_checkpoint(self.path, False)
            save_seconds = time.perf_counter() - start_time
            self._next_save_time = start_time + save_seconds / _MAX_SAVE_TIME_FRACTION

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["pretrained"] = self._pretrained_module.state_dict()
        checkpoint["networks"] = self._networks.state_dict()
        checkpoint["finished"] = [
            [vars(record) for record in records] for records in self.finished_records
        ]
        checkpoint["seeds"] = self._seeds

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Stage)
        self.finished_records.append(pl_module.records)
        self.should_resume = False


def _is_intact(path: Path) -> bool:
    """Return whether `path` exists and has valid checksums, which `torch.load` does not verify."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except FileNotFoundError, zipfile.BadZipFile:
        return False
