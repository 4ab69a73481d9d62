"""DeepID (Sun et al., 2014): face verification for identities outside the training set.

    python deepid.py LFWCROP_DIRECTORY [--folds 1 2]

The directory contains `faces/` and `lists/`. Identities in the selected folds are excluded from
labelled and unlabelled training. Each fold's threshold is fitted on the other selected folds.
"""

import argparse
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from PIL import Image
from sklearn.decomposition import PCA
from sklearn.metrics import roc_curve
from sklearn.preprocessing import normalize
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pretrain_lightning import PretrainCallback

IMAGE_SIZE = 42
CROP_SIZE = 39


def build_block(in_channels, out_channels, kernel_size, pool_size):
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, bias=False),
        nn.MaxPool2d(pool_size),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
    )


class DeepID(pl.LightningModule):
    """An identity classifier whose last hidden layer is connected to the last two convolutions."""

    def __init__(self, identity_count):
        super().__init__()
        self.lower = nn.Sequential(
            build_block(3, 20, 4, 2), build_block(20, 40, 3, 2), build_block(40, 60, 3, 2)
        )
        self.upper = build_block(60, 80, 2, 1)
        self.hidden = nn.Sequential(nn.Linear(60 * 9 + 80 * 4, 160), nn.BatchNorm1d(160))
        self.head = nn.Sequential(nn.ReLU(), nn.Dropout(0.3), nn.Linear(160, identity_count))

    def forward(self, faces):
        maps = self.lower(faces.contiguous(memory_format=torch.channels_last))
        return self.hidden(torch.cat([maps.flatten(1), self.upper(maps).flatten(1)], 1))

    def training_step(self, batch):
        faces, identities = batch
        top, left = torch.randint(IMAGE_SIZE - CROP_SIZE + 1, (2,))
        faces = faces[..., top : top + CROP_SIZE, left : left + CROP_SIZE]
        faces = torch.where(torch.rand_like(faces[:, :1, :1, :1]) < 0.5, faces, faces.flip(-1))
        return nn.functional.cross_entropy(self.head(self(faces)), identities, label_smoothing=0.1)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.1)
        step_count = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, step_count)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def train_deepid(faces, identities, unlabelled_faces, *, use_pretraining, epochs):
    pl.seed_everything(0, verbose=False)
    network = DeepID(int(identities.max()) + 1)
    callbacks = []
    if use_pretraining:
        dummy_labels = torch.zeros(len(unlabelled_faces), dtype=torch.long)
        unlabelled_data = TensorDataset(unlabelled_faces, dummy_labels)
        callbacks.append(PretrainCallback(["rbm", "dae", "denoising"], data=unlabelled_data))
    pl.Trainer(
        max_epochs=epochs,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(network, DataLoader(TensorDataset(faces, identities), 64, shuffle=True, drop_last=True))
    return network.eval()


@torch.no_grad()
def compute_features(network, faces):
    """Return the sum of the features of each face's centre crop and of its mirror image."""
    batches = faces[..., 1 : 1 + CROP_SIZE, 1 : 1 + CROP_SIZE].split(512)
    return torch.cat([network(batch) + network(batch.flip(-1)) for batch in batches]).numpy()


def fit_joint_bayesian(features, identities):
    """Return a function that scores the log-odds that two faces match (Chen et al., 2012).

    A feature vector is the sum of an identity and a within-identity variation. Both are Gaussian,
    and are estimated by the method of moments.
    """
    mean = features.mean(0)
    identity_means = np.stack(
        [features[identities == identity].mean(0) for identity in range(identities.max() + 1)]
    )
    between_covariance = np.cov(identity_means.T)
    within_covariance = np.cov((features - identity_means[identities]).T)
    within_covariance += 0.1 * within_covariance.diagonal().mean() * np.eye(len(within_covariance))
    total_covariance = between_covariance + within_covariance
    match_covariance = np.block(
        [[total_covariance, between_covariance], [between_covariance, total_covariance]]
    )
    mismatch_precision = np.kron(np.eye(2), np.linalg.inv(total_covariance))
    precision_difference = mismatch_precision - np.linalg.inv(match_covariance)

    def compute_log_odds(first_features, second_features):
        pairs = np.hstack([first_features - mean, second_features - mean])
        return ((pairs @ precision_difference) * pairs).sum(1)

    return compute_log_odds


def compute_cosine_similarity(first_features, second_features):
    return (normalize(first_features) * normalize(second_features)).sum(1)


def print_error_rate(name, compute_similarity, features, folds):
    """Print the mean verification error of `folds`, each with the other folds' best threshold."""
    scored_folds = [
        (compute_similarity(features[first_indices], features[second_indices]), is_match)
        for first_indices, second_indices, is_match in folds
    ]
    error_rates = []
    for fold_index, (scores, is_match) in enumerate(scored_folds):
        train_folds = scored_folds[:fold_index] + scored_folds[fold_index + 1 :]
        train_scores, train_labels = map(np.concatenate, zip(*train_folds, strict=True))
        false_positive_rates, recalls, thresholds = roc_curve(train_labels, train_scores)
        threshold = thresholds[np.argmax(recalls - false_positive_rates)]
        error_rates.append(np.mean((scores >= threshold) != is_match))
    print(f"{name}: {np.mean(error_rates):.1%} error", flush=True)


def read_faces(paths):
    """Return standardised images of shape (faces, 3, IMAGE_SIZE, IMAGE_SIZE)."""
    images = [Image.open(path).convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE)) for path in paths]
    faces = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).float()
    return (faces - faces.mean((1, 2, 3), keepdim=True)) / faces.std((1, 2, 3), keepdim=True)


def read_fold(directory, fold_number, face_indices):
    """Return the indices of the first and of the second faces, and whether each pair matches."""
    pairs = []
    for pair_type in ("same", "diff"):
        list_path = directory / f"lists/{fold_number:02}_test_{pair_type}.txt"
        for line in list_path.read_text().splitlines():
            pairs.append((*map(face_indices.get, line.split()), pair_type == "same"))
    return tuple(map(np.array, zip(*pairs, strict=True)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--folds", type=int, nargs="+", default=[1, 2], help="two or more")
    parser.add_argument("--epochs", type=int, default=25)
    options = parser.parse_args()
    paths = sorted(options.directory.glob("faces/*.ppm"))
    face_indices = {path.stem: index for index, path in enumerate(paths)}
    folds = [read_fold(options.directory, number, face_indices) for number in options.folds]
    faces = read_faces(paths)
    names = np.array([path.stem.rpartition("_")[0] for path in paths])

    test_indices = np.concatenate([indices for fold in folds for indices in fold[:2]])
    train_mask = ~np.isin(names, names[test_indices])
    _, name_indices, face_counts = np.unique(names, return_inverse=True, return_counts=True)
    # An identity with one image gives no estimate of the within-identity variation.
    label_mask = train_mask & (face_counts[name_indices] > 1)
    identities = np.unique(names[label_mask], return_inverse=True)[1]

    pixels = faces.flatten(1).numpy()
    eigenfaces = PCA(min(160, train_mask.sum() - 1), whiten=True, random_state=0)
    features = eigenfaces.fit(pixels[train_mask]).transform(pixels)
    print_error_rate("Eigenfaces", compute_cosine_similarity, features, folds)
    compute_log_odds = fit_joint_bayesian(features[label_mask], identities)
    print_error_rate("Eigenfaces with Joint Bayesian", compute_log_odds, features, folds)
    for name, use_pretraining in {"DeepID": True, "DeepID without pretraining": False}.items():
        network = train_deepid(
            faces[label_mask],
            torch.from_numpy(identities),
            faces[train_mask],
            use_pretraining=use_pretraining,
            epochs=options.epochs,
        )
        features = normalize(compute_features(network, faces))
        compute_log_odds = fit_joint_bayesian(features[label_mask], identities)
        print_error_rate(name, compute_log_odds, features, folds)
