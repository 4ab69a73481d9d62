"""The processes that train a stage together."""

from typing import Any, Protocol

from torch import Tensor


class ProcessGroup(Protocol):
    """The subset of Lightning's `Strategy` interface that a stage uses."""

    @property
    def global_rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    def reduce(self, tensor: Tensor, *, reduce_op: str) -> Tensor: ...

    def broadcast(self, obj: Any, src: int = 0) -> Any: ...
