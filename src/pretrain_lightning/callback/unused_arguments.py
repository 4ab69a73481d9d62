"""The warning about callback arguments that no planned stage reads."""

import warnings
from collections.abc import Sequence
from typing import Any

from pretrain_lightning.callback.config import CallbackConfig
from pretrain_lightning.callback.stage_base import CallbackStage
from pretrain_lightning.errors import format_list


def warn_about_unused_arguments(
    spec: CallbackConfig,
    stages: Sequence[CallbackStage],
    *,
    data: Any,
    input_selector: Any,
    is_streamed: bool,
) -> None:
    """Warn once, with the names of all non-default arguments that have no effect on `stages`.

    Args:
        spec: The callback's settings, as the user passed them.
        stages: The stages that will run.
        data: The callback's `data`.
        input_selector: The callback's `input`.
        is_streamed: Whether the unlabelled inputs come from a stream, which `max_batches` limits.
    """
    is_set_by_name = {
        "schedule": not spec.is_auto,
        "data": data is not None,
        "teacher": spec.teacher is not None,
        "terms": bool(spec.terms),
        "input": input_selector is not None,
        "epochs": spec.schedule.epochs != "auto",
        "order": spec.schedule.order != "layer",
        "batch_size": spec.batch_size != "auto",
        "precision": spec.precision != "auto",
        "max_batches": spec.max_batches is not None,
    }
    used_names = {name for stage in stages for name in stage.used_arguments}
    if "data" in used_names:
        if data is not None or callable(input_selector):
            used_names.add("input")
        if is_streamed:
            used_names.add("max_batches")
    unused_names = [
        f"{name}=" for name, is_set in is_set_by_name.items() if is_set and name not in used_names
    ]
    if unused_names:
        verb = "has" if len(unused_names) == 1 else "have"
        stage_names = format_list([stage.name for stage in stages])
        warnings.warn(
            f"{format_list(unused_names, len(unused_names))} {verb} no effect, since only these "
            f"stages of PretrainCallback apply to this network, loss and data: {stage_names}.",
            stacklevel=1,
        )
