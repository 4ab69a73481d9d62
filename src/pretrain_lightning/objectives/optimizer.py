"""Optimiser settings, which are common to all objectives and to fine-tuning."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from pydantic.dataclasses import dataclass
from torch.optim.adamw import adamw

from pretrain_lightning.errors import STRICT_CONFIG

Fraction = Annotated[float, Field(ge=0, lt=1)]
LrSchedule = Literal["constant", "cosine", "one_cycle"]

_ADAMW_SETTINGS = "lr", "weight_decay", "eps", "amsgrad", "maximize", "fused", "capturable"
_WARMUP_FRACTION = 0.15  # Fraction of the stage in which a one-cycle learning rate increases.


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class OptimizerConfig:
    optimizer: Literal["adamw", "sgd"] = "adamw"
    lr: PositiveFloat = 0.002
    lr_schedule: LrSchedule = "constant"
    momentum: Fraction = 0.9
    """Momentum of SGD, or beta1 of AdamW."""
    weight_decay: NonNegativeFloat = 0.0
    """Decay coefficient of the weights. Biases are not decayed."""

    def build_optimizer(self, groups: Iterable[dict[str, Any]]) -> torch.optim.Optimizer:
        """Return a fused optimiser for the parameter `groups`, which set their `weight_decay`."""
        if self.optimizer == "sgd":
            return torch.optim.SGD(groups, self.lr, self.momentum, fused=True)
        return torch.optim.AdamW(groups, self.lr, (self.momentum, 0.999), fused=True)

    def get_lr(self, progress: float) -> float:
        """Return the learning rate at `progress`, the completed fraction of the stage."""
        if self.lr_schedule == "constant":
            return self.lr
        if self.lr_schedule == "one_cycle":
            if progress < _WARMUP_FRACTION:
                return self.lr * progress / _WARMUP_FRACTION
            progress = (progress - _WARMUP_FRACTION) / (1 - _WARMUP_FRACTION)
        return self.lr * (1 + math.cos(math.pi * min(1, progress))) / 2


def step_without_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Perform `optimizer.step()` for an optimiser from `OptimizerConfig.build_optimizer`.

    `AdamW.step` runs hooks and checks for a GPU on each call, which can cost more than its kernel.
    """
    parameters_by_group = [
        [parameter for parameter in group["params"] if parameter.grad is not None]
        for group in optimizer.param_groups
    ]
    has_state = all(
        optimizer.state.get(parameter)
        for parameters in parameters_by_group
        for parameter in parameters
    )
    if not (has_state and isinstance(optimizer, torch.optim.AdamW)):
        optimizer.step()
        return
    for group, parameters in zip(optimizer.param_groups, parameters_by_group, strict=True):
        states = [optimizer.state[parameter] for parameter in parameters]
        adamw(
            params=[parameter.data for parameter in parameters],
            grads=[parameter.grad for parameter in parameters],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{key: group[key] for key in _ADAMW_SETTINGS},
        )
