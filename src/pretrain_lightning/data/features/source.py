"""Text and image features of a data source, computed once for all splits."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pretrain_lightning.data.array.source import ConcatenatedArrays
from pretrain_lightning.data.features.backbone import Backbone
from pretrain_lightning.data.features.preprocessor import (
    FeatureBlock,
    FeatureOrigin,
    FeaturePreprocessor,
)
from pretrain_lightning.data.media import Media, hash_texts
from pretrain_lightning.data.source import InputSpec, Preprocessor, RawInputs
from pretrain_lightning.data.table.preprocessor import TableInputs, TablePreprocessor
from pretrain_lightning.data.text.documents import DEFAULT_VOCABULARY_SIZE, DocumentInputs
from pretrain_lightning.data.text.lsa import LsaModel
from pretrain_lightning.data.text.words import WordCounts
from pretrain_lightning.errors import InputError
from pretrain_lightning.messages import Setting

_LSA_COMPONENT_COUNT = 100
_LSA_COMPONENT_COUNT_WITHOUT_BACKBONE = 300
_MAX_MEAN_SAMPLE_COUNT = 20_000


class FeatureInputs:
    """Feature-based replacement for `raw`, the inputs of the same samples without a checkpoint."""

    def __init__(
        self, raw: RawInputs, media: Media, backbone: Backbone | None, device: str
    ) -> None:
        self.raw = raw
        self.media = media
        self.backbone = backbone
        self.table = raw if isinstance(raw, TableInputs) and raw.columns else None
        columns = media.columns.items()
        self._vocabulary_size = DEFAULT_VOCABULARY_SIZE
        self._features = {
            name: backbone.compute_features(items, media.decoder, device, store=True)
            for name, items in columns
            if backbone
        }
        if isinstance(raw, DocumentInputs):
            self._vocabulary_size = raw.shape[0]
        if isinstance(raw, DocumentInputs) and len(media.columns) == 1:
            self._word_counts = dict.fromkeys(media.columns, raw.words)
        else:
            self._word_counts = {
                name: WordCounts(texts) for name, texts in columns if not media.decoder
            }
        self._component_count = (
            _LSA_COMPONENT_COUNT if backbone else _LSA_COMPONENT_COUNT_WITHOUT_BACKBONE
        )
        feature_count = sum(features.shape[1] for features in self._features.values())
        feature_count += len(self._word_counts) * self._component_count
        self.shape: tuple[int, ...] = (feature_count + (self.table.shape[0] if self.table else 0),)

    def fit_preprocessor(self, index: np.ndarray, spec: InputSpec) -> FeaturePreprocessor:
        blocks = []
        subset_indices = index[:: 1 + len(index) // _MAX_MEAN_SAMPLE_COUNT]
        for name in self.media.columns:
            corpus = None
            if name in self._word_counts and not (self.backbone and spec.is_baseline):
                corpus = LsaModel.fit(
                    self._word_counts[name], index, self._vocabulary_size, self._component_count
                )
            if not (features := self._make_feature_reader(name, corpus)(subset_indices)):
                raise InputError(
                    f"The column {name} contains no words.",
                    t"Add it to {Setting('data.drop')}.",
                    estimator_hint="Drop it from X.",
                )
            blocks.append(FeatureBlock.fit(name, corpus, features, is_unit=spec.is_baseline))
        array_keys = {}
        if isinstance(self.raw, ConcatenatedArrays):
            array_keys = self.raw.fit_preprocessor(index[:1], InputSpec()).model_dump(
                include={"key", "target_key"}
            )
        return FeaturePreprocessor(
            **array_keys,
            backbone=self.backbone,
            blocks=blocks,
            decoder=self.media.decoder,
            table=self.table.fit_preprocessor(index, spec) if self.table else None,
        )

    def make_sample_reader(self, preprocessor: Preprocessor) -> Callable[[np.ndarray], np.ndarray]:
        if isinstance(preprocessor, TablePreprocessor):  # Text features were dropped as unhelpful.
            return self.raw.make_sample_reader(preprocessor)
        assert isinstance(preprocessor, FeaturePreprocessor)
        readers = [
            (block, self._make_feature_reader(block.column, block.corpus))
            for block in preprocessor.blocks
        ]
        read_table = self.raw.make_sample_reader(preprocessor.table) if preprocessor.table else None

        def read_samples(index: np.ndarray) -> np.ndarray:
            inputs = [block.encode(read_features(index)) for block, read_features in readers]
            if read_table:
                inputs.append(read_table(index))
            return np.hstack(inputs)

        return read_samples

    def hash_rows(self, rng: np.random.Generator | None = None) -> np.ndarray:
        if not isinstance(self.raw, TableInputs):
            return self.raw.hash_rows(rng)
        hashes = self.table.hash_rows(rng) if self.table else np.uint64(0)
        for texts in self.media.columns.values():  # Texts never collide by chance.
            column_hashes = np.arange(len(texts), dtype=np.uint64) if rng else hash_texts(texts)
            hashes = hashes * np.uint64(3) + column_hashes
        return np.asarray(hashes)

    def iterate_content(self) -> Iterator[bytes | memoryview]:
        """Yield bytes that are independent of the checkpoint, so a study can compare several."""
        if self.table or not isinstance(self.raw, TableInputs):
            yield from self.raw.iterate_content()
        if isinstance(self.raw, TableInputs):
            yield from (hash_texts(texts).data for texts in self.media.columns.values())

    def _make_feature_reader(
        self, name: str, corpus: LsaModel | None
    ) -> Callable[[np.ndarray], dict[FeatureOrigin, np.ndarray]]:
        counts: Any = self._word_counts[name].select_words(corpus.words) if corpus else None

        def read_features(index: np.ndarray) -> dict[FeatureOrigin, np.ndarray]:
            features = {}
            if self.backbone:
                features[FeatureOrigin.BACKBONE] = self._features[name][index]
            if corpus:
                features[FeatureOrigin.CORPUS] = corpus.transform(counts[index])
            return features

        return read_features


def get_table(inputs: RawInputs) -> TableInputs | None:
    """Return the numeric and categorical columns of `inputs`, or None if there is no table."""
    if isinstance(inputs, FeatureInputs):
        return inputs.table
    return inputs if isinstance(inputs, TableInputs) else None
