"""A minimal LightningModule, networks and datasets for the tests of the callback."""

import copy
from functools import cache

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.transforms.image import shift_and_flip

_TRAINER_DEFAULTS = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "max_epochs": 1,
    "accelerator": "cpu",
}


def compute_cross_entropy(net, batch):
    return functional.cross_entropy(net(*batch[:-1]), batch[-1])


class ToyModule(pl.LightningModule):
    """Module that minimises `loss(net, batch)`. With `lr=0`, only the callback changes weights."""

    def __init__(self, net, loss=compute_cross_entropy, lr=0.0):
        super().__init__()
        self.net = net
        self.loss = loss
        self.lr = lr

    def training_step(self, batch, batch_index):
        return self.loss(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


def fit_module(module, train_data, *callbacks, **trainer_arguments):
    """Fit `module` on a loader or on a tuple of tensors, and return the Trainer."""
    if isinstance(train_data, tuple):
        train_data = DataLoader(TensorDataset(*train_data), batch_size=20, shuffle=True)
    trainer = pl.Trainer(callbacks=list(callbacks), **_TRAINER_DEFAULTS | trainer_arguments)
    trainer.fit(module, train_data)
    return trainer


def make_mlp(input_size, output_size, width=32):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(input_size, width), nn.ReLU(), nn.Linear(width, output_size)
    )


def make_clusters(sample_count=100):
    """Return inputs with 8 features, and labels, of three well-separated classes."""
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(sample_count) % 3
    centres = 2 * torch.randn(3, 8, generator=generator)
    return centres[y] + torch.randn(sample_count, 8, generator=generator), y


@cache
def load_shifted_digits():
    """Return shuffled digit images and labels, upscaled to 16×16 and shifted by up to 1 pixel."""
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    images = functional.interpolate(x.float().view(-1, 1, 8, 8) / 16, 12, mode="bilinear")
    images = shift_and_flip(functional.pad(images, [2] * 4), [2, 3], 1, False, RandomGenerator(0))
    permutation = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    return images[permutation], y[permutation]


@torch.no_grad()
def compute_error_rate(net, *inputs_and_labels):
    *inputs, labels = inputs_and_labels
    return float((net.eval()(*inputs).argmax(1) != labels).float().mean())


def get_changed_names(module, reference_state):
    """Return the state-dict keys of `module` whose values differ from `reference_state`."""
    state = module.state_dict()
    return {name for name in state if not torch.equal(state[name], reference_state[name])}


def copy_state_dict(module):
    return copy.deepcopy(module.state_dict())


def has_warning(recorded_warnings, text):
    return any(text in str(warning.message) for warning in recorded_warnings)
