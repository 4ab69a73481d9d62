"""A table is split by a detected time or entity column, and otherwise at random."""

import numpy as np
import pandas as pd
import pytest
from cli_helpers import read_result, run_train, train_new_run

from pretrain_lightning import load
from pretrain_lightning.data.settings import read_source
from pretrain_lightning.data.splits import SplitSpec, split_source

rng = np.random.default_rng(0)
NOISE = pd.DataFrame(rng.normal(size=(400, 5)).round(3), columns=list("abcde"))
RANDOM_LABELS = rng.choice(["u", "v"], 400)
RANDOM_WALK = rng.normal(size=400).cumsum()
DATES = pd.date_range("2021-01-01", periods=400).astype(str)
ENTITY_IDS = np.arange(400) // 5
ENTITY_LABELS = RANDOM_LABELS[ENTITY_IDS]
ENTITY_FEATURES = NOISE.iloc[ENTITY_IDS].reset_index(drop=True) + 0.02 * NOISE
TRAIN_OVERRIDES = ("data=table", "data.path=table.csv", "data.target=y")


def read_frame(frame, **settings):
    frame.to_csv("table.csv", index=False)
    return read_source({"name": "table", "path": "table.csv", "target": "y"} | settings)


def find_split_note(source):
    return next((note for note in source.notes if note.startswith("Split")), None)


@pytest.mark.parametrize(
    ("frame", "time_column"),
    [
        pytest.param(
            NOISE.assign(when=DATES, y=RANDOM_WALK).sample(frac=1, random_state=0),
            "when",
            id="shuffled_rows",
        ),
        pytest.param(
            NOISE.assign(when=DATES, y=RANDOM_WALK + 100 * NOISE["a"].rank(pct=True)),
            "when",
            id="dominant_feature",
        ),
        pytest.param(
            NOISE.assign(when=DATES[ENTITY_IDS], y=ENTITY_LABELS), "when", id="repeated_dates"
        ),
        pytest.param(NOISE.assign(day=range(400), y=RANDOM_WALK), "day", id="day_counter"),
        pytest.param(NOISE.assign(day=range(400), y=RANDOM_WALK)[::-1], "day", id="descending"),
        pytest.param(
            NOISE.assign(
                week=np.arange(400) % 40, shop=np.repeat(list("pqrstuvwxy"), 40), y=RANDOM_WALK
            ),
            "week",
            id="panel_data",
        ),
    ],
)
def test_time_series_is_validated_on_later_rows_and_refitted_on_all_rows(frame, time_column):
    source = read_frame(frame)
    assert f"by {time_column}," in find_split_note(source)
    folds = split_source(source, SplitSpec(folds=10), 0).folds
    for member in folds.evaluated_members:
        train_times = source.times[folds.get_train_mask(member)]
        validation_times = source.times[folds.fold_ids == member]
        assert train_times.max() < validation_times.min()
    assert all(folds.get_train_mask(member).all() for member in folds.final_members)
    assert find_split_note(read_frame(frame, split="random")) is None


@pytest.mark.parametrize(
    "frame",
    [
        pytest.param(NOISE.assign(subject=ENTITY_IDS, y=RANDOM_LABELS), id="person_column"),
        pytest.param(
            NOISE.assign(machineId=ENTITY_IDS, when=rng.permutation(DATES), y=ENTITY_LABELS),
            id="id_column_name",
        ),
        pytest.param(
            NOISE.assign(ring=[f"N{index:03}" for index in ENTITY_IDS], y=RANDOM_WALK[ENTITY_IDS]),
            id="id_like_values",
        ),
        pytest.param(
            ENTITY_FEATURES.assign(
                tree=[f"oak {chr(97 + index // 9)}{chr(97 + index % 9)}" for index in ENTITY_IDS],
                y=ENTITY_LABELS,
            ),
            id="similar_features",
        ),
        pytest.param(
            (ENTITY_FEATURES + 0.3 * NOISE).assign(unit=ENTITY_IDS, y=ENTITY_LABELS),
            id="noisy_similar_features",
        ),
        pytest.param(
            NOISE.assign(device_id=ENTITY_IDS // 8, y=RANDOM_WALK[ENTITY_IDS // 8 * 37]),
            id="low_cardinality_id",
        ),
        pytest.param(
            NOISE.iloc[ENTITY_IDS].assign(e=NOISE["e"].to_numpy(), y=ENTITY_LABELS),
            id="near_duplicates",
        ),
        pytest.param(
            pd.DataFrame(rng.integers(0, 3, (80, 9))[ENTITY_IDS]).assign(
                z=RANDOM_WALK[::-1], y=ENTITY_LABELS
            ),
            id="discrete_near_duplicates",
        ),
    ],
)
def test_entity_is_not_split_across_folds_or_partitions(frame):
    source = read_frame(frame)
    fold_ids = split_source(source, SplitSpec(folds=10), 0).folds.fold_ids
    assert pd.Series(fold_ids).groupby(ENTITY_IDS).nunique().max() == 1
    holdout_split = split_source(source, SplitSpec(), 0)
    assert not set(ENTITY_IDS[holdout_split.test]) & set(ENTITY_IDS[holdout_split.train])


@pytest.mark.parametrize(
    "frame",
    [
        pytest.param(NOISE.assign(when=DATES, y=NOISE["a"]), id="uncorrelated_date"),
        pytest.param(NOISE.assign(born=DATES, y=RANDOM_WALK), id="birth_date"),
        pytest.param(NOISE.assign(id=range(400), y=np.sort(RANDOM_LABELS)), id="sorted_by_target"),
        pytest.param(
            NOISE.assign(when=rng.choice(DATES[:20], 400), y=np.sort(RANDOM_LABELS)),
            id="sorted_by_target_within_dates",
        ),
        pytest.param(
            NOISE.assign(type_id=ENTITY_IDS % 4, age=ENTITY_IDS, y=ENTITY_IDS % 4 + ENTITY_IDS / 9),
            id="predictive_features",
        ),
        pytest.param(NOISE.assign(shop_id=ENTITY_IDS, y=RANDOM_LABELS), id="uncorrelated_id"),
    ],
)
def test_independent_rows_are_split_at_random(frame):
    assert find_split_note(read_frame(frame)) is None


def test_caveat_states_error_scope_if_both_time_and_entity_are_detected():
    days = rng.permutation(400)
    frame = NOISE.assign(when=DATES[days], y=np.sin(days / 30) + NOISE["a"].to_numpy()[ENTITY_IDS])
    assert "within the range of when" in read_frame(frame.assign(patient=ENTITY_IDS)).caveats[0]
    assert (
        "later rows of a known shop_id" in read_frame(frame.assign(shop_id=ENTITY_IDS)).caveats[0]
    )


def test_duplicates_are_distinguished_from_chance_repetitions():
    binary_frame = pd.DataFrame(rng.integers(0, 2, (800, 9))).assign(y=np.tile(RANDOM_LABELS, 2))
    assert read_frame(binary_frame).first_duplicate_indices is None
    assert read_frame(pd.concat([binary_frame[:200]] * 2)).first_duplicate_indices is not None


def test_reported_error_is_measured_on_held_out_entities():
    ENTITY_FEATURES.assign(patient=ENTITY_IDS, y=ENTITY_LABELS).to_csv("table.csv", index=False)
    overrides = (*TRAIN_OVERRIDES, "schedule=svm")
    # The labels are random per entity, so only leakage gives an error well below 0.5.
    assert read_result(train_new_run(*overrides))["metrics"]["test_error"] > 0.35
    assert read_result(train_new_run(*overrides, "data.split=random"))["interval"][1] < 0.2


def test_time_series_model_is_trained_on_latest_rows():
    targets = np.where(np.arange(400) < 340, 0, 10) + NOISE["a"]
    NOISE.assign(when=DATES, y=targets).to_csv("table.csv")
    run_directory = train_new_run(*TRAIN_OVERRIDES, "finetune.epochs=40", "finetune.lr=0.02")
    # Earlier rows cannot predict the level shift at row 340.
    assert read_result(run_directory)["metrics"]["test_rmse"] > 4
    assert load(run_directory).predict("table.csv")["prediction"][-40:].mean() > 7


def test_biased_labelled_rows_add_caveat_to_reported_error():
    def read_partially_labelled(label_mask):
        return read_frame(NOISE.assign(y=np.where(label_mask, RANDOM_LABELS, None)))

    assert not read_partially_labelled(rng.random(400) < 0.2).caveats
    assert read_partially_labelled(NOISE["b"].abs() < 0.5).caveats
    read_partially_labelled(NOISE["a"] > 1)
    result = run_train(*TRAIN_OVERRIDES, "schedule=logistic")
    assert "unlabelled ones in a. The stated error holds only for rows like" in result.out


@pytest.mark.parametrize(
    ("label_mask", "expected_caveat_count"),
    [(NOISE["a"].to_numpy() > 0.8, 1), (np.arange(400) % 4 == 0, 0)],
    ids=["biased", "unbiased"],
)
def test_array_source_has_caveat_only_for_biased_labels(label_mask, expected_caveat_count):
    np.savez("data.npz", x=NOISE.to_numpy(), y=np.where(label_mask, RANDOM_LABELS, ""))
    source = read_source({"name": "arrays", "path": "data.npz", "target": "y"})
    assert len(source.caveats) == expected_caveat_count
