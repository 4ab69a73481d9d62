"""Few-label classification on a public checkpoint: the defaults against logistic regression.

    python benchmarks/backbones.py DIRECTORY [SET ...] [--validation] [--draws 3] [--labels 4 '~10']

DIRECTORY has one subdirectory per dataset, containing train.csv and test.csv (columns text and
label), or train/ and test/ (one image directory per class). `--labels N` samples N labels per
class, and `~N` samples N per class on average. All other training samples are unlabelled.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import normalize

from pretrain_lightning import PretrainedClassifier


def read_split(directory, split):
    """Return the texts or image paths of `split` ("train" or "test"), and their labels."""
    if (directory / split).is_dir():
        paths = sorted((directory / split).glob("*/*"))
        table = pd.DataFrame({"text": paths, "label": [path.parent.name for path in paths]})
        table = table.sample(frac=1, random_state=0)
    else:
        table = pd.read_csv(directory / f"{split}.csv")
    return table["text"].to_numpy(object), table["label"].to_numpy(object)


def load_dataset(directory, use_validation):
    """Return `x, y, test_x, test_y`.

    With `use_validation`, the last quarter of the training set replaces the test set, for tuning.
    """
    x, y = read_split(directory, "train")
    if not use_validation:
        return x, y, *read_split(directory, "test")
    train_count = len(x) * 3 // 4
    return x[:train_count], y[:train_count], x[train_count:], y[train_count:]


def sample_label_indices(y, labels_per_class, *, is_balanced, seed):
    """Return `labels_per_class` indices per class, exactly if `is_balanced` or else on average.

    Every class gets at least one label.
    """
    shuffled_labels = pd.Series(y).sample(frac=1, random_state=seed)
    class_ranks = shuffled_labels.groupby(shuffled_labels).cumcount()
    if is_balanced:
        return class_ranks.index[class_ranks < labels_per_class].to_numpy()
    label_count = labels_per_class * shuffled_labels.nunique()
    return (class_ranks > 0).sort_values(kind="stable").index[:label_count].to_numpy()


def compute_logistic_error(features, labels, test_features, test_y):
    """Return the test error. Cross-validation selects the penalty and whether to centre."""
    scores = []
    for mean in (0, features.mean(0)):
        model = LogisticRegression(class_weight="balanced", max_iter=300)
        search = GridSearchCV(model, {"alpha": [0.1, 0.01, 1, 0.001]}, cv=3)
        search.fit(normalize(features[labels.index] - mean), labels)
        scores.append((search.best_score_, search.score(normalize(test_features - mean), test_y)))
    _, test_accuracy = max(scores, key=lambda pair: pair[0])
    return 1 - test_accuracy


def compare_methods(directory, use_validation, draw_count, label_budgets):
    """Yield one result per label budget and seed."""
    x, y, test_x, test_y = load_dataset(directory, use_validation)
    for budget in label_budgets:
        for seed in range(draw_count):
            label_indices = sample_label_indices(
                y, int(budget.lstrip("~")), is_balanced=budget.isdigit(), seed=seed
            )
            labels = pd.Series(y)[label_indices]
            start_time = time.perf_counter()
            model = PretrainedClassifier(random_state=seed).fit(x, labels.reindex(range(len(y))))
            seconds = time.perf_counter() - start_time
            preprocessor = model.model_.metadata.inputs
            backbone = preprocessor.backbone
            features, test_features = (
                normalize(backbone.compute_features(samples, preprocessor.decoder, store=True))
                for samples in (x, test_x)
            )
            yield {
                "set": directory.name,
                "labels": budget,
                "ours": 1 - model.score(test_x, test_y),
                "stated": model.model_.record.metrics.get("test_error", np.nan),
                "logistic": compute_logistic_error(features, labels, test_features, test_y),
                "seconds": seconds,
            }


def list_datasets(directory):
    return sorted(path.name for path in directory.iterdir() if path.is_dir())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("sets", nargs="*")
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--labels", nargs="+", default=["4", "~10", "20"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    results = []
    for name in options.sets or list_datasets(options.directory):
        directory = options.directory / name
        for result in compare_methods(directory, options.validation, options.draws, options.labels):
            print(result, flush=True)
            results.append(result)
    table = pd.DataFrame(results).groupby(["set", "labels"], sort=False).mean()
    table["ratio"] = table["ours"] / table["logistic"]
    print(table.round(3))
    print(f"Geometric mean: {np.exp(np.log(table['ratio']).mean()):.3f}")


if __name__ == "__main__":
    main()
