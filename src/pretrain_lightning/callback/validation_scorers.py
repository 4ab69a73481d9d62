"""Scores of the module's current weights on the validation batches, and the choice of a metric.

A scorer returns an array whose mean is the metric's loss. Its elements are samples, batches or
jackknife pseudo-values, in the order of the data, so that differences give a paired interval.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from pretrain_lightning.callback.deadline import DeadlineExceededError
from pretrain_lightning.callback.module_adapter import LightningModuleAdapter
from pretrain_lightning.callback.paired_difference import MAX_LOSS, VerdictMetric
from pretrain_lightning.callback.process_group import CollectiveMismatchError
from pretrain_lightning.callback.task_inference import HeadTask
from pretrain_lightning.callback.traced_batches import trace_batch
from pretrain_lightning.callback.validation_batches import (
    UnusableValidationError,
    count_batch_samples,
)
from pretrain_lightning.callback.validation_epoch import (
    RETURNED_LOSS,
    LoggedSeries,
    enter_validation_stage,
    start_validation_epoch,
)
from pretrain_lightning.data.batches.pytree import clone_tree
from pretrain_lightning.errors import InputError, format_list
from pretrain_lightning.tracing.encoder_tracer import EncoderTracer
from pretrain_lightning.tracing.graph_tracer import Node

_TOTAL_LOSS_PATTERN = re.compile(
    r"((val|valid|validation|eval|dev|total|avg|mean|epoch)\W?_?)*loss"
    r"(\W?_?(val|valid|validation|total))*",
    re.IGNORECASE,
)


class Scorer(Protocol):
    @property
    def metric(self) -> VerdictMetric: ...

    @property
    def sample_count(self) -> int:
        """Number of validation samples that the metric is computed from."""

    def compute_losses(self) -> np.ndarray:
        """Return the scores of the current weights, for which lower is better."""


class Monitor(NamedTuple):
    """The callback's `monitor` and `mode`."""

    name: str
    mode: Literal["min", "max"] | None


@dataclass
class SampleErrorScorer:
    """Error of each sample, from the output layer's values in `validation_step`.

    Attributes:
        batches_by_loader: The validation batches. Only those of the first loader are scored.
        output_node: The call of the network's output layer.
        targets: The targets of each scored batch, in the layout of `task`.
    """

    adapter: LightningModuleAdapter
    batches_by_loader: list[list[Any]]
    output_node: Node
    task: HeadTask
    targets: list[Tensor]

    @property
    def metric(self) -> VerdictMetric:
        return VerdictMetric.from_task(is_classification=self.task.is_classification)

    @property
    def sample_count(self) -> int:
        return sum(int(self.task.get_label_mask(targets).any(0).sum()) for targets in self.targets)

    def compute_losses(self) -> np.ndarray:
        pairs = zip(self.compute_outputs(), self.targets, strict=True)
        return torch.cat([self.task.compute_sample_losses(*pair) for pair in pairs]).numpy()

    def compute_outputs(self) -> list[Tensor]:
        """Return the output layer's result for each batch."""
        outputs = []
        calls: list[Tensor] = []
        output_layer: Any = self.output_node.target
        with (
            start_validation_epoch(self.adapter, len(self.batches_by_loader)) as epoch,
            output_layer.register_forward_hook(lambda _, __, output: calls.append(output.clone())),
        ):
            for batch_index, batch in enumerate(self.batches_by_loader[0]):
                calls.clear()
                epoch.run_step(batch, batch_index, 0)
                outputs.append(calls[self.output_node.call_index])
        return outputs


@dataclass
class BatchMeanScorer:
    """Logged metric that is a weighted mean over the batches of the loader `loader_index`."""

    adapter: LightningModuleAdapter
    batches_by_loader: list[list[Any]]
    metric: VerdictMetric
    loader_index: int

    @property
    def sample_count(self) -> int:
        return sum(map(count_batch_samples, self.batches_by_loader[self.loader_index]))

    def compute_losses(self) -> np.ndarray:
        batches = self.batches_by_loader[self.loader_index]
        with start_validation_epoch(self.adapter, len(self.batches_by_loader)) as epoch:
            for batch_index, batch in enumerate(batches):
                epoch.run_step(batch, batch_index, self.loader_index)
        series = epoch.logs.get(self.metric.name)
        entries = [
            (batch_index, self.metric.sign * value, batch_size)
            for batch_index, value, batch_size in (series.entries if series else ())
        ]
        return _linearize_weighted_mean(entries, len(batches))


@dataclass
class JackknifeScorer:
    """Logged metric of a whole epoch, such as an AUROC, with a delete-a-block jackknife.

    Attributes:
        max_block_count: Maximum number of contiguous blocks. Each one costs a further epoch.
        needs_end_hook: Whether the metric is logged in `on_validation_epoch_end`.
    """

    adapter: LightningModuleAdapter
    batches_by_loader: list[list[Any]]
    metric: VerdictMetric
    max_block_count: int
    needs_end_hook: bool

    @property
    def sample_count(self) -> int:
        return sum(count_batch_samples(batch) for part in self.batches_by_loader for batch in part)

    def compute_losses(self) -> np.ndarray:
        """Return the jackknife's pseudo-values, centred on the loss of the whole epoch."""
        loss = self._compute_epoch_loss(self.batches_by_loader)
        block_count = min(self.max_block_count, *map(len, self.batches_by_loader))
        if block_count < 2:
            return np.array([loss])
        partial_losses = np.array(
            [
                self._compute_epoch_loss(self._delete_block(block_index, block_count))
                for block_index in range(block_count)
            ]
        )
        return loss + (block_count - 1) * (partial_losses.mean() - partial_losses)

    def _delete_block(self, block_index: int, block_count: int) -> list[list[Any]]:
        return [
            [
                batch
                for batch_index, batch in enumerate(batches)
                if batch_index * block_count // len(batches) != block_index
            ]
            for batches in self.batches_by_loader
        ]

    def _compute_epoch_loss(self, batches_by_loader: list[list[Any]]) -> float:
        with start_validation_epoch(self.adapter, len(batches_by_loader)) as epoch:
            epoch.run_steps(batches_by_loader)
            if self.needs_end_hook:
                epoch.run_end_hook()
            series = epoch.logs.get(self.metric.name)
            return float(
                _clip_losses(self.metric.sign * series.compute_value() if series else np.nan)
            )


@dataclass
class TrainingLossScorer:
    """Loss of `training_step` in evaluation mode, for a `validation_step` that reports none."""

    adapter: LightningModuleAdapter
    batches: list[Any]
    metric = VerdictMetric("training_step's loss", "min")

    @property
    def sample_count(self) -> int:
        return sum(map(count_batch_samples, self.batches))

    def compute_losses(self) -> np.ndarray:
        entries = []
        with enter_validation_stage(self.adapter):
            self.adapter.module.eval()
            for batch_index, batch in enumerate(self.batches):
                output = self.adapter.compute_loss(clone_tree(batch))
                loss = output["loss"] if isinstance(output, Mapping) else output
                if loss is not None:
                    loss = float(loss.detach().sum())
                    entries.append((batch_index, loss, count_batch_samples(batch)))
        return _linearize_weighted_mean(entries, len(self.batches))


class _SeriesSummary(NamedTuple):
    """Properties of a `LoggedSeries` that rank 0 sends to the other ranks."""

    batch_mean_loader_index: int | None
    needs_end_hook: bool
    higher_is_better: bool | None
    values: tuple[float, ...]


@dataclass
class ScorerFactory:
    """Choice of the scorer, by running the user's steps with the initial weights.

    Attributes:
        task: The task of the training batches, or None if it is unknown.
        max_block_count: See `JackknifeScorer`.
    """

    adapter: LightningModuleAdapter
    tracer: EncoderTracer
    task: HeadTask | None
    batches_by_loader: list[list[Any]]
    max_block_count: int

    def make_monitor_scorer(self, monitor: Monitor) -> Scorer:
        """Return the scorer of `monitor`. Raise InputError if the module does not log it."""
        summaries = self._summarize_logs(with_end_hook=False)
        if monitor.name not in summaries:
            summaries = self._summarize_logs(with_end_hook=True)
        if monitor.name not in summaries:
            names = format_list(name for name in summaries if name != RETURNED_LOSS) or "nothing"
            raise InputError(
                f"monitor={monitor.name!r} is logged neither in validation_step nor in "
                f"on_validation_epoch_end. They log: {names}."
            )
        summary = summaries[monitor.name]
        mode = monitor.mode or self._infer_mode(monitor.name, summary)
        return self._make_logged_scorer(VerdictMetric(monitor.name, mode), summary)

    def make_default_scorer(self) -> Scorer:
        """Return the first scorer that works: the error, the validation loss, the training loss."""
        candidates = (self._make_error_scorer, self._make_loss_scorer, self._make_training_scorer)
        for make_scorer in candidates:
            try:
                scorer = make_scorer()
            except DeadlineExceededError, CollectiveMismatchError:
                raise
            except Exception:  # The user's steps need not accept each other's batches.
                scorer = None
            if not self.adapter.process_group.reduce_any(scorer is None):
                assert scorer
                return scorer
        raise UnusableValidationError("validation_step reports no loss. Name a metric in monitor=")

    def _make_error_scorer(self) -> Scorer | None:
        """Infer the targets from `training_step`, if both steps compute the same outputs."""
        task = self.task
        output_point = self.tracer.graph.output
        if not (task and output_point):
            return None
        traced_outputs = []
        all_targets = []
        with enter_validation_stage(self.adapter):
            self.adapter.module.eval()
            for batch in self.batches_by_loader[0]:
                trace = trace_batch(self.tracer, batch)
                targets = task.infer_targets(trace.replay_loss, trace.output) if trace else None
                if trace is None or targets is None:
                    return None
                traced_outputs.append(trace.output)
                all_targets.append(targets)
        scorer = SampleErrorScorer(
            self.adapter, self.batches_by_loader, output_point.node, task, all_targets
        )
        outputs = scorer.compute_outputs()
        for output, traced_output, targets in zip(
            outputs, traced_outputs, all_targets, strict=True
        ):
            if output.shape != traced_output.shape:
                return None
            label_mask = task.get_label_mask(targets)
            actual = task.reshape_output(output)[label_mask]
            expected = task.reshape_output(traced_output)[label_mask]
            if (actual - expected).norm() > 1e-3 * expected.norm():
                return None
        return scorer if scorer.sample_count else None

    def _make_loss_scorer(self) -> Scorer | None:
        summaries = self._summarize_logs(with_end_hook=False)
        if not (name := _find_loss_name(summaries)):
            return None
        return self._make_logged_scorer(VerdictMetric(name, "min"), summaries[name])

    def _make_training_scorer(self) -> Scorer | None:
        scorer = TrainingLossScorer(self.adapter, self.batches_by_loader[0])
        with self.adapter.fork_training_state():
            return scorer if scorer.compute_losses().max() < MAX_LOSS else None

    def _make_logged_scorer(self, metric: VerdictMetric, summary: _SeriesSummary) -> Scorer:
        arguments = (self.adapter, self.batches_by_loader, metric)
        if summary.batch_mean_loader_index is not None:
            return BatchMeanScorer(*arguments, summary.batch_mean_loader_index)
        return JackknifeScorer(*arguments, self.max_block_count, summary.needs_end_hook)

    def _summarize_logs(self, *, with_end_hook: bool) -> dict[str, _SeriesSummary]:
        """Run an epoch and return rank 0's logs, since other ranks may log less."""

        def summarize_series(series: LoggedSeries) -> _SeriesSummary:
            return _SeriesSummary(
                series.loader_index if series.is_batch_mean else None,
                with_end_hook,
                getattr(series.metric, "higher_is_better", None),
                tuple(value for _, value, _ in series.entries),
            )

        with start_validation_epoch(self.adapter, len(self.batches_by_loader)) as epoch:
            epoch.run_steps(self.batches_by_loader)
            if with_end_hook:
                epoch.run_end_hook()
        summaries = {name: summarize_series(series) for name, series in epoch.logs.items()}
        return self.adapter.process_group.broadcast(summaries)

    def _infer_mode(self, name: str, summary: _SeriesSummary) -> Literal["min", "max"]:
        """Return the direction that the metric or another callback declares, or else "min"."""
        if summary.higher_is_better is not None:
            return "max" if summary.higher_is_better else "min"
        is_maximized = any(
            getattr(callback, "monitor", None) == name and getattr(callback, "mode", None) == "max"
            for callback in self.adapter.trainer.callbacks
        )
        return "max" if is_maximized else "min"


def _find_loss_name(summaries: Mapping[str, _SeriesSummary]) -> str | None:
    """Return the name of the first loader's total loss, or None.

    A returned value that is also logged, under a name without "loss", may be an accuracy.
    """
    for name in summaries:
        if _TOTAL_LOSS_PATTERN.fullmatch(name.removesuffix("/dataloader_idx_0")):
            return name
    returned = summaries.get(RETURNED_LOSS)
    other_values = [each.values for name, each in summaries.items() if "loss" not in name.lower()]
    return RETURNED_LOSS if returned and returned.values not in other_values else None


def _clip_losses(losses: Any) -> Any:
    """Treat NaN as the worst loss, and keep all values finite."""
    return np.nan_to_num(losses, nan=MAX_LOSS).clip(-MAX_LOSS, MAX_LOSS)


def _linearize_weighted_mean(
    entries: Sequence[tuple[int, float, int]], batch_count: int
) -> np.ndarray:
    """Return one value per batch, whose plain mean has the value and variance of a weighted mean.

    Args:
        entries: Batch index, loss and weight of each term. A batch may have several, or none.
        batch_count: Number of batches.
    """
    if not entries:
        return np.full(batch_count, MAX_LOSS)
    batch_indices, losses, weights = map(np.array, zip(*entries, strict=True))
    losses = _clip_losses(losses)
    mean = np.average(losses, weights=weights)
    residuals = np.bincount(batch_indices, weights * (losses - mean), minlength=batch_count)
    return mean + residuals * batch_count / weights.sum()
