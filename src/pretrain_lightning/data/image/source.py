"""Data source for image directories, with optional class subdirectories."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from pretrain_lightning.data.array.files import is_array_file
from pretrain_lightning.data.array.preprocessor import ArrayPreprocessor
from pretrain_lightning.data.array.source import (
    ConcatenatedArrays,
    concatenate_targets,
    spill_to_disk,
)
from pretrain_lightning.data.dialect import Dialect
from pretrain_lightning.data.directories import DirectoryListing
from pretrain_lightning.data.image.decoder import ImageDecoder
from pretrain_lightning.data.image.files import get_image_suffixes, iterate_image_blocks
from pretrain_lightning.data.image.pages import ImageInput
from pretrain_lightning.data.media import Media, as_list
from pretrain_lightning.data.rows import iterate_slices
from pretrain_lightning.data.source import DataSource, InputBlock, Partition, expand_partitions
from pretrain_lightning.data.targets import TargetSpec
from pretrain_lightning.messages import Message, NoteKind, Setting
from pretrain_lightning.transforms.modalities import ImageModality, Modality

MAX_IMAGE_SIDE = 256

_DEFAULT_SIDE = 64
_PROBE_FILE_COUNT = 200
_MAX_CACHED_BYTES = 4 << 30


class ImagePreprocessor(ArrayPreprocessor):
    kind: Literal["images"] = "images"  # type: ignore[assignment]
    decoder: ImageDecoder

    def make_modality(self, shape: Sequence[int]) -> Modality:
        return ImageModality(self.input_shape)

    def read_blocks(self, samples: Any, dialect: Dialect) -> Iterator[InputBlock]:
        is_array = is_array_file(samples) if isinstance(samples, Path) else not as_list(samples)
        if is_array:
            yield from super().read_blocks(samples, dialect)
            return
        for block in iterate_image_blocks(samples, self.width):
            pixels = self.decoder.decode(block.inputs, self.shape, "threads")
            yield block._replace(inputs=self.encode(pixels))


class StreamedImages(ConcatenatedArrays):
    """Images that are too large to cache, and are decoded per batch by worker processes."""

    def __init__(
        self,
        files: Sequence[ImageInput],
        decoder: ImageDecoder,
        shape: Sequence[int],
        make_preprocessor: Callable[..., ArrayPreprocessor],
    ) -> None:
        # The broadcast array provides the shape, and allocates no memory.
        super().__init__([np.broadcast_to(np.uint8(0), (len(files), *shape))], make_preprocessor)
        # Workers are reused, and retain their initial working directory.
        self._files = [file.absolute() if isinstance(file, Path) else file for file in files]
        self._decoder = decoder
        # This pass also detects corrupt files before training starts.
        self._hashes = decoder.compute_hashes(self._files, shape)

    def take_samples(self, index: np.ndarray) -> np.ndarray:
        files = [self._files[file_index] for file_index in index]
        return self._decoder.decode(files, self.shape, "processes").reshape(len(index), self.width)

    def hash_rows(self, rng: np.random.Generator | None = None) -> np.ndarray:
        """Return pixel hashes, or with `rng` distinct values: images never collide by chance."""
        return np.arange(len(self._hashes)) if rng else self._hashes

    def iterate_content(self) -> Iterator[bytes | memoryview]:
        yield self._hashes.tobytes()


def read_images(directories: dict[Partition, Path], side: int | None) -> DataSource:
    """Read each partition's image directory. `side` is the longer side after resizing."""
    listings = {
        partition: DirectoryListing.from_path(directory, get_image_suffixes())
        for partition, directory in directories.items()
    }
    labels = [
        (None if partition == Partition.TRAIN else listing.get_labels(), len(listing.files))
        for partition, listing in listings.items()
    ]
    targets = concatenate_targets(labels, TargetSpec(no_label=()))
    files = [file for listing in listings.values() for file in listing.files]
    partitions = expand_partitions(
        (partition, len(listing.files)) for partition, listing in listings.items()
    )
    names = [
        f"{listing.root.name}/{name}" for listing in listings.values() for name in listing.names
    ]
    source = make_image_source(
        directories[Partition.UNASSIGNED].name, files, names, partitions, side
    )
    source.targets = targets
    source.notes += [note for listing in listings.values() for note in listing.notes]
    return source


def make_image_source(
    name: str,
    files: Sequence[ImageInput],
    names: Sequence[Any],
    partitions: np.ndarray,
    side: int | None,
) -> DataSource:
    """Build a data source without targets.

    Args:
        name: The display name of the source.
        files: The images, as paths, Pillow images or arrays.
        names: The name of each image.
        partitions: The partition of each image. Unassigned images come first.
        side: The longer side after resizing, in pixels. None infers it from the images.
    """
    primary_files = files[: (partitions == Partition.UNASSIGNED).sum()]
    probe_files = primary_files[:: max(1, len(primary_files) // _PROBE_FILE_COUNT)]
    decoder = ImageDecoder.fit(probe_files)
    colour_count, *sides = _choose_shape(
        (page for file in probe_files for page in decoder.open_pages(file)), side
    )
    shape = colour_count * (decoder.pages or 1), *sides
    make_preprocessor = partial(ImagePreprocessor, decoder=decoder)
    if len(files) * math.prod(shape) > _MAX_CACHED_BYTES:
        inputs: ConcatenatedArrays = StreamedImages(files, decoder, shape, make_preprocessor)
    else:
        chunks = (
            decoder.decode(files[chunk], shape, "threads")
            for chunk in iterate_slices(len(files), 10**4)
        )
        inputs = ConcatenatedArrays([spill_to_disk(chunks, name)], make_preprocessor)
    colour_mode = "grey" if colour_count == 1 else "colour"
    text = f"Inputs: {colour_mode} images, at {shape[2]}×{shape[1]} pixels"
    notes: list[str] = [Message(text, t"({Setting('data.size')})", kind=NoteKind.INPUT_FORMAT)]
    if shape[0] > colour_count:
        notes.append(f"Pages: {decoder.pages} in each file, as channels")
    return DataSource(
        name, inputs, None, partitions, notes=notes, media=Media({"": files}, names, decoder)
    )


def _choose_shape(images: Iterable[Image.Image], side: int | None) -> tuple[int, int, int]:
    sizes = []
    has_colour = False
    for image in images:
        sizes.append((image.height, image.width))
        has_colour = has_colour or bool(np.ptp(np.asarray(image), axis=2).any())
    median_size = np.median(sizes, axis=0)
    longer_side = side or min(_DEFAULT_SIDE, median_size.max())
    height, width = np.maximum(1, median_size * longer_side / median_size.max())
    return 3 if has_colour else 1, round(height), round(width)
