"""A traced model's multiply-accumulates, parameters, activations and calls."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from tp_mtlasso.blocks.finding import Block
from tp_mtlasso.graph.adapters import find_adapter
from tp_mtlasso.graph.factors import Factorable
from tp_mtlasso.graph.layer import HiddenLayer, Port, Role
from tp_mtlasso.graph.tracing import Node, Trace, operation, shape_of
from tp_mtlasso.size.size import Size, When
from tp_mtlasso.utils import compat


@dataclass(frozen=True)
class Sizes:
    """How large a model is, and would be at other widths."""

    widths: dict[str, int]  # in neurons, by the names of the hidden layers
    macs: Size
    parameters: Size
    activations: Size  # that the matrix layers read and write
    calls: Size  # of those
    owners: list[Any]  # the module or the parameter of each item of `macs`

    @classmethod
    def of(
        cls,
        trace: Trace,
        layers: Sequence[HiddenLayer],
        samples: int,
        factorable: Sequence[Factorable] = (),
        blocks: Sequence[Block] = (),
    ) -> Sizes:
        table = _Table(layers, factorable, blocks)
        macs = table.size(products := list(_macs(trace, samples, table)))
        others = _parameters(trace.model, table), _activations(trace, table), _calls(trace, table)
        widths = {layer.name: layer.width for layer in layers}
        parameters, activations, calls = (replace(table.size(x), macs=macs) for x in others)
        return cls(widths, macs, parameters, activations, calls, [item.owner for item in products])


@dataclass(frozen=True)
class _Item:
    amount: float
    owner: Any  # its module or bare parameter
    inputs: bool = True  # whether it shrinks with the owner's inputs
    outputs: bool = True
    when: When = When.ALWAYS


class _Table:
    """What the widths are the widths of."""

    def __init__(
        self,
        layers: Sequence[HiddenLayer],
        factorable: Sequence[Factorable],
        blocks: Sequence[Block],
    ) -> None:
        self._layers, self._blocks = layers, blocks
        self._full = np.array([x.width for own in (layers, factorable, blocks) for x in own], int)
        self.factorable = {layer.site.module: layer for layer in factorable}
        self.ports: dict[Any, list[tuple[int, Port]]] = defaultdict(list)
        columns = {layer.name: column for column, layer in enumerate(layers)}
        for layer in layers:
            for port in layer.ports:
                self.ports[port.module].append((columns[layer.leader or layer.name], port))

    def size(self, listed: Iterable[_Item]) -> Size:
        items, places = list(listed), {module: i for i, module in enumerate(self.factorable)}
        inputs, outputs = np.zeros((2, len(items), len(self._layers)))
        for row, item in enumerate(items):
            for column, port in self.ports.get(item.owner, ()):
                if port.role is Role.CONSUMER:
                    inputs[row, column] += item.inputs * port.index.shape[1] / port.size
                else:
                    outputs[row, column] += item.outputs * port.index.shape[1] / port.size
        inside = [[item.owner in block.parts for block in self._blocks] for item in items]
        return Size(
            np.array([item.amount for item in items], dtype=float),
            inputs,
            outputs,
            np.array([item.when for item in items], dtype=int),
            np.array([places.get(item.owner, 0) for item in items], dtype=int),
            np.array(inside, dtype=bool).reshape(len(items), len(self._blocks)),
            self._full,
        )


def _kernel(amount: float, module: nn.Module, table: _Table, first: str) -> Iterator[_Item]:
    """A layer's weights or products. `first` names the first factor's share for each rank."""
    if (layer := table.factorable.get(module)) is None:
        yield _Item(amount, module)
        return
    yield _Item(amount, module, when=When.WHOLE)
    yield _Item(amount * getattr(layer, first), module, outputs=False, when=When.FOR_EACH_RANK)
    yield _Item(amount * layer.second, module, inputs=False, when=When.FOR_EACH_RANK)


def _macs(trace: Trace, samples: int, table: _Table) -> Iterator[_Item]:
    """Of all products with weights, for one sample. Norms and attention scores do not count."""
    for module, macs in trace.macs.items():
        yield from _kernel(macs / samples, module, table, "first_macs")
    counted = {parameter for module in trace.packed_macs for parameter in module.parameters()}
    for module, macs in trace.packed_macs.items():
        yield _Item(macs / samples, module, inputs=False, outputs=False)
    for node in trace.nodes():
        if (macs := _functional_macs(node)) and (weight := _weight_in(node.grad_fn)) not in counted:
            yield _Item(macs / samples, weight, inputs=False, outputs=False)


def _parameters(model: nn.Module, table: _Table) -> Iterator[_Item]:
    owners = {p: module for module in model.modules() for p in module.parameters(recurse=False)}
    for parameter, module in owners.items():
        adapter = find_adapter(module)
        if adapter is not None and parameter is adapter.weight(module):
            yield from _kernel(parameter.numel(), module, table, "first_parameters")
        else:
            owner = parameter if parameter in table.ports else module
            yield _Item(parameter.numel(), owner, inputs=False)


def _activations(trace: Trace, table: _Table) -> Iterator[_Item]:
    for module, shapes in trace.shapes.items():
        yield _Item(sum(x.numel() for x, _ in shapes), module, outputs=False)
        yield _Item(sum(y.numel() for _, y in shapes), module, inputs=False)
        if (layer := table.factorable.get(module)) is not None:
            between = trace.macs[module] * layer.first_macs * layer.second
            yield _Item(2 * between, module, False, False, When.FOR_EACH_RANK)


def _calls(trace: Trace, table: _Table) -> Iterator[_Item]:
    for module, count in trace.calls.items():
        yield _Item(count, module, False, False)
        if module in table.factorable:
            yield _Item(count, module, False, False, When.SPLIT)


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


def _weight_in(product: Any) -> Any:
    """The parameter that a product's second factor is a view of, if any."""
    node = product.next_functions[2 if product.name().startswith("Addmm") else 1][0]
    while node is not None and len(node.next_functions) == 1:
        node = node.next_functions[0][0]
    return getattr(node, "variable", None)
