"""Execution in float32 of user code that enables autocast or casts to half precision."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pretrain_lightning._compat import disable_autocast, is_autocast_enabled, override_attributes
from pretrain_lightning.data.batches.pytree import map_leaves
from pretrain_lightning.tracing.isolation import get_training_dtype

_WRAPPED_METHOD_NAMES = ("forward", "training_step", "validation_step")


class Float32Mode(TorchFunctionMode):
    """Mode that disables autocast, and casts half-precision results to float32.

    Attributes:
        has_changed_dtype: Whether an operation ran under autocast or returned half precision.
    """

    def __init__(self) -> None:
        super().__init__()
        self.has_changed_dtype = False
        self._is_active = False

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_changed_dtype |= is_autocast_enabled()
        with disable_autocast():
            result = function(*args, **kwargs or {})
        return self._upcast_tensor((), result) if isinstance(result, Tensor) else result

    def wrap_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that calls `function` in this mode, with upcast arguments."""

        @wraps(function)
        def call_in_float32(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = map_leaves(self._upcast_tensor, (args, kwargs))
            if self._is_active:
                return function(*args, **kwargs)
            self._is_active = True
            try:
                with self:
                    return function(*args, **kwargs)
            finally:
                self._is_active = False

        return call_in_float32

    def wrap_methods(self, module: nn.Module) -> None:
        """Run `module` and its submodules in this mode. Valid only inside `isolate_module`.

        Each submodule is wrapped, because replays and activation checkpoints call it directly.
        """
        for submodule in module.modules():
            methods = {
                name: self.wrap_function(getattr(submodule, name))
                for name in _WRAPPED_METHOD_NAMES
                if hasattr(submodule, name)
            }
            override_attributes(submodule, methods)

    def _upcast_tensor(self, _: Any, tensor: Tensor) -> Tensor:
        if tensor.dtype == get_training_dtype(tensor):
            return tensor
        self.has_changed_dtype = True
        return tensor.float()
