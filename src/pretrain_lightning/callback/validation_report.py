"""The report in `PretrainCallback.verdict`, and its printed form."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pretrain_lightning.callback.paired_difference import PairedDifference, VerdictMetric

Conclusion = Literal[
    "helps", "helps_early", "harms", "inconclusive", "rolled_back", "not_evaluated"
]

_PHRASES = {
    "helps": "it helps",
    "helps_early": "it gains early in the fit, which may not last",
    "harms": "it harms",
    "inconclusive": "the interval includes 0, so the effect is uncertain",
}


class StageComparison(NamedTuple):
    stage_name: str
    difference: PairedDifference
    """Comparison with the last accepted stage, or else with the user's initial weights."""
    is_accepted: bool


@dataclass
class ValidationReport:
    """Effect of the callback's stages on the user's fit. `str()` gives the printed report.

    Attributes:
        metric: The compared quantity.
        source: "validation" for the fit's validation loader, or "holdout" for training labels.
        comparisons: One comparison per evaluated stage.
        overall: Comparison of all accepted stages with the fit without the callback. None if no
            stage was evaluated, or if the fit's initial weights include an unevaluated stage.
        unevaluated_stage_names: Stages that were kept without an evaluation.
        skip_reason: Reason why a stage was not evaluated, or None.
        truncated_update_count: Number of updates per simulated fit, if fewer than in the real fit.
    """

    metric: VerdictMetric
    source: Literal["validation", "holdout"]
    comparisons: list[StageComparison] = field(default_factory=list)
    overall: PairedDifference | None = None
    unevaluated_stage_names: list[str] = field(default_factory=list)
    skip_reason: str | None = None
    truncated_update_count: int | None = None

    @property
    def conclusion(self) -> Conclusion:
        """The verdict, which follows from the interval of `overall`."""
        if not (overall := self.overall):
            return "not_evaluated"
        if not any(comparison.is_accepted for comparison in self.comparisons):
            return "rolled_back"
        if overall.low <= 0 <= overall.high:
            return "inconclusive"
        if self.metric.sign * overall.low > 0:
            return "harms"
        return "helps_early" if self.truncated_update_count else "helps"

    @property
    def metrics(self) -> dict[str, float]:
        """Values for the Trainer's loggers, by metric name."""
        if not (overall := self.overall):
            return {"verdict/labels": 0}
        metrics = {
            "verdict/error_without": overall.before,
            "verdict/error_with": overall.after,
            "verdict/change_low": overall.low,
            "verdict/change_high": overall.high,
            "verdict/labels": overall.sample_count,
        }
        for comparison in self.comparisons:
            metrics[f"verdict/{comparison.stage_name}_kept"] = float(comparison.is_accepted)
        return metrics

    def __str__(self) -> str:
        lines = [self._format_heading()] if self.comparisons else []
        for stage_name, difference, is_accepted in self.comparisons:
            decision = "kept" if is_accepted else "rolled back"
            lines.append(f"  {stage_name}: {self._format_difference(difference)}, {decision}")
        lines.append(f"Verdict: {self._format_conclusion()}.")
        return "\n".join(lines)

    def _format_heading(self) -> str:
        metric = self.metric
        name = "Error" if metric.scale == "rate" else metric.name
        if metric.scale == "linear":
            name += " (lower is better)" if metric.mode == "min" else " (higher is better)"
        samples = "your validation data" if self.source == "validation" else "held-out labels"
        run_length = "a simulation"
        if self.truncated_update_count:
            run_length = f"the first {self.truncated_update_count:,} updates"
        return f"{name} on {samples}, after {run_length} of your fit:"

    def _format_conclusion(self) -> str:
        if not self.overall:
            outcome = "Your fit starts from its initial weights"
            if names := self.unevaluated_stage_names:
                outcome = f"Kept without an evaluation: {', '.join(names)}"
            if self.source == "holdout":
                outcome += ". A validation loader gives a verdict for any loss"
            return f"not evaluated, since {self.skip_reason}. {outcome}"
        if self.conclusion == "rolled_back":
            return "no stage showed a gain, so your fit starts from its initial weights"
        return f"{_PHRASES[self.conclusion]}: {self._format_difference(self.overall)}"

    def _format_difference(self, difference: PairedDifference) -> str:
        if self.metric.scale == "rate":
            values = f"{difference.before:.1%} to {difference.after:.1%}"
            interval = f"{100 * difference.low:+.1f} to {100 * difference.high:+.1f} points"
        else:
            values = f"{difference.before:.4g} to {difference.after:.4g}"
            interval = f"{difference.low:+.3g} to {difference.high:+.3g}"
        return f"from {values} on {difference.sample_count:,} labels (95% interval {interval})"
