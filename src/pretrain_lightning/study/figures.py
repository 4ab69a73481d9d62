"""Figures of the report. All arms in one figure have the same data and metric."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from pretrain_lightning.study.summary import Arm

# Paul Tol's muted palette, which is colour-blind safe.
COLOURS = ("#777777", "#332288", "#cc6677", "#117733", "#88ccee", "#ddaa33", "#aa4499", "#44aa99")
STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.constrained_layout.use": True,
    "font.size": 10,
    "legend.frameon": False,
    "svg.fonttype": "none",  # Browser fonts cover more scripts than Matplotlib's.
    "svg.hashsalt": "",
    "text.parse_math": False,  # Labels contain user text, which may include "$".
}
_FIGURE_SIZE = (5.6, 3.6)
_MAX_ANNOTATED_CLASS_COUNT = 12


def as_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def _truncate_label(label: str, max_length: int = 44) -> str:
    if len(label) <= max_length:
        return label
    return f"{label[: max_length // 3]}…{label[-2 * max_length // 3 :]}"


def _stack_curves(arm: Arm, stage_name: str, curve_name: str) -> np.ndarray:
    """Return an array of shape (runs, epochs), padded with NaN for runs that stopped early."""
    curves = [
        stage.curves[curve_name]
        for result in arm.results
        for stage in result.stages
        if stage.name == stage_name and curve_name in stage.curves
    ]
    max_length = max(map(len, curves), default=0)
    return np.array([curve + [np.nan] * (max_length - len(curve)) for curve in curves])


def _plot_mean_and_std(
    axes: Axes, curves: np.ndarray, colour: str, label: str | None
) -> np.ndarray:
    """Plot the mean of `curves` (runs, epochs) ± one standard deviation, and return the mean."""
    mean = np.nanmean(curves, axis=0)
    std = np.nanstd(curves, axis=0)
    epochs = np.arange(1, len(mean) + 1)
    axes.plot(epochs, mean, color=colour, label=label, marker="o" if len(mean) < 4 else "", ms=3)
    axes.fill_between(epochs, mean - std, mean + std, color=colour, alpha=0.15, lw=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    return mean


def plot_finetuning_curves(arms: Sequence[Arm]) -> Figure | None:
    """Plot the validation metric by fine-tuning epoch. Return None if no arm has that curve."""
    metric = arms[0].metric
    figure = Figure(_FIGURE_SIZE)
    axes = figure.subplots()
    means = []
    for arm, colour in zip(arms, COLOURS, strict=False):
        if (curves := _stack_curves(arm, "finetune", f"val_{metric}")).size:
            means.append(_plot_mean_and_std(axes, curves, colour, _truncate_label(arm.label)))
    if not means:
        return None
    # The y limit ignores the first fifth of the epochs, whose errors would dominate the scale.
    low = min(mean.min() for mean in means)
    high = max(mean[len(mean) // 5 :].max() for mean in means)
    if high > low:
        axes.set_ylim(max(0, low - 0.2 * (high - low)), high + 0.6 * (high - low))
    axes.set(xlabel="fine-tuning epoch", ylabel=f"validation {metric}")
    if metric == "error":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    _add_legend(figure)
    return figure


def _add_legend(figure: Figure) -> None:
    """Add a legend below the axes, and increase the figure height so that they keep their size."""
    labels = [label for axes in figure.axes for label in axes.get_legend_handles_labels()[1]]
    max_label_length = max(map(len, labels))
    column_count = max(1, min(4, 64 // (6 + max_label_length)))
    figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(labels) / column_count))
    figure.legend(loc="outside lower center", ncols=column_count, fontsize=9)


def plot_metric_by_factor(factor: str, series_by_label: Mapping[str, Sequence[Arm]]) -> Figure:
    """Plot the test metric against `factor`, with one line per entry of `series_by_label`."""
    figure = Figure(_FIGURE_SIZE)
    axes = figure.subplots()
    arms = [arm for series in series_by_label.values() for arm in series]
    x_by_level = {arm.format_setting(factor): arm.levels[factor] for arm in arms}
    if not all(type(value) in (int, float) for value in x_by_level.values()):
        x_by_level = {level: index for index, level in enumerate(x_by_level)}
    elif 0 < 8 * min(x_by_level.values()) <= max(x_by_level.values()):
        axes.set_xscale("log")
    for (name, series), colour in zip(series_by_label.items(), COLOURS, strict=False):
        intervals = [(arm.test.mean, arm.test.low, arm.test.high) for arm in series]
        means, lows, highs = np.array(intervals).T
        x = [x_by_level[arm.format_setting(factor)] for arm in series]
        error_bars = np.nan_to_num([means - lows, highs - means]).clip(0)
        label = _truncate_label(name)
        axes.errorbar(x, means, error_bars, color=colour, label=label, marker="o", ms=4, capsize=3)
    ticks = list(x_by_level.items())[:: math.ceil(len(x_by_level) / 8)]
    axes.set_xticks([x for _, x in ticks], [_truncate_label(level, 14) for level, _ in ticks])
    axes.minorticks_off()
    axes.set(xlabel=factor, ylabel=f"test {arms[0].metric}")
    if arms[0].metric == "error":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    _add_legend(figure)
    return figure


def plot_seed_results(arms: Sequence[Arm]) -> Figure | None:
    """Plot the test metric of every seed, with each arm's mean and 95% interval."""
    if not any(arm.has_test_result for arm in arms):
        return None
    figure = Figure(_FIGURE_SIZE)
    axes = figure.subplots()
    rng = np.random.default_rng(0)
    for arm_index, (arm, colour) in enumerate(zip(arms, COLOURS, strict=False)):
        values = [result.test_metric for result in arm.results]
        mean = arm.test.mean
        jittered_y = arm_index + rng.uniform(-0.22, 0.22, len(values))
        axes.scatter(values, jittered_y, s=14, color=colour, alpha=0.55, linewidths=0)
        error_bar = np.nan_to_num([[mean - arm.test.low], [arm.test.high - mean]]).clip(0)
        axes.errorbar(mean, arm_index, xerr=error_bar, fmt="Dk", ms=4, capsize=3)
    axes.set_yticks(range(len(arms)), [_truncate_label(arm.label, 30) for arm in arms])
    axes.set(xlabel=f"test {arms[0].metric}", ylim=(len(arms) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(5))
    if arms[0].metric == "error":
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def plot_pretraining_curves(arms: Sequence[Arm]) -> list[Figure]:
    """Plot the pretraining loss, with one figure per layer and one panel per step."""
    panels_by_layer: dict[str, dict[str, list[tuple[Arm, str, str]]]] = {}
    for arm, colour in zip(arms, COLOURS, strict=False):
        for stage in arm.results[0].stages:
            layer, _, step = stage.name.partition("/")
            if step:
                panels = panels_by_layer.setdefault(layer, {})
                panels.setdefault(step.partition("-")[0], []).append((arm, colour, stage.name))
    figures = []
    for layer, panels in panels_by_layer.items():
        figure = Figure((_FIGURE_SIZE[0], 2.8))
        panel_axes = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, (step, lines) in zip(panel_axes, panels.items(), strict=True):
            for arm, colour, stage_name in lines:
                label = f"{_truncate_label(arm.label, 20)}: {stage_name.partition('-')[2]}"
                _plot_mean_and_std(axes, _stack_curves(arm, stage_name, "loss"), colour, label)
            title = f"{layer}, {step}".replace("layer", "layer ").replace("step", "step ")
            axes.set(title=title, xlabel="epoch")
            axes.legend(fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.25))
        figure.set_figheight(2.6 + 0.18 * max(map(len, panels.values())))
        panel_axes[0].set_ylabel("loss")
        figures.append(figure)
    return figures


def plot_precision_recall(arm: Arm) -> Figure | None:
    """Plot the mean precision against recall of each retrieval method, if `arm` has any."""
    run_curves = [result.retrieval for result in arm.results if result.retrieval]
    if not run_curves:
        return None
    figure = Figure(_FIGURE_SIZE)
    axes = figure.subplots()
    method_labels = {"tfidf": "TF-IDF", "codes": "binary codes", "lsa": "binary LSA"}
    for (method, label), colour in zip(method_labels.items(), COLOURS, strict=False):
        recall = np.mean([curves[method]["recall"] for curves in run_curves], axis=0)
        precision = np.mean([curves[method]["precision"] for curves in run_curves], axis=0)
        axes.semilogx(recall, precision, color=colour, label=label, marker="o", ms=3)
    axes.set(xlabel="recall", ylabel="precision")
    axes.xaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:g}%")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _add_legend(figure)
    return figure


def plot_confusion_matrix(arm: Arm) -> Figure | None:
    """Plot the test confusion matrix summed over seeds, if `arm` has classes."""
    classes = arm.results[0].classes
    if classes is None:
        return None
    counts = np.array([result.confusion for result in arm.results]).sum(axis=0)
    fractions = counts / np.maximum(1, counts.sum(axis=1, keepdims=True))
    figure = Figure((_FIGURE_SIZE[0], 4.8))
    axes = figure.subplots()
    # The square root makes rare misclassifications visible.
    axes.imshow(np.sqrt(fractions), cmap="Blues", vmin=0, vmax=1)
    labels = [_truncate_label(name, 16) for name in classes]
    tick_step = 1 + len(labels) // 30
    ticks = range(0, len(labels), tick_step)
    rotation = 0 if max(map(len, labels)) <= 2 else 90
    axes.set_xticks(ticks, labels[::tick_step], rotation=rotation)
    axes.set_yticks(ticks, labels[::tick_step])
    axes.set(xlabel="predicted", ylabel="true")
    if len(classes) <= _MAX_ANNOTATED_CLASS_COUNT:
        for row, column in np.argwhere(counts):
            colour = "white" if fractions[row, column] > 0.4 else "black"
            axes.text(
                column, row, counts[row, column], ha="center", va="center", color=colour, size=7
            )
    return figure
