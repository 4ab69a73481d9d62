"""The holdout folds and the time limits that the budget allocates to one stage."""

from dataclasses import dataclass

from pretrain_lightning.callback.holdout_folds import NO_HOLDOUT

REFIT_FRACTION = 0.3
"""Fraction of a stage's update count, and of its learning rate, in a refit on all labels."""


@dataclass(frozen=True)
class StageAllocation:
    """Folds and time limits of one stage.

    Attributes:
        folds: Validation folds, with one full training run per fold. Without `NO_HOLDOUT` among
            them, an accepted stage ends with a short refit on all labels.
        reserved_seconds: Seconds of `max_time` that must remain when the runs on `folds` end.
        margin_seconds: Seconds of `max_time` that must remain after the stage's holdout evaluation
            and refit.
    """

    folds: tuple[int, ...]
    reserved_seconds: float = 0.0
    margin_seconds: float = 0.0

    @property
    def run_count(self) -> float:
        """Number of training runs, where a refit counts as `REFIT_FRACTION` of a run."""
        return len(self.folds) + (0 if NO_HOLDOUT in self.folds else REFIT_FRACTION)
