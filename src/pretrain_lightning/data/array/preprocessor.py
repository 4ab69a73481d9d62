"""Validation of array samples, and their conversion to and from network inputs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from pretrain_lightning.data.array.files import is_array_file, load_array
from pretrain_lightning.data.dialect import Dialect
from pretrain_lightning.data.rows import get_chunk_size, iterate_slices
from pretrain_lightning.data.scaling import Scaling
from pretrain_lightning.data.source import (
    InputBlock,
    Preprocessor,
)
from pretrain_lightning.errors import InputError
from pretrain_lightning.transforms.modalities import (
    ImageModality,
    Modality,
    SignalModality,
    TabularModality,
)
from pretrain_lightning.transforms.signal import MIN_SPATIAL_LENGTH


class KeyedPreprocessor(Preprocessor):
    """Preprocessor whose samples may be stored with their targets in an .npz file."""

    key: str | None = None
    target_key: str | None = None

    def read_file_labels(self, path: Path) -> np.ndarray | None:
        if self.target_key and path.suffix.lower() == ".npz":
            with suppress(InputError):  # The file may have no target array.
                return load_array(path, self.target_key)
        return None

    def load_inputs(self, samples: Any) -> Any:
        """Load the inputs if `samples` is the path of an array file, else return `samples`."""
        is_file = isinstance(samples, Path) and is_array_file(samples)
        return load_array(samples, self.key, excluded_key=self.target_key) if is_file else samples


class ArrayPreprocessor(KeyedPreprocessor):
    kind: Literal["array"] = "array"
    shape: list[int]
    """Shape of one sample."""
    scaling: Scaling
    moves_channels: bool = False
    """Whether samples are channels-last, and are transposed to channels-first."""

    @property
    def units(self) -> str:
        return self.scaling.units

    @property
    def input_shape(self) -> list[int]:
        return [self.shape[-1], *self.shape[:-1]] if self.moves_channels else self.shape

    def get_input_scaling(self) -> Scaling:
        return self.scaling.pad_to_width(self.width, self.width)

    def describe_inputs(self) -> str:
        return "values in the data's own units"

    def make_modality(self, shape: Sequence[int]) -> Modality:
        """Select images for 2D intensities or colours, signals for other long axes, else tables."""
        sides = sorted(shape)[-2:]
        has_colours = len(shape) == 3 and min(shape) == 3
        if len(shape) in (2, 3) and sides[0] >= 8 and (self.units == "sigmoid" or has_colours):
            return ImageModality(shape)
        if len(shape) > 1 and sides[-1] >= MIN_SPATIAL_LENGTH:
            return SignalModality(shape)
        return TabularModality(shape)

    def encode(self, samples: np.ndarray) -> np.ndarray:
        return self.scaling.transform(self.flatten_samples(samples))

    def flatten_samples(self, samples: np.ndarray) -> np.ndarray:
        if self.moves_channels:
            samples = np.moveaxis(samples.reshape(len(samples), *self.shape), -1, 1)
        return samples.reshape(len(samples), self.width)

    def decode(self, inputs: np.ndarray) -> np.ndarray:
        samples = self.scaling.inverse_transform(inputs).reshape(len(inputs), *self.input_shape)
        return np.moveaxis(samples, 1, -1) if self.moves_channels else samples

    def read_blocks(self, samples: Any, dialect: Dialect) -> Iterator[InputBlock]:
        if isinstance(samples := self.load_inputs(samples), Path):
            raise InputError(f"This model was trained on arrays. Save {samples} as .npy or .npz.")
        array = validate_inputs(np.asarray(samples), "The input")
        self._check_shape(array)
        self._check_range(array[: get_chunk_size(self.width)])
        index = samples.index if isinstance(samples, pd.DataFrame) else pd.RangeIndex(len(array))
        outlier_count = 0
        for chunk in iterate_slices(len(array), self.width):
            inputs = self.encode(array[chunk])
            extrema = np.array([inputs.min(initial=0), inputs.max(initial=0)])
            if self.scaling.is_outlier(extrema).any():
                outlier_count += self.scaling.is_outlier(inputs).any(1).sum()
            empty_mask = np.isnan(array[chunk]).all(tuple(range(1, array.ndim)))
            yield InputBlock(inputs, index[chunk], empty_mask=empty_mask)
        self.scaling.warn_about_outliers([f"in {outlier_count:,} rows"] if outlier_count else [])

    def _check_shape(self, array: np.ndarray) -> None:
        actual_shape = [size for size in array.shape[1:] if size != 1]
        expected_shape = [size for size in self.shape if size != 1]
        is_flat = min(len(actual_shape), len(expected_shape)) <= 1
        if math.prod(actual_shape) != self.width or not (is_flat or actual_shape == expected_shape):
            raise InputError(
                f"The input has shape {array.shape}, and the model takes (rows, "
                f"{', '.join(map(str, self.shape))}). Reshape the input."
            )

    def _check_range(self, sample: np.ndarray) -> None:
        """Raise InputError if `sample` is in [0, 1] but training used [0, 255], or vice versa."""
        if self.scaling.units != "sigmoid" or not sample.size:
            return
        max_value = np.nanmax(sample)
        train_max_value = self.scaling.scale[0]
        is_scaled_down = train_max_value > 1 >= max_value
        is_scaled_up = train_max_value <= 1 < max_value and self.width >= 64
        if not (is_scaled_down or is_scaled_up):
            return
        is_integer = (np.nan_to_num(sample.astype(float)) % 1 == 0).all()
        if is_scaled_up == is_integer:
            raise InputError(
                f"The input has the maximum {max_value:g}, but the training data had the maximum "
                f"{train_max_value:g}. Scale the input like the training data."
            )


def validate_inputs(array: np.ndarray, name: str) -> np.ndarray:
    """Return `array`. Raise InputError, with `name`, if it is not real or has an infinity."""
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise InputError(f"{name} must be an array of real numbers, not {array.dtype}.")
    if array.dtype.kind != "f":
        return array
    for chunk in iterate_slices(len(array), math.prod(array.shape[1:])):
        is_infinite = np.isinf(array[chunk])
        if is_infinite.any():
            sample_index = chunk.start + np.argwhere(is_infinite)[0, 0]
            raise InputError(
                f"{name} is infinite at index {sample_index}. Use NaN for a missing value."
            )
    return array
