"""The verdict on the fit's validation loader, compared with Lightning's own validation."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from lightning_helpers import ToyModule, make_clusters, make_mlp
from pytorch_lightning.utilities import CombinedLoader
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
from torchmetrics import AUROC, Accuracy, MetricCollection

from pretrain_lightning import JointObjective, PretrainCallback
from pretrain_lightning.callback.deadline import Deadline
from pretrain_lightning.errors import InputError

INPUTS, LABELS = make_clusters(150)
INPUTS = INPUTS + 3 * torch.randn(INPUTS.shape, generator=torch.Generator().manual_seed(1))
TRAIN_SET = TensorDataset(INPUTS[:30], LABELS[:30])
VALIDATION_SET = TensorDataset(INPUTS[30:97], LABELS[30:97])
OTHER_SET = TensorDataset(INPUTS[97:], LABELS[97:])


class Collapse(JointObjective):
    def loss(self, encoder, x):
        return encoder(x).mean()


class Classifier(ToyModule):
    def __init__(self, lr=0.05):
        torch.manual_seed(0)
        super().__init__(make_mlp(8, 3, 8), lr=lr)
        self.metrics = MetricCollection({"accuracy": Accuracy("multiclass", num_classes=3)})
        self.auroc = AUROC("multiclass", num_classes=3)
        self.margins = []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        inputs, labels = batch
        logits = self.net(inputs)
        self.metrics.update(logits, labels)
        self.auroc.update(logits, labels)
        self.margins.append(logits.gather(1, labels[:, None]))
        self.log("val_loss", functional.cross_entropy(logits, labels))
        self.log("mistakes", (logits.argmax(1) != labels).float().sum(), reduce_fx="sum")
        self.log_dict(self.metrics, add_dataloader_idx=dataloader_idx > 0)

    def on_validation_epoch_end(self):
        self.log("auroc", self.auroc.compute())
        self.log("median", torch.cat(self.margins).median())
        self.auroc.reset()
        self.margins.clear()


@pytest.fixture(autouse=True)
def short_stages(monkeypatch):
    monkeypatch.setattr("pretrain_lightning.callback.budget._MAX_VALIDATION_RUNS", 2)
    monkeypatch.setattr("pretrain_lightning.callback.pretraining_stage.HEAD_UPDATE_COUNT", 20)


def make_callback(**arguments):
    return PretrainCallback(["ae"], epochs=1, **arguments)


def fit(module, *callbacks, validation=None, **settings):
    """Fit on one full batch per epoch, so that every seed gives the same weights."""
    defaults = {
        "max_epochs": 3,
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = pl.Trainer(callbacks=list(callbacks), **defaults | settings)
    validation = DataLoader(VALIDATION_SET, 20) if validation is None else validation
    trainer.fit(module, DataLoader(TRAIN_SET, 30), validation)
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


@pytest.mark.parametrize(
    ("monitor", "mode", "expected_mode"),
    [
        ("val_loss", None, "min"),
        ("accuracy", None, "max"),
        ("auroc", "max", "max"),
        ("median", "max", "max"),
        pytest.param("mistakes", None, "min", marks=pytest.mark.slow),
    ],
)
def test_both_values_of_a_monitor_are_those_of_the_real_fits(monitor, mode, expected_mode):
    callback = make_callback(monitor=monitor, mode=mode)
    with_callback = fit(Classifier(lr=0.002), callback)
    plain = fit(Classifier(lr=0.002))
    verdict = callback.verdict
    assert (verdict.source, *verdict.metric[:2]) == ("validation", monitor, expected_mode)
    assert verdict.overall.before == pytest.approx(plain[monitor], rel=1e-4)
    assert verdict.overall.after == pytest.approx(with_callback[monitor], rel=1e-4)
    assert verdict.metric.sign * (verdict.overall.after - verdict.overall.before) < 0
    assert (
        verdict.overall.low < verdict.overall.after - verdict.overall.before < verdict.overall.high
    )
    assert verdict.overall.sample_count == 67


@pytest.mark.parametrize("freeze_epochs", [0, 2])
def test_the_default_is_the_error_of_the_delivered_fit(freeze_epochs):
    callback = make_callback(freeze_epochs=freeze_epochs)
    accuracy = fit(Classifier(lr=0.01), callback)["accuracy"]
    assert callback.verdict.metric.name == "error"
    assert callback.verdict.comparisons[0].is_accepted
    assert callback.verdict.overall.after == pytest.approx(1 - accuracy)


class TwoHeads(ToyModule):
    def __init__(self, report):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(nn.Linear(8, 8), nn.ReLU()), lr=0.01)
        self.heads = nn.ModuleList([nn.Linear(8, 3), nn.Linear(8, 1)])
        self.report = report

    def training_step(self, batch):
        features = self.net(batch[0])
        regression_loss = (self.heads[1](features) - batch[0][:, :1]).square().mean()
        return functional.cross_entropy(self.heads[0](features), batch[1]) + regression_loss

    def validation_step(self, batch):
        loss = self.training_step(batch)
        self.log("val/loss" if self.report == "logged" else "objective", loss + 0.0)
        if self.report == "accuracy":
            self.log("accuracy", -loss)
            return -loss
        return 2 * loss if self.report == "returned" else None


@pytest.mark.parametrize(
    ("report", "expected_name", "factor"),
    [
        ("logged", "val/loss", 1),
        ("returned", "validation_step's loss", 2),
        ("accuracy", "training_step's loss", 1),
    ],
)
def test_several_heads_are_evaluated_by_a_loss(report, expected_name, factor):
    callback = make_callback()
    (loss, *_) = fit(TwoHeads(report), callback).values()
    assert callback.verdict.metric.name == expected_name
    assert callback.verdict.overall.after == pytest.approx(factor * loss, rel=1e-4)


def test_a_validation_step_with_other_inputs_is_evaluated_by_its_loss():
    class Rescaling(Classifier):
        def validation_step(self, batch, batch_idx):
            super().validation_step((2 * batch[0], batch[1]), batch_idx)

    fit(Rescaling(), callback := make_callback())
    assert callback.verdict.metric.name == "val_loss"


def test_an_unknown_monitor_is_an_error_that_lists_the_logged_names():
    with pytest.raises(InputError, match=r"'val_acc'.*val_loss, mistakes, accuracy, auroc, median"):
        fit(Classifier(), make_callback(monitor="val_acc"))


@pytest.mark.parametrize(
    "arguments",
    [{"mode": "max"}, {"monitor": "a", "mode": "up"}, {"monitor": "a", "use_validation": False}],
)
def test_contradictory_arguments_are_errors(arguments):
    with pytest.raises(InputError, match=r"mode|use_validation"):
        PretrainCallback(**arguments)


def test_a_monitor_can_name_the_second_loader():
    name = "val_loss/dataloader_idx_1"
    loaders = [DataLoader(VALIDATION_SET, 20), DataLoader(OTHER_SET, 20)]
    logged = fit(Classifier(), callback := make_callback(monitor=name), validation=loaders)
    assert callback.verdict.overall.sample_count == len(OTHER_SET)
    assert callback.verdict.overall.after == pytest.approx(logged[name], rel=1e-4)


class RecordingSet(Dataset):
    """Dataset with its own generator. `on_read` receives each index."""

    def __init__(self, length, on_read):
        self.length = length
        self.on_read = on_read
        self.generator = torch.Generator().manual_seed(0)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.on_read(index)
        inputs, label = VALIDATION_SET[index % len(VALIDATION_SET)]
        return inputs + 0.1 * torch.randn(8, generator=self.generator), label


@pytest.mark.parametrize(("limit", "expected_end"), [(1.0, 1_000_000), (0.5, 500_000), (3, 1_500)])
def test_a_large_loader_is_sampled_evenly_within_the_limit(limit, expected_end, monkeypatch):
    monkeypatch.setattr("pretrain_lightning.training.budget._MAX_LABELLED_SAMPLES", 512)
    indices = set()
    loader = DataLoader(RecordingSet(1_000_000, lambda index: indices.add(index)), 500)
    settings = {"check_val_every_n_epoch": 9, "num_sanity_val_steps": 0, "limit_val_batches": limit}
    fit(Classifier(), callback := make_callback(), validation=loader, **settings)
    assert callback.verdict.overall.sample_count == 1_000
    assert len(indices) <= 1_500
    assert 0.99 * expected_end < max(indices) < expected_end


@pytest.mark.parametrize(
    ("arguments", "settings"),
    [({"use_validation": False}, {}), ({}, {"limit_val_batches": 0})],
    ids=["use_validation", "limit_val_batches"],
)
def test_disabled_validation_is_never_read(arguments, settings):
    loader = DataLoader(RecordingSet(10, lambda _: pytest.fail("A sample was read.")))
    callback = make_callback(**arguments)
    settings |= {"check_val_every_n_epoch": 9, "num_sanity_val_steps": 0}
    fit(Classifier(), callback, validation=loader, **settings)
    assert callback.verdict.source == "holdout"


class Stream(IterableDataset):
    def __iter__(self):
        while True:
            yield from zip(*VALIDATION_SET.tensors, strict=True)


def test_an_endless_stream_is_read_up_to_limit_val_batches():
    loader = DataLoader(Stream(), 10)
    logged = fit(Classifier(), callback := make_callback(), validation=loader, limit_val_batches=5)
    assert callback.verdict.overall.sample_count == 50
    assert callback.verdict.overall.after == pytest.approx(1 - logged["accuracy"])


@pytest.mark.parametrize("reason", ["read only once", "contains training samples"])
def test_an_unusable_loader_is_named_in_a_warning(reason):
    class SinglePass(IterableDataset):
        def __init__(self):
            self.samples = iter(Stream())

        def __iter__(self):
            return self.samples

    loader = DataLoader(SinglePass() if "once" in reason else TRAIN_SET, 10)
    with pytest.warns(UserWarning, match=f"ignores the validation loader, since .*{reason}"):
        fit(Classifier(), callback := make_callback(), validation=loader, limit_val_batches=2)
    assert callback.verdict.source == "holdout"


def test_a_rolled_back_stage_leaves_no_trace():
    class History(pl.Callback):
        def __init__(self):
            self.logs = []

        def on_validation_end(self, trainer, module):
            self.logs.append(copy.deepcopy(trainer.callback_metrics))

    def run_fit(*callbacks):
        module = Classifier()
        module.test_dataloader = lambda: pytest.fail("The test loader was requested.")
        generator = torch.Generator().manual_seed(0)
        loader = DataLoader(RecordingSet(67, lambda _: None), 20, True, generator=generator)
        fit(module, history := History(), *callbacks, validation=loader, max_epochs=8)
        return history.logs, module.state_dict(), generator.get_state(), torch.get_rng_state()

    callback = PretrainCallback([Collapse(lr=1.0)], epochs=20, monitor="auroc", mode="max")
    torch.testing.assert_close(run_fit(callback), run_fit(), rtol=0, atol=0)
    assert callback.verdict.conclusion == "rolled_back"


def test_a_stage_whose_evaluation_exceeds_max_time_is_kept_without_a_claim(monkeypatch):
    module = Classifier(lr=0)
    initial_weight = module.net[1].weight.detach().clone()

    def get_elapsed_seconds(_):
        is_trained = not torch.equal(module.net[1].weight, initial_weight)
        return 1_000 if is_trained and module.trainer.validating else 0

    monkeypatch.setattr(Deadline, "elapsed_seconds", property(get_elapsed_seconds))
    fit(module, callback := make_callback(max_time=500))
    assert callback.verdict.conclusion == "not_evaluated"
    assert callback.verdict.unevaluated_stage_names == ["pretraining"]
    assert not torch.equal(module.net[1].weight, initial_weight)


@pytest.mark.slow
def test_a_parallel_combined_loader_yields_its_combined_batches():
    class Combined(Classifier):
        def validation_step(self, batch, **_):
            super().validation_step(batch["first"], 0)

    loaders = {"first": DataLoader(VALIDATION_SET, 20), "second": DataLoader(OTHER_SET, 20)}
    callback = make_callback()
    logged = fit(Combined(), callback, validation=CombinedLoader(loaders, "min_size"))
    assert callback.verdict.overall.after == pytest.approx(logged["val_loss"], rel=1e-4)


@pytest.mark.slow
def test_a_datamodule_hook_sees_the_validation_stage():
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(TRAIN_SET, 30)

        def val_dataloader(self):
            return DataLoader(VALIDATION_SET, 20)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] * (1 if self.trainer.training else 3), batch[1]

    callback = make_callback(monitor="val_loss")
    trainer = pl.Trainer(callbacks=callback, max_epochs=3, logger=False, accelerator="cpu")
    trainer.fit(Classifier(), datamodule=Data())
    expected = float(trainer.callback_metrics["val_loss"])
    assert callback.verdict.overall.after == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_dirpath_shares_stages_between_monitors_but_not_with_a_holdout(tmp_path):
    def count_files(**arguments):
        fit(Classifier(), make_callback(dirpath=tmp_path / "stages", **arguments))
        return len(list((tmp_path / "stages").iterdir()))

    first_count = count_files()
    assert count_files() == first_count
    assert count_files(monitor="val_loss") == first_count + 1  # Only the timings are new.
    assert count_files(use_validation=False) > first_count + 1


@pytest.mark.slow
def test_ddp_ranks_with_different_validation_data_reach_one_verdict():
    script_path = Path(__file__).with_name("validation_two_ranks.py")
    paths = [str(script_path.parents[1]), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([sys.executable, script_path], env=environment, check=True, timeout=240)
    rank0_state, rank1_state = (torch.load(f"rank{rank}.pt") for rank in range(2))
    expected = {"accuracy": ("helps", 160), "error": ("helps", 160)}
    assert rank0_state["results"] == rank1_state["results"] == expected
    torch.testing.assert_close(rank0_state["weights"], rank1_state["weights"], rtol=0, atol=0)
