"""Arms, comparisons, intervals and escaping in reports of synthetic results."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cli_helpers import run_command
from scipy import stats

from pretrain_lightning.study.comparisons import compute_comparisons
from pretrain_lightning.study.report import format_overview
from pretrain_lightning.study.runs import Result, RunDirectory, StageResult, read_studies
from pretrain_lightning.study.summary import Summary
from pretrain_lightning.study.tables import make_results_table


def add_runs(study, schedule, errors, data="rows", margin=None, **settings):
    """Write one result per entry of `errors`, with a test interval of ± `margin`."""
    for seed, error in enumerate(errors):
        run_count = len(list(Path(study).glob("runs/*")))
        run_directory = RunDirectory(Path(study, "runs", str(run_count)))
        run_directory.path.mkdir(parents=True)
        run_directory.write_result(
            Result(
                schedule=schedule,
                seed=seed,
                data=data,
                settings={"data.content": data, "schedule.steps": [schedule], **settings},
                metric="error",
                metrics={"val_error": error, "test_error": error, "test_constant_error": 0.2},
                interval=margin and (error - margin, error + margin),
                rows_judged=50,
                stages=[
                    StageResult(name=f"layer1/step1-{schedule}", seconds=1, curves={"loss": [1]})
                ],
                seconds=1,
                precision="float32",
                rows_seen={"all": 9, "labelled": 9},
            )
        )


def read_summary(*studies):
    return Summary(read_studies([Path(study) for study in studies]))


def test_runs_are_pooled_by_settings_and_compared_only_on_same_data():
    add_runs("a", "ds", [0.1, 0.11, 0.12], lr=1)
    add_runs("a", "ds", [0.2, 0.22, 0.225], lr=2)
    add_runs("b", "ds", [0.1, 0.11], lr=1)  # Duplicates of the first two runs.
    add_runs("b", "ds", [0.5, 0.6], data="other", lr=1)
    summary = read_summary("a", "b")
    assert [len(arm.results) for arm in summary.arms] == [2, 3, 3]
    (comparison,) = compute_comparisons(summary)
    assert comparison.sentence.startswith(
        "With data=rows, lr=1 is better than lr=2 by 10.50 points"
    )


def test_schedule_is_compared_with_control_at_equal_settings():
    rng = np.random.default_rng(0)
    errors = {
        (schedule, label_count): rng.normal(1 / label_count + offset, 0.002, 4)
        for label_count in (100, 5, 20)
        for schedule, offset in (("s", 0), ("none", 0.02))
    }
    for (schedule, label_count), values in errors.items():
        add_runs("a", schedule, values, **{"data.labels": label_count})
    comparisons = [
        comparison
        for comparison in compute_comparisons(read_summary("a"))
        if comparison.factor == "schedule"
    ]
    label_counts = (5, 20, 100)
    assert [(comparison.first.label, comparison.second.label) for comparison in comparisons] == [
        (f"s data.labels={count}", f"none data.labels={count}") for count in label_counts
    ]
    p_values = [
        stats.ttest_rel(errors["s", count], errors["none", count]).pvalue for count in label_counts
    ]
    min_adjusted_p = min(comparison.adjusted_p for comparison in comparisons)
    assert min_adjusted_p == pytest.approx(3 * min(p_values))


def test_interval_is_clipped_to_metric_range_and_omitted_for_ties():
    add_runs("a", "ds", [0.1, 0.3])
    add_runs("a", "none", [0.2, 0.2])
    table = make_results_table(read_summary("a"))
    assert table["95% interval"].tolist() == ["–", "0.00% to 100.00%"]


def test_difference_is_significant_exactly_when_interval_excludes_zero():
    rng = np.random.default_rng(0)
    for index in range(8):
        add_runs("a", f"s{index}", rng.normal(0.1 + index / 200, 0.01, 5))
    comparisons = compute_comparisons(read_summary("a"))
    assert any(
        comparison.difference.p_value < 0.05 < comparison.adjusted_p for comparison in comparisons
    )
    assert {comparison.is_significant for comparison in comparisons} == {True, False}
    for comparison in comparisons:
        interval = comparison.adjusted_interval
        assert comparison.is_significant == (interval.low * interval.high > 0)


@pytest.mark.parametrize(
    ("errors", "beats_constant"),
    [([0.15], True), ([0.1, 0.2], False)],
    ids=["interval_below_constant", "interval_includes_constant"],
)
def test_constant_predictor_warning_uses_table_interval(errors, beats_constant):
    add_runs("a", "ds", errors, margin=0.04)
    summary = read_summary("a")
    interval_text, count_text = make_results_table(summary).loc[0, ["95% interval", "test rows"]]
    sentences = format_overview(summary, [])
    assert count_text == "50"
    assert (interval_text == "11.00% to 19.00%") == beats_constant
    expected = [] if beats_constant else [True]
    assert [interval_text in sentence for sentence in sentences] == expected


def test_user_text_is_escaped_in_every_report_file():
    add_runs("s", "=<script>$_", [0.1, 0.2], data="<b>x</b>")
    add_runs("s", "none", [0.2, 0.1], data="<b>x</b>")
    outcome = run_command("report", "s")
    assert "do not differ significantly" in outcome.out
    page = Path("s/report.html").read_text()
    assert not any(text in page for text in ("<script>", "<b>x", 'src="http'))
    assert "'=<script>$_" in pd.read_csv("s/summary.csv")["schedule"].tolist()
    assert r"\$\_" in Path("s/summary.tex").read_text()
    assert r"\<script\>" in Path("s/summary.md").read_text()


def test_report_rejects_directory_without_runs():
    assert "is not a study" in run_command("report", ".").err
