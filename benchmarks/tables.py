"""Default settings on 24 tables with few labels, against CatBoost, ExtraTrees and a linear model.

    python benchmarks/tables.py DIRECTORY [--labels 200] [--draws 3] [--part validation]

DIRECTORY contains NAME.csv for every table, with the label in the column `target`. After duplicate
rows are dropped, 1,500 rows form the test set. The other rows are unlabelled, except for the
sampled labels. Results are appended to tables.jsonl, and completed jobs are skipped.
"""

import argparse
import json
import time
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import compose, ensemble, impute, linear_model, pipeline, preprocessing

from pretrain_lightning import PretrainedClassifier, PretrainedRegressor

REGRESSION_TABLES = (
    *("abalone", "bikeshare", "california", "casp", "ccpp", "compactiv", "diamonds", "grid"),
    *("puma32h", "winequality-white"),
)
CLASSIFICATION_TABLES = (
    *("adult", "bank", "chess", "dna", "hypothyroid", "letter", "magic", "nursery", "optdigits"),
    *("page-blocks", "penbased", "phoneme", "satellite", "spam"),
)
HELD_OUT_TABLES = (
    *("casp", "ccpp", "hypothyroid", "nursery", "optdigits", "penbased", "phoneme", "puma32h"),
)
"""Tables that were not used to select any default setting."""
METHODS = ("ours", "control", "CatBoost", "ExtraTrees", "linear")
TEST_ROW_COUNT = 1_500
MAX_VALIDATION_ROW_COUNT = 1_000


def split_table(directory, name, split):
    """Return the training and evaluation rows. `split="validation"` excludes the test rows."""
    table = pd.read_csv(directory / f"{name}.csv", sep=";" if "wine" in name else ",")
    table = table.drop_duplicates().sample(frac=1, random_state=0)
    table = table.rename(columns={"quality": "target"})
    if split == "validation":
        validation_count = min(MAX_VALIDATION_ROW_COUNT, (len(table) - TEST_ROW_COUNT) // 3)
        train_start = TEST_ROW_COUNT + validation_count
        return table[train_start:], table[TEST_ROW_COUNT:train_start]
    return table[TEST_ROW_COUNT:], table[:TEST_ROW_COUNT]


def separate_target(table):
    """Return the features and the target. Missing categories become empty strings."""
    table = table.fillna(dict.fromkeys(table.select_dtypes(exclude="number"), ""))
    return table.drop(columns="target"), table["target"]


def load_dataset(directory, name, split):
    """Return `x, y, test_x, test_y`."""
    train_table, test_table = split_table(directory, name, split)
    return *separate_target(train_table), *separate_target(test_table)


def make_baseline(method, categorical_columns, is_regression, seed):
    if method == "CatBoost":
        import catboost

        model_class = catboost.CatBoostRegressor if is_regression else catboost.CatBoostClassifier
        return model_class(
            cat_features=categorical_columns,
            random_seed=seed,
            verbose=False,
            allow_writing_files=False,
        )
    one_hot_encoder = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    preprocessor = compose.make_column_transformer(
        (one_hot_encoder, categorical_columns),
        remainder=pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()),
    )
    if method == "ExtraTrees":
        model_class = (
            ensemble.ExtraTreesRegressor if is_regression else ensemble.ExtraTreesClassifier
        )
    else:
        model_class = linear_model.Ridge if is_regression else linear_model.LogisticRegression
    return pipeline.make_pipeline(preprocessor, model_class(random_state=seed))


def fit_model(method, x, y, label_indices, is_regression, seed):
    """Fit `method` with the labels at `label_indices`. Baselines ignore the unlabelled rows."""
    if method in ("ours", "control"):
        estimator_class = PretrainedRegressor if is_regression else PretrainedClassifier
        schedule = "ds" if method == "ours" else "none"
        masked_y = y.where(y.index.isin(y.index[label_indices]))
        return estimator_class(schedule, random_state=seed).fit(x, masked_y)
    categorical_columns = list(x.select_dtypes(exclude="number"))
    model = make_baseline(method, categorical_columns, is_regression, seed)
    return model.fit(x.iloc[label_indices], y.iloc[label_indices])


def run_job(directory, name, method, label_count, seed, split):
    """Fit and evaluate `method` on the table `name`, and return the result."""
    x, y, test_x, test_y = load_dataset(directory, name, split)
    label_indices = np.random.default_rng(seed).permutation(len(x))[:label_count]
    is_regression = name in REGRESSION_TABLES
    start_time = time.perf_counter()
    model = fit_model(method, x, y, label_indices, is_regression, seed)
    result = {"table": name, "method": method, "labels": label_count, "draw": seed}
    result["seconds"] = time.perf_counter() - start_time
    if is_regression:
        if method == "ours":
            result["coverage"] = test_y.between(*model.predict_interval(test_x, 0.9).T).mean()
        result["error"] = float(np.sqrt(np.mean((model.predict(test_x) - test_y) ** 2)))
        return result
    probabilities = model.predict_proba(test_x)
    one_hot_targets = test_y.to_numpy()[:, None] == model.classes_
    result["error"] = float(np.mean(model.classes_[probabilities.argmax(1)] != test_y))
    result["log loss"] = float(-np.log((probabilities * one_hot_targets).sum(1) + 1e-6).mean())
    if method == "ours":
        result["stated"] = model.model_.record.metrics.get("test_error", np.nan)
    return result


def print_report(results):
    for label_count, runs in results.groupby("labels"):
        print(f"\n{label_count} labels\n")
        for metric in ("error", "log loss"):
            means = runs.pivot_table(metric, "table", "method", sort=False)
            ratios = means.div(means["CatBoost"], axis=0)
            log_ratios = np.log(ratios)
            held_out_log_ratios = log_ratios[log_ratios.index.isin(HELD_OUT_TABLES)]
            ratios.loc["geometric mean"] = np.exp(log_ratios.mean())
            ratios.loc["of held-out tables"] = np.exp(held_out_log_ratios.mean())
            print(f"{metric}\n{ratios.assign(CatBoost=means['CatBoost']).round(3).to_string()}\n")
        print(runs.groupby("table")["coverage"].mean().dropna().round(3).to_string())
        residuals = 100 * (runs["stated"] - runs["error"]).dropna()
        print(
            f"Estimated minus test error: {residuals.abs().mean():.1f} points absolute, "
            f"{residuals.mean():+.1f} signed."
        )
        print(f"Longest fit of ours: {runs[runs['method'] == 'ours']['seconds'].max():.0f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--labels", type=int, nargs="+", default=[200, 50, 1000])
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument(
        "--tables", nargs="+", default=sorted(REGRESSION_TABLES + CLASSIFICATION_TABLES)
    )
    parser.add_argument("--part", choices=["validation", "test"], default="test")
    parser.add_argument("--results", type=Path, default=Path("tables.jsonl"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    options.results.touch()
    completed_jobs = {
        (result["table"], result["method"], result["labels"], result["draw"])
        for result in map(json.loads, options.results.read_text().splitlines())
    }
    jobs = product(options.labels, range(options.draws), options.tables, options.methods)
    for label_count, seed, name, method in jobs:
        if (name, method, label_count, seed) not in completed_jobs:
            result = run_job(options.directory, name, method, label_count, seed, options.part)
            with options.results.open("a") as file:
                print(json.dumps(result), file=file)
    print_report(pd.read_json(options.results, lines=True))


if __name__ == "__main__":
    main()
