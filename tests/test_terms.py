"""Tests of the loss terms against their formulas, and of the defaults that enable them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from cli_helpers import get_train_error, list_runs, read_result, run_train, train_new_run
from network_helpers import make_term_batch
from scipy import special, stats

from pretrain_lightning import Network, PretrainedClassifier, Stack, load
from pretrain_lightning.semisupervised.unlabelled import Consistency
from pretrain_lightning.transforms.base import View
from pretrain_lightning.transforms.modalities import Modality

NETWORK_SOURCE = """from torch import nn
def make_network():
    return nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(2))
"""
ARRAY_OVERRIDES = ("data=arrays", "data.path=train.npz", "data.target=y", "logger=none")


def save_spectrograms(path, sample_count, seed):
    """Save 12 × 12 spectrograms with a falling, constant or rising band at a random frequency."""
    rng = np.random.default_rng(seed)
    y = np.arange(sample_count) % 3
    coordinates = np.arange(12) - 5.5
    offsets = rng.uniform(-3, 3, (sample_count, 1, 1))
    band_centres = offsets + 0.5 * (y[:, None, None] - 1) * coordinates
    bands = 2 * np.exp(-((coordinates[:, None] - band_centres) ** 2))
    x = bands + rng.normal(0, 0.5, (sample_count, 12, 12))
    np.savez(path, x=x.astype("f"), y=y)


def test_consistency_loss_matches_softmatch_formula(noise):
    class FlipModality(Modality):
        @property
        def transform(self):
            return lambda x, rng: View(x.flip(1), x)

    network = Network(Stack.dense([5, 4], "relu"), 3)
    x = 3 * torch.randn(50, 5)
    batch = make_term_batch(network, x, noise, FlipModality([5]))
    clean_logits = network(x).detach().numpy()
    augmented_logits = network(x.flip(1)).detach().numpy()
    confidence = special.softmax(clean_logits, 1).max(1)
    gaussian = stats.norm(confidence.mean(), confidence.std() / 2)
    weights = gaussian.pdf(np.minimum(confidence, gaussian.mean())) / gaussian.pdf(gaussian.mean())
    losses = -special.log_softmax(augmented_logits, 1)[range(50), clean_logits.argmax(1)]
    expected_loss = 2 * np.mean(weights * losses)
    assert Consistency(2).loss(batch).item() == pytest.approx(expected_loss, rel=1e-3)


def test_self_training_of_user_module_outperforms_augmented_control():
    Path("spectrogram_network.py").write_text(NETWORK_SOURCE)
    save_spectrograms("train.npz", 500, seed=0)
    save_spectrograms("test.npz", 3000, seed=1)
    process = run_train(
        *ARRAY_OVERRIDES,
        "data.labels=6",
        "data.test_path=test.npz",
        "model=module",
        "model._target_=spectrogram_network.make_network",
        "schedule=none,self_training",
        "finetune.epochs=50",
        "finetune.lr=0.02",
        "-m",
        use_quick_settings=False,
    )
    assert process.status == 0
    control, self_trained = map(read_result, list_runs())
    for result, expected_consistency in ((control, 0), (self_trained, 1)):
        assert result["settings"]["finetune.augment"] is True
        assert result["settings"]["finetune.consistency"] == expected_consistency
    assert self_trained["metrics"]["test_error"] < 0.85 * control["metrics"]["test_error"]


@pytest.mark.parametrize(
    ("overrides", "expected_schedule", "expects_convolution"),
    [
        pytest.param(["data.labels=9"], "self_training", True, id="few_labels"),
        pytest.param(["data.labels=9", "schedule=ds"], "ds", True, id="explicit_schedule"),
        pytest.param(["data.labels=9", "model=mlp"], "ds", False, id="explicit_mlp"),
        pytest.param([], "ds", False, id="all_labels"),
    ],
)
def test_auto_selects_schedule_and_architecture_for_spectrograms(
    overrides, expected_schedule, expects_convolution
):
    save_spectrograms("train.npz", 120, seed=0)
    short_run = ("study=s", "finetune.epochs=1", "schedule.epochs=1")
    result = read_result(
        train_new_run(*ARRAY_OVERRIDES, *short_run, *overrides, use_quick_settings=False)
    )
    assert result["schedule"] == expected_schedule
    assert isinstance(result["settings"]["model.hidden"][0], dict) == expects_convolution


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_full_encoder_objectives_train_after_layerwise_step(precision):
    run_directory = train_new_run(
        "schedule.steps=[rbm,denoising,contrastive]",
        "schedule.epochs=[1,1,4]",
        "model.hidden=[{size:8,kernel:3},16]",
        f"precision={precision}",
    )
    *_, denoising_stage, contrastive_stage, _ = read_result(run_directory)["stages"]
    assert denoising_stage["name"] == "stack/step2-denoising"
    assert contrastive_stage["name"] == "stack/step3-contrastive"
    losses = contrastive_stage["curves"]["loss"]
    assert losses[-1] < 0.95 * losses[0]


def test_update_limits_forgetting_by_distillation_and_further_by_replay():
    rng = np.random.default_rng(0)
    y = np.arange(600) % 4
    x = (np.eye(4)[y] + rng.normal(0, 0.15, (600, 4))).astype("f").reshape(-1, 2, 2)
    PretrainedClassifier("none", hidden=[16], epochs=20).fit(x, y).save("initial")
    update_x = x[y < 2]
    original_labels = y[y < 2]

    def measure_retention(model, output_directory):
        """Update with classes 0 and 1 swapped, and return the original labels' mean probability."""
        updated = model.update(update_x, 1 - original_labels, output=output_directory, epochs=30)
        probabilities = updated.predict(update_x).iloc[:, 1:].to_numpy()
        return probabilities[range(300), original_labels].mean()

    # Distillation has the same weight as the new labels. Replayed samples add to it.
    assert measure_retention(load("initial"), "distilled") == pytest.approx(0.5, abs=0.1)
    model_with_replay = load("initial").update(x, y, output="buffered", epochs=1, keep=600)
    assert measure_retention(model_with_replay, "replayed") > 0.62


@pytest.mark.parametrize("model", ["auto", "lenet"])
def test_augmentation_is_disabled_if_position_determines_class(model):
    rng = np.random.default_rng(0)
    y = np.arange(200) % 4
    x = rng.normal(0, 0.5, (200, 16, 24))
    x[range(200), 6 + y] += 1.5
    np.savez("train.npz", x=x, y=y)
    overrides = ("data.labels=40", f"model={model}", "finetune.epochs=15", "study=s")
    result = read_result(train_new_run(*ARRAY_OVERRIDES, *overrides, use_quick_settings=False))
    assert result["settings"]["finetune.augment"] is False
    assert result["metrics"]["test_error"] == 0


def test_self_training_schedule_without_applicable_term_is_rejected():
    assert "would be the control" in get_train_error("schedule=self_training")


def test_layerwise_step_on_untied_module_warns():
    Path("gelu.py").write_text(NETWORK_SOURCE.replace("ReLU", "GELU"))
    with pytest.warns(UserWarning, match="pcd cannot apply"):
        train_new_run(
            "model=module",
            "model._target_=gelu.make_network",
            "logger=none",
            "finetune.epochs=1",
            "schedule.steps=[pcd]",
            "schedule.epochs=1",
            use_quick_settings=False,
        )


def test_swap_noise_is_accepted_for_convolutional_model():
    run_directory = train_new_run("model.hidden=[{size:4,kernel:3}]", "finetune.swap=0.1")
    assert read_result(run_directory)["settings"]["finetune.swap"] == 0.1
