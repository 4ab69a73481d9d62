"""Text classification with MiniLM, against sentence-transformers and SetFit.

    python benchmarks/text_peers.py DIRECTORY encoding|command|setfit [--rows 5000] [--labels 20]

DIRECTORY is a text dataset in the format of backbones.py. `encoding` and `command` start with an
empty feature cache.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from backbones import read_split, sample_label_indices

from pretrain_lightning import PretrainedClassifier
from pretrain_lightning.data.features import cache
from pretrain_lightning.data.features.backbone import Backbone
from pretrain_lightning.data.features.checkpoint_spec import DEFAULT_ENGLISH_BACKBONE


def time_call(function):
    """Return the result of `function()` and its duration in seconds."""
    start_time = time.perf_counter()
    return function(), time.perf_counter() - start_time


def benchmark_encoding(options, temporary_directory):
    from sentence_transformers import SentenceTransformer

    all_texts, _ = read_split(options.directory, "train")
    texts = list(dict.fromkeys(all_texts))[: options.rows]
    with mock.patch.object(cache, cache.get_cache_directory.__name__, lambda: temporary_directory):
        backbone = Backbone.from_name(DEFAULT_ENGLISH_BACKBONE, "text", "")
        baseline = SentenceTransformer(DEFAULT_ENGLISH_BACKBONE)
        backbone.compute_features(["warm up"])
        baseline.encode(["warm up"])
        features, seconds = time_call(lambda: backbone.compute_features(texts))
    baseline_features, baseline_seconds = time_call(lambda: baseline.encode(texts))
    similarities = (features * baseline_features).sum(1) / np.linalg.norm(features, axis=1)
    print(f"{seconds:.1f} s against {baseline_seconds:.1f} s: {baseline_seconds / seconds:.2f}×")
    print(f"Median cosine similarity of the features: {np.median(similarities):.5f}")


def benchmark_command(options, temporary_directory):
    """Time `train`. If `--rows` exceeds the dataset's size, texts repeat with a numeric suffix."""
    x, y = read_split(options.directory, "train")
    texts = []
    for row_index in range(options.rows):
        repetition, text_index = divmod(row_index, len(x))
        texts.append(f"{x[text_index]} {repetition}" if repetition else x[text_index])
    labels = pd.Series(y)[sample_label_indices(y, options.labels, is_balanced=True, seed=0)]
    table = pd.DataFrame({"text": texts}).assign(label=labels)
    table.to_csv(temporary_directory / "rows.csv", index=False)
    hub_directory = os.environ.get("HF_HOME", Path.home() / ".cache/huggingface")
    environment = {
        **os.environ,
        "XDG_CACHE_HOME": str(temporary_directory),
        "HF_HOME": str(hub_directory),
    }
    overrides = ["data=text", "data.path=rows.csv", "data.target=label"]
    command = [sys.executable, "-m", "pretrain_lightning", "train", *overrides]
    _, seconds = time_call(
        lambda: subprocess.run(
            command, cwd=temporary_directory, env=environment, check=True, capture_output=True
        )
    )
    peak_gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    print(f"{options.rows:,} documents: {seconds:.0f} s, {peak_gigabytes:.2f} GB")


def benchmark_setfit(options, temporary_directory):
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    x, y = read_split(options.directory, "train")
    test_x, test_y = read_split(options.directory, "test")
    for seed in range(3):
        labels = pd.Series(y)[sample_label_indices(y, options.labels, is_balanced=True, seed=seed)]
        dataset = Dataset.from_dict({"text": x[labels.index].tolist(), "label": labels.tolist()})
        arguments = TrainingArguments(
            str(temporary_directory), seed=seed, save_strategy="no", report_to="none"
        )
        baseline = SetFitModel.from_pretrained(DEFAULT_ENGLISH_BACKBONE)
        model = PretrainedClassifier(random_state=seed)
        _, seconds = time_call(Trainer(baseline, arguments, dataset).train)
        baseline_error = np.mean(np.array(baseline.predict(test_x.tolist())) != test_y)
        error = 1 - model.fit(x, labels.reindex(range(len(y)))).score(test_x, test_y)
        print(f"Ours {error:.1%}, SetFit {baseline_error:.1%} after {seconds:.0f} s", flush=True)


BENCHMARKS = {
    "encoding": benchmark_encoding,
    "command": benchmark_command,
    "setfit": benchmark_setfit,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("case", choices=BENCHMARKS)
    parser.add_argument("--rows", type=int, default=5_000)
    parser.add_argument("--labels", type=int, default=20, help="number of labels per class")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        BENCHMARKS[options.case](options, Path(temporary_directory))


if __name__ == "__main__":
    main()
