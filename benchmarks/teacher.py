"""A small convolutional network with few labels, with and without a teacher.

    python benchmarks/teacher.py DIRECTORY [--labels 15] [--validation] [--draws 3]

DIRECTORY is an image dataset in the format of backbones.py. The control uses the same layers,
augmentations and update count.
"""

import argparse
import time
from pathlib import Path

import pandas as pd
from backbones import load_dataset, sample_label_indices

from pretrain_lightning import PretrainedClassifier


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--labels", type=int, default=15, help="number of labels per class")
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--draws", type=int, default=3)
    options = parser.parse_args()
    x, y, test_x, test_y = load_dataset(options.directory, options.validation)
    for seed in range(options.draws):
        label_indices = sample_label_indices(y, options.labels, is_balanced=True, seed=seed)
        labels = pd.Series(y)[label_indices].reindex(range(len(y)))
        hidden = "auto"
        for arm in ({"teacher": "auto"}, {"schedule": "none"}):
            start_time = time.perf_counter()
            model = PretrainedClassifier(hidden=hidden, random_state=seed, **arm).fit(x, labels)
            hidden = model.model_.metadata.spec["model"]["hidden"]
            seconds = time.perf_counter() - start_time
            print(f"{arm}: {1 - model.score(test_x, test_y):.1%} in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
