"""Statistical comparisons of arms that differ in one factor, and their textual summary."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations, pairwise

from pretrain_lightning.study.statistics import (
    ALPHA,
    Difference,
    MeanInterval,
    adjust_holm,
    compare_arms,
)
from pretrain_lightning.study.summary import CONTROL_SCHEDULE, Arm, Summary, group_by

CONTROL_FAMILY = "against the control"

_MAX_SENTENCE_COUNT = 6


@dataclass
class Comparison:
    """Difference in the test metric between two arms that differ only in `factor`."""

    family: str
    """Name of the group of comparisons to which Holm's correction is applied jointly."""
    factor: str
    first: Arm
    second: Arm
    difference: Difference
    adjusted_p: float = math.nan

    @property
    def is_significant(self) -> bool:
        return self.adjusted_p < ALPHA

    @property
    def adjusted_interval(self) -> MeanInterval:
        interval = self.difference.adjust_interval(self.adjusted_p)
        return interval.clip_bounds(-1, 1) if self.first.metric.endswith("error") else interval

    @property
    def sentence(self) -> str:
        """Description of the comparison for the report."""
        is_first_better = self.difference.interval.mean <= 0
        ranked_arms = (self.first, self.second) if is_first_better else (self.second, self.first)
        better_label, worse_label = (arm.format_levels([self.factor]) for arm in ranked_arms)
        fixed_levels = self.first.format_other_levels(self.factor)
        prefix = f"With {fixed_levels}, " if fixed_levels else ""
        pair_text = f"{prefix}{better_label} and {worse_label}"
        if math.isnan(self.adjusted_p):
            return f"{pair_text} cannot be compared: too few seeds for a test."
        difference_text, evidence = self._format_difference()
        if not self.is_significant:
            return (
                f"{pair_text} do not differ significantly: the difference is {difference_text} "
                f"({evidence})."
            )
        return (
            f"{prefix}{better_label} is better than {worse_label} by {difference_text} of test "
            f"{self.first.metric} ({evidence})."
        )

    def _format_difference(self) -> tuple[str, str]:
        """Return the absolute mean difference, and its interval and p-value, as text."""
        mean = self.difference.interval.mean
        interval = self.adjusted_interval
        sign = math.copysign(1, mean)
        bounds = sorted([sign * interval.low, sign * interval.high])
        is_error_rate = self.first.metric.endswith("error")
        difference_text, low_text, high_text = (
            f"{100 * value:.2f}" if is_error_rate else f"{value:.3g}"
            for value in (abs(mean), *bounds)
        )
        if is_error_rate:
            difference_text += " points"
        p_text = "< 0.001" if self.adjusted_p < 0.001 else f"= {self.adjusted_p:.2g}"
        interval_text = "" if low_text == "nan" else f"95% interval {low_text} to {high_text}, "
        return difference_text, f"{interval_text}adjusted p {p_text}"


def compute_comparisons(summary: Summary) -> list[Comparison]:
    """Return the Holm-adjusted comparisons of `summary`, with `CONTROL_FAMILY` first.

    Schedules are compared pairwise. Other factors are compared between consecutive levels.
    """
    comparisons: list[Comparison] = []
    for arms in summary.comparable_groups:
        tested_arms = [arm for arm in arms if arm.has_test_result]
        comparisons += _compare_schedules(tested_arms)
        comparisons += _compare_consecutive_levels(tested_arms, summary.factors)
    families = group_by(comparisons, lambda comparison: comparison.family)
    for family in families:
        adjusted_p_values = adjust_holm([comparison.difference.p_value for comparison in family])
        for comparison, adjusted_p in zip(family, adjusted_p_values, strict=True):
            comparison.adjusted_p = float(adjusted_p)
    families.sort(key=lambda family: family[0].family != CONTROL_FAMILY)
    return [comparison for family in families for comparison in family]


def format_findings(comparisons: Sequence[Comparison]) -> list[str]:
    """Return sentences on the first family, then on significant differences between schedules.

    A first family of more than `_MAX_SENTENCE_COUNT` comparisons is summarised by counts.
    """
    if not comparisons:
        return []
    has_no_test = all(math.isnan(comparison.adjusted_p) for comparison in comparisons)
    if len(comparisons) > 1 and has_no_test:
        return ["Too few seeds to compare the arms. Add seeds, as in 'seed=range(5)'."]
    first_family, *other_families = group_by(comparisons, lambda comparison: comparison.family)
    schedule_sentences = [
        comparison.sentence
        for family in other_families
        for comparison in family
        if comparison.is_significant and comparison.factor == "schedule"
    ]
    if len(first_family) <= _MAX_SENTENCE_COUNT:
        sentences = [comparison.sentence for comparison in first_family]
        return [*sentences, *schedule_sentences][:_MAX_SENTENCE_COUNT]
    family_name = first_family[0].family
    if family_name == CONTROL_FAMILY:
        by_schedule = group_by(first_family, lambda comparison: comparison.first.identity.schedule)
        return [*map(_format_control_counts, by_schedule), *schedule_sentences[:2]]
    significant = [comparison for comparison in first_family if comparison.is_significant]
    significant.sort(key=lambda comparison: comparison.adjusted_p)
    return [
        f"{len(significant)} of {len(first_family)} comparisons {family_name} are significant.",
        *(comparison.sentence for comparison in significant[: _MAX_SENTENCE_COUNT - 1]),
    ]


def _format_control_counts(comparisons: Sequence[Comparison]) -> str:
    """Return how often one schedule is significantly better and worse than the control."""
    significant = [comparison for comparison in comparisons if comparison.is_significant]
    better_count = sum(comparison.difference.interval.mean < 0 for comparison in significant)
    return (
        f"{comparisons[0].first.identity.schedule} is better than {CONTROL_SCHEDULE} at "
        f"{better_count} of {len(comparisons)} settings, and worse at "
        f"{len(significant) - better_count} (adjusted p < {ALPHA})."
    )


def _compare_schedules(arms: Sequence[Arm]) -> Iterator[Comparison]:
    for first, second in combinations(arms, 2):
        # A control has no objective and a baseline no network, so absent factors match any level.
        common_factors = first.levels.keys() & second.levels.keys()
        differing_factors = [
            factor for factor in common_factors if first.levels[factor] != second.levels[factor]
        ]
        if differing_factors != ["schedule"]:
            continue
        if CONTROL_SCHEDULE in (first.identity.schedule, second.identity.schedule):
            pair = sorted(
                (first, second), key=lambda arm: arm.identity.schedule == CONTROL_SCHEDULE
            )
            yield _compare_pair(CONTROL_FAMILY, "schedule", *pair)
        else:
            yield _compare_pair("between schedules", "schedule", first, second)


def _compare_consecutive_levels(
    arms: Sequence[Arm], factors: Sequence[str]
) -> Iterator[Comparison]:
    for factor in (key for key in factors if key != "schedule"):
        arms_with_factor = [arm for arm in arms if factor in arm.levels]
        for series in group_by(arms_with_factor, partial(Arm.format_other_levels, factor=factor)):
            for previous_arm, next_arm in pairwise(series):
                yield _compare_pair(f"along {factor}", factor, next_arm, previous_arm)


def _compare_pair(family: str, factor: str, first: Arm, second: Arm) -> Comparison:
    difference = compare_arms(
        {result.seed: result.test_metric for result in first.results},
        {result.seed: result.test_metric for result in second.results},
    )
    return Comparison(family, factor, first, second, difference)
