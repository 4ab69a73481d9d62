"""Backbones and teachers in the CLI, the estimators and stored models."""

import pickle
import shutil
from pathlib import Path

import checkpoint_helpers
import numpy as np
import pandas as pd
import pytest
import torch
from checkpoint_helpers import make_images, make_messages, save_images
from cli_helpers import (
    get_train_error,
    list_runs,
    read_result,
    require_dataset,
    run_command,
    run_train,
    train_new_run,
)
from sklearn.model_selection import cross_val_score

from pretrain_lightning import (
    InputError,
    PretrainedClassifier,
    PretrainedRegressor,
    Pretrainer,
    load,
)
from pretrain_lightning.data.features import backbone

pytest.importorskip("transformers")

TEXT_OVERRIDES = "data=text", "data.path=rows.csv", "data.target=topic"
TEST_TABLE = make_messages(150, seed=1)


def test_unlabelled_samples_reduce_error(bert):
    table = make_messages(600, labels=9)
    pretrained, control = (
        PretrainedClassifier(schedule, backbone=bert, hidden=[32]).fit(
            table["text"], table["topic"]
        )
        for schedule in ("auto", "none")
    )
    errors = [
        1 - model.score(TEST_TABLE["text"].tolist(), TEST_TABLE["topic"])
        for model in (pretrained, control)
    ]
    assert errors[0] < min(0.03, errors[1] / 3)
    unpickled = pickle.loads(pickle.dumps(pretrained))
    expected = pretrained.predict_proba(TEST_TABLE["text"])
    np.testing.assert_array_equal(unpickled.predict_proba(TEST_TABLE["text"]), expected)


def test_stored_model_supports_inference_update_and_backbone_relocation(bert):
    make_messages(200, labels=30).to_csv("rows.csv", index=False)
    TEST_TABLE.to_csv("new.csv", index=False)
    shutil.copytree(bert, "local")
    run = shutil.move(
        train_new_run(*TEXT_OVERRIDES, "backbone=local", "finetune.epochs=4"), "moved"
    )
    model = load(run)
    query = make_messages(8)["text"][7]
    assert read_result(Path(run))["settings"]["backbone"].startswith("local@")
    predictions = model.predict("new.csv")
    assert (predictions["prediction"] == TEST_TABLE["topic"]).mean() > 0.9
    assert model.predict([]).empty and model.score(TEST_TABLE).notna().all(axis=None)
    assert model.search(query, 1).iloc[0].tolist() == ["rows.csv, row 9", 0, 1]
    assert "cannot be decoded" in run_command("sample", run).err

    with pytest.warns(match="omits the backbone local@"):
        logits = model.to_sequential()(torch.tensor(model.encode(TEST_TABLE, 0).to_numpy()))
    np.testing.assert_allclose(logits.detach().softmax(1), predictions.iloc[:, 1:], atol=1e-5)
    updated = model.update("new.csv", output="updated", epochs=1)
    assert updated.search(TEST_TABLE["text"][3], 1)["document"][0] == "new.csv[3]"
    assert updated.search(query, 1)["document"][0] == "rows.csv, row 9"

    shutil.move("local", "elsewhere")
    shutil.rmtree("cache")
    backbone._load_encoder.cache_clear()
    assert "--backbone" in run_command("predict", run, "new.csv").err
    with pytest.raises(InputError, match="safetensors is missing, or differs"):
        load(run, backbone=checkpoint_helpers.save_tiny_bert(Path("other"), seed=1)).predict(
            TEST_TABLE
        )
    pd.testing.assert_frame_equal(
        load(run, backbone="elsewhere").predict(TEST_TABLE), predictions, atol=1e-6
    )


def test_sweep_compares_backbones_on_identical_data(bert):
    make_messages(200).to_csv("rows.csv", index=False)
    sweep = "schedule=logistic,ds", f"backbone=none,{bert}", "data.labels=30", "data.folds=0"
    outcome = run_train(*TEXT_OVERRIDES, *sweep, "-m")
    assert outcome.status == 0 and "bert@" in outcome.out
    assert len({read_result(run)["settings"]["data.content"] for run in list_runs()}) == 1
    assert len(list_runs()) == 4


def make_mixed_table(count, labels, seed):
    table = make_messages(count, seed=seed)
    table["size"] = np.random.default_rng(seed).normal(size=count)
    table["price"] = (table["size"] + 2 * (table["topic"] == "p"))[:labels]
    return table[["text", "size"]], table["price"]


@pytest.mark.parametrize("uses_backbone", [True, False], ids=["backbone", "corpus_only"])
def test_regressor_combines_text_and_numeric_columns(bert, uses_backbone):
    model = PretrainedRegressor(backbone=bert if uses_backbone else "none", hidden=[32])
    samples, prices = make_mixed_table(90, 90, seed=1)
    # The text and the numeric column each explain about half of the variance.
    assert model.fit(*make_mixed_table(300, 60, seed=0)).score(samples, prices) > 0.85
    with pytest.raises(InputError, match="lack the column text"):
        model.model_.predict(samples[["size"]])


def test_uninformative_text_column_is_dropped(bert):
    samples, _ = make_mixed_table(300, 0, seed=0)
    with pytest.warns(match="no improvement out of fold"):
        model = PretrainedClassifier(backbone=bert, hidden=[16]).fit(samples, samples["size"] > 0)
    assert model.model_.metadata.inputs.kind == "table"


def test_table_with_only_text_columns_trains(bert):
    table = make_messages(90).assign(more=make_messages(90, seed=2)["text"])
    table.to_csv("rows.csv", index=False)
    run = train_new_run("data=table", *TEXT_OVERRIDES[1:], f"backbone={bert}", "finetune.epochs=4")
    assert (load(run).predict("rows.csv")["prediction"] == table["topic"]).mean() > 0.9


def test_image_model_accepts_directories_paths_images_and_arrays(vit):
    paths = save_images("photos", 40, labels=8)
    images, classes = make_images(40)
    run = train_new_run("data=images", "data.path=photos", f"backbone={vit}", "finetune.epochs=4")
    nearest = run_command("search", run, paths[13], "-n", 1).out
    assert "photos/3.png" not in nearest
    assert "photos/13.png" in nearest
    labels = np.where(np.arange(40) < 8, classes, None)
    options = {"backbone": vit, "hidden": [16], "finetune": {"rounds": 20}}
    model = PretrainedClassifier(**options).fit(list(map(str, paths)), labels)
    for samples in (paths, images, np.array(images)):
        assert (load(run).predict(samples)["prediction"] == classes).all()
        assert (model.predict(samples) == classes).all()
    for invalid_input in (images[0], np.array(images[0]), str(paths[0]), [paths[0], None]):
        with pytest.raises(InputError):
            model.predict(invalid_input)


def test_list_inputs_train_without_backbone():
    table = make_messages(90)
    images, classes = make_images(40)
    paths = [Path(f"{index}.txt") for index in range(90)]
    for path, text in zip(paths, table["text"], strict=True):
        path.write_text(text)
    model = PretrainedClassifier(backbone="none", hidden=[16], epochs=20, pretrain_epochs=1)
    assert cross_val_score(model, list(map(str, paths)), table["topic"], cv=2).min() > 0.8
    assert model.fit(images, classes).score(*make_images(20, seed=1)) > 0.8


def test_string_input_is_not_opened_as_path(bert):
    table = make_messages(30)
    Path("note.txt").write_text(table["text"][0])
    model = Pretrainer(backbone=bert, hidden=[8]).fit(table["text"].tolist())
    name_features = model.transform(["note.txt"])
    path_features = model.transform([Path("note.txt")])
    text_features = model.transform([table["text"][0]])
    assert (path_features == text_features).all() and (name_features != text_features).any()


def test_distilled_student_reduces_error_without_checkpoint_at_inference(bert):
    table = make_messages(600, labels=9)
    teacher = shutil.copytree(bert, "teacher")
    options = {"hidden": [32], "pretrain_epochs": 2, "finetune": {"rounds": 60}}
    student, control = (
        PretrainedClassifier(**overrides, **options).fit(table["text"], table["topic"])
        for overrides in ({"teacher": teacher}, {"schedule": "none", "backbone": "none"})
    )
    student.save("student")
    shutil.rmtree(teacher)
    shutil.rmtree("cache")
    backbone._load_encoder.cache_clear()
    error = (
        load("student").predict(TEST_TABLE["text"])["prediction"] != TEST_TABLE["topic"]
    ).mean()
    assert error < min(0.05, (1 - control.score(TEST_TABLE["text"], TEST_TABLE["topic"])) / 2)


@pytest.mark.parametrize("network", ["model=auto", "model=module"], ids=["auto", "user_module"])
def test_distillation_learns_the_features_of_a_teacher(vit, network):
    save_images("photos", 60, labels=20)
    Path("student.py").write_text(
        "from torch.nn import *\n"
        "def net(): return Sequential(Conv2d(3, 4, 3), ReLU(), Conv2d(4, 4, 3), ReLU(), Flatten())"
    )
    overrides = ["model._target_=student.net"] if network == "model=module" else []
    settings = "data=images", "data.path=photos", "data.size=12", f"teacher={vit}", "logger=none"
    run = train_new_run(
        *settings,
        network,
        *overrides,
        "schedule.epochs=20",
        "finetune.epochs=1",
        use_quick_settings=False,
    )
    stage = read_result(run)["stages"][0]
    assert stage["name"] == "stack/step1-distillation"
    assert stage["curves"]["loss"][-1] < 0.6 * stage["curves"]["loss"][0]


def test_train_rejects_invalid_checkpoint_settings(bert, vit):
    make_messages(60).to_csv("rows.csv")
    save_images("photos", 40)
    image_overrides = "data=images", "data.path=photos", f"backbone={vit}"
    assert "needs a teacher" in get_train_error("schedule.steps=[distillation]")
    assert "needs a backbone or a teacher" in get_train_error("finetune.pseudo_labels=1")
    assert "dense layers" in get_train_error(*image_overrides, "model.hidden=[{size:2,kernel:3}]")
    assert "no such directory" in get_train_error(*TEXT_OVERRIDES, "backbone=./nowhere")
    assert "uses the teacher" in get_train_error(
        *TEXT_OVERRIDES[:2], f"teacher={bert}", "schedule=ds"
    )


@pytest.mark.slow
def test_default_outperforms_logistic_regression_on_reuters():
    from sklearn.linear_model import LogisticRegression

    from pretrain_lightning.nn.legacy_backbones import LegacyTextEncoder

    table = pd.read_csv(require_dataset("reuters-r8") / "r8-test-all-terms.txt", sep="\t")
    texts = table["Example"].str[:300].to_numpy(object)
    classes = table["Class"]
    model = PretrainedClassifier().fit(texts[:1_500], classes[:80].reindex(range(1_500)))
    # The baseline's penalty is fixed, so its features are too: mean-pooled, and not normalised.
    directory = model.model_.metadata.inputs.backbone.fetch_verified_directory()
    features = LegacyTextEncoder(directory, "cpu", "mean", 256)(texts)
    baseline = LogisticRegression(alpha=0.1, class_weight="balanced").fit(
        features[:80], classes[:80]
    )
    error = 1 - model.score(texts[1_500:], classes[1_500:])
    assert error < 0.9 * (1 - baseline.score(features[1_500:], classes[1_500:]))


def test_duplicate_texts_do_not_leak_across_folds():
    rng = np.random.default_rng(0)
    table = make_messages(60)
    table = pd.concat([table.assign(topic=rng.permutation(table["topic"]))] * 4)
    table.assign(size=rng.normal(size=240)).to_csv("rows.csv", index=False)
    run = train_new_run(
        "data=table", *TEXT_OVERRIDES[1:], "backbone=none", "finetune.epochs=30", "data.folds=3"
    )
    assert read_result(run)["metrics"]["test_error"] > 0.4


def test_one_label_per_class_gives_no_test_error(bert):
    make_messages(60, labels=3).to_csv("rows.csv", index=False)
    record = read_result(train_new_run(*TEXT_OVERRIDES, f"backbone={bert}"))
    assert "only one of their class" in record["caveats"][0]
    assert "test_error" not in record["metrics"]
