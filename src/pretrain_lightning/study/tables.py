"""Tables of a summary, and their formatting for the terminal, CSV, Markdown and LaTeX."""

import re
from collections.abc import Iterator, Sequence

import pandas as pd

from pretrain_lightning.files import escape_formula
from pretrain_lightning.study.comparisons import Comparison
from pretrain_lightning.study.formatting import format_interval, format_mean_and_std, format_metric
from pretrain_lightning.study.runs import Result
from pretrain_lightning.study.statistics import MeanInterval
from pretrain_lightning.study.summary import Arm, Summary, format_setting_value, group_by

_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "–": "--",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
}


def make_results_table(summary: Summary) -> pd.DataFrame:
    """Return one row per arm, with its validation and test metric as text."""
    metrics = {arm.metric for arm in summary.arms if arm.results}
    metric_suffix = f" {next(iter(metrics))}" if len(metrics) == 1 else ""
    rows = [
        {
            "schedule": arm.identity.schedule,
            **{
                factor: arm.format_setting(factor) if factor in arm.levels else "–"
                for factor in summary.non_schedule_factors
            },
            "metric": arm.metric,
            "n": len(arm.results),
            "failed": len(arm.failed_runs),
            "unfinished": arm.unfinished_count,
            f"validation{metric_suffix}": format_mean_and_std(arm.validation, arm.metric),
            f"test{metric_suffix}": format_mean_and_std(arm.test, arm.metric),
            "95% interval": format_interval(arm.test, arm.metric),
            "test rows": f"{arm.test_sample_count:,}" if arm.test_sample_count else "–",
            "time": f"{arm.seconds:.1f} s" if arm.results else "–",
        }
        for arm in summary.arms
    ]
    table = pd.DataFrame(rows)
    omitted_columns = [column for column in ("failed", "unfinished") if not table[column].any()]
    if len(metrics) < 2:
        omitted_columns.append("metric")
    return table.drop(columns=omitted_columns).astype(str)


def make_factor_tables(summary: Summary) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each factor except the schedule, with a table of the test metric by its levels."""
    if len(summary.comparable_groups) != 1:
        return
    (arms,) = summary.comparable_groups
    for factor in summary.non_schedule_factors:
        rows = []
        for label, series in group_into_series(arms, factor).items():
            cells = {
                arm.format_setting(factor): format_mean_and_std(arm.test, arm.metric)
                for arm in series
            }
            rows.append({"schedule": label, **cells})
        if any(len(row) > 2 for row in rows) and any(arm.has_test_result for arm in arms):
            yield factor, pd.DataFrame(rows).fillna("–")


def group_into_series(arms: Sequence[Arm], factor: str) -> dict[str, list[Arm]]:
    """Return the groups of `arms` that differ only in `factor`, by label."""
    arms_with_factor = (arm for arm in arms if factor in arm.levels)
    groups = group_by(arms_with_factor, lambda arm: arm.format_other_levels(factor))
    return {
        series[0].format_other_levels(factor) or series[0].identity.schedule: series
        for series in groups
    }


def make_sizes_table(summary: Summary) -> pd.DataFrame:
    """Return the sample, fold and parameter counts of each arm's first seed."""
    rows = [
        {
            "arm": arm.label,
            "rows to pretrain": (
                result.rows_seen["all"] if "schedule.steps" in result.settings else 0
            ),
            "labels to train": result.rows_seen["labelled"],
            "labels to validate": result.rows_held_out.get("validation"),
            "test rows": result.test_sample_count,
            "folds": result.settings.get("data.folds"),
            "parameters": result.parameters,
        }
        for arm in summary.arms
        for result in arm.results[:1]
    ]
    table = pd.DataFrame(rows, dtype=object)
    table = table.loc[:, table.astype(bool).any()]
    return table.map(lambda value: f"{value:,}" if isinstance(value, int) else value or "–")


def make_comparisons_table(comparisons: Sequence[Comparison]) -> pd.DataFrame:
    rows = []
    for comparison in comparisons:
        difference = comparison.difference
        metric = comparison.first.metric
        rows.append(
            {
                "first − second": f"{comparison.first.label} − {comparison.second.label}",
                "family": comparison.family,
                "difference": format_metric(difference.interval.mean, metric),
                "adjusted 95% interval": format_interval(comparison.adjusted_interval, metric),
                "Cohen's d": f"{difference.effect_size:.2f}".replace("nan", "–"),
                "p": f"{difference.p_value:.2g}".replace("nan", "–"),
                "adjusted p": f"{comparison.adjusted_p:.2g}".replace("nan", "–"),
                "test": difference.test_name,
                "pairs": str(difference.pair_count),
            }
        )
    return pd.DataFrame(rows)


def make_secondary_metrics_table(summary: Summary) -> pd.DataFrame:
    """Return the test metrics other than the primary one, such as likelihoods."""
    rows = []
    for arm in summary.arms:
        if not (arm.results and arm.has_test_result):
            continue
        cells = {}
        for key in arm.results[0].metrics:
            name = key.removeprefix("test_")
            if name not in (key, arm.metric, "loss", "nll"):
                cells[name.replace("_", " ")] = format_mean_and_std(arm.aggregate_metric(key), name)
        if cells:
            rows.append({"on test rows": arm.label, **cells})
    return pd.DataFrame(rows).fillna("–")


def format_summary_csv(summary: Summary) -> str:
    """Return `summary.csv`: one row per arm, one column per factor, and unrounded values."""
    rows = [
        {
            **_make_level_cells(summary, arm),
            "metric": arm.metric,
            "n": len(arm.results),
            "failed": len(arm.failed_runs),
            "unfinished": arm.unfinished_count,
            **_make_interval_cells("val", arm.validation),
            **_make_interval_cells("test", arm.test),
            "seconds": arm.seconds,
            "test_rows": arm.test_sample_count,
        }
        for arm in summary.arms
    ]
    return pd.DataFrame(rows).map(escape_formula).to_csv(index=False, lineterminator="\n")


def make_runs_table(summary: Summary) -> pd.DataFrame:
    """Return one row per run, with its factor levels, its metrics or failure, and its directory."""
    rows = [
        {
            "arm": arm.label,
            **_make_level_cells(summary, arm),
            "seed": seed,
            **(
                {**record.metrics, "seconds": round(record.seconds, 2)}
                if isinstance(record, Result)
                else {"failure": record.error or "unfinished"}
            ),
            "folder": run_directory.path,
        }
        for arm in summary.arms
        for seed, (run_directory, record) in sorted(arm.runs.items())
    ]
    return pd.DataFrame(rows)


def format_runs_csv(summary: Summary) -> str:
    """Return `runs.csv`: one row per finished run."""
    table = make_runs_table(summary)
    table["run"] = [path.name for path in table.pop("folder")]
    finished_runs = table[table.pop("failure").isna()] if "failure" in table else table
    return finished_runs.map(escape_formula).to_csv(index=False, lineterminator="\n")


def _make_level_cells(summary: Summary, arm: Arm) -> dict[str, object]:
    cells: dict[str, object] = {"schedule": arm.identity.schedule}
    for factor in summary.non_schedule_factors:
        level = arm.levels.get(factor)
        is_numeric = isinstance(level, int | float | None)
        cells[factor] = level if is_numeric else format_setting_value(factor, level)
    return cells


def _make_interval_cells(prefix: str, interval: MeanInterval) -> dict[str, float]:
    return {
        f"{prefix}_mean": interval.mean,
        f"{prefix}_std": interval.std,
        f"{prefix}_ci_low": interval.low,
        f"{prefix}_ci_high": interval.high,
    }


def _list_rows_with_header(table: pd.DataFrame) -> list[list[str]]:
    return [list(table), *table.to_numpy().tolist()]


def as_text(table: pd.DataFrame) -> str:
    rows = _list_rows_with_header(table)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)])
        for row in rows
    )


def as_markdown(table: pd.DataFrame) -> str:
    header, *body = (
        [re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", cell) for cell in row]
        for row in _list_rows_with_header(table)
    )
    alignments = [":--", *["--:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, alignments, *body))


def as_latex(table: pd.DataFrame) -> str:
    """Return the results `table` as a booktabs tabular, without time, interval and test size."""
    table = table.drop(columns=["time", "95% interval", "test rows"])
    translation = str.maketrans(_LATEX_ESCAPES)
    header, *body = (
        " & ".join(cell.translate(translation) for cell in row) + r" \\"
        for row in _list_rows_with_header(table)
    )
    first_line = rf"\begin{{tabular}}{{l{'r' * (table.shape[1] - 1)}}}"
    return "\n".join(
        [first_line, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""]
    )
