"""Search indices: binary codes for semantic hashing, or the features of a backbone."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from pretrain_lightning.data.rows import iterate_slices
from pretrain_lightning.errors import InputError
from pretrain_lightning.evaluation.retrieval import compute_hamming_distances, pack_bits
from pretrain_lightning.files import write_atomically

INDEX_FILE = "index.npz"
_CANDIDATES_PER_RESULT = 100
_CSR_ARRAY_NAMES = "data", "indices", "indptr"


@dataclass
class HashIndex:
    """An index of documents by binary code, with TF-IDF vectors for reranking."""

    names: np.ndarray
    """The documents' file names or row identifiers, in UTF-8. The texts are not stored."""
    codes: np.ndarray
    """The packed binary codes, of shape (documents, 64-bit words)."""
    thresholds: np.ndarray
    """The value of each feature above which its bit is set."""
    idf: np.ndarray
    vectors: Any
    """Sparse TF-IDF vectors with unit norm."""

    @classmethod
    def from_features(
        cls, names: Sequence[Any], features: np.ndarray, word_counts: Any, train_indices: np.ndarray
    ) -> HashIndex:
        """Build the index of all documents.

        Args:
            names: An identifier per document.
            features: Real-valued codes of shape (documents, bits).
            word_counts: A sparse matrix of shape (documents, vocabulary size).
            train_indices: The documents that determine the thresholds and the IDF.
        """
        thresholds = np.median(features[train_indices], axis=0)
        document_frequencies = np.ravel((word_counts[train_indices] > 0).sum(axis=0))
        idf = (np.log((1 + len(train_indices)) / (1 + document_frequencies)) + 1).astype(np.float32)
        codes = pack_bits(features > thresholds)
        return cls(_encode_names(names), codes, thresholds, idf, _compute_tfidf(word_counts, idf))

    def save(self, path: Path) -> None:
        arrays = vars(self) | {name: getattr(self.vectors, name) for name in _CSR_ARRAY_NAMES}
        del arrays["vectors"]
        _save_arrays(path, arrays)

    @classmethod
    def load(cls, path: Path) -> HashIndex:
        from scipy import sparse  # Deferred: slow to import, and only used for documents.

        with _open_arrays(path) as arrays:
            csr_arrays = tuple(arrays.pop(name) for name in _CSR_ARRAY_NAMES)
            shape = len(arrays["codes"]), len(arrays["idf"])
            return cls(**arrays, vectors=sparse.csr_matrix(csr_arrays, shape))

    def search(
        self, features: np.ndarray, word_counts: Any, result_count: int, rerank: bool
    ) -> pd.DataFrame:
        """Return the documents with the lowest Hamming distance to one query.

        Args:
            features: The query's real-valued code, of shape (1, bits).
            word_counts: The query's sparse word counts, of shape (1, vocabulary size).
            result_count: The number of documents to return.
            rerank: Whether to select them from more candidates by TF-IDF similarity.
        """
        (distances,) = compute_hamming_distances(pack_bits(features > self.thresholds), self.codes)
        candidate_count = result_count * (_CANDIDATES_PER_RESULT if rerank else 1)
        radius = np.searchsorted(np.bincount(distances).cumsum(), candidate_count)
        candidates = np.flatnonzero(distances <= radius)
        candidates = candidates[distances[candidates].argsort(kind="stable")[:candidate_count]]
        query_vector = _compute_tfidf(word_counts, self.idf)
        similarities = np.ravel((self.vectors[candidates] @ query_vector.T).toarray())
        order = np.argsort(-similarities, kind="stable")[:result_count] if rerank else slice(None)
        return pd.DataFrame(
            {
                "document": np.char.decode(self.names[candidates[order]]),
                "distance": distances[candidates[order]],
                "similarity": similarities[order].round(4),
            }
        )


@dataclass
class FeatureIndex:
    """An index of documents or images for search by cosine similarity."""

    names: np.ndarray
    features: np.ndarray
    """The features of the preprocessor's first block, in float16."""

    @classmethod
    def from_features(cls, names: Sequence[Any], features: np.ndarray) -> FeatureIndex:
        return cls(_encode_names(names), features.astype(np.float16))

    def with_samples(self, names: Sequence[Any], inputs: np.ndarray) -> FeatureIndex:
        """Return a copy that also contains the preprocessed samples `inputs`."""
        extension = self.from_features(names, inputs[:, : self.features.shape[1]])
        return FeatureIndex(
            np.concatenate([self.names, extension.names]),
            np.concatenate([self.features, extension.features]),
        )

    def save(self, path: Path) -> None:
        _save_arrays(path, vars(self))

    @classmethod
    def load(cls, path: Path) -> FeatureIndex:
        with _open_arrays(path) as arrays:
            return cls(arrays["names"], arrays["features"])

    def search(self, query: np.ndarray, result_count: int) -> pd.DataFrame:
        """Return the `result_count` samples most similar to `query`, of shape (features,)."""
        # All feature vectors of a block have the same norm, so dot products rank like cosines.
        chunks = (self.features[chunk] for chunk in iterate_slices(*self.features.shape))
        dot_products = np.concatenate([chunk.astype(np.float32) @ query for chunk in chunks])
        nearest_indices = np.argsort(-dot_products, kind="stable")[:result_count]
        similarities = (dot_products[nearest_indices].astype(float) / (query @ query)).round(3)
        return pd.DataFrame(
            {
                "document": np.char.decode(self.names[nearest_indices]),
                "distance": (1 - similarities).round(3),
                "similarity": similarities,
            }
        )


def _encode_names(names: Sequence[Any]) -> np.ndarray:
    return np.array([str(name).encode(errors="replace") for name in names])


def _save_arrays(path: Path, arrays: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    write_atomically(path, buffer.getvalue())


@contextmanager
def _open_arrays(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the arrays in `path`. A read error or a missing key raises InputError."""
    try:
        with np.load(path, allow_pickle=False) as file:
            yield dict(file)
    except OSError, ValueError, KeyError, EOFError, BadZipFile:
        raise InputError(
            f"{path} is missing or corrupt. Restore it from a copy, or train again."
        ) from None


def _compute_tfidf(word_counts: Any, idf: np.ndarray) -> Any:
    from scipy import sparse
    from sklearn.preprocessing import normalize

    return normalize(word_counts @ sparse.diags(idf))
