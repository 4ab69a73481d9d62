"""The base class of objectives that train any encoder on augmented views."""

from typing import Any

from torch import Tensor

from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.nn.stack import Stack
from pretrain_lightning.objectives.base import (
    Gradients,
    JointObjective,
    Requirements,
    Scope,
    differentiate_loss,
)

_SCALE_PENALTY_WEIGHT = 0.03


class AugmentedObjective(JointObjective):
    """An objective for any encoder, on views from the transforms of the inputs' modalities."""

    @classmethod
    def get_requirements(cls) -> Requirements:
        return Requirements(Scope.ENCODER, forward_pass_count=2, needs_views=True)

    def compute_monitors(
        self, layer: Any, train_batch: Tensor, validation_batch: Tensor, rng: RandomGenerator
    ) -> dict[str, Tensor]:
        return {}  # The decoders of all layers but the first are untrained.

    def _differentiate_with_penalties(
        self, loss: Tensor, layer: Any, v: Any, features: Tensor
    ) -> Gradients:
        """Differentiate `loss`, plus a scale penalty and the first layer's reconstruction error."""
        # The supervised head is initialised for `features` with a mean square of about 1.
        log_mean_square = (features.float().square().mean() + 1e-8).log()
        loss = loss + _SCALE_PENALTY_WEIGHT * log_mean_square.square()
        if isinstance(layer, Stack):  # The `score` command uses the first layer's decoder.
            error = (layer[0].decode(layer[0].encode(v)) - v).float().square().mean()
            loss = loss + error / (v.float().var() + 1e-6)
        return differentiate_loss(loss, [*layer.parameters(), *self.parameters()])
