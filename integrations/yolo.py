"""Prune an ultralytics detector on a folder of images, export it in int8, and fine-tune it.

It needs `pip install ultralytics`, which is under the AGPL. Run it from the repository's root:

    python -m integrations.yolo best.pt --images photos/ -o slim/
"""

from __future__ import annotations

import argparse
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from ultralytics import YOLO
from ultralytics.data.augment import LetterBox
from ultralytics.data.utils import IMG_FORMATS
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.utils.patches import imread

import tp_mtlasso as mtl


class SlimTrainer(DetectionTrainer):
    """A trainer for a pruned detector. The usual one rebuilds the dense model from its YAML."""

    def get_model(self, cfg: Any = None, weights: Any = None, verbose: bool = True) -> nn.Module:
        """Return the loaded model itself, which must have the data set's classes."""
        if weights.model[-1].nc != self.data["nc"]:
            raise ValueError("The data set has other classes than the model. Train, then prune.")
        return weights.float().requires_grad_(True)


def read_images(folder: Path, size: int, count: int) -> Tensor:
    """Return up to `count` random images from `folder`, prepared as `YOLO.predict` does it."""
    paths = sorted(path for path in folder.rglob("*") if path.suffix[1:].lower() in IMG_FORMATS)
    if not paths:
        raise SystemExit(f"There are no images in {folder}.")
    fit_into_square, images = LetterBox(size), []
    for path in random.Random(0).sample(paths, min(count, len(paths))):
        if (pixels := imread(str(path))) is None:
            raise SystemExit(f"{path} cannot be read as an image.")
        images.append(torch.from_numpy(fit_into_square(image=pixels)))
    return torch.stack(images).flip(3).permute(0, 3, 1, 2) / 255  # OpenCV reads blue first.


def compress(weights: Path, images: Tensor, output: Path, **target: Any) -> mtl.PruningReport:
    """Prune the detector in `weights`, and write `output` with its float32 and int8 ONNX files."""
    yolo = YOLO(weights)
    # The layer that turns a distribution into a distance is a constant, which the loss relies on.
    yolo.model.requires_grad_(True).model[-1].dfl.requires_grad_(False)
    pruner = mtl.MultiTaskLassoPruner(
        yolo.model, images[:1], calibration=images, int8=True, **target
    )
    print(report := pruner.step())
    yolo.save(output)
    int8_file = pruner.export_onnx(output.with_suffix(".int8.onnx"))

    # Ultralytics reads the class names and the image size from the metadata of its own export.
    float_file = YOLO(output).export(format="onnx", imgsz=images.shape[-1], simplify=False)
    graph = onnx.load(int8_file)
    graph.metadata_props.extend(onnx.load(float_file).metadata_props)
    onnx.save(graph, int8_file)
    _, exact, rounded = report.int8
    print(f"The faster file is {int8_file if rounded.speedup > exact.speedup else float_file}.")
    return report


def fine_tune(weights: Path, data: Path, size: int, epochs: int) -> Path:
    """Train the slim detector in `weights` on a labelled data set, and return its best weights."""
    yolo = YOLO(weights)
    # The defaults are for training from scratch, and would first undo much of the refit.
    gentle = {"optimizer": "AdamW", "lr0": 2e-4, "warmup_epochs": 0}
    folder = {"project": weights.parent.resolve(), "name": "training"}
    yolo.train(SlimTrainer, data=data, imgsz=size, epochs=epochs, plots=False, **gentle, **folder)
    return Path(yolo.trainer.best)


def main(argv: Sequence[str] | None = None) -> None:
    """Write `slim.pt` and its ONNX files, and with `--data` a fine-tuned `tuned.pt` and its own."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("weights", type=Path, help="a trained detector that you trust (.pt)")
    parser.add_argument("--images", type=Path, required=True, help="a folder of typical images")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a new folder")
    parser.add_argument("--quality", choices=("close", "changed"), default="close")
    parser.add_argument("--macs", type=float, help="the share to keep, in place of a quality")
    parser.add_argument("--size", type=int, default=640, help="the images' side in pixels")
    parser.add_argument("--samples", type=int, default=256, help="images to prune and judge on")
    parser.add_argument("--data", type=Path, help="a labelled data set's YAML, to fine-tune on")
    parser.add_argument("--epochs", type=int, default=10, help="epochs of fine-tuning")
    args = parser.parse_args(argv)
    if args.output.exists() and any(args.output.iterdir()):
        parser.error(f"{args.output} is not empty. Choose a new folder.")

    images, slim = read_images(args.images, args.size, args.samples), args.output / "slim.pt"
    args.output.mkdir(parents=True, exist_ok=True)
    target = {"quality": args.quality} if args.macs is None else {"target_macs": args.macs}
    compress(args.weights, images, slim, factorize=True, **target)
    if args.data:
        best = fine_tune(slim, args.data, args.size, args.epochs)
        print("The next verdict compares the fine-tuned model with its own int8 file.")
        compress(best, images, args.output / "tuned.pt", pruning_ratio=0)


if __name__ == "__main__":
    main()
