"""Semi-supervised fine-tuning with few labels, and the default settings for tables."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from cli_helpers import list_runs, read_result, run_command, run_train, train_new_run
from network_helpers import make_term_batch
from pytorch_lightning import Trainer
from sklearn.datasets import make_moons
from sklearn.metrics import log_loss

from pretrain_lightning import (
    Classification,
    FinetuneSpec,
    FinetuneStage,
    InputError,
    Network,
    PretrainedClassifier,
    PretrainedRegressor,
    Stack,
    load,
)
from pretrain_lightning.evaluation.prior import estimate_prior
from pretrain_lightning.nn.architecture import LayerSpec, build_layers
from pretrain_lightning.nn.batch_norm import BatchNormNetwork
from pretrain_lightning.semisupervised.unlabelled import VirtualAdversarial

UNIFORM_PRIOR = [1 / 3] * 3
SKEWED_PRIOR = [0.85, 0.1, 0.05]


def finetune_network(network, labelled_data, unlabelled_inputs, epochs, **settings):
    stage = FinetuneStage(
        network,
        Classification(),
        labelled_data,
        settings=FinetuneSpec(**settings),
        unlabelled=unlabelled_inputs,
    )
    Trainer(max_epochs=epochs, accelerator="cpu", barebones=True).fit(stage)


def test_unlabelled_terms_separate_two_moons_with_four_labels():
    x, y = map(torch.tensor, make_moons(600, noise=0.06, random_state=0))
    x = x.float()
    # Labels at these four points alone do not determine the curved decision boundary.
    label_points = torch.tensor([[-0.8, 0.6], [0.8, 0.6], [0.2, -0.1], [1.8, -0.1]])
    labelled_indices = torch.cdist(label_points, x).argmin(1)

    def compute_error(**term_weights):
        torch.manual_seed(0)
        network = Network(Stack.dense([2, 64, 64], "relu", "gaussian"), 2)
        labelled_data = x[labelled_indices], y[labelled_indices]
        finetune_network(
            network, labelled_data, x, 150, dropout=0, batch_norm=True, rounds=72, **term_weights
        )
        return float((network(x).argmax(1) != y).float().mean())

    assert compute_error(virtual=0.15, entropy=0.3) < 0.01 < 0.05 < compute_error()


@pytest.mark.parametrize("radius", [0.01, 10], ids=["small radius", "clipped radius"])
def test_virtual_adversarial_step_reduces_margin_by_clipped_radius(radius, noise):
    network = Network(Stack.dense([5, 4], "linear"), 2)
    x = torch.randn(100, 5)
    batch = make_term_batch(network, x, noise)
    VirtualAdversarial(radius).loss(batch)
    # A linear network's margin decreases by the step length times the norm of its weights.
    weights = network.head.weight.diff(dim=0) @ network.stack[0].weight
    margins = network(x).diff()
    margin_decrease = radius * (x - x.mean(0)).norm(dim=1).mean() * weights.norm()
    # The step is clipped so that only 15 of the 100 samples cross the decision boundary.
    margin_decrease = min(margin_decrease, margins.abs().flatten().sort().values[15])
    torch.testing.assert_close(batch.perturbed.diff(), margins - margins.sign() * margin_decrease)


@pytest.mark.parametrize("term", ["virtual", "entropy", "consistency"])
@pytest.mark.parametrize("kernel", [None, 3], ids=["dense", "convolution"])
def test_term_makes_weights_depend_on_unlabelled_samples(term, kernel):
    def train_weights(unlabelled_inputs):
        torch.manual_seed(0)
        specs = [LayerSpec(size=4, kernel=kernel, activation="relu"), LayerSpec(size=5)]
        network = Network(Stack(build_layers((1, 6, 6), "sigmoid", specs)), 2)
        labelled_data = torch.rand(8, 36), torch.arange(8) % 2
        finetune_network(network, labelled_data, unlabelled_inputs, 2, **{term: 0.3})
        # Normalised, since batch normalisation alone makes their scale depend on these samples.
        return torch.nn.functional.normalize(network.stack[0].weight.flatten(1))

    inputs, other_inputs = torch.rand(2, 32, 36)
    assert torch.equal(train_weights(inputs), train_weights(inputs))
    assert not torch.allclose(train_weights(inputs), train_weights(other_inputs), atol=1e-5)


def test_classification_term_rejects_regression():
    with pytest.raises(InputError, match="need classes"):
        PretrainedRegressor(finetune={"virtual": 0.1}).fit(np.eye(20), np.arange(20.0))


def test_batch_norm_network_matches_torch_before_and_after_folding():
    network = Network(Stack.dense([5, 7, 6], "relu"), 3)
    x = torch.randn(40, 5)
    training_copy = BatchNormNetwork(network)
    features = x
    for layer, gain, bias in zip(
        training_copy.stack, training_copy.gain, training_copy.bias, strict=True
    ):
        gain.data.normal_()
        bias.data.normal_()
        features = torch.batch_norm(
            features @ layer.weight.T, gain, bias, None, None, True, 0, 1e-5, False
        ).relu()
    training_copy.fold_into(network, x)
    for module in (training_copy, network):
        torch.testing.assert_close(module(x), training_copy.head(features), atol=1e-4, rtol=1e-4)


def test_few_labels_enable_terms_except_in_control_and_disable_epoch_selection():
    assert run_train("schedule=none,s", "data.labels=50", "finetune.epochs=4", "-m").status == 0
    control, pretrained = map(read_result, list_runs())
    assert (control["settings"]["finetune.virtual"], control["best_epoch"]) == (0, 4)
    assert pretrained["settings"]["finetune.virtual"] > 0
    assert pretrained["best_epoch"] == 4
    assert control["settings"]["finetune.rounds"] == pretrained["settings"]["finetune.rounds"] > 1


@pytest.fixture
def noisy_table():
    """Return inputs and labels, 20% of which are flipped, so that the Bayes error is 0.2."""
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(3000, 6))).add_prefix("x")
    flip_mask = rng.random(3000) < 0.2
    return x, pd.Series(np.where((x["x0"] > 0) ^ flip_mask, "a", "b"))


def test_cross_validation_trains_on_all_labels_with_accurate_interval_and_probabilities(
    noisy_table,
):
    x, y = noisy_table
    x[:600].assign(y=y[:200]).to_csv("rows.csv", index=False)
    run = train_new_run("data=table", "data.path=rows.csv", "data.target=y", "finetune.epochs=auto")
    result = read_result(run)
    predictions = load(run).predict(x[600:])
    assert (result["rows_seen"]["labelled"], load(run).metadata.members) == (200, 10)
    lower_bound, upper_bound = result["interval"]
    test_error = (predictions["prediction"] != y[600:]).mean()
    assert 0.1 < lower_bound < test_error < upper_bound < 0.4
    assert log_loss(y[600:], predictions[["probability_a", "probability_b"]]) < 0.6
    assert run_command("update", run, "rows.csv", "--epochs", 1).status == 0


def test_random_labels_are_reported_as_no_better_than_constant_baseline(noisy_table):
    x, y = noisy_table
    x[:150].assign(y=y[150:300].to_numpy()).to_csv("rows.csv", index=False)
    process = run_train("data=table", "data.path=rows.csv", "data.target=y")
    assert "not clearly better than always predicting the majority class" in process.out


def test_predict_uses_hour_of_timestamp_in_dict_row():
    times = pd.Series(pd.date_range("2024-01-01", periods=400, freq="7h"))
    x = pd.DataFrame({"when": times.astype(str)})
    y = 10.0 * times.dt.hour.between(8, 17)
    model = PretrainedRegressor(hidden=(32,), pretrain_epochs=2).fit(x, y).model_
    noon_prediction = model.predict({"when": "2024-03-03 12:00:00"})["prediction"].item()
    night_prediction = model.predict({"when": "2024-03-03 02:00:00"})["prediction"].item()
    assert noon_prediction > 7 > 3 > night_prediction


def test_onnx_matches_predict_with_time_zone_whitespace_and_column_named_outputs():
    onnxruntime = pytest.importorskip("onnxruntime")
    times = pd.Series(pd.date_range("2024-01-01", periods=200, freq="31h", tz="America/Denver"))
    x = pd.DataFrame({"when": times, "outputs": np.resize(["dark red", " dark red ", "blue"], 200)})
    model = PretrainedRegressor(hidden=(16,), pretrain_epochs=1, epochs=9).fit(x, times.dt.hour)
    model.model_.export("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    timestamps = times.map(pd.Timestamp.timestamp)
    for table in (x, x.assign(outputs="")):
        columns = {"when": timestamps.to_numpy(), "outputs": table["outputs"].to_numpy(object)}
        assert session.run(None, columns)[0][:, 0] == pytest.approx(model.predict(table), abs=1e-3)


def test_onnx_accepts_raw_columns_by_name():
    onnxruntime = pytest.importorskip("onnxruntime")
    x = pd.DataFrame({"size": [0.5, np.nan, -1.5, 2.5] * 20, "zip": ["01", "1", "007", None] * 20})
    model = PretrainedClassifier(hidden=(32,), pretrain_epochs=1).fit(x, list("abca") * 20)
    model.model_.export(Path("model.onnx"))
    columns = {"size": x["size"].to_numpy(), "zip": x["zip"].fillna("").to_numpy(object)}
    logits = onnxruntime.InferenceSession("model.onnx").run(None, columns)[0]
    probabilities = torch.tensor(logits).softmax(1).numpy()
    assert probabilities == pytest.approx(model.predict_proba(x), abs=1e-4)
    assert model.predict(x[:4]).tolist() == list("abca")


def make_noisy_images(class_prior, sample_count, seed):
    """Return 6×6 images and labels of three classes, with a Bayes error of about 0.1."""
    prototypes = np.random.default_rng(0).normal(size=(3, 6, 6))
    rng = np.random.default_rng(seed)
    class_counts = np.round(np.multiply(class_prior, sample_count)).astype(int)
    y = rng.permutation(np.repeat(range(3), class_counts))
    return (0.35 * prototypes[y] + rng.normal(size=(len(y), 6, 6))).astype("f"), y


@pytest.mark.parametrize("true_prior", [UNIFORM_PRIOR, SKEWED_PRIOR], ids=["uniform", "skewed"])
def test_estimated_prior_approaches_prior_of_unlabelled_samples(true_prior):
    x, y = make_noisy_images(UNIFORM_PRIOR, 60, 1)
    unlabelled_x, _ = make_noisy_images(true_prior, 900, 2)
    estimated_prior = estimate_prior(*map(torch.tensor, (x, y, unlabelled_x, UNIFORM_PRIOR)))
    initial_distance = np.abs(np.subtract(UNIFORM_PRIOR, true_prior)).sum()
    # 60 labels do not give an exact estimate, but remove most of the L1 distance.
    assert np.abs(estimated_prior.numpy() - true_prior).sum() <= 0.4 * initial_distance + 1e-6


def test_default_beats_control_with_skewed_unlabelled_samples():
    labelled_x, labelled_y = make_noisy_images(UNIFORM_PRIOR, 60, 1)
    unlabelled_x, _ = make_noisy_images(SKEWED_PRIOR, 600, 2)
    test_data = make_noisy_images(SKEWED_PRIOR, 2000, 3)
    x = np.vstack([labelled_x, unlabelled_x])
    y = [*labelled_y, *[None] * len(unlabelled_x)]
    control_accuracy, default_accuracy = (
        PretrainedClassifier(schedule, hidden=[32], epochs=20).fit(x, y).score(*test_data)
        for schedule in ("none", "ds")
    )
    assert default_accuracy > control_accuracy > 0.6


@pytest.mark.parametrize("interface", ["estimator", "command"])
def test_probabilities_are_calibrated_with_few_labels(interface):
    x = make_noisy_images(UNIFORM_PRIOR, 90, 1)[0]
    test_x = make_noisy_images(UNIFORM_PRIOR, 900, 2)[0]
    y = make_noisy_images(UNIFORM_PRIOR, 90, 3)[1]
    if interface == "estimator":
        model = PretrainedClassifier("none", hidden=[64], finetune={"lr": 0.03}).fit(x, y).model_
    else:
        np.savez("train.npz", x=x, y=y)
        overrides = "data=arrays", "data.path=train.npz", "data.target=y"
        overrides += "model.hidden=[64]", "finetune.epochs=80", "finetune.lr=0.03"
        model = load(train_new_run(*overrides))
    # The labels are independent of `x`, so the network can only have memorised them.
    assert (model.predict(x)["prediction"] == y).mean() > 0.7
    assert model.predict(test_x).iloc[:, 1:].max(axis=1).mean() < 0.55
