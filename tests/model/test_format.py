"""Backward compatibility with the stored run of every format version."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cli_helpers import read_result, run_command

from pretrain_lightning import load
from pretrain_lightning.study.runs import RunDirectory

STORED_RUNS = sorted(Path(__file__).parent.glob("format*"))
INPUTS = pd.DataFrame({"size": [-2.0, 2.0, 0.1, 300], "colour": ["red", "blue", None, "red"]})

pytestmark = [
    pytest.mark.parametrize("run", STORED_RUNS, ids=lambda path: path.name),
    pytest.mark.filterwarnings("ignore"),
]


def test_stored_run_reproduces_predictions_and_scores(run):
    model = load(run)
    actual = pd.concat([model.predict(INPUTS), model.score(INPUTS)], axis=1)
    expected = pd.read_csv(run / "answers.csv")
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=1e-4)


def test_stored_result_round_trips(run):
    result = RunDirectory(run).read_result()
    assert result.model_dump(mode="json", exclude_unset=True) == read_result(run)


def test_stored_run_can_be_updated(run):
    model = load(run)
    table = pd.DataFrame({"size": np.linspace(-2, 2, 40), "colour": "red"})
    inverted_labels = np.where(table["size"] > 0, "small", "large")
    updated_model = model.update(table, inverted_labels, output="updated", epochs=200)
    assert not updated_model.predict(table).equals(model.predict(table))


def test_stored_run_can_be_exported(run):
    assert run_command("export", run, "-o", "model.pt").status == 0
