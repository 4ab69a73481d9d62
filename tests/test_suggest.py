"""The active-learning loop: suggest samples, label the output file, and retrain."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from checkpoint_helpers import make_images, make_messages
from cli_helpers import get_train_error, read_result, run_command, train_new_run
from sklearn.datasets import make_blobs

from pretrain_lightning import InputError, PretrainedClassifier, Pretrainer, load
from pretrain_lightning.model import suggestions

rng = np.random.default_rng(0)
FAST_PARAMETERS = {"schedule": "none", "hidden": [16], "epochs": 30, "finetune": {"lr": 0.03}}
X = rng.normal(size=(1_500, 2))
Y = (X.sum(1) > 0).astype(float)


def make_partial_labels(labelled_indices):
    """Return `Y` with NaN at all indices other than `labelled_indices`."""
    return np.where(np.isin(np.arange(len(Y)), labelled_indices), Y, np.nan)


def run_suggest(run, pool_path, output_path, *options):
    """Run the `suggest` command, and return its output file as a table of strings."""
    result = run_command("suggest", run, pool_path, "-o", output_path, *options)
    assert result.status == 0, result.err
    return pd.read_csv(output_path, sep=None, engine="python", dtype=str, encoding="utf-8-sig")


def write_pool(pool_type, images):
    """Write a pool of 40 samples and a duplicate of the first, and return its path."""
    if pool_type == "arrays":
        np.save("pool.npy", np.array([*images, images[0]]))
        return Path("pool.npy")
    directory = Path("pool")
    directory.mkdir()
    for index, (image, text) in enumerate(zip(images, make_messages(40)["text"], strict=True)):
        stems = ["0", "0<b>"] if index == 0 else [str(index)]
        for stem in stems:
            if pool_type == "text":
                (directory / f"{stem}.txt").write_text(text)
            else:
                image.save(directory / f"{stem}.png")
    return directory


def test_unsupervised_suggestions_cover_all_clusters():
    x, cluster_ids = make_blobs([400, 300, 100, 40, 30, 20], 8, random_state=0)
    indices = Pretrainer(hidden=[16]).fit(x).suggest(x, 6)
    assert cluster_ids[indices].tolist() == list(range(6))


def test_supervised_suggestions_are_near_boundary_and_add_bias_caveat():
    classifier = PretrainedClassifier(**FAST_PARAMETERS)
    labelled_indices = list(range(40))
    classifier.fit(X, make_partial_labels(labelled_indices))
    assert not any("suggested" in note for note in classifier.notes_)
    indices = classifier.suggest(X, 40)
    assert np.median(abs(X[indices].sum(1))) < 0.3
    assert np.ptp(X[indices, 0]) > 2.5
    classifier.fit(X, make_partial_labels([*labelled_indices, *indices]))
    assert any("are harder than the unlabelled ones" in note for note in classifier.notes_)


def test_single_class_error_recommends_more_labels():
    with pytest.raises(InputError, match="Label more until a second class occurs"):
        PretrainedClassifier().fit(X, make_partial_labels(np.flatnonzero(Y)[:9]))


def test_labelled_cluster_centres_add_bias_caveat():
    indices = Pretrainer(hidden=[16]).fit(X).suggest(X, 60)
    classifier = PretrainedClassifier(**FAST_PARAMETERS).fit(X, make_partial_labels(indices))
    assert any("as suggested samples" in note for note in classifier.notes_)


@pytest.fixture(scope="module")
def fitted_classifier():
    """Return a classifier fitted on the first 90 samples, of which 60 are labelled."""
    return PretrainedClassifier(**FAST_PARAMETERS).fit(X[:90], make_partial_labels(range(60))[:90])


def test_suggest_excludes_labelled_samples_and_duplicates(fitted_classifier):
    pool = X[[*range(90)] * 3]
    with pytest.warns(UserWarning, match="Only 30 distinct samples"):
        assert sorted(fitted_classifier.suggest(pool, 50) % 90) == list(range(60, 90))


def test_suggest_rejects_fully_labelled_pool(fitted_classifier):
    with pytest.raises(InputError, match="is left to label"):
        fitted_classifier.suggest(X[:60], 5)


def test_suggestions_are_independent_of_chunk_size_and_pool_order(fitted_classifier, monkeypatch):
    monkeypatch.setattr(suggestions, "MAX_CANDIDATE_COUNT", 100)
    expected = fitted_classifier.suggest(X, 5)
    monkeypatch.setattr("pretrain_lightning.data.rows._CHUNK_VALUE_COUNT", 1_000)
    assert fitted_classifier.suggest(X, 5).tolist() == expected.tolist()
    reversed_pool = X[::-1]
    assert np.array_equal(reversed_pool[fitted_classifier.suggest(reversed_pool, 5)], X[expected])


def test_table_columns_round_trip_through_two_labelling_rounds():
    categories = rng.choice(["=SUM(A1)", "-minus", "café"], 200)
    pool = pd.DataFrame(
        {"id": range(200), "@a": X[:200, 0].round(3), "b": X[:200, 1], "kind": categories}
    )
    pool.to_csv("pool.csv", sep=";", decimal=",", index=False)
    run = train_new_run("data=table", "data.path=pool.csv")
    suggested_ids = []
    for label_files in (["first.csv"], ["first.csv", "second.csv"]):
        table = run_suggest(run, "pool.csv", label_files[-1], "-n", 30)
        assert list(table) == ["suggestion_key", "id", "'@a", "b", "kind", "label"]
        assert table["label"].isna().all()
        assert set(table["kind"]) == {"'=SUM(A1)", "'-minus", "café"}
        suggested_ids += table["id"].astype(int).tolist()
        labels = Y[suggested_ids[-30:]].astype(int)
        table.assign(label=labels).to_csv(label_files[-1], sep=";", index=False)
        run = train_new_run(
            "data=table",
            f"data.path=[{','.join(label_files)}]",
            "data.unlabelled=pool.csv",
            "data.target=label",
        )
    assert read_result(run)["rows_seen"]["labelled"] == len(set(suggested_ids)) == 60
    assert len(load(run).metadata.inputs.categories["kind"]) == 3
    assert set(load(run).suggest("pool.csv", 140)) == set(range(200)) - set(suggested_ids)
    hint = run_command("suggest", run, "pool.csv", "-o", "third.csv").err
    assert "'data.path=[first.csv,second.csv,third.csv]' data.target=label" in hint
    Path("existing.csv").write_text("user data")
    assert "is not replaced" in run_command("suggest", run, "pool.csv", "-o", "existing.csv").err


@pytest.fixture
def biased_table_overrides():
    """Write a pool, and labels only for one site near the boundary. Return their overrides."""
    pool = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "site": np.where(X[:, 0] > 1.5, "B", "A")})
    pool.to_csv("pool.csv", index=False)
    pool.assign(y=Y).query("site == 'A' and abs(a + b) < 0.2").to_csv("table.csv", index=False)
    return "data=table", "data.path=table.csv", "data.unlabelled=pool.csv", "data.target=y"


def test_column_that_varies_only_in_pool_is_retained(biased_table_overrides):
    model = load(train_new_run(*biased_table_overrides))
    assert model.metadata.inputs.categories == {"site": ["a", "b"]}


def test_baseline_result_has_bias_caveat(biased_table_overrides):
    result = read_result(train_new_run(*biased_table_overrides, "schedule=logistic"))
    assert "are harder" in result["caveats"][-1]


def test_suggest_excludes_rows_labelled_in_pool_or_update():
    table = pd.DataFrame({"a": X[:60, 0], "b": X[:60, 1], "y": Y[:60]})
    table[:20].to_csv("table.csv", index=False)
    model = load(train_new_run("data=table", "data.path=table.csv", "data.target=y"))
    pool = pd.concat([table.drop(columns="y"), table[40:50]])
    assert set(model.update(table[20:40], epochs=1).suggest(pool, 10)) == set(range(50, 60))


@pytest.mark.parametrize("pool_type", ["images", "features", "text", "arrays"])
def test_labelled_suggestion_files_supply_targets_for_pool(pool_type, vit, bert):
    images, labels = make_images(40)
    pool_path = write_pool(pool_type, images)
    backbone = {"features": vit, "text": bert}.get(pool_type, "none")
    data_name = "images" if pool_type == "features" else pool_type
    overrides = (
        f"data={data_name}",
        f"data.path={pool_path}",
        f"backbone={backbone}",
        "data.folds=2",
    )
    run = train_new_run(*overrides)
    key_column = "row" if pool_type == "arrays" else "file"
    suggested_indices = []
    for label_files in (["first.csv"], ["first.csv", "second.csv"]):
        table = run_suggest(run, pool_path, label_files[-1], "-n", 20)
        indices = table[key_column].str.extract(r"(\d+)")[0].astype(int) % 40
        table.assign(label=labels[indices]).to_csv(label_files[-1], index=False)
        suggested_indices += indices.tolist()
        run = train_new_run(*overrides, f"data.target=[{','.join(label_files)}]")
        assert read_result(run)["rows_seen"]["labelled"] == len(suggested_indices)
    assert sorted(suggested_indices) == list(range(40))
    assert load(run).metadata.target.classes == ["blue", "red"]
    if pool_type != "text":
        html = "".join(Path(f"{stem}.html").read_text() for stem in ("first", "second"))
        assert (html.count("<img"), html.count("0<b>")) == (40, 0)
    table.assign(label=labels[indices], remark="easy").to_csv("second.csv", index=False)
    run = train_new_run(*overrides, "data.target=first.csv", "data.test_path=second.csv")
    result = read_result(run)
    assert (result["rows_seen"]["labelled"], result["rows_held_out"]["test"]) == (20, 20)
    Path("unmatched.csv").write_text("file,label\nelsewhere/1.png,red\n")
    error = get_train_error(*overrides, "data.target=unmatched.csv")
    assert "matches no row, or several rows" in error
