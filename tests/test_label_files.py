"""Label files: keys, notations, conflicts, and labels that would be ignored."""

import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cli_helpers import train_new_run
from PIL import Image

from pretrain_lightning import InputError, load
from pretrain_lightning.data.settings import read_source
from pretrain_lightning.data.source import Partition, hash_feature_blocks
from pretrain_lightning.data.table.cells import Cells
from pretrain_lightning.data.table.row_keys import KEY_COLUMN, format_keys, hash_rows

rng = np.random.default_rng(0)
POOL = pd.DataFrame(
    {
        "mass": rng.uniform(1, 9, 120).round(3),
        "zip": rng.choice(["01234", "00501", "94110"], 120),
        "day": pd.date_range("2024-01-01", periods=120).strftime("%d/%m/%Y"),
        "site": rng.choice(["north", "south"], 120),
    }
)
LABELLED_POOL = POOL.assign(label=np.where(POOL["mass"] > 5, "high", "low"))
DATES = pd.to_datetime(POOL["day"], dayfirst=True)
KEYED_POOL = LABELLED_POOL.assign(
    **{KEY_COLUMN: format_keys(hash_rows(Cells.from_frame(POOL), POOL))}
)


@pytest.fixture(autouse=True)
def write_pool(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    POOL.to_csv("pool.csv", index=False)


def read_tables(*frames, **settings):
    """Save each frame, or pair of a frame and `to_csv` options, and read all as `data.path`."""
    paths = [f"{index}.csv" for index in range(len(frames))]
    for path, frame in zip(paths, frames, strict=True):
        frame, options = frame if isinstance(frame, tuple) else (frame, {})
        frame.to_csv(path, index=False, **options)
    defaults = {"name": "table", "path": paths, "unlabelled": "pool.csv", "target": "label"}
    return read_source(defaults | {"split": "random"} | settings)


def assert_pool_rows(source, indices):
    """Assert that the labelled rows of `source` equal `LABELLED_POOL` at `indices`."""
    table = source.inputs
    labelled_indices = np.flatnonzero(source.label_mask)
    assert sorted(table.columns) == sorted(POOL)
    columns = {name: values[labelled_indices] for name, values in table.to_float_columns().items()}
    expected = LABELLED_POOL.iloc[list(indices)]
    assert columns["mass"].tolist() == expected["mass"].tolist()
    assert pd.to_datetime(columns["day"], unit="s").tolist() == DATES[expected.index].tolist()
    for name in ("zip", "site"):
        categories = [table.categories[name][int(code)] for code in columns[name]]
        assert categories == expected[name].tolist()
    labels = [source.targets.classes[code] for code in source.targets.values[labelled_indices]]
    assert labels == expected["label"].tolist()


def test_row_hash_is_stable_across_releases_and_notations():
    original = pd.DataFrame({"a": [1.5], "b": ["Café"], "c": [7]})
    reformatted = pd.DataFrame({"C": ["007"], "b": ["cafe\u0301"], "a": ["1.50"], "d": [None]})
    for frame in (original, reformatted):
        assert format_keys(hash_rows(Cells.from_frame(frame), frame)) == ["ke1dfdb10fd0cfc83"]


@pytest.mark.parametrize(
    "edit_frame",
    [
        lambda frame: frame.assign(mass=frame["mass"].round(), zip="1E+03", day="#####"),
        lambda frame: frame[["label", KEY_COLUMN]],
        lambda frame: frame.assign(annotator=range(len(frame)), site=None),
        lambda frame: frame.assign(**{KEY_COLUMN: frame[KEY_COLUMN].str.upper()}),
    ],
    ids=["corrupted_features", "removed_features", "annotation_column", "upper_case_keys"],
)
def test_keyed_rows_resolve_in_reordered_and_extended_pool(edit_frame):
    extended_pool = pd.concat([POOL, POOL[:30].assign(mass=0.5)]).sample(frac=1, random_state=0)
    extended_pool.iloc[:, ::-1].to_csv("pool.csv", index=False, sep=";", decimal=",")
    source = read_tables(edit_frame(KEYED_POOL[:10][::-1]), edit_frame(KEYED_POOL[5:25]))
    assert_pool_rows(source, [*range(9, -1, -1), *range(10, 25)])


def test_keys_resolve_after_pool_gains_column():
    POOL.assign(batch=1).to_csv("pool.csv", index=False)
    assert_pool_rows(read_tables(KEYED_POOL[:30].assign(mass=0)), range(30))


def test_keys_resolve_to_pool_in_data_path_without_duplicating_rows():
    partially_labelled = LABELLED_POOL.assign(label=LABELLED_POOL["label"][:20])
    source = read_tables(partially_labelled, KEYED_POOL[20:30].assign(mass=0), unlabelled=None)
    assert_pool_rows(source, range(30))
    assert len(source) == len(POOL)


def test_only_unchanged_keyed_rows_are_accepted_without_pool():
    assert_pool_rows(read_tables(KEYED_POOL[:30], unlabelled=None), range(30))
    with pytest.raises(InputError, match="row 2: its suggestion_key matches no row"):
        read_tables(KEYED_POOL[:30].assign(mass=KEYED_POOL["mass"].round()), unlabelled=None)


def test_keyed_file_without_target_setting_is_rejected():
    with pytest.raises(InputError, match=r"data\.target is not set"):
        read_tables(KEYED_POOL[:30], target=None)


@pytest.mark.parametrize(
    "dates",
    [
        (DATES - pd.Timestamp("1899-12-30")).dt.days,
        DATES.dt.strftime("%m/%d/%Y"),
        DATES.dt.strftime("%Y-%m-%d"),
        POOL["day"],
    ],
    ids=["spreadsheet_serial", "mdy", "iso_8601", "dmy"],
)
@pytest.mark.parametrize("pool_path", ["pool.csv", None], ids=["with_pool", "without_pool"])
def test_unkeyed_files_are_converted_to_common_notation(dates, pool_path):
    edited = LABELLED_POOL.assign(zip=POOL["zip"].astype(int), day=dates)
    source = read_tables(
        (edited[:20], {"sep": ";", "decimal": ","}),
        LABELLED_POOL[20:60],
        edited[60:80],
        unlabelled=pool_path,
    )
    assert_pool_rows(source, range(80))


def test_annotation_columns_are_excluded_only_if_rows_match_pool():
    exported = LABELLED_POOL[:30].assign(lead_time=rng.gamma(2, 3, 30))
    assert_pool_rows(read_tables(exported), range(30))
    with pytest.raises(InputError, match=r"'data.drop=\[lead_time\]'"):
        read_tables(exported.assign(mass=exported["mass"] + 10))


@pytest.mark.parametrize(
    "frames",
    [
        (LABELLED_POOL[:30], LABELLED_POOL[3:4].assign(label="other")),
        (LABELLED_POOL[:30], KEYED_POOL[3:4].assign(label="other", mass=0)),
        (pd.concat([KEYED_POOL[:30], KEYED_POOL[3:4].assign(label="other")]),),
    ],
    ids=["equal_content_across_files", "keyed_row_across_files", "equal_keys_in_one_file"],
)
@pytest.mark.parametrize("data_name", ["table", "text"])
def test_conflicting_labels_are_rejected(frames, data_name):
    settings = {"column": "site"} if data_name == "text" else {}
    with pytest.raises(InputError, match=r"0\.csv, row 5 and .* different labels"):
        read_tables(*frames, name=data_name, **settings)


@pytest.mark.parametrize(
    "label", ["low.", "\uff4c\uff4f\uff57"], ids=["trailing_period", "full_width"]
)
def test_near_duplicate_class_name_is_rejected(label):
    with pytest.raises(InputError, match="has the classes 'low' and"):
        read_tables(KEYED_POOL[:30], KEYED_POOL[30:31].assign(label=label))


def test_equal_rows_with_different_labels_are_valid_observations():
    survey = pd.DataFrame(rng.integers(0, 4, (400, 3)), columns=["a", "b", "label"])
    assert read_tables(survey, unlabelled=None).label_mask.sum() == 400
    assert read_tables(survey[:300], survey[300:], unlabelled=None).label_mask.sum() == 400


@pytest.mark.parametrize(
    "frame", [KEYED_POOL[30:40], LABELLED_POOL[30:40]], ids=["keyed", "unkeyed"]
)
def test_label_file_without_labels_is_rejected(frame):
    with pytest.raises(InputError, match=r"1\.csv has no label"):
        read_tables(LABELLED_POOL[:30], frame.assign(label=None))


def test_totals_row_in_second_file_is_rejected():
    totals = pd.DataFrame({"mass": [POOL["mass"][30:60].sum()]})
    with pytest.raises(InputError, match=r"1\.csv, row 32.*row of totals"):
        read_tables(LABELLED_POOL[:30], pd.concat([LABELLED_POOL[30:60], totals]))


def test_labels_in_unlabelled_table_are_rejected_unless_another_file_has_them():
    LABELLED_POOL.assign(label=LABELLED_POOL["label"][:40]).to_csv("pool.csv", index=False)
    assert_pool_rows(read_tables(LABELLED_POOL[:40]), range(40))
    with pytest.raises(InputError, match=r"has 10 labels.*'data.path=\[\"0.csv\",pool.csv\]'"):
        read_tables(LABELLED_POOL[:30])


def test_update_reads_features_of_keyed_rows_from_pool():
    LABELLED_POOL[:30].to_csv("first.csv", index=False)
    KEYED_POOL[30:50].assign(mass="###", zip=1).to_csv("second.csv", index=False, sep=";")
    LABELLED_POOL[30:50].to_csv("clean.csv", index=False)
    overrides = ["data.path=first.csv", "data.unlabelled=pool.csv", "data.target=label"]
    model = load(train_new_run("data=table", *overrides, "data.folds=2"))
    actual = model.update("second.csv", epochs=1)
    expected = model.update("clean.csv", epochs=1)
    assert len(actual.labelled_fingerprints) == 50
    assert np.array_equal(actual.labelled_fingerprints, expected.labelled_fingerprints)


def write_samples(data_name, *names):
    for name in names:
        path = Path(f"{name}.{'png' if data_name == 'images' else 'txt'}")
        path.parent.mkdir(parents=True, exist_ok=True)
        if data_name == "images":
            Image.fromarray(rng.integers(0, 255, (4, 4), np.uint8)).save(path)
        else:
            path.write_text(f"apples oranges word{rng.integers(10**9)}")


@pytest.mark.parametrize("data_name", ["images", "text"])
def test_directory_label_file_is_matched_by_path_and_validated(data_name):
    write_samples(data_name, "a/cat/1", "a/dog/2", "a/unlabelled/café", "b/cat/3")
    suffix = "png" if data_name == "images" else "txt"

    def read_labels(name, label, **settings):
        Path("labels.csv").write_text(f"file,label\n{name}.{suffix},{label}\n", "utf-8")
        return read_source({"name": data_name, "path": "a", "target": "labels.csv"} | settings)

    for name in (unicodedata.normalize("NFD", "a/unlabelled/café"), "unlabelled\\café"):
        assert read_labels(name, "dog").targets.values.tolist() == [0, 1, 1]
    with pytest.raises(InputError, match=r"a/cat/1.* and labels\.csv, row 2 .* different labels"):
        read_labels("a/cat/1", "dog")
    with pytest.raises(InputError, match=r"labels\.csv has no label"):
        read_labels("a/unlabelled/café", "")
    with pytest.raises(InputError, match=r"has 1 labels.*subdirectories cat"):
        read_labels("a/unlabelled/café", "dog", unlabelled="b")


def test_array_label_file_is_matched_by_key_and_validated():
    x = rng.normal(size=(20, 3))
    keys = format_keys(hash_feature_blocks([x[:4].astype(np.float32)], None))
    labels = pd.DataFrame(
        {KEY_COLUMN: keys, "file": "x.npy", "row": range(4), "label": list("abab")}
    )
    labels.to_csv("labels.csv", index=False)
    np.save("x.npy", x[::-1])
    settings = {"name": "arrays", "path": "x.npy", "target": "labels.csv"}
    assert read_source(settings).targets.values.tolist() == [-1] * 16 + [1, 0, 1, 0]
    labels.assign(label="a").to_csv("test.csv", index=False)
    with pytest.raises(InputError, match="different labels"):
        read_source(settings | {"test_path": "test.csv"})


def test_labels_in_unlabelled_array_are_rejected_unless_missing():
    x = rng.normal(size=(20, 3))
    np.savez("train.npz", x=x[:10], y=np.arange(10) % 2)
    np.savez("pool.npz", x=x, y=np.arange(20) % 2)
    settings = {"name": "arrays", "path": "train.npz", "unlabelled": "pool.npz", "target": "y"}
    with pytest.raises(InputError, match="has 10 labels"):
        read_source(settings)
    np.savez("pool.npz", x=x, y=np.full(20, -1))
    assert (read_source(settings).partitions == Partition.TRAIN).sum() == 20
