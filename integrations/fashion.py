"""A small CNN on Fashion-MNIST, which stands for your model in the recipes that train one."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples import fashion_mnist

Split = tuple[Tensor, Tensor]  # images and labels


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options for the data and for training the dense model to `parser`."""
    parser.add_argument("--data", type=Path, help="a folder with Fashion-MNIST's four idx files")
    parser.add_argument("--samples", type=int, default=2048, help="images to calibrate on")
    parser.add_argument("--steps", type=int, default=1000, help="steps to train the dense model")


def train_dense_model(args: argparse.Namespace) -> tuple[nn.Sequential, Split, Split]:
    """Train a small CNN, and return it with the training set and the test set."""
    train, test = (fashion_mnist.load(train=flag, folder=args.data) for flag in (True, False))
    torch.manual_seed(0)
    model = nn.Sequential(
        *_make_block(1, 32, stride=2),
        *_make_block(32, 64, stride=2),
        *_make_block(64, 64, stride=2),
        nn.Flatten(),
        nn.Linear(64 * 4 * 4, 256),
        nn.ReLU(),
        nn.Linear(256, 10),
    )
    fit(model, train, args.steps, learning_rate=0.1)
    return model, train, test


def fit(model: nn.Module, data: Split, steps: int, learning_rate: float) -> None:
    """Train `model` in place with SGD on a one-cycle schedule, and leave it in eval mode."""
    # The optimizer is new each time, since every cut replaces the parameters.
    optimizer = torch.optim.SGD(model.parameters(), learning_rate, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, total_steps=steps)
    model.train()
    for batch in torch.randint(len(data[0]), (steps, 128)):
        optimizer.zero_grad()
        F.cross_entropy(model(data[0][batch]), data[1][batch]).backward()
        optimizer.step()
        schedule.step()
    model.eval()


@torch.no_grad()
def measure_accuracy(model: nn.Module, data: Split) -> float:
    """Return the model's accuracy on `data`, in per cent."""
    predictions = torch.cat([model(images).argmax(1) for images in data[0].split(250)])
    return 100 * float((predictions == data[1]).double().mean())


def _make_block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    """Return a 3×3 convolution with these channel counts, a batch norm and a ReLU."""
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
