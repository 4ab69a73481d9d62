"""An output file overwrites only generated content that has not been modified."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cli_helpers import run_command, run_train, train_new_run

from pretrain_lightning import InputError, load
from pretrain_lightning.files import fingerprint_file
from pretrain_lightning.outputs import open_output, write_output
from pretrain_lightning.study.overwrite_guard import ReportDirectory

TABLE_OVERRIDES = ("data=table", "data.path=train.csv", "data.target=y")


@pytest.fixture
def run_directory():
    x = np.random.default_rng(0).normal(size=120)
    pd.DataFrame({"x": x[:60], "y": x[:60] > 0}).to_csv("train.csv", index=False)
    pd.DataFrame({"x": x[60:]}).to_csv("pool.csv", index=False)
    return train_new_run(*TABLE_OVERRIDES)


def test_each_command_replaces_only_unmodified_output(run_directory):
    for name, arguments, suffix in [
        ("predict", ["pool.csv"], "csv"),
        ("encode", ["pool.csv"], "csv"),
        ("score", ["pool.csv"], "csv"),
        ("suggest", ["pool.csv", "-n", 5], "csv"),
        ("export", [], "pt"),
        ("export", [], "safetensors"),
    ]:
        output_path = Path(f"{name}.{suffix}")
        arguments = [name, run_directory, *arguments, "-o", output_path]
        output_path.write_text("labels")
        assert "did not write" in run_command(*arguments).err, name
        assert output_path.read_text() == "labels"
        output_path.unlink()
        assert [run_command(*arguments).status for _ in range(2)] == [0, 0], name
        modified_content = output_path.read_bytes() + b"label"
        output_path.write_bytes(modified_content)
        assert "was modified" in run_command(*arguments).err, name
        assert output_path.read_bytes() == modified_content
    with pytest.raises(InputError, match="was modified"):
        load(run_directory).export("export.pt")


def test_train_repairs_corrupt_row_hashes(run_directory):
    path = run_directory / "labelled.safetensors"
    expected_size = path.stat().st_size
    path.write_bytes(path.read_bytes()[:100])
    assert run_train(*TABLE_OVERRIDES).status == 0
    assert path.stat().st_size == expected_size


def test_write_output_rejects_copy_of_output():
    write_output(Path("out.csv"), "first")
    shutil.copy("out.csv", "backup.csv")
    with pytest.raises(InputError, match="did not write"):
        write_output(Path("backup.csv"), "second")


def test_open_output_rejects_file_modified_during_write():
    path = Path("out.csv")
    write_output(path, "first")
    with pytest.raises(InputError, match="was modified"), open_output(path) as file:
        file.write(b"second")
        path.write_text("labels")
    assert path.read_text() == "labels"


def test_output_stays_replaceable_after_failed_write():
    path = Path("out.csv")
    write_output(path, "first")
    with pytest.raises(ZeroDivisionError), open_output(path):
        raise ZeroDivisionError
    write_output(path, "second")
    assert path.read_text() == "second"


def test_report_replaces_only_files_in_format_3_record():
    Path("summary.csv").write_text("old")
    Path("runs.csv").write_text("modified")
    Path(".written").write_text(fingerprint_file(Path("summary.csv")))
    for content in ("new", "newer"):
        ReportDirectory(Path()).write_files({"summary.csv": content})
    with pytest.raises(InputError, match=r"runs\.csv"):
        ReportDirectory(Path()).write_files({"summary.csv": "newest", "runs.csv": "new"})
    assert Path("summary.csv").read_text() == "newer"
