"""Selects on training labels whether a table's numeric columns use a piecewise-linear embedding.

The embedding lets a network fit sharp thresholds, and also memorise label noise. The blend corrects
for that, but a network without the blend can be better or worse with it, depending on the table.
"""

import numpy as np
import torch
from torch import Tensor, nn

from pretrain_lightning.data.splits import PreprocessedDataset, make_inner_holdout
from pretrain_lightning.data.table.embedding import PiecewiseLinearEmbedding
from pretrain_lightning.data.table.preprocessor import TablePreprocessor
from pretrain_lightning.evaluation.evaluator import make_task
from pretrain_lightning.nn.sampling import ForkedRng
from pretrain_lightning.objectives.optimizer import OptimizerConfig
from pretrain_lightning.semisupervised.tasks import Task

_MIN_LABEL_COUNT = 1_000  # A smaller holdout cannot distinguish the two pilot networks.
_MAX_LABEL_COUNT = 10_000
_HOLDOUT_FRACTION = 0.25
_HIDDEN_SIZES = 128, 64
_DROPOUT = 0.1
_BATCH_SIZE = 128
_UPDATE_COUNT = 600
_OPTIMIZER = OptimizerConfig(lr=0.005, lr_schedule="one_cycle", weight_decay=0.05)


def select_embedding(data: PreprocessedDataset, seed: int) -> PreprocessedDataset:
    """Return `data`, without the embedding's bins if a pilot network is better without them.

    Both pilot networks train and are compared within `data.split.train`.
    """
    preprocessor = data.preprocessor
    has_bins = isinstance(preprocessor, TablePreprocessor) and preprocessor.embedding.columns
    if not has_bins or len(data.split.train) < _MIN_LABEL_COUNT:
        return data
    indices = np.sort(np.random.default_rng(seed).permutation(data.split.train)[:_MAX_LABEL_COUNT])
    holdout_mask = make_inner_holdout(data.source, indices, _HOLDOUT_FRACTION, seed)
    if not 0 < holdout_mask.mean() < 0.5:  # One group or one time has most of the rows.
        return data
    assert isinstance(preprocessor, TablePreprocessor)
    empty_embedding = PiecewiseLinearEmbedding(gaps=preprocessor.embedding.gaps)
    reduced_preprocessor = preprocessor.model_copy(update={"embedding": empty_embedding})
    candidates = (
        data,
        PreprocessedDataset(data.source, data.split, reduced_preprocessor, data.target_encoder),
    )
    return min(
        candidates,
        key=lambda candidate: _score_pilot(
            candidate, indices[~holdout_mask], indices[holdout_mask], seed
        ),
    )


def _score_pilot(
    data: PreprocessedDataset, train_indices: np.ndarray, holdout_indices: np.ndarray, seed: int
) -> list[float]:
    """Train a pilot network, and return its scores on `holdout_indices`. Lower is better."""
    assert data.target_encoder
    task = make_task(data.target_encoder)
    inputs, targets = data.get_labelled_rows(train_indices)
    with ForkedRng(seed, "pilot"), torch.enable_grad():
        network = _train_pilot(inputs.to_tensor(), targets, task, data.target_encoder.output_count)
    inputs, targets = data.get_labelled_rows(holdout_indices)
    losses = task.compute_sample_losses(network(inputs.to_tensor()), targets)
    return task.compute_scores(losses.mean(0, keepdim=True))[0].tolist()


def _train_pilot(inputs: Tensor, targets: Tensor, task: Task, output_count: int) -> nn.Module:
    network = nn.Sequential()
    width = inputs.shape[1]
    for size in _HIDDEN_SIZES:
        network.extend([nn.Linear(width, size), nn.ReLU(), nn.Dropout(_DROPOUT)])
        width = size
    network.append(nn.Linear(width, output_count))
    optimizer = _OPTIMIZER.build_optimizer(
        [{"params": network.parameters(), "weight_decay": _OPTIMIZER.weight_decay}]
    )
    for step, indices in enumerate(torch.randint(len(inputs), (_UPDATE_COUNT, _BATCH_SIZE))):
        optimizer.param_groups[0]["lr"] = _OPTIMIZER.get_lr((step + 1) / _UPDATE_COUNT)
        optimizer.zero_grad()
        task.loss(network(inputs[indices]), targets[indices]).backward()
        optimizer.step()
    return network.eval().requires_grad_(False)
