"""The default callback on a model zoo, against the same fit with and without augmentation.

    python benchmarks/zoo.py DIRECTORY [PATTERN] [--seeds 0 1 2] [--arms ...] [--part validation]

The augmented control trains on the labelled samples with the callback's augmentations, the fit's
optimiser and a cosine decay, for the combined CPU time of the callback and the fit.

DIRECTORY contains `mnist/` and `fashion/` with the IDX files, `tables/` with adult.csv and
bikeshare.csv (a header, and the label in `target`), `news.csv` (the 7,600 test articles of AG
News), `more-news.txt` (one Reuters R8 article per line, used as unlabelled samples),
`recordings/` (the Free Spoken Digit Dataset), and `cifar10/`, `ag_news/`, `r8/` and `banking77/`
in the format of backbones.py. Results are appended to zoo.jsonl, and the table covers that file.
"""

import argparse
import json
import math
import re
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import peers
import pytorch_lightning as pl
import torch
import zoo_networks as networks
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from zoo_data import SEQUENCE_LENGTH, VOCABULARY_SIZE, get_label_mask, load_tensors

from pretrain_lightning import PretrainCallback
from pretrain_lightning.nn.batch_norm import update_batch_norm_statistics
from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.tracing.modality import infer_modality

MAX_UNLABELLED_COUNT = 12_000
MAX_EVALUATION_COUNT = 4_000
ADULT_CARDINALITIES = [9, 16, 7, 15, 6, 5, 2, 42]
MOMENTUM_SGD = partial(torch.optim.SGD, momentum=0.9)
ARMS = ("control", "callback", "augmented")


class Case(NamedTuple):
    dataset_name: str
    make_network: Callable[[], nn.Module]
    make_optimizer: Callable = torch.optim.Adam
    lr: float = 1e-3
    label_count: int = 500
    epochs: int = 30
    teacher: str | None = None


def make_minilm_case(dataset_name, class_count, label_count):
    make_network = partial(networks.MiniLMClassifier, class_count)
    return Case(dataset_name, make_network, torch.optim.AdamW, 5e-5, label_count, epochs=10)


# The geometric means cover only these cases.
CORE_CASES = {
    "MLP, Adam 1e-4": Case("mnist", networks.make_mlp, lr=1e-4),
    "MLP, Adam 1e-3": Case("fashion", networks.make_mlp),
    "MLP, Adam 1e-2": Case("mnist", partial(networks.make_mlp, 128), lr=1e-2),
    "Tanh MLP, SGD 0.03": Case(
        "mnist", partial(networks.make_mlp, 128, nn.Tanh), MOMENTUM_SGD, 0.03
    ),
    "BatchNorm MLP": Case("mnist", networks.make_batch_norm_mlp),
    "Tabular ResNet": Case("adult", partial(networks.TabularResNet, 6, ADULT_CARDINALITIES)),
    "ResNet": Case("fashion", networks.make_resnet, MOMENTUM_SGD, 0.03),
    "VGG": Case("mnist", networks.make_vgg),
    "ViT": Case("fashion", networks.ViT),
    "LSTM": Case("mnist", networks.RowLSTM, lr=3e-3),
    "Text transformer": Case(
        "news", partial(networks.TextTransformer, VOCABULARY_SIZE, SEQUENCE_LENGTH)
    ),
    "Regression MLP": Case("bikeshare", networks.make_regressor, label_count=200),
    "Signal convnet": Case("spoken", networks.make_signal_convnet, label_count=100),
    "MiniLM, AG News": make_minilm_case("ag_news", 4, 80),
}
ALL_CASES = CORE_CASES | {
    "Few labels: MLP": Case("mnist", networks.make_mlp, label_count=100),
    "Few labels: convnet": Case("mnist", networks.make_convnet, label_count=100),
    "MiniLM, R8": make_minilm_case("r8", 8, 80),
    "MiniLM, Banking77": make_minilm_case("banking77", 77, 385),
    "Convnet with a teacher": Case(
        "cifar10", networks.make_student_convnet, label_count=150, teacher="auto"
    ),
}


class SupervisedModule(pl.LightningModule):
    def __init__(self, case):
        super().__init__()
        self.network = case.make_network()
        self.case = case

    def training_step(self, batch):
        *inputs, y = batch
        loss_function = functional.mse_loss if y.is_floating_point() else functional.cross_entropy
        return loss_function(self.network(*inputs), y)

    def configure_optimizers(self):
        return self.case.make_optimizer(self.parameters(), lr=self.case.lr)


class AugmentationCallback(pl.Callback):
    """A callback that applies `PretrainCallback`'s augmentations for `max_seconds` of CPU time."""

    def __init__(self, inputs, max_seconds):
        self.modalities = [fit_modality(x) for x in inputs]
        self.generator = RandomGenerator(0)
        self.max_seconds = max_seconds
        self.start_time = time.process_time()

    def on_train_batch_start(self, trainer, module, batch, batch_index):
        progress = min(1, (time.process_time() - self.start_time) / self.max_seconds)
        trainer.should_stop = progress == 1
        for group in trainer.optimizers[0].param_groups:
            group["lr"] = module.case.lr * (1 + math.cos(math.pi * progress)) / 2
        for x, modality in zip(batch, self.modalities, strict=False):
            x.copy_(modality.transform(x, self.generator).inputs if modality else x)


def fit_modality(x):
    """Return the fitted modality of `x`, or None for a binary mask."""
    vocabulary_size = 0 if x.is_floating_point() else int(x.max()) + 1
    return None if vocabulary_size == 2 else infer_modality(x, vocabulary_size, 0).fit(x)


@torch.no_grad()
def reestimate_batch_norm(network, inputs):
    """Estimate batch norm statistics on unaugmented `inputs`, as `PretrainCallback` does."""

    def forward(indices):
        return network(*(x[indices] for x in inputs))

    update_batch_norm_statistics(network.train(), forward, len(inputs[0]))


@torch.no_grad()
def compute_error(network, inputs, y):
    """Return the RMSE for 2-D targets `y`, and the error rate for class indices."""
    network.eval()
    batches = zip(*(x.split(256) for x in inputs), strict=True)
    output = torch.cat([network(*batch) for batch in batches])
    if y.dim() > 1:
        return float((output - y).square().float().mean()) ** 0.5
    return float((output.argmax(1) != y).float().mean())


def run_arm(options, name, arm, seed, callback_seconds):
    """Train and evaluate one arm. `callback_seconds` is the CPU budget of the augmented arm."""
    case = ALL_CASES[name]
    tensors = load_tensors(options.directory, case.dataset_name)
    *inputs, y = tensors
    # The samples are ordered as validation set, test set, training pool.
    split_size = min(MAX_EVALUATION_COUNT, int(get_label_mask(y).sum()) // 6)
    split_start = 0 if options.part == "validation" else split_size
    evaluation_slice = slice(split_start, split_start + split_size)
    torch.manual_seed(seed)
    pool_indices = 2 * split_size + torch.randperm(len(y) - 2 * split_size)[:MAX_UNLABELLED_COUNT]
    label_indices = pool_indices[get_label_mask(y[pool_indices])][: case.label_count]
    module = SupervisedModule(case)
    loader = DataLoader(TensorDataset(*(x[label_indices] for x in tensors)), 32, shuffle=True)
    if options.skew and y.dim() == 1:
        keep_probabilities = options.skew ** -(y[pool_indices].clamp(min=0) / y.max())
        pool_indices = pool_indices[torch.rand(len(pool_indices)) < keep_probabilities]
    unlabelled_inputs = tuple(x[pool_indices] for x in inputs)
    callback = None
    epochs = case.epochs
    if arm == "callback":
        callback = PretrainCallback(
            data=unlabelled_inputs, teacher=case.teacher, max_time=options.max_time
        )
    elif arm == "augmented":
        callback = AugmentationCallback([x[:2_000] for x in unlabelled_inputs], callback_seconds)
        epochs = -1
    start_time = time.process_time()
    trainer = pl.Trainer(
        max_epochs=epochs, accelerator="cpu", callbacks=callback, **peers.SILENT_TRAINER_OPTIONS
    )
    trainer.fit(module, loader)
    seconds = time.process_time() - start_time
    if arm == "augmented":
        reestimate_batch_norm(module.network, [x[label_indices] for x in inputs])
    evaluation_inputs = [x[evaluation_slice] for x in inputs]
    error = compute_error(module.network, evaluation_inputs, y[evaluation_slice])
    return {"network": name, "arm": arm, "seed": seed, "error": error, "seconds": seconds}


def compute_error_ratio(errors, baseline_arm):
    """Return the callback's mean error over that of `baseline_arm`, on the seeds that both have."""
    means = errors[["callback", baseline_arm]].dropna().mean()
    return means["callback"] / means[baseline_arm]


def print_table(results):
    ratios = {}
    print("| Network | Control | Augmented control | Callback | Ratios | Seconds |")
    print("|:--|--:|--:|--:|--:|--:|")
    for name, runs in results.groupby("network", sort=False):
        errors = runs.pivot_table("error", "seed", "arm").reindex(columns=ARMS)
        ratios[name] = [compute_error_ratio(errors, arm) for arm in ("control", "augmented")]
        error_cells = [f"{errors[arm].mean():.1%}" for arm in ("control", "augmented", "callback")]
        ratio_cell = ", ".join(f"{ratio:.2f}" for ratio in ratios[name])
        seconds = runs["seconds"][runs["arm"] == "callback"].mean()
        print(f"| {name} | {' | '.join(error_cells)} | {ratio_cell} | {seconds:.0f} |")
    if core_ratios := [ratios[name] for name in CORE_CASES if name in ratios]:
        print("Geometric means of the zoo:", np.exp(np.nanmean(np.log(core_ratios), 0)).round(3))


def read_results(path):
    """Return the stored results by (network, arm, seed)."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {
        (result["network"], result["arm"], result["seed"]): result
        for result in map(json.loads, lines)
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--arms", choices=ARMS, nargs="*", default=ARMS)
    parser.add_argument("--part", choices=["validation", "test"], default="test")
    parser.add_argument("--max-time", type=float)
    parser.add_argument(
        "--skew", type=float, help="ratio of the first to the last class in the unlabelled samples"
    )
    parser.add_argument("--results", type=Path, default=Path("zoo.jsonl"))
    options = parser.parse_args()
    names = [name for name in ALL_CASES if re.search(options.pattern, name)]
    for seed, name, arm in product(options.seeds, names, options.arms):
        stored_results = read_results(options.results)
        if (name, arm, seed) in stored_results:
            continue
        callback_seconds = stored_results.get((name, "callback", seed), {}).get("seconds")
        result = run_arm(options, name, arm, seed, callback_seconds)
        with options.results.open("a") as file:
            print(json.dumps(result), file=file)
    print_table(pd.DataFrame(read_results(options.results).values()))


if __name__ == "__main__":
    main()
