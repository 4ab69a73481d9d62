"""The interface through which the budget and the stage selection evaluate initial weights."""

from typing import Protocol

import numpy as np

from pretrain_lightning.callback.simulated_fit import SimulatedFit


class WeightEvaluator(Protocol):
    """Evaluator that simulates the fit from the module's current weights, and scores the result."""

    simulated_fit: SimulatedFit

    @property
    def cluster_ids(self) -> np.ndarray | None:
        """Id of each sample's group of dependent samples, or None if all are independent."""

    def compute_validation_losses(self, run_index: int, update_count: int, /) -> np.ndarray:
        """Train a copy of the current weights for `update_count` updates, and evaluate it.

        Args:
            run_index: The fold to hold out or, for a validation loader, the index of the seed.
            update_count: Number of optimiser updates.

        Returns:
            Losses of shape (samples,), which are NaN for samples that this run does not score.
        """

    def estimate_seconds(self, timed_update_count: int) -> tuple[float, float]:
        """Return the seconds per update, and the seconds for one run's set-up and scoring."""
