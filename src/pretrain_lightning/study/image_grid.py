"""Rendering of a batch of samples or filters as one image grid."""

import math
from collections.abc import Sequence

import numpy as np


def as_images(samples: np.ndarray, shape: Sequence[int]) -> np.ndarray | None:
    """Return `samples` as (samples, height, width, 1 or 3), or None for a non-image `shape`."""
    dimensions = [size for size in shape if size != 1]
    images = samples.astype(np.float32).reshape(len(samples), *dimensions)
    if len(dimensions) == 2:
        return images[..., None]
    if len(dimensions) == 3 and 3 in (dimensions[0], dimensions[2]):
        return images if dimensions[2] == 3 else images.transpose(0, 2, 3, 1)
    return None


def tile_images(images: np.ndarray, column_count: int) -> np.ndarray:
    """Return `images`, with values in [0, 1], as a uint8 RGB grid with white separators."""
    row_count = math.ceil(len(images) / column_count)
    padding = ((0, row_count * column_count - len(images)), (0, 1), (0, 1), (0, 0))
    padded_images = np.pad(images.clip(0, 1), padding, constant_values=1)
    grid_rows = [np.hstack(list(row)) for row in np.split(padded_images, row_count)]
    grid = np.vstack(grid_rows)[:-1, :-1]
    pixels = (grid * 255).round().astype(np.uint8)
    return np.broadcast_to(pixels, (*grid.shape[:2], 3)).copy()


def render_filter_grid(filters: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Return an image of `filters` in which a zero weight is mid-grey.

    If `shape` is not an image's, a filter is one row of pixels, truncated to 200 inputs.
    """
    filters = filters.astype(np.float32).reshape(len(filters), -1)
    intensities = 0.5 + filters / (2 * np.abs(filters).max(axis=1, keepdims=True) + 1e-12)
    images = as_images(intensities, shape)
    if images is None:
        return tile_images(intensities[None, :, :200, None], 1)
    return tile_images(images, len(images))


def render_sample_grid(samples: np.ndarray, column_count: int) -> np.ndarray | None:
    """Return a min-max scaled grid of `samples`, or None if they are not images."""
    scaled_samples = (samples - samples.min()) / (np.ptp(samples) or 1)
    images = as_images(scaled_samples, samples.shape[1:])
    return None if images is None else tile_images(images, column_count)
