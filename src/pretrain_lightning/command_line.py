"""Formats the commands and overrides that messages print, quoted for Hydra and a POSIX shell."""

import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

PROGRAM = "pretrain-lightning"

_UNQUOTED_STRING = re.compile(r"(?!(?i:null|true|false|inf|nan)$)\.{0,2}[A-Za-z_/][\w./-]*", re.A)


def format_command(*arguments: str | Path, overrides: Mapping[str, object] | None = None) -> str:
    """Return shell text that expands to `arguments`, followed by one Hydra override per item.

    A `Path` argument that starts with a hyphen gets the prefix `./`, so it is not parsed as a flag.
    """
    words = [
        f"./{argument}" if isinstance(argument, Path) and str(argument)[0] == "-" else str(argument)
        for argument in arguments
    ]
    words += [f"{key}={_format_value(value)}" for key, value in (overrides or {}).items()]
    return shlex.join(words)


def _format_value(value: object) -> str:
    """Return `value` in Hydra's override grammar."""
    if isinstance(value, Mapping):
        # The grammar has no quoted dictionary keys, only escaped characters.
        keys = (re.sub(r"([\\()\[\]{}:=, \t])", r"\\\1", str(key)) for key in value)
        items = zip(keys, map(_format_value, value.values()), strict=True)
        return "{" + ",".join(f"{key}:{item}" for key, item in items) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_format_value, value)) + "]"
    if not isinstance(value, str | Path):
        return json.dumps(value, default=str)
    if _UNQUOTED_STRING.fullmatch(text := str(value)):
        return text
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)  # OmegaConf would interpolate it.
    text = re.sub(
        r'(\\*)("|\Z)', lambda match: 2 * match[1] + "\\" * len(match[2]) + match[2], text
    )
    return f'"{text}"'
