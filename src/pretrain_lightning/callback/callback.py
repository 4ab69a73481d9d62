"""The Lightning callback that pretrains a user's LightningModule at the start of `fit`."""

import re
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import pytorch_lightning
import torch
from pydantic import Field, NonNegativeInt
from pydantic.dataclasses import dataclass
from torch import Tensor

from pretrain_lightning.callback.config import CallbackConfig
from pretrain_lightning.callback.module_adapter import LightningModuleAdapter
from pretrain_lightning.callback.process_group import FailFastProcessGroup
from pretrain_lightning.callback.runner import ModuleNotReadyError, PretrainRunner
from pretrain_lightning.callback.stage_selection import SelectionResult
from pretrain_lightning.callback.validation_report import ValidationReport
from pretrain_lightning.callback.validation_scorers import Monitor
from pretrain_lightning.callback.weight_copies import ParameterGroups, WeightCopies
from pretrain_lightning.callback.weight_signature import (
    has_pretrained_weights,
    store_weight_signature,
)
from pretrain_lightning.data.batches.fields import FieldKey
from pretrain_lightning.errors import (
    STRICT_CONFIG,
    InputError,
    NothingToPretrainError,
    validate_config,
)
from pretrain_lightning.nn.matmul import Precision
from pretrain_lightning.semisupervised.base import Term
from pretrain_lightning.tracing.isolation import check_weights_finite, load_weights
from pretrain_lightning.training.schedule import SELF_TRAINING, Order, ScheduleStep
from pretrain_lightning.training.stages.base import StageRecord

_SHARDED_STRATEGY_NAMES = {
    "FSDPStrategy",
    "XLAFSDPStrategy",
    "DeepSpeedStrategy",
    "ModelParallelStrategy",
}


def _is_lightning_installed() -> bool:
    """Return whether `lightning` is the Lightning package, and not a user's module of that name."""
    module_spec = find_spec("lightning")
    directories = (module_spec and module_spec.submodule_search_locations) or ()
    return any(Path(directory, "pytorch", "trainer").is_dir() for directory in directories)


# `pytorch_lightning` and `lightning.pytorch` reject each other's callbacks, so inherit from both.
if not TYPE_CHECKING and _is_lightning_installed():
    import lightning.pytorch

    class _Callback(pytorch_lightning.Callback, lightning.pytorch.Callback): ...

else:
    _Callback = pytorch_lightning.Callback


@dataclass(config=STRICT_CONFIG, kw_only=True)
class _CallbackArguments:
    """Schema of the constructor arguments that are not part of `CallbackConfig`."""

    layers: str | Annotated[list[str], Field(min_length=1)] | None
    dirpath: Path | None
    freeze_epochs: NonNegativeInt
    monitor: Annotated[str, Field(min_length=1)] | None
    mode: Literal["min", "max"] | None
    use_validation: bool

    def __post_init__(self) -> None:
        if self.mode and not self.monitor:
            raise InputError(f"mode={self.mode!r} needs monitor=. Add it, or remove mode=.")
        if self.monitor and not self.use_validation:
            raise InputError(
                f"monitor={self.monitor!r} is unused, since use_validation=False. Remove one."
            )


class PretrainCallback(_Callback):
    """Callback that trains the module's network on unlabelled data at the start of a fit.

    Randomly initialised layers are pretrained and then self-trained. Pretrained layers are adapted
    at a low learning rate. Each stage is kept or rolled back by its effect on the fit's validation
    data, or else on held-out labels. On failure, the callback warns with the cause, and the fit
    runs exactly as without the callback.

    Args:
        schedule: A name such as "ds" (RBM, then denoising autoencoder), or a list of steps. A list
            or a classic stack runs exactly as specified, without self-training.
        layers: Name of the submodule to pretrain, or a list of names. Its weights are replaced,
            even if trained. The default is all randomly initialised layers below the output layer.
        data: Unlabelled data to use instead of the fit's training data: a tensor, an array, a tuple
            or a mapping of them, a Dataset, a DataLoader, a datamodule, or the name of a method or
            attribute of the fit's datamodule or module that provides one.
        teacher: A public image checkpoint, as a Hub name or a directory. The network is trained on
            its features, and on pseudo-labels computed from them.
        terms: Additional self-training losses, as instances of `Term`. Every training run uses a
            copy.
        monitor: Name of a metric that `validation_step` or `on_validation_epoch_end` logs, by which
            the stages are evaluated. The default is the error, or else the validation loss.
        mode: "min" or "max", the direction in which `monitor` improves. The default is that of a
            torchmetrics object, or of another callback with the same `monitor`, or else "min".
        use_validation: Whether to read the fit's validation loader. If False, the stages are
            evaluated on held-out training labels.
        max_time: Time limit for the whole callback, as seconds, a timedelta or "DD:HH:MM:SS".
        dirpath: Directory that caches the stages, for a later fit of the same network and data.
        input: Index or key of the input in a batch of `data`, or a function from a batch to the
            encoder's input. The function's result does not pass through `training_step`.
        freeze_epochs: Number of initial epochs of the fit that freeze the pretrained layers.
        epochs: Number of epochs of each stage. A list has one value per step.
        order: "layer" runs all steps on one layer first; "pass" runs one step on all layers first.
        batch_size: Number of samples per batch. A DataLoader that is read in every epoch keeps its
            batch size.
        seed: Seed of the batch order and the noise. The fit's RNG state is not modified.
        precision: Precision of matrix products. Weights are trained in float32.
        max_batches: Maximum number of batches per epoch of a stream. The default is the Trainer's
            limit.

    Attributes:
        history: One record per stage, including stages that were rolled back.
        verdict: The metric without and with each stage, its interval, and the `conclusion`.

    Example:
        >>> trainer = Trainer(callbacks=[PretrainCallback(data=torch.rand(1000, 20))], **quiet)
    """

    def __init__(
        self,
        schedule: str | Sequence[ScheduleStep] = "auto",
        layers: str | Sequence[str] | None = None,
        *,
        data: Any = None,
        teacher: str | Path | None = None,
        terms: Sequence[Term] = (),
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        use_validation: bool = True,
        max_time: float | str | timedelta | None = None,
        dirpath: str | Path | None = None,
        input: FieldKey | Callable[[Any], Tensor] | None = None,
        freeze_epochs: int = 0,
        epochs: int | Sequence[int] | Literal["auto"] = "auto",
        order: Order = "layer",
        batch_size: int | Literal["auto"] = "auto",
        seed: int = 0,
        precision: Precision = "auto",
        max_batches: int | None = None,
    ) -> None:
        self.spec = CallbackConfig.from_arguments(
            schedule,
            epochs,
            order,
            batch_size=batch_size,
            precision=precision,
            seed=seed,
            max_batches=max_batches,
            teacher=None if teacher in (None, "none") else str(teacher),
            terms=terms,
            max_time=_parse_duration(max_time),
        )
        arguments = validate_config(
            _CallbackArguments,
            {
                "layers": layers,
                "dirpath": dirpath or None,
                "freeze_epochs": freeze_epochs or 0,
                "monitor": monitor,
                "mode": mode,
                "use_validation": use_validation,
            },
        )
        self.layers = arguments.layers
        self.freeze_epochs = arguments.freeze_epochs
        self.dirpath = arguments.dirpath and arguments.dirpath.expanduser()
        self.monitor = arguments.monitor
        self.mode = arguments.mode
        self.use_validation = arguments.use_validation
        self.data = data
        self.input = input
        self.verdict: ValidationReport | None = None
        self.history: list[StageRecord] = []
        self._pretrained_parameter_names: list[str] = []
        self._hook_handles: list[Any] = []
        self._original_tensors: dict[str, Tensor] = {}
        self._is_before_first_batch = False
        self._is_deferred = False
        self._has_changed_weights = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hook_handles": [], "_original_tensors": {}}

    def state_dict(self) -> dict[str, Any]:
        return {"pretrained": self._pretrained_parameter_names}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._pretrained_parameter_names = state_dict["pretrained"]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Pretrain after the module's set-up hooks, the tuners and checkpoint restoration."""
        self._is_before_first_batch = True
        self._try_pretraining(trainer, pl_module)
        if self.freeze_epochs:
            # A module that steps its raw optimisers bypasses Lightning's hook, but not torch's.
            def before_step(optimizer: Any, *_: Any) -> None:
                self.on_before_optimizer_step(trainer, pl_module, optimizer)

            self._hook_handles = [
                optimizer.register_step_pre_hook(before_step) for optimizer in trainer.optimizers
            ]

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        """Pretrain before the first batch, if deferred or if a later hook replaced the weights."""
        if not self._is_before_first_batch:
            return
        were_weights_replaced = self._has_changed_weights and not has_pretrained_weights(pl_module)
        should_pretrain = self._is_deferred or were_weights_replaced
        self._is_before_first_batch = False
        self._is_deferred = False
        self._has_changed_weights = False
        if should_pretrain:
            self._try_pretraining(trainer, pl_module)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Save the original weights if a signal triggers a checkpoint while a stage is running."""
        for name, tensor in self._original_tensors.items():
            if name in checkpoint["state_dict"]:
                checkpoint["state_dict"][name] = tensor.detach()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        while self._hook_handles:
            self._hook_handles.pop().remove()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        # Optimisers skip a parameter without a gradient. Clearing `requires_grad` would break DDP.
        if trainer.current_epoch < self.freeze_epochs:
            for name in self._pretrained_parameter_names:
                pl_module.get_parameter(name).grad = None

    def _try_pretraining(self, trainer: Any, module: Any) -> None:
        """Run the stages, and load their weights into `module` only if no rank failed.

        This is the callback's only error boundary. `InputError` propagates, and any other
        exception becomes a warning.
        """
        self.history = []
        self.verdict = None
        if skip_reason := self._get_skip_reason(trainer):
            if trainer.is_global_zero:
                print(f"PretrainCallback does nothing: {skip_reason}.", file=sys.stderr)
            return
        self._original_tensors = dict(module.named_parameters(remove_duplicate=False))
        self._original_tensors |= module.named_buffers(remove_duplicate=False)
        process_group = FailFastProcessGroup(trainer.strategy)
        try:
            _reject_sharded_strategy(type(trainer.strategy))
            with process_group.propagate_errors():
                result, groups, weight_copies = self._run_stages(trainer, module, process_group)
        except ModuleNotReadyError:
            self._is_deferred = True
        except NothingToPretrainError as reason:
            if process_group.should_log:
                warnings.warn(f"PretrainCallback does nothing: {reason}.", stacklevel=1)
        except InputError:
            raise
        except Exception as error:
            if process_group.should_log:
                warnings.warn(_format_failure_warning(error), stacklevel=1)
        else:
            weights, self.history, self.verdict = result
            self._pretrained_parameter_names = sorted(groups.encoder & weights.keys())
            if weights and not trainer.fast_dev_run:
                self._has_changed_weights = store_weight_signature(module, weights)
            weight_copies.synchronize(weights)
            load_weights(module, weights)
            if process_group.should_log:
                _log_report(self.verdict, trainer.loggers)
                if self.freeze_epochs and not self._pretrained_parameter_names:
                    message = "freeze_epochs= has no effect, since no layer was pretrained."
                    warnings.warn(message, stacklevel=1)
        finally:
            self._original_tensors = {}

    def _run_stages(
        self, trainer: Any, module: Any, process_group: FailFastProcessGroup
    ) -> tuple[SelectionResult, ParameterGroups, WeightCopies]:
        """Compute and validate the new weights, without modifying `module`."""
        adapter = LightningModuleAdapter(
            trainer, module, process_group, self.spec.seed, self.spec.max_time
        )
        runner = PretrainRunner(
            adapter=adapter,
            spec=self.spec,
            layers=self.layers,
            data=self.data,
            input_selector=self.input,
            dirpath=self.dirpath,
            use_validation=self.use_validation,
            monitor=Monitor(self.monitor, self.mode) if self.monitor else None,
            freeze_epochs=self.freeze_epochs,
            can_defer=self._is_before_first_batch,
        )
        with adapter.isolate_state(self):
            result, groups = runner.run()
        # Batch-norm statistics differ between ranks, so all ranks take the result of rank 0.
        result = process_group.broadcast(result)
        autocast_dtype = torch.float16 if trainer.precision == "16-mixed" else None
        check_weights_finite(module, result.weights, autocast_dtype)
        weight_copies = WeightCopies(
            module,
            groups,
            extra_objects=[*trainer.callbacks, *trainer.optimizers],
            excluded_objects=[*adapter.excluded_objects, self],
        )
        return result, groups, weight_copies

    def _get_skip_reason(self, trainer: Any) -> str | None:
        """Return why this fit needs no pretraining. These cases are expected, and do not warn."""
        if trainer.global_step:
            return f"the fit resumes from global_step={trainer.global_step}"
        if not self.spec.schedule.steps and self.spec.schedule.name != SELF_TRAINING:
            return "the schedule is none"
        if has_pretrained_weights(trainer.lightning_module):
            return "the layers were pretrained in an earlier fit"
        return None


def _reject_sharded_strategy(strategy_class: type) -> None:
    if _SHARDED_STRATEGY_NAMES & {cls.__name__ for cls in strategy_class.__mro__}:
        raise NothingToPretrainError(
            f"{strategy_class.__name__} shards the layers. Call pretrain() before the fit"
        )


def _log_report(report: ValidationReport, loggers: Sequence[Any]) -> None:
    print(report, file=sys.stderr)
    for logger in loggers:
        metrics = {f"pretrain/{name}": value for name, value in report.metrics.items()}
        logger.log_metrics(metrics, step=0)


def _format_failure_warning(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    cause = " ".join(str(error).split())[:300].rstrip(".")
    return (
        "PretrainCallback failed, so the fit continues without pretraining. The cause was "
        f"{type(error).__name__}: {cause} ({Path(frame.filename).name}, line {frame.lineno}). Fix "
        "that error, pass a simpler submodule in layers=, or call pretrain() on the encoder."
    )


def _parse_duration(duration: float | str | timedelta | None) -> Any:
    """Convert a timedelta or the Trainer's "DD:HH:MM:SS" to seconds. Return other values as is."""
    is_time_string = isinstance(duration, str) and re.fullmatch(r"\d+:\d\d:\d\d:\d\d", duration)
    if is_time_string or isinstance(duration, timedelta):
        return pytorch_lightning.callbacks.Timer(duration).time_remaining()  # type: ignore[arg-type]
    return duration
