"""Figures and states of a model, taken without the package's help."""

import random
import warnings

import numpy as np
import torch
from torch import nn

import tp_mtlasso as mtl
from tests.structure.graph.foreign import OwnLinear, ScaledConv, ScaledLinear


def prune(model, x, **options):
    """One step on the data `x`. Whatever it warns of is in the report."""
    options.setdefault("calibration", x)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mtl.MTLassoWarning)
        return mtl.MultiTaskLassoPruner(model, x[:1], **options).step()


@torch.no_grad()
def error_between(slim, dense, x):
    ours, theirs = (y if isinstance(y, list) else [y] for y in (slim(x), dense(x)))
    return max(
        float((a.double() - b.double()).norm() / b.double().norm()) if not a.equal(b) else 0.0
        for a, b in zip(ours, theirs, strict=True)
    )


def cost_of(model):
    return sum(float(p.detach().double().square().sum()) for p in model.parameters())


@torch.no_grad()
def weight_of(layer):
    """A layer's weight, with the outputs along its first axis."""
    return layer.kernel.T if isinstance(layer, OwnLinear) else layer.weight


def macs_of(model, sample):
    counts = []

    def count(layer, _, y):
        counts.append(y.numel() * weight_of(layer)[0].numel())

    kinds = nn.Linear | nn.Conv2d | OwnLinear | ScaledLinear | ScaledConv
    layers = [m for m in model.modules() if isinstance(m, kinds)]
    hooks = [layer.register_forward_hook(count) for layer in layers]
    model(sample)
    for hook in hooks:
        hook.remove()
    return sum(counts)


def everything_about(model):
    """Equal for two moments only if the model and torch's switches are bit for bit the same."""

    def of_tensor(tensor):
        values = tensor.detach().flatten().clone().view(torch.uint8).numpy().tobytes()
        grad = None if tensor.grad is None else of_tensor(tensor.grad)
        return id(tensor), tensor.dtype, tensor.shape, tensor.requires_grad, values, grad

    def of_module(module):
        hooks = {name: list(held) for name, held in vars(module).items() if name.endswith("_hooks")}
        return id(module), module.training, sorted(vars(module)), hooks

    return {
        "tensors": {
            n: of_tensor(t) for n, t in (*model.named_parameters(), *model.named_buffers())
        },
        "modules": {name: of_module(module) for name, module in model.named_modules()},
        "sizes": repr(model),
        "switches": (torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled()),
    }


def random_states():
    _, keys, position, *_ = np.random.get_state()
    return torch.get_rng_state().tolist(), keys.tolist(), position, random.getstate()


def are_equal(model, other):
    ours, theirs = model.state_dict(), other.state_dict()
    return ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)
