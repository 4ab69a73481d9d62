"""The subgraph of a traced step between the batch and the head, as a callable encoder."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pretrain_lightning.data.batches.inputs import EncoderInputs
from pretrain_lightning.data.batches.pytree import KeyPath, find_leaves
from pretrain_lightning.errors import NothingToPretrainError
from pretrain_lightning.nn.layers import MACS_PER_ACTIVATION
from pretrain_lightning.tracing.graph_tracer import (
    GraphTracer,
    Node,
    StopForward,
    Value,
    find_ancestors,
)
from pretrain_lightning.tracing.heads import (
    find_downstream_parameters,
    find_heads,
    find_network_nodes,
    is_bypassed,
)
from pretrain_lightning.tracing.input_roles import ContentSpec, find_content_values
from pretrain_lightning.tracing.isolation import evaluation_mode
from pretrain_lightning.tracing.replay import Replay

DYNAMIC_GRAPH_MESSAGE = "the sequence of its layer calls differs between batches"

_INDEPENDENCE_TEST_SIZE = 16
_INDEPENDENCE_TOLERANCE = 0.01  # A GPU may round matrix products to a 10-bit mantissa.
_TRANSFORMER_ACTIVATIONS_PER_OUTPUT = 12


class CutPoint(NamedTuple):
    """The input of a module call, or its output if `is_output`."""

    node: Node
    is_output: bool = False

    @property
    def value(self) -> Value:
        if self.is_output:
            return self.node.results[0]
        return next(
            (value for value in self.node.inputs if value.depends_on_parameters),
            self.node.inputs[0],
        )


@dataclass(eq=False)
class EncoderInput:
    """A tensor that is derived from the batch and passed to the encoder."""

    value: Value
    top_level_index: int
    """Index of the consuming node in `GraphTracer.top_level_nodes`."""
    argument_index: int
    """Index of `value` in that node's `inputs`."""
    batch_axis: int
    content: ContentSpec | None
    """None for masks, lengths, edge indices and labels."""


class EncoderGraph:
    """A traced encoder that re-executes the user's modules and the operations between them.

    Args:
        tracer: The trace of one batch.
        output: The loss, or the module's output if `is_loss` is False.
        trainable_parameters: The parameters that may be pretrained.
        batch: The traced batch.
        preserved_parameters: Already trained parameters that must not change.
        is_loss: Whether `output` is a loss.

    Attributes:
        before_run: A hook that `run_to` calls first. It may raise to enforce a deadline.
        trainable_parameters: The encoder's parameters that are pretrained.
        feature_point: The cut point of the features.
        nodes: The leaf nodes of the encoder, in execution order.
        all_nodes: The leaf nodes of the entire network, including the head and the loss.
        head_parameters: The trainable, randomly initialised parameters after the encoder.
        output: The cut point through which the loss depends on the network, if it is unique.
        inputs: The batch-derived tensors that the encoder receives.
    """

    def __init__(
        self,
        tracer: GraphTracer,
        output: Value,
        trainable_parameters: Collection[Tensor],
        batch: Any,
        preserved_parameters: Collection[Tensor],
        *,
        is_loss: bool,
    ) -> None:
        self.before_run: Callable[[], None] = lambda: None
        self.module = tracer.module
        self.preserved_parameters = preserved_parameters
        self.all_nodes = find_network_nodes(tracer, output)
        heads = find_heads(self.all_nodes, is_loss=is_loss)
        self.batch_size = _infer_batch_size(batch, heads)

        output_layer_parameters = {parameter for head in heads for parameter in head.parameters}
        self.trainable_parameters = {
            parameter
            for node in self.all_nodes
            for parameter in node.parameters
            if parameter in trainable_parameters and parameter not in output_layer_parameters
        }
        self.feature_point = self._find_feature_point(tracer, has_head=is_loss or bool(heads))
        encoder_nodes = find_ancestors([self.feature_point.value])
        self.nodes = [node for node in self.all_nodes if node in encoder_nodes]
        self.trainable_parameters &= {
            parameter for node in self.nodes for parameter in node.parameters
        }
        self.head_parameters = [
            parameter
            for parameter in find_downstream_parameters(self.all_nodes, encoder_nodes)
            if parameter not in preserved_parameters
        ]
        has_single_head = (
            is_loss
            and len(heads) == 1
            and isinstance(heads[0].target, nn.Module)
            and not is_bypassed(heads[0], self.all_nodes)
        )
        self.output = CutPoint(heads[0], is_output=True) if has_single_head else None

        output_ancestors = find_ancestors([self.output.value]) if self.output else ()
        required_nodes = {
            node.top_level_node
            for node in (*self.nodes, self.feature_point.node, *output_ancestors)
        }
        self._top_level_nodes = [node for node in tracer.top_level_nodes if node in required_nodes]
        self.inputs: list[EncoderInput] = self._find_inputs(tracer)

    @property
    def input_paths(self) -> dict[KeyPath, bool]:
        """The batch paths that the network reads, mapped to whether the features depend on them."""
        input_paths = frozenset().union(*(spec.value.batch_paths for spec in self.inputs))
        return {path: path in self.feature_point.value.batch_paths for path in input_paths}

    @property
    def feature_batch_size(self) -> int:
        """Size of the traced features along their batch axis."""
        features = self.feature_point.value.tensor
        return features.shape[_infer_batch_axis(features, self.batch_size)]

    @property
    def buffers(self) -> set[Tensor]:
        """The buffers of the pretrained layers and of the layers downstream of them."""
        return {
            buffer
            for node in self.all_nodes
            if isinstance(node.target, nn.Module)
            and any(value.depends_on_parameters for value in node.results)
            for buffer in node.target.buffers()
        }

    def make_head_function(self) -> Replay | None:
        """Return the function from features to `output`, or None if it has other batch inputs."""
        if self.output:
            replay = Replay(self.all_nodes, self.feature_point.value, self.output.value)
            return None if replay.depends_on_batch else replay
        return None

    @property
    def parameters(self) -> list[nn.Parameter]:
        return self.get_parameters(self.nodes)

    def get_parameters(self, nodes: Sequence[Node]) -> list[nn.Parameter]:
        """Return the unique parameters of `nodes` that are pretrained, in order of first use."""
        parameters = dict.fromkeys(parameter for node in nodes for parameter in node.parameters)
        return [parameter for parameter in parameters if parameter in self.trainable_parameters]

    def get_example_inputs(self) -> EncoderInputs:
        """Return the traced inputs, with the batch axis first."""
        return tuple(spec.value.tensor.detach().movedim(spec.batch_axis, 0) for spec in self.inputs)

    def move_to_device(self, inputs: Any) -> Any:
        """Copy `inputs` to the traced device and dtype. The user's code may modify the copies."""
        return tuple(
            tensor.to(spec.value.tensor, copy=True)
            for tensor, spec in zip(inputs, self.inputs, strict=True)
        )

    def count_macs(self, nodes: Sequence[Node]) -> int:
        """Estimate the multiply-accumulate operations per sample of a forward pass of `nodes`."""
        mac_count = 0
        for node in nodes:
            output = node.results[0].tensor
            width = output.shape[1] if "conv" in node.operation else output.shape[-1:].numel()
            if isinstance(node.target, nn.Module) and "embedding" not in node.operation:
                weight_count = sum(weight.numel() for weight in node.weights)
                mac_count += weight_count * output.numel() // width
            activation_count = output.numel()
            if node.operation.endswith("layer"):
                activation_count *= _TRANSFORMER_ACTIVATIONS_PER_OUTPUT
            mac_count += MACS_PER_ACTIVATION * activation_count
        return max(1, mac_count // self.batch_size)

    def run_to(self, inputs: EncoderInputs, point: CutPoint) -> Tensor:
        """Run the forward pass on `inputs`, and return the tensor at `point`, batch axis first."""
        self.before_run()
        first_spec = self.inputs[0]
        has_batch_axis = first_spec.value.tensor.shape[first_spec.batch_axis] == self.batch_size
        batch_sizes = (self.batch_size, len(inputs[0])) if has_batch_axis else None
        value_cache = {
            spec.value: tensor.movedim(0, spec.batch_axis)
            for spec, tensor in zip(self.inputs, inputs, strict=True)
        }
        remaining_call_counts = iter(range(point.node.call_index, -1, -1))

        def stop_at_point(_: nn.Module, args: Any, kwargs: Any, *output: Any) -> None:
            if next(remaining_call_counts) == 0:
                tensors = list(find_leaves(output or (args, kwargs)).values())
                raise StopForward(tensors[0 if output else point.node.inputs.index(point.value)])

        module: Any = point.node.target
        register_hook = (
            module.register_forward_hook if point.is_output else module.register_forward_pre_hook
        )
        try:
            with register_hook(stop_at_point, with_kwargs=True):
                for node in self._top_level_nodes:
                    node.evaluate(value_cache, batch_sizes)
        except StopForward as stop:
            features = stop.args[0]
        else:
            raise NothingToPretrainError(DYNAMIC_GRAPH_MESSAGE)
        return features.movedim(_infer_batch_axis(point.value.tensor, self.batch_size), 0)

    @cached_property
    @torch.no_grad()
    def is_batch_independent(self) -> bool:
        """Whether all inputs have a batch axis, and a sample's features depend on it alone.

        Samples can be resampled and concatenated into new batches only in that case.
        """
        inputs = self.get_example_inputs()
        for tensor in inputs:
            if tensor.shape[:1] != (self.batch_size,) or tensor.layout != torch.strided:
                return False
        # The test batch must differ in size from the traced batch.
        is_small_batch = self.batch_size <= _INDEPENDENCE_TEST_SIZE
        test_size = self.batch_size + 1 if is_small_batch else _INDEPENDENCE_TEST_SIZE
        generator = torch.Generator().manual_seed(0)
        indices = torch.randint(self.batch_size, (test_size,), generator=generator)
        with evaluation_mode(self.module.modules()):
            try:
                actual = self.run_to(
                    tuple(tensor[indices] for tensor in inputs), self.feature_point
                )
            except Exception:  # The user's code may depend on the batch size or the sample order.
                return False
            features = self.run_to(tuple(tensor.clone() for tensor in inputs), self.feature_point)
        if features.shape[:1] != (self.batch_size,) or actual.shape != features[indices].shape:
            return False
        tolerance = _INDEPENDENCE_TOLERANCE * float(features.nan_to_num().std())
        return actual.allclose(features[indices], rtol=0, atol=tolerance, equal_nan=True)

    def _find_feature_point(self, tracer: GraphTracer, *, has_head: bool) -> CutPoint:
        """Return the cut point with the largest number of pretrained parameters upstream."""

        def count_upstream_parameters(point: CutPoint) -> int:
            parameters = self.get_parameters(list(find_ancestors([point.value])))
            return sum(parameter.numel() for parameter in parameters)

        trainable_nodes = [
            node
            for node in self.all_nodes
            if node.has_weights and not self.trainable_parameters.isdisjoint(node.parameters)
        ]
        if not trainable_nodes:
            raise NothingToPretrainError(
                "no trainable layer before the output layer receives a gradient"
            )
        if not has_head:
            top_level_modules = [
                node for node in tracer.top_level_nodes if isinstance(node.target, nn.Module)
            ]
            return CutPoint(top_level_modules[-1], is_output=True)
        module_nodes = [node for node in self.all_nodes if isinstance(node.target, nn.Module)]
        candidates = [
            CutPoint(node)
            for node in module_nodes
            if node.has_weights and node not in trainable_nodes and node.inputs
        ]
        # A functional head cannot be hooked, so the last trainable module's output is a candidate.
        if trainable_nodes[-1] in module_nodes:
            candidates.append(CutPoint(trainable_nodes[-1], is_output=True))
        if not candidates:
            raise NothingToPretrainError("its weights are used by functions, and not by modules")
        return max(candidates, key=count_upstream_parameters)

    def _find_inputs(self, tracer: GraphTracer) -> list[EncoderInput]:
        """Return the batch-derived tensors that the top-level nodes consume but do not produce."""
        known_values = {value for node in self._top_level_nodes for value in node.results}
        content_specs = find_content_values(self.nodes)
        inputs = []
        for node in self._top_level_nodes:
            for argument_index, value in enumerate(node.inputs):
                if value.batch_paths and value not in known_values and value.tensor.dim():
                    known_values.add(value)
                    encoder_input = EncoderInput(
                        value,
                        top_level_index=tracer.top_level_nodes.index(node),
                        argument_index=argument_index,
                        batch_axis=_infer_batch_axis(value.tensor, self.batch_size),
                        content=content_specs.get(value),
                    )
                    inputs.append(encoder_input)
        if not inputs:
            raise NothingToPretrainError(
                "no trainable layer before the output layer receives the batch's tensors"
            )
        return inputs


def _infer_batch_size(batch: Any, heads: list[Node]) -> int:
    """Return the sample count of `batch`, which may include edges, constants or time-major data."""
    shapes = [tensor.shape for tensor in find_leaves(batch).values() if tensor.dim()]
    output_shape = heads[-1].results[0].tensor.shape if heads else ()
    if len(output_shape) == 2 and any(output_shape[0] in shape[:2] for shape in shapes):
        return output_shape[0]
    return Counter(shape[0] for shape in shapes).most_common(1)[0][0]


def _infer_batch_axis(tensor: Tensor, batch_size: int) -> int:
    """Return 1 for a time-major `tensor`, and 0 otherwise."""
    return int(tensor.shape[:1] != (batch_size,) and tensor.shape[1:2] == (batch_size,))
