"""Splits are disjoint and stratified, and do not leak through groups, times or duplicates."""

import numpy as np
import pytest

from pretrain_lightning import InputError
from pretrain_lightning.data.array.source import make_array_source
from pretrain_lightning.data.source import InputSpec, Partition
from pretrain_lightning.data.splits import SplitSpec, split_source

X = np.random.default_rng(0).normal(size=(200, 3))
Y = np.repeat([0, 1, 2], [140, 59, 1])


def make_source(x=X, *extra_partitions):
    return make_array_source("rows", [(Partition.UNASSIGNED, x, Y), *extra_partitions])


@pytest.mark.parametrize("seed", range(10), ids="seed_{}".format)
def test_splits_are_disjoint_and_stratified_with_singleton_class_in_train(seed):
    split = split_source(make_source(), SplitSpec(), seed)
    assert sorted([*split.pretrain, *split.validation, *split.test]) == list(range(200))
    assert np.bincount(Y[split.test]).tolist() == pytest.approx([21, 9], abs=1)
    assert 199 in split.train


def test_label_limit_balances_classes_without_reducing_pretraining():
    split = split_source(make_source(), SplitSpec(labels=21), 0)
    assert np.bincount(Y[split.train]).tolist() == [10, 10, 1]
    assert len(split.pretrain) == 140


def test_groups_do_not_span_splits():
    grouped = make_source()
    grouped.groups = np.arange(200) % 17
    split = split_source(grouped, SplitSpec(), 0)
    split_indices = split.pretrain, split.validation, split.test
    assert sum(len(set(indices % 17)) for indices in split_indices) == 17


def test_latest_samples_are_held_out():
    timed = make_source()
    timed.times = np.arange(200.0)[::-1]
    split = split_source(timed, SplitSpec(), 0)
    assert split.test.max() < split.validation.min() <= split.validation.max() < split.train.min()


def test_unlabelled_duplicates_of_held_out_samples_are_excluded():
    split = split_source(
        make_source(X, (Partition.TRAIN, X.astype(np.float32), None)), SplitSpec(), 0
    )
    assert len(split.pretrain) == 2 * len(split.train)
    assert not set(split.pretrain % 200) & {*split.validation, *split.test}


@pytest.mark.parametrize(
    ("x", "expected_count"), [(X, 160), (np.sign(X), 200)], ids=["duplicates", "chance_collisions"]
)
def test_only_true_duplicates_of_test_samples_are_excluded(x, expected_count):
    split = split_source(make_source(x, (Partition.TEST, x[:40], Y[:40])), SplitSpec(), 0)
    assert len(split.pretrain) + len(split.validation) == expected_count


def test_scaling_ignores_held_out_samples():
    split = split_source(make_source(), SplitSpec(), 0)
    perturbed = X.copy()
    perturbed[[*split.validation, *split.test]] = 1e6
    expected, actual = (
        make_source(x).inputs.fit_preprocessor(split.pretrain, InputSpec()) for x in (X, perturbed)
    )
    assert expected == actual


@pytest.mark.parametrize(
    "split_attribute", [None, "groups", "times"], ids=["random", "by_group", "by_time"]
)
def test_duplicates_share_a_split_or_are_counted_as_excluded(split_attribute):
    duplicated = make_array_source(
        "rows", [(Partition.UNASSIGNED, np.vstack([X, X]), np.tile(Y, 2))]
    )
    if split_attribute:
        setattr(duplicated, split_attribute, np.random.default_rng(0).permutation(400) // 10)
    split = split_source(duplicated, SplitSpec(), 0)
    split_indices = split.pretrain, split.validation, split.test
    assert sum(len(set(indices % 200)) for indices in split_indices) == 200
    assert sum(map(len, split_indices)) + sum(split.excluded_counts.values()) == 400
    assert bool(split.excluded_counts) == bool(split_attribute)


def test_split_rejects_validation_file_that_duplicates_test_file():
    overlapping = make_source(
        X, (Partition.VALIDATION, X[:40] + 9, Y[:40]), (Partition.TEST, X[:40] + 9, Y[:40])
    )
    with pytest.raises(InputError, match="leave any for validation"):
        split_source(overlapping, SplitSpec(), 0)
