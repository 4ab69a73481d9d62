"""Temperature scaling after an update, which trains on all its labels."""

import numpy as np
import torch
from torch import Tensor

from pretrain_lightning.data.rows import get_chunk_size
from pretrain_lightning.evaluation.calibration import LogitCorrection
from pretrain_lightning.model.model import Model
from pretrain_lightning.nn.network import get_networks
from pretrain_lightning.training.trials import remove_class_weights

MAX_CALIBRATION_COUNT = 1_000
_MIN_CALIBRATION_COUNT = 15


def select_calibration_indices(
    holdout_indices: np.ndarray, fingerprints: np.ndarray, seed: int
) -> np.ndarray:
    """Return up to half of `holdout_indices`, with all their duplicates, or none if too few.

    Args:
        holdout_indices: Indices of the labelled samples that the old model has not trained on.
        fingerprints: Hashes of all samples of the update.
        seed: Random seed of the selection.
    """
    holdout_hashes = fingerprints[holdout_indices]
    distinct_hashes = np.random.default_rng(seed).permutation(np.unique(holdout_hashes))
    calibration_count = min(len(distinct_hashes) // 2, MAX_CALIBRATION_COUNT)
    if calibration_count < _MIN_CALIBRATION_COUNT:
        return holdout_indices[:0]
    return holdout_indices[np.isin(holdout_hashes, distinct_hashes[:calibration_count])]


@torch.no_grad()
def compute_logits(model: Model, inputs: np.ndarray) -> Tensor:
    """Return the members' mean logits without class weights, of shape (samples, outputs)."""
    networks = get_networks(remove_class_weights(model))
    chunks = torch.from_numpy(inputs).split(get_chunk_size(model.stack.max_width))
    return torch.stack([torch.cat(list(map(network, chunks))) for network in networks]).mean(0)


def match_temperature(model: Model, old_model: Model, inputs: np.ndarray) -> float:
    """Return the temperature that keeps `model`'s logits on `inputs` within `old_model`'s scale."""
    assert model.metadata.target
    scales = []
    for classifier in (model, old_model):
        logits = compute_logits(classifier, inputs)
        if model.metadata.target.classes:  # Softmax ignores a sample's mean logit.
            logits = logits - logits.mean(1, keepdim=True)
        scales.append(float(logits.abs().mean()))
    return max(1.0, scales[0] / scales[1]) if scales[1] else 1.0


def apply_temperature(model: Model, temperature: float) -> None:
    """Divide the logits of `model` by `temperature` in place, leaving its class weights intact."""
    assert model.metadata.target
    log_weights = torch.tensor(model.metadata.target.class_weights or [1.0]).log()
    for network in get_networks(model.module):
        LogitCorrection(temperature, log_weights * (1 - 1 / temperature)).fold_into(network.head)
