"""Without blending, a table uses the numeric embedding only if it lowers the validation loss."""

import numpy as np
import pandas as pd
import pytest
from cli_helpers import train_new_run

from pretrain_lightning import load


@pytest.mark.parametrize(
    "has_thresholds",
    [
        pytest.param(False, id="noisy_linear_target"),
        pytest.param(True, id="thresholded_target", marks=pytest.mark.slow),
    ],
)
def test_embedding_is_selected_only_for_thresholded_target(has_thresholds):
    rng = np.random.default_rng(0)
    inputs = rng.integers(16, size=(2_100, 6)).astype(float)
    signal = (inputs % 2).sum(1) if has_thresholds else inputs[:, 0] / 10
    table = pd.DataFrame(inputs).add_prefix("x").assign(y=signal + rng.normal(0, 0.5, len(inputs)))
    table.loc[::50, "x5"] = np.nan
    table.to_csv("table.csv", index=False)
    run = train_new_run("data=table", "data.path=table.csv", "data.target=y", "schedule=none")
    model = load(run)
    assert bool(model.metadata.inputs.embedding.columns) == has_thresholds
    assert model.metadata.inputs.embedding.gaps == [5]
    assert np.isfinite(model.predict(table)["prediction"]).all()
