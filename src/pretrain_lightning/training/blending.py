"""Pseudo-labels for a table: a weighted mean of the network, a Gaussian process and extra trees.

The pseudo-labels of an ensemble member come from models that exclude its validation fold's labels.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pretrain_lightning.data.splits import PreprocessedDataset
from pretrain_lightning.data.table.preprocessor import TablePreprocessor
from pretrain_lightning.evaluation.evaluator import Evaluator
from pretrain_lightning.nn.network import Network
from pretrain_lightning.nn.sampling import RandomGenerator, derive_seed
from pretrain_lightning.semisupervised.gaussian_process import compute_posterior_means
from pretrain_lightning.transforms.tabular import SwapNoise

_MAX_ROW_COUNT = 10_000
_ROWS_PER_LABEL = 40
_SWAP_PROBABILITY = 0.3
_INTERPOLATION_JITTER = 0.4
_TREE_COUNT = 60
_SPLIT_FEATURE_FRACTION = 0.5
_WEIGHT_GRID_SIZE = 10  # Candidate blend weights are multiples of 1 / `_WEIGHT_GRID_SIZE`.
_LIKELIHOOD_TEMPERATURE = 4.0  # Tempers the likelihood of the weights: residuals are heavy-tailed.
_EMBEDDING_INPUT_TYPE = 2  # Input types 0 and 1 are scaled numbers and one-hot categories.


class Blend(NamedTuple):
    """Training data of the blend stage."""

    x: Tensor
    """Preprocessed rows, of shape (rows, inputs)."""
    targets: Tensor
    """Pseudo-labels, of shape (members, rows, outputs)."""
    exclusion_mask: np.ndarray
    """Mask, of shape (members, rows), of the rows that depend on a member's validation fold."""


def compute_blend(
    data: PreprocessedDataset, networks: Sequence[Network], seed: int, *, uses_unlabelled: bool
) -> Blend:
    """Return real and synthetic rows, with the blended pseudo-labels of each member.

    Args:
        data: A cross-validated table.
        networks: The fine-tuned network of each member.
        seed: Seed of the row sampling, the Gaussian process and the trees.
        uses_unlabelled: Whether unlabelled rows receive pseudo-labels too.
    """
    split = data.split
    target_encoder = data.target_encoder
    folds = split.folds
    assert target_encoder and folds
    x, parent_indices = _draw_rows(data, seed, uses_unlabelled)
    y = data.get_labelled_rows(split.train)[1]
    if target_encoder.classes:
        y = functional.one_hot(y, target_encoder.output_count).float()
    sample_weights = data.get_sampling_weights(split.train)
    if sample_weights is None:
        sample_weights = torch.ones(len(y))
    predictions = _predict_with_all_models(data, networks, x, y, sample_weights, seed)

    validation_indices = torch.from_numpy(np.flatnonzero(folds.fold_ids >= 0))
    fold_ids = torch.from_numpy(folds.fold_ids)[validation_indices]
    validation_y = y[validation_indices]
    residuals = torch.stack(
        [prediction[fold_ids, validation_indices] - validation_y for prediction in predictions], -1
    )
    residuals.masked_fill_(validation_y[..., None].isnan(), 0)
    residuals *= sample_weights[validation_indices, None, None].sqrt()
    blend_weights = torch.stack(
        [fit_blend_weights(residuals[fold_ids != member]) for member in range(folds.member_count)]
    )
    for prediction, model_weights in zip(predictions, blend_weights.T, strict=True):
        prediction *= model_weights[:, None, None]
    parent_masks = [
        folds.get_exclusion_mask(data.source, split.train, indices) for indices in parent_indices
    ]
    targets = predictions[0].add_(predictions[1]).add_(predictions[2])
    return Blend(x, targets, np.logical_or(*parent_masks))


def _predict_with_all_models(
    data: PreprocessedDataset,
    networks: Sequence[Network],
    x: Tensor,
    y: Tensor,
    sample_weights: Tensor,
    seed: int,
) -> list[Tensor]:
    """Return the predictions for `x` of the networks, the Gaussian process and the trees.

    Predictions have shape (members, rows, outputs). `y` labels the first `len(y)` rows of `x`.
    """
    target_encoder = data.target_encoder
    folds = data.split.folds
    assert target_encoder and folds
    member_indices = [
        torch.from_numpy(np.flatnonzero(folds.get_train_mask(member)))
        for member in range(folds.member_count)
    ]
    column_ids, input_types = _get_input_layout(data)
    generator = torch.Generator().manual_seed(derive_seed(seed, "kernel"))
    network_predictions = _predict_with_networks(data, networks, x)
    process_predictions = network_predictions.clone()
    tree_predictions = network_predictions.clone()
    for output_indices, row_indices in _group_outputs_by_label_mask(y, member_indices):
        group_y = y[:, output_indices]
        process_predictions[..., output_indices] = compute_posterior_means(
            x, group_y, sample_weights, row_indices, column_ids, input_types, generator
        )
        # Trees learn thresholds themselves, so they need no piecewise-linear embedding.
        tree_inputs = x[:, input_types < _EMBEDDING_INPUT_TYPE]
        tree_predictions[..., output_indices] = _predict_with_trees(
            tree_inputs, group_y, sample_weights, row_indices, derive_seed(seed, "trees")
        )
    if target_encoder.classes:
        for probabilities in (process_predictions, tree_predictions):
            probabilities.clamp_(min=0).add_(0.01 / y.shape[1])
            functional.normalize(probabilities, 1, -1, out=probabilities)
    elif target_encoder.labels:
        process_predictions.clamp_(0, 1)
    return [network_predictions, process_predictions, tree_predictions]


def _group_outputs_by_label_mask(
    y: Tensor, member_indices: Sequence[Tensor]
) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Yield the indices of outputs with equal label masks, and each member's labelled rows.

    `y` has shape (rows, outputs), with NaN for a missing label. A group for which some member has
    no labelled row is skipped.
    """
    label_masks, group_ids = (~y.isnan()).T.unique(dim=0, return_inverse=True)
    for group_id, label_mask in enumerate(label_masks):
        row_indices = [indices[label_mask[indices]] for indices in member_indices]
        if all(map(len, row_indices)):
            yield (group_ids == group_id).nonzero()[:, 0], row_indices


def fit_blend_weights(residuals: Tensor) -> Tensor:
    """Return the posterior mean of model weights that sum to 1.

    `residuals` has shape (rows, outputs, models).
    """
    grid_points = itertools.product(range(_WEIGHT_GRID_SIZE + 1), repeat=residuals.shape[-1])
    grid = torch.tensor(list(grid_points))
    grid = grid[grid.sum(1) == _WEIGHT_GRID_SIZE] / _WEIGHT_GRID_SIZE
    flat_residuals = residuals.flatten(0, 1)
    gram_matrix = flat_residuals.T @ flat_residuals
    squared_errors = (grid @ gram_matrix * grid).sum(1) + 1e-12
    log_likelihoods = -len(residuals) * squared_errors / squared_errors.min()
    return (log_likelihoods / _LIKELIHOOD_TEMPERATURE).softmax(0) @ grid


def count_blend_rows(label_count: int) -> int:
    """Return the number of real and synthetic rows that receive pseudo-labels."""
    return min(_MAX_ROW_COUNT, _ROWS_PER_LABEL * label_count)


def _draw_rows(
    data: PreprocessedDataset, seed: int, uses_unlabelled: bool
) -> tuple[Tensor, np.ndarray]:
    """Return labelled, then unlabelled, then synthetic rows, up to `count_blend_rows` in total.

    Also return the source indices of each row's two parents, with shape (2, rows).
    """
    split = data.split
    rng = np.random.default_rng(seed)
    generator = RandomGenerator(derive_seed(seed, "swap"))
    unlabelled_indices = (
        np.setdiff1d(split.pretrain, split.train) if uses_unlabelled else split.train[:0]
    )
    row_count = count_blend_rows(len(split.train))
    real_indices = np.concatenate([split.train, rng.permutation(unlabelled_indices)])[:row_count]
    real_rows = data.get_rows(real_indices).to_tensor()
    sampled_indices = rng.integers(len(real_indices), size=row_count - len(real_indices))
    synthetic_parents = [real_indices[sampled_indices], real_indices[np.roll(sampled_indices, 1)]]
    parent_indices = np.hstack([[real_indices, real_indices], synthetic_parents])
    synthetic_rows = _synthesize_rows(real_rows[sampled_indices], data, generator)
    return torch.cat([real_rows, synthetic_rows]), parent_indices


def _synthesize_rows(x: Tensor, data: PreprocessedDataset, generator: RandomGenerator) -> Tensor:
    """Apply swap noise to `x`, and interpolate or extrapolate each swapped numeric value."""
    preprocessor = data.preprocessor
    assert isinstance(preprocessor, TablePreprocessor)
    column_ids = _get_input_layout(data)[0]
    column_count = int(column_ids.max()) + 1
    swap_noise = SwapNoise(_SWAP_PROBABILITY, tuple(x.shape[1:]), column_ids, column_count)
    rows = swap_noise(x, generator).inputs
    original_values = x[:, : preprocessor.scaled_width]
    swapped_values = rows[:, : preprocessor.scaled_width]
    lerp_weights = 1 + _INTERPOLATION_JITTER * (2 * generator.uniform(original_values) - 1)
    swapped_values.copy_(original_values.lerp(swapped_values, lerp_weights))
    bins_start = preprocessor.scaled_width + preprocessor.one_hot_width
    bins_stop = bins_start + len(preprocessor.embedding.columns)
    rows[:, bins_start:bins_stop] = preprocessor.embedding.encode_bins(swapped_values)
    return rows


def _get_input_layout(data: PreprocessedDataset) -> tuple[Tensor, Tensor]:
    """Return the column index and the input type of each input, for `compute_posterior_means`."""
    preprocessor = data.preprocessor
    assert isinstance(preprocessor, TablePreprocessor)
    embedding_width = len(preprocessor.embedding.source_columns)
    widths = torch.tensor([preprocessor.scaled_width, preprocessor.one_hot_width, embedding_width])
    return torch.tensor(preprocessor.input_columns), torch.arange(3).repeat_interleave(widths)


@torch.no_grad()
def _predict_with_networks(
    data: PreprocessedDataset, networks: Sequence[Network], x: Tensor
) -> Tensor:
    """Return each network's soft targets for `x`, at a temperature that is fitted out of fold."""
    evaluator = Evaluator(data)
    outputs = torch.stack([network(x) for network in networks])
    output_functions = [partial(evaluator.compute_outputs, network) for network in networks]
    out_of_fold_outputs = evaluator.compute_out_of_fold_outputs(output_functions)
    temperature = evaluator.fit_correction(output_functions[0], out_of_fold_outputs).temperature
    return evaluator.task.to_soft_targets(outputs.div_(temperature))


def _predict_with_trees(
    x: Tensor, y: Tensor, sample_weights: Tensor, member_indices: Sequence[Tensor], seed: int
) -> Tensor:
    """Fit extra trees to each member's training rows, and return their predictions for `x`."""
    from sklearn.ensemble import ExtraTreesRegressor  # Deferred, since the import is slow.

    predictions = y.new_empty(len(member_indices), len(x), y.shape[1])
    for member, indices in enumerate(member_indices):
        forest = ExtraTreesRegressor(
            _TREE_COUNT, max_features=_SPLIT_FEATURE_FRACTION, random_state=seed
        )
        forest.fit(
            x[indices].numpy(), y[indices].squeeze(1).numpy(), sample_weights[indices].numpy()
        )
        predictions[member] = torch.from_numpy(forest.predict(x.numpy())).view(len(x), -1)
        seed = derive_seed(seed)
    return predictions
