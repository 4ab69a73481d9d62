"""The rule for stages that run although no verdict can check them."""

from pretrain_lightning.callback.context import StageContext
from pretrain_lightning.callback.stage_base import CallbackStage


def can_run_unevaluated(stage: CallbackStage, context: StageContext) -> bool:
    """Return whether `stage` is known to be safe, or was requested by `schedule=` or `teacher=`.

    In the benchmarks of docs/results.md, only single-label classification of images, signals and
    text gained in every run. Tables and regression gained nothing or little, and other tasks are
    not measured.
    """
    if context.is_dev_run or not context.spec.is_auto or context.spec.teacher:
        return True
    is_measured = context.labelled_batches.is_single_label and not context.is_tabular
    return is_measured and not stage.requires_improvement
