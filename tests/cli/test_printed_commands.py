"""Commands that the program prints can be executed verbatim."""

import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cli_helpers import get_train_error, read_result, run_command, run_train, train_new_run
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf
from PIL import Image

from pretrain_lightning.command_line import format_command

rng = np.random.default_rng(0)


def parse_last_command(output):
    return shlex.split(output.rpartition("pretrain-lightning ")[2].splitlines()[0])


def test_override_value_round_trips_through_shell_hydra_and_interpolation():
    fragments = [*"a1. ,'\"\\[]{}()=:$*é-", "${x}", "null", "1e3", "true"]
    texts = ["".join(rng.choice(fragments, rng.integers(1, 5))) for _ in range(300)]
    parser = OverridesParser.create()
    for value in [*texts, texts[:20], None, [-1, 0.5, True], {"very bad": 10}]:
        (override,) = shlex.split(format_command(overrides={"key": value}))
        config = OmegaConf.create({"key": parser.parse_override(override).value()})
        assert OmegaConf.to_container(config, resolve=True) == {"key": value}


def test_printed_commands_complete_two_labelling_rounds(monkeypatch):
    pool = pd.DataFrame(rng.normal(size=(80, 3)).round(3), columns=["a", "b", "not used"])
    pool.to_csv("Bob's pool, v2.csv", index=False)
    outcome = run_train("data=table", 'data.path="Bob\'s pool, v2.csv"', "data.drop=['not used']")
    arguments = parse_last_command(outcome.out)
    for round_index in (1, 2):
        outcome = run_command(*arguments, "-n", 15)
        assert outcome.status == 0, outcome.err
        labels = pd.read_csv(arguments[-1])
        labels.assign(label=np.where(labels["a"] > 0, "x", "y"), b=0).to_csv(arguments[-1])
        run = train_new_run(*parse_last_command(outcome.err)[1:], "data.folds=2")
        assert read_result(run)["rows_seen"]["labelled"] == 15 * round_index
        Path("next").mkdir()
        monkeypatch.chdir("next")
        arguments = ["suggest", run, "../Bob's pool, v2.csv", "-o", "round [2].csv"]


@pytest.mark.parametrize("data_name", ["table", "images"])
def test_error_for_table_of_image_paths_prints_valid_command(data_name):
    paths = [f"my images/batch{index % 2}/{index}.png" for index in range(24)]
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 255, (4, 4), np.uint8)).save(path)
    pd.DataFrame({"image": paths, "species": list("aab") * 8}).to_csv("table.csv", index=False)
    error = get_train_error(f"data={data_name}", "data.path=table.csv", "data.target=species")
    run = train_new_run(*parse_last_command(error)[1:], "data.folds=2")
    assert read_result(run)["rows_seen"]["labelled"] == 24
