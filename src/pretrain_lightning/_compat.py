"""Every use of a private API of a dependency, and every patch. Check it against each new release.

Dependencies are imported inside the functions, because the command imports this module at start-up.
"""

import argparse
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

_MAX_TIMEOUT_SECONDS = 2_000_000  # poll() takes its timeout in milliseconds, as a 32-bit integer.


def get_tensor_registries(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the mutable mappings that hold the direct parameters and buffers of `module`."""
    return module._parameters, module._buffers


def find_leaf_parameters(output: Tensor) -> set[Tensor]:
    """Return the leaves of the autograd graph of `output`, which receive a gradient from it."""
    visited_nodes = set()
    stack = [output.grad_fn]
    while stack:
        node = stack.pop()
        if node and node not in visited_nodes:
            visited_nodes.add(node)
            stack += [input_node for input_node, _ in node.next_functions]
    return {node.variable for node in visited_nodes if hasattr(node, "variable")}


def is_autocast_enabled() -> bool:
    """Return whether autocast is enabled for any device type."""
    import torch

    return torch._C._is_any_autocast_enabled()


def disable_autocast() -> AbstractContextManager[Any]:
    """Return a context that disables autocast for all device types."""
    import torch

    return torch._C._DisableAutocast()


@contextmanager
def replace_reentrant_checkpoints() -> Iterator[None]:
    """Run `checkpoint(use_reentrant=True)` as the non-reentrant variant inside the context.

    The reentrant variant hides its parameters from the autograd graph, and fails in
    `autograd.grad` and in `backward(inputs=...)`. Both variants give the same gradients.
    """
    from unittest.mock import patch

    from torch.utils.checkpoint import CheckpointFunction, checkpoint

    def apply_checkpoint(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        return checkpoint(
            function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state
        )

    with patch.object(CheckpointFunction, "apply", staticmethod(apply_checkpoint)):
        yield


def get_uncompiled_methods(module: nn.Module) -> dict[str, Any]:
    """Return the attribute values that undo `torch.compile`, which hides calls from tracing."""
    attributes: dict[str, Any] = {}
    for name in ("forward", "training_step", "validation_step"):
        if original := getattr(vars(module).get(name), "_torchdynamo_orig_callable", None):
            attributes[name] = original
    if vars(module).get("_compiled_call_impl"):
        attributes["_compiled_call_impl"] = None
    return attributes


def has_only_weight_norm(module: Any) -> bool:
    """Return whether every parametrisation of the parametrised `module` is a weight norm."""
    class_names = {
        type(parametrisation).__name__
        for parametrisations in module.parametrizations.values()
        for parametrisation in parametrisations
    }
    return class_names == {"_WeightNorm"}


def apply_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `x @ weight.T + bias` from oneDNN's kernel for strided tensors, without autograd."""
    import torch

    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def override_attributes(instance: object, attributes: Mapping[str, Any]) -> None:
    """Set `attributes` on `instance` without calling its `__setattr__`.

    A DataLoader rejects a new sampler there, and a module would register submodules.
    """
    vars(instance).update(attributes)


def unwrap_distributed_sampler(sampler: Any) -> Any:
    """Return the user's sampler if Lightning has wrapped it for DDP, and otherwise `sampler`."""
    is_wrapper = type(sampler).__name__ == "DistributedSamplerWrapper"
    return sampler.dataset._sampler if is_wrapper else sampler


def get_fit_validation_loaders(trainer: Any) -> Any:
    """Return the fit's validation loaders, also if Lightning has not requested them yet.

    `trainer.val_dataloaders` may instead return the loaders of an earlier `validate` call.
    """
    loop = trainer.fit_loop.epoch_loop.val_loop
    loaders = loop._combined_loader
    return loop._data_source.dataloader() if loaders is None else loaders


def get_combined_loader_mode(loader: Any) -> Any:
    """Return the `mode` argument of a CombinedLoader."""
    return loader._mode


def set_reported_dtype(module: nn.Module, dtype: torch.dtype) -> None:
    """Set the value of `LightningModule.dtype` without casting any tensor."""
    vars(module)["_dtype"] = dtype


def overrides_data_hook(owner: object, hook_name: str) -> bool:
    """Return whether `owner` has a method `hook_name` other than Lightning's default."""
    method = getattr(owner, hook_name, None)
    return method is not None and not method.__qualname__.startswith("DataHooks.")


@contextmanager
def patch_argparse_help() -> Iterator[None]:
    """Convert each `help=` to str. Hydra 1.3 passes a lazy object, which Python 3.14 rejects."""
    original_add_argument = argparse.ArgumentParser.add_argument

    def add_argument(parser: argparse.ArgumentParser, *names: str, **options: Any) -> Any:
        if options.get("help"):
            options["help"] = str(options["help"])
        return original_add_argument(parser, *names, **options)

    argparse.ArgumentParser.add_argument = add_argument  # type: ignore[assignment]
    try:
        yield
    finally:
        del argparse.ArgumentParser.add_argument  # The original method is inherited.


@contextmanager
def clamp_hub_timeouts() -> Iterator[None]:
    """Limit the Hub client's timeouts to `_MAX_TIMEOUT_SECONDS`, and restore them on exit.

    With a larger timeout, each new connection raises OverflowError. The client gives its
    environment variables precedence over its arguments, so no argument can lower them.
    """
    from huggingface_hub import constants

    names = "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"
    timeouts = {name: getattr(constants, name) for name in names}
    try:
        for name, seconds in timeouts.items():
            setattr(constants, name, min(seconds, _MAX_TIMEOUT_SECONDS))
        yield
    finally:
        for name, seconds in timeouts.items():
            setattr(constants, name, seconds)


def patch_warning_format() -> None:
    """Print each warning of this process as `Note: MESSAGE`, without its file and line."""
    warnings.formatwarning = lambda message, *_, **__: f"Note: {message}\n"
