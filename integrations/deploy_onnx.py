"""Prune a timm model, and check and time its ONNX file against the dense model's.

Run it from the repository's root: python -m integrations.deploy_onnx resnet18.a1_in1k photos/ out/
"""

from __future__ import annotations

import argparse
import copy
import sys
from collections.abc import Sequence
from pathlib import Path

import tp_mtlasso as mtl
from integrations import images


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    images.add_arguments(parser)
    parser.add_argument("output", type=Path, help="the folder for dense.onnx and slim.onnx")
    parser.add_argument("--tolerance", type=float, default=0.1, help="output error to accept")
    parser.add_argument("--repeats", type=int, default=100, help="timed runs of each file")
    args = parser.parse_args(argv)

    model, calibration, held_out = images.model_and_images(args)
    args.output.mkdir(parents=True, exist_ok=True)
    dense, example = copy.deepcopy(model), calibration[:1]
    pruner = mtl.MultiTaskLassoPruner(
        model, example, calibration=calibration, target_macs=args.macs, round_to=args.round_to
    )
    print(pruner.step())

    files = [
        mtl.export_onnx(dense, example, args.output / "dense.onnx"),
        mtl.export_onnx(model, example, args.output / "slim.onnx"),
    ]
    batches = list(held_out.split(16))
    faithful = mtl.verify_onnx(files[1], model, batches, tolerance=1e-4, cost="same")
    close = mtl.verify_onnx(files[1], dense, batches, tolerance=args.tolerance)
    print(f"\nAgainst the slim model: {faithful}\nAgainst the dense model: {close}\n")

    seconds = mtl.onnx_latencies(files, example, repeats=args.repeats)
    for file, latency in zip(files, seconds, strict=True):
        print(f"{file.name}: {file.stat().st_size / 1e6:.1f} MB, {1e3 * latency:.2f} ms an image")
    print(f"The slim file runs at {seconds[0] / seconds[1]:.2f} times the speed.")
    if not (faithful and close):
        sys.exit("A check failed. Keep more with --macs, add --samples, or raise --tolerance.")


if __name__ == "__main__":
    try:
        main()
    except mtl.MTLassoError as error:
        sys.exit(str(error))
