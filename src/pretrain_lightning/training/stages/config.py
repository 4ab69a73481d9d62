"""The frozen configuration that a stage receives in its constructor."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pretrain_lightning.objectives.optimizer import OptimizerConfig
from pretrain_lightning.training.stages.process_group import ProcessGroup

Seeds = int | Sequence[int]
"""One seed, or a sequence with one seed per member of a batched model."""


@dataclass(frozen=True, kw_only=True)
class ExecutionConfig:
    """Execution settings from a `Pipeline`. The defaults suit a stage in a user's Trainer."""

    ranks: ProcessGroup | None = None
    """The processes of an outer Trainer that train the stage together, each in its own Trainer."""
    get_remaining_seconds: Callable[[], float] | None = None
    """Time until the deadline, at which the stage and its learning-rate schedule end."""
    max_updates_per_step: int = 1
    """Maximum batch count of a Lightning step, whose overhead can exceed that of a small update."""
    max_macs_per_step: int = 0
    """Maximum multiply-adds of a Lightning step of several batches, in the largest product."""


@dataclass(frozen=True, kw_only=True)
class StageConfig:
    """The settings of one stage."""

    name: str
    """Prefix of the logged metrics, and an input to the seed of each epoch."""
    optimizer: OptimizerConfig
    batch_size: int
    dtype: torch.dtype | None
    """The dtype of matrix products. None selects the faster one on the Trainer's device."""
    seed: Seeds
    execution: ExecutionConfig = field(default_factory=ExecutionConfig)
    lr_multipliers: Mapping[Tensor, float] = field(default_factory=dict)
    """A factor on the learning rate, for the parameters that have one."""
    lr_setting: str = "lr"
    """The name of the learning rate's setting, for the message of a `DivergenceError`."""
    max_loss: float = math.inf
    """Divergence threshold for the magnitude of an epoch's loss."""
    max_weight: float = 100.0
    """Divergence threshold for a weight's magnitude, since saturated units keep the loss finite."""
    uses_global_rng: bool = False
    """Whether an update may run a user's code, for which the global generators are seeded."""
