"""Detection and synchronisation of copies of a network's tensors, such as a mean teacher."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pretrain_lightning.tracing.encoder_graph import EncoderGraph
from pretrain_lightning.tracing.isolation import Weights, get_named_tensors
from pretrain_lightning.tracing.snapshot import iterate_reachable

_MAX_INDEX_GAP = 4  # A list of parameters skips the three buffers of a batch norm.


class ParameterGroups(NamedTuple):
    """Names of a module's tensors, by their role in the traced graph.

    Attributes:
        network: All parameters and buffers of the graph.
        encoder: Parameters that pretraining updates.
        head: Parameters of the head.
    """

    network: set[str]
    encoder: set[str]
    head: set[str]

    @classmethod
    def from_graph(cls, module: nn.Module, graph: EncoderGraph) -> ParameterGroups:
        named_tensors = get_named_tensors(module)

        def get_names(tensors: Set[Tensor]) -> set[str]:
            return {name for name, tensor in named_tensors.items() if tensor in tensors}

        layers = [node.target for node in graph.all_nodes if isinstance(node.target, nn.Module)]
        parameters = {parameter for node in graph.all_nodes for parameter in node.parameters}
        buffers = {buffer for layer in layers for buffer in layer.buffers()}
        return cls(
            network=get_names(parameters | buffers),
            encoder=get_names(graph.trainable_parameters),
            head=get_names(set(graph.head_parameters)),
        )


class _TensorMatch(NamedTuple):
    original_index: int
    """Index of the original among the network's tensors."""
    original_name: str
    copy: Tensor
    is_conclusive: bool
    """False for a constant tensor, such as a new norm layer's, which may be equal by chance."""


class WeightCopies:
    """Copies of the network: tensor sequences, in any container, that equal its own in order.

    Args:
        module: The user's module, which is searched for copies.
        groups: The names of the network's tensors in `module`.
        extra_objects: Other objects to search.
        excluded_objects: Objects that the search does not traverse.
    """

    def __init__(
        self,
        module: nn.Module,
        groups: ParameterGroups,
        extra_objects: Iterable[Any] = (),
        excluded_objects: Iterable[Any] = (),
    ) -> None:
        module_tensors = _get_tensors_in_state_dict_order(module)
        originals = [
            (name, tensor)
            for name, tensor in module_tensors.items()
            if name in groups.network and _is_comparable_tensor(tensor)
        ]
        reachable = iterate_reachable(
            [module, *extra_objects], [*excluded_objects, *(tensor for _, tensor in originals)]
        )
        candidates = ((key, value) for key, value in reachable if _is_comparable_tensor(value))
        self._names_by_tensor = {tensor: name for name, tensor in module_tensors.items()}
        self._matches: list[_TensorMatch] = []
        for matches in _iterate_match_sequences(originals, candidates):
            # A second head with equal weights in the module, as in peft, is not a network copy.
            is_network_copy = any(
                match.original_name not in groups.head or match.copy not in self._names_by_tensor
                for match in matches
                if match.is_conclusive
            )
            if is_network_copy:
                self._matches += matches

    def get_module_copy_weights(self, weights: Weights) -> Weights:
        """Return `weights` under the names of their copies among the module's own tensors."""
        copy_weights = {}
        for match in self._matches:
            copy_name = self._names_by_tensor.get(match.copy)
            if copy_name and match.original_name in weights:
                copy_weights[copy_name] = weights[match.original_name]
        return copy_weights

    def synchronize(self, weights: Weights) -> None:
        """Write `weights` into all copies, in place."""
        for match in self._matches:
            if match.original_name in weights:
                match.copy.data.copy_(weights[match.original_name])


def _get_tensors_in_state_dict_order(module: nn.Module) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for prefix, submodule in module.named_modules():
        tensors.update(submodule.named_parameters(prefix, recurse=False))
        tensors.update(submodule.named_buffers(prefix, recurse=False))
    return tensors


def _is_comparable_tensor(value: Any) -> bool:
    """Return whether `value` is a materialised, dense, non-empty leaf tensor."""
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return False
    is_materialized = value.layout == torch.strided and not value.is_meta
    return is_materialized and value.grad_fn is None and value.numel() > 0


def _iterate_match_sequences(
    originals: list[tuple[str, Tensor]], candidates: Iterable[tuple[Any, Tensor]]
) -> Iterator[list[_TensorMatch]]:
    """Yield each maximal sequence of `candidates` that equal `originals` at increasing indices."""
    indices_by_shape: Mapping[Any, list[int]] = defaultdict(list)
    for index, (_, tensor) in enumerate(originals):
        indices_by_shape[tensor.shape].append(index)
    matches: list[_TensorMatch] = []
    for key, candidate in candidates:
        equal_indices = [
            index
            for index in indices_by_shape.get(candidate.shape, ())
            if _has_equal_values(originals[index][1], candidate)
        ]
        is_conclusive = bool(equal_indices) and bool((candidate != candidate.flatten()[0]).any())
        if not is_conclusive and isinstance(key, str):
            attribute_name = _get_attribute_name(key)
            equal_indices = [
                index
                for index in equal_indices
                if _get_attribute_name(originals[index][0]) == attribute_name
            ]
        if not equal_indices:
            continue
        previous_index = matches[-1].original_index if matches else -1
        next_indices = [
            index
            for index in equal_indices
            if index > previous_index
            and (is_conclusive or index <= previous_index + _MAX_INDEX_GAP)
        ]
        if not next_indices:
            yield matches
            matches = []
        index = (next_indices or equal_indices)[0]
        matches.append(_TensorMatch(index, originals[index][0], candidate, is_conclusive))
    yield matches


def _get_attribute_name(qualified_name: str) -> str:
    return qualified_name.rpartition(".")[2]


def _has_equal_values(original: Tensor, candidate: Tensor) -> bool:
    """Compare in the narrower dtype, since a copy may have another device or precision."""
    if original.is_floating_point() != candidate.is_floating_point():
        return False
    narrower_dtype = min(original.dtype, candidate.dtype, key=lambda dtype: dtype.itemsize)
    return torch.equal(
        original.detach().to(candidate.device, narrower_dtype),
        candidate.detach().to(narrower_dtype),
    )
