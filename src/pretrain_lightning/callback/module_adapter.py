"""Access to a user's `training_step` and optimisers, without side effects on the fit."""

import copy
import inspect
import io
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import repeat
from typing import Any

import torch
from pytorch_lightning.loggers.logger import DummyLogger
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from torch.overrides import TorchFunctionMode

from pretrain_lightning._compat import override_attributes, overrides_data_hook, set_reported_dtype
from pretrain_lightning.callback.deadline import Deadline
from pretrain_lightning.callback.process_group import FailFastProcessGroup
from pretrain_lightning.data.batches.pytree import map_leaves
from pretrain_lightning.errors import NothingToPretrainError
from pretrain_lightning.tracing.isolation import get_training_dtype, isolate_module
from pretrain_lightning.tracing.snapshot import Snapshot, iterate_reachable

_HALF_PRECISIONS = ("16-true", "bf16-true")
_NO_OP_METHODS = ("log", "log_dict", "print", "toggle_optimizer", "untoggle_optimizer")
_DATALOADER_ITER_LENGTH = 4  # A step may read several batches from `dataloader_iter`, or all.


class _BackwardIntercepted(BaseException):
    """Exception that aborts a manually optimised `training_step`, with its loss in `args[0]`."""


class _InterceptBackward(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.backward:
            raise _BackwardIntercepted(args[0])
        return function(*args, **kwargs or {})


class _Proxy:
    """Object that forwards attribute reads to `target`, except for those in `overrides`."""

    def __init__(self, target: Any, **overrides: Any) -> None:
        vars(self).update(overrides, overrides=overrides, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


def _make_null_context(*_: Any, **__: Any) -> Any:
    return nullcontext()


def _make_failing_iterator() -> Iterator[Any]:
    raise NothingToPretrainError(
        "training_step reads from an iterator, whose state cannot be restored. Return that loader "
        "from train_dataloader instead"
    )
    yield


class LightningModuleAdapter:
    """Wrapper that runs a user's LightningModule outside the Trainer's loop.

    Args:
        trainer: The Trainer of the running fit.
        module: The user's LightningModule.
        process_group: The ranks of the fit.
        seed: Seed of the global RNGs inside `isolate_state` and `fork_training_state`.
        max_seconds: The callback's `max_time`, or None.

    Attributes:
        excluded_objects: Objects that snapshots neither traverse nor restore.
    """

    def __init__(
        self,
        trainer: Any,
        module: Any,
        process_group: FailFastProcessGroup,
        seed: int,
        max_seconds: float | None,
    ) -> None:
        self.trainer = trainer
        self.module = module
        self.loggers = list(trainer.loggers)
        self.device = trainer.strategy.root_device
        self.process_group = process_group
        self.deadline = Deadline(max_seconds, process_group.broadcast)
        self.excluded_objects = [trainer, trainer.strategy, *self.loggers]
        self._seed = seed
        self._step_argument_names = list(inspect.signature(module.training_step).parameters)
        self._original_parameters = dict(module.named_parameters())
        self._training_flags = {submodule: submodule.training for submodule in module.modules()}
        trainer_schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        module_schedulers = [
            value
            for _, value in iterate_reachable([module], self.excluded_objects)
            if isinstance(value, LRScheduler)
        ]
        self._optimization_objects = [*trainer.optimizers, *trainer_schedulers, *module_schedulers]

    @contextmanager
    def isolate_state(self, callback: Any) -> Iterator[None]:
        """Disable the module's logging inside the block, and restore the fit's state on exit.

        Args:
            callback: The calling callback, whose state is not restored.
        """
        trainer = self.trainer
        module = self.module
        extra_objects = (
            *self._optimization_objects,
            trainer.train_dataloader,
            trainer.datamodule,
            *trainer.callbacks,
        )
        excluded_objects = [*self.excluded_objects, callback]
        self._optimizer_snapshot = Snapshot(
            self._optimization_objects, [*excluded_objects, module, *module.parameters()]
        )
        with (
            isolate_module(module, self._seed, self.device, extra_objects, excluded_objects),
            ExitStack() as stack,
        ):
            for name in ("loggers", "should_stop"):
                stack.callback(setattr, trainer, name, getattr(trainer, name))
            trainer.loggers = [DummyLogger() for _ in self.loggers]
            self._override_module_methods()
            self._disable_iterators(excluded_objects)
            if trainer.precision in _HALF_PRECISIONS:
                set_reported_dtype(module, torch.float32)
            yield

    @contextmanager
    def fork_training_state(self) -> Iterator[None]:
        """Bind the fit's optimisers to a copy of the current weights, and discard it on exit.

        Valid only inside `isolate_state`.
        """
        module = self.module
        excluded_objects = [
            *self.excluded_objects,
            *self._original_parameters.values(),
            *module.parameters(),
        ]
        with isolate_module(
            module, self._seed, self.device, self._optimization_objects, excluded_objects
        ):
            del module.toggle_optimizer, module.untoggle_optimizer
            for submodule, is_training in self._training_flags.items():
                submodule.training = is_training
            copies = {
                self._original_parameters[name]: parameter
                for name, parameter in module.named_parameters()
            }
            for original, parameter in copies.items():
                parameter.requires_grad = original.requires_grad
            for optimizer in self.trainer.optimizers:
                _replace_optimizer_parameters(optimizer, copies)
            yield

    def override_trainer(self, **attributes: Any) -> None:
        """Override attributes of the Trainer that the module sees, until its state is restored."""
        self.module.trainer = _Proxy(self.trainer, **self._get_trainer_overrides() | attributes)

    @property
    def optimized_parameter_names(self) -> set[str]:
        """Names of the parameters that the fit updates.

        A parameter group with a learning rate of 0 counts as frozen, unless all groups have 0.
        """
        optimizers = self.trainer.optimizers
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        active_groups = [group for group in groups if group.get("lr") or group.get("initial_lr")]
        optimized = {
            parameter for group in active_groups or groups for parameter in group["params"]
        }
        return {
            name for name, parameter in self._original_parameters.items() if parameter in optimized
        }

    @property
    def has_later_hooks(self) -> bool:
        """Whether the module overrides a start hook that runs after the callbacks' hooks."""
        hooks = (getattr(self.module, name) for name in ("on_train_start", "on_train_epoch_start"))
        return any(
            not getattr(hook, "__qualname__", "").startswith("ModelHooks.") for hook in hooks
        )

    def compute_loss(self, batch: Any) -> Any:
        """Return the result of `training_step`, without advancing any optimiser or scheduler."""
        try:
            with nullcontext() if self.module.automatic_optimization else _InterceptBackward():
                return self.run_training_step(batch, 0)
        except _BackwardIntercepted as interception:
            return interception.args[0]
        finally:
            self._optimizer_snapshot.restore()

    def run_training_step(self, batch: Any, batch_index: int) -> Any:
        """Pass `batch` through the transfer hooks and `training_step`, as the Trainer does."""
        takes_iterator = "dataloader_iter" in self._step_argument_names
        batch = self.prepare_batch(batch, 0, should_transfer=not takes_iterator)
        if takes_iterator:
            arguments: Any = (repeat((batch, batch_index, 0), _DATALOADER_ITER_LENGTH),)
        else:
            arguments = (batch, batch_index)[: len(self._step_argument_names)]
        with self.make_precision_context():
            return self.module.training_step(*arguments)

    def prepare_batch(self, batch: Any, loader_index: int, *, should_transfer: bool) -> Any:
        """Cast `batch`, and run the transfer hooks. Raise after SIGTERM or the deadline."""
        if self.trainer.received_sigterm:
            raise SystemExit(128 + signal.SIGTERM)
        self.deadline.raise_if_expired()
        batch = map_leaves(self._cast_to_full_precision, batch)
        if not should_transfer:
            return batch
        batch = self._get_data_hook("on_before_batch_transfer")(batch, loader_index)
        batch = self._get_data_hook("transfer_batch_to_device")(batch, self.device, loader_index)
        return self._get_data_hook("on_after_batch_transfer")(batch, loader_index)

    def make_precision_context(self) -> Any:
        """Return the context of a step, which sets the default dtype of a float64 fit."""
        is_double = self.trainer.precision == "64-true"
        return self.trainer.precision_plugin.train_step_context() if is_double else nullcontext()

    def _get_trainer_overrides(self) -> dict[str, Any]:
        trainer = self.module.trainer
        return trainer.overrides if isinstance(trainer, _Proxy) else {}

    def _override_module_methods(self) -> None:
        """Replace the LightningModule methods that log, count steps or communicate across ranks."""
        methods = {
            **dict.fromkeys(_NO_OP_METHODS, lambda *_, **__: None),
            "manual_backward": lambda loss, *args, **kwargs: loss.backward(*args, **kwargs),
            "optimizers": self._get_untracked_optimizers,
            "all_gather": self._simulate_all_gather,
        }
        override_attributes(self.module, methods)

    def _disable_iterators(self, excluded_objects: list[Any]) -> None:
        """Replace the iterators of the module and the datamodule by ones that raise when read."""
        roots = [self.module, self.trainer.datamodule]
        for _, container in list(iterate_reachable(roots, excluded_objects)):
            if not isinstance(container, dict):
                continue
            for key, value in container.items():
                if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                    container[key] = _make_failing_iterator()

    def _cast_to_full_precision(self, _: Any, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        precision = self.trainer.precision
        if precision == "64-true":
            return tensor.to(torch.float64)
        if precision in _HALF_PRECISIONS:
            return tensor.to(torch.float32)
        return tensor.to(get_training_dtype(tensor))

    def _simulate_all_gather(self, values: Any, *_: Any, **__: Any) -> Any:
        """Repeat the local `values` for every rank, since ranks may be at different steps."""
        world_size = self.trainer.world_size
        if world_size == 1:
            return values
        return map_leaves(lambda _, tensor: torch.stack([tensor] * world_size), values)

    def _get_untracked_optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """Return the optimisers without Lightning's wrappers, which increment `global_step`."""
        optimizers = self.trainer.optimizers
        if use_pl_optimizer:
            optimizers = [
                _Proxy(optimizer, optimizer=optimizer, toggle_model=_make_null_context)
                for optimizer in optimizers
            ]
        return optimizers[0] if len(optimizers) == 1 else optimizers

    def _get_data_hook(self, name: str) -> Any:
        datamodule = self.trainer.datamodule
        return getattr(datamodule if overrides_data_hook(datamodule, name) else self.module, name)


def _replace_optimizer_parameters(optimizer: Any, replacements: dict[Tensor, Tensor]) -> None:
    """Make `optimizer` update the values of `replacements`, with a copy of their keys' state."""
    for group in optimizer.param_groups:
        group["params"][:] = [replacements.get(original, original) for original in group["params"]]
    for original in replacements.keys() & optimizer.state.keys():
        optimizer.state[replacements[original]] = copy.deepcopy(optimizer.state.pop(original))
