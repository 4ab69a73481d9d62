"""Formatting of metric values for tables and sentences."""

import math

from pretrain_lightning.study.statistics import MeanInterval


def format_metric(value: float, metric: str) -> str:
    """Return `value` as text: a percentage if `metric` is a rate, and a dash for NaN."""
    if math.isnan(value):
        return "–"
    if metric.endswith(("error", "accuracy")) or "precision" in metric:
        return f"{round(100 * value, 2) + 0:.2f}%"  # Adding 0 converts -0.0 to 0.0.
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.4g}"


def format_mean_and_std(interval: MeanInterval, metric: str) -> str:
    mean_text = format_metric(interval.mean, metric)
    if math.isnan(interval.std):
        return mean_text
    return f"{mean_text} ± {format_metric(interval.std, metric)}"


def format_interval(interval: MeanInterval, metric: str) -> str:
    if math.isnan(interval.low):
        return "–"
    return f"{format_metric(interval.low, metric)} to {format_metric(interval.high, metric)}"
