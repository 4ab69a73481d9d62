"""Replay of entire updates as CUDA graphs, which removes Python's kernel launch overhead."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Libraries and the optimiser allocate memory in their first calls, which a capture does not allow.
_WARMUP_CALL_COUNT = 3


class CudaGraphCache:
    """A wrapper of `update` that captures and replays one CUDA graph per batch shape.

    Args:
        update: Trains on one batch. Every call must run the same operations.
        generator: The generator from which `update` draws random numbers.
    """

    def __init__(self, update: Callable[[Any], None], generator: torch.Generator) -> None:
        self._update = update
        self._generator = generator
        self._call_counts: Counter[Any] = Counter()
        self._graphs: dict[Any, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}

    def __call__(self, batch: Tensor | tuple[Tensor, ...]) -> None:
        tensors = [batch] if isinstance(batch, Tensor) else batch
        shapes = tuple(tensor.shape for tensor in tensors)
        self._call_counts[shapes] += 1
        if self._call_counts[shapes] <= _WARMUP_CALL_COUNT:
            self._update(batch)
            return
        if shapes not in self._graphs:
            graph = torch.cuda.CUDAGraph()
            static_inputs = [tensor.clone() for tensor in tensors]
            static_batch = static_inputs[0] if isinstance(batch, Tensor) else tuple(static_inputs)
            graph.register_generator_state(self._generator)
            # `torch.cuda.graph` would collect garbage and empty the cache for each capture.
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                graph.capture_begin()
                self._update(static_batch)
                graph.capture_end()
            torch.cuda.current_stream().wait_stream(stream)
            self._graphs[shapes] = graph, static_inputs
        graph, static_inputs = self._graphs[shapes]
        for static_input, tensor in zip(static_inputs, tensors, strict=True):
            static_input.copy_(tensor)
        graph.replay()
