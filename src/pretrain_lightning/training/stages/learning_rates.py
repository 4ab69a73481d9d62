"""Learning-rate multipliers for the parameters of a user's network."""

from torch import Tensor, nn

_MIN_EMBEDDING_RMS = 0.5
_EMBEDDING_LR_MULTIPLIER = 15.0


def compute_embedding_lr_multipliers(module: nn.Module) -> dict[Tensor, float]:
    """Return a multiplier for each weight with entries as large as those of an `nn.Embedding`.

    Adam's step size does not depend on a weight's scale, so such weights would barely change.
    """
    return {
        parameter: _EMBEDDING_LR_MULTIPLIER
        for parameter in module.parameters()
        if parameter.dim() > 1 and parameter.detach().square().mean().sqrt() > _MIN_EMBEDDING_RMS
    }
