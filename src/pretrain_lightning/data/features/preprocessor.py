"""Preprocessor that concatenates text or image features with a table's columns."""

import math
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from functools import cached_property
from typing import Any, Literal, NoReturn

import numpy as np
from pydantic import BaseModel

from pretrain_lightning.data.array.preprocessor import KeyedPreprocessor
from pretrain_lightning.data.dialect import Dialect
from pretrain_lightning.data.features.backbone import Backbone
from pretrain_lightning.data.image.decoder import ImageDecoder
from pretrain_lightning.data.image.files import iterate_image_blocks
from pretrain_lightning.data.media import hash_texts
from pretrain_lightning.data.source import InputBlock, hash_feature_blocks
from pretrain_lightning.data.table.preprocessor import TablePreprocessor
from pretrain_lightning.data.text.files import get_column_texts, read_document_blocks
from pretrain_lightning.data.text.lsa import LsaModel
from pretrain_lightning.data.text.words import count_words
from pretrain_lightning.errors import InputError

_HASH_IMAGE_SIZE = 32, 32
_CORPUS_WEIGHT = 0.5  # Relative to a weight of 1 for the backbone features.


class FeatureOrigin(IntEnum):
    """Source of a network input."""

    BACKBONE = 0
    CORPUS = 1
    TABLE = 2


class FeatureBlock(BaseModel):
    """Inputs for one text or image column: backbone features, then corpus (LSA) features.

    Both groups are separately L2-normalised, centred, and L2-normalised again.
    """

    column: str
    corpus: LsaModel | None = None
    means: dict[FeatureOrigin, list[float]] = {}
    length: float = 1.0
    """L2 norm of the concatenated features."""

    @classmethod
    def fit(
        cls,
        column: str,
        corpus: LsaModel | None,
        features: dict[FeatureOrigin, np.ndarray],
        *,
        is_unit: bool,
    ) -> FeatureBlock:
        """Fit the feature means and the output norm.

        Args:
            column: The column name, or "" outside a table.
            corpus: The fitted LSA model, if any.
            features: The training features of each origin, with shape (samples, features).
            is_unit: True for unit norm (linear models), False for unit variance (networks).
        """
        means = {
            origin: _normalize_l2(values).mean(0).tolist() for origin, values in features.items()
        }
        length = 1 if is_unit else math.sqrt(sum(map(len, means.values())))
        return cls(column=column, corpus=corpus, means=means, length=length)

    @property
    def origins(self) -> list[FeatureOrigin]:
        return [origin for origin, mean in self.means.items() for _ in mean]

    def encode(self, features: dict[FeatureOrigin, np.ndarray]) -> np.ndarray:
        groups = []
        for origin, mean in self.means.items():
            # A text may contain no word of the corpus vocabulary.
            is_nonzero = features[origin].any(1, keepdims=True)
            weight = _CORPUS_WEIGHT if origin == FeatureOrigin.CORPUS else 1
            centred = _normalize_l2(features[origin]) - np.array(mean, "f")
            groups.append(is_nonzero * _normalize_l2(centred) * weight)
        return _normalize_l2(np.hstack(groups)) * np.float32(self.length)


class FeaturePreprocessor(KeyedPreprocessor):
    """Preprocessor whose output is the feature blocks, followed by any table columns."""

    kind: Literal["features"] = "features"
    backbone: Backbone | None
    """Backbone, or None if a table's text columns use only corpus features."""
    blocks: list[FeatureBlock]
    decoder: ImageDecoder | None = None
    table: TablePreprocessor | None = None

    @cached_property
    def origins(self) -> list[FeatureOrigin]:
        block_origins = [origin for block in self.blocks for origin in block.origins]
        return block_origins + [FeatureOrigin.TABLE] * (self.table.width if self.table else 0)

    @property
    def input_shape(self) -> list[int]:
        return [len(self.origins)]

    @property
    def units(self) -> str:
        return "gaussian"

    @property
    def input_columns(self) -> list[int] | None:
        if not self.table:
            return None
        block_columns = [index for index, block in enumerate(self.blocks) for _ in block.origins]
        return block_columns + [len(self.blocks) + column for column in self.table.input_columns]

    @property
    def required_columns(self) -> list[str]:
        block_columns = [block.column for block in self.blocks if block.column]
        return block_columns + (self.table.columns if self.table else [])

    def compute_fingerprints(
        self, inputs: np.ndarray, media: Iterable[Sequence[Any]]
    ) -> np.ndarray:
        """Hash the texts and images in `media`, since backbone features vary with the device."""
        hashes = np.zeros(len(inputs), np.uint64)
        if self.table:
            hashes = self.table.compute_fingerprints(inputs[:, -self.table.width :].copy(), ())
        for items in media if len(inputs) else ():
            if self.decoder:
                shape = 3 * (self.decoder.pages or 1), *_HASH_IMAGE_SIZE
                pixels = self.decoder.decode(items, shape, "threads").reshape(len(items), -1)
                column_hashes = hash_feature_blocks([pixels], None)
            else:
                column_hashes = hash_texts(items)
            hashes = hashes * np.uint64(3) + column_hashes
        return hashes

    def describe_inputs(self) -> str:
        return "features, as `encode --layer 0` gives them"

    def decode(self, inputs: np.ndarray) -> NoReturn:
        raise InputError(
            "Features cannot be decoded into text or images. Use `encode` or `score` with this "
            "model."
        )

    def encode(self, block: FeatureBlock, items: Sequence[Any]) -> np.ndarray:
        """Return the inputs of `block` for the texts or images in `items`."""
        if not len(items):
            return np.empty((0, len(block.origins)), np.float32)
        features = {}
        if self.backbone:
            features[FeatureOrigin.BACKBONE] = self.backbone.compute_features(items, self.decoder)
        if block.corpus:
            features[FeatureOrigin.CORPUS] = block.corpus.transform(
                count_words(items, block.corpus.words)
            )
        return block.encode(features)

    def read_blocks(self, samples: Any, dialect: Dialect) -> Iterator[InputBlock]:
        first_block, *other_blocks = self.blocks
        if self.table:
            for input_block in self.table.read_blocks(samples, dialect):
                media = [get_column_texts(input_block, block.column) for block in self.blocks]
                inputs = map(self.encode, self.blocks, media, strict=True)
                yield input_block._replace(
                    inputs=np.hstack([*inputs, input_block.inputs]), media=media
                )
            return
        if self.decoder:
            input_blocks = iterate_image_blocks(self.load_inputs(samples), self.width)
        else:
            input_blocks = read_document_blocks(
                samples, first_block.column or None, self.width, dialect
            )
        for input_block in input_blocks:
            media = [
                input_block.inputs,
                *(get_column_texts(input_block, block.column) for block in other_blocks),
            ]
            inputs = map(self.encode, self.blocks, media, strict=True)
            yield input_block._replace(inputs=np.hstack(list(inputs)), media=media)


def _normalize_l2(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6)
