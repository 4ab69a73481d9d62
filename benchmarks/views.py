"""Training on augmented images, against baselines that augment per sample in a DataLoader.

    python benchmarks/views.py

Requires torchvision and lightly. Every baseline runs with and without worker processes.
"""

from functools import partial
from itertools import pairwise

import peers
import pytorch_lightning as pl
import torch
from cases import ACCELERATOR, Case, make_pipeline
from lightly.data import LightlyDataset
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from lightly.transforms import SimCLRTransform
from speed import print_table
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from pretrain_lightning import Classification, FinetuneSpec, FinetuneStage, Network, Stack, pretrain
from pretrain_lightning.nn.user_module import UserModuleLayer
from pretrain_lightning.transforms.modalities import ImageModality

EPOCHS = 2
WORKER_COUNTS = (0, 2)


def make_convnet(input_channels, *channels):
    """Return one stride-2 convolution block per entry of `channels`, and global pooling."""
    layers = []
    for in_channels, out_channels in pairwise([input_channels, *channels]):
        convolution = nn.Conv2d(in_channels, out_channels, 3, 2, 1)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def make_images(image_count, channel_count, image_size):
    coarse_images = torch.rand(image_count, channel_count, 4, 4)
    return functional.interpolate(coarse_images, image_size, mode="bilinear")


class FunctionDataset(Dataset):
    """A dataset of the pairs `read_sample(index)`. lightly assigns the attribute `transform`."""

    def __init__(self, sample_count, read_sample):
        self.sample_count = sample_count
        self.read_sample = read_sample
        self.transform = lambda image: image

    def __len__(self):
        return self.sample_count

    def __getitem__(self, index):
        image, target = self.read_sample(index)
        return self.transform(image), target


class BatchLossModule(peers.BaselineModule):
    """A baseline that passes the batch as one argument, and does not log."""

    def training_step(self, batch):
        return self.loss_function(self.module, batch)


def fit_baseline(network, loss_function, loaders):
    trainer = pl.Trainer(
        max_epochs=EPOCHS,
        accelerator=ACCELERATOR,
        devices=1,
        limit_val_batches=0,
        **peers.SILENT_TRAINER_OPTIONS,
    )
    trainer.fit(BatchLossModule(network, loss_function, "adamw", 0.002), loaders)


def make_loader(dataset, batch_size, worker_count):
    # Forked workers start fastest, because they do not import torch again.
    worker_options = {"persistent_workers": True, "multiprocessing_context": "fork"}
    options = worker_options if worker_count else {}
    return DataLoader(dataset, batch_size, shuffle=True, num_workers=worker_count, **options)


def make_contrastive_case(*channels, sample_count=2_048, batch_size=128):
    x = make_images(sample_count, 3, 32)
    pil_images = [v2.functional.to_pil_image(image) for image in x]
    criterion = NTXentLoss()

    def run_package():
        settings = {"epochs": EPOCHS, "batch_size": batch_size, "device": ACCELERATOR}
        pretrain(make_convnet(3, *channels), x, "contrastive", progress=False, **settings)

    def compute_loss(network, batch):
        first_views, second_views = batch[0]
        return criterion(network(first_views), network(second_views))

    def run_lightly(worker_count):
        """Train with the settings of lightly's CIFAR-10 example."""
        transform = SimCLRTransform(input_size=32, gaussian_blur=0.0)
        image_dataset = FunctionDataset(sample_count, lambda index: (pil_images[index], 0))
        dataset = LightlyDataset.from_torch_dataset(image_dataset, transform)
        head = SimCLRProjectionHead(channels[-1], 256, 64)
        network = nn.Sequential(make_convnet(3, *channels), head)
        fit_baseline(network, compute_loss, make_loader(dataset, batch_size, worker_count))

    baselines = {
        f"lightly, {worker_count} workers": partial(run_lightly, worker_count)
        for worker_count in WORKER_COUNTS
    }
    return Case(EPOCHS * sample_count, run_package, baselines)


def make_self_training_case(*channels, label_count=2_048, batch_size=32):
    """Return a case with two unlabelled samples, clean and augmented, per labelled sample."""
    x = make_images(2 * label_count, 1, 28)
    y = torch.randint(10, (label_count,))
    augment = v2.Compose([v2.RandomAffine(15, (0.1, 0.1), (0.85, 1.15)), v2.RandomErasing()])

    def run_package():
        pipeline = make_pipeline(batch_size, "float32")
        stage = FinetuneStage(
            Network(Stack([UserModuleLayer(make_convnet(1, *channels), x.shape[1:])]), 10),
            Classification(),
            (x[:label_count], y),
            settings=FinetuneSpec(augment=True, consistency=1.0, dropout=0.0),
            unlabelled=x,
            batch_size=batch_size,
            precision="float32",  # The precision that `train` uses for a user's module.
            modality=ImageModality(x.shape[1:]),
            execution=pipeline.execution,
        )
        pipeline.fit_stage(stage, EPOCHS)

    def compute_loss(network, batches):
        (labelled_views, labels), (clean_images, unlabelled_views) = batches
        with torch.no_grad():
            confidence, pseudo_labels = network(clean_images).softmax(1).max(1)
        unlabelled_losses = functional.cross_entropy(
            network(unlabelled_views), pseudo_labels, reduction="none"
        )
        supervised_loss = functional.cross_entropy(network(labelled_views), labels)
        return supervised_loss + (confidence * unlabelled_losses).mean()

    def run_baseline(worker_count):
        labelled_dataset = FunctionDataset(label_count, lambda index: (augment(x[index]), y[index]))
        unlabelled_dataset = FunctionDataset(len(x), lambda index: (x[index], augment(x[index])))
        loaders = [
            make_loader(labelled_dataset, batch_size, worker_count // 2),
            make_loader(unlabelled_dataset, 2 * batch_size, worker_count // 2),
        ]
        network = nn.Sequential(make_convnet(1, *channels), nn.Linear(channels[-1], 10))
        fit_baseline(network, compute_loss, loaders)

    baselines = {
        f"plain Lightning, {worker_count} workers": partial(run_baseline, worker_count)
        for worker_count in WORKER_COUNTS
    }
    return Case(EPOCHS * label_count, run_package, baselines)


def main():
    methods = {"contrastive": make_contrastive_case, "self_training": make_self_training_case}
    case_factories = {
        f"{method}, {'-'.join(map(str, channels))}": partial(make_case, *channels)
        for method, make_case in methods.items()
        for channels in ((16, 32, 64), (64, 128, 256))
    }
    print_table(case_factories, repeats=2)


if __name__ == "__main__":
    main()
