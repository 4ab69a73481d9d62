"""The callback changes only the weights, and after a failure it changes nothing."""

import copy
import dataclasses
import pkgutil
import random
import warnings
from collections import UserDict, deque, namedtuple
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torchmetrics
from lightning_helpers import (
    ToyModule,
    compute_error_rate,
    copy_state_dict,
    fit_module,
    get_changed_names,
    has_warning,
    make_clusters,
    make_mlp,
)
from pytorch_lightning.callbacks import ModelPruning
from torch import nn
from torch.nn import functional
from torch.utils import data

from pretrain_lightning import PretrainCallback

pytestmark = pytest.mark.usefixtures("keep_unevaluated_stages")

X, Y = make_clusters(48)
NamedTupleBatch = namedtuple("NamedTupleBatch", "x y")


@dataclasses.dataclass(slots=True)
class DataclassBatch:
    x: torch.Tensor
    y: torch.Tensor


class GraphBatch(SimpleNamespace):
    """Callable object with `keys`, like a PyTorch Geometric graph."""

    def keys(self):
        return vars(self).keys()

    __call__ = keys


BATCH_PACKERS = {
    "tuple": (lambda x, y: (x, y), tuple),
    "named tuple": (NamedTupleBatch, tuple),
    "mapping": (lambda x, y: UserDict(y=y, x=x), lambda batch: (batch["x"], batch["y"])),
    "dataclass": (DataclassBatch, lambda batch: (batch.x, batch.y)),
    "nested": (
        lambda x, y: [{"in": GraphBatch(x=x)}, "a", y],
        lambda batch: (batch[0]["in"].x, batch[2]),
    ),
}
NETWORK_FACTORIES = {
    "tied": lambda: make_mlp(8, 3, 8),
    "batch norm": lambda: nn.Sequential(
        nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3)
    ),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(8), nn.GELU(), nn.Linear(8, 3)),
}
TRAINER_ARGUMENTS = [
    {},
    {"precision": "bf16-mixed"},
    {"precision": "bf16-true"},
    {"precision": "64-true"},
    {"limit_train_batches": 3},
    {"log_every_n_steps": 1, "detect_anomaly": False, "max_steps": 5},
]
FAULT_INJECTION_TARGETS = [
    "tracing.encoder_tracer.EncoderTracer.trace_encoder",
    "callback.labelled_batches.detect_dependence",
    "callback.runner.read_inputs",
    "callback.holdout.HoldoutEvaluator._evaluate_batch",
    "training.plan.Plan.run_group",
    "callback.pretraining_stage.fit_head",
    "callback.self_training_module.SelfTrainingModule.make_batch",
    "callback.stage_selection.StageSelector._accept_or_reject_stage",
]


class StatefulDataset(data.Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.read_count = 0

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        self.read_count += 1
        return X[index] + 0.01 * self.rng.random() * random.random(), Y[index]


class StatefulModule(ToyModule):
    """Module whose step mutates its batch, buffers, metrics, containers, RNGs and scheduler."""

    def __init__(self, net, unpack_batch, is_manual, has_deferred_setup):
        super().__init__(net)
        self.unpack_batch = unpack_batch
        self.automatic_optimization = not is_manual
        self.has_deferred_setup = has_deferred_setup
        self.state = SimpleNamespace(
            losses=deque(), random_sum=np.zeros(1), generator=torch.Generator()
        )
        self.accuracy = torchmetrics.classification.MulticlassAccuracy(3)
        self.register_buffer("step_count", torch.zeros(()))
        if not has_deferred_setup:
            self.scale = 1.0

    def on_train_epoch_start(self):
        if self.has_deferred_setup:
            self.scale = 1.0

    def training_step(self, batch, batch_index):
        x, y = self.unpack_batch(batch)
        output = self.net(x.mul_(self.scale).to(self.dtype))
        loss_weight = 1 + torch.rand((), generator=self.state.generator)
        loss = functional.cross_entropy(output, y) * loss_weight
        self.step_count += 1
        self.state.random_sum += np.random.rand()
        self.state.losses.append(loss.item())
        self.log("accuracy", self.accuracy(output.float(), y), batch_size=len(y))
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            loss.backward()
            self.optimizers().step()
        self.scheduler.step()
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 9)
        return optimizer


def run_random_fit(seed, *callbacks):
    """Run the fit configuration that `seed` selects, and return all of its final state."""
    choose = random.Random(seed).choice
    pack_batch, unpack_batch = choose(list(BATCH_PACKERS.values()))
    trainer_arguments = TRAINER_ARGUMENTS[seed % len(TRAINER_ARGUMENTS)]
    for set_seed in (torch.manual_seed, np.random.seed, random.seed):
        set_seed(seed)
    make_network = choose(list(NETWORK_FACTORIES.values()))
    module = StatefulModule(
        make_network(),
        unpack_batch,
        is_manual=choose([False, True]),
        has_deferred_setup=choose([False, True]),
    )
    dataset = StatefulDataset()
    loader = data.DataLoader(
        dataset,
        batch_size=14,
        shuffle=True,
        collate_fn=lambda samples: pack_batch(*data.default_collate(samples)),
        generator=choose([None, torch.Generator().manual_seed(0)]),
        drop_last=choose([False, True]),
    )
    trainer = fit_module(module, loader, *callbacks, max_epochs=2, **trainer_arguments)
    return {
        "weights": copy_state_dict(module),
        "losses": list(module.state.losses),
        "counters": [
            module.state.random_sum,
            dataset.read_count,
            trainer.global_step,
            module.accuracy.update_count,
        ],
        "optimizer": trainer.optimizers[0].state_dict()["state"],
        "scheduler": module.scheduler.last_epoch,
        # Differs after pretraining, since the fit then does not initialise a lazy layer.
        "torch_rng": torch.rand(1),
        "other_rngs": [np.random.rand(), random.random(), dataset.rng.random()],
        "training_flags": [submodule.training for submodule in module.modules()],
    }


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.parametrize(
    "seed",
    [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 96))],
    ids="seed {}".format,
)
def test_callback_changes_only_weights_and_nothing_after_failure(seed, monkeypatch):
    budget_module = "pretrain_lightning.callback.budget"
    monkeypatch.setattr(f"{budget_module}._TARGET_VALIDATION_SAMPLES_FOR_IMPROVEMENT", 1)
    monkeypatch.setattr("pretrain_lightning.callback.labelled_batches._MIN_SAMPLES_PER_FOLD", 5)
    baseline_state = run_random_fit(seed)
    callback = PretrainCallback(epochs=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "PretrainCallback")
        pretrained_state = run_random_fit(seed, callback)
    assert callback.history
    decisions = [comparison.is_accepted for comparison in callback.verdict.comparisons] or [True]
    assert (pretrained_state["losses"][0] < baseline_state["losses"][0]) == any(decisions)
    for key in ("counters", "scheduler", "other_rngs", "training_flags"):
        torch.testing.assert_close(pretrained_state[key], baseline_state[key], atol=0, rtol=0)

    target_index = (seed + seed // 8) % len(FAULT_INJECTION_TARGETS)
    target = f"pretrain_lightning.{FAULT_INJECTION_TARGETS[target_index]}"
    original_function = pkgutil.resolve_name(target)

    def call_and_raise(*args, **kwargs):
        original_function(*args, **kwargs)
        raise RuntimeError("Injected fault.")

    monkeypatch.setattr(target, call_and_raise)
    callback = PretrainCallback(epochs=1)
    with pytest.warns(UserWarning, match="RuntimeError: Injected fault") as recorded_warnings:
        failed_state = run_random_fit(seed, callback)
    assert sum("PretrainCallback" in str(warning.message) for warning in recorded_warnings) == 1
    assert not callback.history
    torch.testing.assert_close(failed_state, baseline_state, atol=0, rtol=0)


def test_keyboard_interrupt_stops_fit_and_restores_parameters(monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("pretrain_lightning.callback.pretraining_stage.fit_head", raise_interrupt)
    module = ToyModule(make_mlp(8, 3), lr=0.1)
    initial_state = copy_state_dict(module)
    original_parameters = list(module.parameters())
    with pytest.raises(SystemExit), mock.patch("signal.signal"):
        fit_module(module, (X, Y), PretrainCallback(epochs=1))
    assert not get_changed_names(module, initial_state)
    for original, parameter in zip(original_parameters, module.parameters(), strict=True):
        assert parameter is original


@pytest.mark.parametrize("container", ["module", "list", "state dict", "pruning"])
def test_weight_copies_are_synchronized_and_coincidental_matches_are_not(container):
    net = nn.Sequential(
        nn.BatchNorm1d(8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3)
    )
    module = ToyModule(net)
    module.copy = {
        "module": lambda: copy.deepcopy(net).requires_grad_(False),
        "list": lambda: [parameter.detach().clone() for parameter in net.parameters()],
        "state dict": lambda: copy_state_dict(net),
        "pruning": list,
    }[container]()
    module.centre = torch.zeros(8)
    initial_state = copy_state_dict(net)
    callbacks = [PretrainCallback(epochs=1)]
    if container == "pruning":
        callbacks.append(ModelPruning("l1_unstructured", amount=0.0))
    recorded_states = []
    module.on_train_start = lambda: recorded_states.append(
        copy_state_dict(module.copy if container == "module" else net)
    )
    fit_module(module, (X[:30], Y[:30]), *callbacks)
    pretrained_state = recorded_states[0]
    assert not torch.equal(pretrained_state["2.weight"], initial_state["2.weight"])
    if container == "list":
        torch.testing.assert_close(module.copy, list(net.parameters()))
    elif container == "state dict":
        torch.testing.assert_close(module.copy, pretrained_state)
    else:
        for index in (0, 1, 2, 4):
            torch.testing.assert_close(net[index].weight, pretrained_state[f"{index}.weight"])
    assert not module.centre.any()


@pytest.mark.parametrize("is_reinitialised", [False, True], ids=["restored", "reinitialised"])
def test_module_reset_between_fits_is_pretrained_again(is_reinitialised):
    module = ToyModule(make_mlp(8, 3))
    callbacks = [PretrainCallback(epochs=1) for _ in range(2)]
    initial_state = copy_state_dict(module)
    for callback in callbacks:
        if is_reinitialised:
            module.net.load_state_dict(make_mlp(8, 3).state_dict())
        else:
            module.load_state_dict(initial_state)
        fit_module(module, (X[:30], Y[:30]), callback)
    assert len(callbacks[0].history) == len(callbacks[1].history) > 0


def test_weights_reinitialised_by_later_hook_are_pretrained_again():
    class ReinitialisingModule(ToyModule):
        def on_train_start(self):
            self.net.load_state_dict(make_mlp(8, 3).state_dict())

    module = ReinitialisingModule(make_mlp(8, 3))
    fit_module(module, (X[:30], Y[:30]), PretrainCallback(epochs=1))
    assert compute_error_rate(module.net, X, Y) < 0.1


def test_single_pass_dataset_is_not_consumed(recwarn):
    class SinglePassDataset(data.IterableDataset):
        def __init__(self):
            self.samples = zip(X, Y, strict=True)

        def __iter__(self):
            yield from self.samples

    loader = data.DataLoader(SinglePassDataset(), 8)
    trainer = fit_module(ToyModule(make_mlp(8, 3)), loader, PretrainCallback())
    assert trainer.global_step == 6
    assert has_warning(recwarn, "can be read only once")


def test_iterator_attribute_of_module_is_not_consumed(recwarn):
    class IteratorModule(ToyModule):
        def training_step(self, batch, batch_index):
            supervised_loss = super().training_step(batch, batch_index)
            return supervised_loss + self.net(next(self.unlabelled_batches)).square().mean()

    module = IteratorModule(make_mlp(8, 3))
    module.unlabelled_batches = iter(X.split(8))
    fit_module(module, (X, Y), PretrainCallback(data=X))
    assert len(list(module.unlabelled_batches)) == 3
    assert has_warning(recwarn, "reads from an iterator")
