"""Runs the commands and snippets of the manual, every preset and the examples, on tiny data."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from checkpoint_helpers import save_images
from cli_helpers import ROOT, list_runs, run_command, run_train, train_new_run
from pytorch_lightning import LightningModule, Trainer
from sklearn.datasets import load_digits
from torch import nn

from pretrain_lightning.data.features import checkpoint_spec
from pretrain_lightning.presets import read_group

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Commands with these overrides have separate tests, so here they are only parsed.
PARSE_ONLY_OVERRIDES = ("hydra/launcher", "strategy=ddp")


def find_code_blocks(language):
    """Return the page name and the text of each code block in `language`."""
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [
        (page.stem, text) for page in PAGES for text in pattern.findall(page.read_text("utf-8"))
    ]


@pytest.fixture(autouse=True)
def _write_input_files():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"bill_length_mm": rng.normal(size=60), "species": ["a", "b"] * 30})
    table.assign(mass=rng.normal(size=60)).drop(columns="species").to_csv("pool.csv", index=False)
    for name in ("penguins.csv", "new.csv"):
        table.to_csv(name, index=False)
    texts = [
        " ".join(rng.choice(["crude", "oil", "prices", "wheat", "bank"], 8)) for _ in range(60)
    ]
    stories = pd.DataFrame({"text": texts, "topic": table["species"]})
    stories.to_csv("stories.tsv", sep="\t", index=False)
    Path("my.py").write_text(
        "from torch import nn\n"
        "def encoder(width): return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.ReLU())"
    )
    digits = load_digits()
    pixels = np.kron(digits.images[:120], np.ones((2, 2)))
    Path("mnist").mkdir()
    for prefix in ("train", "t10k"):
        for name, array in (("images-idx3", pixels), ("labels-idx1", digits.target[:120])):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            Path(f"mnist/{prefix}-{name}-ubyte").write_bytes(header + array.astype("u1").tobytes())


@pytest.fixture(autouse=True)
def _use_tiny_checkpoints(request, monkeypatch):
    if "checkpoints" in request.node.name:
        save_images("photos", 24)
        for name, fixture_name in (
            ("DEFAULT_ENGLISH_BACKBONE", "bert"),
            ("DEFAULT_IMAGE_BACKBONE", "vit"),
        ):
            monkeypatch.setattr(checkpoint_spec, name, str(request.getfixturevalue(fixture_name)))


def train_table_run():
    return train_new_run(
        "data=table", "data.path=penguins.csv", "data.target=species", "study=table"
    )


def shorten_overrides(overrides):
    """Return `overrides`, changed to use less data, fewer epochs and one seed."""
    text = " ".join(overrides)
    limits = {"schedule.epochs": 1, "finetune.epochs": 1}
    if "likelihood=" in text or re.search("experiment=(rbm|dbm_bound)", text):
        limits["likelihood.steps"] = 5
    if "experiment=" in text and not re.search("hashing|cifar10", text):
        limits["data.root"] = "mnist"
    if re.search("few_labels|lenet_1000|boosting", text):
        limits["data.labels"] = 20
    if re.search(
        r"path=pool\.csv|finetune.epochs=0|experiment=(rbm|dbm_bound|deep_ae|hashing)", text
    ):
        del limits["finetune.epochs"]
    short_overrides = [f"{key}={value}" for key, value in limits.items()]
    if "logger=" not in text:
        short_overrides.append("logger=none")
    for override in overrides:
        if override.partition("=")[0] not in limits:
            short_overrides.append(re.sub(r"range\(\d+\)", "range(1)", override))
    return short_overrides


def write_label_files(line):
    """Create or label the files first.csv and second.csv, if the command `line` names them."""
    for name in re.findall(r"(?:first|second)\.csv", line):
        table = pd.read_csv(name) if Path(name).exists() else pd.read_csv("pool.csv")[:20]
        table.assign(label=table["mass"] > 0).to_csv(name, index=False)


COMMAND_BLOCKS = [
    pytest.param(text, id=page_name)
    for page_name, text in find_code_blocks("sh")
    if re.search("^(python train|pretrain-l)", text, re.M)
]
PYTHON_BLOCKS = [pytest.param(text, id=page_name) for page_name, text in find_code_blocks("python")]


@pytest.mark.parametrize("text", COMMAND_BLOCKS)
def test_documented_commands_succeed(text):
    for line in text.replace("python train.py", "pretrain-lightning train").splitlines():
        if "RUN_DIR" in line and not list_runs():
            if "new.csv" in text:
                train_table_run()
            else:
                activation = "sigmoid" if "sample" in line else "auto"
                train_new_run("model.hidden=auto", f"model.activation={activation}")
        latest_run = max(list_runs(), key=os.path.getmtime, default="")
        _, command, *arguments = shlex.split(
            line.replace("RUN_DIR", str(latest_run)), comments=True
        )
        if command == "train":
            write_label_files(line)
        if any(override in line for override in PARSE_ONLY_OVERRIDES):
            single_run_overrides = [
                argument for argument in arguments if argument != "-m" and "range" not in argument
            ]
            result = run_command("train", *single_run_overrides, "--cfg", "job")
        elif command == "train":
            result = run_train(*shorten_overrides(arguments), use_quick_settings=False)
        elif "--wandb" in arguments:
            train_new_run("study=first")
            assert "wandb login" in run_command(command, *arguments).err
            continue
        else:
            result = run_command(command, *arguments)
        assert result.status == 0, f"{line}\n{result.err}"


class SnippetModule(LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 3), nn.ReLU())
        self.head = nn.Linear(3, 1)

    def training_step(self, x):
        return self.head(self.encoder(x)).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@pytest.mark.parametrize("text", PYTHON_BLOCKS)
def test_documented_python_snippet_runs(text):
    x = torch.rand(32, 4)
    namespace = {
        "Trainer": Trainer,
        "module": SnippetModule(),
        "encoder": SnippetModule().encoder,
        "inputs": x,
        "loader": torch.utils.data.DataLoader(x, 8),
    }
    if "run_dir" in text:
        namespace["run_dir"] = train_table_run()
    exec(text, namespace)


@pytest.mark.parametrize("name", sorted(read_group("experiment").keys() - {"hashing", "cifar10"}))
def test_experiment_preset_trains(name):
    result = run_train(*shorten_overrides([f"experiment={name}"]), use_quick_settings=False)
    assert result.status == 0, result.err


def test_links_resolve_to_files_and_headings():
    for page in [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("docs/tutorials/*.md")]:
        links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text("utf-8"))
        for name, anchor in links:
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            titles = re.findall("^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in anchors, f"{page.name}: {name}#{anchor}"


EXAMPLES = {
    "plain_lightning.py": ([], r"Test error: 1?\d\.\d%"),
    "lightning_cli.py": (["fit", "--config", ROOT / "examples/lightning_cli.yaml"], "step2-dae"),
    "custom_objective.py": ([], "step2-winnerstakeall: loss"),
}


def run_process(*arguments):
    """Run the command `arguments`, assert that it succeeds, and return its stdout and stderr."""
    command = [str(argument) for argument in arguments]
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert process.returncode == 0, process.stdout
    return process.stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_example_prints_expected_output(name):
    arguments, expected = EXAMPLES[name]
    assert re.search(expected, run_process(sys.executable, ROOT / "examples" / name, *arguments))


@pytest.mark.slow
@pytest.mark.parametrize("requirement", [ROOT, f"git+file://{ROOT}"], ids=["wheel", "git"])
def test_installed_package_runs_outside_checkout(requirement, monkeypatch):
    run_process(
        sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", requirement
    )
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()))
    assert Path("site/pretrain_lightning/py.typed").exists()
    script = "from pretrain_lightning.presets import CONF_DIRECTORY; print(CONF_DIRECTORY)"
    assert str(Path.cwd()) in run_process(sys.executable, "-c", script)
    assert "report.html" in run_process(
        "site/bin/pretrain-lightning", "train", "finetune.epochs=1", "logger=none"
    )
    assert "loss" in run_process(sys.executable, ROOT / "examples/custom_objective.py")
