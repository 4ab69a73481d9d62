"""Incremental `update` on ten chunks of MNIST, against retraining on all chunks so far.

    python benchmarks/online.py MNIST_DIRECTORY [--part validation]

Forgetting is measured as the error on the first chunk, which is not passed to the model again.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from pretrain_lightning import load
from pretrain_lightning.data.array.named import read_idx_set

RETRAINING_CHUNK_COUNTS = (1, 5, 10)
HOLDOUT_INDICES = {"validation": np.arange(50_000, 60_000), "test": np.arange(60_000, 70_000)}


def train_from_scratch(directory, x, y, train_indices):
    """Run the `train` command on `train_indices`, and return the loaded model."""
    indices_by_setting = {
        "path": train_indices,
        "val_path": HOLDOUT_INDICES["validation"],
        "test_path": HOLDOUT_INDICES["test"],
    }
    study_name = f"rows{len(train_indices)}"
    overrides = [
        "data=arrays",
        "data.target=y",
        "model.hidden=[512,512]",
        "logger=none",
        "trainer.enable_progress_bar=false",
        f"output_dir={directory}",
        f"study={study_name}",
    ]
    for setting, indices in indices_by_setting.items():
        path = f"{directory}/{setting}.npz"
        np.savez(path, x=x[indices], y=y[indices])
        overrides.append(f"data.{setting}={path}")
    subprocess.run(
        [sys.executable, "-m", "pretrain_lightning", "train", *overrides],
        check=True,
        capture_output=True,
    )
    return load(next(Path(directory).glob(f"{study_name}/runs/*")))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path)
    parser.add_argument("--part", choices=["validation", "test"], default="test")
    options = parser.parse_args()
    source = read_idx_set("mnist", options.root)
    x = np.concatenate(source.inputs.arrays)
    y = source.targets.values
    chunks = np.split(np.random.default_rng(0).permutation(50_000), 10)
    evaluation_indices = HOLDOUT_INDICES[options.part]

    def format_error_rate(model, indices):
        return f"{np.mean(model.predict(x[indices])['prediction'] != y[indices]):.2%}"

    print("| Parts seen | From scratch | Updated | on part 1 | With keep=10000 | on part 1 |")
    print("|--:" * 6 + "|")
    with tempfile.TemporaryDirectory() as directory:
        models = {}
        for chunk_count, chunk in enumerate(chunks, start=1):
            cells = [str(chunk_count), ""]
            if chunk_count in RETRAINING_CHUNK_COUNTS:
                train_indices = np.concatenate(chunks[:chunk_count])
                retrained_model = train_from_scratch(directory, x, y, train_indices)
                cells[1] = format_error_rate(retrained_model, evaluation_indices)
            for replay_size in (0, 10_000):
                if chunk_count == 1:
                    model = retrained_model
                else:
                    model = models[replay_size].update(x[chunk], y[chunk], keep=replay_size)
                models[replay_size] = model
                cells.append(format_error_rate(model, evaluation_indices))
                cells.append(format_error_rate(model, chunks[0]))
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
