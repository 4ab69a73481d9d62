"""`data=text` reads every free-text column, and reports the excluded columns."""

import numpy as np
import pandas as pd
import pytest

from pretrain_lightning import InputError
from pretrain_lightning.data.dialect import Dialect
from pretrain_lightning.data.features.checkpoint_spec import CheckpointSpec
from pretrain_lightning.data.settings import read_source
from pretrain_lightning.data.source import InputSpec

WORDS = ["bread", "soup", "cheese", "rice", "train", "hotel", "map", "bus"]
SETTINGS = {"name": "text", "path": "table.csv", "target": "label"}


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    columns = {
        name: [" ".join(rng.choice(WORDS, length)) for _ in range(20)]
        for name, length in (("title", 5), ("body", 12))
    }
    frame = pd.DataFrame({**columns, "stars": rng.random(20), "label": ["a", "b"] * 10})
    frame.to_csv("table.csv", index=False)
    return frame


@pytest.mark.parametrize("has_backbone", [False, True], ids=["word_counts", "backbone"])
def test_all_text_columns_are_inputs(table, has_backbone, request):
    backbone = str(request.getfixturevalue("bert")) if has_backbone else "none"
    source = read_source(SETTINGS, CheckpointSpec(backbone=backbone))
    assert any(note.startswith("Left out: stars") for note in source.notes)
    indices = np.arange(len(table))
    preprocessor = source.inputs.fit_preprocessor(indices, InputSpec())

    def encode_samples(samples):
        return np.concatenate(
            [block.inputs for block in preprocessor.read_blocks(samples, Dialect())]
        )

    np.testing.assert_allclose(
        encode_samples(table), source.inputs.make_sample_reader(preprocessor)(indices), atol=1e-2
    )
    for name in ("title", "body"):
        assert not np.allclose(
            encode_samples(table.assign(**{name: "soup"})), encode_samples(table), atol=1e-2
        )
    with pytest.raises(InputError, match="lack the column title"):
        encode_samples(table["body"].tolist())


def test_column_setting_selects_single_column(table):
    assert list(read_source({**SETTINGS, "column": "title"}).media.columns) == ["title"]


def test_column_missing_from_pool_is_excluded_with_note(table):
    table[["body"]].map(str.upper).to_csv("pool.csv", index=False)
    source = read_source({**SETTINGS, "unlabelled": "pool.csv"})
    assert list(source.media.columns) == ["body"]
    assert any(note.startswith("Left out: title") for note in source.notes)
