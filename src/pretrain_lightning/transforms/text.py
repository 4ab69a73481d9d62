"""Transforms of token sequences."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.transforms.base import View


@dataclass(frozen=True)
class TokenReplacement:
    """Replacement of random tokens with other tokens of the batch, of shape (samples, positions).

    Args:
        probability: The probability of replacing a token.
        padding_id: The token that is neither replaced nor drawn, if there is one.
    """

    probability: float
    padding_id: int | None

    def __call__(self, batch: Tensor, rng: RandomGenerator) -> View:
        if self.padding_id is None:
            is_token = torch.ones_like(batch, dtype=torch.bool)
        else:
            is_token = batch != self.padding_id
        is_replaced = is_token & (rng.uniform(batch) < self.probability)
        tokens = batch[is_token]
        replacements = tokens[rng.integers(len(tokens), *batch.shape)]
        return View(torch.where(is_replaced, replacements, batch), batch)
