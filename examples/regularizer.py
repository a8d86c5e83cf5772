"""Does training with the variation norm give a narrower network than weight decay does?

    python examples/regularizer.py [--quick] [--data FOLDER] [--figure PATH]

A ReLU network with two hidden layers learns Fashion-MNIST at 14×14 pixels, for the same number of
steps under each penalty and strength. The lasso then cuts each network to the same total widths,
with no fine-tuning. For each penalty and width, held-out training images choose the strength.
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import fashion_mnist
import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from training import evaluate, sgd

import tp_mtlasso as mtl

Labelled = tuple[Tensor, Tensor]
DECAY, GRADIENT, PROXIMAL = "weight decay", "regularize", "proximal_step"


@dataclass(frozen=True)
class Plan:
    strengths: dict[str, tuple[float, ...]]
    widths: tuple[int, ...] = (256, 64, 40, 24)  # of both layers together; the first is dense
    steps: int = 3000
    seeds: int = 3


FULL = Plan(
    {
        DECAY: (1e-4, 3e-4, 1e-3, 3e-3),
        GRADIENT: (1e-4, 3e-4, 1e-3, 3e-3),
        PROXIMAL: (1e-3, 3e-3, 1e-2, 2e-2),
    }
)
QUICK = Plan({DECAY: (1e-3,), GRADIENT: (1e-3,), PROXIMAL: (5e-2,)}, (128, 48), steps=300, seeds=1)


@dataclass(frozen=True)
class Result:
    """One penalty at one strength. The first axis of each array is that of the seeds."""

    nonzero: np.ndarray  # the neurons that are not exactly zero after training
    variation_norm: np.ndarray
    held_out: np.ndarray  # the accuracy at each width
    test: np.ndarray


def trained(penalty: str, reg: float, plan: Plan, train: Labelled, seed: int) -> nn.Sequential:
    torch.manual_seed(seed)
    images, width = train[0], plan.widths[0] // 2
    model = nn.Sequential(
        *(nn.Linear(images.shape[1], width), nn.ReLU()),
        *(nn.Linear(width, width), nn.ReLU()),
        nn.Linear(width, 10),
    )
    pruner = mtl.MultiTaskLassoPruner(model, images[:2], calibration=images[:64], reg=reg)
    for lr in sgd(
        model,
        *train,
        steps=plan.steps,
        weight_decay=reg if penalty == DECAY else 0.0,
        before_step=lambda: pruner.regularize(model) if penalty == GRADIENT else None,
        seed=seed,
    ):
        if penalty == PROXIMAL:
            pruner.proximal_step(lr)
    return model


def narrowed(dense: nn.Sequential, ratio: float, images: Tensor) -> nn.Sequential:
    slim = copy.deepcopy(dense)
    if ratio:
        mtl.MultiTaskLassoPruner(
            slim, images[:2], calibration=images[:2048], pruning_ratio=ratio, global_pruning=True
        ).step()
    return slim


def measure(penalty: str, reg: float, plan: Plan, data: Sequence[Labelled]) -> Result:
    train, held_out, test = data
    runs = []
    for seed in range(plan.seeds):
        dense = trained(penalty, reg, plan, train, seed)
        models = [narrowed(dense, 1 - width / plan.widths[0], train[0]) for width in plan.widths]
        runs.append(
            (
                sum(int(layer.weight.any(0).sum()) for layer in dense[2::2]),
                mtl.variation_norm(dense, train[0][:2]),
                [evaluate(model, *held_out)[1] for model in models],
                [evaluate(model, *test)[1] for model in models],
            )
        )
    return Result(*map(np.array, zip(*runs, strict=True)))


def best(results: dict[float, Result]) -> tuple[np.ndarray, np.ndarray]:
    """At each width, the strength that is best on the held-out images, and its test accuracies."""
    chosen = np.argmax([result.held_out.mean(0) for result in results.values()], axis=0)
    tests = np.array([result.test for result in results.values()])
    return np.array(list(results))[chosen], tests[chosen, :, np.arange(len(chosen))]


def load(folder: Path | None) -> list[Labelled]:
    """Training, held-out and test images, pooled and flattened."""
    (images, labels), test = (fashion_mnist.load(train=t, folder=folder) for t in (True, False))
    cut = len(images) * 5 // 6
    parts = (images[:cut], labels[:cut]), (images[cut:], labels[cut:]), test
    return [(F.avg_pool2d(x, 2).flatten(1), y) for x, y in parts]


def draw(results: dict[str, dict[float, Result]], widths: Sequence[int], path: Path) -> None:
    figure = Figure((6, 3.4), layout="constrained")
    axes = figure.subplots()
    for (penalty, runs), style in zip(results.items(), ("s:", "^--", "o-"), strict=True):
        tests = best(runs)[1]
        axes.plot(widths, tests.mean(1), style, label=penalty)
        axes.fill_between(widths, tests.min(1), tests.max(1), alpha=0.2)
    axes.set(xlabel="hidden neurons after pruning", ylabel="test accuracy, %", xscale="log")
    axes.set_xticks(widths, map(str, widths))
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=90)


def main(arguments: Sequence[str] | None = None) -> dict[str, dict[float, Result]]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="one short run for each penalty")
    parser.add_argument("--data", type=Path, help="a folder of Fashion-MNIST's gzipped idx files")
    parser.add_argument("--figure", type=Path, default=Path("regularizer.png"))
    options = parser.parse_args(arguments)
    plan, data = QUICK if options.quick else FULL, load(options.data)
    results: dict[str, dict[float, Result]] = {penalty: {} for penalty in plan.strengths}
    print(f"{'':14}strength  nonzero  variation norm  test accuracy at widths {plan.widths}")
    for penalty, strengths in plan.strengths.items():
        for reg in strengths:
            r = results[penalty][reg] = measure(penalty, reg, plan, data)
            sizes = f"{r.nonzero.mean():9.0f}{r.variation_norm.mean():16.1f}"
            print(f"{penalty:14}{reg:8.0e}{sizes}  {r.test.mean(0).round(2)}", flush=True)
    print("\nWith the strength chosen on held-out images: mean ± half the range of the seeds")
    for penalty, runs in results.items():
        cells = zip(*best(runs), strict=True)
        shown = (f"{t.mean():.2f} ± {np.ptp(t) / 2:.2f} ({reg:.0e})" for reg, t in cells)
        print(f"{penalty:14}", *shown, sep="  ")
    draw(results, plan.widths, options.figure)
    return results


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # decayed weights end up there, where arithmetic is slow
    main()
