"""Imports follow the layer order, and the doctests of the public API pass."""

import ast
import doctest
import graphlib
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from cli_helpers import ROOT
from pytorch_lightning import Trainer

import pretrain_lightning

PACKAGE = ROOT / "src/pretrain_lightning"
IMPORT_LAYERS = [
    "_compat command_line messages version errors files outputs process_state weights presets",
    "nn",
    "transforms",
    "objectives semisupervised",
    "data",
    "evaluation",
    "model",
    "training",
    "tracing",
    "estimators callback",
    "study",
    "cli __main__",
]


def build_import_graph():
    """Return the modules and symbols of the package that each module imports, by dotted name."""
    graph = {}
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        imported_names = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("pretrain_lightning."):
                module = node.module.removeprefix("pretrain_lightning.")
                imported_names.add(module)
                imported_names.update(f"{module}.{alias.name}" for alias in node.names)
        graph[".".join(path.relative_to(PACKAGE).with_suffix("").parts)] = imported_names
    return graph


def get_subpackage(dotted_name):
    return dotted_name.partition(".")[0]


def test_imports_follow_layer_order_without_cycles():
    layer_indices = {
        name: index for index, names in enumerate(IMPORT_LAYERS) for name in names.split()
    }
    graph = build_import_graph()
    for module, imported_names in graph.items():
        max_index = layer_indices[get_subpackage(module)]
        for name in imported_names:
            assert layer_indices[get_subpackage(name)] <= max_index, f"{module} imports {name}"
    graphlib.TopologicalSorter(graph).prepare()


def test_only_callback_and_module_encoder_import_tracing():
    importers = {
        module
        for module, imported_names in build_import_graph().items()
        if "tracing" in map(get_subpackage, imported_names)
        and get_subpackage(module) not in ("callback", "tracing")
    }
    assert importers == {"study.module_encoder"}


@pytest.mark.parametrize("name", pretrain_lightning.__all__)
def test_public_api_doctest_passes(name):
    namespace = {
        symbol: getattr(pretrain_lightning, symbol) for symbol in pretrain_lightning.__all__
    }
    quiet_options = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    namespace |= {
        "np": np,
        "pd": pd,
        "torch": torch,
        "nn": torch.nn,
        "Trainer": Trainer,
        "quiet": quiet_options,
    }
    test = doctest.DocTestParser().get_doctest(namespace[name].__doc__, namespace, name, None, 0)
    assert test.examples or name.endswith("Error")
    assert not doctest.DocTestRunner().run(test, out=sys.stderr.write).failed
