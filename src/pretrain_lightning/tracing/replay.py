"""Re-execution of a subgraph of one traced batch."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from torch import Tensor, nn

from pretrain_lightning.data.batches.pytree import KeyPath, map_leaves
from pretrain_lightning.tracing.graph_tracer import Node, Value, find_ancestors


class Replay:
    """A function that recomputes `end` from `start` and the current values of `parameters`.

    All other inputs, such as labels and frozen features, are stored as constants. A user's loss
    can thus be evaluated without running the network or `training_step`.

    Args:
        nodes: The traced leaf nodes, in execution order.
        start: The value that the call's argument replaces, or None for no argument.
        end: The value to return.
        parameters: Parameters whose consumers are re-executed even if independent of `start`.

    Attributes:
        depends_on_batch: Whether a constant derives from the batch. If so, the argument must
            belong to the traced samples.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        start: Value | None,
        end: Value,
        parameters: Collection[Tensor] = (),
    ) -> None:
        # Nodes and values are copied without references to the trace, to free its activations.
        placeholders = {start: Value(Tensor())} if start else {}
        constants: dict[Value, Value] = {}
        self._nodes: list[Node] = []
        subgraph = find_ancestors([end]) - find_ancestors([start] if start else [])

        def copy_value(_: KeyPath, value: Value) -> Value:
            return placeholders.get(value) or constants.setdefault(value, _make_constant(value))

        for node in nodes:
            if node not in subgraph:
                continue
            has_variable_input = any(value in placeholders for value in node.inputs)
            if has_variable_input or any(parameter in parameters for parameter in node.parameters):
                arguments = map_leaves(copy_value, node.arguments, Value)
                results = [
                    placeholders.setdefault(value, Value(Tensor())) for value in node.results
                ]
                self._nodes.append(
                    replace(node, arguments=arguments, top_level_node=None, results=results)
                )
        self._start = start and placeholders[start]
        self._end = copy_value((), end)
        self._constants = list(constants.values())
        self.depends_on_batch = any(value.batch_paths for value in self._constants)
        # `map_leaves` leaves a reference cycle to `copy_value`, which would retain the keys.
        constants.clear()

    def __call__(self, start: Tensor | None = None) -> Tensor:
        # Inputs are cloned because nodes may be in-place operations.
        value_cache = {
            value: value.tensor.clone()
            for value in self._constants
            if not isinstance(value.tensor, nn.Parameter)
        }
        if self._start and start is not None:
            value_cache[self._start] = start.clone()
        for node in self._nodes:
            node.evaluate(value_cache)
        return value_cache[self._end]


def _make_constant(value: Value) -> Value:
    tensor = value.tensor if isinstance(value.tensor, nn.Parameter) else value.tensor.detach()
    return Value(tensor, batch_paths=value.batch_paths)
