"""Denoising and contrastive learning on two views of each sample."""

import math
from typing import Any

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional

from pretrain_lightning.errors import validate_arguments
from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.objectives.augmented import AugmentedObjective
from pretrain_lightning.objectives.base import Gradients
from pretrain_lightning.objectives.heads import build_head, pool_features

_PROJECTION_WIDTH = 64
_MAX_CONTRASTIVE_PAIRS = 1_024
_TEMPERATURE = 0.2


class TwoViews(AugmentedObjective):
    """Denoising and contrastive learning on two corrupted views of each sample.

    Args:
        reconstruction: Weight of the loss for reconstructing each view from its features.
        contrast: Weight of the InfoNCE loss between the two views (van den Oord et al., 2018).
    """

    @validate_arguments
    def __init__(
        self,
        *,
        reconstruction: NonNegativeFloat = 1,
        contrast: NonNegativeFloat = 1,
        **optimizer: Any,
    ) -> None:
        super().__init__(**optimizer)
        self.reconstruction = reconstruction
        self.contrast = contrast

    def setup(self, layer: Any, v: Any) -> None:
        features = pool_features(layer(v))
        width = features.shape[1]
        output_count = sum(modality.output_count for modality in self.modalities)
        self.decoder = build_head(width, output_count or 1).to(features.dtype)
        self.projector = build_head(width, _PROJECTION_WIDTH).to(features.dtype)

    def compute_gradients(self, layer: Any, v: Any, rng: RandomGenerator) -> Gradients:
        inputs = [v] if isinstance(v, Tensor) else v
        if self.is_batch_independent:  # Encode both views in one forward pass.
            batches = [[torch.cat([x, x]) for x in inputs]]
        else:
            batches = [inputs, inputs]
        has_targets = any(modality.output_count for modality in self.modalities)
        batch_features = []
        loss = torch.zeros((), device=rng.device)
        for batch in batches:
            views = [
                modality.transform(x, rng)
                for modality, x in zip(self.modalities, batch, strict=True)
            ]
            view_inputs, targets = zip(*views, strict=True)
            encoder_input = view_inputs[0] if isinstance(v, Tensor) else view_inputs
            batch_features.append(pool_features(layer(encoder_input)))
            if self.reconstruction and has_targets:
                reconstruction_loss = self._compute_reconstruction_loss(batch_features[-1], targets)
                loss = loss + self.reconstruction / len(batches) * reconstruction_loss
        features = torch.cat(batch_features)
        if self.contrast:
            weight = self.contrast * max(modality.contrast_weight for modality in self.modalities)
            loss = loss + weight * compute_info_nce(self.projector(features))
        return self._differentiate_with_penalties(loss, layer, v, features)

    def _compute_reconstruction_loss(
        self, features: Tensor, targets: tuple[Tensor, ...]
    ) -> Tensor | int:
        """Sum the losses of the modalities whose target has one entry per sample of `features`."""
        output_counts = [modality.output_count for modality in self.modalities]
        outputs = self.decoder(features).split(output_counts, 1)
        return sum(
            modality.loss(output, target)
            for modality, output, target in zip(self.modalities, outputs, targets, strict=True)
            if modality.output_count and len(target) == len(output)
        )


def compute_info_nce(embeddings: Tensor) -> Tensor:
    """Return the InfoNCE loss. The halves of `embeddings` are two views of the same samples."""
    if len(embeddings) > 2 * _MAX_CONTRASTIVE_PAIRS:
        # Subsample, since the similarity matrix of all nodes of a graph could exhaust the memory.
        stride = len(embeddings) // (2 * _MAX_CONTRASTIVE_PAIRS)
        embeddings = embeddings.unflatten(0, (2, -1))[:, ::stride].flatten(0, 1)
    normalized = functional.normalize(embeddings, dim=1)
    similarity = (normalized @ normalized.T / _TEMPERATURE).fill_diagonal_(-math.inf)
    indices = torch.arange(len(embeddings), device=embeddings.device)
    positive_indices = indices.roll(len(embeddings) // 2)
    return functional.cross_entropy(similarity, positive_indices)
