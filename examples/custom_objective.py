"""A custom objective: one class with a `loss`. To use it in the command, run in this directory:

pretrain-lightning train --config-dir conf 'schedule.steps=[rbm,winners]'
"""

import torch
from torch import nn

from pretrain_lightning import Objective, pretrain


class WinnersTakeAll(Objective):
    """An autoencoder that reconstructs each sample from its `winners` most active hidden units."""

    def __init__(self, winners=16, **optimizer):
        super().__init__(**optimizer)
        self.winners = winners

    def loss(self, layer, v):
        h = layer.encode(v)
        threshold = h.topk(self.winners, dim=1).values[:, -1:]
        return (layer.decode(h * (h >= threshold)) - v).square().sum(1).mean()


if __name__ == "__main__":
    encoder = nn.Sequential(nn.Linear(64, 128), nn.Sigmoid())
    history = pretrain(encoder, torch.rand(1000, 64), schedule=["rbm", WinnersTakeAll(lr=0.01)])
    for stage in history:
        print(f"{stage.name}: loss {stage.curves['loss'][0]:.2f} to {stage.curves['loss'][-1]:.2f}")
