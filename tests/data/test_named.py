"""Lookup and download of the IDX data sets, with a mirror on the loopback interface."""

import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest

from pretrain_lightning import InputError
from pretrain_lightning.data.array import named


def encode_idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


PIXELS = np.arange(12 * 4, dtype="u1").reshape(12, 2, 2)
LABELS = np.arange(12, dtype="u1") % 2
FILES = dict(zip(named._FILE_NAMES, [encode_idx(PIXELS), encode_idx(LABELS)] * 2, strict=True))


def write_idx_files(directory, is_compressed=True):
    directory.mkdir(parents=True)
    for name, content in FILES.items():
        if is_compressed:
            (directory / f"{name}.gz").write_bytes(gzip.compress(content))
        else:
            (directory / name).write_bytes(content)


@pytest.fixture
def mirror_url(tmp_path):
    write_idx_files(tmp_path / "served")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("subdirectory", "is_compressed"),
    [("", True), ("", False), ("MNIST/raw", False)],
    ids=["compressed", "uncompressed", "torchvision_layout"],
)
def test_read_idx_set_finds_local_files(subdirectory, is_compressed, tmp_path):
    write_idx_files(tmp_path / "root" / subdirectory, is_compressed)
    source = named.read_idx_set("mnist", tmp_path / "root", "http://127.0.0.1:9")
    assert np.array_equal(source.inputs.take_samples(np.arange(12)), PIXELS.reshape(12, 4))


def test_download_is_verified_and_cached(mirror_url, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="wrong checksum"):
        named.read_idx_set("mnist", tmp_path / "cache", mirror_url)
    assert not list((tmp_path / "cache").iterdir())
    checksums = tuple(hashlib.md5(content).hexdigest() for content in FILES.values())
    monkeypatch.setitem(named.IDX_SETS, "mnist", named.IdxSet(mirror_url, "MNIST", checksums))
    downloaded = named.read_idx_set("mnist", tmp_path / "cache")
    assert (
        named.read_idx_set("mnist", tmp_path / "cache", f"{mirror_url}/gone").digest
        == downloaded.digest
    )


def test_download_error_names_directory_and_files(mirror_url, tmp_path):
    with pytest.raises(InputError, match=f"not in {tmp_path}.*t10k-labels-idx1-ubyte.gz"):
        named.read_idx_set("mnist", tmp_path, f"{mirror_url}/gone")
