"""Labelled batches with their traced losses and inferred targets."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pretrain_lightning.callback.task_inference import HeadTask
from pretrain_lightning.data.batches.inputs import EncoderInputs
from pretrain_lightning.tracing.encoder_tracer import EncoderTracer, NoLossError
from pretrain_lightning.tracing.graph_tracer import Value
from pretrain_lightning.tracing.isolation import evaluation_mode
from pretrain_lightning.tracing.replay import Replay


@dataclass
class TracedBatch:
    """Replayable computation from one batch's frozen features to its loss.

    Attributes:
        replay_head: Function that returns the network's output, or the loss if the network has no
            single output layer.
        replay_loss: Function from the result of `replay_head` to the loss.
        inputs: Encoder inputs of the batch.
        output: Result of `replay_head` at tracing time.
    """

    replay_head: Replay
    replay_loss: Replay
    inputs: EncoderInputs
    output: Tensor


class LossStatistics(NamedTuple):
    """Statistics of the user's loss on one batch."""

    scale: float
    """Result of `HeadTask.compute_loss_scale`, or 0 for a batch without labels."""
    traced_loss: float
    labelled_count: int


class TracedBatches:
    """Batches on which a stage trains with the user's loss.

    Args:
        tracer: The tracer of the user's `training_step`.
        batches: The batches, as the fit's loader yields them.
        traces: Trace of each batch.
        task: The inferred task, or None if the network has several heads or the loss no targets.
        targets: Targets of each batch, in the layout of `HeadTask`. Empty without `task`.
    """

    def __init__(
        self,
        tracer: EncoderTracer,
        batches: list[Any],
        traces: list[TracedBatch],
        task: HeadTask | None,
        targets: list[Tensor],
    ) -> None:
        self._tracer = tracer
        self.batches = batches
        self.traces = traces
        self.task = task
        self.targets = targets

    def retrace_batches(self) -> None:
        """Update `traces`. Required after every change to the encoder's weights."""
        self.traces = [
            trace_batch(self._tracer, batch) or previous_trace
            for batch, previous_trace in zip(self.batches, self.traces, strict=True)
        ]
        vars(self).pop("loss_statistics", None)

    @cached_property
    def is_aligned(self) -> bool:
        """Whether every batch has one output for each input sample."""
        return all(trace.output.shape[:1] == trace.inputs[0].shape[:1] for trace in self.traces)

    @property
    def is_batch_independent(self) -> bool:
        """Whether any subset of a batch's inputs gives the same subset of its outputs."""
        return self._tracer.graph.is_batch_independent and self.is_aligned

    @cached_property
    def class_count(self) -> int:
        """Number of classes, or 0 unless the task is classification."""
        if not (self.task and self.task.is_classification):
            return 0
        return self.task.reshape_output(self.traces[0].output).shape[-1]

    @property
    def is_single_label(self) -> bool:
        """Whether the task is to predict one class for each sample."""
        return bool(self.class_count) and len(self.targets[0]) == 1

    @cached_property
    def target_std(self) -> float:
        """Standard deviation of the regression targets, or 1 if they are constant."""
        values = torch.cat([targets.flatten() for targets in self.targets]).cpu().double()
        return float((values - values.nanmean()).square().nanmean().sqrt()) or 1.0

    @cached_property
    def loss_statistics(self) -> list[LossStatistics]:
        """Statistics of each batch."""
        assert self.task
        statistics = []
        for trace, targets in zip(self.traces, self.targets, strict=True):
            labelled_count = int(self.task.get_label_mask(targets).any(0).sum())
            scale: float = 0
            if labelled_count:
                scale = self.task.compute_loss_scale(
                    trace.replay_loss, trace.output, targets, self.target_std
                )
            traced_loss = float(trace.replay_loss(trace.output).detach().sum())
            statistics.append(LossStatistics(scale, traced_loss, labelled_count))
        return statistics

    def get_label_masks(self) -> list[Tensor]:
        """Return each batch's mask of the samples that have a label, on the CPU."""
        assert self.task
        return [self.task.get_label_mask(targets).any(0).cpu() for targets in self.targets]


def trace_batch(tracer: EncoderTracer, batch: Any) -> TracedBatch | None:
    """Trace `training_step` on `batch`. Return None without an output or a finite loss."""
    graph = tracer.graph
    modules = tracer.module.modules()
    leaf_modules = (module for module in modules if next(module.children(), None) is None)
    with evaluation_mode(leaf_modules):
        try:
            graph_tracer, loss = tracer.trace_step(batch)
        except NoLossError:
            return None
    nodes = graph_tracer.nodes
    output: Value | None = loss
    if graph.output:
        output_call = (graph.output.node.target, graph.output.node.call_index)
        output_nodes = [node for node in nodes if (node.target, node.call_index) == output_call]
        output = output_nodes[0].results[0] if output_nodes else None
    if output is None or not loss.tensor.isfinite().all():
        return None
    return TracedBatch(
        replay_head=Replay(nodes, None, output, set(graph.head_parameters)),
        replay_loss=Replay(nodes, output, loss),
        inputs=tracer.extract_inputs(batch),
        output=output.tensor.detach(),
    )
