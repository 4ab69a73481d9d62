"""Pretrained weights are finite and well scaled, for any scale of the inputs."""

import copy

import pytest
import torch
from torch import nn

from pretrain_lightning import DivergenceError, InputError, pretrain
from pretrain_lightning.tracing.isolation import check_weights_finite
from pretrain_lightning.tracing.tied import _limit_amplification


def make_inputs():
    return torch.randn(200, 3) @ torch.randn(3, 8) + 0.3 * torch.randn(200, 8)


@pytest.mark.parametrize(
    ("mean", "std", "bias"),
    [(0, 5e-33, True), (0, 5e-33, False), (0, 1e-6, True), (0, 3e-4, True), (300, 1e-3, True)],
    ids=["std 5e-33", "std 5e-33 without bias", "std 1e-6", "std 3e-4", "large mean"],
)
def test_an_almost_constant_feature_leaves_weights_finite_in_float16(mean, std, bias):
    inputs = make_inputs()
    inputs[:, 0] = mean + std * torch.randn(200)
    encoder = nn.Sequential(nn.Linear(8, 8, bias=bias), nn.Tanh())
    assert pretrain(encoder, inputs, "ds", epochs=1, progress=False)
    assert all(parameter.half().isfinite().all() for parameter in encoder.parameters())
    assert encoder.half()(inputs.half()).std(0).mean() > 0.05


def test_features_are_invariant_to_input_scale():
    inputs = make_inputs()
    encoder = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    small_encoder = copy.deepcopy(encoder)
    small_encoder[0].weight.data *= 2**20
    for module, samples in ((encoder, inputs), (small_encoder, inputs / 2**20)):
        pretrain(module, samples, "ds", layers="", epochs=1, progress=False)
    torch.testing.assert_close(small_encoder(inputs / 2**20), encoder(inputs))


def test_amplification_is_bounded_and_typical_scales_are_unchanged():
    scale = torch.cat([torch.zeros(1), torch.logspace(-44, 6, 500)])
    for mean in (0, 1, -1e3, 1e9):
        offset = torch.full_like(scale, mean)
        limited_scale = _limit_amplification(scale, offset, 1)
        assert (max(1, abs(mean)) / limited_scale).max() <= 4097
        unlimited_mask = scale > 1e-3 * max(1, abs(mean))
        assert torch.equal(limited_scale[unlimited_mask], scale[unlimited_mask])


def test_weights_that_overflow_their_dtype_are_rejected():
    module = nn.Linear(2, 2)
    module.register_buffer("mask", torch.tensor([0, -torch.inf]))
    weights = {"weight": torch.full((2, 2), 1e5), "mask": module.mask}
    check_weights_finite(module, weights)
    with pytest.raises(DivergenceError, match=r"weight is not finite in torch\.float16"):
        check_weights_finite(module, weights, torch.float16)
    with pytest.raises(DivergenceError, match="float16"):
        check_weights_finite(module.half(), weights)


@pytest.mark.parametrize(
    ("scale", "offset"),
    [(1e3, 0), (1e12, 0), (1, 1e3)],
    ids=["scale 1e3", "scale 1e12", "offset 1e3"],
)
def test_joint_step_is_independent_of_the_units_of_large_inputs(scale, offset):
    inputs = make_inputs() * scale + offset
    encoder = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU())
    records = pretrain(encoder, inputs, "ds", epochs=1, progress=False)
    assert records[-1].name.startswith("stack/")
    preactivations = encoder[0](inputs)
    assert preactivations.abs().mean() < 2
    assert preactivations.std(0).mean() > 0.1


def test_error_for_constant_inputs_names_the_cause():
    encoder = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU())
    with pytest.raises(InputError, match="constant"):
        pretrain(encoder, torch.full((64, 8), 0.5), "ds", epochs=1, progress=False)


@pytest.mark.parametrize(
    "normalise_weight",
    [lambda layer: layer, nn.utils.parametrizations.weight_norm],
    ids=["standard weight", "weight norm"],
)
def test_large_inputs_of_a_convolution_are_scaled_and_leave_no_hook(normalise_weight):
    inputs = 1e6 * torch.rand(64, 2, 8, 8)
    convolution = normalise_weight(nn.Conv2d(2, 4, 3, padding=1))
    encoder = nn.Sequential(convolution, nn.ReLU(), nn.Flatten(), nn.Linear(256, 8), nn.ReLU())
    assert pretrain(encoder, inputs, "ds", epochs=1, progress=False)
    assert 0.01 < convolution(inputs).abs().mean() < 5
    assert not convolution._forward_pre_hooks
