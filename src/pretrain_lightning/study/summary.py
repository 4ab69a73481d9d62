"""Grouping of a study's runs into arms, and detection of the factors that distinguish them."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from pretrain_lightning.files import fingerprint_value
from pretrain_lightning.study.naming import rename_by_executed_steps
from pretrain_lightning.study.runs import Identity, Result, Run, RunDirectory, Unfinished
from pretrain_lightning.study.statistics import MeanInterval

CONTROL_SCHEDULE = "none"


@dataclass
class Arm:
    """Runs that differ only in their seed."""

    identity: Identity
    runs: dict[int, Run] = field(default_factory=dict)
    """Runs by seed."""
    levels: dict[str, Any] = field(default_factory=dict)
    """Values of the study's factors that apply to this arm."""

    @property
    def label(self) -> str:
        return self.format_levels(["schedule", *self.levels])

    def format_levels(self, factors: Iterable[str]) -> str:
        """Return the values of `factors` as text, such as "ds data.labels=50"."""
        return " ".join(
            self.identity.schedule if key == "schedule" else f"{key}={self.format_setting(key)}"
            for key in dict.fromkeys(factors)
        )

    def format_setting(self, key: str) -> str:
        return format_setting_value(key, self.settings[key])

    def format_other_levels(self, factor: str) -> str:
        """Return the values of all factors except `factor` as text."""
        return self.format_levels(key for key in self.levels if key != factor)

    @cached_property
    def results(self) -> list[Result]:
        """Results of the finished runs, in order of seed."""
        return [
            record for _, (_, record) in sorted(self.runs.items()) if isinstance(record, Result)
        ]

    @property
    def failed_runs(self) -> list[tuple[RunDirectory, Unfinished]]:
        return [
            (run_directory, record)
            for run_directory, record in self.runs.values()
            if isinstance(record, Unfinished) and record.error
        ]

    @property
    def unfinished_count(self) -> int:
        return len(self.runs) - len(self.results) - len(self.failed_runs)

    @property
    def is_baseline(self) -> bool:
        return "schedule.baseline" in self.identity.settings

    @property
    def metric(self) -> str:
        return self.results[0].metric if self.results else ""

    @cached_property
    def validation(self) -> MeanInterval:
        interval = MeanInterval.from_values([result.validation_metric for result in self.results])
        return _clip_to_metric_range(interval, self.metric)

    @property
    def has_test_result(self) -> bool:
        """Whether all seeds have one. A label bias detected by one seed applies to all."""
        return not any(math.isnan(result.test_metric) for result in self.results)

    @cached_property
    def test(self) -> MeanInterval:
        """Mean test metric, with the union of the intervals over seeds and over test samples.

        Seeds use the same samples, so the interval over seeds alone omits the sampling error.
        """
        if not self.has_test_result:
            return MeanInterval()
        interval = MeanInterval.from_values([result.test_metric for result in self.results])
        sampling_intervals = [result.interval for result in self.results if result.interval]
        if sampling_intervals:
            low, high = np.mean(sampling_intervals, axis=0)
            interval = replace(
                interval, low=np.fmin(low, interval.low), high=np.fmax(high, interval.high)
            )
        return _clip_to_metric_range(interval, self.metric)

    @property
    def test_sample_count(self) -> int:
        """Mean number of test samples per seed."""
        if not self.has_test_result:
            return 0
        return round(np.mean([result.test_sample_count for result in self.results] or 0))

    @property
    def constant_predictor_metric(self) -> float:
        """Test metric of always predicting the majority class or the mean. NaN if unknown."""
        return self.aggregate_metric(f"test_constant_{self.metric}").mean

    def aggregate_metric(self, key: str) -> MeanInterval:
        """Return the mean of `metrics[key]` over the results that have `key`."""
        values = [result.metrics[key] for result in self.results if key in result.metrics]
        return MeanInterval.from_values(values)

    @property
    def seconds(self) -> float:
        return MeanInterval.from_values([result.seconds for result in self.results]).mean

    @property
    def comparability_key(self) -> tuple[str, str]:
        """Data digest and metric. Only arms with equal keys can be compared."""
        return self.identity.settings["data.content"], self.metric

    @cached_property
    def settings(self) -> dict[str, Any]:
        identity = self.identity
        return {"schedule": identity.schedule, "data": identity.data, **identity.settings}


class Summary:
    """Arms of one or more studies, in display order."""

    def __init__(self, runs: Sequence[Run]) -> None:
        arms_by_fingerprint: dict[str, Arm] = {}
        for run_directory, record in rename_by_executed_steps(runs):
            arm = arms_by_fingerprint.setdefault(fingerprint_value(record.settings), Arm(record))
            # A run that occurs in two studies is counted once.
            if record.seed not in arm.runs or isinstance(record, Result):
                arm.runs[record.seed] = (run_directory, record)
        self.arms = list(arms_by_fingerprint.values())
        keys = dict.fromkeys(key for arm in self.arms for key in arm.settings)
        self.differing_keys = [key for key in keys if _has_differing_values(self.arms, key)]
        """Keys of the settings that are not equal in all arms."""
        self.factors = _select_factors(self.arms, self.differing_keys)
        """Subset of `differing_keys` that the user varied, excluding dependent settings."""
        for arm in self.arms:
            arm.levels = {key: arm.settings[key] for key in self.factors if key in arm.settings}
        self.non_schedule_factors = [key for key in self.factors if key != "schedule"]
        self.arms.sort(
            key=lambda arm: (
                [_make_natural_sort_key(arm.levels.get(key)) for key in self.non_schedule_factors],
                arm.identity.schedule != CONTROL_SCHEDULE,
                arm.is_baseline,
                arm.identity.schedule,
            )
        )

    @cached_property
    def comparable_groups(self) -> list[list[Arm]]:
        """Arms that have results, grouped by data and metric."""
        return group_by(
            (arm for arm in self.arms if arm.results), lambda arm: arm.comparability_key
        )


def group_by[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _clip_to_metric_range(interval: MeanInterval, metric: str) -> MeanInterval:
    if metric == "nll":
        return interval
    return interval.clip_bounds(0, 1 if metric.endswith("error") else math.inf)


def select_best_arm(arms: Sequence[Arm]) -> Arm:
    return min(arms, key=lambda arm: arm.validation.mean)


def find_first_intact_run(arm: Arm) -> RunDirectory | None:
    """Return the intact run of `arm` with the lowest seed. Ranking seeds would select for noise."""
    directories = (arm.runs[result.seed][0] for result in arm.results)
    return next((directory for directory in directories if directory.is_intact()), None)


def format_setting_value(key: str, value: Any) -> str:
    """Return `value` as compact text, with hashes truncated to 8 characters."""
    if key in ("data.content", "init_from") and value:
        return str(value)[:8]
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _has_differing_values(arms: Sequence[Arm], key: str) -> bool:
    return len({repr(arm.settings.get(key)) for arm in arms}) > 1


def _make_natural_sort_key(value: Any) -> list[tuple[float, str]]:
    """Return a key that sorts numbers by value, also inside lists and strings."""
    if isinstance(value, int | float):
        return [(value, "")]
    parts = [] if value is None else re.split(r"(\d+\.?\d*)", str(value))
    return [
        (float(part), "") if index % 2 else (math.inf, part) for index, part in enumerate(parts)
    ]


def _select_factors(arms: Sequence[Arm], differing_keys: Sequence[str]) -> list[str]:
    """Return the `differing_keys` whose values are not determined by previously selected keys."""
    factors: list[str] = []
    for key in sorted(differing_keys, key=lambda key: key != "finetune.probe"):
        arms_with_key = [arm for arm in arms if key in arm.settings]
        if key == "schedule" or all(key in arm.identity.derived for arm in arms_with_key):
            continue
        # A schedule determines its steps and objectives, but no other settings.
        is_schedule_setting = key.startswith(("schedule.", "objective."))
        fixed_keys = ["schedule", *factors] if is_schedule_setting else factors
        # A baseline has no network settings and a probe no optimiser, so absence is no difference.
        compared_arms = arms if key.startswith("data") else arms_with_key
        if _varies_within_groups(compared_arms, key, fixed_keys):
            factors.append(key)
    # A value resolved from `auto` is a factor only if nothing else distinguishes two arms.
    for key in differing_keys:
        if _varies_within_groups(arms, key, ["schedule", *factors]):
            factors.append(key)
    return ["schedule", *factors] if "schedule" in differing_keys else factors


def _varies_within_groups(arms: Sequence[Arm], key: str, fixed_keys: Sequence[str]) -> bool:
    """Return whether `key` differs between any `arms` that have equal values of `fixed_keys`."""
    groups = group_by(arms, partial(_serialise_settings, fixed_keys))
    return any(_has_differing_values(group, key) for group in groups)


def _serialise_settings(keys: Sequence[str], arm: Arm) -> str:
    return repr([arm.settings.get(key) for key in keys])
