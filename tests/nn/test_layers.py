import itertools

import pytest
import torch
from network_helpers import (
    LAYERS,
    compute_joint_log_weights,
    enumerate_states,
    make_inputs,
    make_layer,
    make_sklearn_rbm,
    make_stack,
)
from torch.nn import functional

from pretrain_lightning import InputError, Stack
from pretrain_lightning.nn import matmul, members
from pretrain_lightning.nn.architecture import LayerSpec, build_layers
from pretrain_lightning.nn.network import (
    compute_expected_activation,
    compute_pre_activation_moments,
)
from pretrain_lightning.transforms.image import shift_and_flip


@pytest.mark.parametrize("layer_name", LAYERS)
def test_down_and_correlate_match_gradients_of_up(layer_name):
    layer = make_layer(layer_name)
    v = make_inputs(layer).requires_grad_()
    h = torch.randn(len(v), *layer.hidden_shape, dtype=torch.float64)
    v_gradient, weight_gradient = torch.autograd.grad(layer.up(v), (v, layer.weight), h)
    torch.testing.assert_close(layer.down(h) - layer.down(0 * h), v_gradient)
    torch.testing.assert_close(layer.correlate(v, h), weight_gradient)
    assert layer(v).shape[1:] == layer.output_shape


@torch.no_grad()
def test_free_energy_matches_sklearn_and_enumeration():
    stack = make_stack(5, 3)
    v = enumerate_states(5)
    free_energy = stack[0].free_energy(v)
    assert free_energy.numpy() == pytest.approx(make_sklearn_rbm(stack[0])._free_energy(v.numpy()))
    torch.testing.assert_close(free_energy, -compute_joint_log_weights(stack).logsumexp(1))


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ([{"kernel": 9}], "layer 1: A kernel of 9×9 does not fit an input of 8×8"),
        ([{"kernel": 8, "pool": 2}], "smaller than the pooling window"),
        ([{}, {"kernel": 3}], "layer 2: A convolution cannot follow a dense layer"),
        ([{"pool": 2}], "pool=2 require a kernel"),
    ],
    ids=["oversized kernel", "oversized pool", "convolution after dense", "pool without kernel"],
)
def test_build_layers_rejects_invalid_geometry(specs, message):
    with pytest.raises(InputError, match=message):
        build_layers([8, 8], "sigmoid", [LayerSpec(size=2, **spec) for spec in specs])


@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "relu"])
@torch.no_grad()
def test_scale_for_backprop_preserves_activation_std_over_three_layers(activation):
    stack = Stack.dense([300] * 4, activation).scale_for_backprop()
    x = torch.rand(500, 300)
    assert stack(x).std(0).mean() > 0.3 * stack(x, 1).std(0).mean()


def test_onednn_linear_matches_torch_output_and_gradients(monkeypatch):
    monkeypatch.setattr(matmul, "is_mkl_slow", torch.backends.mkldnn.is_available)
    operands = [torch.randn(shape, requires_grad=True) for shape in ((128, 200), (99, 200), (99,))]
    outputs = [function(*operands) for function in (matmul.linear, functional.linear)]
    actual, expected = ([y, *torch.autograd.grad(y.sin().sum(), operands)] for y in outputs)
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=1e-3)


def test_mixed_precision_keeps_weights_and_gradients_in_float32():
    weight = torch.nn.Parameter(torch.randn(300, 200))
    x = torch.randn(8, 200)
    initial_weight = weight.detach().clone()
    with matmul.MixedPrecision([weight], torch.bfloat16, x.device):
        output = matmul.linear(x, weight)
        output.sum().backward()
    assert output.dtype == torch.bfloat16
    assert torch.equal(weight, initial_weight)
    torch.testing.assert_close(weight.grad, x.sum(0).expand(300, 200), atol=0.1, rtol=0.02)


def test_auto_precision_selects_float32_if_bfloat16_is_emulated(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert matmul.select_compute_dtype("auto", torch.device("cpu"), 10**12) == torch.float32


def test_dropconnect_matches_explicit_masks():
    x = torch.rand(1, 200)
    weight = torch.randn(3, 200) / 5
    bias = torch.randn(3)
    pre_activations = (weight * (torch.rand(40_000, 3, 200) > 0.4) / 0.6) @ x[0] + bias
    mean, std = compute_pre_activation_moments(x, weight, bias, 0.4)
    torch.testing.assert_close(std[0], pre_activations.std(0), rtol=0.02, atol=0)
    activation = compute_expected_activation(torch.sigmoid, mean, std)[0]
    torch.testing.assert_close(activation, pre_activations.sigmoid().mean(0), atol=0.01, rtol=0)


def test_shift_and_flip_produces_every_offset_in_both_orientations(noise):
    images = torch.zeros(600, 1, 5, 9)
    images[:, 0, 2, 2] = 1
    coordinates = shift_and_flip(images, [2, 3], 1, True, noise).nonzero()[:, 2:]
    assert len(coordinates) == len(images)
    expected = set(itertools.product((1, 2, 3), (1, 2, 3, 5, 6, 7)))
    assert set(map(tuple, coordinates.tolist())) == expected


@pytest.mark.parametrize("use_numpy", [False, True], ids=["torch", "numpy"])
def test_multiply_members_matches_torch_independently_of_other_members(use_numpy, monkeypatch):
    monkeypatch.setattr(members, "is_mkl_slow", lambda: use_numpy)
    a = torch.randn(5, 31, 67, requires_grad=True)
    b = torch.randn(5, 13, 67, requires_grad=True)
    actual = members.multiply_members(a, b.mT)
    expected = a.double() @ b.double().mT
    torch.testing.assert_close(actual, expected.float())
    torch.testing.assert_close(
        torch.autograd.grad(actual.square().mean(), (a, b)),
        torch.autograd.grad(expected.square().mean(), (a, b)),
    )
    assert torch.equal(actual[3:4], members.multiply_members(a[3:4].clone(), b[3:4].clone().mT))
