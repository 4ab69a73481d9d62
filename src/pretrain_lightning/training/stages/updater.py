"""The optimiser step, with mixed precision, accumulation, all-reduce and gradient clipping."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn

from pretrain_lightning.nn.matmul import MixedPrecision
from pretrain_lightning.nn.members import get_simd_padding
from pretrain_lightning.objectives.optimizer import OptimizerConfig, step_without_hooks
from pretrain_lightning.training.stages.process_group import ProcessGroup

_NO_WEIGHT_DECAY_PATTERN = re.compile(r"(bias|log_variance|gain)(\.\d+)?$")


class Updater:
    """The update logic that Lightning provides only under automatic optimisation.

    Args:
        trainer: Supplies the device, and the accumulation and clipping settings.
        ranks: The processes across which gradients are averaged.
        named_parameters: The parameters to train.
        config: The optimiser's settings.
        dtype: The dtype of matrix products.
        lr_multipliers: A factor on the learning rate, for the parameters that have one.
        flatten: Whether the optimiser sees each parameter group as one vector. That is faster for
            small parameters, and makes a member's result independent of its offset in a tensor.
    """

    def __init__(
        self,
        trainer: Trainer,
        ranks: ProcessGroup,
        named_parameters: Mapping[str, nn.Parameter],
        config: OptimizerConfig,
        dtype: torch.dtype,
        lr_multipliers: Mapping[Tensor, float],
        *,
        flatten: bool,
    ) -> None:
        self._trainer = trainer
        self._ranks = ranks
        self.parameters = list(named_parameters.values())
        groups: dict[tuple[bool, float], list[Tensor]] = defaultdict(list)
        for name, parameter in named_parameters.items():
            is_weight = parameter.dim() > 1 and not _NO_WEIGHT_DECAY_PATTERN.search(name)
            has_decay = bool(config.weight_decay) and is_weight
            groups[has_decay, lr_multipliers.get(parameter, 1)].append(parameter)
        self._flat_groups = [_FlatGroup(group) for group in groups.values()] if flatten else []
        optimizer_groups = [[group.vector] for group in self._flat_groups] or groups.values()
        # Checkpoints store a group's learning-rate multiplier under the key "rate".
        self.optimizer = config.build_optimizer(
            {
                "params": group,
                "weight_decay": config.weight_decay / multiplier if has_decay else 0.0,
                "rate": multiplier,
            }
            for (has_decay, multiplier), group in zip(groups, optimizer_groups, strict=True)
        )
        device = self._trainer.strategy.root_device
        # A CUDA graph reads a tensor on each replay, but would capture a float as a constant.
        cuda_groups = self.optimizer.param_groups if device.type == "cuda" else []
        self._lr_tensors = [torch.tensor(config.lr, device=device) for _ in cuda_groups]
        for cuda_group, lr_tensor in zip(cuda_groups, self._lr_tensors, strict=True):
            cuda_group.update(lr=lr_tensor, capturable=True)
        self._precision = MixedPrecision(() if flatten else self.parameters, dtype, device)
        self._uses_accumulation = self._trainer.accumulate_grad_batches > 1
        self._gradient_sums: dict[Tensor, Tensor] = {}
        self._accumulated_batch_count = 0

    def backward(self, compute_gradients: Callable[[Any], Tensor], batch: Any) -> Tensor:
        """Call `compute_gradients(batch)` in mixed precision, accumulate, and return its loss."""
        for parameter in self.parameters:
            parameter.grad = None
        with self._precision:
            loss = compute_gradients(batch)
        if self._uses_accumulation:
            self._accumulated_batch_count += 1
            sums = self._gradient_sums
            for parameter in self._get_parameters_with_gradients():
                sums[parameter] = sums.get(parameter, 0) + parameter.grad  # type: ignore[operator, assignment]
        return loss

    def set_lr(self, lr: float) -> None:
        """Set the learning rate of each group to `lr` times its multiplier.

        The CUDA tensors are reassigned, since loading a checkpoint replaces them with CPU tensors.
        """
        for index, group in enumerate(self.optimizer.param_groups):
            group_lr = lr * group["rate"]
            group["lr"] = self._lr_tensors[index].fill_(group_lr) if self._lr_tensors else group_lr

    def step(self, lightning_optimizer: Any = None) -> None:
        """Average and clip the gradients, and step `lightning_optimizer` or the raw optimiser."""
        while self._gradient_sums:
            parameter, gradient_sum = self._gradient_sums.popitem()
            parameter.grad = gradient_sum / self._accumulated_batch_count
        self._accumulated_batch_count = 0
        if self._ranks.world_size > 1:
            self._average_gradients()
        clip_gradients(self._trainer, self.parameters)
        for group in self._flat_groups:
            group.gather_gradients()
        if lightning_optimizer:
            lightning_optimizer.step()
        else:
            step_without_hooks(self.optimizer)

    def _average_gradients(self) -> None:
        """All-reduce the gradients, since DDP's hooks miss those that are assigned directly."""
        gradients: Any = [parameter.grad for parameter in self._get_parameters_with_gradients()]
        flat_gradients = torch.cat([gradient.flatten() for gradient in gradients])
        means = self._ranks.reduce(flat_gradients, reduce_op="mean")
        sizes = [gradient.numel() for gradient in gradients]
        for gradient, mean in zip(gradients, means.split(sizes), strict=True):
            gradient.copy_(mean.view_as(gradient))

    def _get_parameters_with_gradients(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters if parameter.grad is not None]


def clip_gradients(trainer: Trainer, parameters: Sequence[Tensor]) -> None:
    """Clip the gradients of `parameters` to `trainer.gradient_clip_val`, if that is set."""
    if clip_value := trainer.gradient_clip_val:
        if trainer.gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(parameters, clip_value)
        else:
            nn.utils.clip_grad_norm_(parameters, clip_value)


class _FlatGroup:
    """One SIMD-padded parameter `vector`, of which `parameters` become views."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        sizes = [parameter.numel() for parameter in parameters]
        sizes.append(get_simd_padding(sum(sizes)))
        flat_values = [parameter.data.flatten() for parameter in parameters]
        padding = flat_values[0].new_zeros(sizes[-1])
        self.vector = nn.Parameter(torch.cat([*flat_values, padding]))
        self.vector.grad = torch.zeros_like(self.vector)
        self._gradient_views = []
        for parameter, values, gradient in zip(
            parameters, self.vector.data.split(sizes), self.vector.grad.split(sizes), strict=False
        ):
            parameter.data = values.view_as(parameter)
            self._gradient_views.append(gradient.view_as(parameter))

    def gather_gradients(self) -> None:
        """Copy the gradient of each parameter into `vector.grad`."""
        for parameter, gradient_view in zip(self._parameters, self._gradient_views, strict=True):
            if parameter.grad is not None:
                gradient_view.copy_(parameter.grad)
