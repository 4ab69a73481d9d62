"""Logging of per-epoch metrics to loggers that outlive the Trainer of each stage."""

from collections.abc import Iterable, Sequence
from typing import Any

from pretrain_lightning.training.stages.base import RecordObserver, Stage, StageRecord


def log_record(
    loggers: Sequence[Any], record: StageRecord, epochs: Iterable[int], prefix: str = ""
) -> None:
    """Log `<prefix><stage>/<metric>` and `<prefix><stage>/epoch` for the zero-based `epochs`."""
    for epoch in epochs:
        epoch_values = {name: curve[epoch] for name, curve in record.curves.items()}
        values = {"epoch": epoch + 1, **epoch_values}
        metrics = {f"{prefix}{record.name}/{name}": value for name, value in values.items()}
        for logger in loggers:
            logger.log_metrics(metrics, step=epoch + 1)


class LogCurves(RecordObserver):
    """A callback that calls `log_record` after each epoch.

    `loggers` are not passed to the Trainer, which would finalise them and reset their steps.
    """

    def __init__(self, loggers: Sequence[Any], prefix: str = "") -> None:
        self._loggers = loggers
        self._prefix = prefix

    def on_epoch_recorded(self, stage: Stage) -> None:
        log_record(self._loggers, stage.record, [stage.record.epochs - 1], self._prefix)
