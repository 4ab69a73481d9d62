"""The callback's `max_time` and `dirpath`."""

import itertools
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning_helpers import (
    ToyModule,
    compute_cross_entropy,
    copy_state_dict,
    fit_module,
    get_changed_names,
    has_warning,
    make_clusters,
    make_mlp,
)
from torch import nn
from torch.nn import functional

from pretrain_lightning import InputError, PretrainCallback
from pretrain_lightning.training.stages.base import Stage

pytestmark = pytest.mark.usefixtures("keep_unevaluated_stages")

X, Y = make_clusters(30)
UNLABELLED_X = make_clusters(200)[0]


@pytest.fixture
def update_spy(monkeypatch):
    """Record the stage name of every update, and raise SystemExit at update `exit_count`."""
    spy = SimpleNamespace(stage_names=[], exit_count=None)
    original_update = Stage._update

    def record_update(self, *arguments):
        spy.stage_names.append(self.record.name)
        if len(spy.stage_names) == spy.exit_count:
            raise SystemExit(1)
        original_update(self, *arguments)

    monkeypatch.setattr(Stage, "_update", record_update)
    return spy


def fit_with_callback(
    seed=0, y=Y, make_network=lambda: make_mlp(8, 3), loss=compute_cross_entropy, **overrides
):
    torch.manual_seed(seed)
    module = ToyModule(make_network(), loss)
    defaults = {"data": UNLABELLED_X, "epochs": 4, "dirpath": "cache"}
    fit_module(module, (X, y), PretrainCallback(**defaults | overrides))
    return module


def test_max_time_is_met_when_updates_are_slower_than_estimated(monkeypatch, update_spy):
    fake_time = SimpleNamespace(monotonic=lambda: 0.5 * len(update_spy.stage_names))
    monkeypatch.setattr("pretrain_lightning.callback.deadline.time", fake_time)
    monkeypatch.setattr("pretrain_lightning.training.pipeline._MAX_UPDATES_PER_STEP", 1)
    module = fit_with_callback(epochs=1_000, max_time=timedelta(seconds=100), dirpath=None)
    assert 80 < fake_time.monotonic() <= 100
    assert "self_training" in update_spy.stage_names[-10:]
    assert (module.net(X).argmax(1) == Y).all()


def test_deadline_before_first_stage_warns_and_keeps_weights(monkeypatch, recwarn):
    fake_time = SimpleNamespace(monotonic=itertools.count().__next__)
    monkeypatch.setattr("pretrain_lightning.callback.deadline.time", fake_time)
    module = fit_with_callback(max_time=3)
    assert not get_changed_names(module, copy_state_dict(fit_with_callback(schedule="none")))
    assert has_warning(recwarn, "max_time=3 s was exceeded")


def test_negative_max_time_is_rejected():
    with pytest.raises(InputError, match="max_time=-1"):
        PretrainCallback(max_time=-1)


@pytest.mark.parametrize(
    "duration", [65, timedelta(seconds=65), "00:00:01:05"], ids=["seconds", "timedelta", "string"]
)
def test_max_time_accepts_trainer_duration_formats(duration):
    assert PretrainCallback(max_time=duration).spec.max_time == 65


def test_cache_is_reused_across_initialisations_and_recomputed_if_corrupt(update_spy):
    expected = copy_state_dict(fit_with_callback())
    update_spy.stage_names.clear()
    assert not get_changed_names(fit_with_callback(seed=1), expected)
    assert not update_spy.stage_names
    for path in Path("cache").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert not get_changed_names(fit_with_callback(), expected)


def test_interrupted_job_resumes_to_identical_weights(update_spy, monkeypatch):
    monkeypatch.setattr(
        "pretrain_lightning.training.stages.checkpoint._MAX_SAVE_TIME_FRACTION", 1e9
    )
    expected = copy_state_dict(fit_with_callback(dirpath=None))
    update_spy.exit_count = len(update_spy.stage_names) - 2
    update_spy.stage_names.clear()
    with pytest.raises(SystemExit):
        fit_with_callback()
    update_spy.stage_names.clear()
    assert not get_changed_names(fit_with_callback(), expected)
    assert update_spy.stage_names == ["self_training"] * 3


class ClosureScale(nn.Module):
    """Multiplication by a `factor` that is not visible as an attribute."""

    def __init__(self, factor):
        super().__init__()
        self._function = lambda x: factor * x

    def forward(self, x):
        return self._function(x)


def test_changed_data_network_or_loss_invalidates_cache(update_spy):
    def make_frozen_network_factory(seed):
        frozen_layer = nn.Linear(8, 8).requires_grad_(False)
        frozen_layer.weight.copy_(torch.randn(8, 8, generator=torch.Generator().manual_seed(seed)))
        return lambda: nn.Sequential(frozen_layer, make_mlp(8, 3))

    def make_tanh_network():
        return nn.Sequential(nn.Flatten(), nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 3))

    def compute_smoothed_loss(net, batch):
        return functional.cross_entropy(net(batch[0]), batch[1], label_smoothing=0.1)

    for overrides in (
        {},
        {"data": UNLABELLED_X.index_fill(0, torch.tensor(199), 0)},
        {"y": Y.index_fill(0, torch.tensor(0), 1)},
        {"make_network": make_tanh_network},
        {"make_network": make_frozen_network_factory(0)},
        {"make_network": make_frozen_network_factory(1)},
        {"loss": compute_smoothed_loss},
        {"make_network": lambda: nn.Sequential(make_mlp(8, 3), ClosureScale(2))},
        {"make_network": lambda: nn.Sequential(make_mlp(8, 3), ClosureScale(3))},
    ):
        update_spy.stage_names.clear()
        fit_with_callback(epochs=1, **overrides)
        assert len(set(update_spy.stage_names)) == 3, overrides


def test_unwritable_dirpath_raises_input_error():
    Path("cache").touch()
    with pytest.raises(InputError, match="dirpath=cache cannot be written"):
        fit_with_callback()
