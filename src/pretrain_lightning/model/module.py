"""A user-defined network, named by `model._target_`. Both functions import the user's code."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from pretrain_lightning.errors import InputError
from pretrain_lightning.files import fingerprint_value
from pretrain_lightning.messages import Setting
from pretrain_lightning.nn.user_module import UserModuleLayer


def build_module(config: Mapping[str, Any], input_shape: Sequence[int]) -> UserModuleLayer:
    """Instantiate the user's module and wrap it as a layer.

    Args:
        config: A Hydra `_target_` and its arguments.
        input_shape: The shape of one sample, without the batch dimension.
    """
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    setting = Setting("model._target_", config["_target_"])
    try:
        module = instantiate(dict(config), _convert_="all")
    except InstantiationException as error:
        raise InputError(f"{setting} failed: {error.__cause__}") from None
    if not isinstance(module, nn.Module):
        raise InputError(f"{setting} must return a torch.nn.Module.")
    try:
        return UserModuleLayer(module, input_shape)
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise InputError(
            f"{setting} must map float samples of shape {list(input_shape)} to one tensor of "
            f"features, but failed: {error}"
        ) from None


def fingerprint_module_source(target: str) -> str:
    """Hash the source file that defines `target`, so that editing the file creates a new run."""
    from hydra.utils import get_object

    try:
        source = inspect.getsource(inspect.getmodule(get_object(target)))  # type: ignore[arg-type]
    except (ImportError, ValueError) as error:
        raise InputError(
            t"{Setting('model._target_')} cannot be imported: {error.__cause__ or error}"
        ) from None
    except OSError, TypeError:  # A notebook has no source file.
        source = ""
    return fingerprint_value(source)[:10]
