"""Is it better to cut a little less, and let a proximal step remove the rest while distilling?

    python -m examples.benchmarks.proximal [--data FOLDER]

Every variant reaches the same MACs in the same number of steps. Half of the steps of the two-stage
ones are plain SGD, in whose coordinates the proximal step is exact, and half are `recover`'s.
"""

import argparse
import copy
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

import tp_mtlasso as mtl
from examples import fashion_mnist
from examples.training import sgd

MARGIN, RATE, BATCH = 1.2, 0.01, 32
STRENGTHS = (0.0, 0.003, 0.03, 0.3)


def in_one_cut(dense: nn.Module, x: Tensor, macs: float, steps: int) -> nn.Module:
    slim = copy.deepcopy(dense)
    mtl.MultiTaskLassoPruner(slim, x[:2], calibration=x, target_macs=macs, recover=steps).step()
    return slim


def in_two_cuts(dense: nn.Module, x: Tensor, macs: float, steps: int, reg: float) -> nn.Module:
    slim = in_one_cut(dense, x, MARGIN * macs, 0)
    pruner = mtl.MultiTaskLassoPruner(slim, x[:2], calibration=x, target_macs=1 / MARGIN, reg=reg)
    optimizer = torch.optim.SGD(slim.parameters(), RATE, momentum=0.9)
    with torch.no_grad():
        targets = dense(x)
    for _ in range(steps // 2):
        batch = torch.randint(len(x), (BATCH,))
        optimizer.zero_grad()
        ((slim(x[batch]) - targets[batch]).square().mean() / targets.var()).backward()
        nn.utils.clip_grad_norm_(slim.parameters(), 0.3)
        optimizer.step()
        pruner.proximal_step(RATE)
    pruner.step()
    mtl.recover(slim, dense, x, steps=steps // 2)
    return slim


def variants(
    dense: nn.Module, x: Tensor, macs: float, steps: int
) -> Iterator[tuple[str, nn.Module]]:
    yield "one cut", in_one_cut(dense, x, macs, steps)
    for reg in STRENGTHS:
        torch.manual_seed(0)
        yield f"two cuts, reg={reg:g}", in_two_cuts(dense, x, macs, steps, reg)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, help="a folder with Fashion-MNIST's idx files")
    folder = parser.parse_args().data
    warnings.simplefilter("ignore", mtl.MTLassoWarning)
    (images, labels), (test, _) = (
        fashion_mnist.load(train=t, folder=folder) for t in (True, False)
    )
    torch.manual_seed(0)
    convolutions = [nn.Conv2d(a, b, 3, 2, 1) for a, b in ((1, 16), (16, 32), (32, 64))]
    layers = [part for layer in convolutions for part in (layer, nn.ReLU())]
    dense = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 64), nn.ReLU(), nn.Linear(64, 10))
    list(sgd(dense, images, labels, steps=1000, weight_decay=5e-4))
    for name, slim in variants(dense.eval(), images[:2048], 0.2, 600):
        with torch.no_grad():
            error = (slim(test) - dense(test)).norm() / dense(test).norm()
        print(f"{name}: output error {error:.4f} on the test images", flush=True)


if __name__ == "__main__":
    main()
