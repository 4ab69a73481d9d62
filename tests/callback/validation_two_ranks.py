"""A DDP fit whose ranks have different validation data, and whose monitor only rank 0 logs."""

import os

import pytorch_lightning as pl
import torch
from lightning_helpers import ToyModule, make_clusters, make_mlp
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchmetrics import Accuracy

from pretrain_lightning import PretrainCallback

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
INPUTS, LABELS = make_clusters(200)


class Shard(IterableDataset):
    def __iter__(self):
        start = 40 + 100 * torch.distributed.get_rank()
        return zip(INPUTS[start:], LABELS[start:], strict=True)


class Classifier(ToyModule):
    def __init__(self):
        super().__init__(make_mlp(8, 3, 8), lr=0.001)
        self.accuracy = Accuracy("multiclass", num_classes=3)

    def val_dataloader(self):
        return DataLoader(Shard(), 20)

    def validation_step(self, batch):
        self.accuracy.update(self.net(batch[0]), batch[1])

    def on_validation_epoch_end(self):
        accuracy = self.accuracy.compute()
        if self.trainer.is_global_zero:
            self.log("accuracy", accuracy, rank_zero_only=True)


results = {}
for monitor in ("accuracy", None):
    torch.manual_seed(0)
    module = Classifier()
    mode = "max" if monitor else None
    callback = PretrainCallback(["ae"], epochs=1, monitor=monitor, mode=mode, max_time=300)
    trainer = pl.Trainer(
        callbacks=callback,
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, DataLoader(TensorDataset(INPUTS[:40], LABELS[:40]), 10, shuffle=True))
    verdict = callback.verdict
    results[verdict.metric.name] = (verdict.conclusion, verdict.overall.sample_count)
torch.save({"results": results, "weights": module.state_dict()}, f"rank{trainer.global_rank}.pt")
