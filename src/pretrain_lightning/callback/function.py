"""The `pretrain` function, which pretrains a module without a user-supplied Trainer."""

import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pretrain_lightning.callback.config import CallbackConfig
from pretrain_lightning.data.batches.fields import FieldKey, get_argument_names
from pretrain_lightning.data.batches.sources import as_batches
from pretrain_lightning.nn.matmul import Precision
from pretrain_lightning.tracing.module import trace_module
from pretrain_lightning.training.schedule import Order, ScheduleStep
from pretrain_lightning.training.stages.base import StageRecord
from pretrain_lightning.training.stages.progress import ProgressDisplay

_DEFAULT_LOADER_BATCH_SIZE = 128


def pretrain(
    encoder: nn.Module,
    inputs: Any,
    schedule: str | Sequence[ScheduleStep] = "ds",
    *,
    layers: str | Sequence[str] | None = None,
    epochs: int | Sequence[int] | Literal["auto"] = "auto",
    order: Order = "layer",
    batch_size: int | Literal["auto"] = "auto",
    seed: int = 0,
    precision: Precision = "auto",
    input: FieldKey | Callable[[Any], Tensor] | None = None,
    max_batches: int | None = None,
    device: torch.device | str | None = None,
    progress: bool = True,
) -> list[StageRecord]:
    """Pretrain `encoder` in place.

    Args:
        encoder: Any module. A final Linear without an activation is treated as a head. The head,
            frozen parameters and previously trained weights are not modified.
        inputs: A tensor, an array, a Dataset or a DataLoader. Labels are ignored. If `forward`
            takes several tensors, they come first in the batch, or are keyed by argument name.
        schedule: A name such as "ds" (RBM, then denoising autoencoder), or a list of steps.
        layers: Name of the submodule to pretrain, or a list of names. Its weights are replaced,
            even if trained. "" selects the whole encoder.
        epochs: Number of epochs of each stage. A list has one value per step.
        order: "layer" runs all steps on one layer first; "pass" runs one step on all layers first.
        batch_size: Number of samples per batch. A DataLoader that is read in every epoch keeps its
            batch size.
        seed: Seed of the batch order and the noise. The caller's RNG state is not modified.
        precision: Precision of matrix products. Weights are trained in float32.
        input: Index or key of the input in a batch, or a function from a batch to the input.
        max_batches: Maximum number of batches per epoch of a stream. Required for an infinite one.
        device: Training device. The default is the encoder's device, which is restored afterwards.
        progress: Whether to show the plan and the progress on standard error.

    Returns:
        One record per stage. If all layers are already trained, an empty list, with a warning.

    Raises:
        InputError: No layer can be pretrained. The message names the cause.

    Example:
        >>> encoder = nn.Sequential(nn.Linear(20, 16), nn.BatchNorm1d(16), nn.GELU())
        >>> stages = pretrain(encoder, torch.rand(200, 20), epochs=1, progress=False)
        >>> [stage.name for stage in stages]
        ['layer1/step1-denoising']
    """
    spec = CallbackConfig.from_arguments(
        schedule,
        epochs,
        order,
        batch_size=batch_size,
        precision=precision,
        seed=seed,
        max_batches=max_batches,
    )
    if not spec.schedule.steps:
        return []
    training_device = torch.device(device or next(encoder.parameters(), torch.empty(0)).device)
    loader_batch_size = _DEFAULT_LOADER_BATCH_SIZE if batch_size == "auto" else batch_size
    input_count = len(get_argument_names(encoder))
    batches = as_batches(inputs, loader_batch_size, max_batches, max_input_count=input_count)
    options: Any = {"pick": input, "layers": layers, "max_batches": max_batches}
    with trace_module(encoder, batches, training_device, spec.seed, **options) as traced_encoder:
        if not traced_encoder:
            return []
        plan = spec.make_plan(traced_encoder)
        pipeline = spec.make_pipeline(training_device, plan.batch_size)
        with ExitStack() as stack:
            if progress:
                print(*traced_encoder.format_plan(plan.format_summary()), sep="\n", file=sys.stderr)
                display = ProgressDisplay("pretraining", plan.stage_macs)
                pipeline.callbacks.append(stack.enter_context(display))
            elif plan.skipped_message and spec.is_literal:
                warnings.warn(f"{plan.skipped_message}.", stacklevel=2)
            plan.run_stages(pipeline)
    return [records[0] for records in pipeline.history]
