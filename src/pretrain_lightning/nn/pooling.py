"""Probabilistic max-pooling (Lee et al., 2009): at most one unit per block is active."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional

from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.nn.units import Units


class PooledBernoulli(Units):
    """A softmax over the units of each block and the state in which all are inactive.

    If `block_shape` does not divide the feature map, the last blocks of each axis are smaller.
    """

    gain = 4.0

    def __init__(self, block_shape: Sequence[int]) -> None:
        super().__init__()
        self.block_shape = tuple(block_shape)
        self.axes = len(block_shape) + 1

    def mean(self, pre_activation: Tensor) -> Tensor:
        return self._merge_offsets(self._compute_probabilities(pre_activation), pre_activation)

    def sample(self, pre_activation: Tensor, rng: RandomGenerator) -> Tensor:
        probabilities = self._compute_probabilities(pre_activation.float())
        remainder = rng.uniform(probabilities[0])
        states = []
        # Inverse CDF sampling. Adding 2 after an active unit keeps the later units inactive.
        for probability in probabilities:
            states.append(remainder.clone().lt_(probability))
            remainder.sub_(probability).add_(states[-1], alpha=2)
        return self._merge_offsets(states, pre_activation)

    def backpropagate_gradient(self, mean: Tensor, gradient: Tensor) -> Tensor:
        terms = self._split_by_offset(mean * gradient, 0)
        block_sum = sum(terms[1:], terms[0])
        gradients = [
            term.addcmul(probability, block_sum, value=-1)
            for term, probability in zip(terms, self._split_by_offset(mean, 0), strict=True)
        ]
        return self._merge_offsets(gradients, mean)

    def log_partition(self, pre_activation: Tensor) -> Tensor:
        return self.sum_per_sample(functional.softplus(self.compute_block_logits(pre_activation)))

    def compute_block_logits(self, pre_activation: Tensor) -> Tensor:
        """Return the log-odds, per block, that one of its units is active."""
        logits = self._split_by_offset(pre_activation, -torch.inf)
        return torch.stack(logits).logsumexp(0).movedim(-1, 1)

    def _compute_probabilities(self, pre_activation: Tensor) -> list[Tensor]:
        logits = self._split_by_offset(pre_activation, -torch.inf)
        max_logit = reduce(torch.maximum, logits).detach().clamp(min=0)
        weights = [(logit - max_logit).exp_() for logit in logits]
        normalizer = sum(weights, max_logit.neg().exp_()).reciprocal_()
        return [weight * normalizer for weight in weights]

    def _iterate_offset_indices(self) -> Iterator[tuple[slice, ...]]:
        """Yield, for each offset within a block, the index that selects it from all blocks."""
        for offset in product(*map(range, self.block_shape)):
            spatial_slices = (
                slice(start, None, step)
                for start, step in zip(offset, self.block_shape, strict=True)
            )
            yield slice(None), *spatial_slices

    def _split_by_offset(self, maps: Tensor, pad_value: float) -> list[Tensor]:
        """Return one tensor of shape (batch, *blocks, channels) per offset within a block.

        The channel axis is last, as it is in memory. `pad_value` completes partial blocks.
        """
        pad_sizes = [
            -size % block_size
            for size, block_size in zip(maps.shape[2:], self.block_shape, strict=True)
        ]
        if any(pad_sizes):
            padding = [size for pad_size in reversed(pad_sizes) for size in (0, pad_size)]
            maps = functional.pad(maps, padding, value=pad_value)
        return [maps.movedim(1, -1)[index] for index in self._iterate_offset_indices()]

    def _merge_offsets(self, offset_values: Sequence[Tensor], like: Tensor) -> Tensor:
        """Invert `_split_by_offset`, to a tensor with the shape and dtype of `like`."""
        maps = torch.empty_like(like).movedim(1, -1)
        for values, index in zip(offset_values, self._iterate_offset_indices(), strict=True):
            maps[index] = values[tuple(map(slice, maps[index].shape))]
        return maps.movedim(-1, 1)


class ProbabilisticMaxPool(nn.Module):
    """Pooling from pre-activations to the probability that one unit of each block is active."""

    def __init__(self, block_shape: Sequence[int]) -> None:
        super().__init__()
        self.units = PooledBernoulli(block_shape)

    def forward(self, pre_activation: Tensor) -> Tensor:
        return self.units.compute_block_logits(pre_activation).sigmoid()
