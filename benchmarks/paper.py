"""Hypothesis tests of the paper's claims on an `experiment=paper` study, with output in docs/.

python benchmarks/paper.py STUDY
"""

import sys
from pathlib import Path

import matplotlib
import pandas as pd
from scipy import stats

from pretrain_lightning.study import figures, tables
from pretrain_lightning.study.comparisons import compute_comparisons
from pretrain_lightning.study.runs import read_studies
from pretrain_lightning.study.statistics import ALPHA, adjust_holm, compare_arms
from pretrain_lightning.study.summary import Summary

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
SCHEDULES = ("ss", "sd", "ds", "dd")


def make_run_record(result):
    """Return the final errors of a run, and its validation error per fine-tuning epoch."""
    epoch_errors = result.stages[-1].curves["val_error"]
    return {
        "schedule": result.schedule,
        "seed": result.seed,
        "validation": result.validation_metric,
        "test": result.test_metric,
        **{f"epoch_{epoch}": error for epoch, error in enumerate(epoch_errors, start=1)},
    }


def format_differences(first_errors, second_errors):
    """Return the mean difference per epoch, in percentage points. `*` marks Holm significance.

    Both arguments are data frames of validation errors, with shape (seeds, epochs).
    """
    differences = [
        compare_arms(first_errors[epoch].to_dict(), second_errors[epoch].to_dict())
        for epoch in first_errors
    ]
    adjusted_p_values = adjust_holm([difference.p_value for difference in differences])
    return [
        f"{100 * difference.interval.mean:+.2f}{'*' if p_value < ALPHA else ''}"
        for difference, p_value in zip(differences, adjusted_p_values, strict=True)
    ]


def main():
    summary = Summary(read_studies([Path(sys.argv[1])]))
    records = [make_run_record(result) for arm in summary.arms for result in arm.results]
    runs = pd.DataFrame(records).set_index(["schedule", "seed"])
    runs.to_csv(DOCS_DIRECTORY / "paper-runs.csv", float_format="%.4f", lineterminator="\n")
    with matplotlib.rc_context(figures.STYLE):
        svg = figures.as_svg(figures.plot_finetuning_curves(summary.arms))
    (DOCS_DIRECTORY / "paper-curves.svg").write_bytes(svg)

    print(tables.as_markdown(tables.make_results_table(summary)))
    print(tables.as_markdown(tables.make_comparisons_table(compute_comparisons(summary))))
    for split in ("validation", "test"):
        p_value = stats.levene(*(runs.loc[schedule, split] for schedule in SCHEDULES)).pvalue
        print(f"Equal variance on the {split} set, Brown–Forsythe test: p = {p_value:.2g}\n")

    ss, sd, ds, dd = (runs.loc[schedule].filter(like="epoch") for schedule in SCHEDULES)
    differences = {
        "RBM first − DAE first": format_differences((ds + dd) / 2, (ss + sd) / 2),
        "ds − ss": format_differences(ds, ss),
        "ds − dd": format_differences(ds, dd),
    }
    print(tables.as_markdown(pd.DataFrame(differences, list(ds)).reset_index(names="after")))


if __name__ == "__main__":
    main()
