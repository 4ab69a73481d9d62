"""Script that calls the library's entry points, and prints the global state that they changed."""

import csv
import json
import logging
import os
import random
import signal
import sys
import warnings

import lightning  # noqa: F401 - import side effects of dependencies belong to the baseline
import matplotlib as mpl
import numpy as np
import pandas as pd
import pytorch_lightning  # noqa: F401
import sklearn.model_selection
import torch
import torch._dynamo
import wandb
from hydra.core.config_store import ConfigStore
from threadpoolctl import threadpool_info


def take_snapshot():
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {
        **{f"environment {name}": value for name, value in os.environ.items()},
        **{
            f"logger {logger.name}": (logger.level, logger.disabled)
            for logger in loggers
            if isinstance(logger, logging.Logger) and (logger.level or logger.disabled)
        },
        **{f"signal {member.name}": signal.getsignal(member) for member in signal.Signals},
        **{f"warning filter {entry}": True for entry in warnings.filters},
        "root handlers": list(logging.root.handlers),
        "warning hooks": (warnings.formatwarning, warnings.showwarning),
        "sys.path": list(sys.path),
        "sys.argv": list(sys.argv),
        "sys.stdout": sys.stdout,
        "sys.excepthook": sys.excepthook,
        "csv": csv.field_size_limit(),
        "threads": (torch.get_num_threads(), {pool["num_threads"] for pool in threadpool_info()}),
        "torch flags": (
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cudnn.benchmark,
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
        ),
        "torch generator": torch.get_rng_state().tolist(),
        "numpy generator": np.random.get_state()[1].tolist(),
        "python generator": random.getstate(),
        "numpy errors": np.geterr(),
        "matplotlib": {key: mpl.rcParams[key] for key in mpl.rcParams if key != "backend"},
        "sklearn": (sklearn.get_config(), sklearn.model_selection._validation.check_cv),
        "hydra configs": "generated.yaml" in ConfigStore.instance().repo,
    }


inputs = np.random.default_rng(0).normal(size=(60, 3)).astype("f")
table = pd.DataFrame(inputs, columns=list("abc")).assign(y=inputs[:, 0] > 0)
table.to_csv("table.csv", index=False)
encoder = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh())
wandb.setup()  # wandb's service sets its own environment variable and exit hooks.
initial_state = take_snapshot()

import pretrain_lightning as library  # noqa: E402

library.PretrainCallback()
library.pretrain(encoder, inputs, epochs=1, progress=False)
estimator = library.PretrainedClassifier(epochs=1, pretrain_epochs=1, hidden=[4])
estimator.fit(table[list("abc")], table["y"]).save("model")
library.load("model").predict("table.csv")
library.sweep(
    *("data=table", "data.path=table.csv", "data.target=y", "trainer.deterministic=true"),
    *("schedule.epochs=1", "finetune.epochs=1", "model.hidden=[4]", "logger=wandb"),
)
final_state = take_snapshot()
changed_keys = [
    key for key in initial_state | final_state if initial_state.get(key) != final_state.get(key)
]
print(json.dumps(sorted(changed_keys)))
