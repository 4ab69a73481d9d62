"""Migration of model metadata from earlier formats, preserving the model's predictions."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pretrain_lightning.files import FORMAT_VERSION

_DISABLED_CLIP_LIMIT = 1e12  # The square of this value still fits in float32.
_SPEC_KEY_BY_SECTION = {"data": "split", "objective": "objectives"}


def migrate_metadata(metadata: dict[str, Any], run_directory: Path) -> dict[str, Any]:
    """Return `metadata` in the current format. The argument is also modified in place.

    Args:
        metadata: The JSON header of a weights file.
        run_directory: The directory of that file. Format 1 needs its result.json.
    """
    if metadata["format"] < 2:
        _migrate_format_1(metadata, run_directory)
    if metadata["format"] < 3:
        _migrate_format_2(metadata["inputs"])
    metadata.get("spec", {}).get("finetune", {}).pop("ladder", None)  # A removed loss term.
    return metadata | {"format": FORMAT_VERSION}


def _migrate_format_2(preprocessor: dict[str, Any]) -> None:
    for column_name, strptime_format in preprocessor.get("dates", {}).items():
        order = "".join(re.findall("%([dmyY])", strptime_format)).lower()
        preprocessor["dates"][column_name] = {"order": order if order in ("dmy", "mdy") else None}
    if preprocessor["kind"] == "text":
        preprocessor["any_script"] = False
    if "decoder" in preprocessor:
        preprocessor["decoder"] |= {"pages": None, "deep_colour": False}


def _migrate_format_1(metadata: dict[str, Any], run_directory: Path) -> None:
    preprocessor = metadata["inputs"]
    if "scaling" in preprocessor:
        preprocessor["scaling"]["limit"] = _DISABLED_CLIP_LIMIT
    if preprocessor["kind"] == "table":
        preprocessor["percent"] = False
    if preprocessor.pop("from_images", False):
        decoder = {"ranges": {"I": (0, 65_535), "F": (0, 255)}, "dark_backdrop": False}
        preprocessor |= {"kind": "images", "decoder": decoder}
    # Format 1 stored the training settings only in result.json. Inference works without them.
    with suppress(OSError, ValueError, KeyError):
        result = json.loads((run_directory / "result.json").read_bytes())
        metadata |= {
            "spec": _unflatten_settings(result["settings"], result["seed"]),
            "rows_seen": result["rows_seen"],
        }


def _unflatten_settings(settings: dict[str, Any], seed: int) -> dict[str, Any]:
    """Convert `settings`, which has dotted keys, to the nested fields of a `Spec`."""
    spec: dict[str, Any] = {"seed": seed, "schedule": {"steps": []}, "finetune": {}}
    for key, value in settings.items():
        *sections, name = key.split(".")
        if key not in ("data.content", "init_from") and sections[:1] != ["trainer"]:
            parent = spec
            for section in sections:
                parent = parent.setdefault(_SPEC_KEY_BY_SECTION.get(section, section), {})
            parent[name] = value
    spec["finetune"] = spec["finetune"] or {"epochs": 0}
    return spec
