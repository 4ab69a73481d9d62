"""Collection of images from a directory, a list or an array."""

from collections.abc import Iterator
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from pretrain_lightning.data.directories import DirectoryListing
from pretrain_lightning.data.image.pages import FORMATS
from pretrain_lightning.data.media import as_list
from pretrain_lightning.data.rows import iterate_slices
from pretrain_lightning.data.source import InputBlock
from pretrain_lightning.errors import InputError


@cache
def get_image_suffixes() -> set[str]:
    return {
        suffix
        for suffix, format_name in Image.registered_extensions().items()
        if format_name in FORMATS
    }


def iterate_image_blocks(samples: Any, width: int) -> Iterator[InputBlock]:
    """Yield blocks of undecoded images, sized for `width` network inputs per sample."""
    if isinstance(samples, Path):
        yield from DirectoryListing.from_path(samples, get_image_suffixes()).iterate_blocks(width)
        return
    if items_and_index := as_list([samples] if isinstance(samples, Image.Image) else samples):
        images = as_images(items_and_index[0])
        index = items_and_index[1]
    else:
        images = np.asarray(samples)
        index = pd.RangeIndex(len(np.atleast_1d(images)))
        if images.ndim < 3 or (images.ndim == 3 and images.shape[2] in (3, 4)):
            raise InputError(
                f"This model takes images, but got an array of shape {images.shape}. Pass a "
                "directory, a list or a batched array."
            )
    yield from (
        InputBlock(images[chunk], index[chunk]) for chunk in iterate_slices(len(index), width)
    )


def as_images(items: list[Any]) -> Any:
    """Convert the path-like `items` to `Path`. Raise InputError if an item is missing."""
    if missing_indices := [index for index, item in enumerate(items) if pd.isna(item) is True]:
        raise InputError(f"The image at index {missing_indices[0]} is missing. Remove that sample.")
    return [Path(item) if isinstance(item, str | PathLike) else item for item in items]
