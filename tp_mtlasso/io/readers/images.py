"""A reader of the images in a folder, at any depth, as an image viewer shows them."""

import glob
import random
import warnings
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tp_mtlasso.errors import DataError, MTLassoWarning
from tp_mtlasso.utils.extras import import_optional

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")


def read_images(folder: Path, count: int, seed: int) -> Iterator[Any]:
    """Return an iterator over up to `count` random images of a folder, as RGB PIL images.

    Hidden files and files of other kinds are skipped, and damaged images with a warning.
    """
    if not folder.is_dir():
        raise DataError(
            f"{folder} is not a folder. This model takes a folder of images, or arrays."
        )
    pillow = import_optional("PIL.Image", "images")
    suffixes = {s for s, kind in pillow.registered_extensions().items() if kind in _FORMATS}
    # `glob` leaves hidden files out, and follows links to folders.
    names = glob.glob("**/*", root_dir=folder, recursive=True)  # noqa: PTH207
    candidates = (folder / name for name in sorted(names, key=str.lower))
    paths = [path for path in candidates if path.suffix.lower() in suffixes and path.is_file()]
    # Each file's rank depends on its name alone, so adding a file does not reshuffle the rest.
    paths.sort(key=lambda path: random.Random(f"{seed} {path.stem.lower()}").random())
    return islice(_open_readable_images(paths, pillow), count)


def _open_readable_images(paths: list[Path], pillow: Any) -> Iterator[Any]:
    """Yield the image at each path, and warn of and skip those that cannot be read.

    `pillow` is the module `PIL.Image`, which is an optional dependency.
    """
    for path in paths:
        try:
            yield _open_as_displayed(path, pillow)
        except (OSError, SyntaxError, pillow.DecompressionBombError) as error:
            warnings.warn(f"{path} is left out: {error}", MTLassoWarning, stacklevel=2)


def _open_as_displayed(path: Path, pillow: Any) -> Any:
    """Return the image at `path` turned upright, in RGB, and on white where it is transparent."""
    with pillow.open(path) as stored:
        image = import_optional("PIL.ImageOps", "images").exif_transpose(stored)
    if image.mode in ("I", "F"):
        raise OSError("its pixels have 32 bits, and no fixed range")
    if image.mode.startswith("I"):  # This is 16-bit grey, which `convert` would clip to white.
        image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    white = pillow.new("RGBA", image.size, "white")
    return pillow.alpha_composite(white, image.convert("RGBA")).convert("RGB")
