"""Snapshots of the mutable state that is reachable from a set of objects."""

import argparse
import collections
import copy
import random
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data

_MAX_CONTAINER_LENGTH = 10_000  # Longer containers are treated as data, and are not traversed.
_MAX_ARRAY_BYTES = 256 << 20  # The smallest arrays are saved first, since large ones are data.
_CONTAINER_TYPES = (dict, list, set, collections.deque)
_TRAVERSABLE_LIBRARY_TYPES = (
    *(data.Dataset, data.Sampler, data.DataLoader),
    *(SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList),
)
_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def iterate_reachable(
    roots: Iterable[Any], excluded_objects: Iterable[Any] = ()
) -> Iterator[tuple[Any, Any]]:
    """Yield `(key, object)` once for every object that is reachable from `roots`, depth first.

    `key` is the object's key, index or attribute name in its parent. `excluded_objects` are
    neither yielded nor traversed.
    """
    visited = {id(node): node for node in excluded_objects}
    stack: list[tuple[Any, Any]] = [(None, root) for root in reversed(list(roots))]
    while stack:
        key, node = stack.pop()
        if id(node) in visited:
            continue
        visited[id(node)] = node
        yield key, node
        if isinstance(node, (*_CONTAINER_TYPES, tuple)):
            if len(node) <= _MAX_CONTAINER_LENGTH:
                items = node.items() if isinstance(node, dict) else enumerate(node)
                stack += reversed(list(items))
        elif _is_traversable(type(node)) and hasattr(node, "__dict__"):  # type: ignore[arg-type]
            stack.append((key, vars(node)))


class Snapshot:
    """Saved attributes, container contents, arrays, gradients and RNG states.

    Args:
        roots: The objects whose reachable state is saved.
        excluded_objects: Objects that are neither traversed nor saved.
    """

    def __init__(self, roots: Iterable[Any], excluded_objects: Iterable[Any] = ()) -> None:
        nodes = [node for _, node in iterate_reachable(roots, excluded_objects)]
        self._restorers = [restorer for node in nodes if (restorer := _make_restorer(node))]
        remaining_bytes = _MAX_ARRAY_BYTES
        for array in sorted(filter(_is_dense_array, nodes), key=lambda array: array.nbytes):
            remaining_bytes -= array.nbytes
            if remaining_bytes >= 0:
                values = array.detach().clone() if isinstance(array, Tensor) else array.copy()
                self._restorers.append(partial(_restore_array, array, values))

    def restore(self) -> None:
        """Restore the saved state in place."""
        for restorer in self._restorers:
            restorer()


@cache
def _is_traversable(cls: type) -> bool:
    """Return whether the attributes of `cls` instances can be restored safely.

    Most library classes are excluded, because they may wrap a file, a thread or a connection.
    """
    if issubclass(cls, _TRAVERSABLE_LIBRARY_TYPES) or hasattr(cls, "load_state_dict"):
        return True
    if cls.__module__ in sys.builtin_module_names:
        return False
    source_path = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return not str(source_path).startswith(_LIBRARY_DIRECTORIES)


def _is_dense_array(node: Any) -> bool:
    if isinstance(node, Tensor):
        is_strided = type(node) in (Tensor, nn.Parameter) and node.layout == torch.strided
        return is_strided and not (node.is_meta or node.is_quantized or node.is_nested)
    return type(node) is np.ndarray and node.flags.writeable


def _make_restorer(node: Any) -> Callable[[], Any] | None:
    """Return a function that restores the current state of `node`, except for array values."""
    if isinstance(node, _CONTAINER_TYPES):
        return partial(_restore_container, node, _flatten_container(node))
    if isinstance(node, nn.Parameter):
        return partial(_restore_gradient, node, node.requires_grad, node.grad)
    if isinstance(node, nn.Module):  # A lazy module changes its class in its first forward pass.
        return partial(object.__setattr__, node, "__class__", type(node))
    if isinstance(node, torch.Generator | np.random.RandomState):
        return partial(node.set_state, node.get_state())
    if isinstance(node, np.random.Generator):
        state = copy.deepcopy(node.bit_generator.state)
        return partial(setattr, node.bit_generator, "state", state)
    if type(node) is random.Random:
        return partial(node.setstate, node.getstate())
    return None


def _flatten_container(container: Any) -> list[Any]:
    """Return the elements of `container`. For a dict, return the keys followed by the values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _restore_container(container: Any, elements: list[Any]) -> None:
    if list(map(id, _flatten_container(container))) == list(map(id, elements)):
        return
    container.clear()
    if isinstance(container, dict):
        key_count = len(elements) // 2
        for key, value in zip(elements[:key_count], elements[key_count:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(elements)
    else:
        container.extend(elements)


def _restore_array(array: Any, values: Any) -> None:
    if not isinstance(array, Tensor):
        np.copyto(array, values)
    elif (array.shape, array.dtype, array.device) != (values.shape, values.dtype, values.device):
        array.data = values
    elif not array.allclose(values, rtol=0, atol=0, equal_nan=True):
        array.data.copy_(values)


def _restore_gradient(parameter: Tensor, requires_grad: bool, gradient: Tensor | None) -> None:
    parameter.requires_grad = requires_grad
    parameter.grad = gradient
