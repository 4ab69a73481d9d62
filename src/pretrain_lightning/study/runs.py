"""Run directories and their JSON records. A run is finished exactly when `result.json` exists."""

import json
import math
import platform
import sys
import traceback
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, ValidationError

from pretrain_lightning.errors import DivergenceError, InputError
from pretrain_lightning.files import FORMAT_VERSION, check_format, write_atomically
from pretrain_lightning.version import __version__
from pretrain_lightning.weights import LABELLED_FILE, MODEL_FILE, PRETRAINED_FILE, read_weights

_INDEX_FILE = "index.npz"
RUN_FILES = {
    MODEL_FILE,
    PRETRAINED_FILE,
    LABELLED_FILE,
    _INDEX_FILE,
    "rehearsal.safetensors",
    "pictures.npz",
    "checkpoint.ckpt",
    "result.json",
    "unfinished.json",
    "config.yaml",
    "run.log",
    "wandb-id.txt",
}


@cache
def get_library_versions() -> dict[str, str]:
    return {
        "python": platform.python_version(),
        "pretrain-lightning": __version__,  # An uninstalled source tree has no package metadata.
        **{name: version(name) for name in ("torch", "pytorch-lightning", "torchmetrics", "numpy")},
    }


class Identity(BaseModel):
    """Fields that identify a run, whether or not it has finished."""

    format: int = FORMAT_VERSION
    schedule: str
    seed: int
    data: str
    settings: dict[str, Any]
    """Settings that can affect the result, except the seed, keyed by override name."""
    derived: list[str] = []
    """Keys of `settings` whose configured value was `auto`."""


type FailureKind = Literal["divergence", "input", "unexpected"]


class Unfinished(Identity):
    """Content of `unfinished.json`."""

    error: str | None = None
    failure_kind: FailureKind | None = None
    """None if the run has not failed, or failed in a format before 4."""


class StageResult(BaseModel):
    name: str
    seconds: float
    curves: dict[str, list[float]]


class Result(Identity):
    """Content of `result.json`."""

    metric: str
    """Primary metric, stored as `val_<metric>` and `test_<metric>`. Lower is better."""
    metrics: dict[str, float]
    stages: list[StageResult]
    seconds: float
    """Time spent in training steps and evaluation."""
    precision: str
    rows_seen: dict[str, int]
    """Number of training samples, under the keys `all` and `labelled`."""
    versions: dict[str, str] = Field(default_factory=get_library_versions)
    best_epoch: int | None = None
    classes: list[str] | None = None
    confusion: list[list[int]] | None = None
    """Number of test samples, indexed by true class and then by predicted class."""
    retrieval: dict[str, dict[str, list[float]]] | None = None
    """Retrieval depths, and the test precision and recall at each depth, by method."""
    updated_from: str | None = None
    """Name of the run that `update` continued. Updates have no test set and are not reported."""
    interval: tuple[float, float] | None = None
    """95% interval of the test metric, from the sampling error of the evaluated samples."""
    rows_judged: int | None = None
    """Number of samples on which the test metric was evaluated."""
    caveats: list[str] = []
    """Limitations of the test metric."""
    parameters: int | None = None
    command: str | None = None
    rows_held_out: dict[str, int] = {}
    rows_left_out: dict[str, int] = {}
    """Number of samples that were neither trained on nor held out, by cause."""
    files: list[str] = []
    """Paths of the run's input data, which no output may overwrite."""

    @property
    def validation_metric(self) -> float:
        return self.metrics[f"val_{self.metric}"]

    @property
    def test_metric(self) -> float:
        """Test metric, or NaN if the labels give no estimate. `caveats` then has the cause."""
        return self.metrics.get(f"test_{self.metric}", math.nan)

    @property
    def test_sample_count(self) -> int:
        """Number of samples on which `test_metric` was evaluated."""
        if math.isnan(self.test_metric):
            return 0
        # Earlier formats lack `rows_judged`. They evaluated the test set, or else all labels.
        cross_validated_count = self.rows_seen["labelled"] if self.interval else 0
        return self.rows_judged or self.rows_held_out.get("test") or cross_validated_count


class RunDirectory:
    """Paths, records and lock of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint_path = path / "checkpoint.ckpt"
        self.config_path = path / "config.yaml"
        self.images_path = path / "pictures.npz"
        self.log_path = path / "run.log"
        self._result_path = path / "result.json"
        self._unfinished_path = path / "unfinished.json"

    @property
    def is_finished(self) -> bool:
        return self._result_path.exists()

    def read_record(self) -> Result | Unfinished | None:
        """Return the run's record, or None if no run has started in this directory."""
        # result.json is tried twice, since the run may finish between the first two reads.
        for path, record_class in (
            (self._result_path, Result),
            (self._unfinished_path, Unfinished),
            (self._result_path, Result),
        ):
            try:
                content = json.loads(path.read_bytes())
                check_format(content, path)
                return record_class.model_validate(content)
            except FileNotFoundError:
                continue
            except json.JSONDecodeError, UnicodeError, ValidationError, KeyError, TypeError:
                raise InputError(
                    f"{path} is corrupt. Run its command again, or delete its directory."
                ) from None
        return None

    def is_intact(self) -> bool:
        """Return whether the run is finished, and its result and model files are valid."""
        try:
            if "schedule.baseline" not in (settings := self.read_result().settings):
                read_weights(self.path / MODEL_FILE)
                if "schedule.steps" in settings:
                    read_weights(self.path / PRETRAINED_FILE)
            if (self.path / LABELLED_FILE).exists():
                read_weights(self.path / LABELLED_FILE)
        except InputError:
            return False
        return all(map(_is_valid_archive, self.path.glob(_INDEX_FILE)))

    def read_result(self) -> Result:
        """Return the run's result. Raise InputError if the run is not finished."""
        record = self.read_record()
        if not isinstance(record, Result):
            raise InputError(f"{self.path} is not a finished run, such as outputs/STUDY/runs/RUN.")
        return record

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory against other processes, and delete temporary files on exit.

        The operating system releases the lock if the process is killed.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            print(f"Waiting for another process to finish {self.path.name}.", file=sys.stderr)
            lock.acquire()
        try:
            yield
        finally:
            temporary_paths = list(self.path.glob(".*.partial"))
            if self.is_finished:
                temporary_paths += [self.checkpoint_path, self._unfinished_path]
            for path in temporary_paths:
                path.unlink(missing_ok=True)
            lock.release()

    def record_start(self, identity: Identity) -> None:
        """Record that the run with `identity` has started or resumed."""
        record = Unfinished(**dict(identity))
        write_atomically(self._unfinished_path, record.model_dump_json(indent=1))
        self._result_path.unlink(missing_ok=True)  # Exists only if the run is corrupt.
        self._append_log("continued" if self.checkpoint_path.exists() else "started")

    def write_result(self, result: Result) -> None:
        """Write `result.json`. Raise DivergenceError if `result` has a non-finite value."""
        content = result.model_dump_json(indent=1)
        try:
            Result.model_validate_json(content)
        except ValidationError as error:  # JSON cannot represent infinity or NaN.
            field_path = ".".join(map(str, error.errors()[0]["loc"]))
            raise DivergenceError(
                f"{field_path} is not finite. Check the data for fill values."
            ) from None
        self._append_log(f"finished: {result.metrics}")
        write_atomically(self._result_path, content)

    def write_failure(
        self, identity: Identity, error: BaseException, summary: str, failure_kind: FailureKind
    ) -> None:
        """Log the traceback of `error`, and store `summary` and `failure_kind` in the record."""
        with suppress(OSError):  # The failure itself may be a full disk.
            self._append_log("failed\n" + "".join(traceback.format_exception(error)))
            record = Unfinished(**dict(identity), error=summary, failure_kind=failure_kind)
            write_atomically(self._unfinished_path, record.model_dump_json(indent=1))

    def _append_log(self, message: str) -> None:
        with self.log_path.open("a", encoding="utf-8") as file:
            print(f"{datetime.now():%Y-%m-%d %H:%M:%S} {message}", file=file)


def _is_valid_archive(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except zipfile.BadZipFile, zlib.error, EOFError, OSError:
        return False


Run = tuple[RunDirectory, Result | Unfinished]


def read_studies(study_directories: Sequence[Path]) -> list[Run]:
    """Return the started runs in `study_directories`, except those written by `update`."""
    paths = [path for study in study_directories for path in sorted(study.glob("runs/*"))]
    runs: list[Run] = []
    for run_directory in (RunDirectory(path) for path in paths if path.is_dir()):
        record = run_directory.read_record()
        if record and not getattr(record, "updated_from", None):
            runs.append((run_directory, record))
    return runs
