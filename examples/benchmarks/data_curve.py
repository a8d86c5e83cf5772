"""How much accuracy does recovery bring back, for each amount of unlabelled data?

    python -m examples.benchmarks.data_curve [--data FOLDER] [--picture FILE]

A Fashion-MNIST CNN is cut to half a per cent of its MACs, with and without the default recovery.
"""

import argparse
import copy
import time
import warnings
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import tp_mtlasso as mtl
from examples import fashion_mnist
from examples.training import evaluate, sgd

MACS = 0.005
COUNTS = (500, 2000, 8000, 32000)


def train_dense_model(images: Tensor, labels: Tensor) -> nn.Module:
    """Return a small CNN, trained on the labelled images."""
    torch.manual_seed(0)
    convolutions = [nn.Conv2d(a, b, 3, 2, 1) for a, b in ((1, 32), (32, 64), (64, 128))]
    layers = [part for layer in convolutions for part in (layer, nn.ReLU())]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 64), nn.ReLU(), nn.Linear(64, 10))
    list(sgd(model, images, labels, steps=1500, weight_decay=5e-4))
    return model.eval()


def prune(dense: nn.Module, images: Tensor, *, recover: bool) -> nn.Module:
    """Return a slim copy of `dense` that has seen only `images`."""
    slim, options = copy.deepcopy(dense), {"target_macs": MACS, "factorize": True}
    data = images.split(250)
    mtl.MultiTaskLassoPruner(slim, images[:1], calibration=data, recover=recover, **options).step()
    return slim


def plot(dense: float, curves: dict[str, list[float]], path: Path) -> None:
    """Draw each method's accuracies against `COUNTS`, under a line for the dense model."""
    figure = Figure((5.5, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(dense, color="grey", linestyle="--", label="dense")
    for name, accuracies in curves.items():
        axes.plot(COUNTS, accuracies, "o-", label=name)
    axes.set(xscale="log", xlabel="unlabelled images", ylabel="test accuracy (%)")
    axes.set_xticks(COUNTS, [f"{count:,}" for count in COUNTS])
    axes.minorticks_off()
    axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, help="a folder with Fashion-MNIST's idx files")
    parser.add_argument("--picture", type=Path, default=Path("data_curve.png"))
    args = parser.parse_args()
    warnings.simplefilter("ignore", mtl.MTLassoWarning)
    train, test = (fashion_mnist.load(train=t, folder=args.data) for t in (True, False))
    dense = train_dense_model(*train)
    print(f"dense: {(before := evaluate(dense, *test)[1]):.1f}%", flush=True)
    curves: dict[str, list[float]] = {"refit alone": [], "with recovery": []}
    for count in COUNTS:
        for name, accuracies in curves.items():
            start = time.process_time()
            slim = prune(dense, train[0][:count], recover=name == "with recovery")
            seconds = time.process_time() - start
            accuracies.append(evaluate(slim, *test)[1])
            print(f"{count:,} images, {name}: {accuracies[-1]:.1f}% in {seconds:.0f} s", flush=True)
    plot(before, curves, args.picture)


if __name__ == "__main__":
    main()
