"""How the time of a step grows with depth and with data, and where it goes.

The model is a residual network with random weights on 32×32 images, pruned to half of every
width. Times are processor seconds on one thread, which other programs disturb least.
"""

from __future__ import annotations

import argparse
import cProfile
import pstats
import time
import warnings

import torch
from torch import Tensor, nn

import tp_mtlasso as mtl

# The function under which each part of the work is done, as (file, name).
PARTS = {
    "tracing": ("job.py", "__init__"),
    "weighing": ("influence.py", "measure_influence"),
    "statistics": ("fitting.py", "pose"),
    "choosing": ("selection.py", "choose"),
    "refitting": ("refit.py", "refit"),
}


class Block(nn.Sequential):
    def __init__(self, width: int) -> None:
        first, second = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        super().__init__(first, nn.BatchNorm2d(width), nn.ReLU(), second, nn.BatchNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        return (x + super().forward(x)).relu()


def network(blocks: int, width: int) -> nn.Module:
    stem = [nn.Conv2d(3, width, 4, stride=4), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)]
    return nn.Sequential(*stem, *(Block(width) for _ in range(blocks)), *head).eval()


def measure(blocks: int, samples: int, width: int) -> str:
    torch.manual_seed(0)
    model, images = network(blocks, width), torch.randn(samples, 3, 32, 32)
    start = time.process_time()
    with torch.no_grad():
        for batch in images.split(64) * 3:
            model(batch)
    forward = (time.process_time() - start) / 3

    profile, start = cProfile.Profile(time.process_time), time.process_time()
    pruner = mtl.MultiTaskLassoPruner(model, images[:2], calibration=images, pruning_ratio=0.5)
    profile.runcall(pruner.step)
    seconds = time.process_time() - start
    spent = pstats.Stats(profile).stats  # type: ignore[attr-defined]
    shares = [
        sum(
            row[3]
            for (path, _, name), row in spent.items()
            if path.endswith(file) and name == wanted
        )
        / seconds
        for file, wanted in PARTS.values()
    ]
    figures = "".join(f"{share:12.0%}" for share in (*shares, 1 - sum(shares)))
    return f"{blocks:7}{samples:8}{seconds:9.1f}{seconds / forward:8.1f}{figures}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--width", type=int, default=32)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", mtl.MTLassoWarning)
    measure(1, 16, options.width)  # the first call pays for imports
    print(" blocks samples  seconds  passes" + "".join(f"{part:>12}" for part in (*PARTS, "other")))
    for deeper, more in ((1, 1), (10, 1), (1, 10)):
        print(measure(deeper * options.blocks, more * options.samples, options.width), flush=True)
