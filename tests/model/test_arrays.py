"""Arrays, images, documents and datamodules, with dense and convolutional models."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from cli_helpers import (
    assert_same_weights,
    get_train_error,
    read_result,
    run_command,
    train_new_run,
)
from PIL import Image
from pytorch_lightning import LightningDataModule
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

from pretrain_lightning import InputError, load
from pretrain_lightning.data import rows

DIGITS = load_digits()
GREY_IMAGES = (15 * DIGITS.images[:300]).astype(np.uint8)
LABELS = DIGITS.target[:300]
COLOUR_IMAGES = np.stack([GREY_IMAGES, GREY_IMAGES // 2, 255 - GREY_IMAGES], axis=-1)
PADDED_CONVNET = "model.hidden=[{size:4,kernel:3,padding:1,pool:2},{size:4,kernel:2},8]"
DATA_OVERRIDES = "data=arrays", "data.path=data.npz", "data.target=y"

# The inputs and the overrides of each architecture.
ARCHITECTURES = {
    "dense": (GREY_IMAGES.reshape(300, 64) - 100.0, ()),
    "dropconnect": (GREY_IMAGES.reshape(300, 64) - 100.0, ("finetune.dropconnect=0.3",)),
    "colour": (COLOUR_IMAGES, (PADDED_CONVNET, "finetune.shift=1", "finetune.flip=true")),
    "probabilistic_pooling": (
        GREY_IMAGES,
        ("model.hidden=[{size:4,kernel:3,pool:2,pooling:probabilistic}]",),
    ),
    "signal": (
        GREY_IMAGES.reshape(300, 2, 32) - 100.0,
        ("model.hidden=[{size:4,kernel:[5],stride:2,pool:2,pooling:mean}]",),
    ),
}


def train_on_arrays(x, *overrides, y=LABELS):
    np.savez("data.npz", x=x, y=y)
    return train_new_run(*DATA_OVERRIDES, *overrides)


def test_uint8_and_streamed_float_images_give_identical_weights(monkeypatch):
    uint8_run = train_on_arrays(GREY_IMAGES)
    monkeypatch.setattr(rows, "MEMORY_BUDGET_BYTES", 0)  # Forces streaming.
    assert_same_weights(uint8_run, train_on_arrays(GREY_IMAGES.astype(np.float64), "study=floats"))
    with pytest.raises(InputError, match="training data had the maximum 240"):
        load(uint8_run).predict(GREY_IMAGES / 255)


def test_one_dimensional_array_has_one_feature_per_sample():
    x = np.linspace(-3, 3, 200, dtype=np.float16)
    model = load(train_on_arrays(x, "finetune.epochs=60", y=x > 0))
    assert model.predict(np.array([-2, 2]))["prediction"].tolist() == [0, 1]


def test_train_rejects_pickled_arrays():
    np.save("objects.npy", np.array([{}], object))
    assert "can run code" in get_train_error("data=arrays", "data.path=objects.npy")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_to_sequential_matches_predict(architecture):
    x, overrides = ARCHITECTURES[architecture]
    model = load(train_on_arrays(x, *overrides))
    inputs = torch.tensor(x).float()
    if architecture == "colour":
        inputs = inputs.movedim(-1, 1)
    else:
        inputs = inputs.view(-1, *model.stack[0].input_shape)
    expected = model.predict(x).filter(like="probability").to_numpy()
    actual = model.to_sequential()(inputs).softmax(1).numpy(force=True)
    assert actual == pytest.approx(expected, abs=1e-4)
    assert len(model.encode(x, layer=1)) == len(model.score(x)) == len(x)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_generated_samples_have_input_shape(architecture):
    x, overrides = ARCHITECTURES[architecture]
    model = load(train_on_arrays(x, *overrides, "finetune.epochs=0"))
    assert model.sample(3, steps=2).shape == (3, *x.shape[1:])


def test_sample_rejects_relu_units():
    result = run_command("sample", train_new_run(), "-o", "grid.png")
    assert "model.activation=sigmoid" in result.err


def test_train_predict_and_update_accept_npz_file():
    run = train_on_arrays(GREY_IMAGES)
    assert len(load(run).predict("data.npz")) == 300
    result = run_command("update", run, "data.npz", "-o", "updated")
    assert "300 samples, 300 of them labelled" in result.out
    assert "was updated" in get_train_error(*DATA_OVERRIDES, "init_from=updated")
    error = get_train_error(*DATA_OVERRIDES, f"init_from={run}", "schedule=none")
    assert "determines the schedule" in error


@pytest.mark.parametrize(
    "architecture",
    [
        name if name == "colour" else pytest.param(name, marks=pytest.mark.slow)
        for name in ARCHITECTURES
    ],
)
def test_onnx_export_matches_exported_state_dict(architecture):
    onnxruntime = pytest.importorskip("onnxruntime")
    train_inputs, overrides = ARCHITECTURES[architecture]
    run = train_on_arrays(train_inputs, *overrides)
    for path in ("model.onnx", "model.pt"):
        assert run_command("export", run, "-o", path).status == 0
    sequential = load(run).to_sequential()
    x = 100 * torch.rand(3, *load(run).stack[0].input_shape)
    sequential.load_state_dict(torch.load("model.pt", weights_only=True))
    (actual,) = onnxruntime.InferenceSession("model.onnx").run(None, {"inputs": x.numpy()})
    assert actual == pytest.approx(sequential(x).numpy(force=True), abs=1e-3)


def test_image_directory_supports_mixed_sizes_and_modes():
    binary_mask = LABELS < 2
    samples = zip(GREY_IMAGES[binary_mask], LABELS[binary_mask], strict=True)
    for index, (pixels, label) in enumerate(samples):
        Path(f"images/d{label}").mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(pixels).resize((16 + index % 3, 16))
        image.convert(["L", "RGBA", "P"][index % 3]).save(f"images/d{label}/{index}.png")
    run = train_new_run(
        "data=images",
        "data.path=images",
        PADDED_CONVNET,
        "model.activation=tanh",
        "finetune.epochs=40",
        "batch_size=16",
    )
    assert run_command("predict", run, "images", "-o", "out.csv").status == 0
    output = pd.read_csv("out.csv")
    assert (output["file"].str[:2] == output["prediction"]).mean() > 0.9
    assert run_command("sample", run, "-n", 4, "--steps", 3, "-o", "grid.png").status == 0
    assert Image.open("grid.png").size == (2 * 17 + 1, 2 * 16 + 1)
    update_result = read_result(load(run).update("images", epochs=1).directory)
    assert update_result["rows_seen"]["labelled"] > read_result(run)["rows_seen"]["labelled"]
    assert update_result["metrics"] == {}  # The model was trained on all of these images.


class DigitsDataModule(LightningDataModule):
    def train_dataloader(self):
        dataset = TensorDataset(torch.tensor(GREY_IMAGES), torch.tensor(LABELS))
        return DataLoader(dataset, 32, shuffle=True)


def test_datamodule_and_arrays_give_identical_weights():
    target_override = f"data._target_={__name__}.DigitsDataModule"
    datamodule_run = train_new_run("data=module", target_override, "study=module")
    assert_same_weights(datamodule_run, train_on_arrays(GREY_IMAGES))


def test_semantic_hashing_retrieves_documents_of_query_topic():
    rng = np.random.default_rng(0)
    topics = {"sea": "wave ship sail port tide fish", "sky": "cloud wing rain star wind moon"}
    for topic, stems in topics.items():
        Path("documents", topic).mkdir(parents=True)
        # Word overlap between documents is so low that retrieval requires learned codes.
        vocabulary = [stem + suffix for stem in stems.split() for suffix in ("", *"abcdefg")]
        for index in range(100):
            text = " ".join(rng.choice(vocabulary, 8))
            Path("documents", topic, f"{index}.txt").write_text(text)
    overrides = ("schedule.epochs=20", "finetune.epochs=0", "batch_size=32")
    run = train_new_run(
        "experiment=hashing", "data.path=documents", *overrides, write_report_files=True
    )
    assert read_result(run)["retrieval"]["codes"]["precision"][3] > 0.9
    assert "as queries" in Path("outputs/s/report.html").read_text()
    matches = load(run).search("A ship on the tide, a sail", rerank=True)
    assert matches["document"].str.startswith("sea/").all()
    assert matches["similarity"].is_monotonic_decreasing
    assert run_command("search", run, "moon star rain", "-n", 3).out.count("sky/") == 3
    assert "none of the model's" in run_command("search", run, "zebra").err
    assert len(load(run).encode(["wave", ""])) == 2
