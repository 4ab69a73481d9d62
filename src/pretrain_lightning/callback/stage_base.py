"""Base class of the callback's stages."""

from abc import ABC, abstractmethod
from typing import Any

from pretrain_lightning.callback.allocation import StageAllocation
from pretrain_lightning.callback.context import StageContext
from pretrain_lightning.callback.holdout_folds import NO_HOLDOUT
from pretrain_lightning.training.stages.base import StageRecord

TRAINER_SETUP_SECONDS = 0.05


class CallbackStage(ABC):
    """Unit of training that is accepted or rolled back as a whole. It may run several `Stage`s.

    Args:
        context: The traced network and its data.
        requires_improvement: Whether acceptance requires a lower held-out error. Otherwise, only a
            higher error causes a rollback.
        runs_all_folds: Whether the compute budget allows one full run per fold, and one on all
            labels. Otherwise, the stage runs on one fold, followed by a short refit.
        is_optional: Whether the stage is dropped if the plan exceeds `max_time`.
    """

    name: str
    trains_encoder = True
    """Whether the stage updates the encoder's parameters, and not only the head's."""

    def __init__(
        self,
        context: StageContext,
        *,
        requires_improvement: bool,
        runs_all_folds: bool = True,
        is_optional: bool = False,
    ) -> None:
        self.context = context
        self.requires_improvement = requires_improvement
        self.runs_all_folds = runs_all_folds
        self.is_optional = is_optional

    @property
    def mac_counts(self) -> dict[str, float]:
        """Approximate multiply-adds by `Stage` name, which weight the progress display."""
        return {}

    @property
    @abstractmethod
    def used_arguments(self) -> set[str]:
        """Names of the callback's arguments that have an effect on this stage."""

    @abstractmethod
    def format_plan(self) -> list[str]:
        """Return this stage's lines of the printed plan. They are part of the cache key."""

    @abstractmethod
    def estimate_seconds(self, allocation: StageAllocation) -> tuple[float, float]:
        """Return the estimated seconds of the work that all runs have in common, and of one run."""

    def estimate_tracing_seconds(self, allocation: StageAllocation) -> float:
        """Return the seconds for tracing the training batches of every held-out fold."""
        fold_count = sum(fold != NO_HOLDOUT for fold in allocation.folds)
        return fold_count * self.context.labelled_batches.tracing_seconds

    @abstractmethod
    def scale_length(self, fraction: float) -> None:
        """Reduce the stage to `fraction` of its work."""

    @abstractmethod
    def fit(
        self, validation_fold: int, allocation: StageAllocation, cache_key: Any
    ) -> list[StageRecord]:
        """Train from the module's current weights.

        Args:
            validation_fold: The fold whose labels are held out. `NO_HOLDOUT` requests a refit on
                all labels if it is not in `allocation.folds`.
            allocation: The stage's folds and time limits.
            cache_key: Key of this run's checkpoint in `context.cache`.
        """
