"""Pooling of encoder features, and the heads that objectives discard after their stage."""

import math

from torch import Tensor, nn
from torch.nn import functional

_HIDDEN_WIDTH = 256
_MAX_POOLED_FEATURES = 2_048


def build_head(input_count: int, output_count: int) -> nn.Module:
    """Return a two-layer MLP with batch norm, from `input_count` to `output_count` features."""
    return nn.Sequential(
        nn.Linear(input_count, _HIDDEN_WIDTH),
        nn.BatchNorm1d(_HIDDEN_WIDTH),
        nn.ReLU(),
        nn.Linear(_HIDDEN_WIDTH, output_count),
    )


def pool_features(features: Tensor) -> Tensor:
    """Flatten `features`, after pooling sequences to 4 positions and maps to at most 4×4."""
    if features.dim() == 3:
        return functional.adaptive_avg_pool1d(features.mT, 4).flatten(1)
    if features.dim() > 3:
        maps = features.flatten(1, -3)
        output_size = max(1, min(4, math.isqrt(_MAX_POOLED_FEATURES // maps.shape[1])))
        return functional.adaptive_avg_pool2d(maps, output_size).flatten(1)
    return features.reshape(len(features), -1)
