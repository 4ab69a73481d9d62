"""Integration of `PretrainCallback` with Lightning's hooks, tuners and strategies."""

import copy
import os
import signal
from pathlib import Path
from unittest import mock

import hydra
import lightning.pytorch
import pandas as pd
import pytest
import pytorch_lightning
import torch
from lightning_helpers import has_warning
from pytorch_lightning.callbacks import BatchSizeFinder, LearningRateFinder
from pytorch_lightning.plugins.environments import SLURMEnvironment
from pytorch_lightning.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pretrain_lightning import InputError, Objective, PretrainCallback, pretrain

X = torch.rand(48, 6, generator=torch.Generator().manual_seed(0))
SCHEDULE = ["rbm", "dae", "denoising"]  # A list disables self-training, which `pretrain` lacks.


@pytest.fixture(autouse=True)
def _disable_holdout_evaluation(monkeypatch, keep_unevaluated_stages):
    monkeypatch.setattr("pretrain_lightning.callback.labelled_batches._MIN_SAMPLES_PER_FOLD", 1_000)


def make_module(pl=pytorch_lightning, lr=0.0, preprocess=lambda x: x):
    class Classifier(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Linear(6, 5), nn.Sigmoid(), nn.Linear(5, 4), nn.ReLU())
            self.head = nn.Linear(4, 2)

        def training_step(self, batch, batch_index):
            x, y = batch
            self.log("mean", x.mean())
            return nn.functional.cross_entropy(self.head(self.encoder(preprocess(x))), y)

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr)

    return Classifier()


Classifier = type(make_module())


def make_loader(x=X):
    return DataLoader(TensorDataset(x, (X[:, 0] > 0.5).long()), 16, shuffle=True)


def make_trainer(*callbacks, pl=pytorch_lightning, **overrides):
    defaults = {"max_epochs": 1, "logger": False, "enable_checkpointing": False, "devices": 1}
    return pl.Trainer(callbacks=list(callbacks), enable_progress_bar=False, **defaults | overrides)


def assert_same_encoder(actual, expected):
    torch.testing.assert_close(actual.encoder(X), expected.encoder(X), atol=1e-4, rtol=0)


def fit_with_callback(module, loader=None, *extra_callbacks, **overrides):
    """Fit `module` from fixed initial weights. At `lr=0`, it keeps the pretrained weights."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module.load_state_dict(make_module().state_dict(), strict=False)
    defaults = {"schedule": SCHEDULE, "epochs": 2, "layers": "encoder"}
    callback = PretrainCallback(**defaults | overrides)
    trainer = make_trainer(callback, *extra_callbacks, accelerator="cpu")
    trainer.fit(module, make_loader() if loader is None else loader)
    assert callback.history
    return module


@pytest.mark.parametrize(
    "pl", [pytorch_lightning, lightning.pytorch], ids=["pytorch_lightning", "lightning.pytorch"]
)
def test_callback_pretrains_on_inputs_preprocessed_by_training_step(pl):
    module = make_module(pl, preprocess=lambda x: 10 * x - 3)
    expected = copy.deepcopy(module)
    pretrain(expected.encoder, 10 * X - 3, SCHEDULE, epochs=2)
    trainer = make_trainer(PretrainCallback(SCHEDULE, epochs=2), pl=pl, accelerator="cpu")
    trainer.fit(module, make_loader())
    assert_same_encoder(module, expected)


def test_callback_preserves_global_rng_state():
    def get_rng_state_after_fit(*callbacks):
        torch.manual_seed(0)
        make_trainer(*callbacks).fit(make_module(), make_loader())
        return torch.get_rng_state()

    expected = get_rng_state_after_fit()
    assert torch.equal(get_rng_state_after_fit(PretrainCallback(epochs=1)), expected)


def test_callback_skips_validation_second_fit_and_resumed_fit():
    module = make_module()
    callbacks = [PretrainCallback(epochs=1) for _ in range(4)]
    make_trainer(callbacks[0]).validate(module, make_loader())
    trainer = make_trainer(callbacks[1])
    trainer.fit(module, make_loader())
    trainer.save_checkpoint("fit.ckpt")
    make_trainer(callbacks[2]).fit(module, make_loader())
    resumed = make_module()
    make_trainer(callbacks[3], max_epochs=2).fit(resumed, make_loader(), ckpt_path="fit.ckpt")
    assert [len(callback.history) for callback in callbacks] == [0, 6, 0, 0]
    torch.testing.assert_close(resumed.state_dict(), module.state_dict())


def test_fast_dev_run_limits_stages_to_one_epoch():
    callback = PretrainCallback(epochs=1000)
    make_trainer(callback, fast_dev_run=True).fit(make_module(), make_loader())
    assert [record.epochs for record in callback.history] == [1] * 6


@pytest.mark.parametrize(
    ("max_epochs", "is_updated"),
    [(2, False), (3, True)],
    ids=["within freeze_epochs", "after freeze_epochs"],
)
def test_freeze_epochs_freezes_only_pretrained_layers(max_epochs, is_updated):
    module = make_module(lr=0.1)
    pretrained = copy.deepcopy(module)
    pretrain(pretrained.encoder, X, SCHEDULE, epochs=1)
    callback = PretrainCallback(SCHEDULE, epochs=1, freeze_epochs=2)
    make_trainer(callback, max_epochs=max_epochs, accelerator="cpu").fit(module, make_loader())
    assert torch.equal(module.encoder[0].weight, pretrained.encoder[0].weight) != is_updated
    assert not torch.equal(module.head.bias, pretrained.head.bias)


def test_callback_instantiated_by_hydra_logs_to_trainer_logger():
    config = {
        "_target_": "pretrain_lightning.PretrainCallback",
        "schedule": ["rbm", {"name": "dae", "noise": [0.1, 0.2]}],
        "epochs": 3,
        "data": "unlabelled",
    }
    module = make_module()
    logger = pytorch_lightning.loggers.CSVLogger(".")
    module.unlabelled = lambda: DataLoader(torch.rand(100, 6), 10)
    trainer = make_trainer(hydra.utils.instantiate(config), logger=logger, log_every_n_steps=1)
    trainer.fit(module, make_loader())
    value_counts = pd.read_csv(f"{logger.log_dir}/metrics.csv").count()
    assert value_counts["pretrain/layer2/step2-dae/loss"] == value_counts["mean"] == 3


def test_unknown_layer_name_raises_with_suggestion():
    with pytest.raises(InputError, match="Did you mean 'encoder'"):
        make_trainer(PretrainCallback(layers="encodr")).fit(make_module(), make_loader())


def test_selecting_only_the_head_warns(recwarn):
    make_trainer(PretrainCallback(layers=["head"])).fit(make_module(), make_loader())
    assert has_warning(recwarn, "does nothing: no trainable layer before the output layer")


def test_output_layer_in_layers_list_is_not_pretrained(capsys):
    class FunctionalClassifier(Classifier):
        def training_step(self, batch):
            x, y = batch
            hidden = self.encoder[0](x.view(x.size(0), -1)).relu()
            hidden = self.encoder[2](hidden.view(len(x), -1)).tanh()
            return nn.functional.cross_entropy(self.head(hidden).relu(), y)

    fit_with_callback(FunctionalClassifier(), layers=["encoder.0", "encoder.2", "head"])
    plan = capsys.readouterr().err
    assert "stack: denoising for encoder.0, encoder.2\n  not pretrained: head (the head)" in plan


def test_head_is_trained_with_user_loss():
    class ConstantRegressor(Classifier):
        def training_step(self, batch):
            return (self.head(self.encoder(batch[0])) - torch.tensor([0.7, -0.7])).square().mean()

    module = fit_with_callback(ConstantRegressor())
    mean_output = module.head(module.encoder(X)).mean(0)
    assert mean_output.tolist() == pytest.approx([0.7, -0.7], abs=0.05)


def test_head_training_reactivates_inactive_relu_outputs():
    class ReLURegressor(Classifier):
        def training_step(self, batch):
            return (self.head(self.encoder(batch[0])).relu() - 0.5).square().mean()

    module = ReLURegressor()
    module.head.bias.data.fill_(-2)
    assert (module.head(module.encoder(X)) < 0).all()
    fit_with_callback(module)
    assert module.head(module.encoder(X)).mean(0).tolist() == pytest.approx([0.5, 0.5], abs=0.1)


class InPlaceScalingClassifier(Classifier):
    def on_fit_start(self):
        self.max_value = torch.tensor(255.0)
        self.batch_indices = []

    def on_after_batch_transfer(self, batch, dataloader_index):
        return (batch[0].div_(self.max_value), batch[1]) if self.training else batch

    def training_step(self, batch, batch_index):
        self.batch_indices.append(batch_index)
        return super().training_step(batch, batch_index)


class NestedBatchClassifier(Classifier):
    def training_step(self, batch, batch_index):
        return super().training_step((batch["views"][0]["x"], batch["y"]), batch_index)


class MultiLoaderClassifier(Classifier):
    def training_step(self, batch, batch_index):
        return super().training_step(batch["labelled"], batch_index)


class CompiledClassifier(Classifier):
    def setup(self, stage):
        self.encoder = torch.compile(self.encoder, backend="eager")


def make_nested_loader():
    return DataLoader([{"y": 0, "views": [{"name": "a", "x": sample}]} for sample in X], 16)


EQUIVALENT_FITS = {
    "in-place scaling": lambda: fit_with_callback(InPlaceScalingClassifier(), make_loader(255 * X)),
    "scaling of data=": lambda: fit_with_callback(
        InPlaceScalingClassifier(), make_loader(255 * X), data=255 * X
    ),
    "nested batches": lambda: fit_with_callback(NestedBatchClassifier(), make_nested_loader()),
    "nested batches and data=": lambda: fit_with_callback(
        NestedBatchClassifier(), make_nested_loader(), data=X
    ),
    "combined loaders": lambda: fit_with_callback(
        MultiLoaderClassifier(),
        CombinedLoader({"labelled": make_loader(), "unlabelled": make_loader()}),
        data=X,
    ),
    "compiled encoder": lambda: fit_with_callback(CompiledClassifier()),
    "learning-rate finder": lambda: fit_with_callback(
        Classifier(), None, LearningRateFinder(num_training_steps=5, update_attr=False)
    ),
    "input= as index": lambda: fit_with_callback(Classifier(), data=TensorDataset(-X, X), input=1),
    "input= as function": lambda: fit_with_callback(
        Classifier(), make_loader(-X), input=lambda batch: -batch[0]
    ),
}


@pytest.mark.parametrize("scenario", EQUIVALENT_FITS)
def test_equal_encoder_inputs_give_equal_pretrained_weights(scenario):
    module = EQUIVALENT_FITS[scenario]()
    assert_same_encoder(module, fit_with_callback(Classifier()))
    assert getattr(module, "batch_indices", [0, 1, 2]) == [0, 1, 2]


def test_pretraining_runs_with_batch_size_finder():
    class TunableClassifier(Classifier):
        batch_size = 4

        def train_dataloader(self):
            return DataLoader(make_loader().dataset, self.batch_size)

        val_dataloader = train_dataloader

    callback = PretrainCallback(epochs=1)
    trainer = make_trainer(callback, BatchSizeFinder(max_trials=2), limit_val_batches=0)
    trainer.fit(TunableClassifier())
    assert len(callback.history) == 6


def test_batch_norm_before_encoder_normalises_inputs_and_keeps_statistics():
    class NormalisedClassifier(Classifier):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(6)

        def training_step(self, batch, batch_index):
            return super().training_step((self.norm(batch[0]), batch[1]), batch_index)

    module = fit_with_callback(NormalisedClassifier(), make_loader(1000 + 50 * X))
    assert module.norm.num_batches_tracked == 3
    assert module.encoder[0](module.norm(1000 + 50 * X)).std(0).mean() > 0.2


@pytest.mark.parametrize("use_pl_optimizer", [True, False], ids=["wrapped", "raw optimizer"])
def test_manual_optimization_respects_freeze_epochs_and_keeps_requires_grad(use_pl_optimizer):
    class ManualClassifier(Classifier):
        automatic_optimization = False

        def configure_optimizers(self):
            submodules = (self.encoder, self.head)
            return [torch.optim.SGD(submodule.parameters(), 0.1) for submodule in submodules]

        def training_step(self, batch, batch_index):
            for optimizer in self.optimizers(use_pl_optimizer=use_pl_optimizer):
                self.toggle_optimizer(optimizer)
                optimizer.zero_grad()
                self.manual_backward(super().training_step(batch, batch_index))
                optimizer.step()
                self.untoggle_optimizer(optimizer)

    module = fit_with_callback(ManualClassifier(), freeze_epochs=1)
    baseline = fit_with_callback(Classifier())
    assert_same_encoder(module, baseline)
    assert all(parameter.requires_grad for parameter in module.parameters())
    assert not torch.equal(module.head.bias, baseline.head.bias)


def test_job_requeued_by_slurm_during_pretraining_pretrains_again():
    class SignalRaisingObjective(Objective):
        def loss(self, layer, v):
            if not list(Path().glob("hpc_ckpt_*")):
                signal.raise_signal(signal.SIGUSR1)
            return layer(v).mean()

    def fit_under_slurm(callback):
        trainer = make_trainer(callback, plugins=SLURMEnvironment(), default_root_dir=".")
        trainer.fit(Classifier(), make_loader())

    slurm_variables = {
        "SLURM_JOB_ID": "1",
        "SLURM_NTASKS": "1",
        "SLURM_PROCID": "0",
        "SLURM_LOCALID": "0",
        "SLURM_NODEID": "0",
    }
    scontrol_patch = mock.patch(
        "pytorch_lightning.trainer.connectors.signal_connector.call", return_value=0
    )
    requeued_callback = PretrainCallback(epochs=1)
    with mock.patch.dict(os.environ, slurm_variables), scontrol_patch as scontrol:
        fit_under_slurm(PretrainCallback([SignalRaisingObjective()], epochs=1))
        fit_under_slurm(requeued_callback)
    assert scontrol.call_args.args[0] == ["scontrol", "requeue", "1"]
    assert requeued_callback.history


def test_sharded_strategy_skips_pretraining_with_warning(recwarn):
    class FSDPStrategy(pytorch_lightning.strategies.SingleDeviceStrategy): ...

    make_trainer(PretrainCallback(), strategy=FSDPStrategy()).fit(make_module(), make_loader())
    assert has_warning(recwarn, "does nothing: FSDPStrategy shards the layers")


@pytest.mark.parametrize(
    ("name", "value"),
    [("freeze_epochs", -1), ("layers", 3.5j), ("dirpath", True), ("schedule", X)],
    ids=["negative freeze_epochs", "complex layers", "boolean dirpath", "tensor as schedule"],
)
def test_constructor_rejects_invalid_argument(name, value):
    with pytest.raises(InputError, match=name):
        PretrainCallback(**{name: value})
