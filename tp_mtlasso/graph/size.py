"""Multiply-accumulates and parameters, as functions of the hidden layers' widths."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from tp_mtlasso.graph.adapters import find_adapter
from tp_mtlasso.graph.factors import Factorable
from tp_mtlasso.graph.layer import HiddenLayer, Role
from tp_mtlasso.graph.tracing import Node, Trace, operation, shape_of
from tp_mtlasso.utils import compat

Floats = NDArray[np.float64]
Widths = NDArray[np.int64]
_Item = tuple[float, Any, bool]  # an amount, its module or bare parameter, and if inputs count


@dataclass(frozen=True)
class Factors:
    """The items that may be factorised, and what one identity neuron costs as a share of each."""

    items: Widths
    first: Floats
    second: Floats
    first_macs: Floats  # which decides whether a rank gains anything

    @classmethod
    def none(cls) -> Factors:
        return cls(np.zeros(0, dtype=int), *np.zeros((3, 0)))


@dataclass(frozen=True)
class Size:
    """A count, such as of MACs or parameters, as a function of the widths.

    It is a sum of items, each in proportion to the share of its inputs and of its outputs left.
    The hidden layers' widths come first, and then the rank of each layer that may be factorised.
    """

    amounts: Floats  # of each item at the full widths
    inputs: Floats  # items × hidden layers: the share of an item's inputs that one neuron is
    outputs: Floats
    full: Widths
    factors: Factors = field(default_factory=Factors.none)

    def __call__(self, widths: Widths) -> float:
        inputs, outputs = self._shares(widths)
        sizes = self.amounts * inputs * outputs
        sizes[self.factors.items] = self.at_ranks(widths, widths[self.hidden :, None])[:, 0]
        return float(sizes.sum())

    @property
    def hidden(self) -> int:
        return int(self.inputs.shape[1])

    @property
    def total(self) -> float:
        return self(self.full)

    def gains(self, widths: Widths) -> NDArray[np.bool_]:
        """Whether each rank saves anything, given the layer's inputs and outputs that are left."""
        return self._gains(*self._shares(widths), widths[self.hidden :, None])[:, 0]

    def at_ranks(self, widths: Widths, ranks: Widths) -> Floats:
        """The size of each layer that may be factorised, at each rank in its row."""
        shares, factors = self._shares(widths), self.factors
        inputs, outputs = (share[factors.items, None] for share in shares)
        each = factors.first[:, None] * inputs + factors.second[:, None] * outputs
        left = np.where(self._gains(*shares, ranks), ranks * each, inputs * outputs)
        sizes: Floats = self.amounts[factors.items, None] * left
        return sizes

    def slopes(self, widths: Widths) -> Floats:
        """What one neuron of each hidden layer adds."""
        per_output, per_input = self._shares(widths)
        if len(self.factors.items):
            ranks, gains = widths[self.hidden :], self.gains(widths)
            per_input[self.factors.items[gains]] = (ranks * self.factors.first)[gains]
            per_output[self.factors.items[gains]] = (ranks * self.factors.second)[gains]
        slopes: Floats = (self.amounts * per_input) @ self.inputs
        return slopes + (self.amounts * per_output) @ self.outputs

    def _shares(self, widths: Widths) -> tuple[Floats, Floats]:
        dropped = (self.full - widths)[: self.hidden]
        return 1 - self.inputs @ dropped, 1 - self.outputs @ dropped

    def _gains(self, inputs: Floats, outputs: Floats, ranks: Widths) -> NDArray[np.bool_]:
        factors = self.factors
        inputs, outputs = inputs[factors.items], outputs[factors.items]
        each = factors.first_macs * inputs + factors.second * outputs
        return ranks < (inputs * outputs / each - 1e-9)[:, None]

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
    def of(
        cls,
        trace: Trace,
        layers: Sequence[HiddenLayer],
        samples: int,
        factorable: Sequence[Factorable] = (),
    ) -> Sizes:
        return cls(
            {layer.name: layer.width for layer in layers},
            _size(_macs(trace, samples), layers, factorable, attrgetter("first_macs")),
            _size(
                _parameters(trace.model, layers), layers, factorable, attrgetter("first_parameters")
            ),
        )


def _macs(trace: Trace, samples: int) -> list[_Item]:
    """Of all products with weights, for one sample. Norms and attention scores do not count."""
    items: list[_Item] = [(macs / samples, module, True) for module, macs in trace.macs.items()]
    items.append((sum(map(_functional_macs, trace.nodes())) / samples, None, False))
    return items


def _parameters(model: nn.Module, layers: Sequence[HiddenLayer]) -> list[_Item]:
    ported = {id(port.module) for layer in layers for port in layer.ports}
    items: dict[nn.Parameter, _Item] = {}
    for module in model.modules():
        adapter = find_adapter(module)
        for parameter in module.parameters(recurse=False):
            owner = parameter if id(parameter) in ported else module
            is_matrix = adapter is not None and parameter is adapter.weight(module)
            items[parameter] = parameter.numel(), owner, is_matrix
    return list(items.values())


def _size(
    items: list[_Item],
    layers: Sequence[HiddenLayer],
    factorable: Sequence[Factorable],
    first: Callable[[Factorable], float],
) -> Size:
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
    matrices = [next(row for row in rows[id(x.site.module)] if items[row][2]) for x in factorable]
    shares = np.array([(first(x), x.second, x.first_macs) for x in factorable]).reshape(-1, 3)
    full = np.array([x.width for x in layers] + [x.width for x in factorable], dtype=int)
    return Size(amounts, inputs, outputs, full, Factors(np.array(matrices, dtype=int), *shares.T))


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
