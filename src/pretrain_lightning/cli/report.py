"""The `report` command, which also runs at the end of every sweep."""

from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from pretrain_lightning.cli.next_steps import format_model_command
from pretrain_lightning.errors import InputError, format_list
from pretrain_lightning.study import tables
from pretrain_lightning.study.comparisons import compute_comparisons
from pretrain_lightning.study.overwrite_guard import ReportDirectory
from pretrain_lightning.study.report import format_overview, write_report
from pretrain_lightning.study.runs import read_studies
from pretrain_lightning.study.summary import Arm, Summary, find_first_intact_run, select_best_arm

_MAX_PRINTED_FAILURE_COUNT = 5
_COMMANDS_BY_METRIC = {"error": ["predict"], "rmse": ["predict"], "retrieval_error": ["search"]}


def run_report(
    study_directories: Sequence[Path],
    output_directory: Path | None = None,
    *,
    to_wandb: bool = False,
) -> Summary:
    """Print and write the report of `study_directories`, and return its summary.

    Args:
        study_directories: Directories that contain `runs/`.
        output_directory: Destination. By default the study itself, or `report/` for several.
        to_wandb: Whether to publish a W&B Report too.
    """
    if output_directory is None:
        output_directory = study_directories[0] if len(study_directories) == 1 else Path("report")
    title = ", ".join(directory.resolve().name for directory in study_directories)
    for directory in study_directories:
        if not (directory / "runs").is_dir():
            raise InputError(f"{directory} is not a study. Pass a directory such as outputs/STUDY.")
    if not output_directory.is_dir() and output_directory.exists():
        raise InputError(f"{output_directory} is a file. A report needs a directory.")
    output_directory.mkdir(parents=True, exist_ok=True)
    # The lock also covers reading, so that a stale summary cannot overwrite a newer report.
    with FileLock(output_directory / ".report.lock"):
        summary = Summary(read_studies(study_directories))
        data_paths = {
            Path(path) for arm in summary.arms for result in arm.results for path in result.files
        }
        ReportDirectory(output_directory).validate_files(input_paths=data_paths)
        if not summary.arms:
            raise InputError(f"No run has started in {format_list(study_directories)}.")
        _print_summary(summary)
        write_report(summary, output_directory, title)
    print(f"Report: {output_directory / 'report.html'}")

    if to_wandb:
        from pretrain_lightning.study.publishing import publish_report

        print(f"W&B Report: {publish_report(summary, study_directories, output_directory, title)}")
    for arms in summary.comparable_groups:
        if network_arms := [arm for arm in arms if not arm.is_baseline]:
            _print_usage_commands(select_best_arm(network_arms))
    return summary


def _print_summary(summary: Summary) -> None:
    print(f"\n{tables.as_text(tables.make_results_table(summary))}\n")
    if len(secondary_table := tables.make_secondary_metrics_table(summary)):
        print(f"{tables.as_text(secondary_table)}\n")
    for sentence in format_overview(summary, compute_comparisons(summary)):
        print(sentence)
    failed_runs = [run for arm in summary.arms for run in arm.failed_runs]
    for run_directory, record in failed_runs[:_MAX_PRINTED_FAILURE_COUNT]:
        print(f"Failed: {record.error} See {run_directory.log_path}")


def _print_usage_commands(arm: Arm) -> None:
    if run := find_first_intact_run(arm):
        needs_trust = "model._target_" in arm.settings
        print(f"To use {arm.label}:")
        for command in _COMMANDS_BY_METRIC.get(arm.metric, ["encode", "suggest"]):
            print(f"  {format_model_command(command, run, needs_trust=needs_trust)}")
