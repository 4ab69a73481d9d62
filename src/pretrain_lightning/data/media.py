"""Samples in the form that a checkpoint encodes: full texts, or images at original size."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from pretrain_lightning.data.image.decoder import ImageDecoder

Medium = Literal["text", "pictures"]


@dataclass
class Media:
    columns: dict[str, Sequence[Any]]
    """Texts or images of each column. The key is "" for data that is not from a table."""
    names: Sequence[Any]
    """Name of each sample, such as its file name."""
    decoder: ImageDecoder | None = None
    """Image decoder, or None for text."""

    @property
    def medium(self) -> Medium:
        return "pictures" if self.decoder else "text"


def canonicalize_text(text: str) -> str:
    """Normalise whitespace and Unicode composition, which depend on how a file was saved."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def hash_texts(texts: Sequence[str]) -> np.ndarray:
    return pd.util.hash_array(np.array(list(map(canonicalize_text, texts)), object))


def as_list(samples: Any) -> tuple[list[Any], pd.Index] | None:
    """Return the items and index of a 1D sequence, or None if its items are numbers or vectors."""
    if not isinstance(samples, list | tuple | np.ndarray | pd.Series | pd.Index):
        return None
    dtype_kind = getattr(getattr(samples, "dtype", None), "kind", "O")
    if getattr(samples, "ndim", 1) != 1 or dtype_kind in "biuf":
        return None
    items = list(samples)
    is_ragged = len({item.shape for item in items if isinstance(item, np.ndarray)}) > 1
    first_item = next((item for item in items if pd.isna(item) is not True), "")
    is_vector = pd.api.types.is_list_like(first_item) and not (
        is_ragged and np.ndim(first_item) > 1
    )
    if pd.api.types.is_number(first_item) or is_vector:
        return None
    return items, samples.index if isinstance(samples, pd.Series) else pd.RangeIndex(len(items))
