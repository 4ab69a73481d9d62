import numpy as np
import pytest
import torch

from pretrain_lightning.data.array.source import ConcatenatedArrays
from pretrain_lightning.data.source import InputSpec
from pretrain_lightning.tracing.modality import infer_modality
from pretrain_lightning.transforms.modalities import ImageModality, SignalModality, TabularModality

rng = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("samples", "expected_class"),
    [
        (rng.integers(256, size=(40, 16, 16), dtype="u1"), ImageModality),
        (rng.normal(size=(40, 16, 16, 3)), ImageModality),
        (rng.normal(size=(40, 20, 30)), SignalModality),
        (rng.normal(size=(40, 3, 50)), SignalModality),
        (rng.normal(size=(40, 30)), TabularModality),
    ],
    ids=["grey", "colour", "spectrogram", "sensors", "features"],
)
def test_preprocessor_selects_modality_whose_views_preserve_sample_means(
    samples, expected_class, noise
):
    preprocessor = ConcatenatedArrays([samples]).fit_preprocessor(np.arange(40), InputSpec())
    modality = preprocessor.make_modality(preprocessor.input_shape)
    assert type(modality) is expected_class
    sample_means = torch.linspace(-3, 3, 40)[torch.randperm(40), None]
    x = sample_means + 0.1 * torch.randn(40, preprocessor.width)
    view, target = modality.fit(x).transform(x, noise)
    assert view.shape == x.shape
    assert (view != x).float().mean() > 0.2
    assert np.corrcoef(view.mean(1), x.mean(1))[0, 1] > 0.8
    zero_output_loss = modality.loss(torch.zeros(40, modality.output_count), target)
    assert zero_output_loss.item() == pytest.approx(1, abs=0.3)


def test_swap_noise_replaces_all_inputs_of_a_column_together(noise):
    x = torch.arange(200.0)[:, None].expand(200, 4)
    view = TabularModality([4], [0, 1, 1, 2]).transform(x, noise).inputs
    assert torch.equal(view[:, 1], view[:, 2])
    assert not torch.equal(view[:, 0], view[:, 1])


def test_infer_modality_requires_smooth_axes_for_signals_and_images():
    white_noise = torch.randn(50, 16, 16)
    signals = white_noise.cumsum(1)
    flat_images = signals.cumsum(2).flatten(1)
    assert type(infer_modality(white_noise, 0, None)) is TabularModality
    assert type(infer_modality(signals, 0, None)) is SignalModality
    assert type(infer_modality(flat_images, 0, None)) is ImageModality
