"""Multiply-accumulates and parameters, as functions of the hidden layers' widths."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from tp_mtlasso.graph.adapters import find_adapter
from tp_mtlasso.graph.layer import HiddenLayer, Role
from tp_mtlasso.graph.tracing import Node, Trace, operation, shape_of
from tp_mtlasso.utils import compat

Floats = NDArray[np.float64]
Widths = NDArray[np.int64]
_Item = tuple[float, Any, bool]  # an amount, its module or bare parameter, and if inputs count


@dataclass(frozen=True)
class Size:
    """A count, such as of MACs or parameters, as a function of the layers' widths.

    It is a sum of items, each in proportion to the share of its inputs and of its outputs left.
    """

    amounts: Floats  # of each item at the full widths
    inputs: Floats  # items × layers: the share of an item's inputs that one neuron is
    outputs: Floats
    full: Widths

    def __call__(self, widths: Widths) -> float:
        dropped = self.full - widths
        return float(self.amounts @ ((1 - self.inputs @ dropped) * (1 - self.outputs @ dropped)))

    @property
    def total(self) -> float:
        return self(self.full)

    def slopes(self, widths: Widths) -> Floats:
        """What one neuron of each layer adds."""
        dropped = self.full - widths
        by_inputs = (self.amounts * (1 - self.outputs @ dropped)) @ self.inputs
        slopes: Floats = by_inputs + (self.amounts * (1 - self.inputs @ dropped)) @ self.outputs
        return slopes

    @staticmethod
    def of_neurons(full: Widths, units: Widths | int = 1) -> Size:
        return Size(
            (full * units).astype(float), np.diag(1 / full), np.zeros((len(full),) * 2), full
        )


@dataclass(frozen=True)
class Sizes:
    """How large a model is, and would be at other widths."""

    widths: dict[str, int]  # in neurons, by the names of the hidden layers
    macs: Size
    parameters: Size

    @classmethod
    def of(cls, trace: Trace, layers: Sequence[HiddenLayer], samples: int) -> Sizes:
        widths = {layer.name: layer.width for layer in layers}
        return cls(
            widths, count_macs(trace, layers, samples), count_parameters(trace.model, layers)
        )


def count_macs(trace: Trace, layers: Sequence[HiddenLayer], samples: int) -> Size:
    """Of all products with weights, for one sample. Norms and attention scores do not count."""
    items: list[_Item] = [(macs / samples, module, True) for module, macs in trace.macs.items()]
    items.append((sum(map(_functional_macs, trace.nodes())) / samples, None, False))
    return _size(items, layers)


def count_parameters(model: nn.Module, layers: Sequence[HiddenLayer]) -> Size:
    ported = {id(port.module) for layer in layers for port in layer.ports}
    items: dict[nn.Parameter, _Item] = {}
    for module in model.modules():
        adapter = find_adapter(module)
        for parameter in module.parameters(recurse=False):
            owner = parameter if id(parameter) in ported else module
            is_matrix = adapter is not None and parameter is adapter.weight(module)
            items[parameter] = parameter.numel(), owner, is_matrix
    return _size(list(items.values()), layers)


def _size(items: list[_Item], layers: Sequence[HiddenLayer]) -> Size:
    inputs, outputs = np.zeros((2, len(items), len(layers)))
    rows: dict[int, list[int]] = {}
    for row, (_, owner, _) in enumerate(items):
        rows.setdefault(id(owner), []).append(row)
    for column, layer in enumerate(layers):
        for port in layer.ports:
            for row in rows.get(id(port.module), ()):
                if port.role is not Role.CONSUMER:
                    outputs[row, column] += port.index.shape[1] / port.size
                elif items[row][2]:
                    inputs[row, column] += port.index.shape[1] / port.size
    amounts = np.array([amount for amount, _, _ in items], dtype=float)
    return Size(amounts, inputs, outputs, np.array([layer.width for layer in layers], dtype=int))


def _functional_macs(node: Node) -> int:
    """Of a product outside any layer with an adapter, as in nn.MultiheadAttention."""
    match operation(node):
        case "Addmm":
            inner = compat.saved(node.grad_fn, "mat1_sym_sizes")[1]
        case "Mm":
            inner = compat.saved(node.grad_fn, "self_sym_sizes")[1]
        case "Convolution":
            inner = compat.saved(node.grad_fn, "weight")[0].numel()
        case _:
            return 0
    return int(inner) * math.prod(shape_of(node))
