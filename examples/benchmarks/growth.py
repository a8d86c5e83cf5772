"""How the time of a step grows with depth, data and width, and where it goes.

The model is a residual network with random weights on 32×32 images, pruned to half of every width.
A pass is the time that the dense model takes for all the calibration data, in the same run.
"""

from __future__ import annotations

import argparse
import pkgutil
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import tp_mtlasso as mtl

# The function under which each part of the work is done. None of them calls another.
PARTS = {
    "tracing": "tp_mtlasso.pipeline.analyse",
    "weighing": "tp_mtlasso.calibration.calibration.measure_influence",
    "forward": "tp_mtlasso.calibration.passes.Passes.pair_calls",
    "moments": "tp_mtlasso.numerics.regression.moments.Accumulator.add",
    "choosing": "tp_mtlasso.numerics.regression.selection.Selector.choose",
    "refitting": "tp_mtlasso.compression.reconstruction.sweep.refit",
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


@dataclass(frozen=True)
class Timing:
    seconds: float
    passes: float
    shares: dict[str, float]


def seconds_of(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def measure(blocks: int, samples: int, width: int) -> Timing:
    torch.manual_seed(0)
    model, images = network(blocks, width), torch.randn(samples, 3, 32, 32)
    with torch.no_grad():
        forward = min(seconds_of(lambda: list(map(model, images.split(256)))) for _ in range(3))
    spent: dict[str, float] = defaultdict(float)

    def clocked(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **keywords: Any) -> Any:
            start = time.process_time()
            result = function(*args, **keywords)
            spent[part] += time.process_time() - start
            return result

        return call

    pruner = mtl.MultiTaskLassoPruner(model, images[:2], calibration=images, pruning_ratio=0.5)
    with ExitStack() as patches:
        for part, name in PARTS.items():
            patches.enter_context(mock.patch(name, clocked(part, pkgutil.resolve_name(name))))
        seconds = seconds_of(pruner.step)
    shares = {part: spent[part] / seconds for part in PARTS}
    return Timing(seconds, seconds / forward, shares | {"other": 1 - sum(shares.values())})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=4)
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--width", type=int, default=64)
    options = parser.parse_args()
    warnings.simplefilter("ignore", mtl.MTLassoWarning)
    measure(1, 16, options.width)  # the first call pays for imports
    print(
        " blocks samples width  seconds  passes"
        + "".join(f"{part:>10}" for part in (*PARTS, "other"))
    )
    for deeper, more, wider in ((1, 1, 1), (10, 1, 1), (1, 10, 1), (1, 1, 4)):
        blocks, samples = deeper * options.blocks, more * options.samples
        timing = measure(blocks, samples, width := wider * options.width)
        shares = "".join(f"{share:10.0%}" for share in timing.shares.values())
        sizes = f"{blocks:7}{samples:8}{width:6}"
        print(f"{sizes}{timing.seconds:9.1f}{timing.passes:8.1f}{shares}", flush=True)
