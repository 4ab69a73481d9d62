"""Transforms of waveforms, spectrograms and sensor windows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.transforms.base import View
from pretrain_lightning.transforms.image import shift_and_flip

MIN_SPATIAL_LENGTH = 12
"""Minimum length of a time or frequency axis. Shorter axes are channels, and are not shifted."""


@dataclass(frozen=True)
class SignalAugmentation:
    """A random shift, gain and offset, and masked bands (SpecAugment; Park et al., 2019).

    Shifts and bands apply to every axis of at least `MIN_SPATIAL_LENGTH`, since any can be time.

    Args:
        sample_shape: The shape of one signal. A batch may also hold flattened signals.
        max_shift_fraction: The largest shift, as a fraction of an axis.
        max_band_fraction: The widest band, as a fraction of an axis.
        gain_std: The standard deviation of the log gain, and of the offset relative to the batch's.
    """

    sample_shape: tuple[int, ...]
    max_shift_fraction: float = 0.1
    max_band_fraction: float = 0.25
    gain_std: float = 0.2

    def __call__(self, batch: Tensor, rng: RandomGenerator) -> View:
        shifted = batch.reshape(len(batch), *self.sample_shape).float()
        axes = [
            axis
            for axis, size in enumerate(self.sample_shape, start=1)
            if size >= MIN_SPATIAL_LENGTH
        ]
        for axis in axes:
            max_shift = int(self.max_shift_fraction * shifted.shape[axis])
            shifted = shift_and_flip(shifted, [axis], max_shift, False, rng)
        draws = shifted.new_empty(2, len(batch), *[1] * len(self.sample_shape))
        log_gain, offset = self.gain_std * rng.normal(draws)
        corrupted = shifted * log_gain.exp() + offset * shifted.std()
        for axis in axes:
            corrupted = mask_band(corrupted, axis, self.max_band_fraction, rng)
        return View(corrupted.reshape(batch.shape).to(batch.dtype), shifted)


def mask_band(x: Tensor, axis: int, max_fraction: float, rng: RandomGenerator) -> Tensor:
    """Set a random band of up to `max_fraction` of `axis` to 0, the mean of standardised inputs."""
    centre, width = rng.uniform(x.new_empty(2, len(x), 1))
    positions = torch.linspace(0, 1, x.shape[axis], device=x.device)
    keep_mask = (positions - centre).abs() > width * max_fraction / 2
    return x * keep_mask.view(len(x), *[1] * (axis - 1), -1, *[1] * (x.dim() - axis - 1))
