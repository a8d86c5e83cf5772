"""Multiply-accumulates and parameters, as functions of the hidden layers' widths."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

from tp_mtlasso.graph.adapters import find_adapter
from tp_mtlasso.graph.layer import HiddenLayer, Role
from tp_mtlasso.graph.tracing import Node, Trace, operation, shape_of
from tp_mtlasso.search.allocation import Size

_Item = tuple[float, Any, bool]  # an amount, its module or bare parameter, and if inputs count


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
            inner = node.grad_fn._saved_mat1_sym_sizes[1]
        case "Mm":
            inner = node.grad_fn._saved_self_sym_sizes[1]
        case "Convolution":
            inner = node.grad_fn._saved_weight[0].numel()
        case _:
            return 0
    return int(inner) * math.prod(shape_of(node))
