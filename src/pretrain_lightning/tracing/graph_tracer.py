"""Recording of the module and function calls of a forward pass as a dataflow graph."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import TorchFunctionMode

from pretrain_lightning.data.batches.pytree import KeyPath, find_leaves, map_leaves

_ATOMIC_MODULES = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_RESHAPE_OPERATIONS = {"view", "reshape", "expand"}
# The values of these operations' results depend only on the first argument.
_CONVERSION_OPERATIONS = {"typeas", "to", "viewas", "expandas", "reshapeas"}


class StopForward(BaseException):
    """Signal that aborts a forward pass. `except Exception` in user code does not catch it."""


@dataclass(eq=False)
class Value:
    """One version of a tensor. An in-place operation creates a new `Value`."""

    tensor: Tensor
    producer: Node | None = None
    batch_paths: frozenset[KeyPath] = frozenset()
    """Paths of the batch tensors that this value depends on."""
    depends_on_parameters: bool = False
    """Whether this value depends on a parameter that is selected for pretraining."""


@dataclass(eq=False)
class Node:
    """One call of a module or a torch function."""

    target: Callable[..., Any]
    arguments: tuple[Any, Any]
    """`(args, kwargs)`, with every tensor replaced by its `Value`."""
    parameters: list[nn.Parameter] = field(default_factory=list)
    call_index: int = 0
    """Number of earlier calls of the same module."""
    top_level_node: Node | None = None
    """The outermost enclosing call, or this node if it is not nested."""
    results: list[Value] = field(default_factory=list)

    @cached_property
    def inputs(self) -> list[Value]:
        return list(find_leaves(self.arguments, Value).values())

    @property
    def operation(self) -> str:
        """The normalised name, such as `maxpool2d` for both `MaxPool2d` and `max_pool2d`."""
        definition = type(self.target) if isinstance(self.target, nn.Module) else self.target
        return getattr(definition, "__name__", "").lower().replace("_", "")

    @property
    def weights(self) -> list[nn.Parameter]:
        """The parameters with at least two dimensions."""
        return [parameter for parameter in self.parameters if parameter.dim() > 1]

    @property
    def has_weights(self) -> bool:
        return any(parameter.dim() > 1 for parameter in self.parameters)

    def evaluate(
        self, value_cache: dict[Value, Tensor], batch_sizes: tuple[int, int] | None = None
    ) -> None:
        """Re-execute the call, and add its results to `value_cache`.

        Args:
            value_cache: The current tensors. Other inputs keep their traced tensor.
            batch_sizes: The traced and the current batch size, for updating shape arguments.
        """
        args, kwargs = map_leaves(
            lambda _, value: value_cache.get(value, value.tensor), self.arguments, Value
        )
        if batch_sizes and self.operation in _RESHAPE_OPERATIONS and args[1:]:
            # The trace contains the batch size as a constant, as in `x.view(len(x), -1)`.
            traced_size, current_size = batch_sizes
            shape = args[1] if isinstance(args[1], tuple | list) else args[1:]
            leading_size, *trailing_sizes = shape
            if leading_size == traced_size:
                args = (args[0], (current_size, *trailing_sizes))
        result = self.target(*args, **kwargs)
        outputs = find_leaves(args[0] if self.operation == "setitem" else result).values()
        value_cache.update(zip(self.results, outputs, strict=True))


class GraphTracer(TorchFunctionMode):
    """A recorder of module and function calls.

    Args:
        module: The root module, whose submodules are hooked.
        trainable_parameters: The parameters that are selected for pretraining.
        inlined_modules: Modules that get no node, so that the calls inside them are top-level.
        on_top_level_node: A callback for every new entry of `top_level_nodes`. For a module, it
            runs before the forward pass.

    Attributes:
        nodes: The nodes of leaf modules and functions, in execution order.
        top_level_nodes: The outermost calls that depend on `trainable_parameters`.
    """

    def __init__(
        self,
        module: nn.Module,
        trainable_parameters: Collection[Tensor],
        inlined_modules: Collection[nn.Module] = (),
        on_top_level_node: Callable[[Node], None] = lambda node: None,
    ) -> None:
        super().__init__()
        self.module = module
        self.nodes: list[Node] = []
        self.top_level_nodes: list[Node] = []
        self._hooked_modules = [
            submodule for submodule in module.modules() if submodule not in inlined_modules
        ]
        self._trainable_parameters = trainable_parameters
        self._on_top_level_node = on_top_level_node
        self._values_by_id: dict[int, Value] = {}
        self._call_counts: Counter[nn.Module] = Counter()
        self._call_stack: list[Node | None] = []
        self._is_suspended = False

    @contextmanager
    def trace_batch(self, batch: Any) -> Iterator[None]:
        """Record all calls inside the context, with the tensors of `batch` as graph inputs."""
        for path, tensor in find_leaves(batch).items():
            self._values_by_id[id(tensor)] = Value(tensor, batch_paths=frozenset([path]))
        with ExitStack() as hooks:
            for module in self._hooked_modules:
                pre_hook = module.register_forward_pre_hook(
                    self._enter_module, prepend=True, with_kwargs=True
                )
                hooks.enter_context(pre_hook)
                hooks.enter_context(module.register_forward_hook(self._exit_module))
            with self:
                yield

    def get_value(self, tensor: Tensor) -> Value:
        """Return the latest `Value` of `tensor`, and create one if the tensor is untracked."""
        if id(tensor) not in self._values_by_id:
            is_trainable = tensor in self._trainable_parameters
            self._values_by_id[id(tensor)] = Value(tensor, depends_on_parameters=is_trainable)
        return self._values_by_id[id(tensor)]

    def get_upstream_nodes(self, output: Value) -> list[Node]:
        """Return the leaf nodes that `output` depends on, in execution order."""
        ancestors = find_ancestors([output])
        return [node for node in self.nodes if node in ancestors]

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_suspended:
            return function(*args, **kwargs or {})
        node = self._create_node(function, args, kwargs or {})
        node.parameters = [
            value.tensor for value in node.inputs if isinstance(value.tensor, nn.Parameter)
        ]
        result = function(*args, **kwargs or {})
        output = args[0] if node.operation == "setitem" else result
        if find_leaves(output):
            self._start_node(node)
            self._record_results(node, output)
        return result

    def _create_node(self, target: Any, args: Any, kwargs: Any) -> Node:
        return Node(target, map_leaves(lambda _, tensor: self.get_value(tensor), (args, kwargs)))

    def _start_node(self, node: Node) -> None:
        node.top_level_node = self._call_stack[0] if self._call_stack else node
        if node.top_level_node is node and self._depends_on_parameters(node):
            self.top_level_nodes.append(node)
            self._on_top_level_node(node)

    def _depends_on_parameters(self, node: Node) -> bool:
        if any(value.depends_on_parameters for value in node.inputs):
            return True
        return any(parameter in self._trainable_parameters for parameter in node.parameters)

    def _record_results(self, node: Node, result: Any) -> None:
        operands = node.inputs[:1] if node.operation in _CONVERSION_OPERATIONS else node.inputs
        if node.operation.endswith("like") or node.operation.startswith("new"):
            operands = []  # Factory functions read only the shape or dtype of their argument.
        batch_paths = frozenset().union(*(value.batch_paths for value in operands))
        for tensor in find_leaves(result).values():
            node.results.append(Value(tensor, node, batch_paths, self._depends_on_parameters(node)))
            self._values_by_id[id(tensor)] = node.results[-1]
        self.nodes.append(node)

    def _enter_module(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_suspended:
            self._call_stack.append(None)
            return
        self._is_suspended = True  # The tracer's own tensor operations must not be recorded.
        node = self._create_node(module, args, kwargs)
        node.parameters = list(module.parameters())
        node.call_index = self._call_counts[module]
        self._call_counts[module] += 1
        self._start_node(node)
        self._call_stack.append(node)
        self._is_suspended = _is_leaf_module(module)

    def _exit_module(self, module: nn.Module, _: Any, result: Any) -> None:
        if (node := self._call_stack.pop()) is None:
            return
        self._is_suspended = True
        if _is_leaf_module(module):
            self._record_results(node, result)
        else:
            node.results = [self.get_value(tensor) for tensor in find_leaves(result).values()]
        self._is_suspended = False


def _is_leaf_module(module: nn.Module) -> bool:
    return (
        isinstance(module, _ATOMIC_MODULES)
        or is_parametrized(module)
        or next(module.children(), None) is None
    )


def find_ancestors(values: Collection[Value]) -> set[Node]:
    """Return the leaf nodes that `values` depend on."""
    ancestors = set()
    stack = [value.producer for value in values]
    while stack:
        node = stack.pop()
        if node and node not in ancestors:
            ancestors.add(node)
            stack += [value.producer for value in node.inputs]
    return ancestors
