"""Goodness-of-fit tests of a layer's parameters against the standard initialisers."""

import math

from scipy.special import chdtr
from torch import Tensor

_SIGNIFICANCE_LEVEL = 1e-3
_ROUNDING_FACTOR = 1.01  # Half precision may round a value beyond its bound.
_GAINS = (1, math.sqrt(2), 5 / 3)  # Those of `nn.init.calculate_gain` for linear, ReLU and tanh.
_FIXED_STDS = (0.01, 0.02, 0.05, 0.1, 1)


def is_plausible_initialisation(weight: Tensor, bias: Tensor | None, default_bound: float) -> bool:
    """Return whether a standard initialiser could have produced `weight` and `bias`.

    Args:
        weight: A weight of shape (outputs, inputs, *kernel).
        bias: Its bias, or None.
        default_bound: The bound of the uniform distribution that PyTorch uses for both.
    """
    weight = weight.detach().cpu().double()
    if weight.abs().max() <= _ROUNDING_FACTOR * default_bound:
        return True
    if bias is not None and bias.numel() > 1:
        # Training makes the values distinct. Initialisers use one constant, or one for each gate.
        if len(bias.detach().unique()) <= min(2, bias.numel() - 1):
            return True
        if not _is_default_bias(bias.detach(), default_bound):
            return False
    return len(weight.unique()) < weight.numel() / 4 or _has_standard_scale(weight)


def _is_default_bias(bias: Tensor, default_bound: float) -> bool:
    """Test the maximum magnitude against that of a uniform sample within `default_bound`."""
    relative_maximum = float(bias.abs().max()) / default_bound
    min_relative_maximum = (_SIGNIFICANCE_LEVEL / 10) ** (1 / bias.numel())
    return min_relative_maximum <= relative_maximum <= _ROUNDING_FACTOR


def _has_standard_scale(weight: Tensor) -> bool:
    """Test the sum of squares against Xavier, Kaiming, LeCun, orthogonal and fixed scales."""
    fan_in = weight.numel() / weight.shape[0]
    fan_out = weight.numel() / weight.shape[1]
    fans = (fan_in, fan_out, (fan_in + fan_out) / 2, max(fan_in, len(weight)))
    stds = [*_FIXED_STDS, *(gain / math.sqrt(fan) for gain in _GAINS for fan in fans)]
    sum_of_squares = float(weight.square().sum())
    return any(
        abs(chdtr(weight.numel(), sum_of_squares / std**2) - 0.5) < (1 - _SIGNIFICANCE_LEVEL) / 2
        for std in stds
    )
