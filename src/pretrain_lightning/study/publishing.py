"""Publication of a summary as a W&B Report, which later calls update in place."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import wandb
import wandb_workspaces.reports.v2 as wr
import yaml

from pretrain_lightning.errors import InputError
from pretrain_lightning.messages import Setting
from pretrain_lightning.outputs import adopt_output, check_replaceable, write_output
from pretrain_lightning.study import tables
from pretrain_lightning.study.comparisons import compute_comparisons, format_findings
from pretrain_lightning.study.summary import Summary
from pretrain_lightning.study.tracking import Tracking, format_axis_name, get_wandb_mode

_MAX_TITLE_LENGTH = 128


def publish_report(
    summary: Summary, study_directories: Sequence[Path], output_directory: Path, title: str
) -> str:
    """Create or update the W&B Report of `summary`, and return its URL.

    Args:
        summary: Arms of the studies.
        study_directories: Studies, whose names are the wandb groups to plot.
        output_directory: Directory of `wandb-report.json`, which stores the Report's id.
        title: Title of the Report.
    """
    if get_wandb_mode() != "online":
        raise InputError(
            "Publishing needs wandb online. Run `wandb login`, unset WANDB_MODE, and upload "
            "offline runs with `wandb sync STUDY/wandb/offline-run-*`."
        )
    tracking = _read_wandb_settings(summary)
    reference_path = output_directory / "wandb-report.json"
    previous_reference = _read_report_reference(reference_path)
    check_replaceable(reference_path)
    blocks = _build_blocks(summary, [directory.resolve().name for directory in study_directories])
    try:
        entity = (
            tracking.entity or os.environ.get("WANDB_ENTITY") or str(wandb.Api().default_entity)
        )
        report = wr.Report(
            entity=entity,
            project=tracking.project,
            title=title[:_MAX_TITLE_LENGTH],
            description="Layer-wise pretraining, compared over seeds.",
            blocks=blocks,
        )
        destination = {"entity": entity, "project": tracking.project}
        if destination.items() <= previous_reference.items():
            report.id = previous_reference["id"]
        report.save()
    except Exception as error:  # wandb's API errors have no common base class.
        raise InputError(f"wandb rejected the report: {type(error).__name__}: {error}") from error
    write_output(reference_path, json.dumps({**destination, "id": report.id}))
    return report.url


def _read_report_reference(path: Path) -> dict[str, str]:
    """Return the `entity`, `project` and `id` stored in `path`, or an empty dict."""
    with suppress(FileNotFoundError, ValueError):
        reference = json.loads(path.read_bytes())
        if isinstance(reference, dict) and reference.keys() == {"entity", "project", "id"}:
            adopt_output(path)
            return reference
    return {}


def _build_group_filter(groups: Sequence[str]) -> str:
    """Return the filter expression for the runs in `groups`.

    wandb_workspaces rewrites operators such as `=` even inside string literals, so all ASCII
    punctuation and whitespace in a name is written as an escape sequence.
    """
    escaped_names = (
        re.sub(r"(?![0-9A-Za-z])[\x00-\x7f]", lambda match: f"\\x{ord(match[0]):02x}", name)
        for name in groups
    )
    return f"Group in [{', '.join(f'"{name}"' for name in escaped_names)}]"


def _read_wandb_settings(summary: Summary) -> Tracking:
    """Return the logger settings of the first run in `summary` that logged to wandb."""
    for arm in summary.arms:
        for run_directory, _ in arm.runs.values():
            if run_directory.config_path.exists():
                logger_config = yaml.safe_load(run_directory.config_path.read_bytes())["logger"]
                if logger_config["name"] == "wandb":
                    return Tracking(**logger_config)
    raise InputError(
        "No run of the study logged to wandb.", t"Train with {Setting('logger', 'wandb')}."
    )


def _build_blocks(summary: Summary, groups: Sequence[str]) -> list[Any]:
    curve_keys = {
        (stage.name, curve_name)
        for arm in summary.arms
        for result in arm.results[:1]
        for stage in result.stages
        for curve_name in stage.curves
        if curve_name in ("loss", f"val_{arm.metric}")
    }
    curve_plots = [
        (f"{stage_name}: {curve_name}", f"{stage_name}/epoch", f"{stage_name}/{curve_name}")
        for stage_name, curve_name in sorted(curve_keys)
    ]
    blocks: list[Any] = [
        wr.H2("Results"),
        wr.MarkdownBlock(tables.as_markdown(tables.make_results_table(summary))),
    ]
    for factor, table in tables.make_factor_tables(summary):
        blocks += [wr.H2(f"By {factor}"), wr.MarkdownBlock(tables.as_markdown(table))]
        if all(isinstance(arm.levels.get(factor, 0), int | float) for arm in summary.arms):
            metric = summary.comparable_groups[0][0].metric
            plot = f"test {metric} against {factor}", format_axis_name(factor), f"test_{metric}"
            blocks.append(_build_panel_grid(groups, "schedule_name", [plot]))
    if comparisons := compute_comparisons(summary):
        blocks += [
            wr.H2("Comparisons"),
            wr.UnorderedList([*format_findings(comparisons)]),
            wr.MarkdownBlock(tables.as_markdown(tables.make_comparisons_table(comparisons))),
        ]
    return [*blocks, wr.H2("Curves"), _build_panel_grid(groups, "arm", curve_plots)]


def _build_panel_grid(
    groups: Sequence[str], config_key: str, plots: Sequence[tuple[str, str, str]]
) -> Any:
    """Return a panel per (title, x, y) in `plots`, with mean ± std per value of `config_key`."""
    run_set = wr.Runset(
        name="Study", filters=_build_group_filter(groups), groupby=[f"config.{config_key}"]
    )
    aggregation: Any = {
        "groupby": wr.Config(config_key),
        "groupby_aggfunc": "mean",
        "groupby_rangefunc": "stddev",
    }
    panels: list[Any] = [
        wr.LinePlot(title=title, x=x, y=[y], **aggregation) for title, x, y in plots
    ]
    return wr.PanelGrid(runsets=[run_set], panels=panels)
