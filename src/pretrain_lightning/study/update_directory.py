"""Naming and atomic reservation of an update's output directory."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pretrain_lightning.errors import InputError


@contextmanager
def reserve_update_directory(
    output_directory: Path | None, parent_directory: Path, *, is_parent_update: bool
) -> Iterator[Path]:
    """Create the directory of a new run, and remove it on exit if it is still empty.

    `mkdir` is atomic, so concurrent updates never get the same directory.

    Args:
        output_directory: Directory to create, or None for the first unused default name.
        parent_directory: Directory of the run that is being updated.
        is_parent_update: Whether that run was itself written by an update.
    """
    candidates = (
        [output_directory]
        if output_directory
        else _generate_default_directories(parent_directory, is_parent_update)
    )
    for directory in candidates:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            directory.mkdir()
            break
    else:
        raise build_exists_error(directory)
    try:
        yield directory
    finally:
        with suppress(OSError):
            directory.rmdir()


def build_exists_error(directory: Path) -> InputError:
    return InputError(f"{directory} exists already. Choose another directory for the new run.")


def _generate_default_directories(parent_directory: Path, is_parent_update: bool) -> Iterator[Path]:
    """Yield STUDY/updates/RUN-update1, RUN-update2 and so on."""
    run_path = parent_directory.resolve()
    is_in_study = run_path.parent.name == "runs"
    base_directory = run_path.parent.with_name("updates") if is_in_study else run_path.parent
    run_name = run_path.name.partition("-update")[0] if is_parent_update else run_path.name
    return (base_directory / f"{run_name}-update{index}" for index in itertools.count(1))
