"""Tiny models, and an oracle for pruning them: neurons that come in identical pairs."""

import copy
import warnings

import torch
from torch import nn

import tp_mtlasso as mtl
from tp_mtlasso.model.calling import call
from tp_mtlasso.structure.graph.adapters import find_adapter
from tp_mtlasso.utils.trees import tensors


class Net(nn.Module):
    """Some layers, and a function `wiring(net, *inputs)` as the forward."""

    def __init__(self, wiring, **parts):
        super().__init__()
        self.wiring = wiring
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.wiring(self, *args, **kwargs)


def conv(before, after, kernel=1, **options):
    return nn.Conv2d(before, after, kernel, **{"padding": kernel // 2} | options)


def mlp(activation=None, inputs=6, width=8):
    return nn.Sequential(nn.Linear(inputs, width), activation or nn.ReLU(), nn.Linear(width, 3))


def unusual(norm):
    """The norm, with statistics and terms that are not the identity."""
    for tensor in norm.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.3, 0.9)
    return norm


def vectors(count):
    return torch.randn(count, 6)


def sequences(count):
    return torch.randn(count, 5, 6)


def images(count):
    return torch.randn(count, 4, 6, 6)


def widths(model):
    """The outputs of each matrix layer, read off the shape of its weight."""
    layers = ((name, layer, find_adapter(layer)) for name, layer in model.named_modules())
    return {name: adapter.get_out_channels(layer) for name, layer, adapter in layers if adapter}


def narrowed(dense, slim):
    after = widths(slim)
    return {name for name, width in widths(dense).items() if after[name] < width}


def twin(tensor, axis=0, block=1):
    """Make each odd block of entries a copy of the one before it."""
    blocks = tensor.data.movedim(axis, 0).unflatten(0, (-1, block))
    blocks[1::2] = blocks[0::2][: len(blocks) // 2]


def plant_twins(model, names):
    """Pair up the outputs of the layers with these names, and the channels of all norms."""
    for name, layer in model.named_modules():
        per_channel = isinstance(layer, nn.PReLU) or hasattr(layer, "running_mean")
        if name not in names and not per_channel:
            continue
        transposed = getattr(layer, "transposed", False) and layer.groups != layer.out_channels
        inputs_first = transposed or type(layer).__name__ == "Conv1D"
        for tensor in layer.state_dict().values():
            if tensor.dim():
                twin(tensor, axis=int(inputs_first and tensor.dim() > 1))
    return model


def prune(model, inputs, samples=96, **keywords):
    """The dense model and the report. `inputs(count)` makes a batch."""
    dense = copy.deepcopy(model)
    keywords = {"pruning_ratio": 0.5, "calibration": inputs(samples), "progress": False} | keywords
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mtl.MTLassoWarning)  # of too little data, or nothing to cut
        return dense, mtl.MultiTaskLassoPruner(model, inputs(2), **keywords).step()


def distance(slim, dense, batch):
    """The largest relative difference among the outputs, computed without the package's help."""
    with torch.no_grad():
        found, expected = (tensors(call(model.eval(), batch)) for model in (slim, dense))
    pairs = zip(found, expected, strict=True)
    return max(float((a.double() - b).norm() / b.double().norm()) for a, b in pairs)
