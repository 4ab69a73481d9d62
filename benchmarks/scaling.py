"""Start-up time of the command, and scaling of its time and memory with rows and seeds.

python benchmarks/scaling.py [PATTERN] [--mnist DIRECTORY] [--seeds 5 50]
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from pretrain_lightning.evaluation.index import HashIndex

PYTHON_COMMAND = [sys.executable]
PACKAGE_COMMAND = [sys.executable, "-m", "pretrain_lightning"]
# A child process inherits its parent's peak RSS, so commands start from this minimal process.
_LAUNCHER_SCRIPT = """
import os, sys

pid = os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:])
_, status, usage = os.wait4(pid, 0)
print(status >> 8, usage.ru_maxrss)
"""
# This script makes as many updates as the default run on digits.
_SKLEARN_SCRIPT = """
import sys
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import BernoulliRBM, MLPClassifier

x, y = load_digits(return_X_y=True)
x = (x / 16).astype("float32")
for seed in range(int(sys.argv[1])):
    train_x, test_x, train_y, test_y = train_test_split(x, y, test_size=0.3, random_state=seed)
    features = train_x
    options = {"batch_size": 32, "random_state": seed}
    for _ in range(2):
        features = BernoulliRBM(128, n_iter=30, **options).fit_transform(features)
    network = MLPClassifier((128, 128), max_iter=50, n_iter_no_change=50, **options)
    network.fit(train_x, train_y).score(test_x, test_y)
"""
_READ_TABLE_SCRIPT = """
import sys
from pretrain_lightning.data.settings import read_source

read_source({"name": "table", "path": sys.argv[1], "target": "y"})
"""


def measure_command(title, *arguments, expected_status=0, command=PACKAGE_COMMAND):
    """Run `command`, print its wall time and peak memory as a table row, and return the seconds."""
    start_time = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-c", _LAUNCHER_SCRIPT, *command, *map(str, arguments)],
        capture_output=True,
        text=True,
    )
    seconds = time.perf_counter() - start_time
    status, peak_kilobytes = map(int, process.stdout.splitlines()[-1].split())
    assert status == expected_status, process.stderr
    print(f"| {title} | {seconds:.1f} s | {peak_kilobytes / 1024:,.0f} MB |", flush=True)
    return seconds


def write_table(row_count):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(row_count, 10)).round(4)).add_prefix("x")
    table["colour"] = rng.choice(["red", "green", "blue"], row_count)
    table["y"] = np.where(table["x0"] * table["x1"] > 0, "yes", "no")
    table.to_csv(f"{row_count}.csv", index=False)


def get_first_run(study_name):
    return min(Path("outputs", study_name, "runs").iterdir())


def read_result(run_directory):
    return json.loads((run_directory / "result.json").read_text())


def benchmark_startup(_):
    measure_command("`--help`", "--help")
    measure_command("A mistyped setting", "train", "sed=1", expected_status=2)
    measure_command("An invalid value", "train", "finetune.lr=-1", expected_status=2)
    measure_command("`import torch`, for comparison", "-c", "import torch", command=PYTHON_COMMAND)
    import_seconds = measure_command(
        "Importing Lightning", "-c", "import pytorch_lightning", command=PYTHON_COMMAND
    )
    total_seconds = measure_command("One run on digits", "train", "schedule=ds", "study=one")
    min_seconds = import_seconds + read_result(get_first_run("one"))["seconds"]
    print(f"| Relative to import plus training time | {total_seconds / min_seconds:.2f}× | |")


def benchmark_row_count(_):
    for row_count in (100_000, 1_000_000):
        write_table(row_count)
        path = f"{row_count}.csv"
        measure_command(
            f"Read {row_count:,} rows", "-c", _READ_TABLE_SCRIPT, path, command=PYTHON_COMMAND
        )
        overrides = ["data=table", f"data.path={path}", "data.target=y", f"study=rows{row_count}"]
        measure_command(f"Train on {row_count:,} rows", "train", *overrides)
    write_table(10)
    for row_count in (10, 100_000, 1_000_000):
        arguments = [get_first_run("rows100000"), f"{row_count}.csv", "-o", "out.csv"]
        measure_command(f"Predict {row_count:,} rows", "predict", *arguments)


def benchmark_seed_count(options):
    for seed_count in options.seeds:
        overrides = [f"seed=range({seed_count})", f"study=seeds{seed_count}"]
        seconds = measure_command(f"{seed_count} seeds", "train", *overrides, "-m")
        if seed_count <= 50:
            baseline_seconds = measure_command(
                "The same in scikit-learn",
                "-c",
                _SKLEARN_SCRIPT,
                seed_count,
                command=[sys.executable, "-W", "ignore"],
            )
            print(f"| Speedup over scikit-learn | {baseline_seconds / seconds:.2f}× | |")
    write_table(2_000)
    overrides = ["data=table", "data.path=2000.csv", "data.target=y", "data.labels=200"]
    measure_command("6 seeds on a table", "train", *overrides, "seed=range(6)", "study=table", "-m")
    write_synthetic_study(get_first_run(f"seeds{options.seeds[-1]}"), Path("outputs/many"))
    measure_command("A report on 1,000 runs", "report", "outputs/many")


def write_synthetic_study(template_run, study_directory):
    """Write 1,000 copies of the results of `template_run`, as 5 arms of 200 seeds."""
    result = read_result(template_run)
    for run_index in range(1000):
        run_directory = study_directory / "runs" / str(run_index)
        run_directory.mkdir(parents=True)
        shutil.copy(template_run / "pictures.npz", run_directory)
        seed, arm = divmod(run_index, 5)
        overrides = {"seed": seed, "settings": result["settings"] | {"arm": arm}}
        (run_directory / "result.json").write_text(json.dumps(result | overrides))


def benchmark_search(_):
    from scipy import sparse

    rng = np.random.default_rng(0)
    document_count = 1_000_000
    words_per_document = 20
    query_count = 20
    token_count = words_per_document * document_count
    word_indices = rng.integers(2000, size=token_count)
    row_offsets = np.arange(0, token_count + 1, words_per_document)
    word_counts = sparse.csr_matrix((np.ones(token_count, np.float32), word_indices, row_offsets))
    features = rng.normal(size=(document_count, 32)).astype(np.float32)
    names = pd.RangeIndex(document_count).astype(str)
    index = HashIndex.from_features(names, features, word_counts, np.arange(1000))
    start_time = time.perf_counter()
    for query_index in range(query_count):
        index.search(features[[query_index]], word_counts[query_index], 10, rerank=True)
    milliseconds = 1000 * (time.perf_counter() - start_time) / query_count
    print(f"| Search a million codes, re-ranked | {milliseconds:.0f} ms | |")


def benchmark_mnist(options):
    if not options.mnist:
        return
    overrides = ["experiment=paper", f"data.root={options.mnist}", "seed=range(3)", "study=paper"]
    total_seconds = measure_command("`experiment=paper`, 3 seeds", "train", *overrides, "-m")
    training_seconds = pd.read_csv("outputs/paper/runs.csv")["seconds"].sum()
    overhead_fraction = 1 - training_seconds / total_seconds
    print(f"| of which outside training steps and evaluation | {overhead_fraction:.0%} | |")


# PATTERN is matched against these keys.
BENCHMARKS = {
    "start_up": benchmark_startup,
    "rows": benchmark_row_count,
    "seeds": benchmark_seed_count,
    "search": benchmark_search,
    "mnist": benchmark_mnist,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--mnist", type=lambda path: Path(path).resolve())
    parser.add_argument("--seeds", type=int, nargs="+", default=[5, 50, 500])
    options = parser.parse_args()
    os.environ["WANDB_MODE"] = "offline"
    # These variables would force a slower BLAS kernel in NumPy.
    os.environ.pop("OPENBLAS_CORETYPE", None)
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    print("| Job | Time | Peak memory |\n|:--|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        for name, run_benchmark in BENCHMARKS.items():
            if re.search(options.pattern, name):
                run_benchmark(options)


if __name__ == "__main__":
    main()
