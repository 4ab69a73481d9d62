"""Without a validation loader, held-out samples are absent from training, or no claim is made."""

import copy

import pytest
import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Subset, TensorDataset

from pretrain_lightning import JointObjective, PretrainCallback
from pretrain_lightning.callback.holdout import HoldoutEvaluator

SAMPLE_COUNT = 60


class SupervisedModule(pl.LightningModule):
    def __init__(self, network, loss_function=functional.cross_entropy):
        super().__init__()
        self.network = network
        self.loss_function = loss_function

    def training_step(self, batch):
        return self.loss_function(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def make_network(input_count, output_count):
    layers = nn.Linear(input_count, 64), nn.BatchNorm1d(64), nn.GELU()
    return nn.Sequential(*layers, nn.Linear(64, output_count))


def run_fit(module, loader, *callbacks, max_epochs=2):
    pl.Trainer(
        max_epochs=max_epochs,
        callbacks=list(callbacks),
        accelerator="cpu",
        barebones=True,
    ).fit(module, loader)
    return module.state_dict()


@pytest.fixture
def evaluations(monkeypatch):
    """The ids, in input column 0, of the samples that each holdout run scores."""
    scored_ids = []
    compute_losses = HoldoutEvaluator.compute_validation_losses

    def record_scored_ids(self, *arguments):
        losses = compute_losses(self, *arguments)
        ids = torch.cat([batch[0][:, 0] for batch in self._labelled_batches.batches])
        scored_ids.append(set(ids[~torch.from_numpy(losses).isnan()].tolist()))
        return losses

    monkeypatch.setattr(HoldoutEvaluator, "compute_validation_losses", record_scored_ids)
    return scored_ids


@pytest.mark.parametrize("source", ["tensors", "strings", "batch list", "batch sampler"])
def test_held_out_samples_never_enter_a_training_batch(source, evaluations, monkeypatch):
    torch.manual_seed(0)
    inputs = torch.randn(SAMPLE_COUNT, 8)
    labels = torch.arange(SAMPLE_COUNT) % 3
    dataset = TensorDataset(inputs, labels)
    loader = {
        "tensors": DataLoader(dataset, 16, shuffle=True),
        "strings": DataLoader([(*sample, "name") for sample in dataset], 16),
        "batch list": list(DataLoader(dataset, 20)),
        "batch sampler": DataLoader(dataset, batch_sampler=torch.arange(60).view(3, 20).tolist()),
    }[source]
    if source == "batch list":
        loader = DataLoader(loader, batch_size=None)
    trained_ids = set()

    class RecordingObjective(JointObjective):
        def loss(self, encoder, x):
            trained_ids.update(x[:, 0].tolist())
            return encoder(x).square().mean()

    class RecordingModule(SupervisedModule):
        def optimizer_step(self, epoch, batch_index, optimizer, closure):
            # Only the holdout runs replace the Trainer.
            if not isinstance(self.trainer, pl.Trainer):
                with self.network.register_forward_pre_hook(
                    lambda _, arguments: trained_ids.update(arguments[0][:, 0].tolist())
                ):
                    return optimizer.step(closure)
            return optimizer.step(closure)

    callback = PretrainCallback([RecordingObjective()], epochs=1)
    run_fit(RecordingModule(make_network(8, 3)), loader, callback)
    (scored_ids,) = set(map(frozenset, evaluations))
    assert len(scored_ids) == SAMPLE_COUNT // 5
    assert trained_ids == set(inputs[:, 0].tolist()) - scored_ids


def test_stored_copies_with_random_labels_cannot_be_predicted():
    torch.manual_seed(0)
    inputs = torch.randn(50, 30).repeat(3, 1) + 0.05 * torch.randn(150, 30)
    dataset = TensorDataset(inputs, torch.arange(150) % 10)
    callback = PretrainCallback("self_training", data=torch.randn(100, 30), epochs=5)
    run_fit(SupervisedModule(make_network(30, 10)), DataLoader(dataset, 50), callback, max_epochs=5)
    (comparison,) = callback.verdict.comparisons
    assert min(comparison.difference.before, comparison.difference.after) > 0.7


def test_shuffled_subset_of_windows_holds_out_the_latest_blocks(evaluations):
    torch.manual_seed(0)
    series = torch.randn(1000)
    windows = series.unfold(0, 17, 2)
    dataset = TensorDataset(windows[:, :16], windows[:, 16:])
    loader = DataLoader(Subset(dataset, torch.randperm(len(dataset)).tolist()), 128)
    callback = PretrainCallback(["denoising"], epochs=1)
    run_fit(SupervisedModule(make_network(16, 1), functional.mse_loss), loader, callback)
    scored_ids = evaluations[0]
    assert scored_ids == set(windows[-len(scored_ids) :, 0].tolist())


@pytest.mark.parametrize(
    ("sample_count", "reason"), [(30, "too few labels"), (120, "too few independent")]
)
def test_regression_without_a_sound_estimate_is_the_plain_fit(sample_count, reason):
    torch.manual_seed(0)
    is_overlapping = sample_count > 30
    windows = torch.randn(sample_count * 25).unfold(0, 25, 1 if is_overlapping else 25)
    loader = DataLoader(TensorDataset(*windows[:sample_count].split(24, 1)), 30)
    module = SupervisedModule(make_network(24, 1), functional.mse_loss)
    expected = run_fit(copy.deepcopy(module), loader)
    callback = PretrainCallback(data=torch.randn(200, 24))
    torch.testing.assert_close(run_fit(module, loader, callback), expected, rtol=0, atol=0)
    assert callback.verdict.overall is None
    assert reason in str(callback.verdict)
    assert "validation loader" in str(callback.verdict)


def test_image_classifier_with_too_few_labels_keeps_its_stages():
    digits = load_digits()
    images = functional.interpolate(torch.tensor(digits.images[:200, None] / 16).float(), 16)
    loader = DataLoader(TensorDataset(images[:20], torch.tensor(digits.target[:20])), 20)
    network = nn.Sequential(nn.Conv2d(1, 8, 5, 4), nn.GELU(), nn.Flatten(), nn.Linear(72, 10))
    callback = PretrainCallback(data=images, epochs=1)
    run_fit(SupervisedModule(network), loader, callback)
    assert callback.verdict.overall is None
    assert callback.history[-1].name == "self_training"
