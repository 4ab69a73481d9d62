"""The feature cache stores only training samples, and never returns a corrupt entry."""

import json
import shutil
import sqlite3
import warnings
from contextlib import closing
from pathlib import Path

import checkpoint_helpers
import numpy as np
import pytest
from cli_helpers import run_command, train_new_run

from pretrain_lightning import InputError, PretrainedClassifier, load
from pretrain_lightning.data.features import cache
from pretrain_lightning.data.features.backbone import Backbone
from pretrain_lightning.nn.backbones import TextEncoder

pytest.importorskip("sentence_transformers")


def find_backbone(directory, prefix=None):
    return Backbone.from_name(str(directory), "text", "", prefix)


@pytest.fixture
def encoded_texts(monkeypatch):
    texts = []
    encode = TextEncoder.__call__

    def record_and_encode(encoder, batch):
        texts.extend(batch)
        return encode(encoder, batch)

    monkeypatch.setattr(TextEncoder, "__call__", record_and_encode)
    return texts


def test_only_new_content_and_new_weights_are_encoded(bert, encoded_texts):
    original = find_backbone(bert)
    moved = find_backbone(shutil.copytree(bert, "moved"))
    encoded_texts.clear()
    original_features = original.compute_features(["aax", "abx acx", "aax"], store=True)
    moved_features = moved.compute_features(["abx\r\n acx", "adx"])
    assert encoded_texts == ["aax", "abx acx", "adx"]
    np.testing.assert_array_equal(original_features[1], moved_features[0])
    retrained = find_backbone(checkpoint_helpers.save_tiny_bert(Path("moved"), seed=1))
    assert not np.allclose(retrained.compute_features(["aax"]), original_features[0], atol=0.1)


def test_key_changes_with_pooling_and_prefix(bert):
    directory = checkpoint_helpers.save_sentence_transformer(bert, Path("modules"))
    backbones = [find_backbone(directory), find_backbone(directory, "acx ")]
    base_backbone = find_backbone(bert)
    backbones += [base_backbone.model_copy(update={"pooling": mode}) for mode in ("first", "last")]
    features = [backbone.compute_features(["aax abx"], store=True) for backbone in backbones]
    config_path = directory / "1_Pooling/config.json"
    config_path.write_text(
        json.dumps(json.loads(config_path.read_text()) | {"pooling_mode": "max"})
    )
    features.append(find_backbone(directory).compute_features(["aax abx"]))
    assert len({values.round(3).tobytes() for values in features}) == 5


def test_oldest_entries_are_evicted(bert, encoded_texts, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRY_COUNT", 2)
    backbone = find_backbone(bert)
    for text in ("aax", "abx", "acx", "abx", "aax"):
        backbone.compute_features([text], store=True)
    assert encoded_texts[-4:] == ["aax", "abx", "acx", "aax"]


def corrupt_bytes(content, rng):
    match rng.integers(4):
        case 0:
            return content[: rng.integers(len(content))]
        case 1:
            start = rng.integers(100)  # SQLite's header
            size = 1
        case 2:
            start = rng.integers(len(content))
            size = 1
        case _:
            start = rng.integers(len(content) - 500)
            size = 500
    return content[:start] + rng.bytes(size) + content[start + size :]


def test_corrupt_cache_gives_the_same_features_and_is_rebuilt():
    rng = np.random.default_rng(0)
    keys = [rng.bytes(16) for _ in range(40)]
    expected = rng.normal(size=(40, 64)).astype(np.float32)
    cache.read_or_compute("name", keys, expected.__getitem__, store=True)
    (path,) = cache.get_cache_directory().iterdir()
    content = path.read_bytes()
    for _ in range(40):
        path.write_bytes(corrupt_bytes(content, rng))
        with warnings.catch_warnings(action="ignore"):
            for _ in range(2):  # Corruption that only a write detects is rebuilt by the next call.
                actual = cache.read_or_compute("name", keys, expected.__getitem__, store=True)
                np.testing.assert_array_equal(actual, expected)
        actual = cache.read_or_compute("name", keys, lambda _: pytest.fail("miss"), store=False)
        np.testing.assert_array_equal(actual, expected)


def test_unavailable_cache_warns():
    cache.get_cache_directory().write_text("This is not a directory.")
    with pytest.warns(match="not cached"):
        features = cache.read_or_compute("name", [b"key"], lambda _: np.ones((1, 2)), store=True)
    assert features.tolist() == [[1, 1]]


def test_prefix_without_a_text_checkpoint_is_an_error():
    table = checkpoint_helpers.make_messages(12)
    with pytest.raises(InputError, match="text_prefix= needs"):
        PretrainedClassifier(backbone="none", text_prefix="a").fit(list(table.text), table.topic)


def count_entries():
    (path,) = cache.get_cache_directory().iterdir()
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("SELECT count(*) FROM rows").fetchone()[0]


def test_stored_model_preserves_prefix_and_does_not_write_cache(bert):
    checkpoint_helpers.make_messages(30).to_csv("train.csv", index=False)
    checkpoint_helpers.make_messages(12, seed=1).to_csv("new.csv", index=False)
    checkpoint_helpers.make_messages(12, labels=0, seed=2).to_csv("pool.csv", index=False)
    data = "data=text", "data.path=train.csv", "data.target=topic", "data.folds=0"
    run = train_new_run(*data, f"backbone={bert}", "text_prefix=jlx: ", "finetune.epochs=1")
    assert load(run).metadata.inputs.backbone.prefix == "jlx: "
    assert count_entries() == 31  # One entry records that the checkpoint loads.
    for name, argument in (
        ("predict", "new.csv"),
        ("encode", "new.csv"),
        ("score", "new.csv"),
        ("search", "aax abx"),
        ("update", "new.csv"),
    ):
        assert run_command(name, run, argument).status == 0, name
    load(run).suggest("pool.csv", 2)
    assert count_entries() == 31
