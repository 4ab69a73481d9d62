"""Label formats that annotation tools, databases and localised spreadsheets export."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pretrain_lightning import InputError
from pretrain_lightning.data.settings import read_source


def write_table(path, labels, offset=0):
    table = pd.DataFrame({"x": np.sqrt(range(6 * len(labels))) + offset, "y": labels * 6})
    table.to_csv(path, index=False)
    return Path(path)


def read_targets(path):
    return read_source({"name": "table", "path": path, "target": "y"}).targets


@pytest.mark.parametrize(
    "labels",
    [["a", '{"choices": ["a", "b"]}', "b"], ["{a}", "{a,b}", "{b}"], ["[a]", "[a, b]", "[b]"]],
    ids=["label_studio", "postgresql", "java"],
)
def test_unquoted_lists_are_multilabel(labels):
    targets = read_targets(write_table("t.csv", labels))
    assert targets.labels == ["a", "b"]
    assert targets.values[:3].tolist() == [[1, 0], [1, 1], [0, 1]]


@pytest.mark.parametrize(
    "labels",
    [["[a]", "[b]"], ["[low, mid]", "[mid, top]"], ["FALSCH", "WAHR"]],
    ids=["bracketed_names", "bracketed_ranges", "german_booleans"],
)
def test_class_names_are_not_parsed_as_lists(labels):
    assert read_targets(write_table("t.csv", labels)).classes == labels


def test_booleans_of_two_locales_are_rejected():
    paths = [write_table("de.csv", ["WAHR", "FALSCH"]), write_table("en.csv", ["TRUE", "FALSE"], 9)]
    with pytest.raises(InputError, match="Write them identically"):
        read_targets(paths)
