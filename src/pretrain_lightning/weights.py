"""Weight files with a checksum. Verification does not import torch, which keeps reports fast."""

import json
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from pretrain_lightning.errors import InputError
from pretrain_lightning.files import check_format, fingerprint_chunks

MODEL_FILE = "model.safetensors"
PRETRAINED_FILE = "pretrained.safetensors"
LABELLED_FILE = "labelled.safetensors"

_METADATA_KEY = "pretrain_lightning"


def serialize_weights(arrays: Mapping[str, np.ndarray], metadata_json: str) -> bytes:
    """Return a safetensors file with `arrays`, `metadata_json`, and a checksum of both."""
    header = {_METADATA_KEY: metadata_json, "checksum": _compute_checksum(arrays, metadata_json)}
    return safetensors.numpy.save(dict(arrays), header)


def read_weights(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Return the arrays and metadata in `path`. Raise InputError if it is missing or corrupt."""
    if not path.is_file():
        raise InputError(
            f"{path.parent} has no {path.name}. Pass the directory of a finished run, such as "
            "outputs/STUDY/runs/RUN, or train it again. Baselines store no model."
        )
    try:
        with safetensors.safe_open(path, "np") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            header = file.metadata() or {}
        metadata = json.loads(header[_METADATA_KEY])
        check_format(metadata, path)
        if metadata["format"] == 1:  # Format 1 has no checksum. A row of zeros implies corruption.
            weights = (array for name, array in arrays.items() if name.endswith("weight"))
            is_valid = all(weight.reshape(len(weight), -1).any(1).all() for weight in weights)
        else:
            is_valid = header["checksum"] == _compute_checksum(arrays, header[_METADATA_KEY])
    except safetensors.SafetensorError, KeyError, TypeError, json.JSONDecodeError:
        is_valid = False
    if not is_valid:
        raise make_corrupt_file_error(path)
    return arrays, metadata


def make_corrupt_file_error(path: Path) -> InputError:
    return InputError(f"{path} is corrupt. Restore it from a backup, or train again.")


def _compute_checksum(arrays: Mapping[str, np.ndarray], metadata_json: str) -> str:
    array_bytes = (arrays[name].tobytes() for name in sorted(arrays))
    return fingerprint_chunks(chain([metadata_json.encode()], array_bytes))
