"""Checks that keep a command from overwriting input data, run artifacts or unrelated files."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import yaml

from pretrain_lightning.errors import InputError
from pretrain_lightning.files import fingerprint_file
from pretrain_lightning.outputs import adopt_output, check_replaceable, write_output
from pretrain_lightning.study.runs import RUN_FILES, RunDirectory
from pretrain_lightning.weights import MODEL_FILE

REPORT_FILES = ("report.html", "summary.csv", "summary.md", "summary.tex", "runs.csv")

_DATA_PATH_KEYS = ("path", "unlabelled", "val_path", "test_path", "target", "weight", "root")


class ReportDirectory:
    """Output directory of a report. No file is written unless all of them may be replaced."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def validate_files(
        self, file_names: Iterable[str] = REPORT_FILES, input_paths: Iterable[Path] = ()
    ) -> None:
        """Raise InputError if a file in `file_names` is in `input_paths` or may not be replaced."""
        input_files = [path for path in input_paths if path.is_file()]
        for path in (self.path / name for name in file_names):
            if path.is_file():
                _reject_input_path(path, input_files, "The report")
                if self._is_from_earlier_format(path):
                    adopt_output(path)
            check_replaceable(path)

    def write_files(self, contents_by_name: Mapping[str, str | bytes]) -> None:
        self.validate_files(contents_by_name)
        for name, content in contents_by_name.items():
            (self.path / name).parent.mkdir(exist_ok=True)
            write_output(self.path / name, content)

    def _is_from_earlier_format(self, path: Path) -> bool:
        """Return whether a report of format 1, 2 or 3 wrote `path`."""
        manifest_path = self.path / ".written"  # Formats 2 and 3 list their fingerprints here.
        if manifest_path.is_file():
            return fingerprint_file(path).encode() in manifest_path.read_bytes().split()
        return self._is_from_format_1(path)

    def _is_from_format_1(self, path: Path) -> bool:
        """Return whether `path` was modified within 120 s of a format 1 `report.html`.

        Format 1 has no manifest, but wrote all files together, with the page last.
        """
        page_path = self.path / "report.html"
        if not ((self.path / ".report.lock").exists() and page_path.is_file()):
            return False
        has_version_marker = b"pretrain-lightning 0.1" in page_path.read_bytes()
        return has_version_marker and abs(page_path.stat().st_mtime - path.stat().st_mtime) < 120


def list_data_paths(data_config: Mapping[str, object]) -> list[Path]:
    """Return the existing files and directories that the `data.*` settings name, resolved."""
    paths = []
    for key in _DATA_PATH_KEYS:
        value = data_config.get(key)
        names = value if isinstance(value, list) else [value]
        paths += [Path(name).expanduser() for name in names if isinstance(name, str)]
    return [path.resolve() for path in paths if path.exists()]


def list_training_paths(run: RunDirectory) -> list[Path]:
    """Return the data paths in the result and configuration of `run`, possibly with duplicates."""
    paths: list[Path] = []
    with suppress(InputError):
        paths += map(Path, run.read_result().files)
    # Format 1 records its paths only in config.yaml.
    with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
        paths += list_data_paths(yaml.safe_load(run.config_path.read_bytes())["data"])
    return paths


def validate_output_path(output_path: Path, input_paths: Iterable[Path]) -> None:
    """Raise InputError if `output_path` is in `input_paths`, a run artifact, or not replaceable."""
    resolved_path = output_path.resolve()
    directory = resolved_path.parent
    if not output_path.exists() and not directory.is_dir():
        raise InputError(
            f"The directory {output_path.parent} does not exist. Create it, or change -o."
        )
    if resolved_path.is_file():
        _reject_input_path(resolved_path, input_paths, "The output")
    has_record = any((directory / name).exists() for name in ("result.json", "unfinished.json"))
    if resolved_path.name in RUN_FILES and (has_record or _contains_model(directory)):
        raise InputError(f"{output_path} is a part of the run {directory}. Choose another name.")
    check_replaceable(output_path)


def _contains_model(directory: Path) -> bool:
    """Return whether `directory` has a model file with metadata, which an export lacks."""
    with suppress(OSError), (directory / MODEL_FILE).open("rb") as file:
        return b'"pretrain_lightning"' in file.read(200)
    return False


def _reject_input_path(path: Path, input_paths: Iterable[Path], output_description: str) -> None:
    """Raise InputError if `path` is one of `input_paths`, or is inside one."""
    for input_path in input_paths:
        if not input_path.exists():
            continue
        if path.samefile(input_path) or input_path.resolve() in path.resolve().parents:
            raise InputError(
                f"{output_description} would overwrite {path}, which is data. Choose another name."
            )
