"""Cross-validation with few labels, for every network type."""

from pathlib import Path

import numpy as np
import pytest
import torch
from cli_helpers import assert_same_weights, read_result, run_command, train_new_run
from sklearn.datasets import load_digits

from pretrain_lightning import FinetuneStage, load

DIGITS = load_digits()
SAMPLE_INDICES = np.random.default_rng(0).permutation(np.flatnonzero(DIGITS.target < 3))[:300]
X = DIGITS.images[SAMPLE_INDICES].astype(np.uint8)
Y = DIGITS.target[SAMPLE_INDICES]
CONVOLUTION_OVERRIDE = "model.hidden=[{size:4,kernel:3}]"
NETWORK_OVERRIDES = {
    "dense": (),
    "convolutional": (CONVOLUTION_OVERRIDE,),
    "module": (
        "model=module",
        "model._target_=fold_test_module.net",
        "schedule=none",
        "schedule.epochs=1",
        "logger=none",
    ),
}


@pytest.fixture
def overrides():
    """Write 300 digits with 50 labels, and a custom module. Return the overrides of the data."""
    np.savez("a.npz", x=X, y=np.where(np.arange(300) < 50, Y, np.nan))
    Path("fold_test_module.py").write_text(
        "from torch.nn import *\ndef net(): return Sequential(Flatten(), Linear(64, 16), ReLU())"
    )
    data_overrides = "data=arrays", "data.path=a.npz", "data.target=y"
    return *data_overrides, "finetune.lr=0.03", "finetune.epochs=6", "trainer.accelerator=cpu"


@pytest.mark.parametrize("network_type", NETWORK_OVERRIDES)
def test_all_labels_are_used_for_training_and_evaluation(overrides, network_type):
    is_built_in = network_type != "module"
    run = train_new_run(
        *overrides, *NETWORK_OVERRIDES[network_type], use_quick_settings=is_built_in
    )
    result = read_result(run)
    model = load(run, trust=True)
    assert result["rows_judged"] == 50
    assert result["rows_seen"]["labelled"] == 50
    assert model.metadata.members == 5
    predictions = model.predict(X)
    error = np.mean(predictions["prediction"] != Y)
    assert error <= max(0.15, result["metrics"]["test_error"]) < 0.3
    if is_built_in:
        inputs = torch.tensor(X).float().view(-1, *model.stack[0].input_shape)
        exported_probabilities = model.to_sequential()(inputs).softmax(1).detach()
        np.testing.assert_allclose(exported_probabilities, predictions.iloc[:, 1:], atol=1e-4)
        assert run_command("update", run, "a.npz", "--epochs", 1).status == 0


def test_interrupted_sequential_folds_resume_to_identical_weights(overrides, monkeypatch):
    overrides = *overrides, CONVOLUTION_OVERRIDE, "data.folds=3"
    reference_run = train_new_run(*overrides, "study=reference")
    original_hook = FinetuneStage.on_train_epoch_start

    def exit_in_second_fold(stage):
        if (stage.record.name, stage.current_epoch) == ("finetune-fold2", 2):
            raise SystemExit
        original_hook(stage)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(FinetuneStage, "on_train_epoch_start", exit_in_second_fold)
        train_new_run(*overrides)
    assert_same_weights(train_new_run(*overrides), reference_run)
