"""Active learning curves: error by label count, for random and for suggested labels.

    python benchmarks/suggesting.py [--tables DIR] [--media DIR] [--sets NAME ...] [--draws 3]

The directories have the formats of tables.py and backbones.py. Labels are suggested in five equal
rounds, starting with no labels. Results are appended to suggesting.jsonl. `--figure` plots them.
"""

import argparse
import json
import warnings
from itertools import product
from pathlib import Path

import backbones
import matplotlib
import numpy as np
import pandas as pd
import tables
from matplotlib.figure import Figure

from pretrain_lightning import PretrainedClassifier, PretrainedRegressor, Pretrainer
from pretrain_lightning.study import figures

ROUND_COUNT = 5
RANDOM_ARM_ROUNDS = (1, 3, 5)
TABLE_LABEL_BUDGET = 200
MIN_LABEL_BUDGET = 100
LABELS_PER_CLASS = 5
TITLES = {"ag_news": "AG News", "banking77": "Banking77", "cifar": "CIFAR-10", "r8": "Reuters R8"}


def load_dataset(name, options):
    """Return the pool's `x` and `y`, `test_x`, `test_y`, and the label budget."""
    if options.media and (options.media / name).is_dir():
        x, y, test_x, test_y = backbones.load_dataset(options.media / name, options.validation)
        return x, y, test_x, test_y, max(MIN_LABEL_BUDGET, LABELS_PER_CLASS * len(set(y)))
    split = "validation" if options.validation else "test"
    x, y, test_x, test_y = tables.load_dataset(options.tables, name, split)
    return x, y.to_numpy(), test_x, test_y.to_numpy(), TABLE_LABEL_BUDGET


def measure_learning_curves(name, seed, options):
    """Yield one result per arm and label count for the dataset `name`."""
    x, y, test_x, test_y, label_budget = load_dataset(name, options)
    is_regression = name in tables.REGRESSION_TABLES
    labels_per_round = label_budget // ROUND_COUNT
    estimator_class = PretrainedRegressor if is_regression else PretrainedClassifier
    model = estimator_class(random_state=seed)

    def has_distinct_targets(label_indices):
        return len(set(y[label_indices])) > 1

    def fit_and_evaluate(arm, label_indices):
        model.fit(x, pd.Series(y)[label_indices].reindex(range(len(y))))
        predictions = model.predict(test_x)
        if is_regression:
            error = np.sqrt(np.mean((predictions - test_y) ** 2))
        else:
            error = np.mean(predictions != test_y)
        interval = model.model_.record.details.get("interval")
        return {
            "set": name,
            "draw": seed,
            "arm": arm,
            "labels": len(label_indices),
            "error": error,
            "has interval": interval is not None,
            "interval misses": interval is not None and not interval[0] <= error <= interval[1],
        }

    permutation = np.random.default_rng(seed).permutation(len(y))
    for round_count in RANDOM_ARM_ROUNDS:
        label_indices = permutation[: labels_per_round * round_count]
        if has_distinct_targets(label_indices):
            yield fit_and_evaluate("random", label_indices)

    label_indices = permutation[:0]
    pretrainer = Pretrainer(random_state=seed).fit(x)
    for _ in range(ROUND_COUNT):
        if has_distinct_targets(label_indices):
            new_indices = model.suggest(x, labels_per_round)
        else:  # Sampling a rare class may take several rounds.
            pool_indices = np.setdiff1d(permutation, label_indices)
            new_indices = pool_indices[pretrainer.suggest(x.take(pool_indices), labels_per_round)]
        label_indices = np.concatenate([label_indices, new_indices])
        if has_distinct_targets(label_indices):
            yield fit_and_evaluate("suggested", label_indices)


def get_panel_title(name):
    if name in tables.REGRESSION_TABLES:
        return "Regression tables"
    if name in tables.CLASSIFICATION_TABLES:
        return "Classification tables"
    return TITLES.get(name, name)


def compute_geometric_mean(values):
    return np.exp(np.log(values).mean())


def print_report(results):
    final_results = results[results["labels"] == results.groupby("set")["labels"].transform("max")]
    means = final_results.pivot_table("error", "set", "arm").eval("ratio = suggested / random")
    print(means.round(3))
    print(means["ratio"].groupby(get_panel_title).agg(compute_geometric_mean).round(3))
    print(results.groupby("arm")[["has interval", "interval misses"]].mean().round(3))


def save_figure(results, path):
    """Plot the classification errors. The panel for tables shows their geometric mean."""
    means = results.groupby(["set", "arm", "labels"], as_index=False)["error"].mean()
    means = means[~means["set"].isin(tables.REGRESSION_TABLES)]
    panels = means.groupby(means["set"].map(get_panel_title))
    with matplotlib.rc_context(figures.STYLE):
        figure = Figure((2.3 * len(panels), 2.6), layout="constrained")
        for axes, (title, panel) in zip(figure.subplots(1, len(panels)), panels, strict=True):
            for colour, (arm, runs) in zip(figures.COLOURS, panel.groupby("arm"), strict=False):
                curve = 100 * runs.groupby("labels")["error"].agg(compute_geometric_mean)
                axes.plot(curve, "o-", color=colour, label=arm.title(), markersize=4)
            axes.set(title=title, xlabel="Labels", ylim=(0, 1.08 * axes.get_ylim()[1]))
        figure.axes[0].set_ylabel("Test error (%)")
        figure.axes[0].legend(loc="lower left")
        path.write_bytes(figures.as_svg(figure))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tables", type=Path)
    parser.add_argument("--media", type=Path)
    parser.add_argument("--sets", nargs="+")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--results", type=Path, default=Path("suggesting.jsonl"))
    parser.add_argument("--figure", type=Path, metavar="OUT.svg")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    names = list(tables.CLASSIFICATION_TABLES) if options.tables else []
    if options.media:
        names += backbones.list_datasets(options.media)
    options.results.touch()
    stored_results = map(json.loads, options.results.read_text().splitlines())
    completed_jobs = {(result["draw"], result["set"]) for result in stored_results}
    for seed, name in product(range(options.draws), options.sets or names):
        if (seed, name) not in completed_jobs:
            new_results = list(measure_learning_curves(name, seed, options))
            with options.results.open("a") as file:
                file.writelines(json.dumps(result) + "\n" for result in new_results)
    results = pd.read_json(options.results, lines=True)
    print_report(results)
    if options.figure:
        save_figure(results, options.figure)


if __name__ == "__main__":
    main()
