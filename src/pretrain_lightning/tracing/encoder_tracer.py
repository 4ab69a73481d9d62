"""Tracing of a user's step, to locate the encoder and extract its inputs from a batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

from pretrain_lightning._compat import find_leaf_parameters
from pretrain_lightning.data.batches.inputs import EncoderInputs
from pretrain_lightning.data.batches.pytree import clone_tree, find_leaves
from pretrain_lightning.errors import NothingToPretrainError, make_unknown_choice_error
from pretrain_lightning.tracing.encoder_graph import DYNAMIC_GRAPH_MESSAGE, EncoderGraph
from pretrain_lightning.tracing.graph_tracer import GraphTracer, Node, StopForward, Value
from pretrain_lightning.tracing.heads import find_heads, find_network_nodes
from pretrain_lightning.tracing.precision import Float32Mode
from pretrain_lightning.tracing.pretrained_detection import (
    find_pretrained_parameters,
    is_head_trained,
)
from pretrain_lightning.tracing.replay import Replay

ALREADY_TRAINED_MESSAGE = (
    "its layers are trained already. To replace their weights, name them in layers="
)


class NoLossError(NothingToPretrainError):
    """Error for a step that skips its batch or returns no differentiable tensor."""


class WeightState(Enum):
    """The initial state of the encoder's weights."""

    RANDOM = auto()
    PRETRAINED = auto()
    """Trained encoder with a randomly initialised head."""
    FINETUNED = auto()
    """Encoder and head that were trained together."""


class EncoderTracer:
    """A tracer that locates the encoder on one batch, and extracts its inputs from other batches.

    Args:
        module: The user's module.
        layers: Names of the submodules to pretrain. None selects all randomly initialised ones.
        run_step: A function that runs the user's code on a batch, and returns the loss or the
            module's output.
    """

    def __init__(
        self, module: nn.Module, layers: str | Sequence[str] | None, run_step: Callable[[Any], Any]
    ) -> None:
        # Strip the prefix of torch.compile, so that compilation does not change the names.
        submodules = {
            name.replace("._orig_mod", ""): submodule
            for name, submodule in reversed(list(module.named_modules()))
        }
        layer_names = [layers] if isinstance(layers, str) else layers or []
        for layer_name in layer_names:
            if layer_name not in submodules:
                valid_names = [name for name in reversed(submodules) if name]
                raise make_unknown_choice_error("submodule", layer_name, valid_names)
        self.module = module
        self._run_step = run_step
        self._has_explicit_layers = bool(layer_names)
        self._requested_modules = [submodules[name] for name in layer_names] or [module]
        self._trainable_parameters: set[Tensor] = set()
        self._inlined_modules: list[nn.Module] = []
        self.weight_state = WeightState.RANDOM

    def trace_encoder(
        self, batch: Any, *, is_loss: bool, allow_mlp_head: bool = False
    ) -> EncoderGraph:
        """Trace `batch`, set `weight_state`, and return the encoder's graph.

        The encoder consists of the randomly initialised layers before the head or, if there are
        none, of the pretrained layers.

        Args:
            batch: A batch in the format that `run_step` accepts.
            is_loss: Whether `run_step` returns a loss.
            allow_mlp_head: Whether randomly initialised linear layers after pretrained layers count
                as part of the head.
        """
        if not any(tensor.dim() for tensor in find_leaves(batch).values()):
            raise NothingToPretrainError(
                "a batch contains no tensor. Convert the samples to tensors in collate_fn"
            )
        run_unwrapped_step = self._run_step
        float32_mode = Float32Mode()
        self._run_step = float32_mode.wrap_function(run_unwrapped_step)
        if any(map(nn.parameter.is_lazy, self.module.parameters())):
            self._run_step(clone_tree(batch))
        self._select_modules(self._requested_modules)
        tracer, output = self.trace_step(batch)
        if float32_mode.has_changed_dtype:
            float32_mode.wrap_methods(self.module)
        else:  # The mode adds overhead to every operation.
            self._run_step = run_unwrapped_step
        detached_parameters = _find_detached_parameters(tracer, output)
        for parameter in detached_parameters:
            parameter.requires_grad = False
        self._select_modules(self._requested_modules)

        nodes = find_network_nodes(tracer, output)
        pretrained = find_pretrained_parameters(nodes, find_heads(nodes, is_loss=is_loss))
        if self._has_explicit_layers:
            pretrained -= self._trainable_parameters
        else:
            pretrained = self._select_by_weight_state(
                nodes, output, pretrained, is_loss=is_loss, allow_mlp_head=allow_mlp_head
            )
        self._set_training_modes(pretrained, include_root=not is_loss)
        if pretrained or detached_parameters:
            tracer, output = self.trace_step(batch)
        if self.weight_state is not WeightState.RANDOM and not self._trainable_parameters:
            raise NothingToPretrainError(ALREADY_TRAINED_MESSAGE)
        preserved = pretrained if self.weight_state is WeightState.RANDOM else ()
        self.graph = EncoderGraph(
            tracer, output, self._trainable_parameters, batch, preserved, is_loss=is_loss
        )
        return self.graph

    def trace_step(self, batch: Any) -> tuple[GraphTracer, Value]:
        """Trace a complete step on a copy of `batch`, and return the trace and its output."""
        batch = clone_tree(batch)
        tracer = GraphTracer(self.module, self._trainable_parameters, self._inlined_modules)
        with tracer.trace_batch(batch):
            result = self._run_step(batch)
        return tracer, tracer.get_value(_find_differentiable_output(result))

    @torch.no_grad()
    def extract_inputs(self, batch: Any) -> EncoderInputs:
        """Run the step on `batch` until all encoder inputs are computed, and return them."""
        input_specs = self.graph.inputs
        inputs: list[Tensor] = []

        def capture_inputs(node: Node) -> None:
            for spec in input_specs:
                if spec.top_level_index == len(tracer.top_level_nodes) - 1:
                    tensor = node.inputs[spec.argument_index].tensor
                    inputs.append(tensor.movedim(spec.batch_axis, 0).clone())
            if len(inputs) == len(input_specs):
                raise StopForward

        batch = clone_tree(batch)
        tracer = GraphTracer(
            self.module, self._trainable_parameters, self._inlined_modules, capture_inputs
        )
        try:
            with tracer.trace_batch(batch):
                self._run_step(batch)
        except StopForward:
            return tuple(inputs)
        raise NothingToPretrainError(DYNAMIC_GRAPH_MESSAGE)

    def _select_by_weight_state(
        self,
        nodes: list[Node],
        output: Value,
        pretrained: set[Tensor],
        *,
        is_loss: bool,
        allow_mlp_head: bool,
    ) -> set[Tensor]:
        """Set `weight_state` and the trainable parameters, and return the pretrained parameters."""
        heads = find_heads(nodes, is_loss=is_loss)
        head_parameters = {parameter for node in heads for parameter in node.parameters}
        random_parameters = self._trainable_parameters - pretrained
        random_layers = [
            node
            for node in nodes
            if node.has_weights
            and node not in heads
            and not random_parameters.isdisjoint(node.parameters)
        ]
        are_all_linear = all(
            type(node.target) is nn.Linear and node.inputs[0].tensor.dim() == 2
            for node in random_layers
        )
        has_pretrained_head = not head_parameters.isdisjoint(pretrained)
        # If randomly initialised layers exist, a pretrained head belongs to another branch.
        is_finetuned = has_pretrained_head and not random_layers
        if is_loss and not has_pretrained_head:
            is_finetuned = is_head_trained(heads, Replay(nodes, None, output, head_parameters))
        is_only_head_random = not random_layers or (allow_mlp_head and are_all_linear)
        if is_finetuned:
            self.weight_state = WeightState.FINETUNED
            pretrained = {parameter for node in nodes for parameter in node.parameters}
        elif pretrained and not has_pretrained_head and is_only_head_random:
            self.weight_state = WeightState.PRETRAINED

        if self.weight_state is not WeightState.RANDOM:
            self._trainable_parameters = pretrained - head_parameters
        elif not pretrained.isdisjoint(self._trainable_parameters):
            self._select_modules(list(_iterate_modules_without(pretrained, self.module)))
        return pretrained

    def _select_modules(self, selected_modules: Sequence[nn.Module]) -> None:
        """Mark the parameters of `selected_modules` as trainable, and inline their ancestors."""
        self._trainable_parameters = {
            parameter
            for module in selected_modules
            for parameter in module.parameters()
            if parameter.requires_grad
        }
        self._inlined_modules = [
            module
            for module in self.module.modules()
            if module not in selected_modules
            and not set(module.modules()).isdisjoint(selected_modules)
        ]

    def _set_training_modes(self, pretrained: set[Tensor], *, include_root: bool) -> None:
        """Switch fully pretrained modules to evaluation mode, so that features can be cached."""
        modules = list(self.module.modules())
        for module in modules if include_root else modules[1:]:
            parameters = set(module.parameters())
            if parameters and parameters <= pretrained:
                module.eval()
        if self.weight_state is not WeightState.RANDOM:
            for module in modules:
                # cuDNN supports the backward pass of an RNN only in training mode.
                module.training |= isinstance(module, nn.RNNBase)


def _find_detached_parameters(tracer: GraphTracer, output: Value) -> set[Tensor]:
    """Return the parameters that are used without a gradient, for example under `no_grad`."""
    used_parameters: set[Tensor] = {
        parameter
        for node in tracer.nodes
        for parameter in node.parameters
        if parameter.requires_grad
    }
    return used_parameters - find_leaf_parameters(output.tensor)


def _find_differentiable_output(result: Any) -> Tensor:
    if isinstance(result, Mapping):
        result = result.get("loss", result)
    for tensor in find_leaves(result).values():
        if tensor.requires_grad:
            return tensor
    raise NoLossError("none of its outputs depends on a trainable parameter")


def _iterate_modules_without(excluded: set[Tensor], module: nn.Module) -> Iterator[nn.Module]:
    """Yield the maximal submodules of `module` that have parameters, but none in `excluded`."""
    parameters = set(module.parameters())
    if parameters and parameters.isdisjoint(excluded):
        yield module
    else:
        for child in module.children():
            yield from _iterate_modules_without(excluded, child)
