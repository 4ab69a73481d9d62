"""Speed benchmark cases: one workload run by this package, by baselines, and as matmuls only."""

import itertools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pandas as pd
import peers
import pytorch_lightning as pl
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pretrain_lightning import (
    Classification,
    FinetuneSpec,
    FinetuneStage,
    PretrainCallback,
    PretrainedClassifier,
    Rows,
    Stack,
    pretrain,
)
from pretrain_lightning.data.array.preprocessor import ArrayPreprocessor
from pretrain_lightning.data.scaling import Scaling
from pretrain_lightning.data.targets import TargetEncoder
from pretrain_lightning.evaluation import likelihood
from pretrain_lightning.model.model import Model
from pretrain_lightning.model.storage import ModelMetadata
from pretrain_lightning.nn.architecture import LayerSpec, build_layers
from pretrain_lightning.nn.backbones import ImageEncoder
from pretrain_lightning.nn.boltzmann import BoltzmannMachine
from pretrain_lightning.nn.matmul import linear, select_compute_dtype
from pretrain_lightning.nn.network import Network
from pretrain_lightning.nn.sampling import RandomGenerator
from pretrain_lightning.training.pipeline import Pipeline
from pretrain_lightning.training.schedule import Schedule

ACCELERATOR = "cuda" if torch.cuda.is_available() else "cpu"
IS_CUDA = ACCELERATOR == "cuda"
SGD_SETTINGS = {"optimizer": "sgd", "lr": 0.001}
EPOCHS = 3
PAPER_SIZES = [784, 1000, 1000, 1000]
_AUTOENCODER_SETTINGS = {
    "ae": {},
    "dae": {"noise": 0.25},
    "cae": {"contraction": 0.1},
    "sparse": {"sparsity": 0.05},
}

fit_baseline = partial(peers.fit_module, epochs=EPOCHS, accelerator=ACCELERATOR)
fit_learnergy = partial(peers.fit_learnergy, epochs=EPOCHS, use_gpu=IS_CUDA)


@dataclass
class Case:
    """One workload.

    Attributes:
        sample_count: Number of samples that one run processes, over all epochs.
        run_package: A function that runs the workload with this package.
        baselines: Functions that run it with other libraries, by name.
        run_matmuls: A function that runs only its matrix multiplications, as a lower bound.
    """

    sample_count: int
    run_package: Callable
    baselines: dict[str, Callable] = field(default_factory=dict)
    run_matmuls: Callable | None = None


def make_inputs(width, macs_per_sample, batch_size, mac_budget=5e9):
    """Return inputs about as sparse as MNIST, with enough samples to amortise Trainer setup."""
    if IS_CUDA:
        mac_budget *= 8
    batch_count = max(4, min(400, round(mac_budget / (macs_per_sample * batch_size))))
    x = torch.rand(batch_count * batch_size, width)
    return x * (torch.rand_like(x) < 0.25)


def make_pipeline(batch_size, precision) -> Pipeline:
    return Pipeline(
        batch_size=batch_size,
        precision=precision,
        seed=0,
        trainer={"accelerator": ACCELERATOR, "devices": 1},
    )


def run_pretraining(stack, overrides_by_step, x, batch_size, precision, epochs=EPOCHS):
    steps = [
        {"name": name, **SGD_SETTINGS, **overrides} for name, overrides in overrides_by_step.items()
    ]
    stages = Schedule(steps=steps).expand_stages(len(stack), epochs)
    make_pipeline(batch_size, precision).pretrain_stack(stack, Rows.from_tensor(x), stages)


def run_finetuning(stack, x, y, batch_size, precision, epochs=EPOCHS, validation=None, **overrides):
    pipeline = make_pipeline(batch_size, precision)
    settings = {**SGD_SETTINGS, "dropout": 0, "weight_decay": 0, **overrides}
    stage = FinetuneStage(
        Network(stack, 10),
        Classification(),
        (Rows.from_tensor(x), y),
        validation and (Rows.from_tensor(validation[0]), validation[1]),
        FinetuneSpec(**settings),
        batch_size=batch_size,
        precision=precision,
        execution=pipeline.execution,
    )
    pipeline.fit_stage(stage, epochs)


def make_matmul_workload(matmul_counts, sample_count, batch_size, precision):
    """Return a function that runs only the matrix multiplications for `sample_count` samples.

    `matmul_counts` maps (input size, output size) to the number of multiplications per step.
    """
    device = torch.device(ACCELERATOR)
    max_weight_count = max(input_size * output_size for input_size, output_size in matmul_counts)
    dtype = select_compute_dtype(precision, device, batch_size * max_weight_count)
    operands = []
    for (input_size, output_size), matmul_count in matmul_counts.items():
        x = torch.rand(batch_size, input_size).to(device, dtype)
        weight = torch.rand(output_size, input_size).to(device, dtype)
        operands.append((x, weight, matmul_count))

    def run_matmuls():
        for _ in range(sample_count // batch_size):
            for x, weight, matmul_count in operands:
                for _ in range(matmul_count):
                    linear(x, weight)

    return run_matmuls


def get_learnergy_class_name(preset, visible_units, hidden_units):
    if hidden_units == "relu":
        return "GaussianReluRBM"
    if preset == "grbm":
        return "VarianceGaussianRBM"
    return {"sigmoid": "RBM", "gaussian": "GaussianRBM"}[visible_units]


def make_rbm_case(
    visible_size=784,
    hidden_size=1000,
    batch_size=128,
    precision="auto",
    preset="rbm",
    visible_units="sigmoid",
    hidden_units="sigmoid",
):
    x = make_inputs(visible_size, visible_size * hidden_size, batch_size)
    sample_count = EPOCHS * len(x)
    class_name = get_learnergy_class_name(preset, visible_units, hidden_units)
    baselines = {
        "learnergy": lambda: fit_learnergy(
            class_name, x, batch_size, n_visible=visible_size, n_hidden=hidden_size
        )
    }
    if class_name == "RBM":
        baselines["scikit-learn"] = lambda: peers.fit_sklearn_rbm(
            x, hidden_size, batch_size, EPOCHS
        )
    stack = Stack.dense([visible_size, hidden_size], hidden_units, visible_units)
    return Case(
        sample_count,
        lambda: run_pretraining(stack, {preset: {}}, x, batch_size, precision),
        baselines,
        make_matmul_workload({(visible_size, hidden_size): 5}, sample_count, batch_size, precision),
    )


def make_autoencoder_case(
    preset="dae", visible_size=784, hidden_size=1000, batch_size=128, precision="auto"
):
    x = make_inputs(visible_size, visible_size * hidden_size, batch_size)
    sample_count = EPOCHS * len(x)
    loss_function = partial(peers.compute_autoencoder_loss, **_AUTOENCODER_SETTINGS[preset])
    stack = Stack.dense([visible_size, hidden_size])
    layer = peers.TiedLinear(visible_size, hidden_size)

    def run_baseline():
        fit_baseline(peers.BaselineModule(layer, loss_function), [x], batch_size)

    return Case(
        sample_count,
        lambda: run_pretraining(stack, {preset: {}}, x, batch_size, precision),
        {"plain Lightning": run_baseline},
        make_matmul_workload({(visible_size, hidden_size): 5}, sample_count, batch_size, precision),
    )


def make_convolution_case(preset, **pooling_settings):
    x = make_inputs(784, 32 * 49 * 22 * 22 * 3, 128).view(-1, 1, 28, 28)
    layer_spec = LayerSpec(size=32, kernel=7, **pooling_settings)
    stack = Stack(build_layers([28, 28], "sigmoid", [layer_spec]))
    if preset == "dae":
        make_module = partial(
            peers.BaselineModule, nn.Conv2d(1, 32, 7), peers.compute_conv_autoencoder_loss, lr=1e-5
        )
        baselines = {"plain Lightning": lambda: fit_baseline(make_module(), [x], 128)}
    else:
        baselines = {"learnergy": lambda: fit_learnergy("ConvRBM", x, 128, n_filters=32)}
    return Case(
        EPOCHS * len(x),
        lambda: run_pretraining(stack, {preset: {"lr": 1e-5}}, x, 128, "auto"),
        baselines,
    )


def make_dbm_case():
    x = make_inputs(784, 8_000_000, 128)
    sample_count = EPOCHS * len(x)
    stack = Stack.dense([784, 500, 1000])
    layers = nn.ModuleList([peers.TiedLinear(784, 500), peers.TiedLinear(500, 1000)])

    def run_baseline():
        loss_function = partial(peers.compute_dbm_loss, chains={})
        fit_baseline(peers.BaselineModule(layers, loss_function), [x], 128)

    return Case(
        sample_count,
        lambda: run_pretraining(stack, {"dbm": {}}, x, 128, "auto"),
        {"plain Lightning": run_baseline},
        make_matmul_workload({(784, 500): 14, (500, 1000): 33}, sample_count, 128, "auto"),
    )


def make_ais_case(chain_count=100, step_count=500):
    stack = Stack.dense([784, 500])
    layer = peers.TiedLinear(784, 500)
    annealing_path = likelihood.AnnealingPath(
        BoltzmannMachine.from_stack(stack), torch.rand(100, 784).round(), RandomGenerator(0)
    )
    sample_count = chain_count * step_count

    @torch.no_grad()
    def run_package():
        states = annealing_path.sample_base_states(chain_count)
        annealing_path.anneal(states, torch.linspace(0, 1, step_count + 1).tolist())

    return Case(
        sample_count,
        run_package,
        {"plain torch": lambda: peers.run_ais(layer, chain_count, step_count)},
        make_matmul_workload({(784, 500): 2}, sample_count, chain_count, "float32"),
    )


def make_finetuning_case(
    sizes=PAPER_SIZES, batch_size=128, precision="auto", dropout=0.0, optimizer="sgd"
):
    shapes = list(itertools.pairwise(sizes))
    macs_per_sample = sum(input_size * output_size for input_size, output_size in shapes)
    x = make_inputs(sizes[0], macs_per_sample, batch_size, mac_budget=1e10)
    y = torch.randint(10, (len(x),))
    sample_count = EPOCHS * len(x)
    stack = Stack.dense(sizes)
    network = peers.make_mlp([*sizes, 10], dropout)
    matmul_counts = {shape: 3 * shapes.count(shape) for shape in shapes}
    matmul_counts[shapes[0]] -= 1  # The first layer needs no input gradient.

    def run_package():
        run_finetuning(stack, x, y, batch_size, precision, dropout=dropout, optimizer=optimizer)

    def run_baseline():
        module = peers.BaselineModule(network, peers.compute_classifier_loss, optimizer)
        fit_baseline(module, [x, y], batch_size)

    return Case(
        sample_count,
        run_package,
        {"plain Lightning": run_baseline},
        make_matmul_workload(matmul_counts, sample_count, batch_size, precision),
    )


def make_few_labels_case(sizes, batch_size):
    x = make_inputs(sizes[0], 10 * sizes[0] * sizes[1], batch_size, mac_budget=2e10)
    y = torch.randint(10, (len(x),))
    stack = Stack.dense(sizes, "relu")
    module = peers.BaselineModule(
        peers.make_batch_norm_mlp(sizes), peers.compute_virtual_adversarial_loss
    )
    return Case(
        EPOCHS * len(x),
        lambda: run_finetuning(stack, x, y, batch_size, "auto", virtual=0.15, entropy=0.3),
        {"plain Lightning": lambda: fit_baseline(module, [x, y], batch_size)},
    )


def make_estimator_case(sample_count, width, hidden_sizes, batch_size, epochs):
    x = torch.rand(sample_count, width).numpy()
    y = torch.randint(10, (sample_count,)).numpy()
    model = PretrainedClassifier(
        "d", hidden=hidden_sizes, batch_size=batch_size, pretrain_epochs=epochs, epochs=epochs
    )
    return Case(
        sample_count * epochs,
        lambda: model.fit(x, y),
        {"scikit-learn": lambda: peers.fit_sklearn_network(x, y, hidden_sizes, batch_size, epochs)},
    )


def make_paper_case(sample_count=5_000, pretraining_epochs=2, finetuning_epochs=6):
    """Return the case for the paper's network and the `ds` schedule, on fewer samples."""
    x = torch.rand(sample_count, 784)
    y = torch.randint(10, (sample_count,))
    validation = (x[: sample_count // 5], y[: sample_count // 5])

    def run_package():
        stack = Stack.dense(PAPER_SIZES)
        run_pretraining(stack, {"rbm": {}, "dae": {}}, x, 128, "auto", pretraining_epochs)
        run_finetuning(stack, x, y, 128, "auto", finetuning_epochs, validation)

    def run_baseline():
        peers.run_paper_schedule(
            x, y, validation, pretraining_epochs, finetuning_epochs, ACCELERATOR
        )

    return Case(sample_count, run_package, {"plain Lightning": run_baseline})


def make_interface_case(interface, epochs=5):
    """Return an RBM case for `interface`: "pipeline", "callback", "tensor" or "loader"."""
    x = make_inputs(784, 784_000, 128)
    sample_count = len(x) * epochs
    loader = DataLoader(TensorDataset(x, torch.zeros(len(x), dtype=torch.long)), 128, shuffle=True)
    steps = [{"name": "rbm", **SGD_SETTINGS}]
    settings = {"epochs": epochs, "batch_size": 128}

    def run_package():
        network = peers.make_mlp([784, 1000, 10])
        if interface == "pipeline":
            run_pretraining(Stack.dense([784, 1000]), {"rbm": {}}, x, 128, "auto", epochs)
        elif interface == "callback":
            trainer = pl.Trainer(
                max_steps=1,
                callbacks=PretrainCallback(steps, **settings),
                limit_val_batches=0,
                **peers.SILENT_TRAINER_OPTIONS,
            )
            trainer.fit(peers.BaselineModule(network, peers.compute_classifier_loss), loader)
        else:
            source = x if interface == "tensor" else loader
            pretrain(network, source, steps, device=ACCELERATOR, progress=False, **settings)

    return Case(
        sample_count,
        run_package,
        {"scikit-learn": lambda: peers.fit_sklearn_rbm(x, 1000, 128, epochs)},
        make_matmul_workload({(784, 1000): 5}, sample_count, 128, "auto"),
    )


def make_inference_case(method_name):
    """Return the case for `Model.encode` or `Model.predict`."""
    x = make_inputs(784, 2_784_000, 1000, mac_budget=6e10).numpy()
    network = peers.make_mlp([*PAPER_SIZES, 10]).eval()
    metadata = ModelMetadata(
        layers=[LayerSpec(size=size) for size in PAPER_SIZES[1:]],
        inputs=ArrayPreprocessor(
            shape=[784], scaling=Scaling(units="sigmoid", offset=[0], scale=[1])
        ),
        target=TargetEncoder(names=["digit"], classes=list(range(10))),
    )
    model = Model(metadata, metadata.build_module())

    def compute_probabilities(batch):
        return network(batch).softmax(1)

    @torch.no_grad()
    def run_baseline():
        forward = network[:-1] if method_name == "encode" else compute_probabilities
        outputs = [forward(batch) for batch in torch.from_numpy(x).split(256)]
        return pd.DataFrame(torch.cat(outputs).numpy())

    run_matmuls = make_matmul_workload({(784, 1000): 1, (1000, 1000): 2}, len(x), 256, "float32")
    return Case(
        len(x),
        lambda: getattr(model, method_name)(x),
        {"plain torch": run_baseline},
        None if IS_CUDA else run_matmuls,
    )


def make_backbone_case():
    """Return the case for DINOv2-small's architecture. Random weights do not affect the timing."""
    import transformers

    transformers.logging.disable_progress_bar()
    directory = tempfile.TemporaryDirectory()
    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    model = transformers.Dinov2Model(config).eval().to(ACCELERATOR)
    processor = transformers.BitImageProcessor(size={"shortest_edge": 256})
    model.save_pretrained(directory.name)
    processor.save_pretrained(directory.name)
    encoder = ImageEncoder(Path(directory.name), ACCELERATOR)
    pixels = torch.randint(256, (2_048 if IS_CUDA else 32, 300, 400, 3))
    images = [Image.fromarray(array) for array in pixels.byte().numpy()]

    @torch.inference_mode()
    def run_baseline():
        for start in range(0, len(images), 64):
            inputs = processor(images[start : start + 64], return_tensors="pt").to(ACCELERATOR)
            model(**inputs).pooler_output.cpu()

    return Case(len(images), lambda: encoder(images), {"plain transformers": run_baseline})


CASE_FACTORIES = {
    "RBM": make_rbm_case,
    "RBM, float32": partial(make_rbm_case, precision="float32"),
    "RBM, persistent": partial(make_rbm_case, preset="pcd"),
    "RBM, centred": partial(make_rbm_case, preset="centred"),
    "RBM, tanh units": partial(make_rbm_case, hidden_units="tanh"),
    "RBM, Gaussian inputs": partial(make_rbm_case, visible_units="gaussian"),
    "RBM, learned variance": partial(make_rbm_case, preset="grbm", visible_units="gaussian"),
    "RBM, rectified units": partial(make_rbm_case, visible_units="gaussian", hidden_units="relu"),
    "RBM, batch 16": partial(make_rbm_case, batch_size=16),
    "RBM, batch 1,024": partial(make_rbm_case, batch_size=1024),
    "RBM, 64→128": partial(make_rbm_case, 64, 128),
    "RBM, 64→128, batch 16": partial(make_rbm_case, 64, 128, 16),
    "RBM, 90→70, batch 24": partial(make_rbm_case, 90, 70, 24),
    "RBM, 617→333": partial(make_rbm_case, 617, 333),
    "RBM, 4,096→4,096": partial(make_rbm_case, 4096, 4096),
    "Autoencoder, denoising": make_autoencoder_case,
    "Autoencoder, denoising, float32": partial(make_autoencoder_case, precision="float32"),
    "Autoencoder, denoising, 64→128": partial(make_autoencoder_case, "dae", 64, 128),
    "Autoencoder, plain": partial(make_autoencoder_case, "ae"),
    "Autoencoder, contractive": partial(make_autoencoder_case, "cae"),
    "Autoencoder, sparse": partial(make_autoencoder_case, "sparse"),
    "Convolutional RBM, 32×7×7": partial(make_convolution_case, "rbm"),
    "Convolutional RBM, probabilistic pooling": partial(
        make_convolution_case, "sparse_rbm", pool=2, pooling="probabilistic"
    ),
    "Convolutional autoencoder": partial(make_convolution_case, "dae"),
    "DBM, 784-500-1000": make_dbm_case,
    "AIS, 784→500": make_ais_case,
    "Fine-tuning": make_finetuning_case,
    "Fine-tuning, float32": partial(make_finetuning_case, precision="float32"),
    "Fine-tuning, AdamW and dropout": partial(make_finetuning_case, dropout=0.2, optimizer="adamw"),
    "Fine-tuning, batch 16": partial(make_finetuning_case, batch_size=16),
    "Fine-tuning, batch 1,024": partial(make_finetuning_case, batch_size=1024),
    "Fine-tuning, 64-128-128": partial(make_finetuning_case, [64, 128, 128]),
    "Few labels, 784-400-250": partial(make_few_labels_case, [784, 400, 250], 100),
    "Few labels, 64-128-128": partial(make_few_labels_case, [64, 128, 128], 32),
    "Whole paper run": make_paper_case,
    "Interface: the command's pipeline": partial(make_interface_case, "pipeline"),
    "Interface: pretrain(tensor)": partial(make_interface_case, "tensor"),
    "Interface: pretrain(DataLoader)": partial(make_interface_case, "loader"),
    "Interface: PretrainCallback": partial(make_interface_case, "callback"),
    "Interface: estimator, 10,000 × 784": partial(
        make_estimator_case, 10_000, 784, (500, 500), 128, 2
    ),
    "Interface: estimator, 1,000 × 64": partial(make_estimator_case, 1_000, 64, (128, 128), 32, 15),
    "Image backbone": make_backbone_case,
    "encode": partial(make_inference_case, "encode"),
    "predict": partial(make_inference_case, "predict"),
}
