"""Small trained networks, and figures recomputed without the package."""

import copy
import functools

import torch
import torch.nn.functional as F
import torch_pruning as tp
from sklearn.datasets import load_digits
from torch import nn

import tp_mtlasso as mtl


@functools.cache
def _digits():
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    return torch.tensor(images / 16).float()[order], torch.tensor(labels)[order]


def digits(*, spatial=False):
    """Calibration images, and others that the pruner never sees."""
    images = _digits()[0].view(-1, 1, 8, 8) if spatial else _digits()[0]
    return images[:1400], images[1400:]


class Block(nn.Module):
    def __init__(self, channels, inner):
        super().__init__()
        self.conv1 = nn.Conv2d(channels, inner, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(inner)
        self.conv2 = nn.Conv2d(inner, channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)

    def forward(self, x):
        out = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)), inplace=True)))
        out += x
        return F.relu(out)


def mlp(*widths, activation=nn.ReLU):
    layers = []
    for before, after in zip(widths, widths[1:], strict=False):  # noqa: RUF007
        layers += [nn.Linear(before, after), activation()]
    return nn.Sequential(*layers[:-1]).eval()


@functools.cache
def _trained(kind):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if kind == "mlp":
            model, epochs = mlp(64, 96, 64, 10), 12
        else:
            stem = [nn.Conv2d(1, 12, 3, bias=False), nn.BatchNorm2d(12), nn.ReLU()]
            head = [nn.MaxPool2d(3), nn.Dropout(0.1), nn.Flatten(), nn.Linear(48, 10)]
            model, epochs = nn.Sequential(*stem, Block(12, 16), Block(12, 16), *head), 3
        images, labels = digits(spatial=kind != "mlp")[0], _digits()[1]
        optimizer = torch.optim.SGD(model.train().parameters(), 0.05, 0.9, weight_decay=2e-3)
        for _ in range(epochs):
            for batch in torch.randperm(len(images)).split(64):
                optimizer.zero_grad()
                F.cross_entropy(model(images[batch]), labels[batch]).backward()
                optimizer.step()
    model.zero_grad()
    return model.eval()


def trained_mlp():
    return copy.deepcopy(_trained("mlp"))


def trained_resnet():
    return copy.deepcopy(_trained("resnet"))


def prune(dense, calibration, **keywords):
    """A pruned copy, and the report. `ignored` and `ratios` give the copy's layers by name."""
    slim = copy.deepcopy(dense)
    if "ignored" in keywords:
        keywords["ignored_layers"] = [slim.get_submodule(n) for n in keywords.pop("ignored")]
    if "ratios" in keywords:
        ratios = keywords.pop("ratios").items()
        keywords["pruning_ratio_dict"] = {slim.get_submodule(n): r for n, r in ratios}
    pruner = mtl.MultiTaskLassoPruner(slim, calibration[:2], calibration=calibration, **keywords)
    return slim, pruner.step()


def by_magnitude(dense, example, **keywords):
    model = copy.deepcopy(dense)
    importance = tp.importance.GroupMagnitudeImportance()
    tp.pruner.BasePruner(
        model, (example,), importance, ignored_layers=[model[-1]], **keywords
    ).step()
    return model


@torch.no_grad()
def error(slim, dense, x):
    return float((slim(x) - dense(x)).norm() / dense(x).norm())


def cost(model):
    return sum(float(p.detach().double().square().sum()) for p in model.parameters())


def parameters(model):
    return sum(p.numel() for p in model.parameters())


def widths(model):
    return [
        len(m.weight) for m in model.modules() if isinstance(m, nn.Linear | nn.Conv1d | nn.Conv2d)
    ][:-1]


def same_state(model, other):
    ours, theirs = model.state_dict(), other.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


def untrained_digit_mlp():
    """A factory for the command: the architecture of `trained_mlp`."""
    return mlp(64, 96, 64, 10)


def tiny_mlp():
    """The factory that the fixture of the command's folder names."""
    return mlp(4, 12, 2)


def wide_digit_mlp():
    """A factory for the command: `trained_mlp`, with eight copies of each hidden neuron."""
    first, _, second, _, last = trained_mlp()
    wide = mlp(64, 8 * 96, 8 * 64, 10)
    weights = (
        first.weight.repeat(8, 1),
        second.weight.repeat(8, 8) / 8,
        last.weight.repeat(1, 8) / 8,
    )
    biases = first.bias.repeat(8), second.bias.repeat(8), last.bias
    for layer, weight, bias in zip(wide[::2], weights, biases, strict=True):
        layer.load_state_dict({"weight": weight, "bias": bias})
    return wide


def measure_of(verdict, name):
    [measure] = [measure for measure in verdict.measures if measure.name == name]
    return measure
