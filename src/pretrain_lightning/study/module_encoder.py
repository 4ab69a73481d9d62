"""The `EncoderFactory` of `model=module`. Outside the callback, only this module uses tracing."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from pretrain_lightning.data.batches.sources import as_batches
from pretrain_lightning.tracing.module import trace_module
from pretrain_lightning.training.encoder import Encoder


def open_module_encoder(
    module: nn.Module, inputs: Tensor, device: torch.device, seed: int
) -> AbstractContextManager[Encoder | None]:
    """Trace `module` on `inputs`, of shape (samples, ...). See `EncoderFactory`."""
    return trace_module(module, as_batches(inputs, 0, None), device, seed)
