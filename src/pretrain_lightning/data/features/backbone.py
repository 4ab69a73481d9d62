"""Reference to a public checkpoint, and computation of its text or image features."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

import joblib
import numpy as np
import xxhash
from PIL import Image
from pydantic import BaseModel
from tqdm import tqdm

from pretrain_lightning.data.features import hub
from pretrain_lightning.data.features.cache import read_or_compute
from pretrain_lightning.data.image.decoder import ImageDecoder
from pretrain_lightning.data.media import Medium, canonicalize_text
from pretrain_lightning.errors import InputError, format_list
from pretrain_lightning.files import fingerprint_value
from pretrain_lightning.messages import Message
from pretrain_lightning.nn.backbones import (
    ImageEncoder,
    SentenceTransformerImageEncoder,
    TextEncoder,
)
from pretrain_lightning.nn.checkpoint_loading import MODULES_FILE
from pretrain_lightning.nn.legacy_backbones import (
    LegacyImageEncoder,
    LegacyPooling,
    LegacyTextEncoder,
)

_CHUNK_IMAGE_COUNT = 64
_CHUNK_TEXT_COUNT = 2_048
_CHUNK_CHARACTER_COUNT = 200_000
# Few checkpoints take larger inputs, so images are downsampled to about this size when decoded.
_MIN_DECODE_SIDE = 512
_LOCATION_FIELDS = {"name", "folder", "revision"}
_MAX_CAUSE_CHARACTERS = 600
# Adding such a file to a checkpoint changes its features. Adding a file of metrics does not.
_CONFIG_PATTERNS = "*config*.json", "*token*", "*.jinja", MODULES_FILE
_REQUIRED_MODULES = "huggingface_hub", "transformers", "sentence_transformers"
INSTALL_HINT = (
    "Install the extra `backbone`, or run: "
    "pip install 'transformers>=5.27' 'sentence-transformers>=6.4' py3langid"
)


class Backbone(BaseModel):
    name: str
    """The name on the Hub, or the last component of `folder`."""
    folder: str | None = None
    """The local directory of the files. None for a checkpoint on the Hub."""
    revision: str | None = None
    """The commit on the Hub."""
    files: dict[str, str] = {}
    """The fingerprint of each file, by its relative path."""
    medium: Medium
    pooling: Literal["checkpoint"] | LegacyPooling = "checkpoint"
    """Pooling method. Only formats up to 3 store a `LegacyPooling`, also for images."""
    tokens: int | None = None
    """Window size in tokens, used with a `LegacyPooling`."""
    prefix: str | None = None
    """The string that precedes each text. None selects the checkpoint's default prompt."""

    @classmethod
    def from_name(
        cls, name: str, medium: Medium, alternative: str, prefix: str | None = None
    ) -> Backbone:
        """Fetch a checkpoint, and verify that it encodes `medium`.

        Args:
            name: A directory, or `NAME` or `NAME@REVISION` on the Hub.
            medium: The type of the samples.
            alternative: The last sentence of an error: how to train without a checkpoint.
            prefix: The string that precedes each text.
        """
        hint = Message("Fix that, or name another one.", alternative)
        with _report_errors(name, hint, alternative):
            if hub.is_local(name):
                directory = hub.get_local_directory(name)
                location = {"name": directory.name, "folder": str(directory)}
            else:
                repository, _, revision = name.partition("@")
                directory = hub.fetch_checkpoint(repository, revision or None)
                if medium == "text":
                    hub.validate_modules_are_cached(repository, directory)
                location = {"name": repository, "revision": directory.name}
            files = hub.compute_fingerprints(directory)
            backbone = cls.model_validate(
                location | {"files": files, "medium": medium, "prefix": prefix}
            )
            samples = _create_probe_samples(medium)
            load_encoder = partial(_load_encoder, backbone.model_dump_json(), "cpu")
            read_or_compute(
                backbone.identity, [b"trial"], lambda _: load_encoder()(samples), store=True
            )
        return backbone

    @property
    def identity(self) -> str:
        """Fingerprint of all fields that determine the features, which excludes the location."""
        return fingerprint_value(self.model_dump(exclude=_LOCATION_FIELDS))

    @property
    def setting(self) -> str:
        """The value in a run's settings. A commit that changes none of `files` preserves it."""
        return f"{self.name}@files-{self.identity[:10]}"

    @property
    def display_name(self) -> str:
        """The name in messages. For a checkpoint on the Hub, `backbone=` accepts it as a pin."""
        return f"{self.name}@{self.revision}" if self.revision else self.setting

    def has_same_features(self, other: Backbone) -> bool:
        """Return whether `other` has the same files, and computes parallel feature vectors.

        `other` may have a `LegacyPooling`, which for many checkpoints equals their configured
        pooling.
        """
        if other.medium != self.medium or not other.files.items() <= self.files.items():
            return False
        other = other.model_copy(update=self.model_dump(include=_LOCATION_FIELDS))
        samples = _create_probe_samples(self.medium)
        actual, expected = (
            _load_encoder(backbone.model_dump_json(), "cpu")(samples) for backbone in (self, other)
        )
        return actual.shape == expected.shape and np.allclose(
            actual / np.linalg.norm(actual), expected / np.linalg.norm(expected), atol=1e-4
        )

    def move_to(self, directory: Path) -> None:
        """Read the checkpoint from `directory`. Raise InputError if its files differ."""
        self.folder = str(directory.expanduser().absolute())
        with _report_errors(self.folder, f"Pass a directory that contains {self.display_name}"):
            self.fetch_verified_directory()

    def fetch_verified_directory(self) -> Path:
        """Fetch the files, verify their fingerprints, and return their directory."""
        if self.folder:
            directory = hub.get_local_directory(self.folder)
        else:
            directory = hub.fetch_files(self.name, self.revision, self.files)
        if self.pooling != "checkpoint":  # No module is loaded, so modules.json is not validated.
            actual = hub.compute_fingerprints(directory, with_modules=False)
            added_files = set()
        else:
            actual = hub.compute_fingerprints(directory)
            added_files = {
                name
                for name in actual.keys() - self.files.keys()
                if any(fnmatch(name, pattern) for pattern in _CONFIG_PATTERNS)
            }
        if changed_files := sorted(added_files | dict(self.files.items() - actual.items()).keys()):
            raise InputError(
                f"{format_list(changed_files, 3)} is missing, or differs from that in training"
            )
        return directory

    def compute_features(
        self,
        samples: Sequence[Any],
        decoder: ImageDecoder | None = None,
        device: str = "cpu",
        *,
        store: bool = False,
    ) -> np.ndarray:
        """Return the features of `samples`, with shape (samples, features).

        Args:
            samples: At least one text, or image in any form that `decoder` opens.
            decoder: None for texts.
            device: The device that computes the features that are not cached.
            store: Whether to write those features to the cache. Only training does.
        """

        def encode_chunk(chunk: list[Any], indices: list[int]) -> np.ndarray:
            hint = (
                f"Pass a directory that contains {self.display_name}, with --backbone or "
                "load(backbone=)."
            )
            with _report_errors(self.folder or self.name, hint):
                encoder = _load_encoder(self.model_dump_json(), device)
            try:
                return encoder([chunk[index] for index in indices])
            except InputError as error:
                raise InputError(
                    f"The checkpoint {self.display_name} cannot be used: {error}."
                ) from error

        identity = self.identity
        features = None
        chunks = (
            _iterate_image_chunks(samples, decoder) if decoder else _iterate_text_chunks(samples)
        )
        refresh_seconds = 0.1 if sys.stderr.isatty() else 30
        with tqdm(
            desc="Encoding", total=len(samples), unit="row", delay=2, mininterval=refresh_seconds
        ) as progress:
            for indices, chunk, contents in chunks:
                keys = list(map(xxhash.xxh3_128_digest, contents))
                values = read_or_compute(identity, keys, partial(encode_chunk, chunk), store=store)
                if features is None:
                    features = np.empty((len(samples), values.shape[1]), np.float32)
                features[indices] = values
                progress.update(len(indices))
        assert features is not None
        return features


_Chunk = tuple[Sequence[int], list[Any], Iterator[bytes]]
"""Sample indices, the corresponding encoder inputs, and the bytes to hash for each sample."""


def _iterate_text_chunks(texts: Sequence[str]) -> Iterator[_Chunk]:
    """Yield chunks of texts of similar length, so that the encoder can use large batches."""
    lengths = np.fromiter(map(len, texts), int, len(texts))
    order = np.argsort(lengths, kind="stable")
    cumulative_lengths = np.maximum(
        lengths[order], _CHUNK_CHARACTER_COUNT // _CHUNK_TEXT_COUNT
    ).cumsum()
    boundaries = np.flatnonzero(np.diff(cumulative_lengths // _CHUNK_CHARACTER_COUNT)) + 1
    for indices in np.split(order, boundaries):
        chunk = [canonicalize_text(texts[index]) for index in indices]
        yield indices.tolist(), chunk, map(str.encode, chunk)


def _iterate_image_chunks(images: Sequence[Any], decoder: ImageDecoder) -> Iterator[_Chunk]:
    def decode_image(image_input: Any) -> Image.Image:
        image = decoder.open_pages(image_input, (_MIN_DECODE_SIDE, _MIN_DECODE_SIDE))[0]
        return image.reduce(max(1, min(image.size) // _MIN_DECODE_SIDE))

    with joblib.Parallel(-1, prefer="threads") as parallel:
        for start in range(0, len(images), _CHUNK_IMAGE_COUNT):
            indices = range(start, min(len(images), start + _CHUNK_IMAGE_COUNT))
            chunk = parallel(joblib.delayed(decode_image)(images[index]) for index in indices)
            yield indices, chunk, (repr(image.size).encode() + image.tobytes() for image in chunk)


def _create_probe_samples(medium: Medium) -> list[Any]:
    return ["a short text"] if medium == "text" else [Image.linear_gradient("L").convert("RGB")]


@lru_cache(2)  # A run may have a backbone and a teacher.
def _load_encoder(backbone_json: str, device: str) -> Callable[[Sequence[Any]], np.ndarray]:
    backbone = Backbone.model_validate_json(backbone_json)
    directory = backbone.fetch_verified_directory()
    if backbone.pooling != "checkpoint":
        if backbone.medium == "text":
            return LegacyTextEncoder(directory, device, backbone.pooling, backbone.tokens)
        return LegacyImageEncoder(directory, device)
    if backbone.medium == "text":
        return TextEncoder(directory, device, backbone.prefix)
    if MODULES_FILE in backbone.files:
        return SentenceTransformerImageEncoder(directory, device)
    return ImageEncoder(directory, device)


@contextmanager
def _report_errors(name: str, hint: str, alternative: str = "") -> Iterator[None]:
    """Raise any error as an InputError that states its cause, and ends with `hint`.

    If a library is not installed, the message ends with `alternative` instead.
    """
    try:
        yield
    except Exception as error:  # Each file format and each architecture has its own errors.
        is_missing = isinstance(error, ModuleNotFoundError) and error.name in _REQUIRED_MODULES
        hint = Message(f"{INSTALL_HINT}.", alternative) if is_missing else hint
        raise InputError(
            f"The checkpoint {name} cannot be used: {_describe_error(error)}.", hint
        ) from error


def _describe_error(error: BaseException) -> str:
    """Return the message of `error` on one line, followed by that of its root cause."""
    message = " ".join(str(error).split()).rstrip(".")[:_MAX_CAUSE_CHARACTERS]
    if isinstance(error, InputError):
        return message
    message = f"{type(error).__name__}: {message}"
    root_cause = error
    while root_cause.__cause__:
        root_cause = root_cause.__cause__
    if root_cause is not error and str(root_cause) not in str(error):
        message += f" (caused by {_describe_error(root_cause)})"
    return message
