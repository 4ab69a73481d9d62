"""Transforms of table rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.transforms.base import View


@dataclass(frozen=True)
class SwapNoise:
    """Replacement of random columns of each row with those of the previous row of a shuffled batch.

    Args:
        probability: The probability of replacing a column.
        sample_shape: The shape of one row. A batch of flat rows may have a leading member axis.
        column_indices: The column of each input, shape (inputs,), on the batch's device. By
            default each input is a column.
        column_count: Number of columns. Required with `column_indices`.
    """

    probability: float
    sample_shape: tuple[int, ...]
    column_indices: Tensor | None = None
    column_count: int = 0

    @classmethod
    def from_stack(cls, stack: Stack, probability: float) -> SwapNoise:
        """Return the swap noise for the inputs of `stack`, on its current device."""
        return cls(probability, tuple(stack[0].input_shape), stack.columns, stack.column_count)

    def __call__(self, batch: Tensor, rng: RandomGenerator) -> View:
        return View(self.swap_columns(batch, rng)[0], batch)

    def swap_columns(self, batch: Tensor, rng: RandomGenerator) -> tuple[Tensor, Tensor]:
        """Return the corrupted batch, and a 0/1 mask of shape (..., rows, columns) of the swaps."""
        is_flat = batch.dim() > 1 and batch.shape[-1:] == self.sample_shape
        rows = batch if is_flat else batch.reshape(len(batch), -1)
        mask_shape = *rows.shape[:-1], self.column_count or rows.shape[-1]
        column_mask = rng.bernoulli(self.probability, rows.new_empty(mask_shape))
        input_mask = column_mask
        if self.column_indices is not None:
            input_mask = column_mask.index_select(-1, self.column_indices)
        return torch.where(input_mask > 0, rows.roll(1, -2), rows).view_as(batch), column_mask
