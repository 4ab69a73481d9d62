"""Selection of the inputs and the target from the fields of a batch."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pretrain_lightning.data.batches.pytree import KeyPath, find_leaves, map_leaves
from pretrain_lightning.errors import InputError, format_list

ARRAY_TYPES = Tensor | np.ndarray
FieldKey = int | str

_INPUT_NAMES = (
    "x",
    "input",
    "inputs",
    "image",
    "images",
    "img",
    "features",
    "pixel_values",
    "data",
)
_TARGET_NAMES = ("y", "target", "targets", "label", "labels")


def to_tensor(array: Tensor | np.ndarray) -> Tensor:
    """Return a tensor unchanged, and copy a NumPy array, which may be read-only."""
    return array if isinstance(array, Tensor) else torch.tensor(array)


def convert_arrays(batch: Any) -> Any:
    """Return `batch` with every NumPy array converted to a tensor."""
    return map_leaves(lambda _, array: to_tensor(array), batch, np.ndarray)


def collect_tensors(batch: Any) -> dict[KeyPath, Tensor]:
    """Return every tensor and NumPy array in `batch` as a tensor, by its path."""
    return {path: to_tensor(array) for path, array in find_leaves(batch, ARRAY_TYPES).items()}


def _resolve_input_key(batch: Any, key: FieldKey | None) -> FieldKey | None:
    """Validate or infer the key of the input in `batch`. Return None if `batch` is the input."""
    if isinstance(batch, Mapping):
        input_keys = [name for name in batch if str(name).lower() in _INPUT_NAMES]
        non_target_keys = [name for name in batch if str(name).lower() not in _TARGET_NAMES]
        candidates = [key] if key is not None else input_keys or non_target_keys
        if len(candidates) != 1 or candidates[0] not in batch:
            raise InputError(
                f"Batches have the keys {format_list(batch)}. Select one with input='key'."
            )
        return candidates[0]
    if isinstance(batch, tuple | list):
        if key is not None and key not in range(len(batch)):
            raise InputError(
                f"input={key!r} is not a valid index: batches are sequences of length {len(batch)}."
            )
        return key or 0
    return None


def select_input(batch: Any, key: FieldKey | None) -> Tensor:
    """Return the input tensor of `batch`. If `key` is None, infer it from the batch's structure."""
    key = _resolve_input_key(batch, key)
    field = batch if key is None else batch[key]
    if not isinstance(field, ARRAY_TYPES):
        raise InputError(
            f"The input in a batch is a {type(field).__name__}, not a tensor. "
            "Select it with input=: an index, a key, or a function of the batch."
        )
    return to_tensor(field)


def select_target(batch: Any) -> Tensor | None:
    """Return the field with a target's name, or the second element of a sequence, or None."""
    if isinstance(batch, Mapping):
        return next((batch[name] for name in batch if str(name).lower() in _TARGET_NAMES), None)
    return batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None


def get_argument_names(encoder: nn.Module) -> list[str]:
    """Return the names of the required positional-or-keyword parameters of `encoder.forward`."""
    return [
        name
        for name, parameter in inspect.signature(encoder.forward).parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind == parameter.POSITIONAL_OR_KEYWORD
    ]


def select_arguments(
    module: nn.Module, batch: Any, selector: FieldKey | Callable[[Any], Any] | None
) -> Sequence[Tensor]:
    """Return the positional arguments of `module.forward`, given the user's `input=selector`."""
    if callable(selector):
        arguments = selector(batch)
        return arguments if isinstance(arguments, tuple | list) else [arguments]
    names = get_argument_names(module)
    if selector is None and len(names) > 1:
        if isinstance(batch, Mapping):
            return [batch[name] for name in names]
        if isinstance(batch, tuple | list):
            return batch[: len(names)]
    return [select_input(batch, selector)]
