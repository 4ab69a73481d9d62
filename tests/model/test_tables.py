"""Training and inference on tables, through the commands and through `load`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from cli_helpers import (
    list_runs,
    read_result,
    require_dataset,
    run_command,
    run_train,
    train_new_run,
)

from pretrain_lightning import InputError, load
from pretrain_lightning.files import FORMAT_VERSION
from pretrain_lightning.model.export import get_input_dtype
from pretrain_lightning.study.replay_buffer import ReplayBuffer


def make_table(row_count=150, seed=0):
    rng = np.random.default_rng(seed)
    a = rng.uniform(-100, 100, row_count)
    colour = rng.choice(["red", "blue"], row_count)
    table = pd.DataFrame(
        {"a": a, "b": a / 50 + rng.normal(0, 0.2, row_count), "colour": colour, "same": 1}
    )
    return table.assign(kind=np.where(a > 0, "=high", "low"), price=100_000 + 30 * a)


def train_on_table(table, *overrides, **options):
    table.to_csv("table.csv", index=False)
    return train_new_run("data=table", "data.path=table.csv", "logger=none", *overrides, **options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Return a classifier's run directory, moved from where it was written."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("run"))
        directory = train_on_table(
            make_table(), "data.target=kind", "data.drop=price", use_quick_settings=False
        )
        return Path(shutil.move(directory, "moved")).resolve()


def test_predict_preserves_row_order_and_escapes_formulas(run):
    table = make_table(40, seed=1).query("abs(a) > 20")
    reformatted_table = table.iloc[:, ::-1].rename(columns=str.upper)
    reformatted_table.to_csv("new.csv", index=False, sep=";", decimal=",")
    assert run_command("predict", run, "new.csv", "-o", "out.csv").status == 0
    output = pd.read_csv("out.csv")
    assert output["prediction"].tolist() == table["kind"].replace("=high", "'=high").tolist()
    assert output.filter(like="probability").sum(axis=1).to_numpy() == pytest.approx(1)


@pytest.mark.parametrize("method_name", ["predict", "encode", "score"])
def test_output_row_is_independent_of_batch(run, method_name):
    table = make_table(700, seed=1)
    method = getattr(load(run), method_name)
    pd.testing.assert_frame_equal(
        method(table).iloc[[613]], method(table.iloc[[613]]), check_exact=True
    )


def test_predict_warns_with_count_of_unseen_categories(run):
    with pytest.warns(UserWarning, match="5 in colour"):
        load(run).predict(make_table(5).assign(colour="green"))


def test_predict_rejects_missing_column_and_preserves_existing_output(run):
    make_table(5).to_csv("new.csv", index=False)
    assert run_command("predict", run, "new.csv", "-o", "out.csv").status == 0
    previous_output = Path("out.csv").read_text()
    make_table(5).drop(columns="b").to_csv("new.csv", index=False)
    result = run_command("predict", run, "new.csv", "-o", "out.csv")
    assert (result.status, Path("out.csv").read_text()) == (2, previous_output)
    assert "lacks the column b" in result.err


def test_predict_rejects_input_as_output_path(run):
    make_table(5).to_csv("new.csv", index=False)
    assert "would overwrite" in run_command("predict", run, "new.csv", "-o", "new.csv").err


def test_injected_outliers_have_highest_scores(run):
    table = make_table(300, seed=2)
    table.loc[:9, "b"] = np.where(table["a"][:10] > 0, -5, 5)
    table.loc[10:19, ["a", "b"]] = [600, 12]  # Out of range, but consistent with the correlation.
    for _, scores in load(run).score(table).items():
        assert set(scores.nlargest(20).index) == set(range(20))


def test_rows_that_violate_only_a_correlation_have_high_scores():
    table = make_table(600)[["a", "b"]]
    model = load(train_on_table(table, "schedule.epochs=30", "model.hidden=[4]", "batch_size=32"))
    inliers = table[table["a"].abs() > 50]
    outliers = inliers.assign(b=-inliers["b"])
    exceeds_threshold = model.score(outliers) > model.score(inliers).quantile(0.9)
    assert exceeds_threshold.to_numpy().mean() > 0.95


def test_load_rejects_truncated_model_file(run):
    path = Path(shutil.copytree(run, "copy")) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="corrupt"):
        load("copy")


def test_load_rejects_newer_format(run):
    path = Path(shutil.copytree(run, "copy")) / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(b'format\\":%d' % FORMAT_VERSION, b'format\\":9'))
    with pytest.raises(InputError, match="Upgrade"):
        load("copy")


def test_update_writes_new_run_without_modifying_original(run):
    original_files = {path: path.read_bytes() for path in run.iterdir()}
    table = make_table(200, seed=3)
    table.assign(kind=table["kind"].mask(table.index < 50)).to_csv("new.csv", index=False)
    result = run_command("update", run, "new.csv", "-o", "updated", "--epochs", 5, "--keep", 30)
    assert result.status == 0
    assert {path: path.read_bytes() for path in run.iterdir()} == original_files
    original_counts = read_result(run)["rows_seen"]
    updated_counts = read_result(Path("updated"))["rows_seen"]
    assert [updated_counts[key] - original_counts[key] for key in ("all", "labelled")] == [200, 150]
    assert len(ReplayBuffer.load(Path("updated")).inputs) == 30
    # Without `keep`, an update stores no replay buffer.
    assert ReplayBuffer.load(load("updated").update(table, epochs=1).directory) is None
    model = load("updated").update(table.drop(columns="kind"))
    assert (model.predict(table)["prediction"] == table["kind"]).mean() > 0.95
    assert not model.score(table).equals(load("updated").score(table))
    with pytest.raises(InputError, match="but not medium"):
        model.update(table.assign(kind="medium"))
    assert "exists already" in run_command("update", run, "new.csv", "-o", "updated").err


def test_regression_learns_large_targets_with_missing_values():
    table = make_table(300).drop(columns="kind")
    masked_table = table.mask(np.random.default_rng(0).random(table.shape) < 0.1)
    model = load(train_on_table(masked_table, "data.target=price", use_quick_settings=False))
    assert (model.predict(table)["prediction"] - table["price"]).std() < 0.2 * table["price"].std()


def test_predict_returns_one_column_per_target():
    model = load(train_on_table(make_table(), "data.target=[price,b]"))
    assert list(model.predict(make_table(3))) == ["prediction_price", "prediction_b"]


def test_singleton_class_is_retained_in_13_row_table():
    table = make_table(13)
    table.loc[0, "kind"] = "rare"
    model = load(train_on_table(table, "data.target=kind", "batch_size=10"))
    assert "rare" in model.metadata.target.classes


def test_unsupervised_model_generates_rows_in_original_units():
    directory = train_on_table(
        make_table(600), "schedule=d", "model.hidden=[32]", use_quick_settings=False
    )
    assert run_command("sample", directory, "-n", 300, "-o", "samples.csv").status == 0
    samples = pd.read_csv("samples.csv")
    assert samples["price"].mean() == pytest.approx(100_000, abs=1500)
    assert samples["a"].corr(samples["b"]) > 0.8
    assert set(samples["colour"]) == {"red", "blue"}
    assert "not predict" in run_command("predict", directory, "table.csv").err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file_name", "overrides", "seed_count", "max_error"),
    [
        ("penguins.csv", ["data.target=species"], 10, 0.03),
        ("penguins_raw.csv", ["data.target=Species"], 1, 0.06),
        ("winequality-white.csv", ["data.target=quality", "data.task=regression"], 3, 0.72),
    ],
    ids=["penguins", "raw_penguins", "wine_regression"],
)
def test_default_settings_meet_error_bound_on_real_tables(
    file_name, overrides, seed_count, max_error
):
    path = require_dataset(f"tables/{file_name}")
    sweep = run_train(
        "data=table",
        f"data.path={path}",
        *overrides,
        f"seed=range({seed_count})",
        "-m",
        use_quick_settings=False,
    )
    assert sweep.status == 0
    results = [read_result(directory) for directory in list_runs()]
    errors = [result["metrics"][f"test_{result['metric']}"] for result in results]
    assert np.mean(errors) <= max_error


def test_update_lowers_classification_and_reconstruction_errors():
    original_model = load(train_on_table(make_table(30), "data.target=kind", "data.drop=price"))
    models = original_model, original_model.update(make_table(600, seed=4), output="updated")
    test_table = make_table(300, seed=5)
    original_error, updated_error = (
        (model.predict(test_table)["prediction"] != test_table["kind"]).mean() for model in models
    )
    assert updated_error < 0.5 * original_error
    original_loss, updated_loss = (
        model.score(test_table)["reconstruction_error"].mean() for model in models
    )
    assert updated_loss < 0.98 * original_loss


def test_file_output_rows_match_pandas_rows(run):
    Path("new.csv").write_text("a,b,colour\n90,2,red\n,,\n\n-90,-2,blue\n")
    pd.testing.assert_frame_equal(
        load(run).predict("new.csv"), load(run).predict(pd.read_csv("new.csv"))
    )
    assert list(load(run).predict("new.csv").index) == [0, 1, 2]


def test_out_of_range_inputs_warn_and_give_valid_probabilities(run):
    with pytest.warns(UserWarning, match="far outside.*2 in a"):
        predictions = load(run).predict(make_table(2).assign(a=[1e300, -9999999]))
    assert predictions.filter(like="probability").sum(axis=1).tolist() == pytest.approx([1, 1])


def test_predict_pipes_stdin_to_stdout_with_ascii_encoding(run):
    command = [sys.executable, "-m", "pretrain_lightning", "predict", run, "-", "-o", "/dev/stdout"]
    csv_bytes = make_table(5).assign(colour="żółty").to_csv(index=False).encode()
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    process = subprocess.run(command, input=csv_bytes, capture_output=True, env=environment)
    assert (process.returncode, len(process.stdout.splitlines())) == (0, 6), process.stderr


def test_sweep_succeeds_with_ascii_stdout():
    assert run_train("seed=0,1", "-m", encoding="ascii").status == 0


COLUMN_TRANSFORMS = {
    "single_outlier": lambda x: np.where(np.arange(len(x)) == 7, 999_999, x),
    "frequent_sentinel": lambda x: np.where((x < 0) & (np.arange(len(x)) % 2), -9_999_999, x),
    "fill_value": lambda x: np.where(np.arange(len(x)) % 100 == 0, np.sign(x) * 9.97e36, x),
    "heavy_tail": lambda x: np.exp(4 * x),
    "heavy_tail_in_unit_interval": lambda x: np.exp(4 * (x - x.max())),
    "timestamps": lambda x: 1.7e9 + 100 * x,
}


@pytest.mark.parametrize("transform_name", COLUMN_TRANSFORMS)
@pytest.mark.filterwarnings("ignore:Some values")
def test_extreme_values_preserve_accuracy_and_export_parity(transform_name):
    x = np.random.default_rng(0).normal(size=600)
    table = pd.DataFrame(
        {"x": COLUMN_TRANSFORMS[transform_name](x), "y": np.where(x > 0, "hi", "lo")}
    )
    model = load(
        train_on_table(
            table, "data.target=y", "schedule=s", "finetune.epochs=15", use_quick_settings=False
        )
    )
    predictions = model.predict(table)
    assert (predictions["prediction"] != table["y"]).mean() < 0.03
    inputs = torch.tensor(table[["x"]].to_numpy()).to(get_input_dtype(model.metadata))
    exported_probabilities = model.to_sequential()(inputs).softmax(1).numpy(force=True)
    assert exported_probabilities == pytest.approx(predictions.iloc[:, 1:].to_numpy(), abs=1e-3)
