"""Counts of a traced model's multiply-accumulates (MACs), parameters, activations and calls."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from tp_mtlasso.structure.blocks import Block
from tp_mtlasso.structure.graph.adapters import find_adapter
from tp_mtlasso.structure.graph.factors import Factorable
from tp_mtlasso.structure.graph.layer import HiddenLayer, Port, Role
from tp_mtlasso.structure.graph.tracing import Node, Trace, find_weight, operation_name, shape_of
from tp_mtlasso.structure.size import CountedWhen, Size
from tp_mtlasso.utils import compat


@dataclass(frozen=True)
class Sizes:
    """The counts that measure a model's size, each as a function of the widths.

    Attributes:
        widths: The present number of neurons in each hidden layer, by name.
        macs: The multiply-accumulates for one sample.
        parameters: The number of parameter entries.
        activations: The number of values that linear and convolutional layers read and write for
            the traced batch.
        calls: The number of calls of those layers in one forward pass.
        owners: The module or parameter that each item of `macs` belongs to.
    """

    widths: dict[str, int]
    macs: Size
    parameters: Size
    activations: Size
    calls: Size
    owners: list[Any]

    @classmethod
    def of(
        cls,
        trace: Trace,
        layers: Sequence[HiddenLayer],
        samples: int,
        factorable: Sequence[Factorable] = (),
        blocks: Sequence[Block] = (),
    ) -> Sizes:
        """Count a traced model's MACs, parameters, activations and calls.

        Args:
            trace: The model's dependency graph.
            layers: The hidden layers whose widths may change.
            samples: The number of samples in the traced batch.
            factorable: The layers that may be factorised.
            blocks: The residual blocks that may be removed.
        """
        table = _WidthTable(layers, factorable, blocks)
        products = list(_mac_items(trace, samples, table))
        macs = table.build_size(products)
        others = (
            _parameter_items(trace.model, table),
            _activation_items(trace, table),
            _call_items(trace, table),
        )
        widths = {layer.name: layer.width for layer in layers}
        parameters, activations, calls = (replace(table.build_size(x), macs=macs) for x in others)
        return cls(widths, macs, parameters, activations, calls, [item.owner for item in products])


@dataclass(frozen=True)
class _Item:
    """One term of a count, such as the MACs of one layer.

    Attributes:
        amount: The term's value at the full widths.
        owner: The module or bare parameter that it belongs to.
        inputs: Whether it shrinks in proportion to the owner's input channels.
        outputs: Whether it shrinks in proportion to the owner's output channels.
        when: How it depends on whether the owner is factorised.
    """

    amount: float
    owner: Any
    inputs: bool = True
    outputs: bool = True
    when: CountedWhen = CountedWhen.ALWAYS


class _WidthTable:
    """The hidden layers, factorable layers and blocks that the entries of a widths array refer to.

    Attributes:
        factorable: The layers that may be factorised, by module.
        ports: For each module or bare parameter, the ports (channels of a hidden layer) in it, each
            with the index of the width that controls it.
    """

    def __init__(
        self,
        layers: Sequence[HiddenLayer],
        factorable: Sequence[Factorable],
        blocks: Sequence[Block],
    ) -> None:
        self._layers, self._blocks = layers, blocks
        self._full = np.array([x.width for kind in (layers, factorable, blocks) for x in kind], int)
        self.factorable = {layer.site.module: layer for layer in factorable}
        self.ports: dict[Any, list[tuple[int, Port]]] = defaultdict(list)
        columns = {layer.name: column for column, layer in enumerate(layers)}
        for layer in layers:
            for port in layer.ports:
                self.ports[port.module].append((columns[layer.leader or layer.name], port))

    def build_size(self, listed: Iterable[_Item]) -> Size:
        """Return the sum of the `listed` items as a function of the widths."""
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


def _weight_items(
    amount: float, module: nn.Module, table: _WidthTable, first_share_field: str
) -> Iterator[_Item]:
    """Yield the items for a layer's weights or MACs, which are `amount` at the full widths.

    A layer that may be factorised gives three: one for the unfactorised layer, and one for each
    factor per unit of rank. `first_share_field` names the field of `Factorable` that has the first
    factor's share of `amount`.
    """
    if (layer := table.factorable.get(module)) is None:
        yield _Item(amount, module)
        return
    yield _Item(amount, module, when=CountedWhen.UNFACTORISED)
    yield _Item(
        amount * getattr(layer, first_share_field),
        module,
        outputs=False,
        when=CountedWhen.FOR_EACH_RANK,
    )
    yield _Item(amount * layer.second_share, module, inputs=False, when=CountedWhen.FOR_EACH_RANK)


def _mac_items(trace: Trace, samples: int, table: _WidthTable) -> Iterator[_Item]:
    """Yield an item for the MACs per sample of every product with weights.

    `samples` is the size of the traced batch. Norms and attention scores do not count.
    """
    for module, macs in trace.macs.items():
        yield from _weight_items(macs / samples, module, table, "first_macs")
    counted = {parameter for module in trace.packed_macs for parameter in module.parameters()}
    for module, macs in trace.packed_macs.items():
        yield _Item(macs / samples, module, inputs=False, outputs=False)
    for node in trace.nodes():
        if (macs := _functional_macs(node)) and (weight := find_weight(node)) not in counted:
            yield _Item(macs / samples, weight, inputs=False, outputs=False)


def _parameter_items(model: nn.Module, table: _WidthTable) -> Iterator[_Item]:
    """Yield the items that count the entries of the model's parameters, tied ones only once."""
    owners = {p: module for module in model.modules() for p in module.parameters(recurse=False)}
    for parameter, module in owners.items():
        adapter = find_adapter(module)
        if adapter is not None and parameter is adapter.weight(module):
            yield from _weight_items(parameter.numel(), module, table, "first_parameters")
        else:
            owner = parameter if parameter in table.ports else module
            yield _Item(parameter.numel(), owner, inputs=False)


def _activation_items(trace: Trace, table: _WidthTable) -> Iterator[_Item]:
    """Yield the items that count the values each linear or convolutional layer reads and writes."""
    for module, shapes in trace.shapes.items():
        yield _Item(sum(x.numel() for x, _ in shapes), module, outputs=False)
        yield _Item(sum(y.numel() for _, y in shapes), module, inputs=False)
        if (layer := table.factorable.get(module)) is not None:
            between = trace.macs[module] * layer.first_macs * layer.second_share
            # The first factor writes these values, and the second reads them.
            yield _Item(
                2 * between, module, inputs=False, outputs=False, when=CountedWhen.FOR_EACH_RANK
            )


def _call_items(trace: Trace, table: _WidthTable) -> Iterator[_Item]:
    """Yield the items that count calls of linear and convolutional layers, twice if factorised."""
    for module, count in trace.calls.items():
        yield _Item(count, module, inputs=False, outputs=False)
        if module in table.factorable:
            yield _Item(count, module, inputs=False, outputs=False, when=CountedWhen.FACTORISED)


def _functional_macs(node: Node) -> int:
    """Return the MACs of a matrix product or convolution at `node`, or 0 for any other node.

    This covers products outside any layer with an adapter, as in `nn.MultiheadAttention`.
    """
    match operation_name(node):
        case "Addmm":
            inner = compat.saved_argument(node.grad_fn, "mat1_sym_sizes")[1]
        case "Mm":
            inner = compat.saved_argument(node.grad_fn, "self_sym_sizes")[1]
        case "Convolution":
            inner = compat.saved_argument(node.grad_fn, "weight")[0].numel()
        case _:
            return 0
    return int(inner) * math.prod(shape_of(node))
