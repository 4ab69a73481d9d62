"""The task that was inferred from a user's loss, with the interface that terms expect."""

from torch import Tensor
from torch.nn import functional

from pretrain_lightning.callback.traced_batches import TracedBatches
from pretrain_lightning.semisupervised.tasks import compute_softmatch_labels


class TracedTask:
    """The `TermTask` of a user's network.

    Targets and predictions have the sample axis first. Class indices have shape (samples,) and
    their probabilities (samples, classes). Multi-label and regression targets have shape
    (samples, outputs), and multi-label probabilities (samples, outputs, 2). A missing label is -1,
    or NaN in regression.
    """

    def __init__(self, labelled_batches: TracedBatches) -> None:
        assert labelled_batches.task
        self._labelled_batches = labelled_batches
        self._head_task = labelled_batches.task

    def move_samples_first(self, values: Tensor) -> Tensor:
        """Convert `values` from the (groups, samples, ...) layout of `HeadTask`."""
        values = values.transpose(0, 1)
        return values.squeeze(1) if self._head_task.task_type == "multiclass" else values

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the mean cross-entropy, or the mean squared error in units of the targets' std."""
        values = self._reshape_output(output)
        if not self._head_task.is_classification:
            target = target.to(output)
            target = target.where(~target.isnan(), values.detach())
            return ((values - target) / self._labelled_batches.target_std).square().mean()
        logits = values.flatten(0, -2)
        if target.is_floating_point():
            return functional.cross_entropy(logits, target.to(output).flatten(0, -2))
        return functional.cross_entropy(logits, target.flatten(), ignore_index=-1)

    def to_soft_targets(self, output: Tensor) -> Tensor:
        values = self._reshape_output(output.detach())
        return values.softmax(-1) if self._head_task.is_classification else values

    def make_pseudo_labels(self, predictions: Tensor) -> Tensor:
        if not self._head_task.is_classification:
            return predictions
        return compute_softmatch_labels(predictions.transpose(0, -2)).transpose(0, -2)

    def get_logits(self, output: Tensor) -> Tensor:
        logits = self._reshape_output(output)
        return logits if logits.dim() == 2 else logits.movedim(0, -2)

    def _reshape_output(self, output: Tensor) -> Tensor:
        """Return the logits or the regression values in `output`, in the layout of predictions."""
        if output.dim() == 2 and self._head_task.task_type != "multilabel":
            return output
        return self.move_samples_first(self._head_task.reshape_output(output))
