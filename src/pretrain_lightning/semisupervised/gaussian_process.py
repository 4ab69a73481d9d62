"""Gaussian process regression with automatic relevance determination, for several members."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

_OPTIMIZER_STEPS = 30
_LEARNING_RATE = 0.2
_BATCH_SIZE = 200
_SOFT_CLIP_LIMIT = 3.0  # In standard deviations.
_MIN_NOISE_VARIANCE = 1e-3
_PREDICTION_CHUNK_SIZE = 1_000

# The values in `input_types`.
_NUMERIC = 0
_CATEGORICAL = 1
_PIECEWISE_LINEAR = 2
_INPUT_TYPE_COUNT = 3


class Kernel(nn.Module):
    """The sum of a rational quadratic and a linear kernel, with standard normal parameter priors.

    Both kernels use the same length scale per column. They weight the input types separately, so
    either can prefer a raw numeric value or its piecewise-linear encoding.

    Args:
        member_count: Number of independently parametrised kernels.
        columns: The source column of every input, of shape (inputs,).
        input_types: 0 (numeric), 1 (categorical) or 2 (piecewise-linear), of shape (inputs,).
    """

    def __init__(self, member_count: int, columns: Tensor, input_types: Tensor) -> None:
        super().__init__()
        self.columns = columns
        self.input_types = input_types
        column_count = int(columns.max()) + 1
        # All parameters are on a logarithmic scale.
        self.relevance = nn.Parameter(torch.zeros(member_count, column_count))
        self.slopes = nn.Parameter(torch.zeros(member_count, column_count))
        self.type_weights = nn.Parameter(torch.zeros(member_count, 2, _INPUT_TYPE_COUNT))
        self.amplitudes = nn.Parameter(torch.zeros(member_count, 2))  # Signal and noise.

    def forward(self, x1: Tensor, x2: Tensor, members: slice = slice(None)) -> Tensor:
        """Return the covariances, of shape (members, n, m).

        Args:
            x1: Inputs of shape (members, n, inputs).
            x2: Inputs of shape (members, m, inputs).
            members: The members to evaluate.
        """
        relevance = self.relevance[members] - math.log(self.relevance.shape[1]) / 2
        is_encoded = (self.input_types == _PIECEWISE_LINEAR).float()
        type_weights = 2 * self.type_weights[members][..., self.input_types] - is_encoded
        slopes = relevance + 0.7 * self.slopes[members] - 1
        rational_scales = (relevance[:, self.columns] + type_weights[:, 0]).exp()[:, None] / 2
        linear_scales = (slopes[:, self.columns] + type_weights[:, 1]).exp()[:, None]
        u = x1 * rational_scales
        v = x2 * rational_scales
        norm_terms = (1 + u.square().sum(-1))[..., None] + v.square().sum(-1)[:, None]
        variance = (2 * self.amplitudes[members, 0, None, None]).exp()
        rational_kernel = variance / torch.baddbmm(norm_terms, u, v.mT, alpha=-2)
        return torch.baddbmm(rational_kernel, x1 * linear_scales.square(), x2.mT)

    @property
    def noise_variance(self) -> Tensor:
        """Variance of the observation noise, of shape (members,)."""
        return (2 * self.amplitudes[:, 1] - 2).exp() + _MIN_NOISE_VARIANCE


def compute_posterior_means(
    x: Tensor,
    y: Tensor,
    sample_weights: Tensor,
    member_indices: Sequence[Tensor],
    columns: Tensor,
    input_types: Tensor,
    generator: torch.Generator,
) -> Tensor:
    """Fit one Gaussian process per member, and return predictions (members, samples, outputs).

    Args:
        x: Inputs of shape (samples, inputs), with the labelled samples first.
        y: Targets of shape (labelled samples, outputs). Samples that no member uses may be NaN.
        sample_weights: Divisors of the noise variance, of shape (labelled samples,).
        member_indices: The indices of the training samples, per member.
        columns: See `Kernel`.
        input_types: See `Kernel`.
        generator: The generator for minibatch sampling.
    """
    x = _normalize_inputs(x, columns, input_types)
    target_std = y[~y.isnan().any(1)].var(0, correction=0).mean().sqrt().clamp(min=1e-6)
    target_means = torch.stack([y[indices].mean(0, keepdim=True) for indices in member_indices])
    standardized_y = (y - target_means) / target_std
    kernel = Kernel(len(member_indices), columns, input_types)
    with torch.enable_grad():
        _fit_hyperparameters(kernel, x, standardized_y, sample_weights, member_indices, generator)
    kernel.requires_grad_(False)
    predictions = y.new_empty(len(member_indices), len(x), y.shape[1])
    for member, indices in enumerate(member_indices):
        member_slice = slice(member, member + 1)
        train_x = x[indices][None]
        noise_covariance = (kernel.noise_variance[member] / sample_weights[indices]).diag()
        covariance = kernel(train_x, train_x, member_slice)[0] + noise_covariance
        coefficients = torch.linalg.solve(covariance, standardized_y[member, indices])
        chunks = x[None].split(_PREDICTION_CHUNK_SIZE, 1)
        predictions[member] = torch.cat(
            [kernel(chunk, train_x, member_slice)[0] @ coefficients for chunk in chunks]
        )
    return predictions * target_std + target_means


def compute_likelihood_gradient(covariance: Tensor, y: Tensor) -> Tensor:
    """Return the gradient of the negative log marginal likelihood with respect to `covariance`.

    The closed form is much faster than autograd through the Cholesky factorisation. The gradient
    is 0 for a member whose `covariance` is not positive definite.

    Args:
        covariance: Shape (members, samples, samples).
        y: Targets of shape (members, samples, outputs).
    """
    cholesky_factor, error_codes = torch.linalg.cholesky_ex(covariance)
    cholesky_factor[error_codes > 0] = torch.eye(y.shape[-2])
    precision = torch.cholesky_inverse(cholesky_factor)
    coefficients = precision @ y
    gradient = (y.shape[-1] * precision - coefficients @ coefficients.mT) / 2
    return gradient * (error_codes == 0)[:, None, None]


def _fit_hyperparameters(
    kernel: Kernel,
    x: Tensor,
    y: Tensor,
    sample_weights: Tensor,
    member_indices: Sequence[Tensor],
    generator: torch.Generator,
) -> None:
    """Maximise the posterior of `kernel` on minibatches, since the exact likelihood is O(n³)."""
    batch_size = min(_BATCH_SIZE, *map(len, member_indices))
    # The outputs are strongly correlated, so their effective number is the square root.
    likelihood_scales = torch.tensor(
        [len(indices) / batch_size / math.sqrt(y.shape[-1]) for indices in member_indices]
    )
    # Adam's coupled weight decay equals the gradient of the standard normal prior.
    optimizer = torch.optim.Adam(kernel.parameters(), _LEARNING_RATE, (0.8, 0.95), weight_decay=1)
    for step in range(_OPTIMIZER_STEPS):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(1, 2 * (1 - step / _OPTIMIZER_STEPS))
        shuffled_indices = (
            indices[torch.randperm(len(indices), generator=generator)] for indices in member_indices
        )
        batch_indices = torch.stack([indices[:batch_size] for indices in shuffled_indices])
        noise_variances = kernel.noise_variance[:, None] / sample_weights[batch_indices]
        noise_covariance = torch.diag_embed(noise_variances)
        batch_x = x[batch_indices]
        batch_y = y.take_along_dim(batch_indices[..., None], 1)
        covariance = kernel(batch_x, batch_x) + noise_covariance
        gradient = compute_likelihood_gradient(covariance.detach(), batch_y)
        optimizer.zero_grad()
        covariance.backward(gradient * likelihood_scales[:, None, None])
        optimizer.step()


def _normalize_inputs(x: Tensor, columns: Tensor, input_types: Tensor) -> Tensor:
    """Centre `x`, and scale every numeric value and piecewise-linear encoding to variance 1."""
    x = torch.where(input_types == _NUMERIC, x / (1 + (x / _SOFT_CLIP_LIMIT).square()).sqrt(), x)
    group_ids = _INPUT_TYPE_COUNT * columns + input_types
    group_variances = torch.bincount(group_ids, x.var(0, correction=0))[group_ids]
    scales = torch.where(input_types == _CATEGORICAL, 1, group_variances.clamp(min=0.2).rsqrt())
    return (x - x.mean(0)) * scales
