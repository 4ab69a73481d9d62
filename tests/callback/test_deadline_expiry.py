"""The callback keeps its training when the machine slows down after the plan is printed."""

from types import SimpleNamespace

import pytest
import torch
from lightning_helpers import (
    ToyModule,
    copy_state_dict,
    fit_module,
    get_changed_names,
    make_clusters,
)
from torch import nn

from pretrain_lightning import PretrainCallback
from pretrain_lightning.callback.runner import PretrainRunner

MAX_SECONDS = 50


def fit_with_slowdown(monkeypatch, network, tensors, slowdown, **settings):
    """Fit with a clock that each forward pass advances, `slowdown` times as fast after the plan."""
    clock = SimpleNamespace(seconds=0.0, pass_seconds=0.05)
    print_plan = PretrainRunner._print_plan

    def slow_down(*args):
        print_plan(*args)
        clock.pass_seconds *= slowdown

    def advance_clock(*_):
        clock.seconds += clock.pass_seconds

    monkeypatch.setattr(PretrainRunner, "_print_plan", slow_down)
    fake_time = SimpleNamespace(monotonic=lambda: clock.seconds, perf_counter=lambda: clock.seconds)
    for module_name in ("deadline", "context", "simulated_fit"):
        monkeypatch.setattr(f"pretrain_lightning.callback.{module_name}.time", fake_time)
    network[0].register_forward_hook(advance_clock)
    module = ToyModule(network)
    initial_weights = copy_state_dict(module)
    callback = PretrainCallback(max_time=MAX_SECONDS, **settings)
    fit_module(module, tensors, callback)
    # The tolerance covers the fit itself, and one evaluation after the deadline.
    assert clock.seconds < MAX_SECONDS + 20 * clock.pass_seconds
    return callback, get_changed_names(module, initial_weights)


@pytest.mark.parametrize("slowdown", [pytest.param(3, marks=pytest.mark.slow), 30])
@pytest.mark.parametrize("schedule", [["denoising"], "self_training"])
def test_training_is_kept_when_max_time_expires(monkeypatch, schedule, slowdown):
    torch.manual_seed(0)
    images = nn.functional.interpolate(torch.rand(200, 1, 3, 3), 12, mode="bilinear")
    labels = (images.mean((1, 2, 3)) > 0.5).long()
    network = nn.Sequential(
        nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.GELU(), nn.Flatten(), nn.Linear(200, 2)
    )
    callback, changed_names = fit_with_slowdown(
        monkeypatch, network, (images[:30], labels[:30]), slowdown, schedule=schedule, data=images
    )
    assert callback.history
    assert "net.0.weight" in changed_names


@pytest.mark.slow
@pytest.mark.parametrize("slowdown", [4, 10])
def test_stage_that_must_show_a_gain_is_evaluated(monkeypatch, slowdown):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 3))
    callback, _ = fit_with_slowdown(
        monkeypatch, network, make_clusters(100), slowdown, data=make_clusters(300)[0]
    )
    assert callback.verdict.comparisons[-1].stage_name == "self_training"
