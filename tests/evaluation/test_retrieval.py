"""Hamming distances and retrieval metrics."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from pretrain_lightning.evaluation.retrieval import (
    compute_hamming_distances,
    compute_precision_recall,
    pack_bits,
)


@pytest.mark.parametrize("bit_count", [5, 32, 130], ids="{}_bits".format)
def test_hamming_distances_match_scipy(bit_count):
    bits = np.random.default_rng(0).random((20, bit_count)) < 0.5
    distances = compute_hamming_distances(pack_bits(bits[:3]), pack_bits(bits))
    assert distances == pytest.approx(bit_count * cdist(bits[:3], bits, "hamming"))


def test_precision_and_recall_match_manual_calculation():
    labels = np.array([0, 0, 1, 0, 1, 1])
    curve = compute_precision_recall(
        lambda queries, corpus: abs(queries[:, None] - corpus),
        labels,
        np.array([0]),
        np.arange(1, 6),
    )
    assert curve == {"depth": [1, 2, 5], "precision": [1, 0.5, 0.4], "recall": [0.5, 0.5, 1]}


def test_tied_distances_give_chance_precision_for_sorted_labels():
    labels = np.repeat([0, 1], 1000)
    curve = compute_precision_recall(
        lambda queries, corpus: np.zeros((len(queries), len(corpus))),
        labels,
        np.arange(5),
        np.arange(5, 2000),
    )
    assert curve["precision"][curve["depth"].index(100)] == pytest.approx(0.5, abs=0.15)
