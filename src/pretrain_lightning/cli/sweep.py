"""Python interface for running a study."""

from collections.abc import Iterator
from contextlib import contextmanager

import pandas as pd
import torch

from pretrain_lightning.cli.report import run_report
from pretrain_lightning.cli.train import run_sweep
from pretrain_lightning.errors import InputError
from pretrain_lightning.process_state import preserve_environment
from pretrain_lightning.study.tables import make_runs_table
from pretrain_lightning.study.tracking import WANDB_VARIABLES


def sweep(*overrides: str) -> pd.DataFrame:
    """Run every combination, as `pretrain-lightning train ... -m` does, and write the report.

    Args:
        *overrides: Arguments of that command, one per string, without shell quotes.

    Returns:
        One row per run of the study, with its swept settings, its metrics, and its directory in
        the column `folder`. A failed run has its error message in the column `failure`.

    Raises:
        InputError: A setting or the data is invalid. Raised before any training.

    Example:
        >>> runs = sweep("schedule=none,ds", "seed=range(5)")  # doctest: +SKIP
        >>> runs.groupby("schedule")["test_error"].mean()  # doctest: +SKIP
    """
    for override in overrides:
        if not (isinstance(override, str) and ("=" in override or override.startswith("~"))):
            raise InputError(f'{override!r} is not an override, such as "seed=range(5)".')
    arguments = [*overrides, "-m"]
    with preserve_environment(*WANDB_VARIABLES), _preserve_torch_flags():
        study_directory, _ = run_sweep(arguments, ["pretrain-lightning", "train", *arguments])
    assert study_directory
    return make_runs_table(run_report([study_directory]))


@contextmanager
def _preserve_torch_flags() -> Iterator[None]:
    """On exit, restore what Lightning sets for `trainer.deterministic` and `trainer.benchmark`."""
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark = torch.backends.cudnn.benchmark
    try:
        with preserve_environment("CUBLAS_WORKSPACE_CONFIG"):
            yield
    finally:
        torch.use_deterministic_algorithms(is_deterministic, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark
