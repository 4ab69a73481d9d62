"""Partition of an encoder into blocks, at the points where exactly one activation is live."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, groupby, pairwise
from typing import Any

from torch import Tensor, nn

from pretrain_lightning.data.batches.inputs import EncoderInputs
from pretrain_lightning.tracing.encoder_graph import CutPoint, EncoderGraph
from pretrain_lightning.tracing.graph_tracer import Node, Value
from pretrain_lightning.tracing.tied import TiedLayer, find_tied_layer

# More untied blocks reduce the last stage's budget without improving accuracy.
_MAX_UNTIED_BLOCKS = 3


@dataclass
class Block:
    """Consecutive nodes of an encoder, between the cut points `start` and `end`."""

    nodes: list[Node]
    start: CutPoint
    end: CutPoint
    tied_layer: TiedLayer | None = None
    """The equivalent layer with a tied-weight decoder, if one exists."""


class TracedSubmodule(nn.Module):
    """The module that a stage trains: a prefix of the graph, with a subset of its parameters.

    Args:
        graph: The traced encoder.
        end: The cut point whose tensor `forward` returns.
        parameters: The parameters to expose to the optimiser.
        mac_count: Estimated multiply-accumulate operations per sample.
    """

    def __init__(
        self,
        graph: EncoderGraph,
        end: CutPoint,
        parameters: Sequence[nn.Parameter],
        mac_count: int,
    ) -> None:
        super().__init__()
        self._graph = graph
        self._end = end
        # The attribute's name is part of the state-dict keys in stage checkpoints.
        self.own = nn.ParameterList(parameters)
        self.mac_count = mac_count

    @classmethod
    def from_blocks(cls, graph: EncoderGraph, blocks: Sequence[Block]) -> TracedSubmodule:
        nodes = [node for block in blocks for node in block.nodes]
        frozen_nodes = graph.nodes[: graph.nodes.index(nodes[0])]
        # Frozen nodes need no backward pass, which is two thirds of a training step.
        mac_count = graph.count_macs(nodes) + graph.count_macs(frozen_nodes) // 3
        return cls(graph, blocks[-1].end, graph.get_parameters(nodes), mac_count)

    def forward(self, inputs: EncoderInputs | Tensor) -> Tensor:
        return self._graph.run_to((inputs,) if isinstance(inputs, Tensor) else inputs, self._end)

    def _apply(self, *_: Any, **__: Any) -> TracedSubmodule:
        # A Trainer must not move these parameters to another device than the rest of the network.
        return self


def split_into_blocks(graph: EncoderGraph) -> list[Block]:
    """Return the blocks of `graph`, in the order of the forward pass."""
    nodes = graph.nodes
    start_indices = _find_block_starts(graph)
    if not start_indices:
        return [Block(nodes, CutPoint(nodes[0]), graph.feature_point)]

    blocks: list[Block] = []
    for start, stop in pairwise([*start_indices, len(nodes)]):
        block_nodes = nodes[start if blocks else 0 : stop]
        end = CutPoint(nodes[stop]) if stop < len(nodes) else graph.feature_point
        is_single_layer = graph.get_parameters(block_nodes) == graph.get_parameters([nodes[start]])
        tied_layer = find_tied_layer(nodes[start:stop], graph) if is_single_layer else None
        blocks.append(Block(block_nodes, CutPoint(nodes[start]), end, tied_layer))
    return _merge_untied_blocks(blocks)


def _find_block_starts(graph: EncoderGraph) -> list[int]:
    """Return the indices of the first trainable layer and of those after a single live value."""
    last_use_index = {
        value: index for index, node in enumerate(graph.nodes) for value in node.inputs
    }
    start_indices: list[int] = []
    live_values: set[Value] = set()
    for index, node in enumerate(graph.nodes):
        is_module = isinstance(node.target, nn.Module)
        depends_on_batch = any(value.batch_paths for value in node.inputs)
        if (
            is_module
            and depends_on_batch
            and not graph.trainable_parameters.isdisjoint(node.parameters)
        ):
            is_cut_point = len(live_values) == 1 and live_values <= set(node.inputs)
            if not start_indices or (is_cut_point and node.has_weights):
                start_indices.append(index)
        live_values = {
            value
            for value in (*live_values, *node.results)
            if value.depends_on_parameters and last_use_index.get(value, 0) > index
        }
    return start_indices


def _merge_untied_blocks(blocks: list[Block]) -> list[Block]:
    """Merge adjacent untied blocks, so that about `_MAX_UNTIED_BLOCKS` remain."""
    untied_count = sum(block.tied_layer is None for block in blocks)
    chunk_size = math.ceil(untied_count / _MAX_UNTIED_BLOCKS)
    merged_blocks: list[Block] = []
    for is_tied, group in groupby(blocks, lambda block: block.tied_layer is not None):
        for chunk in batched(group, 1 if is_tied else chunk_size, strict=False):
            nodes = [node for block in chunk for node in block.nodes]
            merged_blocks.append(Block(nodes, chunk[0].start, chunk[-1].end, chunk[0].tied_layer))
    return merged_blocks
