"""Array files as inputs of a saved estimator that was fitted on a 2-D array."""

import io

import numpy as np
import pandas as pd
import pytest
from cli_helpers import run_command

from pretrain_lightning import PretrainedClassifier, load

X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("estimator") / "model"
    classifier = PretrainedClassifier("s", hidden=[4], pretrain_epochs=1, epochs=2)
    classifier.fit(X, X[:, 0] > 0).save(directory)
    return directory


@pytest.mark.parametrize("command", ["predict", "encode", "score"])
@pytest.mark.parametrize("path", ["x.npy", "x.npz", "big_endian.npy"])
def test_array_file_gives_same_output_as_in_memory_array(model_directory, command, path):
    np.save("x.npy", X)
    np.savez("x.npz", x=X)
    np.save("big_endian.npy", X.astype(">f4"))
    result = run_command(command, model_directory, path)
    assert result.status == 0, result.err
    actual = pd.read_csv(io.StringIO(result.out)).drop(columns="row")
    expected = getattr(load(model_directory), command)(X)
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        pytest.param(X[:, :2], "2 columns", id="missing_column"),
        pytest.param(X[:, :, None], "has shape (40, 3, 1)", id="three_dimensions"),
        pytest.param(X.astype(object), "can run code", id="pickled_objects"),
    ],
)
def test_predict_rejects_incompatible_array_file(model_directory, array, message):
    np.save("x.npy", array)
    result = run_command("predict", model_directory, "x.npy")
    assert result.status == 2
    assert message in result.err
