"""The encoder interface that a `Plan` requires, and its implementation for a `Stack`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from pretrain_lightning.data.rows import Inputs, Rows
from pretrain_lightning.nn.layers import MACS_PER_ACTIVATION
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.transforms.modalities import Modality

_MODALITY_SAMPLE_COUNT = 500


class Encoder(Protocol):
    """A network as a sequence of blocks, with its training and validation inputs."""

    inputs: Any
    validation: Any
    device: torch.device

    @property
    def is_tied(self) -> Sequence[bool]:
        """Per block, whether it has a weight-tied decoder, which layer-wise objectives require."""

    @property
    def modalities(self) -> Sequence[Modality]:
        """One fitted modality for each input tensor."""

    @property
    def is_batch_independent(self) -> bool:
        """Whether a sample's features are independent of the rest of its batch."""

    def count_macs(self, blocks: range) -> int:
        """Estimate the multiply-adds of one sample's forward pass through `blocks`."""

    def format_blocks(self, blocks: range) -> str:
        """Return the display name of `blocks`."""

    def open_tied_blocks(
        self, blocks: range, *, is_last: bool
    ) -> AbstractContextManager[tuple[Stack, Inputs]]:
        """Yield the tied `blocks` as a stack, with its inputs, and retain its trained weights.

        `is_last` is true for the last stage group of a plan.
        """

    def open_module(self, blocks: range) -> AbstractContextManager[tuple[nn.Module, Inputs]]:
        """Yield a module that computes the output of `blocks` and holds their parameters.

        Also yield the inputs of that module.
        """


class EncoderFactory(Protocol):
    """Builder of the `Encoder` of a user's module, so that training does not depend on tracing."""

    def __call__(
        self, module: nn.Module, inputs: Tensor, device: torch.device, seed: int
    ) -> AbstractContextManager[Encoder | None]:
        """Return a context that yields the encoder to train, or None for a pretrained `module`.

        `inputs` has shape (samples, ...). On exit, `module` holds the trained weights.
        """


@dataclass
class StackEncoder:
    """An `Encoder` whose blocks are the layers of `stack`."""

    stack: Stack
    inputs: Rows
    validation: Rows | None
    modality: Modality
    device: torch.device
    is_batch_independent = True

    @property
    def is_tied(self) -> list[bool]:
        return [True] * len(self.stack)

    @cached_property
    def modalities(self) -> list[Modality]:
        return [self.modality.fit(self.inputs.subsample_evenly(_MODALITY_SAMPLE_COUNT))]

    def count_macs(self, blocks: range) -> int:
        layers = (self.stack[depth] for depth in blocks)
        return sum(
            layer.mac_count + MACS_PER_ACTIVATION * math.prod(layer.hidden_shape)
            for layer in layers
        )

    def format_blocks(self, blocks: range) -> str:
        return f"layers {blocks.start + 1} to {blocks.stop}"

    @contextmanager
    def open_tied_blocks(self, blocks: range, *, is_last: bool) -> Iterator[tuple[Stack, Inputs]]:
        yield self.stack, self.inputs

    @contextmanager
    def open_module(self, blocks: range) -> Iterator[tuple[nn.Module, Inputs]]:
        yield self.stack, self.inputs.map(self.stack.reshape_inputs)
        self.stack.zero_grad()
