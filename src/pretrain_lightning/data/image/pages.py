"""Reader for the pages of an image file, with EXIF orientation and full bit depth."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from pretrain_lightning.errors import InputError
from pretrain_lightning.messages import Setting

# An allowlist: Pillow passes some other formats, such as EPS, to an external interpreter.
FORMATS = ["JPEG", "PNG", "AVIF", "BMP", "GIF", "JPEG2000", "PPM", "TIFF", "WEBP", "TGA"]
MAX_PAGE_COUNT = 64

_RAW_MODE_16_BIT = re.compile(r"(RGB[AX]?|[RGBA]);16([LNB])")


type ImageInput = Path | Image.Image | np.ndarray


class Page(NamedTuple):
    image: Image.Image
    values: np.ndarray | None
    """Full-precision pixel values, if the page has more than 8 bits."""

    @property
    def kind(self) -> str:
        """Pixel type: "F" for floats, and "I" for integers."""
        return "F" if self.image.mode == "F" else "I"


def read_pages(
    path: ImageInput,
    min_size: tuple[int, int] | None = None,
    *,
    first_only: bool,
    deep_colour: bool,
) -> list[Page]:
    """Read the pages or frames of an image.

    Args:
        path: A file, a Pillow image or an array.
        min_size: The (width, height) down to which a JPEG may be downsampled while decoding.
        first_only: Whether to read only the first page.
        deep_colour: Whether to read all bits of 16-bit colours.
    """
    if not isinstance(path, Path):
        return [_read_in_memory_page(path)]
    Image.init()
    try:
        with path.open("rb") as file:  # Pillow memory-maps a rotated TIFF path incorrectly.
            page_indices = [0] if first_only else _list_page_indices(_open_page(file))
            if len(page_indices) <= MAX_PAGE_COUNT:
                return [
                    _read_page(file, page_index, min_size, deep_colour)
                    for page_index in page_indices
                ]
    except (OSError, EOFError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = (
            "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else error
        )
        raise InputError(
            f"{path} cannot be read as an image ({cause}). Replace or remove it."
        ) from None
    raise InputError(
        f"{path} has {len(page_indices):,} pages or frames, and the limit is {MAX_PAGE_COUNT}.",
        t"Save each as a separate file, or save the stacks as .npy and use "
        t"{Setting('data', 'arrays')}.",
        estimator_hint="Save each as a separate file, or pass the stacks as an array.",
    )


def is_image_array(array: np.ndarray) -> bool:
    """Return whether `array` has the shape of one image, and values in [0, 255]."""
    has_channels = array.ndim == 3 and bool({array.shape[0], array.shape[2]} & {1, 3})
    is_real = array.dtype.kind in "biuf" and array.size > 0
    return is_real and (array.ndim == 2 or has_channels) and 0 <= array.min() <= array.max() <= 255


def _read_in_memory_page(image: Any) -> Page:
    if isinstance(image, np.ndarray) and is_image_array(image):
        is_channels_first = image.ndim == 3 and image.shape[2] not in (1, 3)
        values = np.atleast_3d(np.moveaxis(image, 0, 2) if is_channels_first else image)
        values = values * (255.0 if values.dtype.kind in "bf" and values.max() <= 1 else 1.0)
        image = Image.fromarray(values.round().astype(np.uint8).repeat(3 // values.shape[2], 2))
    if not isinstance(image, Image.Image):
        raise InputError(
            "An image must be a path, a Pillow image, or an array of grey or RGB values "
            f"from 0 to 1 or to 255. Got a {type(image).__name__} that is none of these."
        )
    return _make_page(ImageOps.exif_transpose(image) or image)


def _make_page(image: Image.Image) -> Page:
    return Page(image, np.asarray(image, np.float64) if image.mode[0] in "IF" else None)


def _open_page(file: Any, page_index: int = 0) -> Any:
    image = Image.open(
        file, formats=[format_name for format_name in FORMATS if format_name in Image.OPEN]
    )
    image.seek(page_index)
    return image


def _list_page_indices(image: Any) -> list[int]:
    """Return the page indices, excluding previews: extra MPO frames, and smaller pages."""
    size = image.size
    page_indices = [0]
    for page_index in range(1, 1 if image.format == "MPO" else getattr(image, "n_frames", 1)):
        image.seek(page_index)
        is_preview = image.width < size[0] and image.height < size[1]
        if not is_preview:
            page_indices.append(page_index)
    return page_indices


def _read_page(
    file: Any, page_index: int, min_size: tuple[int, int] | None, deep_colour: bool
) -> Page:
    raw_image = _open_page(file, page_index)
    raw_image.draft(None, min_size)
    swapped_tiles = [tile._replace(args=_swap_byte_order(tile.args)) for tile in raw_image.tile]
    is_deep_colour = deep_colour and swapped_tiles != raw_image.tile
    image = ImageOps.exif_transpose(raw_image)
    assert image is not None
    if not is_deep_colour:
        return _make_page(image)
    # Pillow decodes only the high byte of a colour. Swapping the byte order yields the low byte.
    low_byte_image = _open_page(file, page_index)
    low_byte_image.tile = swapped_tiles
    values = 256.0 * np.asarray(image) + np.asarray(ImageOps.exif_transpose(low_byte_image))
    return Page(image, values[..., :3])


def _swap_byte_order(arguments: Any) -> Any:
    if isinstance(arguments, tuple) and arguments:
        return _swap_byte_order(arguments[0]), *arguments[1:]
    match = _RAW_MODE_16_BIT.fullmatch(arguments) if isinstance(arguments, str) else None
    return f"{match[1]};16{'L' if match[2] == 'B' else 'B'}" if match else arguments
