"""Fine-tuning terms never train a member on its validation samples."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from pretrain_lightning.data.array.source import make_array_source
from pretrain_lightning.data.source import Partition
from pretrain_lightning.data.splits import SplitSpec
from pretrain_lightning.training.members import FoldMembers
from pretrain_lightning.training.spec import Spec
from pretrain_lightning.training.trials import Trial


@pytest.mark.parametrize("single_member", [None, 1], ids=["batched", "sequential"])
def test_unlabelled_samples_exclude_the_groups_of_the_validation_fold(single_member):
    features = np.random.default_rng(0).normal(size=(60, 4)).astype("float32")
    labels = np.array(["a", "b"] * 15 + [None] * 30, object)
    source = replace(
        make_array_source("X", [(Partition.UNASSIGNED, features, labels)]),
        groups=np.arange(60) % 30,
    )
    trial = Trial(source, Spec(split=SplitSpec(folds=3)).resolve_auto(source))
    samples = FoldMembers(trial, 3, single_member).get_inputs("unlabelled").to_tensor()
    all_samples = trial.data.get_rows(np.arange(60)).to_tensor()
    samples_by_member = enumerate(samples) if single_member is None else [(single_member, samples)]
    for member, member_samples in samples_by_member:
        indices = torch.cdist(member_samples, all_samples).argmin(1)
        train_groups = trial.split.train[trial.split.folds.fold_ids != member]
        assert set(indices.tolist()) == {*train_groups, *(train_groups + 30)}
