"""Feature distillation from a frozen teacher."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.objectives.augmented import AugmentedObjective
from pretrain_lightning.objectives.base import Gradients, Requirements, Scope
from pretrain_lightning.objectives.heads import build_head, pool_features
from pretrain_lightning.transforms.modalities import TabularModality

_DISTILLATION_WEIGHT = 10.0  # The cosine loss has a smaller gradient than the other loss terms.


class DistillationBatch(NamedTuple):
    """A batch of inputs, with the teacher's features for each sample."""

    inputs: Tensor
    features: Tensor

    def to(self, *args: Any) -> DistillationBatch:
        return DistillationBatch(self.inputs.to(*args), self.features.to(*args))


class FeatureDistillation(AugmentedObjective):
    """A cosine loss between a projection of the encoder's features and a teacher's features."""

    @classmethod
    def get_requirements(cls) -> Requirements:
        return Requirements(Scope.ENCODER, needs_views=True, needs_teacher=True)

    def setup(self, layer: Any, v: Any) -> None:
        self.projector = build_head(pool_features(layer(v.inputs)).shape[1], v.features.shape[1])

    def compute_gradients(self, layer: Any, v: Any, rng: RandomGenerator) -> Gradients:
        (modality,) = self.modalities
        if isinstance(modality, TabularModality):
            inputs = v.inputs  # Swap noise would invalidate the teacher's features for the row.
        else:
            inputs = modality.transform(v.inputs, rng).inputs
        features = pool_features(layer(inputs))
        projected = self.projector(features).float()
        loss = 1 - functional.cosine_similarity(projected, v.features.to(projected)).mean()
        return self._differentiate_with_penalties(
            _DISTILLATION_WEIGHT * loss, layer, v.inputs, features
        )
