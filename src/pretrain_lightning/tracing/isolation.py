"""Isolation of a user's module from the side effects of pretraining, and transfer of weights."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pretrain_lightning._compat import (
    get_tensor_registries,
    get_uncompiled_methods,
    override_attributes,
    replace_reentrant_checkpoints,
)
from pretrain_lightning.errors import DivergenceError
from pretrain_lightning.nn.sampling import ForkedRng
from pretrain_lightning.tracing.snapshot import Snapshot

Weights = dict[str, Tensor]
"""Values for a subset of a module's parameters and buffers, by name."""

_RNG_STREAM = "guest"  # An input of the seed derivation: changing it changes all seeded results.


@contextmanager
def isolate_module(
    module: nn.Module,
    seed: int,
    device: torch.device,
    extra_objects: Iterable[Any] = (),
    excluded_objects: Iterable[Any] = (),
) -> Iterator[None]:
    """Swap the parameters and buffers of `module` for copies on `device`, in float32 or wider.

    The original tensors keep their values, and optimisers and DDP keep their references to them.
    On exit, restore `module`, `extra_objects` and the global RNG state, bit for bit.

    Args:
        module: The user's module.
        seed: The seed of the global generators inside the context.
        device: The device of the copies.
        extra_objects: Additional objects to restore.
        excluded_objects: Objects that are neither traversed nor restored.
    """
    with ExitStack() as exit_stack:
        exit_stack.enter_context(torch.inference_mode(False))
        exit_stack.callback(Snapshot([module, *extra_objects], excluded_objects).restore)
        exit_stack.enter_context(ForkedRng(seed, _RNG_STREAM, device=device))
        exit_stack.enter_context(torch.enable_grad())
        exit_stack.enter_context(replace_reentrant_checkpoints())
        copies = {
            tensor: _copy_for_training(tensor, device)
            for tensor in get_named_tensors(module).values()
        }
        for submodule in module.modules():
            override_attributes(submodule, _get_method_overrides(submodule))
            for registry in get_tensor_registries(submodule):
                for name, tensor in registry.items():
                    if tensor in copies:
                        exit_stack.callback(registry.__setitem__, name, tensor)
                        registry[name] = copies[tensor]
        yield


def get_named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def copy_weights(module: nn.Module, tensors: Collection[Tensor]) -> Weights:
    """Return CPU copies of `tensors`, keyed by their names in `module`."""
    return {
        name: tensor.detach().to("cpu", copy=True)
        for name, tensor in get_named_tensors(module).items()
        if tensor in tensors
    }


def check_weights_finite(
    module: nn.Module, weights: Mapping[str, Tensor], autocast_dtype: torch.dtype | None = None
) -> None:
    """Raise DivergenceError if loading `weights` would make a finite value of `module` non-finite.

    Values are tested in the dtype of their tensor, and parameters also in `autocast_dtype`.
    """
    tensors = get_named_tensors(module)
    for name, values in weights.items():
        tensor = tensors[name]
        if not values.is_floating_point() or values.layout != torch.strided:
            continue
        dtypes = [tensor.dtype]
        if autocast_dtype and isinstance(tensor, nn.Parameter):
            dtypes.append(autocast_dtype)
        for dtype in dtypes:
            is_invalid = ~values.to(dtype).isfinite()
            if is_invalid.any() and not nn.parameter.is_lazy(tensor):
                # Values that are already non-finite, as in an attention mask, are valid.
                is_invalid &= tensor.detach().to(values.device, dtype).isfinite()
            if is_invalid.any():
                raise DivergenceError(
                    f"The pretrained {name} is not finite in {dtype}, so no weight was changed. "
                    "Standardise the inputs, or lower the step's lr."
                )


@torch.no_grad()
def load_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Copy `weights` into `module` in place, because optimisers reference its tensors."""
    tensors: dict[str, Any] = get_named_tensors(module)
    for name, values in weights.items():
        if nn.parameter.is_lazy(tensors[name]):
            tensors[name].materialize(values.shape)
        tensors[name].copy_(values)


@contextmanager
def freeze_all_except(module: nn.Module, parameters: Collection[Tensor]) -> Iterator[None]:
    """Disable gradient computation for the parameters of `module` that are not in `parameters`."""
    trainable_parameters = set(parameters)
    frozen_parameters = [
        parameter
        for parameter in module.parameters()
        if parameter.requires_grad and parameter not in trainable_parameters
    ]
    try:
        for parameter in frozen_parameters:
            parameter.requires_grad = False
        yield
    finally:
        for parameter in frozen_parameters:
            parameter.requires_grad = True


@contextmanager
def evaluation_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Set `modules` to evaluation mode inside the context, without recursing into children."""
    attribute_dicts = [vars(module) for module in modules if module.training]
    try:
        for attributes in attribute_dicts:
            attributes["training"] = False
        yield
    finally:
        for attributes in attribute_dicts:
            attributes["training"] = True


def get_training_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype of `tensor`, or float32 for half precision, which loses small updates."""
    return torch.float32 if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.dtype


def _copy_for_training(tensor: Any, device: torch.device) -> Tensor:
    dtype = get_training_dtype(tensor)
    if nn.parameter.is_lazy(tensor):
        lazy_class: Any = type(tensor)
        return lazy_class(tensor.requires_grad, device, dtype)
    if not isinstance(tensor, nn.Parameter):
        return tensor.detach().to(device, dtype, copy=True)
    parameter = copy.deepcopy(tensor)
    parameter.data = parameter.data.to(device, dtype)
    return parameter


def _get_method_overrides(module: nn.Module) -> dict[str, Any]:
    """Return uncompiled methods, and a local `forward` for SyncBatchNorm, which would block."""
    methods = get_uncompiled_methods(module)
    if isinstance(module, nn.SyncBatchNorm):
        methods["forward"] = partial(nn.BatchNorm1d.forward, module)
    return methods
