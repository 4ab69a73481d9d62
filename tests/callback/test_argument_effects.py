"""The plan and the warnings describe what the callback does with its arguments."""

import pytest
import torch
from lightning_helpers import (
    ToyModule,
    copy_state_dict,
    fit_module,
    get_changed_names,
    make_clusters,
    make_mlp,
)
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from torch import nn
from torch.nn import functional

from pretrain_lightning import PretrainCallback
from pretrain_lightning.callback.input_scale import find_scale_mismatch
from pretrain_lightning.transforms.modalities import TabularModality

X, Y = make_clusters(30)
UNLABELLED = make_clusters(120)[0]


def get_messages(recwarn, text):
    return [str(warning.message) for warning in recwarn if text in str(warning.message)]


def make_tagger():
    embedding = nn.Embedding.from_pretrained(torch.randn(50, 1) * torch.randn(16), freeze=False)
    return ToyModule(
        nn.Sequential(embedding, nn.Linear(16, 3)),
        lambda net, batch: functional.cross_entropy(net(batch[0]).mT, batch[1]),
    )


def test_head_only_plan_counts_the_head_and_names_unused_arguments(capsys, recwarn):
    tokens = torch.randint(50, (60, 6))
    module = make_tagger()
    initial_weights = copy_state_dict(module)
    callback = PretrainCallback("denoising", data=tokens[20:], epochs=1, batch_size=8)
    fit_module(module, (tokens[:20], tokens[:20] % 3), callback, fast_dev_run=True)
    assert get_changed_names(module, initial_weights) == {"net.1.weight", "net.1.bias"}
    assert "Adapting 51 of 851 parameters (6%)" in capsys.readouterr().err
    (message,) = get_messages(recwarn, "no effect")
    assert message.startswith("schedule=, data=, epochs=, batch_size= have no effect")


def test_effective_arguments_cause_no_warning(recwarn):
    callback = PretrainCallback(
        "ds", data=(UNLABELLED,), input=0, epochs=1, order="pass", batch_size=16, freeze_epochs=1
    )
    fit_module(ToyModule(make_mlp(8, 3)), (X, Y), callback, fast_dev_run=True)
    assert callback.history
    assert not get_messages(recwarn, "no effect")


@pytest.mark.parametrize("is_scaled_in_step", [False, True])
@pytest.mark.parametrize("is_mismatched", [False, True])
def test_only_data_on_another_scale_is_declined(is_mismatched, is_scaled_in_step, recwarn):
    def compute_loss(net, batch):
        inputs = batch[0].div_(255) if is_scaled_in_step else batch[0]
        return functional.cross_entropy(net(inputs), batch[1])

    factor = 255 if is_scaled_in_step else 1
    data = UNLABELLED * (255 / factor if is_mismatched else factor)
    module = ToyModule(make_mlp(8, 3), compute_loss)
    initial_weights = copy_state_dict(module)
    fit_module(module, (factor * X, Y), PretrainCallback(["dae"], data=data), fast_dev_run=True)
    assert bool(get_changed_names(module, initial_weights)) != is_mismatched
    assert len(get_messages(recwarn, "data= is on another scale")) == is_mismatched


def has_mismatch(labelled, unlabelled):
    modality = TabularModality(labelled.shape[1:])
    return find_scale_mismatch(labelled.split(16), [unlabelled], modality) is not None


@pytest.mark.parametrize("load_dataset", [load_breast_cancer, load_digits, load_wine])
@pytest.mark.parametrize("labelled_count", [10, 30, 100])
def test_scale_mismatch_on_real_data(load_dataset, labelled_count):
    raw = torch.tensor(load_dataset().data).float()[:400]
    generator = torch.Generator().manual_seed(0)
    for _ in range(3):
        raw = raw[torch.randperm(len(raw), generator=generator)]
        standardised = (raw - raw.mean(0)) / raw.std(0).clamp(min=1e-6)
        with_outliers = raw.clone()
        with_outliers[::10, 2] = 1e6
        for values in (raw, standardised):
            labelled = values[:labelled_count]
            assert not has_mismatch(labelled, values[labelled_count:])
            for transformed in (values * 10, values / 255, values + 5 * values.max()):
                assert has_mismatch(labelled, transformed)
        assert not has_mismatch(raw[:labelled_count], with_outliers)
        assert has_mismatch(standardised[:labelled_count], raw)


def test_one_unscaled_column_or_unnormalised_images_are_a_mismatch():
    assert has_mismatch(X, UNLABELLED * torch.tensor([1_000, 1, 1, 1, 1, 1, 1, 1]))
    images = torch.rand(100, 3, 12, 12)
    assert has_mismatch((images[:30] - 0.5) / 0.25, images)
    assert not has_mismatch(images[:30] + 0.1 * torch.randn(30, 3, 12, 12), images)
