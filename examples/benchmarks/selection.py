"""What each part of the selection is worth: five ways to choose neurons, all with the same refit.

Trains a wide MLP and a small CNN on Fashion-MNIST, and prints the output error and the accuracy
on the test images after each has been pruned, as the mean over several calibration sets.
"""

from __future__ import annotations

import argparse
import copy
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import mean

import torch
import torch_pruning as tp
from torch import Tensor, nn

import tp_mtlasso as mtl
from examples import fashion_mnist
from examples.training import sgd

MAGNITUDE = "magnitude with refit"
SELECTIONS = {
    "plain lasso": "lasso",
    "reweighted lasso": "reweighted",
    "reweighted and polished": "polished",
    "greedy alone": "greedy",
}


def mlp() -> nn.Sequential:
    hidden = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(512, 10))


def cnn() -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in ((1, 32), (32, 64), (64, 64)):
        convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, 10))


NETWORKS: dict[str, tuple[Callable[[], nn.Sequential], tuple[float, ...]]] = {
    "MLP": (mlp, (0.75, 0.95)),
    "CNN": (cnn, (0.5, 0.75)),
}


def pruned(dense: nn.Sequential, calibration: Tensor, ratio: float, method: str) -> nn.Module:
    model, example = copy.deepcopy(dense), calibration[:2]
    if method == MAGNITUDE:
        importance = tp.importance.GroupMagnitudeImportance()
        stock = tp.pruner.BasePruner(
            model, (example,), importance, pruning_ratio=ratio, ignored_layers=[model[-1]]
        )
        stock.step()
        mtl.refit(stock, dense, calibration)
    else:
        mtl.MultiTaskLassoPruner(
            model,
            example,
            calibration=calibration,
            pruning_ratio=ratio,
            selection=SELECTIONS[method],
        ).step()
    return model


@torch.no_grad()
def logits(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([model(batch) for batch in images.split(250)])


def main(folder: Path | None, steps: int, samples: int, repeats: int) -> None:
    images, labels = fashion_mnist.load(train=True, folder=folder)
    test_images, test_labels = fashion_mnist.load(train=False, folder=folder)
    for name, (build, ratios) in NETWORKS.items():
        torch.manual_seed(0)
        dense = build()
        for _ in sgd(dense, images, labels, steps=steps, lr=0.1, weight_decay=5e-4):
            pass
        expected = logits(dense.eval(), test_images)
        print(f"\n{name}, dense: {(expected.argmax(1) == test_labels).double().mean():.2%}")
        for ratio in ratios:
            for method in (MAGNITUDE, *SELECTIONS):
                slims = (pruned(dense, x, ratio, method) for x in images.split(samples)[:repeats])
                found = [logits(slim, test_images) for slim in slims]
                error = mean(float((y - expected).norm() / expected.norm()) for y in found)
                accuracy = mean(float((y.argmax(1) == test_labels).double().mean()) for y in found)
                print(f"  ratio {ratio:<6}{method:26}{error:8.4f}{accuracy:9.2%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with Fashion-MNIST's four idx files")
    parser.add_argument("--steps", type=int, default=1000, help="of training")
    parser.add_argument("--samples", type=int, default=2048, help="in each calibration set")
    parser.add_argument("--repeats", type=int, default=3, help="how many calibration sets")
    options = parser.parse_args()
    warnings.simplefilter("ignore", mtl.MTLassoWarning)
    main(options.data, options.steps, options.samples, options.repeats)
