"""Validation of the `trainer.*` settings, and selection of the training devices."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass

from pretrain_lightning.errors import STRICT_CONFIG, InputError, validate_config_subset
from pretrain_lightning.messages import Setting

_UNSUPPORTED_SETTING_HINTS = {
    "precision": "use precision=auto, float32 or bfloat16",
    "logger": "use logger=wandb, csv, tensorboard or none",
    "plugins": "run the stages in your own Trainers to add plugins",
    "enable_checkpointing": "a run manages its checkpoint itself",
}
_RESULT_NEUTRAL_SETTINGS = {
    "default_root_dir",
    "detect_anomaly",
    "enable_model_summary",
    "enable_progress_bar",
    "log_every_n_steps",
    "num_sanity_val_steps",
    "profiler",
}


@dataclass(config=STRICT_CONFIG, kw_only=True)
class _DeviceConfig:
    accelerator: Literal["auto", "cpu", "cuda", "gpu", "mps"] = "auto"
    devices: PositiveInt | list[NonNegativeInt] = 1
    strategy: Literal["auto", "ddp"] = "auto"
    num_nodes: PositiveInt = 1


class Hardware:
    """The devices and Trainer arguments that the `trainer.*` mapping `settings` selects.

    Attributes:
        local_ranks: Number of processes on this node.
        ranks: Number of processes on all nodes.
        device: The first training device.
        allows_batching: Whether seeds can share a Trainer, which requires one rank and no setting
            through which one seed could affect another.
        shows_progress: The value of `trainer.enable_progress_bar`.
        trainer_arguments: Keyword arguments for the Trainer of every stage.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        for key in settings.keys() & _UNSUPPORTED_SETTING_HINTS.keys():
            setting = Setting(f"trainer.{key}")
            raise InputError(t"{setting} cannot be set: {_UNSUPPORTED_SETTING_HINTS[key]}.")
        config = validate_config_subset(_DeviceConfig, settings, "trainer")
        device_type, device_indices = _select_devices(config)
        is_cuda = device_type == "cuda"
        self.local_world_size = len(device_indices)
        self.world_size = len(device_indices) * config.num_nodes
        self.device = (
            torch.device(device_type, device_indices[0]) if is_cuda else torch.device(device_type)
        )
        custom_keys = (
            settings.keys() - _RESULT_NEUTRAL_SETTINGS - {"accelerator", "devices", "strategy"}
        )
        self.allows_batching = self.world_size == 1 and not custom_keys
        self.shows_progress = settings.get("enable_progress_bar", True)
        self.trainer_arguments = {
            **{key: value for key, value in settings.items() if not key.startswith("enable_")},
            "accelerator": device_type,
            "devices": device_indices if is_cuda else self.local_world_size,
            "strategy": "ddp" if self.world_size > 1 else "auto",
        }

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that can change a result: the device count, but no device index."""
        ignored_keys = _RESULT_NEUTRAL_SETTINGS | {"strategy", "num_nodes", "callbacks"}
        settings = {
            key: value for key, value in self.trainer_arguments.items() if key not in ignored_keys
        }
        return settings | {"devices": self.world_size}


def _select_devices(config: _DeviceConfig) -> tuple[str, list[int]]:
    """Return the device type and the device indices. Raise InputError if they are unavailable."""
    device_counts = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1024,
    }
    device_type: str = config.accelerator
    if device_type in ("auto", "gpu"):
        detected_type = next(name for name, count in device_counts.items() if count)
        device_type = "cuda" if (device_type, detected_type) == ("gpu", "cpu") else detected_type
    device_count = device_counts[device_type]
    devices = config.devices
    device_indices = list(range(devices)) if isinstance(devices, int) else devices
    if not device_count:
        hint = t"Set {Setting('trainer.accelerator', 'cpu')}."
        raise InputError(
            t"{Setting('trainer.accelerator', config.accelerator)} is unavailable: found 0 "
            t"{device_type} devices.",
            hint,
        )
    if not device_indices or max(device_indices) >= device_count:
        raise InputError(
            t"{Setting('trainer.devices', devices)} is not possible with {device_count} "
            t"{device_type} devices.",
            t"Request fewer, or set {Setting('trainer.accelerator', 'cpu')}.",
        )
    return device_type, device_indices
