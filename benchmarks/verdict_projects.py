"""Small Lightning projects for verdicts.py, on scikit-learn's digits and on synthetic data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from sklearn.datasets import load_digits, make_classification, make_friedman1
from torch import Tensor, nn
from torch.utils.data import TensorDataset

VALIDATION_COUNT = 200
UNLABELLED_COUNT = 640
TEST_COUNT = 4000
SAMPLE_COUNT = UNLABELLED_COUNT + VALIDATION_COUNT + TEST_COUNT
WINDOW_LENGTH = 24
FORECAST_HORIZON = 4


class Splits(NamedTuple):
    """Labelled datasets, and the inputs for `data=`. No test input is in another split."""

    train: TensorDataset
    validation: TensorDataset
    test: TensorDataset
    unlabelled: Tensor


class Classifier(LightningModule):
    """Module with cross-entropy and Adam, whose validation step logs `compute_metrics`."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, inputs):
        return self.network(inputs)

    def compute_metrics(self, inputs, targets):
        logits = self(inputs)
        error = (logits.argmax(1) != targets).float().mean()
        return {"val_loss": F.cross_entropy(logits, targets), "val_error": error}

    def training_step(self, batch, batch_idx):
        inputs, targets = batch
        return F.cross_entropy(self(inputs), targets)

    def validation_step(self, batch, batch_idx):
        self.log_dict(self.compute_metrics(*batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=2e-3)


class Regressor(Classifier):
    def compute_metrics(self, inputs, targets):
        loss = F.mse_loss(self(inputs), targets)
        return {"val_loss": loss, "val_error": loss.sqrt()}

    def training_step(self, batch, batch_idx):
        inputs, targets = batch
        return F.mse_loss(self(inputs), targets)


class MixupClassifier(Classifier):
    def training_step(self, batch, batch_idx):
        inputs, targets = batch
        weight = torch.distributions.Beta(0.4, 0.4).sample().item()
        permutation = torch.randperm(len(inputs))
        logits = self(weight * inputs + (1 - weight) * inputs[permutation])
        permuted_loss = F.cross_entropy(logits, targets[permutation])
        return weight * F.cross_entropy(logits, targets) + (1 - weight) * permuted_loss


class ArcFaceClassifier(Classifier):
    def __init__(self):
        super().__init__(make_mlp(256, 32))
        self.class_centres = nn.Parameter(0.1 * torch.randn(10, 32))

    def forward(self, inputs):
        return F.normalize(self.network(inputs)) @ F.normalize(self.class_centres).T

    def compute_metrics(self, inputs, targets):
        metrics = super().compute_metrics(inputs, targets)
        return {**metrics, "val_accuracy": 1 - metrics["val_error"]}

    def training_step(self, batch, batch_idx):
        inputs, targets = batch
        angles = self(inputs).clamp(-0.999, 0.999).acos() + 0.3 * F.one_hot(targets, 10)
        return F.cross_entropy(16 * angles.cos(), targets)


class TwoHeadClassifier(Classifier):
    """Classifier of a digit and of its parity. Its error is the mean of both error rates."""

    def __init__(self):
        super().__init__(nn.Sequential(make_mlp(256, 64), nn.ReLU()))
        self.digit_head = nn.Linear(64, 10)
        self.parity_head = nn.Linear(64, 2)

    def compute_metrics(self, inputs, targets):
        features = self.network(inputs)
        heads = [(self.digit_head(features), targets), (self.parity_head(features), targets % 2)]
        errors = [(logits.argmax(1) != labels).float().mean() for logits, labels in heads]
        loss = sum(F.cross_entropy(logits, labels) for logits, labels in heads)
        return {"val_loss": loss, "val_error": sum(errors) / 2}

    def training_step(self, batch, batch_idx):
        return self.compute_metrics(*batch)["val_loss"]


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = self.make_block(1, 4)
        self.bottleneck = self.make_block(4, 8)
        self.decoder = self.make_block(12, 4)
        self.head = nn.Conv2d(4, 3, 1)

    @staticmethod
    def make_block(input_channels, output_channels):
        convolution = nn.Conv2d(input_channels, output_channels, 3, padding=1)
        return nn.Sequential(convolution, nn.BatchNorm2d(output_channels), nn.ReLU())

    def forward(self, images):
        skip = self.encoder(images)
        upsampled = F.interpolate(self.bottleneck(F.max_pool2d(skip, 2)), scale_factor=2)
        return self.head(self.decoder(torch.cat([skip, upsampled], 1)))


def make_mlp(input_size, output_size):
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(input_size, 64),
        nn.ReLU(),
        nn.Linear(64, 64),
        nn.ReLU(),
        nn.Linear(64, output_size),
    )


def make_convnet():
    return nn.Sequential(
        nn.Conv2d(1, 8, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 16, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(256, 10),
    )


def make_signal_convnet():
    return nn.Sequential(
        nn.Conv1d(1, 8, 8, stride=4, padding=2),
        nn.ReLU(),
        nn.Conv1d(8, 16, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(128, 3),
    )


def split_samples(inputs, targets, label_count):
    """Split in order. The labelled training samples are the first of the unlabelled samples."""
    test_start = UNLABELLED_COUNT + VALIDATION_COUNT
    slices = [slice(label_count), slice(UNLABELLED_COUNT, test_start), slice(test_start, None)]
    datasets = [TensorDataset(inputs[indices], targets[indices]) for indices in slices]
    return Splits(*datasets, unlabelled=inputs[:UNLABELLED_COUNT])


def draw_seed():
    return int(torch.randint(2**31, ()))


def load_digit_images():
    """Return the shuffled digits, with shape (1797, 1, 16, 16), and their labels."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    order = torch.randperm(len(images))
    resized_images = F.interpolate(images, size=16, mode="bilinear")
    return resized_images[order], torch.tensor(digits.target)[order]


def make_digits(label_count):
    return split_samples(*load_digit_images(), label_count)


def make_augmented_digits(label_count):
    """Return digits whose training set stores five noisy copies of each image, shuffled."""
    splits = make_digits(label_count // 5)
    images, labels = splits.train[torch.randperm(label_count) % len(splits.train)]
    noisy_images = (images + 0.05 * torch.randn_like(images)).clamp(0, 1)
    return splits._replace(train=TensorDataset(noisy_images, labels))


def make_unscaled_digits(label_count):
    """Return digits whose unlabelled pixels are in [0, 255], and the others in [0, 1]."""
    splits = make_digits(label_count)
    return splits._replace(unlabelled=255 * splits.unlabelled)


def make_two_class_unlabelled_digits(label_count):
    """Return digits whose unlabelled images are resampled from classes 0 and 1 only."""
    images, labels = load_digit_images()
    splits = split_samples(images, labels, label_count)
    candidates = splits.unlabelled[labels[:UNLABELLED_COUNT] < 2]
    indices = torch.randint(len(candidates), (UNLABELLED_COUNT,))
    return splits._replace(unlabelled=candidates[indices])


def make_classification_table(label_count):
    inputs, labels = make_classification(
        SAMPLE_COUNT, 20, n_informative=6, n_classes=3, class_sep=1.5, random_state=draw_seed()
    )
    return split_samples(torch.tensor(inputs).float(), torch.tensor(labels), label_count)


def make_regression_table(label_count):
    inputs, targets = make_friedman1(SAMPLE_COUNT, noise=1, random_state=draw_seed())
    scaled_inputs = (torch.tensor(inputs).float() - 0.5) / 0.3
    scaled_targets = (torch.tensor(targets).float()[:, None] - 14) / 5
    return split_samples(scaled_inputs, scaled_targets, label_count)


def make_forecast_windows(label_count):
    """Return stride-1 windows of a seasonal AR(1) series. No time step is in two splits."""
    span = WINDOW_LENGTH + FORECAST_HORIZON
    window_counts = [UNLABELLED_COUNT, VALIDATION_COUNT, TEST_COUNT]
    lengths = [count + span - 1 for count in window_counts]
    series = 0.3 * torch.randn(sum(lengths))
    for index in range(1, len(series)):
        series[index] += 0.9 * series[index - 1]
    series += torch.sin(2 * torch.pi * torch.arange(len(series)) / 12)
    windows = torch.cat([segment.unfold(0, span, 1) for segment in series.split(lengths)])
    return split_samples(windows[:, :WINDOW_LENGTH], windows[:, WINDOW_LENGTH:], label_count)


def make_patient_signals(label_count):
    """Return ten consecutive recordings per patient, who has one label and one waveform."""
    patient_count = SAMPLE_COUNT // 10
    labels = torch.arange(patient_count) % 3
    frequencies = 3 + 1.5 * labels + 0.5 * torch.randn(patient_count)
    phases = torch.rand(patient_count, 1) + frequencies[:, None] * torch.linspace(0, 1, 64)
    waveforms = torch.sin(2 * torch.pi * phases) + 0.3 * torch.randn(patient_count, 64)
    signals = waveforms.repeat_interleave(10, 0) + 0.4 * torch.randn(SAMPLE_COUNT, 64)
    return split_samples(signals[:, None], labels.repeat_interleave(10), label_count)


def make_segmented_shapes(label_count):
    """Return noisy 12 × 12 images of a disc and a square, with a class index per pixel."""
    grid = torch.stack(torch.meshgrid(torch.arange(12), torch.arange(12), indexing="ij"))
    disc_offsets, square_offsets = grid - (2 + 8 * torch.rand(2, SAMPLE_COUNT, 2, 1, 1))
    masks = (disc_offsets.norm(dim=1) < 3).long()
    masks[square_offsets.abs().amax(1) < 2] = 2
    images = torch.tensor([0.2, 0.5, 0.8])[masks] + 0.25 * torch.randn(masks.shape)
    return split_samples(images[:, None], masks, label_count)


@dataclass(frozen=True)
class Project:
    """A module, its data and its callback arguments.

    Attributes:
        make_module: Constructor that draws the weights from torch's global generator.
        make_splits: Function of the label count that draws from torch's global generator.
        label_counts: Number of training labels for seed 0, seed 1, and so on, cyclically.
        callback_arguments: Overrides of the benchmark's arguments to `PretrainCallback`.
        monitor_arguments: Additional arguments for a fit with a validation loader.
    """

    make_module: Callable[[], Classifier]
    make_splits: Callable[[int], Splits]
    label_counts: tuple[int, ...] = (50, 150)
    callback_arguments: dict[str, Any] = field(default_factory=dict)
    monitor_arguments: dict[str, str] = field(default_factory=dict)


def make_mlp_classifier(input_size=256, class_count=10):
    return Classifier(make_mlp(input_size, class_count))


def make_convnet_classifier():
    return Classifier(make_convnet())


PROJECTS = {
    "digits_mlp": Project(make_mlp_classifier, make_digits),
    "digits_convnet": Project(make_convnet_classifier, make_digits, (30, 100)),
    "arcface": Project(
        ArcFaceClassifier, make_digits, monitor_arguments={"monitor": "val_accuracy", "mode": "max"}
    ),
    "mixup": Project(lambda: MixupClassifier(make_mlp(256, 10)), make_digits),
    "two_heads": Project(
        TwoHeadClassifier, make_digits, monitor_arguments={"monitor": "val_error"}
    ),
    "table_classification": Project(
        partial(make_mlp_classifier, 20, 3), make_classification_table, (60, 300)
    ),
    "table_regression": Project(
        lambda: Regressor(make_mlp(10, 1)), make_regression_table, (60, 300)
    ),
    "forecast": Project(
        lambda: Regressor(make_mlp(WINDOW_LENGTH, FORECAST_HORIZON)),
        make_forecast_windows,
        (150, 400),
    ),
    "patient_groups": Project(
        lambda: Classifier(make_signal_convnet()), make_patient_signals, (120, 300)
    ),
    "augmented_copies": Project(make_mlp_classifier, make_augmented_digits, (150, 400)),
    "segmentation": Project(
        lambda: Classifier(UNet()), make_segmented_shapes, (48, 96), {"epochs": 4}
    ),
    # The remaining settings are intended to be harmful.
    "unscaled_data": Project(make_mlp_classifier, make_unscaled_digits),
    "two_class_data": Project(make_mlp_classifier, make_two_class_unlabelled_digits),
    "convnet_dbn": Project(
        make_convnet_classifier, make_digits, callback_arguments={"schedule": "dbn"}
    ),
}
