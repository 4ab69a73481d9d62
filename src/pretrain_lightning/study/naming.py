"""Naming of a report's arms after the pretraining steps that their runs executed."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from pretrain_lightning.files import fingerprint_value
from pretrain_lightning.study.runs import Result, Run

_PRETRAINING_STAGE = re.compile(r"[^/]+/step\d+-(?P<step_name>.+)")
_NO_STEPS = "no pretraining"


def rename_by_executed_steps(runs: Sequence[Run]) -> list[Run]:
    """Return `runs` with `schedule` replaced where a requested step has no stage in the result.

    A user's network may have no layer to which a step applies. The renamed results get a caveat.
    If several schedules executed the same steps, the requested name distinguishes their arms.
    """
    executed_names = {
        fingerprint_value(record.settings): _get_executed_name(record)
        for _, record in runs
        if isinstance(record, Result) and _get_skipped_steps(record)
    }
    requested_names = defaultdict(set)
    for _, record in runs:
        reported_name = executed_names.get(fingerprint_value(record.settings), record.schedule)
        requested_names[reported_name].add(record.schedule)

    renamed_runs: list[Run] = []
    for run_directory, record in runs:
        if name := executed_names.get(fingerprint_value(record.settings)):
            if len(requested_names[name]) > 1:
                name = f"{name} instead of {record.schedule}"
            changes: dict[str, Any] = {"schedule": name}
            if isinstance(record, Result):
                caveat = (
                    f"schedule={record.schedule} is reported as '{name}': "
                    f"{', '.join(_get_skipped_steps(record))} cannot apply to this network."
                )
                changes["caveats"] = [*record.caveats, caveat]
            record = record.model_copy(update=changes)
        renamed_runs.append((run_directory, record))
    return renamed_runs


def _get_executed_steps(result: Result) -> list[str]:
    matches = (_PRETRAINING_STAGE.fullmatch(stage.name) for stage in result.stages)
    return list(dict.fromkeys(match["step_name"] for match in matches if match))


def _get_executed_name(result: Result) -> str:
    return "+".join(_get_executed_steps(result)) or _NO_STEPS


def _get_skipped_steps(result: Result) -> list[str]:
    if "init_from" in result.settings:  # The parent run executed the steps.
        return []
    steps = result.settings.get("schedule.steps", [])
    step_names = dict.fromkeys(step if isinstance(step, str) else step["name"] for step in steps)
    executed_steps = _get_executed_steps(result)
    return [name for name in step_names if name not in executed_steps]
