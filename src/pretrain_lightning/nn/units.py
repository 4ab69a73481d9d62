"""Unit types: the distribution of a layer's visible or hidden units, given the pre-activation `a`.

All types are exponential families, `p(x | a) = exp(x·a − energy(x) − log_partition(a))`,
so `mean` is the derivative of `log_partition` and objectives need no case per type.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from pretrain_lightning.nn.members import apply_with_simd_padding
from pretrain_lightning.nn.sampling import RandomGenerator


class Units(nn.Module, ABC):
    torch_module: ClassVar[type[nn.Module]] = nn.Identity
    """Class of the standard torch module that computes `mean`."""
    gain: ClassVar[float] = 1.0
    """Factor on Glorot initialisation that preserves the scale of activations."""
    is_exact: ClassVar[bool] = True
    """Whether `sample` and `log_partition` describe one distribution, as likelihoods need."""
    axes = 1
    """Number of trailing axes that one sample occupies. A convolution increases it."""

    def sum_per_sample(self, x: Tensor) -> Tensor:
        return x.sum(tuple(range(-self.axes, 0)))

    def compute_squared_error(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the squared Euclidean distance between `a` and `b`, per sample."""
        difference = a - b
        return self.sum_per_sample(difference * difference)

    @abstractmethod
    def mean(self, pre_activation: Tensor) -> Tensor: ...

    @abstractmethod
    def sample(self, pre_activation: Tensor, rng: RandomGenerator) -> Tensor: ...

    @abstractmethod
    def backpropagate_gradient(self, mean: Tensor, gradient: Tensor) -> Tensor:
        """Convert the `gradient` with respect to `mean` to that of the pre-activation."""

    @abstractmethod
    def log_partition(self, pre_activation: Tensor) -> Tensor:
        """Return the log of the normalising constant, per sample."""

    def energy(self, x: Tensor) -> Tensor:
        """Return the energy of `x` at zero pre-activation, per sample."""
        return x.new_zeros(x.shape[: -self.axes])

    def cross_entropy(self, pre_activation: Tensor, x: Tensor) -> Tensor:
        """Return `−log p(x | a)` per sample. The derivative with respect to `a` is `mean − x`."""
        return (
            self.log_partition(pre_activation)
            - self.sum_per_sample(x * pre_activation)
            + self.energy(x)
        )


class Bernoulli(Units):
    """Units that are 0 or 1."""

    torch_module = nn.Sigmoid
    gain = 4.0

    def mean(self, pre_activation: Tensor) -> Tensor:
        return apply_with_simd_padding(torch.sigmoid, pre_activation)

    def sample(self, pre_activation: Tensor, rng: RandomGenerator) -> Tensor:
        # In bfloat16, every probability above 0.998 would round to 1.
        return rng.bernoulli(self.mean(pre_activation.float()), pre_activation)

    def backpropagate_gradient(self, mean: Tensor, gradient: Tensor) -> Tensor:
        return torch.ops.aten.sigmoid_backward.default(gradient, mean)

    def log_partition(self, pre_activation: Tensor) -> Tensor:
        return self.sum_per_sample(functional.softplus(pre_activation))


class Spin(Units):
    """Units that are −1 or 1."""

    torch_module = nn.Tanh

    def mean(self, pre_activation: Tensor) -> Tensor:
        return pre_activation.tanh()

    def sample(self, pre_activation: Tensor, rng: RandomGenerator) -> Tensor:
        probability = (1 + pre_activation.float().tanh()) / 2
        return rng.bernoulli(probability, pre_activation).mul_(2).sub_(1)

    def backpropagate_gradient(self, mean: Tensor, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward.default(gradient, mean)

    def log_partition(self, pre_activation: Tensor) -> Tensor:
        return self.sum_per_sample(torch.logaddexp(pre_activation, -pre_activation))


class Linear(Units):
    """Real units with Gaussian noise of variance 1."""

    def mean(self, pre_activation: Tensor) -> Tensor:
        return pre_activation

    def sample(self, pre_activation: Tensor, rng: RandomGenerator) -> Tensor:
        return pre_activation + rng.normal(pre_activation)

    def backpropagate_gradient(self, mean: Tensor, gradient: Tensor) -> Tensor:
        return gradient

    def log_partition(self, pre_activation: Tensor) -> Tensor:
        return self.sum_per_sample(self.mean(pre_activation).square() + math.log(2 * math.pi)) / 2

    def energy(self, x: Tensor) -> Tensor:
        return self.sum_per_sample(x.square()) / 2


class Rectified(Linear):
    """Noisy rectified units (Nair and Hinton, 2010), with the mean taken as `max(0, a)`."""

    torch_module = nn.ReLU
    gain = 2**0.5
    is_exact = False

    def mean(self, pre_activation: Tensor) -> Tensor:
        return pre_activation.relu()

    def sample(self, pre_activation: Tensor, rng: RandomGenerator) -> Tensor:
        std = apply_with_simd_padding(torch.sigmoid, pre_activation).sqrt_()
        return pre_activation.addcmul(rng.normal(pre_activation), std).relu_()

    def backpropagate_gradient(self, mean: Tensor, gradient: Tensor) -> Tensor:
        return torch.ops.aten.threshold_backward.default(gradient, mean, 0)


class Gaussian(Units):
    """Standardised real inputs, with variances of shape `shape`: 1, unless an RBM learns them."""

    _MIN_VARIANCE = 0.02  # The variance of a constant input would otherwise converge to zero.

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.log_variance = nn.Parameter(torch.zeros(tuple(shape)))

    def variance(self, like: Tensor) -> Tensor:
        """Return the variances, with the dtype of `like`."""
        return self.log_variance.exp().clamp(min=self._MIN_VARIANCE).to(like.dtype)

    def mean(self, pre_activation: Tensor) -> Tensor:
        return pre_activation * self.variance(pre_activation)

    def sample(self, pre_activation: Tensor, rng: RandomGenerator) -> Tensor:
        return self.mean(pre_activation).addcmul_(
            rng.normal(pre_activation), self.variance(pre_activation).sqrt()
        )

    def backpropagate_gradient(self, mean: Tensor, gradient: Tensor) -> Tensor:
        return self.mean(gradient)

    def log_partition(self, pre_activation: Tensor) -> Tensor:
        variance = self.variance(pre_activation)
        terms = variance * pre_activation.square() + (2 * math.pi * variance).log()
        return self.sum_per_sample(terms) / 2

    def energy(self, x: Tensor) -> Tensor:
        return self.sum_per_sample(x * x / self.variance(self.log_variance)) / 2


class Counts(Units):
    """The replicated softmax (Salakhutdinov and Hinton, 2009), for documents of one length."""

    DOCUMENT_LENGTH = 32
    """Number of words to which the counts of every document are scaled."""
    is_exact = False

    def mean(self, pre_activation: Tensor) -> Tensor:
        return pre_activation.softmax(-1) * self.DOCUMENT_LENGTH

    def sample(self, pre_activation: Tensor, rng: RandomGenerator) -> Tensor:
        *batch_shape, vocabulary_size = pre_activation.shape
        cdf = pre_activation.float().softmax(-1).cumsum(-1)
        draws = rng.uniform(pre_activation.new_empty(*batch_shape, self.DOCUMENT_LENGTH))
        word_indices = torch.searchsorted(cdf, draws.contiguous()).clamp_(max=vocabulary_size - 1)
        increments = pre_activation.new_ones(word_indices.shape)
        return torch.zeros_like(pre_activation).scatter_add_(-1, word_indices, increments)

    def backpropagate_gradient(self, mean: Tensor, gradient: Tensor) -> Tensor:
        return mean * (gradient - (mean * gradient).sum(-1, keepdim=True) / self.DOCUMENT_LENGTH)

    def log_partition(self, pre_activation: Tensor) -> Tensor:
        return pre_activation.logsumexp(-1) * self.DOCUMENT_LENGTH


UNITS: dict[str, type[Units]] = {
    "sigmoid": Bernoulli,
    "tanh": Spin,
    "relu": Rectified,
    "linear": Linear,
    "counts": Counts,
}
"""Unit classes by name. `Gaussian` is excluded, since its constructor requires a shape."""
