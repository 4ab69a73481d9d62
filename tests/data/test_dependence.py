"""Dependent samples are detected, and folds keep them apart."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import lfilter
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

from pretrain_lightning.callback.holdout_folds import HoldoutSplit
from pretrain_lightning.data.dependence import Dependence, detect_dependence


def detect(inputs, classes=None):
    classes = np.zeros(len(inputs), int) if classes is None else classes
    return detect_dependence([list(inputs.reshape(len(inputs), -1))], classes)


@pytest.mark.parametrize("width", [1, 2, 8, 100])
def test_independent_samples_are_not_grouped_even_if_sorted_by_class(width):
    classes = np.arange(120) // 12
    for seed in range(5):
        rng = np.random.default_rng(seed)
        inputs = 10 * rng.normal(size=(10, width))[classes] + rng.normal(size=(120, width))
        max_lag, group_ids = detect(inputs, classes)
        assert (max_lag, len(set(group_ids))) == (0, 120)


@pytest.mark.parametrize("stride", [1, 4, 16])
@pytest.mark.parametrize("dtype", [float, int])
def test_max_lag_covers_most_of_the_overlap_of_windows(stride, dtype):
    series = (1000 * np.random.default_rng(0).normal(size=400 * stride)).astype(dtype)
    max_lag, _ = detect(sliding_window_view(series, 32)[::stride])
    assert 0.5 * 32 <= max_lag * stride < 2 * 32


def test_shuffled_windows_form_one_group():
    rng = np.random.default_rng(0)
    _, group_ids = detect(rng.permutation(sliding_window_view(rng.normal(size=200), 32)))
    assert len(set(group_ids)) == 1


def test_autocorrelation_without_overlap_has_its_theoretical_range():
    series = lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=(1000, 6)), axis=0)
    assert detect(series).max_lag == pytest.approx(np.log(0.11) / np.log(0.8), abs=3)


@pytest.mark.parametrize("augmentation", ["noise", "flip", "shift"])
def test_shuffled_augmented_copies_are_grouped_by_their_original(augmentation):
    rng = np.random.default_rng(0)
    digits = load_digits()
    images = np.pad(digits.images[:60], [(0, 0), (2, 2), (2, 2)])
    copies = {
        "noise": images + 0.2 * rng.normal(size=images.shape),
        "flip": images[..., ::-1],
        "shift": np.roll(images, 2, axis=2),
    }[augmentation]
    order = rng.permutation(120)
    _, group_ids = detect(np.concatenate([images, copies])[order], digits.target[order % 60])
    assert adjusted_rand_score(order % 60, group_ids) > 0.9


@pytest.mark.parametrize("class_count", [1, 4])
def test_blocks_are_separated_from_training_samples_by_a_gap(class_count):
    positions = np.arange(400)
    classes = positions * class_count // 400
    dependence = Dependence(4, positions)
    split = HoldoutSplit.from_dependence(
        dependence, positions >= 0, classes, np.random.default_rng(0)
    )
    assert (split.validation_masks.sum(0) == 1).all()
    for validation_mask, train_mask in zip(split.validation_masks, split.train_masks, strict=True):
        assert np.abs(positions[validation_mask][:, None] - positions[train_mask]).min() > 4
        assert set(classes[train_mask]) == set(classes)
    assert split.count_validation_clusters(0) == 10
    if class_count == 1:
        assert split.validation_masks[0, 320:].all()


@pytest.mark.parametrize("subject_count", [12, 40])
def test_consecutive_recordings_of_a_subject_are_not_in_training_and_validation(subject_count):
    subjects = np.arange(10 * subject_count) // 10
    for seed in range(4):
        rng = np.random.default_rng(seed)
        frequencies = 3 + 1.5 * (np.arange(subject_count) % 3) + rng.normal(0, 0.5, subject_count)
        phases = rng.random((subject_count, 1)) + frequencies[:, None] * np.linspace(0, 1, 64)
        waveforms = np.sin(2 * np.pi * phases) + rng.normal(0, 0.3, phases.shape)
        inputs = waveforms[subjects] + rng.normal(0, 0.4, (len(subjects), 64))
        dependence = detect(inputs, subjects % 3)
        split = HoldoutSplit.from_dependence(dependence, subjects >= 0, subjects % 3, rng)
        is_leaked = np.isin(subjects[split.validation_masks[0]], subjects[split.train_masks[0]])
        assert is_leaked.mean() < 0.05
