"""The `pretrain` function, on various encoders and data sources."""

import copy
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning_helpers import copy_state_dict, get_changed_names
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from pretrain_lightning import InputError, JointObjective, pretrain
from pretrain_lightning.presets import read_group
from pretrain_lightning.training.pipeline import Pipeline

ONE_EPOCH = {"epochs": 1, "progress": False}
SAMPLES = torch.randn(4, 12, generator=torch.Generator().manual_seed(0)).repeat(16, 1)
TOKENS = torch.arange(20).view(4, 5).repeat(16, 2).flip(1)


def make_encoder(activation=nn.Sigmoid, bias=True):
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(12, 8, bias),
        activation(),
        nn.Dropout(),
        nn.Sequential(nn.Linear(8, 5), activation()),
    )


class FunctionalConvEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 3, padding="same")
        self.dense = nn.Linear(27, 4)

    def forward(self, x):
        feature_maps = functional.relu(functional.max_pool2d(self.conv(x), 2))
        return torch.tanh(self.dense(feature_maps.view(feature_maps.size(0), -1)))


TIED_ENCODERS = {
    "sigmoid": (make_encoder, (3, 4)),
    "tanh": (lambda: make_encoder(nn.Tanh), (12,)),
    "relu": (lambda: make_encoder(nn.ReLU), (12,)),
    "no bias": (lambda: make_encoder(bias=False), (12,)),
    "conv1d": (
        lambda: nn.Sequential(nn.Conv1d(2, 3, 3, 2), nn.Sigmoid(), nn.AvgPool1d(2)),
        (2, 11),
    ),
    "conv2d": (FunctionalConvEncoder, (2, 6, 7)),
}


@pytest.mark.parametrize("encoder_name", TIED_ENCODERS)
@pytest.mark.parametrize("input_scale", [1, 50], ids=["unit inputs", "large inputs"])
def test_encoder_output_matches_pretrained_stack(encoder_name, input_scale, monkeypatch):
    build_encoder, sample_shape = TIED_ENCODERS[encoder_name]
    encoder = build_encoder().eval()
    x = input_scale * torch.rand(60, *sample_shape)
    stack_outputs = []
    initial_output = encoder(x)
    pretrain_stack = Pipeline.pretrain_stack

    def record_stack_output(self, stack, inputs, *args):
        pretrain_stack(self, stack, inputs, *args)
        stack_outputs.append(stack(torch.cat(list(inputs.iterate_chunks()))))

    monkeypatch.setattr(Pipeline, "pretrain_stack", record_stack_output)
    pretrain(encoder, x, ["rbm", "dae"], **ONE_EPOCH)
    torch.testing.assert_close(encoder(x), stack_outputs[0], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(encoder(x), initial_output)


@pytest.mark.parametrize("objective", sorted(read_group("objective").keys() - {"distillation"}))
def test_objective_reduces_its_loss(objective):
    x = (torch.rand(4, 12) < 0.5).float().repeat(32, 1)
    schedule = [{"name": objective, "lr": 0.05}]
    record = pretrain(make_encoder(), x, schedule, epochs=60, batch_size=16, progress=False)[0]
    assert record.name.endswith(objective)
    assert record.curves["loss"][-1] < 0.8 * record.curves["loss"][0]


@pytest.mark.parametrize(
    "activation", [nn.Sigmoid, nn.Tanh, nn.ReLU], ids=["sigmoid", "tanh", "relu"]
)
def test_default_settings_reduce_loss_on_unscaled_inputs(activation):
    x = 1000 + 100 * torch.randn(400, 3) @ torch.randn(3, 12)
    for record in pretrain(make_encoder(activation), x, ["rbm"], progress=False):
        assert record.curves["loss"][-1] < record.curves["loss"][0]


@pytest.mark.parametrize("input_std", [1e-4, 100], ids=["small inputs", "large inputs"])
def test_second_call_on_deep_copy_continues_from_pretrained_weights(input_std):
    encoder = make_encoder().eval()
    x = input_std * torch.randn(50, 12)
    pretrain(encoder, x, ["rbm"], **ONE_EPOCH)
    encoder = copy.deepcopy(encoder)
    expected = encoder(x)
    pretrain(encoder, x, [{"name": "dae", "lr": 1e-9}], layers="", **ONE_EPOCH)
    torch.testing.assert_close(encoder(x), expected, atol=1e-4, rtol=0)


def test_weights_are_independent_of_data_container():
    x = torch.rand(50, 12)
    initial_encoder = make_encoder()
    sources = [
        x,
        x.double().numpy(),
        TensorDataset(x, torch.zeros(50)),
        DataLoader(TensorDataset(x), 7, shuffle=True),
        DataLoader([{"label": 0, "image": sample} for sample in x], 7),
    ]
    encoders = [copy.deepcopy(initial_encoder) for _ in sources]
    for encoder, source in zip(encoders, sources, strict=True):
        pretrain(encoder, source, **ONE_EPOCH)
        torch.testing.assert_close(encoder.state_dict(), encoders[0].state_dict())


class AugmentingDataset(Dataset):
    read_count = 0

    def __len__(self):
        return 300

    def __getitem__(self, index):
        self.read_count += 1
        return torch.rand(12)


class InfiniteDataset(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.rand(12)


def test_augmenting_dataset_is_read_in_every_epoch():
    dataset = AugmentingDataset()
    pretrain(make_encoder(), dataset, "d", epochs=5, progress=False)
    assert dataset.read_count >= 2 * 5 * len(dataset)


def test_max_batches_limits_infinite_dataset():
    assert len(pretrain(make_encoder(), InfiniteDataset(), "d", max_batches=2, **ONE_EPOCH)) == 3


def test_pretrain_preserves_module_flags_and_global_state():
    encoder = make_encoder().double()
    x = torch.rand(50, 12)
    encoder[3].eval()
    encoder[1].bias.requires_grad_(False)

    def get_state():
        training_flags = [module.training for module in encoder.modules()]
        parameter_attributes = [
            (parameter.requires_grad, parameter.dtype, parameter.grad)
            for parameter in encoder.parameters()
        ]
        rng_states = (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            random.getstate(),
        )
        return training_flags, parameter_attributes, rng_states, torch.get_num_threads()

    expected = get_state()
    pretrain(encoder, x, **ONE_EPOCH)
    assert get_state() == expected


class AttentionEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 8, padding_idx=0)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0)

    def forward(self, tokens):
        return self.layer(self.embedding(tokens.T), src_key_padding_mask=tokens == 0).mean(0)


class RecurrentEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 8, batch_first=True)

    def forward(self, x):
        return self.gru(x.view(len(x), 3, 4))[1][0]


class ResidualEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layer = nn.Linear(12, 8)
        self.norm = nn.LayerNorm(8)
        self.residual_layer = nn.Linear(8, 8)

    def forward(self, x):
        x = self.input_layer(x)
        x += self.residual_layer(self.norm(x.clone())).relu()
        return x


ENCODER_FACTORIES = {
    "batch norm": lambda: nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.GELU()),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.SiLU()),
    "grouped convolution": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 6)), nn.Conv1d(2, 8, 3, groups=2), nn.ReLU()
    ),
    "pruned": lambda: nn.Sequential(
        prune.l1_unstructured(nn.Linear(12, 8), "weight", 0.5), nn.ReLU()
    ),
    "spectral norm": lambda: nn.Sequential(
        parametrizations.spectral_norm(nn.Linear(12, 8)), nn.Tanh()
    ),
    "bfloat16": lambda: nn.Sequential(nn.Linear(12, 8), nn.ELU()).bfloat16(),
    "residual": ResidualEncoder,
    "recurrent": RecurrentEncoder,
    "attention": AttentionEncoder,
}


@pytest.mark.parametrize("encoder_name", ENCODER_FACTORIES)
def test_pretrain_reduces_loss_and_updates_all_parameters(encoder_name):
    encoder = ENCODER_FACTORIES[encoder_name]()
    x = TOKENS if encoder_name == "attention" else SAMPLES
    if encoder_name == "lazy":
        pretrain(encoder, x, **ONE_EPOCH)
    initial_parameters = [parameter.detach().clone() for parameter in encoder.parameters()]
    losses = pretrain(encoder, x, epochs=15, batch_size=16, progress=False)[-1].curves["loss"]
    assert losses[-1] < 0.9 * losses[0]
    assert not any(map(torch.equal, initial_parameters, encoder.parameters(), strict=True))


@pytest.mark.parametrize(
    "reparametrize",
    [
        pytest.param(nn.utils.weight_norm, id="weight-norm hook"),
        pytest.param(parametrizations.weight_norm, id="weight-norm parametrization"),
        pytest.param(lambda layer: prune.identity(layer, "weight"), id="pruning hook"),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_reparametrized_layer_matches_standard_layer(reparametrize):
    baseline = make_encoder().eval()
    reparametrized = copy.deepcopy(baseline)
    reparametrize(reparametrized[1])
    for encoder in (baseline, reparametrized):
        pretrain(encoder, SAMPLES, ["dae"], **ONE_EPOCH)
    torch.testing.assert_close(reparametrized(SAMPLES), baseline(SAMPLES), atol=1e-4, rtol=0)


def test_head_and_frozen_layers_are_preserved_and_listed_in_plan(capsys):
    encoder = nn.Sequential(*make_encoder(), nn.Linear(5, 3))
    encoder[1].requires_grad_(False)
    initial_state = copy_state_dict(encoder)
    pretrain(encoder, SAMPLES, epochs=1)
    assert get_changed_names(encoder, initial_state) == {"4.0.weight", "4.0.bias"}
    plan = capsys.readouterr().err
    for expected_text in ("45 of 167", "rbm, then dae for 4.0", "1 (frozen)", "5 (the head)"):
        assert expected_text in plan


def test_encoder_with_only_a_head_is_rejected():
    with pytest.raises(InputError, match="no trainable layer before the output"):
        pretrain(nn.Linear(12, 3), SAMPLES)


@pytest.mark.parametrize("input_selector", [1, lambda batch: batch[1]], ids=["index", "function"])
def test_input_argument_selects_batch_field(input_selector):
    encoder = make_encoder()
    expected = copy.deepcopy(encoder)
    dataset = TensorDataset(torch.rand(64, 12), SAMPLES)
    pretrain(encoder, dataset, input=input_selector, **ONE_EPOCH)
    pretrain(expected, SAMPLES, **ONE_EPOCH)
    torch.testing.assert_close(encoder.state_dict(), expected.state_dict())


@pytest.mark.parametrize("layer_steps", [[], ["dae"]], ids=["only step", "after dae"])
def test_custom_joint_objective_trains_whole_encoder(layer_steps):
    class Halving(JointObjective):
        def loss(self, encoder, x):
            return (encoder(x) - x / 2).square().mean()

    encoder = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 3), nn.ELU())
    x = torch.rand(256, 3)
    schedule = [*layer_steps, Halving(lr=0.02)]
    epochs = [1] * len(layer_steps) + [30]
    records = pretrain(encoder, x, schedule, epochs=epochs, progress=False)
    assert records[-1].name == f"stack/step{len(schedule)}-halving"
    assert len(records) == 1 + 2 * len(layer_steps)
    assert Halving().loss(encoder, x) < 0.001


def test_inapplicable_steps_are_reported_in_warning_or_plan(capsys):
    def make_gelu_encoder():
        return nn.Sequential(nn.Linear(12, 8), nn.GELU())

    with pytest.warns(UserWarning, match="pcd, cae cannot apply to 0, .* denoising is used"):
        pretrain(make_gelu_encoder(), SAMPLES, ["pcd", "cae"], **ONE_EPOCH)
    pretrain(make_gelu_encoder(), SAMPLES, ["pcd", "cae"], epochs=1)
    assert "pcd, cae cannot apply" in capsys.readouterr().err


def test_batch_norm_statistics_match_unaugmented_inputs():
    # Erasing and resampling reduce the variance of an image.
    x = functional.interpolate(torch.randn(128, 1, 8, 8), 16, mode="bilinear").flatten(1)
    encoder = nn.Sequential(nn.Linear(256, 8), nn.BatchNorm1d(8), nn.GELU())
    pretrain(encoder, x, epochs=10, progress=False)
    variance_ratio = encoder[1].running_var / encoder[0](x).var(0)
    assert variance_ratio.mean().item() == pytest.approx(1, abs=0.1)


def test_relu_outputs_have_unit_mean_square_before_joint_stage():
    encoder = make_encoder(nn.ReLU).eval()
    x = 50 * torch.randn(200, 12)
    pretrain(encoder, x, ["rbm", {"name": "contrastive", "lr": 1e-9}], **ONE_EPOCH)
    assert encoder(x).square().mean().item() == pytest.approx(1, abs=0.01)


def test_nan_inputs_are_rejected_without_changing_weights():
    encoder = make_encoder()
    initial_state = copy_state_dict(encoder)
    with pytest.raises(InputError, match="NaN"):
        pretrain(encoder, torch.full((9, 12), torch.nan))
    torch.testing.assert_close(encoder.state_dict(), initial_state)


def test_import_loads_no_hydra_wandb_or_local_lightning_module():
    Path("lightning.py").write_text("raise SystemExit('The local lightning.py was imported.')")
    code = (
        "import sys, pretrain_lightning as package\n"
        "assert not {'hydra', 'wandb', 'matplotlib', 'torch'} & set(sys.modules)\n"
        "package.pretrain, package.PretrainCallback, package.load\n"
        "assert not {'hydra', 'wandb'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
