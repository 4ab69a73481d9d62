"""Collective operations for a user's DDP fit that raise on all ranks instead of deadlocking."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pretrain_lightning.errors import NothingToPretrainError

# Opcodes. The opcode of a reduction is the element count of its tensor.
_FAILED = -1
_DONE = -2
_BROADCAST = -3


class CollectiveMismatchError(NothingToPretrainError):
    """Mismatch between the ranks' opcodes, which all ranks detect at the same collective."""


class FailFastProcessGroup:
    """`ProcessGroup` whose ranks exchange an opcode before every collective operation.

    A failing rank sends `_FAILED` as its next opcode, which unblocks the other ranks.

    Attributes:
        should_log: Whether this rank prints messages. True on rank 0 or, after a failure, on the
            lowest failing rank.
    """

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self.global_rank = strategy.global_rank
        self.world_size = strategy.world_size
        self.should_log = self.global_rank == 0

    def reduce(self, tensor: Tensor, *, reduce_op: str) -> Tensor:
        self._verify_opcode(tensor.numel())
        return self._strategy.reduce(tensor, reduce_op=reduce_op)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        self._verify_opcode(_BROADCAST)
        return self._strategy.broadcast(obj, src)

    def reduce_any(self, flag: bool) -> bool:
        """Return whether `flag` is true on any rank."""
        local_flag = torch.tensor(float(flag), device=self._strategy.root_device)
        return bool(self.reduce(local_flag, reduce_op="sum"))

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise on all ranks if the block raises on any rank."""
        try:
            yield
        except CollectiveMismatchError:
            raise
        except Exception:
            self._gather_opcodes(_FAILED)
            raise
        self._verify_opcode(_DONE)

    def _verify_opcode(self, opcode: int) -> None:
        opcodes = self._gather_opcodes(opcode)
        if _FAILED in opcodes:
            raise CollectiveMismatchError(f"pretraining stopped on rank {opcodes.index(_FAILED)}")
        if len(set(opcodes)) > 1:
            raise CollectiveMismatchError(
                "the ranks have different numbers of batches. Give all ranks the same number"
            )

    def _gather_opcodes(self, opcode: int) -> list[int]:
        if self.world_size == 1:
            return [opcode]
        local_opcode = torch.tensor(opcode, device=self._strategy.root_device)
        opcodes = self._strategy.all_gather(local_opcode).tolist()
        logging_rank = opcodes.index(_FAILED) if _FAILED in opcodes else 0
        self.should_log = self.global_rank == logging_rank
        return opcodes
