"""One epoch of a user's `validation_step`, whose logged values reach no logger or callback."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from pretrain_lightning._compat import override_attributes
from pretrain_lightning.callback.module_adapter import LightningModuleAdapter
from pretrain_lightning.callback.validation_batches import count_batch_samples
from pretrain_lightning.data.batches.pytree import clone_tree
from pretrain_lightning.tracing.snapshot import Snapshot, iterate_reachable

RETURNED_LOSS = "validation_step's loss"
"""Name under which `ValidationEpoch.logs` has the loss that the first loader's steps return."""

_REDUCTIONS = {"sum": np.sum, "max": np.max, "min": np.min}


@dataclass
class LoggedSeries:
    """The values of all `self.log` calls with one name.

    Attributes:
        reduction: Name of the calls' `reduce_fx`.
        loader_index: The `dataloader_idx` of the calls, or None unless they have exactly one.
        metric: The logged torchmetrics object, or None for numbers.
        entries: Batch index, value and batch size of each call with a number.
    """

    reduction: str
    loader_index: int | None
    metric: Metric | None = None
    entries: list[tuple[int, float, int]] = field(default_factory=list)

    @property
    def is_batch_mean(self) -> bool:
        """Whether the epoch's value is a weighted mean over the batches of one loader."""
        is_mean = self.metric is None and self.reduction not in _REDUCTIONS
        return is_mean and self.loader_index is not None

    def compute_value(self) -> float:
        """Return the epoch's value, as Lightning reduces it."""
        if self.metric is not None:
            return float(self.metric.compute())
        _, values, batch_sizes = zip(*self.entries, strict=True)
        if reduce := _REDUCTIONS.get(self.reduction):
            return float(reduce(values))
        return float(np.average(values, weights=batch_sizes))


class ValidationEpoch:
    """Lightning's validation loop, with the module's hooks but without callbacks.

    Use it through `start_validation_epoch`.

    Attributes:
        logs: The logged values, by the names that `EarlyStopping` would see.
    """

    def __init__(self, adapter: LightningModuleAdapter, loader_count: int) -> None:
        self.logs: dict[str, LoggedSeries] = {}
        self._adapter = adapter
        self._has_several_loaders = loader_count > 1
        self._step_signature = inspect.signature(adapter.module.validation_step)
        self._loader_index: int | None = None
        self._batch_index = 0
        self._batch_size = 1

    def run_steps(self, batches_by_loader: Sequence[Sequence[Any]]) -> None:
        for loader_index, batches in enumerate(batches_by_loader):
            for batch_index, batch in enumerate(batches):
                self.run_step(batch, batch_index, loader_index)

    def run_step(self, batch: Any, batch_index: int, loader_index: int) -> None:
        """Pass `batch` through the transfer hooks, the batch hooks and `validation_step`."""
        module = self._adapter.module
        self._loader_index = loader_index
        self._batch_index = batch_index
        self._batch_size = count_batch_samples(batch)
        takes_iterator = "dataloader_iter" in self._step_signature.parameters
        batch = self._adapter.prepare_batch(
            clone_tree(batch), loader_index, should_transfer=not takes_iterator
        )
        loader_arguments = (loader_index,) if self._has_several_loaders else ()
        if takes_iterator:
            arguments: Any = (iter([(batch, batch_index, loader_index)]),)
        else:
            arguments = (batch, batch_index, *loader_arguments)
            try:
                self._step_signature.bind(*arguments)
            except TypeError:  # `batch_idx` is optional.
                arguments = (batch, *loader_arguments)
        module.on_validation_batch_start(batch, batch_index, *loader_arguments)
        with self._adapter.make_precision_context():
            output = module.validation_step(*arguments)
        module.on_validation_batch_end(output, batch, batch_index, *loader_arguments)
        if isinstance(output, Mapping):
            output = output.get("loss", output.get("val_loss"))
        if loader_index == 0 and isinstance(output, Tensor | float) and np.ndim(output) == 0:
            self.log(RETURNED_LOSS, output, add_dataloader_idx=False)

    def run_end_hook(self) -> None:
        """Call `on_validation_epoch_end`, which can read the logs in `trainer.callback_metrics`."""
        self._loader_index = None
        callback_metrics = {
            name: torch.tensor(series.compute_value()) for name, series in self.logs.items()
        }
        self._adapter.override_trainer(
            callback_metrics=callback_metrics,
            logged_metrics=callback_metrics,
            save_checkpoint=lambda *_, **__: None,
        )
        self._adapter.module.on_validation_epoch_end()

    def log(
        self,
        name: str,
        value: Any,
        *_: Any,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        **__: Any,
    ) -> None:
        """Record one call of `LightningModule.log`."""
        is_in_step = self._loader_index is not None
        has_suffix = is_in_step and self._has_several_loaders and add_dataloader_idx
        suffix = f"/dataloader_idx_{self._loader_index}" if has_suffix else ""
        reduction = getattr(reduce_fx, "__name__", str(reduce_fx)).lower()
        series = self.logs.setdefault(name + suffix, LoggedSeries(reduction, self._loader_index))
        if on_step and on_epoch is not False:
            self.logs[f"{name}_epoch{suffix}"] = series
        if series.loader_index != self._loader_index:
            series.loader_index = None
        if isinstance(value, Metric):
            series.metric = value
        else:
            weight = (batch_size or self._batch_size) if is_in_step else 1
            series.entries.append((self._batch_index, float(value), weight))


@contextmanager
def start_validation_epoch(
    adapter: LightningModuleAdapter, loader_count: int
) -> Iterator[ValidationEpoch]:
    """Run the start hooks of a validation epoch, and restore the module's state on exit."""
    module = adapter.module
    epoch = ValidationEpoch(adapter, loader_count)
    with enter_validation_stage(adapter), torch.no_grad():
        override_attributes(module, {"log": epoch.log})
        del module.log_dict  # Lightning's method calls `log` for each entry.
        module.on_validation_model_eval()
        module.on_validation_start()
        module.on_validation_epoch_start()
        yield epoch


@contextmanager
def enter_validation_stage(adapter: LightningModuleAdapter) -> Iterator[None]:
    """Set `trainer.validating`, with empty and rank-local metrics. Restore all state on exit."""
    trainer = adapter.trainer
    with ExitStack() as stack:
        stack.callback(Snapshot([adapter.module], adapter.excluded_objects).restore)
        stack.callback(setattr, trainer.state, "stage", trainer.state.stage)
        trainer.validating = True
        for _, value in list(iterate_reachable([adapter.module], adapter.excluded_objects)):
            if isinstance(value, Metric):
                value.distributed_available_fn = lambda: False
                value.reset()
        yield
