"""Traversal of the nested containers (pytrees) of batches and call arguments."""

import copy
from collections.abc import Callable
from types import MappingProxyType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset

KeyPath = tuple[Any, ...]
"""The keys, indices and attribute names from the root to a leaf."""

_PRIMITIVE_TYPES = (Tensor, np.ndarray, str, bytes, int, float, slice, type(None))
_OPAQUE_TYPES = (*_PRIMITIVE_TYPES, type, ModuleType, nn.Module, Dataset)


def find_leaves(tree: Any, leaf_type: Any = Tensor) -> dict[KeyPath, Any]:
    """Return the instances of `leaf_type` in `tree` by path, in traversal order."""
    leaves: dict[KeyPath, Any] = {}
    map_leaves(leaves.setdefault, tree, leaf_type)
    return leaves


def map_leaves(function: Callable[[KeyPath, Any], Any], tree: Any, leaf_type: Any = Tensor) -> Any:
    """Return `tree` with every instance of `leaf_type` replaced by `function(path, leaf)`.

    Containers without a changed leaf are not copied.
    """
    # (original, mapped) by object ID, to handle shared references and cycles.
    memo: dict[int, tuple[Any, Any]] = {}

    def visit_node(node: Any, path: KeyPath) -> Any:
        if isinstance(node, leaf_type):
            return function(path, node)
        # Graph batches, as in PyTorch Geometric, are callable containers with `keys`.
        is_function = callable(node) and not hasattr(node, "keys")
        if isinstance(node, _OPAQUE_TYPES) or is_function:
            return node
        if id(node) not in memo:
            memo[id(node)] = (node, node)
            children = _get_children(node)
            mapped_children = {
                key: visit_node(child, (*path, key)) for key, child in children.items()
            }
            if any(mapped_children[key] is not children[key] for key in children):
                memo[id(node)] = (node, _rebuild_container(node, mapped_children))
        return memo[id(node)][1]

    return visit_node(tree, ())


def clone_tree(batch: Any) -> Any:
    """Clone the tensors of `batch`, so that in-place operations cannot modify the dataset."""
    return map_leaves(lambda _, tensor: tensor.clone(), batch)


def _get_children(node: Any) -> dict[Any, Any]:
    if isinstance(node, tuple | list):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if isinstance(node, dict | MappingProxyType):
        return dict(node)
    # Other mappings, dataclasses and graph batches store their children as attributes.
    slot_names = (name for cls in type(node).__mro__ for name in vars(cls).get("__slots__", ()))
    slot_values = {
        name: getattr(node, name)
        for name in slot_names
        if not name.startswith("__") and hasattr(node, name)
    }
    return {**getattr(node, "__dict__", {}), **slot_values}


def _rebuild_container(node: Any, children: dict[Any, Any]) -> Any:
    """Return a container of the same type as `node`, with `children` as its contents."""
    if isinstance(node, tuple | list):
        return getattr(node, "_make", type(node))(children.values())
    if isinstance(node, MappingProxyType):
        return MappingProxyType(children)
    if isinstance(node, dict):
        container = copy.copy(node)
        for key, child in children.items():
            container[key] = child
        return container
    cls: Any = type(node)
    container = cls.__new__(cls)
    for name, child in children.items():
        object.__setattr__(container, name, child)
    return container
