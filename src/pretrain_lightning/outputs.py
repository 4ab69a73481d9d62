"""Output files in users' directories, which are overwritten only if generated and unmodified.

A hidden record `.NAME.written` beside each output NAME stores the fingerprint of its content.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pretrain_lightning.errors import InputError
from pretrain_lightning.files import atomic_path, fingerprint_file, write_atomically

_MAX_NAME_BYTES = 200  # File systems allow 255, and `atomic_path` adds a prefix and a suffix.


def check_replaceable(path: Path) -> None:
    """Raise InputError if writing to `path` would destroy content that `open_output` did not write.

    Call it before expensive work. An empty file, as from `mktemp`, has no content to lose.
    """
    if path.is_dir():
        raise InputError(f"{path} is a directory; expected a file path.")
    if _is_stream(path) or not path.exists() or not path.stat().st_size:
        return
    record_path = _get_record_path(path)
    if not record_path.is_file():
        cause = "pretrain-lightning did not write it"
    elif fingerprint_file(path).encode() not in record_path.read_bytes().split():
        cause = "it was modified after pretrain-lightning wrote it"
    else:
        return
    raise InputError(f"{path} is not replaced: {cause}. Choose another output path, or move it.")


@contextmanager
def open_output(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` atomically if the block succeeds.

    A pipe or a device is written directly, and gets no record.
    """
    if _is_stream(path):
        with path.open("ab") as stream:
            yield stream
        return
    check_replaceable(path)
    with atomic_path(path) as temporary_path:
        with temporary_path.open("wb") as file:
            yield file
        new_fingerprint = fingerprint_file(temporary_path)
        check_replaceable(path)  # The user may have saved the file during the block.
        # The record precedes the replacement, so it has to cover both versions.
        old_fingerprints = [fingerprint_file(path)] if path.exists() else []
        write_atomically(_get_record_path(path), "\n".join([*old_fingerprints, new_fingerprint]))


def write_output(path: Path, content: str | bytes) -> None:
    """Write `content` through `open_output`. Text is encoded as UTF-8."""
    with open_output(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def adopt_output(path: Path) -> None:
    """Record `path` as generated output, since stored studies may have files without records."""
    write_atomically(_get_record_path(path), fingerprint_file(path))


def _is_stream(path: Path) -> bool:
    is_special_file = path.exists() and not (path.is_file() or path.is_dir())
    return is_special_file or path.absolute().match("/dev/std*")


def _get_record_path(path: Path) -> Path:
    target_path = path.resolve()
    name = target_path.name.encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore")
    return target_path.with_name(f".{name}.written")
