"""Named data sets: scikit-learn's digits, MNIST and Fashion-MNIST."""

import gzip
import hashlib
import logging
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pooch

from pretrain_lightning.data.array.source import make_array_source
from pretrain_lightning.data.source import DataSource, Partition
from pretrain_lightning.errors import InputError
from pretrain_lightning.messages import Setting
from pretrain_lightning.process_state import override_log_level

_FILE_NAMES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_VALIDATION_DIVISOR = 6  # The last sixth of the training file: 10,000 of 60,000

Binarise = Literal["threshold", "sample"]


class IdxSet(NamedTuple):
    url: str
    torchvision_directory: str
    checksums: tuple[str, str, str, str]
    """MD5 of the decompressed files, since mirrors and distributions recompress them."""


IDX_SETS = {
    "mnist": IdxSet(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "MNIST",
        (
            "6bbc9ace898e44ae57da46a324031adb",
            "a25bea736e30d166cdddb491f175f624",
            "2646ac647ad5339dbf082846283269ea",
            "27ae3e4e09519cfbb04c329615203637",
        ),
    ),
    "fashion_mnist": IdxSet(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        "FashionMNIST",
        (
            "f4a8712d7a061bf5bd6d2ca38dc4d50a",
            "9018921c3c673c538a1fc5bad174d6f9",
            "8181f5470baa50b63fa0f6fddb340f0a",
            "15d484375f8d13e6eb1aabb0c3f46965",
        ),
    ),
}


def read_digits(binarise: Binarise | None = None) -> DataSource:
    from sklearn.datasets import load_digits  # Slow to import, and no other source needs it.

    digits = load_digits()
    partition_arrays = [
        (
            Partition.UNASSIGNED,
            _binarise_pixels(digits.images.astype(np.uint8), binarise),
            digits.target,
        )
    ]
    return replace(make_array_source("digits", partition_arrays), is_named_dataset=True)


def read_idx_set(
    name: str, root: Path | None, url: str | None = None, binarise: Binarise | None = None
) -> DataSource:
    """Read a data set of `IDX_SETS`, and download any missing file.

    Args:
        name: The key in `IDX_SETS`.
        root: The directory of the files. None selects the user's cache directory.
        url: The base URL of a mirror. None selects the default.
        binarise: The binarisation method, or None to preserve the intensities.
    """
    directory = root.expanduser() if root else pooch.os_cache("pretrain-lightning") / name
    x, y, test_x, test_y = (
        _parse_idx(_fetch_file(name, file_name, checksum, directory, url), file_name)
        for file_name, checksum in zip(_FILE_NAMES, IDX_SETS[name].checksums, strict=True)
    )
    x = _binarise_pixels(x, binarise)
    test_x = _binarise_pixels(test_x, binarise)
    train_count = len(x) - len(x) // _VALIDATION_DIVISOR
    partition_arrays = [
        (Partition.UNASSIGNED, x[:train_count], y[:train_count]),
        (Partition.VALIDATION, x[train_count:], y[train_count:]),
        (Partition.TEST, test_x, test_y),
    ]
    return replace(make_array_source(name, partition_arrays), is_named_dataset=True)


def _binarise_pixels(pixels: np.ndarray, binarise: Binarise | None) -> np.ndarray:
    """Binarise `pixels`. `sample` draws each pixel once, with its intensity as the probability."""
    if binarise is None:
        return pixels
    max_value = int(pixels.max())
    rng = np.random.default_rng(len(pixels))
    threshold = (
        max_value // 2
        if binarise == "threshold"
        else rng.integers(max_value, size=pixels.shape, dtype="u1")
    )
    return (pixels > threshold).astype(np.uint8)


def _fetch_file(
    name: str, file_name: str, checksum: str, directory: Path, url: str | None
) -> bytes:
    """Return the decompressed bytes of `file_name`, after downloading it if it is missing."""
    dataset = IDX_SETS[name]
    search_directories = (
        directory,
        directory / "raw",
        directory / dataset.torchvision_directory / "raw",
        directory / name,
    )
    name_variants = (file_name, f"{file_name}.gz", file_name.replace("-idx", ".idx"))
    candidates = (parent / variant for parent in search_directories for variant in name_variants)
    path = next((candidate for candidate in candidates if candidate.is_file()), None)
    if path is None:
        url = (url or dataset.url).rstrip("/")
        try:
            with override_log_level(pooch.get_logger(), logging.WARNING):
                path = Path(
                    pooch.retrieve(
                        f"{url}/{file_name}.gz",
                        None,
                        f"{file_name}.gz",
                        directory,
                        progressbar=True,
                    )
                )
        except OSError as error:
            file_names = ", ".join(f"{name}.gz" for name in _FILE_NAMES)
            raise InputError(
                f"{name} is not in {directory}, and the download from {url} failed "
                f"({type(error).__name__}).",
                t"Put these files there, compressed or not, or set {Setting('data.root')} to "
                t"their directory: {file_names}.",
            ) from None
        content = _decompress_file(path)
        if hashlib.md5(content, usedforsecurity=False).hexdigest() != checksum:
            path.unlink()
            raise InputError(
                f"{url}/{file_name}.gz has the wrong checksum.",
                t"Try again, or set {Setting('data.url')}.",
            )
        return content
    return _decompress_file(path)


def _decompress_file(path: Path) -> bytes:
    """Return the decompressed content of `path`, or b"" (which fails validation) if corrupt."""
    try:
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except gzip.BadGzipFile, EOFError, zlib.error:
        return b""


def _parse_idx(content: bytes, file_name: str) -> np.ndarray:
    """Parse IDX: two zero bytes, 8 for uint8, the axis count, big-endian sizes, the values."""
    axis_count = 3 if "images" in file_name else 1
    try:
        if content[:4] == bytes([0, 0, 8, axis_count]):
            shape = np.frombuffer(content, ">u4", axis_count, offset=4)
            return np.frombuffer(content, np.uint8, offset=4 + 4 * axis_count).reshape(shape)
    except ValueError:
        pass
    raise InputError(
        f"{file_name} is corrupt or truncated. Replace it, or delete it to download it."
    )
