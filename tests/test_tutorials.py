"""Runs every code block of each tutorial: shortened, and at full length in the slow tests."""

import os
import re
import runpy
import shlex
from pathlib import Path

import pandas as pd
import pytest
from cli_helpers import ROOT, list_runs, run_command

from pretrain_lightning.data.features import checkpoint_spec

SHORTENING_REPLACEMENTS = {
    "data=unlabelled": "data=unlabelled, max_time=2",
    " train ": " train finetune.epochs=2 schedule.epochs=1 logger=none ",
    "PretrainedClassifier()": "PretrainedClassifier(pretrain_epochs=1, epochs=5)",
    "range(5)": "range(1)",
    "range(6)": "range(2)",
}


def run_shell_block(block):
    for line in block.splitlines():
        latest_run = max(list_runs(), key=os.path.getmtime, default="")
        result = run_command(*shlex.split(line.replace("RUN_DIR", str(latest_run)))[1:])
        assert result.status == 0, result.err
        print(result.err, result.out)


@pytest.fixture(params=["short", pytest.param("full", marks=pytest.mark.slow)])
def run_tutorial(request, monkeypatch):
    """Return a function that runs a tutorial page, and returns its Python namespace."""
    is_short = request.param == "short"

    def run_page(page):
        text = (ROOT / "docs/tutorials" / page).read_text("utf-8")
        namespace = {"is_short": is_short}
        if is_short and page == "photographs.md":
            monkeypatch.setattr(
                checkpoint_spec, "DEFAULT_IMAGE_BACKBONE", str(request.getfixturevalue("vit"))
            )
        for language, block in re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL):
            if is_short:
                for original, replacement in SHORTENING_REPLACEMENTS.items():
                    block = block.replace(original, replacement)
            if language == "python":
                exec(block, namespace)
            else:
                run_shell_block(block)
        return namespace

    return run_page


def test_callback_tutorial_reduces_error(run_tutorial):
    namespace = run_tutorial("callback.md")
    assert namespace["improved"] < (0.5 if namespace["is_short"] else namespace["plain"])


def test_table_tutorial_predicts_accurately(run_tutorial):
    assert run_tutorial("table.md")["accuracy"] > 0.85
    assert len(pd.read_csv("predictions.csv")) == 119


def test_image_tutorial_writes_predictions_and_suggestions(run_tutorial):
    run_tutorial("photographs.md")
    predictions = pd.read_csv("predictions.csv")
    assert (predictions["file"].str[0] == predictions["prediction"].str[0]).mean() > 0.7
    assert Path("second.html").read_text().count("<img") == 12


def test_study_tutorial_error_decreases_with_label_count(run_tutorial):
    namespace = run_tutorial("study.md")
    errors = namespace["errors"]
    assert errors.shape == (2, 3)
    assert len(namespace["runs"]) == (12 if namespace["is_short"] else 36)
    assert (errors.loc[200] < errors.loc[50]).all()


def test_generated_reference_is_up_to_date():
    for path, content in runpy.run_path(ROOT / "docs/generate.py")["render_pages"]().items():
        assert path.read_text("utf-8") == content, "Run `python docs/generate.py`."
