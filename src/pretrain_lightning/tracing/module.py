"""Tracing of a module that is called directly on the inputs, without a training step."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from pretrain_lightning.data.batches.fields import convert_arrays, select_arguments
from pretrain_lightning.data.batches.inputs import read_inputs
from pretrain_lightning.data.batches.sources import get_first_batch
from pretrain_lightning.errors import InputError, NothingToPretrainError
from pretrain_lightning.tracing.encoder import TracedEncoder
from pretrain_lightning.tracing.encoder_tracer import (
    ALREADY_TRAINED_MESSAGE,
    EncoderTracer,
    WeightState,
)
from pretrain_lightning.tracing.isolation import (
    check_weights_finite,
    copy_weights,
    isolate_module,
    load_weights,
)


@contextmanager
def trace_module(
    module: nn.Module,
    batches: Any,
    device: torch.device,
    seed: int,
    *,
    pick: Any = None,
    layers: str | Sequence[str] | None = None,
    max_batches: int | None = None,
) -> Iterator[TracedEncoder | None]:
    """Yield the encoder of `module`, or warn and yield None if all layers are already trained.

    On exit, `module` has the encoder's new weights, and the rest of its state is restored.

    Args:
        module: The module to pretrain.
        batches: A re-iterable of batches.
        device: The training device.
        seed: The seed of the global generators inside the context.
        pick: The index, key or function that selects the input from a batch.
        layers: Names of the submodules to pretrain. None selects all randomly initialised ones.
        max_batches: Maximum number of batches per epoch of a stream.
    """

    def run_forward(batch: Any) -> Any:
        parameter_dtype = next(module.parameters(), torch.empty(0)).dtype
        arguments = []
        for tensor in select_arguments(module, batch, pick):
            is_continuous = tensor.is_floating_point() or tensor.dtype == torch.uint8
            arguments.append(tensor.to(device, parameter_dtype if is_continuous else None))
        return module(*arguments)

    with isolate_module(module, seed, device):
        for submodule in module.modules():
            parameters = submodule.parameters(recurse=False)
            submodule.training = all(parameter.requires_grad for parameter in parameters)
        try:
            tracer = EncoderTracer(module, layers, run_forward)
            graph = tracer.trace_encoder(convert_arrays(get_first_batch(batches)), is_loss=False)
            if tracer.weight_state is not WeightState.RANDOM:
                warnings.warn(f"The encoder is unchanged: {ALREADY_TRAINED_MESSAGE}.", stacklevel=4)
                yield None
                return
            inputs = read_inputs(
                batches,
                lambda batch: tracer.extract_inputs(convert_arrays(batch)),
                max_batches,
                as_rows=graph.is_batch_independent,
            )
            yield TracedEncoder(module, graph, inputs, device)
        except NothingToPretrainError as error:
            raise InputError(f"The encoder cannot be pretrained: {error}.") from None
        pretrained_weights = copy_weights(module, graph.trainable_parameters | graph.buffers)
    check_weights_finite(module, pretrained_weights)
    load_weights(module, pretrained_weights)
