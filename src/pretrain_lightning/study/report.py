"""Report files of a summary: tables, figures and one self-contained HTML page."""

import base64
import io
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile
from zlib import error as ZlibError

import jinja2
import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from pretrain_lightning.study import figures, tables
from pretrain_lightning.study.comparisons import Comparison, compute_comparisons, format_findings
from pretrain_lightning.study.formatting import format_interval, format_metric
from pretrain_lightning.study.overwrite_guard import ReportDirectory
from pretrain_lightning.study.summary import Arm, Summary, format_setting_value, select_best_arm


def write_report(summary: Summary, output_directory: Path, title: str) -> None:
    """Write the tables, the figures and `report.html` of `summary` to `output_directory`."""
    results_table = tables.make_results_table(summary)
    comparisons = compute_comparisons(summary)
    contents_by_name: dict[str, str | bytes] = {
        "summary.csv": tables.format_summary_csv(summary),
        "runs.csv": tables.format_runs_csv(summary),
        "summary.md": tables.as_markdown(results_table),
        "summary.tex": tables.as_latex(results_table),
    }
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    sections = []
    with mpl.rc_context(figures.STYLE):
        for section_number, arms in enumerate(summary.comparable_groups, start=1):
            suffix = f"-{section_number}" if section_number > 1 else ""
            embed_figure = partial(_embed_figure, contents_by_name, suffix)
            sections.append(_build_section(summary, arms, embed_figure))
    # Requested split fractions are omitted, since a data set may define its own split.
    common_settings = {
        key: format_setting_value(key, value)
        for key, value in summary.arms[0].settings.items()
        if "_fraction" not in key and key not in summary.differing_keys
    }
    results = [result for arm in summary.arms for result in arm.results]
    versions = {
        f"{library} {version}" for result in results for library, version in result.versions.items()
    }
    page = environment.get_template("report.html").render(
        title=title,
        summary=summary,
        results_table=results_table,
        comparisons_table=tables.make_comparisons_table(comparisons),
        sizes_table=tables.make_sizes_table(summary),
        factor_tables=list(tables.make_factor_tables(summary)),
        commands=list(dict.fromkeys(result.command for result in results if result.command)),
        secondary_metrics_table=tables.make_secondary_metrics_table(summary),
        findings=format_overview(summary, comparisons),
        sections=sections,
        common_settings=common_settings,
        versions=sorted(versions),
    )
    ReportDirectory(output_directory).write_files(contents_by_name | {"report.html": page})


def format_overview(summary: Summary, comparisons: Sequence[Comparison]) -> list[str]:
    """Return the findings and caveats, for both the terminal and the top of the page."""
    sentences = format_findings(comparisons)
    if any(comparison.is_significant for comparison in comparisons):
        sentences.append(
            "Comparisons are paired by seed, and apply to new seeds on the same samples. The "
            "table's intervals also include test sampling error, so they can overlap where a "
            "difference is significant."
        )
    for arms in summary.comparable_groups:
        best_arm = select_best_arm(arms)
        if len(summary.arms) > 1:
            sentences.append(f"Best on validation: {best_arm.label}.")
        if best_arm.test.high >= best_arm.constant_predictor_metric:
            constant_name = "the majority class" if best_arm.metric == "error" else "the mean"
            constant_text = format_metric(best_arm.constant_predictor_metric, best_arm.metric)
            interval_text = format_interval(best_arm.test, best_arm.metric)
            sentences.append(
                f"{best_arm.label} is not clearly better than always predicting {constant_name} "
                f"({constant_text}, against {interval_text})."
            )
    caveats = (
        caveat for arm in summary.arms for result in arm.results for caveat in result.caveats
    )
    return [*sentences, *dict.fromkeys(caveats)]


def _build_section(
    summary: Summary, arms: Sequence[Arm], embed_figure: Callable[[str, Figure | None], str | None]
) -> dict[str, Any]:
    """Return the template variables for `arms`, which have the same data and metric."""
    top_arms = sorted(arms, key=lambda arm: arm.validation.mean)[: len(figures.COLOURS)]
    best_arm = top_arms[0]
    plotted_arms = [arm for arm in arms if any(arm is top_arm for top_arm in top_arms)]
    factor_figures = {
        factor: figures.plot_metric_by_factor(factor, tables.group_into_series(arms, factor))
        for factor, _ in tables.make_factor_tables(summary)
    }
    layer_figures = figures.plot_pretraining_curves(plotted_arms)
    return {
        "data_name": arms[0].identity.data,
        "omitted_arm_count": len(arms) - len(plotted_arms),
        "best_label": best_arm.label,
        "factor_uris": {
            factor: embed_figure(re.sub(r"\W", "-", factor), figure)
            for factor, figure in factor_figures.items()
        },
        "finetuning_uri": embed_figure("finetuning", figures.plot_finetuning_curves(plotted_arms)),
        "seeds_uri": embed_figure("seeds", figures.plot_seed_results(plotted_arms)),
        "pretraining_uris": [
            embed_figure(f"pretraining{layer_number}", figure)
            for layer_number, figure in enumerate(layer_figures, start=1)
        ],
        "retrieval_uri": embed_figure("retrieval", figures.plot_precision_recall(best_arm)),
        "confusion_uri": embed_figure("confusion", figures.plot_confusion_matrix(best_arm)),
        "arm_images": [(arm, _load_images(arm)) for arm in plotted_arms],
    }


def _to_data_uri(media_subtype: str, content: bytes) -> str:
    return f"data:image/{media_subtype};base64,{base64.b64encode(content).decode()}"


def _embed_figure(
    contents_by_name: dict[str, str | bytes], suffix: str, name: str, figure: Figure | None
) -> str | None:
    """Add `figure` to `contents_by_name` as an SVG file, and return its data URI."""
    if figure is None:
        return None
    content = figures.as_svg(figure)
    contents_by_name[f"figures/{name}{suffix}.svg"] = content
    return _to_data_uri("svg+xml", content)


def _load_images(arm: Arm) -> dict[str, tuple[str, bool]]:
    """Return the images of the first seed of `arm`, as {caption: (data URI, is_wide)}."""
    run_directory, _ = arm.runs[arm.results[0].seed]
    try:
        with np.load(run_directory.images_path, allow_pickle=False) as archive:
            arrays = dict(archive)
    except OSError, ValueError, EOFError, BadZipFile, ZlibError:
        return {}  # A result is valid without its images.
    images = {}
    for name, pixels in arrays.items():
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "png")
        is_wide = pixels.shape[1] > 4 * pixels.shape[0]
        images[name.replace("/", ", ")] = _to_data_uri("png", buffer.getvalue()), is_wide
    return images
