"""`predict`, `encode` and `score` write one keyed output row for each input row."""

import io
import shutil
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cli_helpers import run_command, train_new_run

from pretrain_lightning import PretrainedClassifier, load

HEADER = "size,colour\n"
ROWS = ["1,red\n", "9,blue\n", "2,red\n"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    generator = np.random.default_rng(0)
    table = pd.DataFrame({"size": generator.uniform(0, 10, 40), "colour": ["red", "blue"] * 20})
    table["text"] = [" ".join(generator.choice(["goal", "team", "bank"], 9)) for _ in range(40)]
    table["label"] = [2**60 + 1, 7] * 20
    with chdir(tmp_path_factory.mktemp("runs")):
        table.to_csv("table.csv", index=False)
        np.savez("arrays.npz", x=generator.normal(size=(40, 3)), y=np.arange(40) % 2 == 0)
        overrides = ["data.path=table.csv", "data.target=label", "data.folds=0"]
        return {
            "table": train_new_run("data=table", *overrides, "data.drop=text"),
            "text": train_new_run("data=text", *overrides, "backbone=none"),
            "arrays": train_new_run(
                "data=arrays", "data.path=arrays.npz", "data.target=y", "data.folds=0"
            ),
        }


def read_output(*arguments):
    result = run_command(*arguments)
    assert result.status == 0, result.err
    return pd.read_csv(io.StringIO(result.out), dtype=str, skip_blank_lines=False)


def assert_matches_clean_output(output, clean_output, data_indices, row_count):
    assert output["row"].tolist() == list(map(str, range(row_count)))
    values = output.drop(columns="row")
    assert values.drop(index=data_indices).isna().all(axis=None)
    assert clean_output.notna().all(axis=None)
    expected = clean_output.drop(columns="row").to_numpy().tolist()
    assert values.loc[data_indices].to_numpy().tolist() == expected


@pytest.mark.parametrize("command", ["predict", "encode", "score"])
@pytest.mark.parametrize("input_format", ["csv", "xlsx", "parquet", "stdin"])
def test_empty_rows_and_repeated_headers_have_missing_outputs(
    runs, command, input_format, monkeypatch
):
    Path("clean.csv").write_text(HEADER + "".join(ROWS))
    lines = [HEADER, ROWS[0], ",\n", HEADER, ROWS[1], '\ufeff"SIZE",Colour\n', "\n", ROWS[2]]
    Path("new.csv").write_text("".join(lines))
    frame = pd.read_csv("new.csv")
    frame.to_excel("new.xlsx", index=False)
    frame.to_parquet("new.parquet")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("".join(lines).encode())))
    path = "-" if input_format == "stdin" else f"new.{input_format}"
    output = read_output(command, runs["table"], path)
    clean_output = read_output(command, runs["table"], "clean.csv")
    assert_matches_clean_output(output, clean_output, [0, 3, 5], 6)


@pytest.mark.parametrize("path", ["new.csv", "new.txt"], ids=["csv", "txt"])
def test_blank_line_in_single_column_file_is_empty_row(runs, path):
    Path("clean.csv").write_text("text\ngoal team\nbank\nteam\n")
    Path(path).write_bytes(b'text\r\n\r\ngoal team\r\n \r\nbank\r\ntext\r\n""\r\nteam\r\n')
    clean_output = read_output("predict", runs["text"], "clean.csv")
    output = read_output("predict", runs["text"], path)
    assert_matches_clean_output(output, clean_output, [1, 3, 6], 7)


def test_all_nan_array_sample_has_missing_prediction(runs):
    samples = np.array([[1, 2, 0], [np.nan] * 3, [np.nan, 0, 1]])
    np.save("new.npy", samples)
    np.save("clean.npy", samples[::2])
    clean_output = read_output("predict", runs["arrays"], "clean.npy")
    output = read_output("predict", runs["arrays"], "new.npy")
    assert_matches_clean_output(output, clean_output, [0, 2], 3)


def test_empty_document_has_missing_prediction(runs):
    Path("documents").mkdir()
    Path("documents/a.txt").write_text("goal")
    Path("documents/b.txt").write_text(" \n")
    shutil.copy("documents/a.txt", "documents/c.txt")
    output = read_output("predict", runs["text"], "documents").set_index("file")
    assert output["prediction"].isna().to_dict() == {"a.txt": False, "b.txt": True, "c.txt": False}
    predictions = load(runs["text"]).predict(["goal", None, ""])["prediction"]
    assert predictions.isna().tolist() == [False, True, True]


def test_row_with_any_value_is_not_empty(runs):
    Path("new.csv").write_text("id,size,colour\n4,,\nid,3,colour\n")
    assert read_output("predict", runs["table"], "new.csv").notna().all(axis=None)


def test_suggest_skips_empty_rows(runs):
    Path("pool.csv").write_text(HEADER + ROWS[0] + ",\n" + HEADER + ROWS[1])
    assert sorted(load(runs["table"]).suggest("pool.csv", 2)) == [0, 3]


def test_estimator_predicts_for_all_nan_sample():
    inputs = np.arange(40.0).reshape(20, 2)
    classifier = PretrainedClassifier("none", hidden=[4], epochs=1).fit(inputs, np.arange(20) % 2)
    assert classifier.predict_proba([[np.nan, np.nan]]).sum() == pytest.approx(1)
