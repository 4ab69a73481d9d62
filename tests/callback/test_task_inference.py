"""Inference of the task and the targets from a loss function, checked against the true targets."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from pretrain_lightning.callback.task_inference import HeadTask

CLASSES = torch.tensor([2, 0, 1, 1, 3, 0])
BINARY_LABELS = F.one_hot(CLASSES).flip(0).maximum(F.one_hot(CLASSES)).float()
VALUES = torch.tensor([[-3.0, 0.3], [1e4, 0.5], [0, 2], [7, 9], [12, -1], [20, 0.1]])


def compute_focal_loss(output):
    likelihoods = output.softmax(1)[range(6), CLASSES]
    return -((1 - likelihoods) ** 2 * likelihoods.log()).sum()


LOSS_CASES = {
    "cross-entropy": (partial(F.cross_entropy, target=CLASSES), "multiclass", CLASSES[None]),
    "smoothed and weighted cross-entropy": (
        partial(F.cross_entropy, target=CLASSES, weight=torch.arange(1.0, 5), label_smoothing=0.1),
        "multiclass",
        CLASSES[None],
    ),
    "ignore_index": (
        partial(F.cross_entropy, target=CLASSES, ignore_index=1),
        "multiclass",
        CLASSES.masked_fill(CLASSES == 1, -1)[None],
    ),
    "focal": (compute_focal_loss, "multiclass", CLASSES[None]),
    "hinge": (partial(F.multi_margin_loss, target=CLASSES), "multiclass", CLASSES[None]),
    "BCE with logits": (
        partial(F.binary_cross_entropy_with_logits, target=BINARY_LABELS),
        "multilabel",
        BINARY_LABELS.T.long(),
    ),
    "BCE after sigmoid": (
        lambda output: F.binary_cross_entropy(output.sigmoid(), BINARY_LABELS),
        "multilabel",
        BINARY_LABELS.T.long(),
    ),
    "smoothed BCE": (
        partial(F.binary_cross_entropy_with_logits, target=0.05 + 0.9 * BINARY_LABELS),
        "multilabel",
        BINARY_LABELS.T.long(),
    ),
    "MSE": (partial(F.mse_loss, target=VALUES), "regression", VALUES.T),
    "scaled L1": (
        lambda output: 1000 * F.l1_loss(output, VALUES, reduction="sum"),
        "regression",
        VALUES.T,
    ),
    "Huber": (partial(F.huber_loss, target=VALUES + 50), "regression", VALUES.T + 50),
}


@pytest.mark.parametrize("loss_name", LOSS_CASES)
def test_task_and_targets_are_inferred_from_loss(loss_name):
    loss, task_type, expected_targets = LOSS_CASES[loss_name]
    output = torch.randn(6, 2 if task_type == "regression" else 4)
    task = HeadTask.from_loss(loss, output, -1)
    assert (task.task_type, task.is_dense) == (task_type, False)
    targets = task.infer_targets(loss, output)
    torch.testing.assert_close(targets, expected_targets, atol=1e-4, rtol=1e-5)


def test_segmentation_sample_loss_is_pixel_error_rate():
    output = torch.randn(3, 4, 5, 2)
    y = torch.randint(4, (3, 5, 2))
    loss = partial(F.cross_entropy, target=y)
    task = HeadTask.from_loss(loss, output, 1)
    assert task.is_dense
    expected = (output.argmax(1) != y).double().mean((1, 2))
    sample_losses = task.compute_sample_losses(output, task.infer_targets(loss, output))
    torch.testing.assert_close(sample_losses, expected)


def test_triplet_loss_has_no_task():
    def compute_triplet_loss(output):
        return F.triplet_margin_loss(*F.normalize(output).chunk(3))

    assert HeadTask.from_loss(compute_triplet_loss, torch.randn(6, 4), -1) is None


def test_loss_scale_cancels_reduction_and_constant_factor():
    def compute_loss(output):
        return 10 * F.cross_entropy(output, CLASSES, reduction="sum")

    output = torch.randn(6, 4)
    task = HeadTask.from_loss(compute_loss, output, -1)
    assert task.compute_loss_scale(compute_loss, output, CLASSES[None], 1) == pytest.approx(1 / 60)
