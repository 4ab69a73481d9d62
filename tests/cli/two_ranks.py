"""DDP script that runs `PretrainStage` and `PretrainCallback`, and saves each rank's state."""

import os

import pytorch_lightning as pl
import torch
from lightning_helpers import ToyModule, fit_module, make_clusters
from torch import nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler

from pretrain_lightning import RBM, Handoff, JointObjective, PretrainCallback, PretrainStage, Stack

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

TRAINER_OPTIONS = {
    "accelerator": "cpu",
    "devices": 2,
    "strategy": "ddp",
    "max_epochs": 2,
    "logger": False,
}


class NoiseRecordingRBM(RBM):
    def compute_gradients(self, layer, v, rng):
        self.noise_sum = float(rng.uniform(v).sum())
        return super().compute_gradients(layer, v, rng)


class IndexRecordingDataset(Dataset):
    """Dataset of 80 samples that adds each requested index to `accessed_indices`."""

    def __init__(self):
        self.x, self.y = make_clusters(80)

    def __len__(self):
        return 80

    def __getitem__(self, index):
        accessed_indices.add(index)
        return self.x[index], self.y[index]


class FailingOnRank1(JointObjective):
    def loss(self, encoder, x):
        self.state["calls"] = self.state.get("calls", 0) + 1
        assert self.state["calls"] < 3 or torch.distributed.get_rank() == 0
        return encoder(x).mean()


def fit_classifier(*callbacks, **trainer_options):
    """Fit a classifier on the first 64 samples, and return its parameters."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 3))
    loader = DataLoader(IndexRecordingDataset(), 8, sampler=SubsetRandomSampler(range(64)))
    module = ToyModule(network, lr=0.001)
    fit_module(module, loader, *callbacks, **TRAINER_OPTIONS, **trainer_options)
    return dict(module.named_parameters())


torch.manual_seed(0)
x = torch.rand(41, 6)
stack = Stack.dense([6, 4])
objective = NoiseRecordingRBM()
trainer = pl.Trainer(callbacks=Handoff(stack, x), **TRAINER_OPTIONS)
trainer.fit(PretrainStage(stack[0], objective, batch_size=8))
callback = PretrainCallback(epochs=2, max_time=100, dirpath="cache")
accessed_indices = set()
rank_state = {"stack": stack.state_dict(), "noise_sum": objective.noise_sum}
rank_state["pretrained"] = fit_classifier(callback, precision="bf16-true")
rank_state["accessed_indices"] = sorted(accessed_indices)
rank_state["z_score"] = callback.verdict.overall.z_score
rank_state["baseline"] = fit_classifier()
rank_state["failed_pretraining"] = fit_classifier(PretrainCallback([FailingOnRank1()], epochs=5))
torch.save(rank_state, f"rank{trainer.global_rank}.pt")
