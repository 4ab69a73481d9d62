"""The element-wise corruptions of a denoising autoencoder (Vincent et al., 2010)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.transforms.base import View

Corruption = Literal["masking", "gaussian", "salt_and_pepper"]


@dataclass(frozen=True)
class ElementNoise:
    """Independent corruption of each element.

    Args:
        corruption: "masking" sets values to 0, "salt_and_pepper" sets them to the batch's minimum
            or maximum, and "gaussian" adds noise.
        level: The probability of replacing a value, or the standard deviation of the noise.
        sample_axis: The negative index of the batch's sample axis. Earlier axes are members.
    """

    corruption: Corruption
    level: float
    sample_axis: int

    def __call__(self, batch: Tensor, rng: RandomGenerator) -> View:
        if not self.level:
            return View(batch, batch)
        if self.corruption == "gaussian":
            return View(batch.add(rng.normal(batch), alpha=self.level), batch)
        keep_mask = rng.bernoulli(1 - self.level, batch)
        if self.corruption == "masking":
            return View(batch * keep_mask, batch)
        axes = tuple(range(self.sample_axis, 0))
        minimum = batch.amin(axes, keepdim=True)
        maximum = batch.amax(axes, keepdim=True)
        extremes = torch.lerp(minimum, maximum, rng.bernoulli(0.5, batch))
        return View(extremes.lerp_(batch, keep_mask), batch)
