"""Loggers of a run. They mirror the run directory, which is the authoritative record."""

import os
import re
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from pydantic.dataclasses import dataclass

from pretrain_lightning.errors import STRICT_CONFIG, InputError
from pretrain_lightning.files import fingerprint_value, write_atomically
from pretrain_lightning.messages import Setting
from pretrain_lightning.study.runs import Identity, RunDirectory

WANDB_VARIABLES = ("WANDB_ERROR_REPORTING", "WANDB_MODE")
"""Environment variables that this module sets for the rest of a sweep."""

_LOGIN_HINT = "Run `wandb login --relogin`, or set WANDB_MODE=offline."
_TIMEOUT_SECONDS = 30  # Without a timeout, wandb blocks indefinitely when the network is down.


@dataclass(config=STRICT_CONFIG, kw_only=True)
class Tracking:
    """Settings of the `logger` configuration group."""

    name: Literal["wandb", "csv", "tensorboard", "none"]
    project: str = "pretrain-lightning"
    entity: str | None = None
    tags: list[Annotated[str, Field(min_length=1, max_length=64, coerce_numbers_to_str=True)]] = (
        Field(default_factory=list)
    )
    upload_weights: bool = False

    def validate_settings(self) -> None:
        if self.name == "tensorboard" and not find_spec("tensorboard"):
            raise InputError(
                t"{Setting('logger', 'tensorboard')} needs its package: pip install tensorboard"
            )
        if not re.fullmatch(r"[^/\\#?%:]{1,128}", self.project):
            raise InputError(
                t"{Setting('logger.project')} needs 1 to 128 characters, and none of / \\ # ? % : "
                t"(got {self.project!r})."
            )

    def format_notes(self, study_directory: Path) -> list[str]:
        """Return a note with the wandb mode, or no notes for other loggers."""
        if self.name != "wandb":
            return []
        mode = get_wandb_mode()
        note = f"wandb: {mode}."
        if mode == "offline":
            note += (
                f" To upload: wandb login, then wandb sync {study_directory}/wandb/offline-run-*"
            )
        return [note]


def get_wandb_mode() -> str:
    """Return "online", "offline" or "disabled", without prompting. "online" requires a login."""
    import wandb

    # wandb would otherwise send telemetry even from an offline run.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    requested_mode = os.environ.get("WANDB_MODE")
    if requested_mode in ("offline", "dryrun", "disabled"):
        return "disabled" if requested_mode == "disabled" else "offline"
    try:
        return "online" if wandb.login(prompt=False, verify=False) else "offline"
    except wandb.errors.Error as error:
        raise InputError(f"wandb cannot use your key ({error}). {_LOGIN_HINT}") from None


def _switch_to_offline(error: Exception) -> None:
    print(
        f"wandb is unreachable or rejected the run ({error}), so it logs offline.", file=sys.stderr
    )
    os.environ["WANDB_MODE"] = "offline"


def format_axis_name(setting_key: str) -> str:
    """Return the metric name of `setting_key`, without dots, which wandb treats as nesting."""
    return f"setting/{setting_key.replace('.', '_')}"


class Tracker:
    """Open loggers of one run."""

    def __init__(self, loggers: Sequence[Any] = (), wandb_run: Any = None) -> None:
        self.loggers = loggers
        self._wandb_run = wandb_run

    def log_result(self, metrics: Mapping[str, float], images: Mapping[str, np.ndarray]) -> None:
        """Log the final `metrics`. `images` are logged only to wandb."""
        if not self._wandb_run:
            for logger in self.loggers:
                logger.log_metrics(dict(metrics), step=0)
        else:
            import wandb

            run = self._wandb_run
            run.summary.update(dict(metrics))
            # A line plot across runs needs its x values logged in the same step as the metrics.
            run.define_metric(format_axis_name("*"), hidden=True, summary="none")
            axis_values = {
                format_axis_name(key): value
                for key, value in run.config.items()
                if type(value) in (int, float)
            }
            run.log({**metrics, **axis_values})
            run.log({name: wandb.Image(image) for name, image in images.items()})


@contextmanager
def open_tracker(
    settings: Tracking,
    run_directory: RunDirectory,
    identity: Identity,
    arm_label: str,
    stage_names: Sequence[str],
) -> Iterator[Tracker]:
    """Open the logger that `settings` selects, and close it on exit.

    Args:
        settings: Logger settings.
        run_directory: Directory for log files and the wandb run id.
        identity: Seed and settings, which become the wandb configuration.
        arm_label: Label of the run's arm, for the wandb run name.
        stage_names: Stages that get a separate epoch axis in wandb.
    """
    from pytorch_lightning import loggers

    if settings.name == "none":
        yield Tracker()
    elif settings.name == "wandb":
        with _start_wandb_run(settings, run_directory, identity, arm_label) as run:
            for stage_name in stage_names:
                run.define_metric(f"{stage_name}/*", step_metric=f"{stage_name}/epoch")
            yield Tracker([_WandbCurves(run)], run)
            if settings.upload_weights:
                model_path = run_directory.path / "model.safetensors"
                run.log_artifact(model_path, f"model-{run.id}", type="model")
    else:
        logger_class = loggers.CSVLogger if settings.name == "csv" else loggers.TensorBoardLogger
        logger = logger_class(run_directory.path, name=settings.name)
        try:
            yield Tracker([logger])
        finally:
            logger.finalize("done")


class _WandbCurves:
    """Replacement for Lightning's WandbLogger, whose step axis would restart in each stage."""

    def __init__(self, run: Any) -> None:
        self._run = run

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        self._run.log(metrics)


def _start_wandb_run(
    settings: Tracking, run_directory: RunDirectory, identity: Identity, arm_label: str
) -> Any:
    """Start or resume the wandb run of `run_directory`, offline if wandb raises an error."""
    import wandb

    id_path = run_directory.path / "wandb-id.txt"
    if not (id_path.exists() and id_path.read_bytes().isalnum()):
        write_atomically(id_path, uuid.uuid4().hex[:16])
    study_directory = run_directory.path.parents[1]

    def init_run(mode: Any) -> Any:
        return wandb.init(
            mode=mode,
            id=id_path.read_text(),
            resume="allow",
            reinit="create_new",  # Leaves the user's active wandb run open.
            project=settings.project,
            entity=settings.entity,
            name=f"{arm_label} seed {identity.seed}"[-128:],
            tags=settings.tags,
            group=study_directory.name,
            job_type=identity.schedule[:64],
            dir=study_directory.resolve(),  # wandb's service has another working directory.
            config={
                **identity.settings,
                **identity.model_dump(include={"seed", "data"}),
                "schedule_name": identity.schedule,
                "arm": f"{arm_label[:100]} ({fingerprint_value(identity.settings)[:6]})",
            },
            # Console output and the command line can contain user data, so they are not uploaded.
            settings=wandb.Settings(
                console="off",
                **({} if "WANDB_SILENT" in os.environ else {"silent": True}),
                save_code=False,
                disable_git=True,
                x_disable_meta=True,
                x_disable_stats=True,
                x_save_requirements=False,
                host="unnamed",
                program="pretrain-lightning",
                program_abspath="pretrain-lightning",
                program_relpath="pretrain-lightning",
                init_timeout=_TIMEOUT_SECONDS,
                finish_timeout=_TIMEOUT_SECONDS,
            ),
        )

    try:
        return init_run(get_wandb_mode())
    except wandb.errors.Error as error:
        _switch_to_offline(error)
        write_atomically(id_path, uuid.uuid4().hex[:16])  # wandb still reserves the failed id.
        return init_run("offline")
