"""Selection of the best epoch, if it is significantly better than the last on validation data."""

import math

import torch
from torch import Tensor, nn

from pretrain_lightning.evaluation.estimates import MeanEstimate
from pretrain_lightning.semisupervised.tasks import Task

_MIN_VALIDATION_SAMPLE_COUNT = 50
_MIN_T_STATISTIC = 2  # By chance alone, the best of many epochs has a t statistic of about 1.


class BestEpochSelector:
    """The best epoch of each of `member_count` members.

    Checkpoints store `vars(self)`, so the attributes are built-in types and tensors.

    Attributes:
        epochs: One-based best epoch of each member.
        scores: `Task.compute_scores` of each member at that epoch. Lower is better.
        is_clear: Per member, whether the best epoch is significantly better than the latest.
        weights: State dict with each member's weights at its best epoch.
    """

    def __init__(self, member_count: int) -> None:
        self.epochs = [0] * member_count
        self.scores = [[math.inf]] * member_count
        self.is_clear = [False] * member_count
        self.weights: dict[str, Tensor] = {}

    def record_epoch(
        self,
        network: nn.Module,
        task: Task,
        epoch: int,
        means: Tensor,
        mean_squares: Tensor,
        sample_count: int,
    ) -> None:
        """Copy the weights of each member of `network` whose validation score has improved.

        Args:
            network: The network after `epoch`.
            task: Converts losses to scores.
            epoch: One-based epoch.
            means: Mean of `task.compute_sample_losses` over the validation samples, per member.
            mean_squares: Mean of the squares of those losses.
            sample_count: Number of validation samples.
        """
        member_count = len(self.epochs)
        means = means.view(member_count, -1)
        mean_squares = mean_squares.view(member_count, -1)
        scores = task.compute_scores(means)
        variances = task.compute_scores(mean_squares - means * means)[:, 0]
        improved_members = []
        for member, score in enumerate(scores.tolist()):
            regret = score[0] - self.scores[member][0]
            estimate = MeanEstimate.from_variance(regret, float(variances[member]), sample_count)
            is_significant = estimate.t_statistic > _MIN_T_STATISTIC
            self.is_clear[member] = sample_count >= _MIN_VALIDATION_SAMPLE_COUNT and is_significant
            if score < self.scores[member]:
                self.epochs[member] = epoch
                self.scores[member] = score
                improved_members.append(member)
        state = network.state_dict()
        if len(improved_members) == member_count or not self.weights:
            self.weights = {name: tensor.clone() for name, tensor in state.items()}
        elif improved_members:
            _copy_members(state, self.weights, improved_members)

    def restore_weights(self, network: nn.Module, last_epoch: int, *, force: bool) -> list[int]:
        """Load the best weights into `network`, and return the epoch of each member's weights.

        Without `force`, only members whose best epoch is significantly better are restored.
        """
        restored_members = [
            member for member, is_significant in enumerate(self.is_clear) if is_significant or force
        ]
        if len(restored_members) == len(self.epochs):
            network.load_state_dict(self.weights)
        elif restored_members:
            _copy_members(self.weights, network.state_dict(), restored_members)
        return [
            epoch if member in restored_members else last_epoch
            for member, epoch in enumerate(self.epochs)
        ]


@torch.no_grad()
def _copy_members(
    source: dict[str, Tensor], destination: dict[str, Tensor], members: list[int]
) -> None:
    for name, tensor in destination.items():
        tensor[members] = source[name][members].to(tensor.device)
