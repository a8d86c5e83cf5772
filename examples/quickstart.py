"""Train a wide network on scikit-learn's digits, prune it, export it, and check the file."""

from __future__ import annotations

import argparse
import copy
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
import torch_pruning as tp
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import tp_mtlasso as mtl

WIDTH = 512


def digits() -> list[Tensor]:
    """Training images, test images, training labels and test labels."""
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split((images / 16).astype("float32"), labels, random_state=0)
    return [torch.from_numpy(part) for part in parts]


def train(images: Tensor, labels: Tensor, epochs: int) -> nn.Sequential:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(64, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 10)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
    return model.eval()


def by_magnitude(dense: nn.Sequential, example: Tensor, widths: list[int]) -> nn.Sequential:
    """A copy that Torch-Pruning's magnitude criterion has cut to `widths`."""
    model = copy.deepcopy(dense)
    # Torch-Pruning rounds down, so aim half a neuron high.
    ratios = {model[2 * i]: max(1 - (width + 0.5) / WIDTH, 0) for i, width in enumerate(widths)}
    importance = tp.importance.GroupMagnitudeImportance()
    tp.pruner.BasePruner(
        model, (example,), importance, pruning_ratio_dict=ratios, ignored_layers=[model[-1]]
    ).step()
    return model


@torch.no_grad()
def tabulate(models: dict[str, nn.Sequential], images: Tensor, labels: Tensor) -> None:
    expected = models["dense"](images)
    print(f"{'widths':>22}{'test accuracy':>16}{'output error':>15}{'weight-decay cost':>20}")
    for name, model in models.items():
        outputs = model(images)
        widths = f"{model[0].out_features}, {model[2].out_features}"
        accuracy = (outputs.argmax(1) == labels).float().mean()
        error = (outputs - expected).norm() / expected.norm()
        cost = mtl.weight_decay_cost(model)
        print(f"{name:12}{widths:>10}{accuracy:>16.2%}{error:>15.4f}{cost:>20.1f}")


def main(tolerance: float, epochs: int, path: Path) -> None:
    images, test_images, labels, test_labels = digits()
    dense, example = train(images, labels, epochs), images[:2]

    slim = copy.deepcopy(dense)
    report = mtl.MultiTaskLassoPruner(slim, example, calibration=images, tolerance=tolerance).step()
    print(report, end="\n\n")

    magnitude = by_magnitude(dense, example, [layer.width_after for layer in report.layers])
    tabulate({"dense": dense, "tp-mtlasso": slim, "magnitude": magnitude}, test_images, test_labels)

    mtl.export_onnx(slim, example, path)
    same = mtl.verify_onnx(path, slim, test_images, tolerance=1e-4, cost="same")
    close = mtl.verify_onnx(path, dense, test_images, tolerance=2 * tolerance)
    print(f"\nThe ONNX file against the slim model:\n{same}\n\nAnd against the dense one:\n{close}")
    if not (same.passed and close.passed):
        raise SystemExit(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tolerance", type=float, default=0.02, help="of the output error")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--output", type=Path, help="where to keep the ONNX file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(options.tolerance, options.epochs, options.output or Path(folder, "slim.onnx"))
