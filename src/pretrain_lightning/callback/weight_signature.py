"""A subsample of pretrained weights, which shows whether a module was reset before a later fit."""

import torch
from torch import Tensor, nn

from pretrain_lightning.tracing.isolation import Weights, get_named_tensors

_SIGNATURE_ATTRIBUTE = "_pretraining_marks"  # Pickled modules contain this name.
_MAX_VALUES_PER_MATRIX = 256
_MIN_COSINE_SIMILARITY = 0.5  # Reinitialised weights have a similarity of about 0.


def store_weight_signature(module: nn.Module, new_weights: Weights) -> bool:
    """Store on `module` the old and new values of a subsample of each matrix that will change.

    Returns:
        Whether `new_weights` changes any matrix.
    """
    tensors = get_named_tensors(module)
    signature = {}
    for name, new_weight in new_weights.items():
        if new_weight.dim() > 1:
            old_values = _subsample_values(tensors[name])
            new_values = _subsample_values(new_weight)
            if not torch.equal(old_values, new_values):
                signature[name] = (old_values, new_values)
    vars(module)[_SIGNATURE_ATTRIBUTE] = signature
    return bool(signature)


def has_pretrained_weights(module: nn.Module) -> bool:
    """Return whether `module` has a signature whose new values all its matrices still resemble."""
    tensors = get_named_tensors(module)
    signature = vars(module).get(_SIGNATURE_ATTRIBUTE, {})

    def matches_signature(name: str, old_values: Tensor, new_values: Tensor) -> bool:
        if name not in tensors:
            return False
        values = _subsample_values(tensors[name])
        if values.shape != new_values.shape or torch.equal(values, old_values):
            return False
        return bool(torch.cosine_similarity(values, new_values, 0) > _MIN_COSINE_SIMILARITY)

    return bool(signature) and all(
        matches_signature(name, old_values, new_values)
        for name, (old_values, new_values) in signature.items()
    )


def _subsample_values(matrix: Tensor) -> Tensor:
    if nn.parameter.is_lazy(matrix):
        return torch.empty(0)
    stride = 1 + matrix.numel() // _MAX_VALUES_PER_MATRIX
    return matrix.detach().flatten()[::stride].to("cpu", torch.float32, copy=True)
