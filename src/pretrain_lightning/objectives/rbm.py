"""The restricted Boltzmann machine, trained by contrastive divergence (Hinton, 2002)."""

from typing import Any, NamedTuple

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from pretrain_lightning.errors import validate_arguments
from pretrain_lightning.nn.layers import Layer
from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.nn.units import Bernoulli, Gaussian
from pretrain_lightning.objectives.base import (
    MAX_LOGGED_SAMPLES,
    Gradients,
    Objective,
    differentiate_loss,
)
from pretrain_lightning.objectives.optimizer import Fraction
from pretrain_lightning.objectives.sparsity import compute_sparsity_gradient

_CENTRE_MOMENTUM = 0.01  # Weight of each batch in the running means.


class LayerGradients(NamedTuple):
    """The gradients of the parameters of one tied layer."""

    weight: Tensor
    hidden_bias: Tensor
    visible_bias: Tensor


def run_gibbs(
    layer: Layer,
    pre_activation: Tensor,
    step_count: int,
    sample_visible: bool,
    rng: RandomGenerator,
) -> Tensor:
    """Return the visible units after `step_count` Gibbs steps from the hidden `pre_activation`.

    If `sample_visible` is False, visible units take their means.
    """
    for step in range(step_count):
        visible_pre_activation = layer.down(layer.hidden.sample(pre_activation, rng))
        if sample_visible:
            v = layer.visible.sample(visible_pre_activation, rng)
        else:
            v = layer.visible.mean(visible_pre_activation)
        if step < step_count - 1:
            pre_activation = layer.up(v)
    return v


def concatenate_phases(data: Tensor, model: Tensor, batch_axis: int) -> Tensor:
    """Return one batch whose sum is the mean of `model` minus the mean of `data`.

    The phases are scaled separately, since the chain count can differ from the batch size.
    """
    scaled_data = data * (-1 / data.shape[batch_axis])
    scaled_model = model * (1 / model.shape[batch_axis])
    return torch.cat([scaled_data, scaled_model], batch_axis)


def compute_contrastive_gradients(
    layer: Layer, v: Tensor, h: Tensor, v_model: Tensor, h_model: Tensor
) -> LayerGradients:
    """Return the gradients of the mean free energy of the data `v` minus that of `v_model`.

    `h` and `h_model` are the corresponding hidden activations.
    """
    batch_axis = layer.row_axis
    h_phases = concatenate_phases(h, h_model, batch_axis)
    return LayerGradients(
        layer.correlate(torch.cat([v, v_model], batch_axis), h_phases),
        layer.compute_channel_sums(h_phases),
        layer.compute_channel_sums(concatenate_phases(v, v_model, batch_axis)),
    )


def centre_gradients(
    layer: Layer, v_centre: Tensor, h_centre: Tensor, gradients: LayerGradients
) -> LayerGradients:
    """Convert `gradients` to the update of a model whose units are offset by per-channel centres.

    The result applies to the uncentred parameters of `layer`.
    """
    v_centre = v_centre.to(gradients.weight.dtype)
    h_centre = h_centre.to(gradients.weight.dtype)
    hidden_factors = torch.cat(torch.atleast_2d(gradients.hidden_bias, h_centre), -2)
    visible_factors = torch.cat(torch.atleast_2d(v_centre, gradients.visible_bias), -2)
    correction = hidden_factors.mT @ visible_factors
    kernel_axes = tuple(range(layer.row_axis + 2, 0))
    weight_gradient = gradients.weight - correction[(..., *[None] * len(kernel_axes))]
    channel_gradient = weight_gradient.sum(kernel_axes) if kernel_axes else weight_gradient
    return LayerGradients(
        weight_gradient,
        gradients.hidden_bias - v_centre @ channel_gradient.mT,
        gradients.visible_bias - h_centre @ channel_gradient,
    )


def update_running_mean(running_mean: Tensor | None, layer: Layer, x: Tensor) -> Tensor:
    """Return the moving average of the channel means, updated with the batch `x`."""
    batch_mean = layer.compute_channel_means(x).float()
    return batch_mean if running_mean is None else running_mean.lerp(batch_mean, _CENTRE_MOMENTUM)


def estimate_pseudo_likelihood(layer: Layer, v: Tensor, flip_indices: Tensor) -> Tensor:
    """Estimate `Σᵢ log p(vᵢ | v₋ᵢ)` per sample, by flipping the one unit at `flip_indices`."""
    flat_v = v.flatten(layer.row_axis + 1)
    index = flip_indices[..., None]
    flipped_v = flat_v.scatter(-1, index, 1 - flat_v.gather(-1, index)).view(v.shape)
    energy_difference = layer.free_energy(flipped_v) - layer.free_energy(v)
    return flat_v.shape[-1] * functional.logsigmoid(energy_difference)


class RBM(Objective):
    """Contrastive divergence: lowers the free energy of the data, and raises that of model samples.

    Args:
        k: Number of Gibbs steps per update.
        persistent: Whether the chains persist between batches (Tieleman, 2008), instead of
            restarting at the data. Requires `momentum=0`.
        sample_visible: Whether to sample the visible units too, as persistent chains always do.
        centred: Whether to subtract the mean activations in the gradient (Melchior et al., 2016).
        learn_variance: Whether to learn the variance of Gaussian visible units, and sample them.
        sparsity: Target for the mean activation of each hidden unit.
        sparsity_cost: Weight of the sparsity penalty.
        **optimizer: Optimiser settings, as for every `Objective`.

    Example:
        >>> RBM(k=5, lr=0.001).k
        5
    """

    takes_members = True

    @validate_arguments
    def __init__(
        self,
        *,
        k: PositiveInt = 1,
        persistent: bool = False,
        sample_visible: bool = False,
        centred: bool = False,
        learn_variance: bool = False,
        sparsity: Fraction | None = None,
        sparsity_cost: PositiveFloat = 10.0,
        **optimizer: Any,
    ) -> None:
        super().__init__(**optimizer)
        self.k = k
        self.persistent = persistent
        self.sample_visible = sample_visible
        self.centred = centred
        self.learn_variance = learn_variance
        self.sparsity = sparsity
        self.sparsity_cost = sparsity_cost
        self.is_static = not (persistent or centred)

    @torch.no_grad()
    def compute_gradients(self, layer: Layer, v: Tensor, rng: RandomGenerator) -> Gradients:
        v_model, by_parameter = self.run_contrastive_divergence(layer, v, rng)
        logged_count = min(MAX_LOGGED_SAMPLES, v.shape[layer.row_axis])
        v = v.narrow(layer.row_axis, 0, logged_count)
        if self.persistent:  # `v_model` is not a reconstruction of this batch.
            return Gradients(layer.compute_reconstruction_error(v).mean(-1), by_parameter)
        errors = layer.visible.compute_squared_error(
            v, v_model.narrow(layer.row_axis, 0, logged_count)
        )
        return Gradients(errors.mean(-1), by_parameter)

    @torch.no_grad()
    def run_contrastive_divergence(
        self, layer: Layer, v: Tensor, rng: RandomGenerator
    ) -> tuple[Tensor, dict[Tensor, Tensor]]:
        """Return the model's samples and the gradients for `v`. Update the chains and centres."""
        learns_variance = self.learn_variance and isinstance(layer.visible, Gaussian)
        sample_visible = self.sample_visible or self.persistent or learns_variance
        state = self.state
        pre_activation = layer.up(v)
        v_model = run_gibbs(layer, state.get("chains", pre_activation), self.k, sample_visible, rng)
        model_pre_activation = layer.up(v_model)
        if self.persistent:
            state["chains"] = model_pre_activation

        h = layer.hidden.mean(pre_activation)
        h_data = h
        if self.sparsity is not None:  # The penalty's gradient has the form of the positive phase.
            h_gradient = compute_sparsity_gradient(layer, h, self.sparsity, self.sparsity_cost)
            h_data = (
                h - layer.hidden.backpropagate_gradient(h, h_gradient) * v.shape[layer.row_axis]
            )
        h_model = layer.hidden.mean(model_pre_activation)
        gradients = compute_contrastive_gradients(layer, v, h_data, v_model, h_model)
        if self.centred:
            state["visible"] = update_running_mean(state.get("visible"), layer, v)
            state["hidden"] = update_running_mean(state.get("hidden"), layer, h)
            gradients = centre_gradients(layer, state["visible"], state["hidden"], gradients)
        by_parameter: dict[Tensor, Tensor] = {
            layer.weight: gradients.weight,
            layer.hidden_bias: gradients.hidden_bias,
            layer.visible_bias: gradients.visible_bias,
        }
        if learns_variance:
            with torch.enable_grad():
                data_energy = layer.visible.energy(v).mean(-1)
                energy_gap = data_energy - layer.visible.energy(v_model).mean(-1)
                by_parameter |= differentiate_loss(
                    energy_gap, layer.visible.parameters()
                ).by_parameter
        return v_model, by_parameter

    def compute_monitors(
        self, layer: Layer, train_batch: Tensor, validation_batch: Tensor, rng: RandomGenerator
    ) -> dict[str, Tensor]:
        validation_energy = layer.free_energy(validation_batch).mean(-1)
        energy_gap = validation_energy - layer.free_energy(train_batch).mean(-1)
        metrics = super().compute_monitors(layer, train_batch, validation_batch, rng)
        metrics["free_energy_gap"] = energy_gap
        if isinstance(layer.visible, Bernoulli):
            unit_count = validation_batch.shape[layer.row_axis + 1 :].numel()
            flip_indices = rng.integers(unit_count, validation_batch.shape[layer.row_axis])
            estimates = estimate_pseudo_likelihood(layer, validation_batch, flip_indices)
            metrics["pseudo_likelihood"] = estimates.mean(-1)
        return metrics
