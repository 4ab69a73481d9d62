"""Format settings of input files, and readers for plain or compressed text files."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TextIO

import chardet
import pyarrow as pa
from pydantic.dataclasses import dataclass

from pretrain_lightning.errors import STRICT_CONFIG, InputError
from pretrain_lightning.messages import Setting

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


@dataclass(config=STRICT_CONFIG, kw_only=True, frozen=True)
class Dialect:
    """Format settings that a file may leave ambiguous. None selects detection."""

    decimal: Literal["point", "comma"] | None = None
    encoding: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"'{self.encoding}' is not an encoding. Try cp1252.") from None


def open_bytes(path: Path) -> io.BufferedReader:
    """Open `path` for binary reading, and decompress it if its suffix is .gz."""
    return io.BufferedReader(pa.input_stream(str(path)))


def find_encoding(path: Path) -> str:
    with open_bytes(path) as file:
        blocks = iter(lambda: file.read(1 << 20) + file.readline(1 << 20), b"")
        # Only non-ASCII bytes distinguish encodings, and the first may occur late in the file.
        sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    detection = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=len(sample) + 1)
    return detection["encoding"] or "utf-8"


def choose_encoding(path: Path, user_encoding: str | None) -> str:
    """Return `user_encoding`, unless it is None or the file has a UTF-8 byte order mark.

    One setting applies to all files of a run, but `suggest` always writes UTF-8.
    """
    with open_bytes(path) as file:
        has_bom = file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
    return "utf-8-sig" if has_bom else user_encoding or find_encoding(path)


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    try:
        with io.TextIOWrapper(open_bytes(path), encoding, newline="") as file:
            yield file
    except UnicodeError:
        raise InputError(
            f"{path} is not text in {encoding}.",
            t"Save it as UTF-8, or name its encoding with {Setting('data.encoding')} (--encoding "
            t"when using a model).",
        ) from None
