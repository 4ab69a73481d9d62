"""The deadline that the callback's `max_time` sets."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pretrain_lightning.errors import NothingToPretrainError


class DeadlineExceededError(NothingToPretrainError):
    """Expiry of `max_time`. The results of completed stages remain valid."""


class Deadline:
    """Time limit that starts at construction.

    Args:
        max_seconds: The limit, or None for no limit.
        broadcast: Function that returns the value of rank 0, so that all DDP ranks use one clock.
    """

    def __init__(self, max_seconds: float | None, broadcast: Callable[[float], float]) -> None:
        self.max_seconds = max_seconds or math.inf
        self._broadcast = broadcast
        self._start_time = time.monotonic()

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def is_limited(self) -> bool:
        return self.max_seconds < math.inf

    def convert_fraction_to_seconds(self, fraction: float) -> float:
        """Return `fraction` of `max_seconds`, or 0 if there is no limit."""
        return fraction * self.max_seconds if self.is_limited else 0

    def get_remaining_seconds(self, reserved_seconds: float = 0) -> float:
        """Return the seconds until the deadline, minus `reserved_seconds`. Call it on all ranks."""
        if not self.is_limited:
            return math.inf
        return self._broadcast(self.max_seconds - self.elapsed_seconds - reserved_seconds)

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """Remove the limit inside the context."""
        max_seconds = self.max_seconds
        self.max_seconds = math.inf
        try:
            yield
        finally:
            self.max_seconds = max_seconds

    def raise_if_expired(self) -> None:
        if self.get_remaining_seconds() < 0:
            raise DeadlineExceededError(
                f"max_time={self.max_seconds:g} s was exceeded. "
                "Increase max_time, or pass fewer samples in data="
            )
