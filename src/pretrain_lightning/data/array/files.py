"""Reader for .npy and .npz files."""

import zipfile
from pathlib import Path

import numpy as np

from pretrain_lightning.errors import InputError, format_list, make_unknown_choice_error
from pretrain_lightning.messages import Setting


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")


def load_array(
    path: Path, key: str | None = None, *, excluded_key: str | None = None
) -> np.ndarray:
    """Memory-map an .npy file, or read one array of an .npz file.

    Args:
        path: The file.
        key: The name of the array in an .npz file. None requires exactly one candidate.
        excluded_key: The name of an array that is not a candidate, such as the target.
    """
    try:
        contents = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(contents, np.ndarray):
            return contents
        with contents:
            names = [name for name in contents.files if name != excluded_key]
            if key is None and len(names) != 1:
                raise InputError(
                    f"{path} contains the arrays [{format_list(names)}]; expected exactly one.",
                    t"Set {Setting('data.key')}, or save a single array.",
                )
            if key is not None and key not in names:
                raise make_unknown_choice_error(f"array in {path},", key, names)
            return contents[key or names[0]]
    except InputError:
        raise
    except ValueError, EOFError, zipfile.BadZipFile:
        raise InputError(
            f"{path} is not a valid .npy or .npz file of numbers or text. Save it with "
            "numpy.save; arrays of Python objects are rejected, as loading them can run code."
        ) from None
