"""Scaling of inputs to the range of the visible units. No other module scales inputs."""

import warnings
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel

from pretrain_lightning.data.rows import iterate_slices
from pretrain_lightning.errors import InputError, format_list
from pretrain_lightning.messages import Setting

VisibleUnitsName = Literal["auto", "sigmoid", "gaussian"]

OUTLIER_LIMIT = 10.0
"""Magnitude beyond which a scaled value is outside the training distribution."""

_MAX_SCALED_DISTANCE = 8  # Maximum distance of a training value from its column mean, in scales.
_HEAVY_TAIL_RATIO = 3  # A column is warped if its scale exceeds its robust std by this factor.
_MIN_INTENSITY_STD = 0.02  # A column in [0, 1] with a smaller robust std needs standardising.
_MIN_PIXEL_COUNT = 64
_MAX_SUBSET_VALUE_COUNT = 4_000_000


class Warp(NamedTuple):
    """Transform `asinh((x − centre) / width)`: linear near `centre`, logarithmic beyond."""

    column: int
    centre: float
    width: float


class Scaling(BaseModel):
    """Transform `(warp(x) − offset) / scale`, clipped to `±limit`. NaN becomes 0.

    `offset` and `scale` have one value per column, or a single value for all columns.
    """

    units: Literal["sigmoid", "gaussian"]
    offset: list[float] = [0]
    scale: list[float] = [1]
    warps: list[Warp] = []
    limit: float = OUTLIER_LIMIT

    @classmethod
    def fit(
        cls,
        read_samples: Callable[[np.ndarray], np.ndarray],
        sample_count: int,
        width: int,
        units: VisibleUnitsName = "auto",
        *,
        shape: Sequence[int] = (),
        positions: int = 1,
        linear: bool = False,
    ) -> Scaling:
        """Fit Bernoulli scaling for pixels and values in [0, 1], and Gaussian scaling otherwise.

        Args:
            read_samples: Function from indices below `sample_count` to flattened samples.
            sample_count: The number of training samples.
            width: The number of values per sample.
            units: The type of visible units, or "auto" to infer it.
            shape: The shape of one sample, if it is from an array and so may be an image.
            positions: The number of consecutive columns per channel, which share one scaling.
            linear: Whether to disable warps, so that the scaling can be folded into a layer.
        """
        if not width:
            return cls(units="gaussian" if units == "gaussian" else "sigmoid")
        indices = np.arange(sample_count)
        max_subset_size = max(200, min(50_000, _MAX_SUBSET_VALUE_COUNT // width))
        step = -(-sample_count // max_subset_size)
        subset = read_samples(indices[::step])
        may_be_image = len(shape) > 1 or (len(shape) == 1 and width >= _MIN_PIXEL_COUNT)
        if units == "auto" and positions not in (1, width) and len(shape) > 2:
            units = "gaussian"  # Colour is encoded in small differences between channels.
        if units != "gaussian":
            chunk_ranges = [
                _compute_range(read_samples(indices[chunk]))
                for chunk in iterate_slices(sample_count, width)
            ]
            min_value = min(bounds[0] for bounds in chunk_ranges)
            max_value = max(bounds[1] for bounds in chunk_ranges)
            if units == "sigmoid" and min_value < 0:
                raise InputError(
                    t"{Setting('model.visible', 'sigmoid')} needs inputs of 0 or more, but the "
                    t"minimum is {min_value:g}.",
                    "Set it to gaussian.",
                )
            if units == "sigmoid" or (
                min_value >= 0 and _are_intensities(subset, max_value, may_be_image)
            ):
                return cls(units="sigmoid", scale=[max_value or 1])

        channels = subset.reshape(len(subset), -1, positions).swapaxes(0, 1)
        values = np.array(channels, np.float64).reshape(len(channels), -1)
        offset, scale = _compute_mean_and_scale(values)
        warps = []
        if not (linear or (may_be_image and _are_bytes(subset))):
            robust_std = _compute_robust_statistics(values)[1]
            for channel in np.flatnonzero(
                ~(scale <= _HEAVY_TAIL_RATIO * robust_std) & (robust_std > 0)
            ):
                warp, offset[channel], scale[channel] = _fit_warp(values[channel])
                warps += [
                    Warp(int(channel) * positions + position, *warp)
                    for position in range(positions)
                ]
        offsets, scales = (
            np.repeat(statistic, positions).tolist() for statistic in (offset, scale)
        )
        return cls(units="gaussian", offset=offsets, scale=scales, warps=warps)

    def transform(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            if self.units == "sigmoid":
                scaled = np.divide(values, self.scale[0], dtype=np.float32)
            else:  # float64 preserves small differences when the offset is large.
                scaled = np.array(values, np.float64)
                if self.warps:
                    columns, centres, widths = map(np.array, zip(*self.warps, strict=True))
                    scaled[:, columns] = np.arcsinh((scaled[:, columns] - centres) / widths)
                scaled -= self.offset
                scaled /= self.scale
        if values.dtype.kind == "f":
            scaled[np.isnan(scaled)] = 0
        return scaled.clip(-self.limit, self.limit, out=scaled).astype(np.float32, copy=False)

    def inverse_transform(self, scaled: np.ndarray) -> np.ndarray:
        values = scaled * np.array(self.scale) + self.offset
        for column, centre, width in self.warps:
            values[:, column] = centre + width * np.sinh(values[:, column])
        return values

    def pad_to_width(self, scaled_width: int, width: int) -> Scaling:
        """Return a scaling for `width` columns that is the identity beyond `scaled_width`."""
        offset = np.zeros(width)
        scale = np.ones(width)
        if scaled_width:
            offset[:scaled_width] = self.offset
            scale[:scaled_width] = self.scale
        return self.model_copy(update={"offset": offset.tolist(), "scale": scale.tolist()})

    @staticmethod
    def is_outlier(scaled: np.ndarray) -> np.ndarray:
        return np.abs(scaled) >= OUTLIER_LIMIT

    @staticmethod
    def warn_about_outliers(counts: Sequence[str]) -> None:
        """Warn if `counts`, the descriptions of where outliers occur, is not empty."""
        if counts:
            warnings.warn(
                f"Some values lie far outside the usual range of the training rows: "
                f"{format_list(counts)}. Check those rows before you trust their results.",
                stacklevel=1,
            )


def looks_like_pixels(samples: np.ndarray) -> bool:
    """Return whether the flattened `samples` are wide, and are bytes or values in [0, 1]."""
    min_value, max_value = _compute_range(samples[:1_000])
    return (
        samples.shape[1] >= _MIN_PIXEL_COUNT
        and min_value >= 0
        and _are_intensities(samples[:1_000], max_value, True)
    )


def _compute_range(values: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum of `values` and 0, ignoring NaN."""
    flat = values.ravel()
    return float(np.fmin.reduce(flat, initial=0)), float(np.fmax.reduce(flat, initial=0))


def _are_bytes(values: np.ndarray) -> bool:
    """Return whether all `values` are integers in [0, 255], regardless of their dtype."""
    return values.dtype == np.uint8 or bool((values == np.clip(values, 0, 255).round()).all())


def _are_intensities(subset: np.ndarray, max_value: float, may_be_image: bool) -> bool:
    if may_be_image:
        return max_value <= 1 or (max_value <= 255 and _are_bytes(subset))
    robust_std = (
        _compute_robust_statistics(subset.T.astype(np.float64))[-1] if max_value <= 1 else None
    )
    return (
        robust_std is not None and not ((robust_std > 0) & (robust_std < _MIN_INTENSITY_STD)).any()
    )


def _compute_mean_and_scale(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and scale along axis 1 of `values`, ignoring NaN.

    The scale has a lower bound, so that the small std of a rarely active input does not amplify it.
    """
    is_present = ~np.isnan(values)
    counts = np.maximum(1, is_present.sum(1))
    with np.errstate(over="ignore", invalid="ignore"):
        mean = np.where(is_present, values, 0).sum(1) / counts
        distance = np.where(is_present, np.abs(values - mean[:, None]), 0)
        std = np.sqrt(np.square(distance).sum(1) / counts)
        scale = np.maximum(std, distance.max(1) / _MAX_SCALED_DISTANCE)
    is_constant = ~(np.fmax.reduce(values, 1) > np.fmin.reduce(values, 1))
    return mean, np.where(is_constant, 1, scale)


def _sort_unique_values(values: np.ndarray) -> np.ndarray:
    """Return the sorted unique values along axis 1, padded with NaN."""
    sorted_values = np.sort(values, 1)
    sorted_values[:, 1:][sorted_values[:, 1:] == sorted_values[:, :-1]] = np.nan
    return np.sort(sorted_values, 1)


def _get_quantile(sorted_values: np.ndarray, probability: float) -> np.ndarray:
    last_indices = np.maximum(0, (~np.isnan(sorted_values)).sum(1) - 1)
    return sorted_values[
        np.arange(len(sorted_values)), np.ceil(probability * last_indices - 1e-9).astype(int)
    ]


def _compute_robust_statistics(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the median and the MAD-based std of the unique values along axis 1.

    Using unique values makes a sentinel count as one outlier, however often it occurs.
    """
    unique_values = _sort_unique_values(values)
    median = _get_quantile(unique_values, 0.5)
    absolute_deviations = np.sort(np.abs(unique_values - median[:, None]), 1)
    return median, 1.48 * _get_quantile(absolute_deviations, 0.5)


def _fit_warp(column: np.ndarray) -> tuple[tuple[float, float], float, float]:
    """Return the warp's (centre, width), and the offset and scale of the warped `column`."""
    unique_values = _sort_unique_values(column[None])
    first_percentile, first_decile, lower_quartile, median, upper_quartile = (
        float(_get_quantile(unique_values, probability)[0])
        for probability in (0.01, 0.1, 0.25, 0.5, 0.75)
    )
    centre = median
    width = float(_compute_robust_statistics(unique_values)[1][0])
    if (
        first_percentile < first_decile
        and upper_quartile - median > 2 * (median - lower_quartile) > median - first_percentile
    ):
        # The column is right-skewed, so use the logarithmic regime for its whole range.
        centre = first_percentile
        width = first_decile - first_percentile
    with np.errstate(over="ignore"):
        offset, scale = _compute_robust_statistics(np.arcsinh((unique_values - centre) / width))
    return (centre, width), float(offset[0]), float(scale[0])
