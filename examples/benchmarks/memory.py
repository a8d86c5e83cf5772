"""The peak memory of a step against its `memory_limit`, on torchvision's models at 224 pixels.

The weights and images are random, since memory does not depend on them. The peak is that of the
process's resident memory, less what it held before the step: the libraries, the model, the images
and the pruner's copy of them.
"""

from __future__ import annotations

import argparse
import threading
import time
import warnings
from collections.abc import Callable

import psutil
import torch
import torchvision
from torch import nn

import tp_mtlasso as mtl


def resnet50() -> tuple[nn.Module, list[nn.Module]]:
    """The model, and the layers to ignore: none."""
    return torchvision.models.resnet50(), []


def vgg11() -> tuple[nn.Module, list[nn.Module]]:
    """Only the last convolution is pruned: the one that feeds the Linear of 25,088 inputs."""
    model = torchvision.models.vgg11()
    return model, [*model.features[:-3], model.classifier]


MODELS = {"resnet50": resnet50, "vgg11": vgg11}


def peak_bytes(work: Callable[[], object]) -> int:
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    try:
        work()
    finally:
        done.set()
    return max(sizes) - sizes[0]


def main(name: str, count: int, limit: str) -> None:
    torch.manual_seed(0)
    model, ignored = MODELS[name]()
    images = (torch.randn(3, 224, 224) for _ in range(count))
    pruner = mtl.MultiTaskLassoPruner(
        model.eval(),
        torch.zeros(1, 3, 224, 224),
        calibration=images,
        pruning_ratio=0.5,
        ignored_layers=ignored,
        memory_limit=limit,
    )
    start = time.perf_counter()
    peak = peak_bytes(pruner.step)
    seconds = time.perf_counter() - start
    print(f"{name}, {count} images, limit {limit}: peak {peak / 1e9:.2f} GB, {seconds:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--limit", default="4GB")
    options = parser.parse_args()
    warnings.simplefilter("ignore", mtl.MTLassoWarning)
    try:
        main(options.model, options.images, options.limit)
    except mtl.MemoryLimitError as refusal:
        parser.exit(1, f"{refusal}\n")
