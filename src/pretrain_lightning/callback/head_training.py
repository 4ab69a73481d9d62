"""Training of the network's head on frozen features, with the user's loss."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pretrain_lightning.callback.traced_batches import TracedBatches
from pretrain_lightning.objectives.optimizer import OptimizerConfig

HEAD_UPDATE_COUNT = 150
SECONDS_PER_HEAD_UPDATE = 7e-4

_OPTIMIZER_CONFIG = OptimizerConfig(lr=0.03, lr_schedule="one_cycle", weight_decay=0.01)
_HIDDEN_LR_MULTIPLIER = 0.03
_UNLABELLED_LOSS_WEIGHT = 3.0


class _ReLUSurrogateGradient(TorchFunctionMode):
    """Mode in which an inactive ReLU passes gradients that increase its pre-activation.

    Otherwise, a head that ends in a ReLU could never predict the classes of its inactive units.
    """

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") != "relu" or not (args and args[0].requires_grad):
            return function(*args, **(kwargs or {}))
        pre_activation = args[0].clone()
        active_mask = pre_activation.detach() > 0
        pre_activation.register_hook(lambda gradient: gradient * (active_mask | (gradient < 0)))
        return pre_activation - pre_activation.detach().clamp(max=0)


def fit_head(
    head_parameters: Sequence[nn.Parameter],
    labelled_batches: TracedBatches,
    update_count: int,
    compute_unlabelled_loss: Callable[[], Tensor] | None = None,
) -> list[float]:
    """Train `head_parameters`, and return the mean labelled loss of each epoch.

    The gradients of a random head would distort the pretrained features (Kumar et al., 2022).

    Args:
        head_parameters: The parameters to train.
        labelled_batches: Batches whose traces contain the current features.
        update_count: Number of optimiser updates, with one labelled batch per update.
        compute_unlabelled_loss: Function that returns an additional loss for one update.
    """
    optimizer = _build_optimizer(head_parameters, has_task=labelled_batches.task is not None)
    batch_count = len(labelled_batches.batches)
    losses = []
    for update_index in range(update_count):
        batch_index = update_index % batch_count
        trace = labelled_batches.traces[batch_index]
        with _ReLUSurrogateGradient():
            loss = trace.replay_loss(trace.replay_head()).sum()
        losses.append(loss.detach())
        if compute_unlabelled_loss:
            loss_scale = labelled_batches.loss_statistics[batch_index].scale
            loss = loss_scale * loss + _UNLABELLED_LOSS_WEIGHT * compute_unlabelled_loss()
        gradients = torch.autograd.grad(loss, head_parameters, materialize_grads=True)
        for parameter, gradient in zip(head_parameters, gradients, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(gradient.to_dense())
        learning_rate = _OPTIMIZER_CONFIG.get_lr((update_index + 0.5) / update_count)
        for group in optimizer.param_groups:
            group["lr"] = group["lr_multiplier"] * learning_rate
        optimizer.step()
    optimizer.zero_grad()
    return [float(epoch_losses.mean()) for epoch_losses in torch.stack(losses).split(batch_count)]


def _build_optimizer(
    head_parameters: Sequence[nn.Parameter], *, has_task: bool
) -> torch.optim.Optimizer:
    # The output layer's learning rate would deactivate the units of a hidden layer.
    matrices = [parameter for parameter in head_parameters if parameter.dim() > 1]
    hidden_weights = matrices[:-1] if has_task else []
    hidden_weight_set = set(hidden_weights)
    other_parameters = [
        parameter for parameter in head_parameters if parameter not in hidden_weight_set
    ]
    weight_decay = _OPTIMIZER_CONFIG.weight_decay
    groups = ((other_parameters, 1.0), (hidden_weights, _HIDDEN_LR_MULTIPLIER))
    return _OPTIMIZER_CONFIG.build_optimizer(
        {"params": parameters, "weight_decay": weight_decay, "lr_multiplier": lr_multiplier}
        for parameters, lr_multiplier in groups
    )
