"""Image decoding. Worker processes import this module, so it must not import torch."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Literal

import joblib
import numpy as np
import xxhash
from PIL import Image
from pydantic import BaseModel

from pretrain_lightning.data.image.pages import ImageInput, Page, read_pages
from pretrain_lightning.errors import InputError

_STANDARD_MAX_VALUES = (1, 255, 4_095, 65_535)
_MAX_FILES_PER_TASK = 64

Range = tuple[float, float]
Workers = Literal["threads", "processes"]
"""Worker type. Threads start faster, and processes do not contend with training for the GIL."""


class ImageDecoder(BaseModel):
    """Decoder from images to uint8 arrays of one shape."""

    ranges: dict[str, Range] = {}
    """Black and white levels for integer ("I") and float ("F") images of more than 8 bits."""
    dark_backdrop: bool = True
    """Whether light, transparent images are composited over black. Format 1 used white."""
    drafts: bool = False
    """Whether large JPEGs are decoded at reduced size, which is several times faster."""
    pages: int | None = 1
    """Number of pages per file, stacked as channels. None (format 2) reads only the first."""
    deep_colour: bool = True
    """Whether 16-bit colours are read in full. Format 2 read only the upper 8 bits."""

    @classmethod
    def fit(cls, files: Sequence[ImageInput]) -> ImageDecoder:
        """Infer the intensity ranges and the page count from `files`."""
        ranges_by_type = defaultdict(list)
        page_counts = Counter[int]()
        for file in files:
            pages = read_pages(file, first_only=False, deep_colour=True)
            page_counts[len(pages)] += 1
            for page in pages:
                if page.values is not None:
                    ranges_by_type[page.kind].append(_compute_image_range(page.values))
        ranges = {
            pixel_type: _merge_ranges(image_ranges)
            for pixel_type, image_ranges in ranges_by_type.items()
        }
        return cls(ranges=ranges, drafts=True, pages=page_counts.most_common(1)[0][0])

    def open_pages(
        self, path: ImageInput, min_size: tuple[int, int] | None = None
    ) -> list[Image.Image]:
        """Return the pages of `path` as upright, opaque 8-bit RGB images.

        A JPEG may be downsampled, but not below `min_size` (width, height).
        """
        options = {"first_only": self.pages is None, "deep_colour": self.deep_colour}
        pages = read_pages(path, min_size if self.drafts else None, **options)
        if len(pages) != (self.pages or 1):
            raise InputError(
                f"{path} has {len(pages)} page(s) or frame(s), and the other images have "
                f"{self.pages}. Save each page as a separate file, or use equal page counts."
            )
        return list(map(self._convert_to_rgb, pages))

    def _convert_to_rgb(self, page: Page) -> Image.Image:
        image, values = page
        if values is not None:
            low, high = self.ranges.get(page.kind) or _merge_ranges([_compute_image_range(values)])
            intensities = np.nan_to_num((values - low) * (255 / (high - low))).clip(0, 255)
            image = Image.fromarray(intensities.round().astype(np.uint8))
            if page.image.mode == "RGBA":
                image.putalpha(page.image.getchannel("A"))
        if image.has_transparency_data:
            image = image.convert("RGBA")
            visible_pixels = np.asarray(image.convert("L"))[np.asarray(image.getchannel("A")) > 0]
            is_light = (
                self.dark_backdrop
                and visible_pixels.size
                and np.quantile(visible_pixels, 0.1) > 200
            )
            background = Image.new("RGBA", image.size, "black" if is_light else "white")
            image = Image.alpha_composite(background, image)
        return image.convert("RGB")

    def decode(
        self, files: Sequence[ImageInput], shape: Sequence[int], workers: Workers
    ) -> np.ndarray:
        """Return the pixels of `files` as uint8, with shape (files, channels, height, width)."""
        return _read_in_parallel(self._read_pixels, files, shape, workers)

    def compute_hashes(self, files: Sequence[ImageInput], shape: Sequence[int]) -> np.ndarray:
        """Return a uint64 hash of each file's pixels at `shape`, without retaining the pixels."""
        return _read_in_parallel(self._hash_pixels, files, shape, "processes")

    def _read_pixels(self, path: ImageInput, shape: Sequence[int]) -> np.ndarray:
        channel_count, height, width = shape
        pages = self.open_pages(path, (max(width, height),) * 2)
        mode = "L" if channel_count == len(pages) else "RGB"
        resized = [np.asarray(page.convert(mode).resize((width, height))) for page in pages]
        return np.dstack(resized).transpose(2, 0, 1)

    def _hash_pixels(self, path: ImageInput, shape: Sequence[int]) -> np.ndarray:
        return np.array(
            xxhash.xxh3_64_intdigest(self._read_pixels(path, shape).tobytes()), np.uint64
        )


def _read_in_parallel(
    read: Callable[[ImageInput, Sequence[int]], np.ndarray],
    files: Sequence[ImageInput],
    shape: Sequence[int],
    workers: Workers,
) -> np.ndarray:
    def read_chunk(chunk: Sequence[ImageInput]) -> np.ndarray:
        return np.array([read(path, shape) for path in chunk])

    chunk_size = min(_MAX_FILES_PER_TASK, -(-len(files) // joblib.cpu_count()))
    tasks = (
        joblib.delayed(read_chunk)(files[start : start + chunk_size])
        for start in range(0, len(files), chunk_size)
    )
    return np.concatenate(joblib.Parallel(-1, prefer=workers, batch_size=1)(tasks))


def _compute_image_range(values: np.ndarray) -> Range:
    """Return the value range of one image, excluding hot pixels unless the rest is constant."""
    values = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    low, high = np.quantile(values, [0.005, 0.995])
    min_value = values.min()
    max_value = values.max()
    has_hot_pixels = low < high and max_value - min_value > 4 * (high - low)
    return (float(low), float(high)) if has_hot_pixels else (float(min_value), float(max_value))


def _merge_ranges(ranges: Sequence[Range]) -> Range:
    """Merge `ranges` into one range, which preserves the relative brightness of the images."""
    low = float(np.quantile([bounds[0] for bounds in ranges], 0.05, method="lower"))
    high = float(np.quantile([bounds[1] for bounds in ranges], 0.95, method="higher"))
    standard_maxima = (
        maximum
        for maximum in _STANDARD_MAX_VALUES
        if low >= 0 and high <= maximum < 2 * (high - low)
    )
    if (standard_max := next(standard_maxima, None)) is not None:
        return 0, standard_max
    return low, high if high > low else low + 1
