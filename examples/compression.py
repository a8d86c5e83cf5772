"""The lasso narrows a network and keeps its loss and cost: section 7.3 and Table 1 of the paper.

    python examples/compression.py [--quick] [--data FOLDER] [--figure PATH]

The paper compresses VGG-19 and AlexNet, trained on CIFAR-10. This is a different, much smaller
network: two convolutions and a wide ReLU head, trained here with weight decay on Fashion-MNIST.
Its head is compressed with `lam_ratio` at several stages of training.
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import fashion_mnist
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from training import evaluate, sgd

import tp_mtlasso as mtl

Labelled = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Plan:
    width: int = 512
    stages: tuple[int, ...] = (300, 1000, 3000, 6000, 10_000)  # steps of one run
    weight_decay: float = 2e-3
    calibration: int = 8192
    lam_ratios: tuple[float, ...] = (1e-5, 1e-4, 1e-3)  # all at the end; before that, the first


QUICK = Plan(width=64, stages=(60, 600), weight_decay=1e-2, calibration=1024, lam_ratios=(1e-5,))


@dataclass(frozen=True)
class Result:
    steps: int
    lam_ratio: float
    report: mtl.PruningReport
    losses: tuple[float, float]  # on the training set, before and after
    accuracies: tuple[float, float]  # on the test set

    @property
    def gap(self) -> float:
        """The share of the cost that compression removed. At an optimum, none can be."""
        return 1 - self.report.cost_after / self.report.cost_before


def network(width: int) -> nn.Sequential:
    body = nn.Sequential(
        *(nn.Conv2d(1, 16, 5, stride=2), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, stride=2), nn.ReLU()),
        nn.Flatten(),
    )
    model = nn.Sequential()
    model.body = body
    model.fc1, model.relu1 = nn.Linear(16 * 5 * 5, width), nn.ReLU()
    model.fc2, model.relu2 = nn.Linear(width, width), nn.ReLU()
    model.fc3 = nn.Linear(width, 10)
    return model.to(memory_format=torch.channels_last)


def compress(
    dense: nn.Module, calibration: Tensor, lam_ratio: float
) -> tuple[nn.Module, mtl.PruningReport]:
    slim = copy.deepcopy(dense)
    pruner = mtl.MultiTaskLassoPruner(
        slim,
        calibration[:2],
        calibration=calibration,
        lam_ratio=lam_ratio,
        ignored_layers=[slim.body],
    )
    return slim, pruner.step()


def run(plan: Plan, train: Labelled, test: Labelled) -> list[Result]:
    torch.manual_seed(0)
    dense, results, last = network(plan.width), [], plan.stages[-1]
    for step, _ in enumerate(sgd(dense, *train, steps=last, weight_decay=plan.weight_decay), 1):
        if step not in plan.stages:
            continue
        loss, accuracy = evaluate(dense, *train)[0], evaluate(dense, *test)[1]
        for lam_ratio in plan.lam_ratios if step == last else plan.lam_ratios[:1]:
            slim, report = compress(dense, train[0][: plan.calibration], lam_ratio)
            losses = loss, evaluate(slim, *train)[0]
            accuracies = accuracy, evaluate(slim, *test)[1]
            results.append(Result(step, lam_ratio, report, losses, accuracies))
            print(row(results[-1]), flush=True)
    return results


HEADER = (
    " steps lam_ratio   fc1: r_Φ r_Ψ  bound kept   fc2: r_Φ r_Ψ  bound kept"
    "     training loss   test accuracy   cost: before, balanced, after     gap"
)


def row(result: Result) -> str:
    report = result.report
    layers = "".join(
        f"{layer.rank_features:11}{layer.rank_targets:4}{layer.bound:7}{layer.width_after:5}"
        for layer in report.layers
    )
    return (
        f"{result.steps:6}{result.lam_ratio:10.0e}{layers}"
        f"{result.losses[0]:9.4f} → {result.losses[1]:.4f}"
        f"{result.accuracies[0]:8.2f} → {result.accuracies[1]:.2f}"
        f"{report.cost_before:15.2f}{report.cost_balanced:10.2f}{report.cost_after:7.2f}"
        f"{result.gap:8.2%}"
    )


def draw(results: list[Result], path: Path) -> None:
    results = [result for result in results if result.lam_ratio == results[0].lam_ratio]
    steps, reports = [r.steps for r in results], [r.report for r in results]
    figure = Figure((9, 3.2), layout="constrained")
    costs, widths = figure.subplots(1, 2)
    costs.plot(steps, [100 * r.gap for r in results], "o-", label="by the lasso and rebalancing")
    balanced = [100 * (1 - r.cost_balanced / r.cost_before) for r in reports]
    costs.plot(steps, balanced, "s--", label="by rebalancing alone")
    costs.set(ylabel="weight-decay cost removed, %", ylim=(0, None))
    for i, (layer, style) in enumerate(zip(reports[0].layers, ("o-", "s--"), strict=True)):
        widths.plot(steps, [r.layers[i].width_after for r in reports], style, label=layer.name)
    widths.set(ylabel=f"neurons kept, of {layer.width_before}", ylim=(0, layer.width_before))
    for axes in (costs, widths):
        axes.set_xlabel("training steps")
        axes.grid(alpha=0.25)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=90)


def main(arguments: Sequence[str] | None = None) -> list[Result]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a narrow head, stronger decay")
    parser.add_argument("--data", type=Path, help="a folder of Fashion-MNIST's gzipped idx files")
    parser.add_argument("--figure", type=Path, default=Path("compression.png"))
    options = parser.parse_args(arguments)
    train, test = (fashion_mnist.load(train=part, folder=options.data) for part in (True, False))
    if options.quick:
        train = train[0][:4000], train[1][:4000]
    print(HEADER)
    results = run(QUICK if options.quick else Plan(), train, test)
    draw(results, options.figure)
    return results


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # decayed weights end up there, where arithmetic is slow
    main()
