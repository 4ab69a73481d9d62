"""Features of a public image checkpoint, for the normalised images of a user's network."""

import numpy as np
import torch
from torch import Tensor

from pretrain_lightning.data.batches.inputs import EncoderInputs
from pretrain_lightning.data.features.backbone import Backbone
from pretrain_lightning.data.features.checkpoint_spec import DEFAULT_IMAGE_BACKBONE
from pretrain_lightning.data.image.decoder import ImageDecoder
from pretrain_lightning.errors import InputError
from pretrain_lightning.tracing.encoder import TracedEncoder
from pretrain_lightning.transforms.modalities import ImageModality

_MAX_PIXEL_VALUE = 255


class Teacher:
    """Image backbone preceded by the inverse of the user's normalisation.

    The normalisation is assumed to be one affine map per channel.

    Args:
        name: A Hub name, a directory, or "auto" for the default image backbone.
        encoder: The student, whose sample batches determine the normalisation.
    """

    def __init__(self, name: str, encoder: TracedEncoder) -> None:
        modality = encoder.modalities[0]
        if len(encoder.modalities) > 1 or not isinstance(modality, ImageModality):
            raise InputError(
                "teacher= needs a network whose only input is a batch of images. For text, use "
                "the checkpoint as a submodule of your network, and remove teacher=."
            )
        self._modality = modality
        self._device = str(encoder.device)
        channel_values = [
            modality.to_channels_first(images).transpose(0, 1).flatten(1).nan_to_num()
            for (images,) in encoder.sample_batches
        ]
        channel_count = len(channel_values[0])
        if channel_count not in (1, 3):
            raise InputError(
                f"teacher= needs 1 or 3 channels, not {channel_count}. Remove teacher=."
            )
        self._black_level, self._white_level = _infer_pixel_range(torch.cat(channel_values, 1))
        name = DEFAULT_IMAGE_BACKBONE if name == "auto" else name
        self.backbone = Backbone.from_name(
            name, "pictures", "To train without a checkpoint, remove teacher="
        )

    def format_summary(self) -> str:
        return (
            f"teacher: {self.backbone.display_name}, with black level "
            f"{_format_levels(self._black_level)} and white level "
            f"{_format_levels(self._white_level)}"
        )

    def compute_features(self, inputs: EncoderInputs) -> Tensor:
        """Convert `inputs` to uint8 RGB, and return features of shape (samples, features)."""
        images = self._modality.to_channels_first(inputs[0].cpu()).movedim(1, -1).nan_to_num()
        level_range = self._white_level - self._black_level
        intensities = ((images - self._black_level) / level_range).clamp(0, 1)
        pixels = (_MAX_PIXEL_VALUE * intensities).round().to(torch.uint8).expand(-1, -1, -1, 3)
        arrays = list(np.ascontiguousarray(pixels.numpy()))
        return torch.from_numpy(
            self.backbone.compute_features(arrays, ImageDecoder(), self._device, store=True)
        )


def _format_levels(levels: Tensor) -> str:
    return ", ".join(f"{level:.3g}" for level in levels)


def _infer_pixel_range(channel_values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the black and white level per channel, from values of shape (channels, pixels).

    Outside the ranges [0, 1] and [0, 255], the sample is assumed to have black and white pixels.
    """
    minima, maxima = channel_values.aminmax(dim=1)
    for white_level in (1, _MAX_PIXEL_VALUE):
        if minima.min() >= 0 and white_level / 2 < maxima.max() <= white_level:
            return torch.zeros_like(minima), torch.full_like(minima, white_level)
    return minima, maxima.maximum(minima + 1e-6)
