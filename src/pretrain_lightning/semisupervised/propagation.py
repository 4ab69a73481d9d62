"""Diffusion over a k-nearest-neighbour graph, and linear models for the diffused features."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pretrain_lightning.semisupervised.tasks import Classification, MultiLabel, Task

_NEIGHBOUR_COUNT = 15
_DIFFUSION_STEPS = 12
_SIMILARITY_CHUNK_SIZE = 1_000
_LBFGS_ITERATIONS = 30


class NeighbourGraph(NamedTuple):
    """The symmetrically normalised adjacency matrix S = D^-½ A D^-½, in CSR format."""

    column_indices: Tensor
    row_offsets: Tensor
    weights: Tensor

    @classmethod
    def from_features(cls, features: Tensor) -> NeighbourGraph:
        """Connect every sample to its nearest neighbours, with weight 1 / (r + 1) for rank r.

        Args:
            features: L2-normalised features of shape (samples, features).
        """
        sample_count = len(features)
        k = min(_NEIGHBOUR_COUNT, sample_count - 1)
        neighbour_chunks = []
        for indices in torch.arange(sample_count).split(_SIMILARITY_CHUNK_SIZE):
            similarity = (features[indices] @ features.T).scatter_(1, indices[:, None], -torch.inf)
            neighbour_chunks.append(similarity.topk(k).indices.flatten())
        source_indices = torch.arange(sample_count).repeat_interleave(k)
        neighbour_indices = torch.cat(neighbour_chunks)
        row_indices, order = torch.cat([source_indices, neighbour_indices]).sort(stable=True)
        column_indices = torch.cat([neighbour_indices, source_indices])[order]
        weights = (1 / torch.arange(2.0, k + 2)).repeat(2 * sample_count)[order]
        scales = torch.bincount(row_indices, weights).rsqrt()
        row_offsets = torch.searchsorted(row_indices, torch.arange(sample_count))
        normalized_weights = weights * scales[row_indices] * scales[column_indices]
        return cls(column_indices, row_offsets, normalized_weights)

    def diffuse(self, values: Tensor, alpha: float) -> Tensor:
        """Iterate h ← alpha · S h + (1 − alpha) · values (Zhou et al., 2004), and return h.

        Args:
            values: The initial h, of shape (samples, features).
            alpha: The weight of the neighbours, from 0 to 1.
        """
        h = values
        for _ in range(_DIFFUSION_STEPS if alpha else 0):
            neighbour_sums = functional.embedding_bag(
                self.column_indices,
                h,
                self.row_offsets,
                mode="sum",
                per_sample_weights=self.weights,
            )
            h = values.lerp(neighbour_sums, alpha)
        return h


class LinearModel(NamedTuple):
    """One linear model per ensemble member."""

    weight: Tensor
    """Shape (features, members, outputs)."""
    bias: Tensor
    """Shape (members, outputs)."""

    def __call__(self, x: Tensor) -> Tensor:
        """Map `x` of shape (samples, features) to shape (members, samples, outputs)."""
        return (torch.tensordot(x, self.weight, 1) + self.bias).transpose(0, 1)


def fit_linear_model(
    x: Tensor, y: Tensor, sample_weights: Tensor, task: Task, output_count: int, l2_penalty: float
) -> LinearModel:
    """Fit class-balanced logistic regression, or ridge regression, for every member by L-BFGS.

    Args:
        x: Features of shape (samples, features).
        y: Targets in the format of `task`.
        sample_weights: Weights in the summed loss, or a training mask, of shape (members, samples).
        task: The task, which selects the loss.
        output_count: Number of classes or targets.
        l2_penalty: The coefficient of half the squared norm of the model's weights.
    """
    member_count = len(sample_weights)
    sample_weights = sample_weights.float()
    if isinstance(task, Classification):
        class_totals = sample_weights @ functional.one_hot(y, output_count).float()
        class_counts = class_totals.count_nonzero(1)[:, None]
        balanced_total = sample_weights.sum(1, keepdim=True) / class_counts
        sample_weights = sample_weights * balanced_total / class_totals[:, y].clamp(min=1)
    # Whitening makes the curvature similar in all directions, so few iterations suffice.
    mean = x.mean(0)
    eigenvalues, eigenvectors = torch.linalg.eigh(((x - mean).T @ (x - mean)).double())
    curvatures = eigenvalues / output_count + 3 * l2_penalty
    basis = (eigenvectors / curvatures.sqrt()).float()[:, -len(x) :]
    features = (x - mean) @ basis
    penalty_weights = basis.square().sum(0)[:, None, None]
    model = LinearModel(
        x.new_zeros(basis.shape[1], member_count, output_count),
        x.new_zeros(member_count, output_count),
    )
    optimizer = torch.optim.LBFGS(
        [parameter.requires_grad_() for parameter in model],
        max_iter=_LBFGS_ITERATIONS,
        history_size=5,
        line_search_fn="strong_wolfe",
    )
    bias_scale = (output_count / len(x)) ** 0.5

    def closure() -> Tensor:
        optimizer.zero_grad()
        output = LinearModel(model.weight, bias_scale * model.bias)(features)
        loss = (sample_weights * compute_sample_losses(output, y, task)).sum()
        loss = loss + l2_penalty / 2 * (penalty_weights * model.weight.square()).sum()
        loss.backward()
        return loss

    with torch.inference_mode(False):
        optimizer.step(closure)
    weight = torch.tensordot(basis, model.weight.detach(), 1)
    return LinearModel(weight, bias_scale * model.bias.detach() - torch.tensordot(mean, weight, 1))


def compute_sample_losses(output: Tensor, y: Tensor, task: Task) -> Tensor:
    """Return the cross-entropy or half the squared error, of shape (..., samples)."""
    if isinstance(task, Classification):
        return task.compute_sample_losses(output, y.expand(output.shape[:-1]))[..., 1]
    if isinstance(task, MultiLabel):
        return task.compute_sample_losses(output, y)[..., 1] * (~y.isnan()).sum(-1)
    return task.compute_sample_losses(output, y).sum(-1) / 2
