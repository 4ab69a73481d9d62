"""Arms are named after their executed steps, and wandb filters preserve study names."""

from pathlib import Path

import pytest

from pretrain_lightning.study.runs import Result, RunDirectory, StageResult, Unfinished
from pretrain_lightning.study.summary import Summary

STEPS_BY_SCHEDULE = {"ds": ["rbm", "dae"], "sd": ["dae", {"name": "rbm"}]}
FALLBACK_STAGES = ["layer1/step1-denoising", "stack/step3-denoising", "finetune"]


def make_run(schedule, stage_names, **settings):
    result = Result(
        schedule=schedule,
        seed=0,
        data="digits",
        settings={"schedule.steps": STEPS_BY_SCHEDULE[schedule], **settings},
        metric="error",
        metrics={},
        stages=[StageResult(name=name, seconds=0, curves={}) for name in stage_names],
        seconds=0,
        precision="float32",
        rows_seen={},
    )
    return RunDirectory(Path(schedule)), result


@pytest.mark.parametrize(
    ("stage_names", "settings", "expected"),
    [
        (FALLBACK_STAGES, {}, "denoising"),
        (["finetune"], {}, "no pretraining"),
        (["finetune"], {"init_from": "0"}, "ds"),
        (["layer1/step1-rbm", "layer1/step2-dae", "layer2/step1-denoising"], {}, "ds"),
    ],
    ids=["fallback_step", "no_step_executed", "init_from", "all_steps_executed"],
)
def test_arm_is_named_after_executed_steps(stage_names, settings, expected):
    (arm,) = Summary([make_run("ds", stage_names, **settings)]).arms
    assert arm.label == expected
    assert bool(arm.results[0].caveats) == (expected != "ds")


def test_arms_with_equal_executed_steps_get_distinct_labels():
    runs = [make_run(schedule, FALLBACK_STAGES) for schedule in STEPS_BY_SCHEDULE]
    unfinished = Unfinished(schedule="ds", seed=1, data="digits", settings=runs[0][1].settings)
    summary = Summary([(RunDirectory(Path("unfinished")), unfinished), *runs])
    expected = ["denoising instead of ds", "denoising instead of sd"]
    assert [arm.label for arm in summary.arms] == expected


def test_wandb_filter_preserves_punctuation_in_study_names():
    from wandb_workspaces.expr import expr_to_filters

    from pretrain_lightning.study.publishing import _build_group_filter

    names = ["lr=0.1", "a<b>c", 'it\'s "größe" \\ 2']
    filters = expr_to_filters(_build_group_filter(names))
    while filters.filters:
        (filters,) = filters.filters
    assert filters.value == names
