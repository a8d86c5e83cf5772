"""Prune a pretrained timm model on a folder of images, into one file that `load` reads.

Run it from the repository's root:
python -m integrations.prune_timm resnet18.a1_in1k photos/ slim.safetensors
"""

from __future__ import annotations

import argparse
import copy
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

import tp_mtlasso as mtl
from integrations import images


@torch.no_grad()
def scores(model: nn.Module, pictures: Tensor) -> Tensor:
    return torch.cat([model(batch) for batch in pictures.split(16)])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    images.add_arguments(parser)
    parser.add_argument("output", type=Path, help="the safetensors file to write")
    parser.add_argument("--plot", type=Path, help="where to save a picture of the report")
    args = parser.parse_args(argv)

    model, calibration, held_out = images.model_and_images(args)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    dense = copy.deepcopy(model)
    dense_classes, example = scores(model, held_out).argmax(1), calibration[:1]
    pruner = mtl.MultiTaskLassoPruner(
        model, example, calibration=calibration, target_macs=args.macs, round_to=args.round_to
    )
    print(report := pruner.step())
    mtl.save(pruner, args.output)
    if args.plot:
        report.plot(args.plot)

    # Wherever the slim model is needed, this line brings it back into any dense model of its kind.
    slim = mtl.load(dense, args.output, example).eval()
    same = int((scores(slim, held_out).argmax(1) == dense_classes).sum())
    print(
        f"Wrote {args.output}. Same class as the dense model on {same} of {len(held_out)} held out."
    )


if __name__ == "__main__":
    try:
        main()
    except mtl.MTLassoError as error:
        sys.exit(str(error))
