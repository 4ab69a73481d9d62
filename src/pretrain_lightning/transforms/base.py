"""The interface of a transform."""

from typing import NamedTuple, Protocol

from torch import Tensor

from pretrain_lightning.nn.sampling import RandomGenerator


class View(NamedTuple):
    inputs: Tensor
    """The augmented batch, with the shape and dtype of the original."""
    target: Tensor
    """The reconstruction target: the geometric transform of `inputs`, without the corruption."""


class Transform(Protocol):
    def __call__(self, batch: Tensor, rng: RandomGenerator) -> View:
        """Return one view of each sample in `batch`. All random draws come from `rng`."""


def identity(batch: Tensor, rng: RandomGenerator) -> View:
    return View(batch, batch)
