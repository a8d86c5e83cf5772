"""The weight-decay cost of an ONNX file, summed over the values that it really holds."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor, nn

from tp_mtlasso.errors import FileError, first_line
from tp_mtlasso.replacement.names import dense_name
from tp_mtlasso.replacement.stand_ins import Removals

if TYPE_CHECKING:
    import onnx_ir as ir

REMOVALS = "tp_mtlasso_removed"  # a key of the graph's metadata


@dataclass(frozen=True)
class Account:
    """A file's initializers set against a model's parameters, whose widths may differ."""

    squares: dict[str, float]  # the file's sum of squares for each parameter that it holds
    missing: list[str]  # parameters that it does not hold
    unknown: list[str]  # its weights that are nothing of the model's
    not_finite: list[str]


def read_graph(path: Path) -> ir.Graph:
    """The file's graph. Weights in a side file stay on disk until they are read."""
    import onnx_ir as ir

    if not path.is_file():
        raise FileError(f"There is no file {path}. Write it with `export_onnx` first.")
    try:
        graph = ir.load(path, format="protobuf").graph
    except Exception as error:
        raise FileError(
            f"{path} is truncated, unreadable or not an ONNX file ({first_line(error)}). "
            "Export it again."
        ) from error
    if not graph.outputs:
        raise FileError(f"{path} is empty or not an ONNX file. Export it again.")
    return graph


def account(graph: ir.Graph, model: nn.Module) -> Account:
    """Find each parameter of `model` among the initializers that the graph reads."""
    first_name = {parameter: name for name, parameter in model.named_parameters()}
    # A tied parameter may be in the file under any of its names.
    own, named = Removals.of(model), model.named_parameters(remove_duplicate=False)
    owner = {own.dense_name(name): first_name[parameter] for name, parameter in named}
    removals = Removals([], {})
    if REMOVALS in graph.metadata_props:
        removals = Removals(**json.loads(graph.metadata_props[REMOVALS]))
    weights = {
        removals.dense_name(name): value.const_value
        for name, value in graph.initializers.items()
        if value.const_value is not None and (value.uses() or value.is_graph_output())
    }
    buffers = {own.dense_name(name) for name, _ in model.named_buffers(remove_duplicate=False)}
    prefix = _wrapper_prefix(weights, owner)
    squares: dict[str, float] = {}
    unknown, not_finite = [], []
    for full_name, tensor in weights.items():
        name = full_name.removeprefix(prefix)
        name = name if name in owner else dense_name(name)  # both factors count for their layer
        if name not in owner and not tensor.dtype.is_floating_point():
            continue
        total = _sum_of_squares(tensor)
        if name in owner:
            squares[owner[name]] = squares.get(owner[name], 0.0) + total
        elif len(tensor.shape) and name not in buffers and not _is_constant(model, name):
            unknown.append(full_name)
        if np.isnan(total) or (np.isinf(total) and name in owner):  # masks may hold −∞
            not_finite.append(full_name)
    absent = (name for name in first_name.values() if name not in squares)
    missing = [name for name in absent if not removals.covers(own.dense_name(name))]
    return Account(squares, missing, unknown, not_finite)


def _wrapper_prefix(initializers: Iterable[str], parameters: dict[str, str]) -> str:
    """What a module wrapped around the model has put before every name, if there was one."""
    votes = Counter({"": 0})
    for name in initializers:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        votes.update(name[:start] for start in starts if name[start:] in parameters)
    return votes.most_common(1)[0][0]


def _is_constant(model: nn.Module, name: str) -> bool:
    """Whether `name` is a buffer, a plain tensor attribute or a literal in `forward`."""
    try:
        return isinstance(attrgetter(name)(model), Tensor)
    except AttributeError:
        return "lifted_tensor_" in name


def _sum_of_squares(tensor: ir.TensorProtocol) -> float:
    values, step = tensor.numpy().reshape(-1), 1 << 18
    pieces = (values[at : at + step].astype(np.float64) for at in range(0, values.size, step))
    return float(sum(piece @ piece for piece in pieces))
