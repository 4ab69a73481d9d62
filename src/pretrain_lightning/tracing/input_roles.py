"""Classification of inputs as sample content, as opposed to masks, lengths, offsets and edges."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn

from pretrain_lightning.tracing.graph_tracer import Node, Value

_EMBEDDING_OPERATIONS = {"embedding", "embeddingbag"}
_MERGE_OPERATIONS = {"cat", "concat", "concatenate", "stack", "hstack", "add", "iadd", "sub"}


class ContentSpec(NamedTuple):
    """The encoding of an input that contains sample content."""

    vocabulary_size: int = 0
    """Number of entries in the embedding that the input indexes, or 0 for continuous values."""
    padding_index: int | None = None


def find_content_values(nodes: Sequence[Node]) -> dict[Value, ContentSpec]:
    """Return the content values on the paths from the batch to the layers with weights."""
    specs: dict[Value, ContentSpec] = {}
    for node in nodes:
        if not (node.has_weights or node.operation in _EMBEDDING_OPERATIONS):
            continue
        spec = _get_content_spec(node)
        batch_inputs = [value for value in node.inputs if value.batch_paths]
        for value in _iterate_content_sources(batch_inputs[:1]):
            if spec.vocabulary_size and value.tensor.is_floating_point():
                continue
            if value not in specs or spec.vocabulary_size > specs[value].vocabulary_size:
                specs[value] = spec
    return specs


def _get_content_spec(node: Node) -> ContentSpec:
    if isinstance(node.target, nn.Embedding | nn.EmbeddingBag):
        return ContentSpec(node.target.num_embeddings, node.target.padding_idx)
    return ContentSpec(len(node.inputs[1].tensor) if node.operation in _EMBEDDING_OPERATIONS else 0)


def _iterate_content_sources(values: Sequence[Value]) -> Iterator[Value]:
    """Yield `values` and the upstream values that supply their content.

    All operands of a merge supply content. For other operations, such as multiplication and
    indexing, only the operand that is most similar to the result does.
    """
    stack = list(values)
    visited = set()
    while stack:
        value = stack.pop()
        if value in visited:
            continue
        visited.add(value)
        yield value
        if value.producer and not value.producer.has_weights:
            operands = [operand for operand in value.producer.inputs if operand.batch_paths]
            operands.sort(key=lambda operand: _compute_similarity(operand, value), reverse=True)
            stack += operands if value.producer.operation in _MERGE_OPERATIONS else operands[:1]


def _compute_similarity(operand: Value, result: Value) -> tuple[bool, bool, int]:
    """Return a sort key: same dtype category, same last dimension, and the element count."""
    has_same_category = operand.tensor.is_floating_point() == result.tensor.is_floating_point()
    has_same_width = operand.tensor.shape[-1:] == result.tensor.shape[-1:]
    return has_same_category, has_same_width, operand.tensor.numel()
