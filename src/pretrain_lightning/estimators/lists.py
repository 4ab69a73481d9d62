"""Data sources for a one-dimensional `X`: a list of texts, images, or paths of either."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from pretrain_lightning.data.dialect import Dialect
from pretrain_lightning.data.image import files as image_files
from pretrain_lightning.data.image.source import make_image_source
from pretrain_lightning.data.source import DataSource, Partition, expand_partitions
from pretrain_lightning.data.text import files as text_files
from pretrain_lightning.data.text.documents import DEFAULT_VOCABULARY_SIZE, make_text_source
from pretrain_lightning.errors import InputError


def are_paths(samples: list[Any]) -> bool:
    """Return whether the majority of `samples` have the suffix of an image or a text file."""
    suffixes = image_files.get_image_suffixes() | text_files.TEXT_SUFFIXES
    return _has_suffix_majority(samples, suffixes)


def make_list_source(samples: list[Any]) -> DataSource:
    """Return an image source or a text source, depending on the contents of `samples`."""
    if not samples:
        raise InputError("X is empty. Pass at least one sample.")
    partitions = expand_partitions([(Partition.UNASSIGNED, len(samples))])
    names = [
        sample if isinstance(sample, os.PathLike) else index for index, sample in enumerate(samples)
    ]
    has_decoded_images = any(isinstance(sample, Image.Image | np.ndarray) for sample in samples)
    if has_decoded_images or _has_suffix_majority(samples, image_files.get_image_suffixes()):
        return make_image_source("X", image_files.as_images(samples), names, partitions, None)
    texts = pd.DataFrame({"": text_files.as_texts(samples, Dialect())}, names, dtype=object)
    return make_text_source("X", texts, partitions, DEFAULT_VOCABULARY_SIZE)


def _has_suffix_majority(samples: list[Any], suffixes: set[str]) -> bool:
    paths = (Path(sample) for sample in samples if isinstance(sample, str | os.PathLike))
    return 2 * sum(path.suffix.lower() in suffixes for path in paths) > len(samples)
