"""Data source for a user's LightningDataModule, whose loaders are read once."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pretrain_lightning._compat import overrides_data_hook
from pretrain_lightning.data.array.preprocessor import validate_inputs
from pretrain_lightning.data.array.source import make_array_source, spill_to_disk
from pretrain_lightning.data.batches.fields import FieldKey, select_input, select_target
from pretrain_lightning.data.batches.loaders import make_sequential_loader
from pretrain_lightning.data.source import DataSource, Partition
from pretrain_lightning.data.targets import TargetSpec
from pretrain_lightning.errors import InputError
from pretrain_lightning.messages import Setting
from pretrain_lightning.nn.sampling import ForkedRng

_LOADER_HOOKS = {
    Partition.UNASSIGNED: "train_dataloader",
    Partition.VALIDATION: "val_dataloader",
    Partition.TEST: "test_dataloader",
}


def read_datamodule(module: Any, key: FieldKey | None, target: TargetSpec) -> DataSource:
    """Read the training, validation and test loaders of `module`.

    Args:
        module: A LightningDataModule.
        key: The field of a batch that holds the inputs, or None to infer it.
        target: The target settings.
    """
    name = type(module).__name__
    if not overrides_data_hook(module, "train_dataloader"):
        raise InputError(
            t"{Setting('data._target_')} must be a LightningDataModule, and {name} is not."
        )
    with ForkedRng("datamodule"):
        module.prepare_data()
    partition_arrays = []
    for partition, hook in _LOADER_HOOKS.items():
        if overrides_data_hook(module, hook):
            # A random split in `module.setup` must be identical in every call.
            with ForkedRng("datamodule"):
                if partition != Partition.VALIDATION:
                    module.setup("fit" if partition == Partition.UNASSIGNED else "test")
                loader = getattr(module, hook)()
                inputs, targets = _read_loader(loader, key, f"{name}.{hook}()")
                partition_arrays.append((partition, inputs, targets))
    train_targets = partition_arrays[0][2]
    if target.task == "auto" and train_targets is not None and train_targets.dtype.kind != "f":
        target = replace(target, task="classification")
    return make_array_source(name, partition_arrays, target)


def _read_loader(
    loader: Any, key: FieldKey | None, name: str
) -> tuple[np.ndarray, np.ndarray | None]:
    targets = []

    def iterate_inputs() -> Iterator[np.ndarray]:
        for batch in make_sequential_loader(loader) or loader:
            if (target := select_target(batch)) is not None:
                targets.append(np.asarray(target))
            yield select_input(batch, key).numpy(force=True)

    array = validate_inputs(spill_to_disk(iterate_inputs(), name), name)
    return array, np.concatenate(targets) if targets else None
