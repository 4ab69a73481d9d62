"""HTML page with thumbnails of the images that `suggest` selected for labelling."""

import base64
import io
from typing import Any

import jinja2
import pandas as pd
from PIL import Image

from pretrain_lightning.data.annotations import FILE_COLUMN, ROW_COLUMN
from pretrain_lightning.data.image.decoder import ImageDecoder

_THUMBNAIL_SIZE = 192  # In CSS pixels.
_PAGE_TEMPLATE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>Images to label</title>
<style>
  body { font: 14px system-ui, sans-serif; margin: 1.5rem; }
  main { display: flex; flex-wrap: wrap; gap: 1rem; }
  figure { margin: 0; width: {{ size }}px; overflow-wrap: anywhere; }
  img { width: 100%; height: {{ size }}px; object-fit: contain; background: #f2f5fa; }
</style>
<h1>Images to label</h1>
<p>Enter the labels in {{ label_file_name }}.
A caption starts with the image's line number in that file.</p>
<main>{% for name, content in thumbnails %}
<figure><img src="data:image/jpeg;base64,{{ content }}" alt="{{ name }}">
<figcaption><b>{{ loop.index + 1 }}</b> {{ name }}</figcaption></figure>{% endfor %}
</main></html>
"""


def render_contact_sheet(
    frame: pd.DataFrame, images: list[Any], decoder: ImageDecoder, label_file_name: str
) -> str:
    """Return a self-contained HTML page of `images`.

    Args:
        frame: Rows of the label file, one per image.
        images: Image paths or pixel arrays.
        decoder: Decoder that opens `images`.
        label_file_name: Name of the file in which the user enters the labels.
    """
    names = frame[ROW_COLUMN].map("row {}".format) if ROW_COLUMN in frame else frame[FILE_COLUMN]
    thumbnails = zip(names, (_encode_thumbnail(image, decoder) for image in images), strict=True)
    template = jinja2.Template(_PAGE_TEMPLATE, autoescape=True)
    return template.render(
        thumbnails=thumbnails, label_file_name=label_file_name, size=_THUMBNAIL_SIZE
    )


def _encode_thumbnail(image: Any, decoder: ImageDecoder) -> str:
    """Return the first page of `image` as a base64 JPEG."""
    thumbnail = decoder.open_pages(image, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))[0]
    thumbnail.thumbnail((2 * _THUMBNAIL_SIZE, 2 * _THUMBNAIL_SIZE), Image.Resampling.LANCZOS)
    buffer = io.BytesIO()
    thumbnail.save(buffer, "jpeg", quality=90)
    return base64.b64encode(buffer.getvalue()).decode()
