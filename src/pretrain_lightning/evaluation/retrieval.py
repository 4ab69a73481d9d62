"""Binary document codes, and their retrieval quality compared with TF-IDF and LSA."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pretrain_lightning.data.rows import get_chunk_size

REPORTED_DEPTH = 100
"""The number of retrieved documents at which precision is reported as a metric."""
_DEPTHS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1_000, 2_000, 5_000)
MAX_QUERY_COUNT = 5_000

DistanceFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""A function from query indices and corpus indices to distances of shape (queries, documents)."""


def pack_bits(bits: np.ndarray) -> np.ndarray:
    """Pack booleans of shape (samples, bits) into uint64 words, with zero padding."""
    padded_bits = np.pad(bits, ((0, 0), (0, -bits.shape[1] % 64)))
    return np.packbits(padded_bits, axis=1).view(np.uint64)


def compute_hamming_distances(query_codes: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return the distances between packed codes, with shape (queries, codes)."""
    distances = np.zeros((len(query_codes), len(codes)), np.uint16)
    for word_index in range(codes.shape[1]):
        distances += np.bitwise_count(query_codes[:, word_index, None] ^ codes[:, word_index])
    return distances


def make_distance_functions(
    codes: np.ndarray, bit_count: int, tfidf: Any, train_indices: np.ndarray
) -> dict[str, DistanceFunction]:
    """Return the distance functions of the methods "codes", "tfidf" and "lsa".

    Args:
        codes: The packed codes of all documents.
        bit_count: The code length. LSA gets as many components, binarised at their medians.
        tfidf: The sparse TF-IDF vectors of all documents, with unit norm.
        train_indices: The documents that LSA is fitted on.
    """
    from sklearn.decomposition import TruncatedSVD

    svd = TruncatedSVD(min(bit_count, tfidf.shape[1] - 1), random_state=0).fit(tfidf[train_indices])
    components = svd.transform(tfidf)
    lsa_codes = pack_bits(components > np.median(components[train_indices], axis=0))
    return {
        "codes": lambda queries, corpus: compute_hamming_distances(codes[queries], codes[corpus]),
        "tfidf": lambda queries, corpus: -(tfidf[queries] @ tfidf[corpus].T).toarray(),
        "lsa": lambda queries, corpus: compute_hamming_distances(
            lsa_codes[queries], lsa_codes[corpus]
        ),
    }


def compute_precision_recall(
    distance_function: DistanceFunction,
    labels: np.ndarray,
    query_indices: np.ndarray,
    corpus_indices: np.ndarray,
) -> dict[str, list[float]]:
    """Return mean precision and recall by depth. Documents with the query's label are relevant."""
    rng = np.random.default_rng(0)
    # Without shuffling, ties would follow the file order, which often correlates with the labels.
    query_indices = rng.permutation(query_indices)[:MAX_QUERY_COUNT]
    corpus_indices = rng.permutation(corpus_indices)
    depths = np.unique(np.minimum(_DEPTHS, len(corpus_indices)))
    chunk_count = -(-len(query_indices) // get_chunk_size(len(corpus_indices)))
    hit_counts = []
    recalls = []
    for query_chunk in np.array_split(query_indices, chunk_count):
        relevance_mask = labels[query_chunk, None] == labels[corpus_indices]
        distances = distance_function(query_chunk, corpus_indices)
        ranking = distances.argsort(axis=1, kind="stable")[:, : depths[-1]]
        hit_mask = np.take_along_axis(relevance_mask, ranking, 1)
        hit_counts.append(hit_mask.cumsum(axis=1)[:, depths - 1])
        recalls.append(hit_counts[-1] / np.maximum(1, relevance_mask.sum(axis=1, keepdims=True)))
    return {
        "depth": depths.tolist(),
        "precision": (np.concatenate(hit_counts).mean(axis=0) / depths).tolist(),
        "recall": np.concatenate(recalls).mean(axis=0).tolist(),
    }
