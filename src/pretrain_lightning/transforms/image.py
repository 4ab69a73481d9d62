"""Transforms of images."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.transforms.base import View


@dataclass(frozen=True)
class ImageAugmentation:
    """A random affine transform, colour jitter for three channels, and random erasing.

    Args:
        sample_shape: The shape of one image, with any channel axis first or last. A batch may
            also hold flattened images.
        is_strong: Whether the affine transform has full strength, instead of a uniform fraction.
        erased_fraction: The size of the erased patch, as a fraction of the height and the width.
    """

    sample_shape: tuple[int, ...]
    is_strong: bool = False
    erased_fraction: float = 0.4

    def __call__(self, batch: Tensor, rng: RandomGenerator) -> View:
        if self.is_strong:
            strength = torch.ones(len(batch), 1, device=batch.device)
        else:
            strength = rng.uniform(batch.new_empty(len(batch), 1))
        target = apply_random_affine(to_channels_first(batch, self.sample_shape), strength, rng)
        corrupted = jitter_colours(target, rng) if target.shape[1] == 3 else target
        corrupted = erase_patch(corrupted, self.erased_fraction, rng)
        if is_channels_last(self.sample_shape):
            corrupted = corrupted.movedim(1, -1)
            target = target.movedim(1, -1)
        return View(corrupted.reshape(batch.shape).to(batch.dtype), target)


@dataclass(frozen=True)
class ShiftAndFlip:
    """The `finetune.shift` and `finetune.flip` of images or signals.

    Args:
        sample_shape: The shape of one sample. A batch may also hold flattened samples.
        axes: The spatial axes, where axis 0 indexes the samples.
        max_shift: The largest shift along each axis, in pixels.
        flips: Whether half of the samples are mirrored along the last of `axes`.
    """

    sample_shape: tuple[int, ...]
    axes: tuple[int, ...]
    max_shift: int
    flips: bool

    @classmethod
    def from_input_shape(
        cls,
        input_shape: Sequence[int],
        image_shape: Sequence[int] | None,
        max_shift: int,
        flips: bool,
    ) -> ShiftAndFlip:
        """Infer the axes from a network's `input_shape`, or from `image_shape` if that is flat."""
        sample_shape = tuple(image_shape or input_shape)
        axes = tuple(range(1, 1 + len(sample_shape)))
        if len(input_shape) > 1:
            axes = axes[1:]
        else:
            axes = axes[:2] if is_channels_last(sample_shape) else axes[-2:]
        return cls(sample_shape, axes, max_shift, flips)

    def __call__(self, batch: Tensor, rng: RandomGenerator) -> View:
        if self.max_shift or self.flips:
            samples = batch.reshape(-1, *self.sample_shape)
            samples = shift_and_flip(samples, self.axes, self.max_shift, self.flips, rng)
            batch = samples.reshape(batch.shape)
        return View(batch, batch)


def to_channels_first(batch: Tensor, sample_shape: Sequence[int]) -> Tensor:
    """Return `batch` as floats of shape (samples, channels, height, width)."""
    images = batch.reshape(len(batch), *(1, *sample_shape)[-3:]).float()
    return images.movedim(-1, 1) if is_channels_last(sample_shape) else images


def is_channels_last(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[2] <= 4 < shape[0]


def shift_and_flip(
    batch: Tensor, axes: Sequence[int], max_shift: int, flip: bool, rng: RandomGenerator
) -> Tensor:
    """Shift each sample of `batch` by up to `max_shift` along each of `axes`, with zero padding.

    If `flip` is True, also mirror each sample along the last of `axes`, with probability 0.5.
    """
    batch_size = len(batch)
    for axis in axes:
        length = batch.shape[axis]
        indices = torch.arange(length, device=batch.device).expand(batch_size, length)
        if flip and axis == axes[-1]:
            flip_mask = rng.integers(2, batch_size, 1) == 1
            indices = torch.where(flip_mask, length - 1 - indices, indices)
        indices = indices + rng.integers(2 * max_shift + 1, batch_size, 1)
        padded = functional.pad(batch.movedim(axis, -1), (max_shift, max_shift))
        indices = indices.view(batch_size, *[1] * (batch.dim() - 2), length)
        batch = padded.gather(-1, indices.expand(*padded.shape[:-1], length)).movedim(-1, axis)
    return batch


def apply_random_affine(images: Tensor, strength: Tensor, rng: RandomGenerator) -> Tensor:
    """Randomly translate, rotate, scale and shear each image, with border padding.

    Args:
        images: Batch of shape (samples, channels, height, width).
        strength: Factor from 0 to 1 on all parameters of the transform, of shape (samples, 1).
        rng: Source of the random parameters.
    """
    batch_size, _, height, width = images.shape
    draws = (2 * rng.uniform(images.new_empty(batch_size, 6)) - 1) * strength
    angle, zoom, stretch, shear = (draws[:, :4] * draws.new_tensor([0.25, 0.2, 0.1, 0.2])).T
    cos = angle.cos()
    sin = angle.sin()
    x_scale = (zoom + stretch).exp()
    y_scale = (zoom - stretch).exp()
    x_shift = 0.15 * draws[:, 4]
    y_shift = 0.15 * draws[:, 5]
    entries = [x_scale * cos, shear - sin, x_shift, sin, y_scale * cos, y_shift]
    matrices = torch.stack(entries, 1).view(batch_size, 2, 3)
    # Equivalent to `functional.affine_grid`, but faster.
    xs = torch.linspace(1 / width - 1, 1 - 1 / width, width, device=images.device)
    ys = torch.linspace(1 / height - 1, 1 - 1 / height, height, device=images.device)
    coordinates = [*torch.meshgrid(xs, ys, indexing="xy"), xs.new_ones(height, width)]
    base_grid = torch.stack(coordinates, -1).view(-1, 3)
    grid = (base_grid @ matrices.mT).view(batch_size, height, width, 2)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def erase_patch(images: Tensor, fraction: float, rng: RandomGenerator) -> Tensor:
    """Fill a random patch, of `fraction` of the height and width, with the channel means."""
    centres = rng.uniform(images.new_empty(2, len(images), 1))
    row_mask, column_mask = (
        (torch.linspace(0, 1, size, device=images.device) - centre).abs() < fraction / 2
        for centre, size in zip(centres, images.shape[2:], strict=True)
    )
    patch_mask = row_mask[:, None, :, None] & column_mask[:, None, None, :]
    return torch.where(patch_mask, images.mean((2, 3), keepdim=True), images)


def jitter_colours(images: Tensor, rng: RandomGenerator) -> Tensor:
    """Randomly change the saturation, contrast and brightness of `images`, for any pixel scale."""
    draws = 2 * rng.uniform(images.new_empty(3, len(images), 1, 1, 1)) - 1
    saturation, contrast, brightness = draws
    images = images.mean(1, keepdim=True).lerp(images, 1 + 0.7 * saturation)
    images = images.mean((1, 2, 3), keepdim=True).lerp(images, 1 + 0.4 * contrast)
    return images + 0.4 * brightness * images.std()
