"""Outlier scores: a sample's description length under the first pretrained layer."""

import torch
from pydantic import BaseModel
from torch import Tensor

from pretrain_lightning.nn.layers import Layer

_VARIANCE_FLOOR = 1e-6


class CodeDensity(BaseModel):
    """Gaussian densities of the training samples' codes and reconstruction residuals.

    An RBM's free energy is invalid once an autoencoder objective has updated its weights, and with
    rectified units it decreases without bound far from the data. The free energy of this density
    increases there, for any objective.
    """

    means: list[float]
    variances: list[float]
    residual: float
    """The variance of one input value around its reconstruction."""

    @classmethod
    @torch.no_grad()
    def fit(cls, layer: Layer, inputs: Tensor) -> CodeDensity:
        """Fit to the per-channel pre-activations of `layer` on `inputs` (samples, features)."""
        v = layer.reshape_inputs(inputs)
        pre_activation = layer.up(v)
        means = layer.compute_channel_means(pre_activation)
        centred_codes = pre_activation - layer.broadcast_over_channels(means)
        variances = layer.compute_channel_means(centred_codes.square()) + _VARIANCE_FLOOR
        residual = float(layer.compute_reconstruction_error(v).sum() / v.numel()) + _VARIANCE_FLOOR
        return cls(means=means.tolist(), variances=variances.tolist(), residual=residual)

    def compute_free_energy(self, layer: Layer, v: Tensor) -> Tensor:
        """Return the nats of each sample's code plus its residual (Hinton and Zemel, 1994).

        Constant terms are omitted. An overcomplete code is redundant, so its term is scaled down
        to the dimension of `v`.
        """
        means = layer.broadcast_over_channels(v.new_tensor(self.means))
        variances = layer.broadcast_over_channels(v.new_tensor(self.variances))
        squared_distances = (layer.up(v) - means).square() / variances
        code_weight = min(1, v[0].numel() / squared_distances[0].numel())
        code_term = code_weight * layer.hidden.sum_per_sample(squared_distances)
        return (code_term + layer.compute_reconstruction_error(v) / self.residual) / 2
