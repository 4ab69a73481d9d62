"""The YAML presets in `conf/`, which the command line and the Python interface share."""

import copy
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from pretrain_lightning.errors import InputError

_PACKAGE_DIRECTORY = Path(__file__).parent
# conf/ is inside the package in a wheel, and at the repository root in a checkout.
CONF_DIRECTORY = (
    _PACKAGE_DIRECTORY / "conf"
    if (_PACKAGE_DIRECTORY / "conf").is_dir()
    else _PACKAGE_DIRECTORY.parents[1] / "conf"
)


def read_group(group: str, root: Path | None = None) -> dict[str, dict[str, Any]]:
    """Return the presets in `root / group` by name. `root` defaults to `CONF_DIRECTORY`."""
    return _read_presets(group, root) if root else copy.deepcopy(_read_built_in_presets(group))


@cache
def _read_built_in_presets(group: str) -> dict[str, dict[str, Any]]:
    return _read_presets(group, CONF_DIRECTORY)


def _read_presets(group: str, root: Path) -> dict[str, dict[str, Any]]:
    presets = {}
    for path in sorted((root / group).glob("*.yaml")):
        try:
            presets[path.stem] = dict(yaml.safe_load(path.read_bytes()))
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise InputError(f"{path} must contain `key: value` lines: {error}") from None
    return presets
