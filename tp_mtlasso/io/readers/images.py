"""A reader of the images in a folder, at any depth, as an image viewer shows them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tp_mtlasso.io.readers.folders import read_folder
from tp_mtlasso.io.readers.records import DataRequest, Record
from tp_mtlasso.io.readers.tuning import TUNING
from tp_mtlasso.utils.extras import import_optional

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
# Phones save these, and Pillow needs a plugin for them. They are tried, so that they get a warning.
_PHONE_SUFFIXES = {".heic", ".heif"}


def read_images(request: DataRequest) -> Iterator[Record]:
    """Return an iterator over all the images of a folder, as RGB PIL images, in a random order.

    Hidden files and files of other kinds are skipped, and damaged images with a warning. A
    record's label is the name of its class folder.
    """
    known = import_optional("PIL.Image", "images").registered_extensions()
    suffixes = {suffix for suffix, kind in known.items() if kind in _FORMATS} | _PHONE_SUFFIXES
    return read_folder(request, "images", suffixes, _open_as_displayed)


def _open_as_displayed(path: Path) -> Any:
    """Return the image at `path` turned upright, in RGB, and on white where it is transparent."""
    pillow = import_optional("PIL.Image", "images")
    try:
        with _allow_large_metadata(), pillow.open(path) as stored:
            image = import_optional("PIL.ImageOps", "images").exif_transpose(stored)
    except (SyntaxError, ValueError, pillow.DecompressionBombError) as error:
        raise OSError(error) from error
    if image.mode in ("I", "F"):
        raise OSError("its pixels have 32 bits, and no fixed range")
    if image.mode.startswith("I"):  # This is 16-bit grey, which `convert` would clip to white.
        image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    white = pillow.new("RGBA", image.size, "white")
    return pillow.alpha_composite(white, image.convert("RGBA")).convert("RGB")


@contextmanager
def _allow_large_metadata() -> Iterator[None]:
    """Raise Pillow's limit on a PNG's metadata, which is global, and put it back afterwards."""
    png = import_optional("PIL.PngImagePlugin", "images")
    limit = png.MAX_TEXT_CHUNK
    png.MAX_TEXT_CHUNK = max(limit, TUNING.max_png_metadata_bytes)
    try:
        yield
    finally:
        png.MAX_TEXT_CHUNK = limit
