"""The sparsity penalty on hidden activations, for RBMs and autoencoders."""

from torch import Tensor

from pretrain_lightning.nn.layers import Layer


def compute_sparsity_gradient(
    layer: Layer, h: Tensor, target: float, penalty_weight: float
) -> Tensor:
    """Return the gradient of `penalty_weight / 2 · (mean(h) − target)²` for `h` (Lee et al., 2008).

    The mean is per channel: over samples and, in a convolution, over positions.
    """
    residual = layer.broadcast_over_channels(layer.compute_channel_means(h) - target)
    return (residual * (penalty_weight / h.shape[layer.row_axis])).expand_as(h)
