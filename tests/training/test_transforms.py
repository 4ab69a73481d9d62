"""Augmentation transforms of tables, text and images."""

import pytest
import torch

from pretrain_lightning.transforms.image import ShiftAndFlip
from pretrain_lightning.transforms.tabular import SwapNoise
from pretrain_lightning.transforms.text import TokenReplacement


def test_swap_noise_copies_the_masked_columns_from_the_previous_row(noise):
    rows = torch.arange(4_000.0).view(1_000, 4)
    column_indices = torch.tensor([0, 1, 1, 2])
    corrupted, mask = SwapNoise(0.3, (4,), column_indices, 3).swap_columns(rows, noise)
    is_swapped = mask[:, column_indices] > 0
    assert torch.equal(corrupted != rows, is_swapped)
    assert torch.equal(corrupted[is_swapped], rows.roll(1, 0)[is_swapped])
    assert mask.mean() == pytest.approx(0.3, abs=0.04)


def test_token_replacement_neither_replaces_nor_draws_padding(noise):
    tokens = torch.arange(1, 2_001).view(200, 10)
    tokens[:, 6:] = 0
    view = TokenReplacement(0.3, padding_id=0)(tokens, noise)
    assert torch.equal(view.inputs == 0, tokens == 0)
    assert torch.equal(view.target, tokens)
    assert (view.inputs != tokens)[:, :6].float().mean() == pytest.approx(0.3, abs=0.05)


@pytest.mark.parametrize(
    ("input_shape", "image_shape", "expected_axes"),
    [
        pytest.param((3, 8, 8), None, (2, 3), id="convolution on images"),
        pytest.param((3, 50), None, (2,), id="convolution on signals"),
        pytest.param((64,), (8, 8), (1, 2), id="dense on greyscale"),
        pytest.param((192,), (3, 8, 8), (2, 3), id="dense on channels first"),
        pytest.param((192,), (8, 8, 3), (1, 2), id="dense on channels last"),
    ],
)
def test_shift_applies_to_the_spatial_axes(input_shape, image_shape, expected_axes):
    assert ShiftAndFlip.from_input_shape(input_shape, image_shape, 1, False).axes == expected_axes
