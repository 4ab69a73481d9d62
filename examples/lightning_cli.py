"""A LightningCLI project that adds the callback in its YAML file, without importing the package:

pip install lightning 'jsonargparse[signatures]<5'
python lightning_cli.py fit --config lightning_cli.yaml
"""

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(L.LightningModule):
    def __init__(self, width: int = 128):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, width), nn.ReLU())
        self.head = nn.Linear(width, 10)

    def training_step(self, batch):
        x, y = batch
        return nn.functional.cross_entropy(self.head(self.encoder(x)), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Digits(L.LightningDataModule):
    def train_dataloader(self):
        x, y = load_digits(return_X_y=True)
        return DataLoader(TensorDataset(torch.tensor(x).float(), torch.tensor(y)), 64, shuffle=True)


if __name__ == "__main__":
    LightningCLI(Classifier, Digits)
