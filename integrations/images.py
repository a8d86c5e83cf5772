"""A timm model and a folder of images for it, as the recipes for vision take them."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

from tp_mtlasso.sources.source import Request
from tp_mtlasso.sources.timm import TimmSource


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="resnet18.a1_in1k, timm/resnet18.a1_in1k, or a folder")
    parser.add_argument("images", type=Path, help="a folder of images, at any depth; no labels")
    parser.add_argument("--samples", type=int, default=512, help="images to calibrate on")
    parser.add_argument("--held-out", type=int, default=64, help="other images, to check on")
    parser.add_argument("--macs", type=float, default=0.5, help="share of the MACs to keep")
    parser.add_argument("--round-to", type=int, default=16, help="widths are multiples of this")


def model_and_images(args: argparse.Namespace) -> tuple[nn.Module, Tensor, Tensor]:
    """The pretrained model, the images to calibrate on, and those held out."""
    if min(args.samples, args.held_out) < 1:
        sys.exit("--samples and --held-out must be positive.")
    source = TimmSource.pretrained(args.model, None)
    images = source.samples(Request(args.images, args.samples + args.held_out))
    if len(images) < 4:
        sys.exit(f"{args.images} has {len(images)} readable image(s). Pruning needs hundreds.")
    held = max(len(images) * args.held_out // (args.samples + args.held_out), 1)
    return source.model.eval(), torch.cat(images[held:]), torch.cat(images[:held])
