"""Holdout evaluation, acceptance and rollback of stages, and the accuracy of the report."""

import numpy as np
import pandas as pd
import pytest
import torch
from lightning_helpers import (
    ToyModule,
    compute_error_rate,
    copy_state_dict,
    fit_module,
    get_changed_names,
    load_shifted_digits,
    make_clusters,
    make_mlp,
)
from pytorch_lightning.loggers import CSVLogger
from scipy import stats
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler

from pretrain_lightning import JointObjective, PretrainCallback
from pretrain_lightning.callback.paired_difference import PairedDifference, VerdictMetric


def test_self_training_outperforms_augmentation_and_report_covers_test_gain(capsys):
    x, y = load_shifted_digits()

    def compute_test_error(*callbacks, **trainer_arguments):
        torch.manual_seed(0)
        convolutions = [nn.Conv2d(1, 12, 5, 2), nn.ReLU(), nn.Conv2d(12, 24, 3), nn.ReLU()]
        net = nn.Sequential(*convolutions, nn.AdaptiveMaxPool2d(2), nn.Flatten(), nn.Linear(96, 10))
        module = ToyModule(net, lr=0.001)
        fit_module(module, (x[:50], y[:50]), *callbacks, max_epochs=5, **trainer_arguments)
        return compute_error_rate(net, x[100:], y[100:])

    callback = PretrainCallback("self_training", data=x, epochs=30)
    logger = CSVLogger(".")
    semisupervised_error = compute_test_error(callback, logger=logger)
    baseline_error = compute_test_error()
    augmented_error = compute_test_error(PretrainCallback("self_training", data=x[:50], epochs=570))
    assert semisupervised_error < 0.9 * augmented_error < 0.5 * baseline_error
    overall = callback.verdict.overall
    assert overall.low < semisupervised_error - baseline_error < overall.high
    expected_text = f"from {overall.before:.1%} to {overall.after:.1%} on 10 labels"
    assert expected_text in capsys.readouterr().err
    logged_metrics = pd.read_csv(f"{logger.log_dir}/metrics.csv").max()
    assert logged_metrics["pretrain/verdict/error_with"] == pytest.approx(overall.after)


class CollapsingObjective(JointObjective):
    def loss(self, encoder, x):
        return encoder(x).mean()


def test_stage_that_increases_error_is_rolled_back():
    def fit_classifier(*callbacks):
        torch.manual_seed(0)
        module = ToyModule(nn.Sequential(nn.Linear(8, 16), nn.ReLU6(), nn.Linear(16, 3)), lr=0.02)
        fit_module(module, make_clusters(), *callbacks, max_epochs=3)
        return module

    callback = PretrainCallback([CollapsingObjective(lr=1)], epochs=10)
    assert not get_changed_names(fit_classifier(callback), copy_state_dict(fit_classifier()))
    (comparison,) = callback.verdict.comparisons
    assert (comparison.stage_name, comparison.is_accepted) == ("pretraining", False)
    assert "no stage showed a gain" in str(callback.verdict)


class RandomLabelDataset(Dataset):
    """Labels that are independent of the inputs. With `noise_std=None`, samples occur twice."""

    def __init__(self, noise_std):
        self.x = torch.randn(100, 30)
        self.y = torch.arange(100) % 10
        self.noise_std = noise_std

    def __len__(self):
        return 200 if self.noise_std is None else 100

    def __getitem__(self, index):
        return self.x[index % 100] + (self.noise_std or 0) * torch.randn(30), self.y[index % 100]


@pytest.mark.parametrize("noise_std", [None, 0.01], ids=["duplicates", "resampled and augmented"])
def test_validation_labels_do_not_leak_into_stages_or_holdout_runs(noise_std):
    sampler = WeightedRandomSampler(torch.ones(100), 300) if noise_std else None
    callback = PretrainCallback("self_training", data=torch.randn(100, 30), epochs=10)
    module = ToyModule(make_mlp(30, 10), lr=0.05)
    loader = DataLoader(RandomLabelDataset(noise_std), 50, sampler=sampler)
    fit_module(module, loader, callback, max_epochs=6)
    (comparison,) = callback.verdict.comparisons
    assert 90 <= comparison.difference.sample_count <= 100
    assert min(comparison.difference.before, comparison.difference.after) > 0.75


def test_fit_receives_all_labels_and_evaluation_loaders_are_not_read():
    class CountingModule(ToyModule):
        def on_train_start(self):
            self.sample_count = 0

        def on_train_batch_end(self, output, batch, batch_index):
            self.sample_count += len(batch[1])

        def val_dataloader(self):
            pytest.fail("The callback requested a validation or test loader.")

        test_dataloader = val_dataloader

    module = CountingModule(make_mlp(8, 3))
    callback = PretrainCallback(data=make_clusters()[0], epochs=1)
    fit_module(module, make_clusters(), callback)
    assert module.sample_count == callback.verdict.overall.sample_count == 100


def test_too_few_labels_skips_evaluation_and_trains_on_all_labels():
    module = ToyModule(make_mlp(8, 3))
    callback = PretrainCallback(["dae"], epochs=1)
    fit_module(module, make_clusters(30), callback)
    assert "not evaluated, since there are too few labels" in str(callback.verdict)
    assert compute_error_rate(module.net, *make_clusters(30)) < 0.1


@pytest.mark.parametrize("task", ["remapped classes", "multilabel", "regression"])
def test_self_training_reduces_user_loss(task):
    x, y = make_clusters(36)
    binary_labels = torch.stack([y == 0, y < 2], 1).float()
    compute_loss = {
        "remapped classes": lambda output, y: functional.cross_entropy(output, (y + 1) % 3),
        "multilabel": lambda output, y: functional.binary_cross_entropy_with_logits(
            output[:, :2], binary_labels[y]
        ),
        "regression": lambda output, y: functional.l1_loss(output[:, 0], y.float()),
    }[task]
    module = ToyModule(make_mlp(8, 3), lambda net, batch: compute_loss(net(batch[0]), batch[1]))
    initial_loss = compute_loss(module.net(x), y)
    callback = PretrainCallback("self_training", data=make_clusters(300)[0], epochs=25)
    fit_module(module, (x, y), callback)
    assert compute_loss(module.net(x), y) < 0.4 * initial_loss


def test_interval_matches_paired_t_test():
    before = np.random.default_rng(0).exponential(size=60)
    after = before * np.random.default_rng(1).uniform(0.3, 1.2, 60)
    difference = PairedDifference.from_losses(
        np.append(before, 5),
        np.append(after, np.nan),
        VerdictMetric.from_task(is_classification=True),
    )
    expected = stats.ttest_rel(after, before)
    assert (difference.low, difference.high) == pytest.approx(expected.confidence_interval())
    assert (difference.sample_count, difference.z_score) == pytest.approx((60, -expected.statistic))


def test_error_rate_interval_has_nominal_coverage_with_few_labels():
    error_masks = np.random.default_rng(0).random((400, 2, 20)) < np.array([[0.15], [0.05]])
    differences = [
        PairedDifference.from_losses(before, after, VerdictMetric.from_task(is_classification=True))
        for before, after in error_masks.astype(float)
    ]
    assert np.mean([difference.low <= -0.1 <= difference.high for difference in differences]) > 0.93


def compute_mixup_loss(net, batch):
    x, y = batch
    permutation = torch.randperm(len(x))
    output = net(0.95 * x + 0.05 * x[permutation])
    loss = functional.cross_entropy(output, y)
    return loss.lerp(functional.cross_entropy(output, y[permutation]), 0.05)


def compute_two_view_loss(net, batch):
    x, y = (torch.cat([tensor, tensor]) for tensor in batch)
    return functional.cross_entropy(net(x + 0.01 * torch.randn_like(x)), y)


def compute_centre_loss(net, batch):
    features = net[:3](batch[0])
    centre_distance = (features[:, :3] - functional.one_hot(batch[1], 3)).square().mean()
    return functional.cross_entropy(net[3](features), batch[1]) + centre_distance


def compute_l1_regularised_loss(net, batch):
    return functional.cross_entropy(net(batch[0]), batch[1]) + 1e-4 * net[1].weight.abs().sum()


@pytest.mark.parametrize(
    ("loss", "expected_text"),
    [
        pytest.param(compute_mixup_loss, "mixes", id="mixup"),
        pytest.param(compute_two_view_loss, "repeats", id="two views"),
        pytest.param(compute_centre_loss, "it helps", id="centre loss"),
        pytest.param(compute_l1_regularised_loss, "it helps", id="L1 penalty"),
    ],
)
def test_evaluation_runs_only_if_labels_cannot_leak(loss, expected_text):
    module = ToyModule(make_mlp(8, 3), loss)
    callback = PretrainCallback(["dae"], data=make_clusters()[0], epochs=1)
    fit_module(module, make_clusters(), callback)
    assert expected_text in str(callback.verdict)


def test_holdout_run_advances_global_step_for_warm_up():
    class WarmUpModule(ToyModule):
        def optimizer_step(self, epoch, batch_index, optimizer, closure):
            optimizer.param_groups[0]["lr"] = 0.01 * min(1, self.global_step / 5)
            optimizer.step(closure)

    callback = PretrainCallback(["dae"], epochs=1)
    fit_module(WarmUpModule(make_mlp(8, 3)), make_clusters(), callback, max_epochs=6)
    assert callback.verdict.overall.before < 0.05
