"""A standard Lightning project with 200 labels. Only the callback is specific to pretraining."""

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pretrain_lightning import PretrainCallback


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(64, 128), nn.Sigmoid(), nn.Linear(128, 128), nn.Sigmoid()
        )
        self.head = nn.Linear(128, 10)

    def forward(self, x):
        return self.head(self.encoder(x))

    def training_step(self, batch):
        x, y = batch
        return nn.functional.cross_entropy(self(x), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.003)


pl.seed_everything(0)
pixels, labels = load_digits(return_X_y=True)
x = torch.tensor(pixels / 16).float()
y = torch.tensor(labels)
train_loader = DataLoader(TensorDataset(x[:200], y[:200]), batch_size=32, shuffle=True)

model = Classifier()
pretrain_callback = PretrainCallback("ds", layers="encoder", data=x[:1400])
pl.Trainer(max_epochs=30, devices=1, callbacks=[pretrain_callback]).fit(model, train_loader)
print(f"Test error: {(model(x[1400:]).argmax(1) != y[1400:]).float().mean():.1%}")
