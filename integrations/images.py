"""A timm model and a folder of images for it, as the recipes for vision take them."""

from __future__ import annotations

import argparse
import random
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

_SUFFIXES = {
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=_with_source, help="resnet18.a1_in1k, timm/resnet18.a1_in1k, or a folder"
    )
    parser.add_argument("images", type=Path, help="a folder of images, at any depth; no labels")
    parser.add_argument("--samples", type=int, default=512, help="images to calibrate on")
    parser.add_argument("--held-out", type=int, default=64, help="other images, to check on")
    parser.add_argument("--macs", type=float, default=0.5, help="share of the MACs to keep")
    parser.add_argument("--round-to", type=int, default=16, help="widths are multiples of this")


def _with_source(name: str) -> str:
    """timm wants a prefix on a folder, and on a name from the Hugging Face Hub."""
    if Path(name, "config.json").is_file():
        return f"local-dir:{name}"
    return f"hf-hub:{name}" if "/" in name and ":" not in name else name


def model_and_images(args: argparse.Namespace) -> tuple[nn.Module, Tensor, Tensor]:
    """The pretrained model, the images to calibrate on, and those held out."""
    if min(args.samples, args.held_out) < 1:
        sys.exit("--samples and --held-out must be positive.")
    paths = image_paths(args.images)
    try:
        model = timm.create_model(args.model, pretrained=True).eval()
    except (RuntimeError, OSError, ValueError) as error:
        sys.exit(f"Cannot load the timm model {args.model}: {error}")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images: list[Tensor] = []
    while paths and len(images) < args.samples + args.held_out:
        try:
            images.append(transform(read_image(path := paths.pop())))
        except (OSError, Image.DecompressionBombError) as error:
            print(f"Skipping {path}: {error}", file=sys.stderr)
    if len(images) < 4:
        sys.exit(f"{args.images} has {len(images)} readable image(s). Pruning needs hundreds.")
    held = max(len(images) * args.held_out // (args.samples + args.held_out), 1)
    return model, torch.stack(images[held:]), torch.stack(images[:held])


def image_paths(folder: Path) -> list[Path]:
    """Shuffled, since folders are often sorted by class. Hidden and other files are left out."""
    if not folder.is_dir():
        sys.exit(f"{folder} is not a folder.")
    paths = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in _SUFFIXES
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    random.Random(0).shuffle(paths)
    return paths


def read_image(path: Path) -> Image.Image:
    """As a viewer shows it: upright, in RGB, and on white where it is transparent."""
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
