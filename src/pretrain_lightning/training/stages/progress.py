"""A single progress display for all stages of a run."""

import sys
import time
from collections.abc import Mapping
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from pretrain_lightning.training.stages.base import RecordObserver, Stage

_LOG_INTERVAL_SECONDS = 30


class ProgressDisplay(RecordObserver):
    """A progress bar on a terminal, and otherwise one log line per stage and per 30 seconds.

    Args:
        title: Prefix of the status line.
        stage_macs: Multiply-adds of each stage, by name and in order. Only their ratios matter.
        bar: Whether to draw a bar if stderr is a terminal.
    """

    def __init__(self, title: str, stage_macs: Mapping[str, float], *, bar: bool = True) -> None:
        self._title = title
        self._stage_macs = stage_macs
        console = Console(file=sys.stderr)
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,
            disable=not (bar and console.is_terminal),
        )
        self._task_id = self._bar.add_task(title, total=sum(stage_macs.values()))
        self._start_time: float | None = None
        self._initial_macs = 0.0
        self._last_log_time = time.monotonic()

    def __enter__(self) -> ProgressDisplay:
        self._bar.start()
        return self

    def __exit__(self, *_: Any) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Stage)
        if self._start_time is None:
            self._start_time = time.monotonic()
            self._initial_macs = self._count_completed_macs(pl_module)
        self._bar.update(self._task_id, description=self._format_status(pl_module))

    def on_epoch_recorded(self, stage: Stage) -> None:
        now = time.monotonic()
        if not self._bar.disable:
            self._bar.update(
                self._task_id,
                completed=self._count_completed_macs(stage),
                description=self._format_status(stage),
            )
        elif (
            stage.record.epochs == stage.trainer.max_epochs
            or stage.trainer.should_stop
            or now - self._last_log_time > _LOG_INTERVAL_SECONDS
        ):
            print(self._format_status(stage), file=sys.stderr, flush=True)
            self._last_log_time = now

    def _count_completed_macs(self, stage: Stage) -> float:
        record = stage.record
        names = list(self._stage_macs)
        previous_macs = sum(self._stage_macs[name] for name in names[: names.index(record.name)])
        fraction = record.epochs / max(stage.trainer.max_epochs or 0, record.epochs, 1)
        return previous_macs + self._stage_macs[record.name] * fraction

    def _format_status(self, stage: Stage) -> str:
        record = stage.record
        fields = [self._title, record.name, f"epoch {record.epochs}/{stage.trainer.max_epochs}"]
        fields += [f"{name} {curve[-1]:.4g}" for name, curve in list(record.curves.items())[:2]]
        assert self._start_time is not None
        completed_macs = self._count_completed_macs(stage)
        if completed_macs > self._initial_macs:
            elapsed_seconds = time.monotonic() - self._start_time
            seconds_per_mac = elapsed_seconds / (completed_macs - self._initial_macs)
            remaining_macs = sum(self._stage_macs.values()) - completed_macs
            minutes, seconds = divmod(round(seconds_per_mac * remaining_macs), 60)
            fields.append(f"{minutes}:{seconds:02} left")
        return "  ".join(fields)
