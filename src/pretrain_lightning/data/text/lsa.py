"""Latent semantic analysis (LSA), which covers words outside a checkpoint's vocabulary."""

import base64
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import BaseModel

from pretrain_lightning.data.components import compute_principal_axes
from pretrain_lightning.data.text.words import WordCounts

_MAX_DOCUMENT_COUNT = 20_000


class LsaModel(BaseModel):
    """Linear projection of log-scaled word counts onto LSA components."""

    words: list[str]
    weights: str
    """Base64-encoded float16 matrix of shape (words, components), premultiplied by the IDF."""

    @classmethod
    def fit(
        cls, counts: WordCounts, indices: np.ndarray, vocabulary_size: int, component_count: int
    ) -> LsaModel | None:
        """Fit on the documents of `counts` at `indices`, or return None if they have no words."""
        from sklearn.feature_extraction.text import TfidfTransformer  # Deferred: a slow import.

        indices = indices[:: 1 + len(indices) // _MAX_DOCUMENT_COUNT]
        if not (vocabulary := counts.build_vocabulary(indices, vocabulary_size)):
            return None
        tfidf = TfidfTransformer()
        vectors = tfidf.fit_transform(counts.select_words(vocabulary)[indices].log1p())
        axes = compute_principal_axes(vectors, component_count)
        weights = (axes * tfidf.idf_).T.astype("<f2", order="C")
        return cls(words=vocabulary, weights=base64.b64encode(weights.tobytes()).decode())

    @cached_property
    def _projection_matrix(self) -> np.ndarray:
        weights = np.frombuffer(base64.b64decode(self.weights), "<f2")
        return weights.reshape(len(self.words), -1).astype(np.float32)

    def transform(self, counts: Any) -> np.ndarray:
        """Project sparse `counts` of shape (documents, words) to (documents, components)."""
        return counts.log1p() @ self._projection_matrix
