"""Autoencoders with tied weights: standard, denoising, contractive and sparse."""

from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from pretrain_lightning.errors import validate_arguments
from pretrain_lightning.nn.layers import Layer
from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.objectives.base import MAX_LOGGED_SAMPLES, Gradients, Objective
from pretrain_lightning.objectives.optimizer import Fraction
from pretrain_lightning.objectives.sparsity import compute_sparsity_gradient
from pretrain_lightning.transforms.corruption import Corruption, ElementNoise

Criterion = Literal["cross_entropy", "squared_error"]


@torch.enable_grad()
def compute_contraction_gradients(
    layer: Layer, h: Tensor, penalty_weight: float
) -> tuple[Tensor, Tensor]:
    """Return the partial derivatives of `penalty_weight · Σⱼ slopeⱼ² ‖Wⱼ‖²` for `h` and `W`.

    `h` is the batch of hidden activations of `layer`, over which the penalty is averaged.
    """
    h = h.detach().requires_grad_()
    weight = layer.weight.detach()
    squared_norms = layer.visible.sum_per_sample(weight * weight).view_as(layer.hidden_bias)
    squared_norms.requires_grad_()
    slopes = layer.hidden.backpropagate_gradient(h, torch.ones_like(h))
    jacobian_norm = (slopes * slopes * layer.broadcast_over_channels(squared_norms)).sum()
    penalty = jacobian_norm * penalty_weight / h.shape[layer.row_axis]
    h_gradient, norm_gradient = torch.autograd.grad(
        penalty, (h, squared_norms), materialize_grads=True
    )
    scales = norm_gradient.view(*weight.shape[: layer.row_axis + 1], *[1] * layer.visible.axes)
    return h_gradient, weight * (2 * scales)


class Autoencoder(Objective):
    """An autoencoder that reconstructs a sample from a corrupted copy (Vincent et al., 2010).

    Args:
        noise: Fraction of inputs that are replaced, or standard deviation of Gaussian noise.
        corruption: "masking" sets inputs to 0, "salt_and_pepper" sets them to the batch's minimum
            or maximum, and "gaussian" adds noise.
        criterion: "cross_entropy" or half the "squared_error". For Gaussian visible units the two
            are equivalent.
        contraction: Weight of the squared norm of the encoder's Jacobian (Rifai et al., 2011).
        sparsity: Target for the mean activation of each hidden unit.
        sparsity_cost: Weight of the sparsity penalty.
        **optimizer: Optimiser settings, as for every `Objective`.

    Example:
        >>> Autoencoder(noise=0.3, corruption="gaussian").noise
        0.3
    """

    takes_members = True
    is_static = True

    @validate_arguments
    def __init__(
        self,
        *,
        noise: Fraction = 0.25,
        corruption: Corruption = "masking",
        criterion: Criterion = "cross_entropy",
        contraction: NonNegativeFloat = 0.0,
        sparsity: Fraction | None = None,
        sparsity_cost: PositiveFloat = 10.0,
        **optimizer: Any,
    ) -> None:
        super().__init__(**optimizer)
        self.noise = noise
        self.corruption = corruption
        self.criterion = criterion
        self.contraction = contraction
        self.sparsity = sparsity
        self.sparsity_cost = sparsity_cost

    @torch.no_grad()
    def compute_gradients(self, layer: Layer, v: Tensor, rng: RandomGenerator) -> Gradients:
        """Backpropagate manually, so that both uses of the tied weight need only one product."""
        batch_axis = layer.row_axis
        batch_size = v.shape[batch_axis]
        corrupted = ElementNoise(self.corruption, self.noise, batch_axis)(v, rng).inputs
        h = layer.encode(corrupted)
        reconstruction = layer.decode(h)

        v_delta = (reconstruction - v).div_(batch_size)
        if self.criterion == "squared_error":
            v_delta = layer.visible.backpropagate_gradient(reconstruction, v_delta)
        scaled_v_delta = v_delta if layer.down_gain == 1 else v_delta * layer.down_gain
        h_gradient = layer.up(scaled_v_delta, bias=False)
        if self.sparsity is not None:
            h_gradient += compute_sparsity_gradient(layer, h, self.sparsity, self.sparsity_cost)
        if self.contraction:
            contraction_h_gradient, contraction_weight_gradient = compute_contraction_gradients(
                layer, h, self.contraction
            )
            h_gradient += contraction_h_gradient
        h_delta = layer.hidden.backpropagate_gradient(h, h_gradient)

        visible_factors = torch.cat([corrupted, scaled_v_delta], batch_axis)
        hidden_factors = torch.cat([h_delta, h], batch_axis)
        weight_gradient = layer.correlate(visible_factors, hidden_factors)
        if self.contraction:
            weight_gradient.add_(contraction_weight_gradient)
        gradients: dict[Tensor, Tensor] = {
            layer.weight: weight_gradient,
            layer.hidden_bias: layer.compute_channel_sums(h_delta),
            layer.visible_bias: layer.compute_channel_sums(v_delta),
        }
        logged_count = min(MAX_LOGGED_SAMPLES, batch_size)
        errors = layer.visible.compute_squared_error(
            v.narrow(batch_axis, 0, logged_count),
            reconstruction.narrow(batch_axis, 0, logged_count),
        )
        return Gradients(errors.mean(-1), gradients)
