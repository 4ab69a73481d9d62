"""The default transform and the reconstruction loss of each input modality."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from pretrain_lightning.transforms.base import Transform, identity
from pretrain_lightning.transforms.image import ImageAugmentation, to_channels_first
from pretrain_lightning.transforms.signal import SignalAugmentation
from pretrain_lightning.transforms.tabular import SwapNoise
from pretrain_lightning.transforms.text import TokenReplacement

_MAX_TARGET_COUNT = 1_024
_MAX_WORD_COUNT = 2_048
_MAX_CATEGORY_COUNT = 64
_REPLACEMENT_PROBABILITY = 0.3


class Modality(nn.Module):
    """The base modality, with the identity transform, for inputs such as masks and lengths.

    Args:
        shape: Shape of one sample. A batch may also hold flattened samples.
    """

    output_count = 0
    """Number of decoder outputs that reconstruct this input."""
    contrast_weight = 0.0
    """Weight of the contrastive loss. Higher if the views preserve the identity of a sample."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)

    @property
    def has_views(self) -> bool:
        """Whether a view differs from its input."""
        return self.transform is not identity

    def fit(self, samples: Tensor) -> Modality:
        """Estimate the statistics that `loss` needs from the batch `samples`, and return self."""
        return self

    @property
    def transform(self) -> Transform:
        return identity

    @property
    def strong_transform(self) -> Transform:
        """The stronger augmentation, whose views are trained to predict their pseudo-labels."""
        return self.transform

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """Compare the decoder's `output`, of shape (samples, outputs), with a `View.target`."""
        return output.new_zeros(())

    def _register_buffers(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)


class ContinuousModality(Modality):
    """Real-valued inputs, whose reconstruction target is a standardised, downsampled sample."""

    mean: Tensor
    scale: Tensor

    def fit(self, samples: Tensor) -> Modality:
        values = self._downsample_targets(samples)
        self.output_count = values.shape[1]
        variances = self._pool_variances(values.var(0, correction=0))
        self._register_buffers(mean=values.mean(0), scale=variances.sqrt().clamp(min=1e-6))
        return self

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        scaled_target = (self._downsample_targets(target) - self.mean) / self.scale
        return functional.mse_loss(output.float(), scaled_target.nan_to_num().clamp(-5, 5))

    def _downsample_targets(self, x: Tensor) -> Tensor:
        stride = math.ceil(x[0].numel() / _MAX_TARGET_COUNT)
        return x.reshape(len(x), -1)[:, ::stride].float()

    def _pool_variances(self, variances: Tensor) -> Tensor:
        return variances.mean()


class TabularModality(ContinuousModality):
    """Table rows, with swap noise.

    Args:
        shape: Shape of one row.
        columns: Index of the column of each input. By default each input is a separate column.
    """

    contrast_weight = 0.3
    columns: Tensor | None

    def __init__(self, shape: Sequence[int], columns: Sequence[int] | None = None) -> None:
        super().__init__(shape)
        self.column_count = max(columns) + 1 if columns else 0
        column_indices = torch.tensor(columns) if columns else None
        self.register_buffer("columns", column_indices, persistent=False)

    @property
    def transform(self) -> Transform:
        return SwapNoise(_REPLACEMENT_PROBABILITY, self.shape, self.columns, self.column_count)

    def _pool_variances(self, variances: Tensor) -> Tensor:
        return variances


class ImageModality(ContinuousModality):
    """Images, with a random affine transform, colour jitter and random erasing."""

    contrast_weight = 1.0

    @property
    def transform(self) -> Transform:
        return ImageAugmentation(self.shape)

    @property
    def strong_transform(self) -> Transform:
        return ImageAugmentation(self.shape, is_strong=True)

    def to_channels_first(self, x: Tensor) -> Tensor:
        """Return `x` as floats of shape (samples, channels, height, width)."""
        return to_channels_first(x, self.shape)

    def _downsample_targets(self, x: Tensor) -> Tensor:
        images = self.to_channels_first(x)
        min_pool_size = 2 if min(images.shape[2:]) > 16 else 1
        pool_size = max(min_pool_size, math.ceil(math.sqrt(images[0].numel() / _MAX_TARGET_COUNT)))
        return functional.avg_pool2d(images, pool_size).flatten(1)


class SignalModality(ContinuousModality):
    """Waveforms, spectrograms and sensor windows."""

    contrast_weight = 1.0

    @property
    def transform(self) -> Transform:
        return SignalAugmentation(self.shape)


class CategoricalModality(Modality):
    """Columns of category indices below `category_count`, which are predicted after swap noise."""

    contrast_weight = TabularModality.contrast_weight

    def __init__(self, shape: Sequence[int], category_count: int) -> None:
        super().__init__(shape)
        self.class_count = min(category_count, _MAX_CATEGORY_COUNT)
        self.output_count = math.prod(shape) * self.class_count

    @property
    def transform(self) -> Transform:
        return SwapNoise(_REPLACEMENT_PROBABILITY, self.shape)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return functional.cross_entropy(
            output.reshape(-1, self.class_count), target.flatten().long() % self.class_count
        )


class TokenModality(Modality):
    """Token sequences, whose bag of words is predicted after random token replacement.

    Args:
        shape: Shape of one sequence.
        vocabulary_size: Number of token ids.
        padding: Id of the padding token. If None, `fit` infers it from repeated final tokens.
    """

    contrast_weight = 1.0
    output_indices: Tensor
    """Index of the decoder output of each token id, or `output_count` if it is not predicted."""
    weights: Tensor
    log_priors: Tensor

    def __init__(self, shape: Sequence[int], vocabulary_size: int, padding: int | None) -> None:
        super().__init__(shape)
        self.vocabulary_size = vocabulary_size
        self.padding = padding

    def fit(self, samples: Tensor) -> Modality:
        counts = torch.bincount(samples.flatten(), minlength=self.vocabulary_size)
        if self.padding is None:
            final_token_id = samples[:, -1].mode().values
            padded_fraction = (samples[:, -2:] == final_token_id).all(1).float().mean()
            if padded_fraction > 0.2:
                self.padding = int(final_token_id)
        if self.padding is not None:
            counts[self.padding] = 0
        frequent_ids = counts.topk(min(_MAX_WORD_COUNT, int(counts.count_nonzero()))).indices
        self.output_count = len(frequent_ids)
        priors = counts[frequent_ids] / counts.sum()
        output_indices = torch.full_like(counts, self.output_count).index_copy(
            0, frequent_ids, torch.arange(self.output_count, device=counts.device)
        )
        # Down-weight the most frequent words, which are uninformative (Mikolov et al., 2013).
        weights = (1e-3 / priors).sqrt().clamp(max=1)
        self._register_buffers(
            output_indices=output_indices, weights=weights, log_priors=(priors * weights).log()
        )
        return self

    @property
    def transform(self) -> Transform:
        return TokenReplacement(_REPLACEMENT_PROBABILITY, self.padding)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        # Padding and rare words map to the index `output_count`, which has weight 0.
        word_indices = self.output_indices[target]
        weights = functional.pad(self.weights, (0, 1))[word_indices]
        log_probabilities = (output + self.log_priors).log_softmax(1)
        log_likelihoods = log_probabilities.gather(1, word_indices.clamp(max=self.output_count - 1))
        return -(log_likelihoods * weights).sum() / weights.sum().clamp(min=1)
