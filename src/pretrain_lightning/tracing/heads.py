"""Detection of the network and its output layers among the nodes of a trace."""

from torch import nn

from pretrain_lightning.tracing.graph_tracer import GraphTracer, Node, Value, find_ancestors

PASSTHROUGH_OPERATIONS = {
    *("flatten", "view", "reshape", "contiguous", "squeeze", "unsqueeze", "unflatten"),
    *("identity", "dropout", "dropout1d", "dropout2d", "float"),
}
"""Operations that only reshape a sample, or are the identity in evaluation mode."""

_POST_HEAD_OPERATIONS = PASSTHROUGH_OPERATIONS | {"softmax", "logsoftmax"}


def find_heads(nodes: list[Node], *, is_loss: bool) -> list[Node]:
    """Return the output layers among `nodes`, which end in a loss if `is_loss`."""
    return _find_output_layers(nodes) if is_loss else _find_trailing_head(nodes)


def find_network_nodes(tracer: GraphTracer, output: Value) -> list[Node]:
    """Return the ancestors of `output`, excluding weight penalties and teacher networks."""
    nodes = tracer.get_upstream_nodes(output)
    batch_values = [
        value
        for node in nodes
        for value in node.results
        if value.batch_paths and value.tensor.dim()
    ]
    batch_ancestors = find_ancestors(batch_values)
    data_nodes = [node for node in nodes if node in batch_ancestors or node.results[0].batch_paths]
    nodes = data_nodes or nodes
    head_outputs = [node.results[0] for node in _find_output_layers(nodes)]
    student_outputs = [value for value in head_outputs if value.tensor.requires_grad]
    teacher_outputs = [value for value in head_outputs if not value.tensor.requires_grad]
    teacher_nodes = find_ancestors(teacher_outputs) - find_ancestors(student_outputs)
    return [node for node in nodes if node not in teacher_nodes]


def is_bypassed(head: Node, nodes: list[Node]) -> bool:
    """Return whether a skip connection joins the output of `head` before the loss is reduced."""
    downstream_values = set(head.results)
    for node in nodes:
        if downstream_values.isdisjoint(node.inputs):
            continue
        has_skip_input = any(
            value.depends_on_parameters and value.batch_paths
            for value in node.inputs
            if value not in downstream_values
        )
        if node.results[0].tensor.dim() and has_skip_input:
            return True
        downstream_values.update(node.results)
    return False


def find_downstream_parameters(nodes: list[Node], encoder_nodes: set[Node]) -> list[nn.Parameter]:
    """Return the trainable parameters of the `nodes` that are downstream of `encoder_nodes`."""
    encoder_parameters = {parameter for node in encoder_nodes for parameter in node.parameters}
    downstream_nodes = [
        node
        for node in nodes
        if node not in encoder_nodes and any(value.depends_on_parameters for value in node.inputs)
    ]
    unique_parameters = dict.fromkeys(
        parameter for node in downstream_nodes for parameter in node.parameters
    )
    return [
        parameter
        for parameter in unique_parameters
        if parameter.requires_grad and parameter not in encoder_parameters
    ]


def _find_output_layers(nodes: list[Node]) -> list[Node]:
    """Return the nodes with weights that have no descendant with weights."""
    weighted_nodes = [node for node in nodes if node.has_weights]
    ancestors = find_ancestors([value for node in weighted_nodes for value in node.inputs])
    return [node for node in weighted_nodes if node not in ancestors]


def _find_trailing_head(nodes: list[Node]) -> list[Node]:
    """Return the last linear layer if it has one output or no activation except a softmax."""
    linear_layers = [
        node for node in _find_output_layers(nodes) if node.operation.endswith("linear")
    ]
    if not linear_layers:
        return []
    head = linear_layers[-1]
    trailing_operations = {node.operation for node in nodes[nodes.index(head) + 1 :]}
    has_one_output = head.results[0].tensor.shape[-1] == 1
    return [head] if has_one_output or trailing_operations <= _POST_HEAD_OPERATIONS else []
