"""Calibration of the callback's verdict against real fits, on separate test data.

    python benchmarks/verdicts.py RESULTS.jsonl [--projects NAME ...] [--seeds 0 1]

Each project of verdict_projects.py runs with a validation loader for every seed, and without one
for one seed, which rotates over the projects. A run fits the same initial weights in the same batch
order, with and without the callback. Its result is appended to RESULTS.jsonl, and the runs in that
file are not repeated.

The noise between seeds is the standard deviation of the plain fit's test error over NOISE_FIT_COUNT
initialisations and batch orders, on the run's data. A ratio is beyond the noise if the callback's
error exceeds MAX_RATIO times the plain error by two standard deviations of the difference between
two fits.
"""

import argparse
import contextlib
import functools
import io
import json
import logging
import math
import statistics
import time
import warnings
from pathlib import Path

import pandas as pd
import torch
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader
from verdict_projects import PROJECTS

from pretrain_lightning import PretrainCallback

FIT_UPDATE_COUNT = 150
BATCH_SIZE = 25
CALLBACK_EPOCHS = 15
NOISE_FIT_COUNT = 5
MAX_RATIO = 1.03
LARGE_GAIN_RATIO = 0.8
GAIN_CONCLUSIONS = ["helps", "helps_early"]


@functools.cache
def make_splits(project_name, seed):
    project = PROJECTS[project_name]
    torch.manual_seed(seed)
    return project.make_splits(project.label_counts[seed % len(project.label_counts)])


def fit_module(project_name, splits, seed, *, has_validation, callbacks=()):
    """Return the fitted module. `seed` determines its initial weights and its batch order."""
    torch.manual_seed(seed)
    module = PROJECTS[project_name].make_module()
    generator = torch.Generator().manual_seed(seed)
    train_loader = DataLoader(splits.train, BATCH_SIZE, shuffle=True, generator=generator)
    validation_loader = DataLoader(splits.validation, BATCH_SIZE) if has_validation else None
    epoch_count = math.ceil(FIT_UPDATE_COUNT / len(train_loader))
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=epoch_count,
        check_val_every_n_epoch=epoch_count,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, train_loader, validation_loader)
    return module


@torch.no_grad()
def compute_test_metrics(module, splits):
    metrics = module.eval().compute_metrics(*splits.test.tensors)
    return {name: value.item() for name, value in metrics.items()}


@functools.cache
def estimate_seed_noise(project_name, seed):
    """Return the standard deviation of the plain fit's test error, on the data of `seed`."""
    splits = make_splits(project_name, seed)
    modules = [
        fit_module(project_name, splits, 1000 + index, has_validation=False)
        for index in range(NOISE_FIT_COUNT)
    ]
    return statistics.stdev(compute_test_metrics(each, splits)["val_error"] for each in modules)


def compare_fits(project_name, seed, has_validation):
    """Return one run's verdict and test metrics, as a JSON-serialisable dictionary."""
    project = PROJECTS[project_name]
    splits = make_splits(project_name, seed)
    arguments = {"epochs": CALLBACK_EPOCHS, **project.callback_arguments}
    if has_validation:
        arguments |= project.monitor_arguments
    callback = PretrainCallback(data=splits.unlabelled, seed=seed, **arguments)
    fit = functools.partial(fit_module, project_name, splits, seed, has_validation=has_validation)
    start_time = time.process_time()
    plain_module = fit()
    with (
        warnings.catch_warnings(record=True) as caught_warnings,
        contextlib.redirect_stderr(io.StringIO()) as output,
    ):
        callback_module = fit(callbacks=[callback])
    plain_metrics = compute_test_metrics(plain_module, splits)
    callback_metrics = compute_test_metrics(callback_module, splits)
    tensor_pairs = zip(
        plain_module.state_dict().values(), callback_module.state_dict().values(), strict=True
    )
    verdict = callback.verdict
    result = {
        "project": project_name,
        "seed": seed,
        "has_validation": has_validation,
        "label_count": len(splits.train),
        "conclusion": verdict.conclusion if verdict else "no_verdict",
        "plain_error": plain_metrics["val_error"],
        "callback_error": callback_metrics["val_error"],
        "is_identical": all(torch.equal(*pair) for pair in tensor_pairs),
        "cpu_seconds": time.process_time() - start_time,
        "seed_noise": estimate_seed_noise(project_name, seed),
        "warnings": [str(warning.message) for warning in caught_warnings],
        "output": output.getvalue(),
    }
    if verdict and verdict.overall:
        # The verdict's own error rate or RMSE is the projects' `val_error`.
        metric_name = verdict.metric.name if verdict.metric.scale == "linear" else "val_error"
        result |= {
            "metric": metric_name,
            "low": verdict.overall.low,
            "high": verdict.overall.high,
            "test_change": callback_metrics[metric_name] - plain_metrics[metric_name],
        }
    return result


def iterate_run_keys(project_names, seeds):
    """Yield `(project_name, seed, has_validation)` for each run."""
    for project_index, project_name in enumerate(PROJECTS):
        if project_name in project_names:
            yield from ((project_name, seed, True) for seed in seeds)
            yield project_name, seeds[project_index % len(seeds)], False


def read_results(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def print_summary(results):
    runs = pd.DataFrame(results)
    interval_columns = ["metric", "low", "high", "test_change"]
    runs = runs.reindex(columns=runs.columns.union(interval_columns))
    runs["ratio"] = runs.callback_error / runs.plain_error
    columns = ["project", "seed", "has_validation", "label_count", "conclusion", "plain_error"]
    columns += ["callback_error", "ratio", "seed_noise", *interval_columns]
    print(runs[columns].to_string(index=False, float_format="{:.3f}".format))

    claims_gain = runs.conclusion.isin(GAIN_CONCLUSIONS)
    is_worse = runs.ratio > MAX_RATIO
    is_large_gain = runs.has_validation & (runs.ratio < LARGE_GAIN_RATIO)
    is_declined = runs.conclusion == "rolled_back"
    # A declined fit has no change to cover, and would inflate the coverage.
    has_interval = runs.has_validation & runs.low.notna() & ~is_declined
    is_covered = runs.test_change.between(runs.low, runs.high)
    noise_margin = 2 * math.sqrt(2) * runs.seed_noise
    is_beyond_noise = runs.callback_error > MAX_RATIO * runs.plain_error + noise_margin
    all_runs = pd.Series(True, index=runs.index)
    measures = {
        "Claimed gains whose test error rose by over 3%": (is_worse, claims_gain),
        "With validation, gains of over 20% that are claimed": (claims_gain, is_large_gain),
        "With validation, intervals that cover the test change": (is_covered, has_interval),
        "Runs with a ratio over 1.03, beyond the noise": (is_beyond_noise, all_runs),
        "Runs with a ratio over 1.03": (is_worse, all_runs),
        "Declined fits that equal the plain fit bit for bit": (runs.is_identical, is_declined),
    }
    for description, (mask, population) in measures.items():
        print(f"{description}: {(mask & population).sum()} of {population.sum()}")
    print(f"Maximum ratio: {runs.ratio.max():.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--projects", nargs="+", choices=PROJECTS, default=list(PROJECTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    finished_keys = {
        (result["project"], result["seed"], result["has_validation"])
        for result in read_results(options.results)
    }
    for key in iterate_run_keys(options.projects, options.seeds):
        if key in finished_keys:
            continue
        result = compare_fits(*key)
        with options.results.open("a") as file:
            print(json.dumps(result), file=file)
        print(f"{key}: {result['conclusion']}, {result['cpu_seconds']:.0f} s", flush=True)
    print_summary(read_results(options.results))


if __name__ == "__main__":
    main()
