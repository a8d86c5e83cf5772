"""Compute the weight-decay cost of an ONNX file from the weights that it actually contains."""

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
from tp_mtlasso.model.replacement.names import dense_name
from tp_mtlasso.model.replacement.stand_ins import Removals

if TYPE_CHECKING:
    import onnx_ir as ir

# The key under which the graph's metadata lists the blocks that were removed from the model.
REMOVALS = "tp_mtlasso_removed"
# Values are converted to double precision this many at a time, so that no weight is copied whole.
_CHUNK_SIZE = 1 << 18


@dataclass(frozen=True)
class InitializerMatch:
    """The result of matching an ONNX file's initializers with a model's parameters by name.

    Their shapes may differ, since the file may hold a pruned version of the model.

    Attributes:
        squares: The sum of squares of the file's values for each parameter, by the parameter's
            name.
        missing: The parameters that the file lacks, other than those of removed blocks.
        unknown: The file's weights that match no parameter, buffer or constant of the model.
        not_finite: The file's tensors that contain NaN, and its parameters that contain infinity.
    """

    squares: dict[str, float]
    missing: list[str]
    unknown: list[str]
    not_finite: list[str]


def read_graph(path: Path) -> ir.Graph:
    """Load an ONNX file and return its graph. Weights in a side file are read only on demand.

    Raises:
        FileError: The file is missing, unreadable or not an ONNX file.
    """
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


def match_initializers(graph: ir.Graph, model: nn.Module) -> InitializerMatch:
    """Match the initializers that `graph` uses with the parameters of `model`, by name.

    The result has the file's sum of squares for each parameter, and the names that do not match.
    """
    first_name = {parameter: name for name, parameter in model.named_parameters()}
    model_removals = Removals.of(model)
    # A tied parameter may be in the file under any of its names, so each maps to the first one.
    named = model.named_parameters(remove_duplicate=False)
    canonical = {
        model_removals.dense_name(name): first_name[parameter] for name, parameter in named
    }
    file_removals = Removals([], {})
    if REMOVALS in graph.metadata_props:
        file_removals = Removals(**json.loads(graph.metadata_props[REMOVALS]))
    weights = {
        file_removals.dense_name(name): value.const_value
        for name, value in graph.initializers.items()
        if value.const_value is not None and (value.uses() or value.is_graph_output())
    }
    buffers = {
        model_removals.dense_name(name) for name, _ in model.named_buffers(remove_duplicate=False)
    }
    prefix = _wrapper_prefix(weights, canonical)
    squares: dict[str, float] = {}
    unknown, not_finite = [], []
    for full_name, tensor in weights.items():
        name = full_name.removeprefix(prefix)
        # Both factors of a factorised layer count towards that layer's parameter.
        name = name if name in canonical else dense_name(name)
        if name not in canonical and not tensor.dtype.is_floating_point():
            continue
        total = _sum_of_squares(tensor)
        if name in canonical:
            squares[canonical[name]] = squares.get(canonical[name], 0.0) + total
        elif len(tensor.shape) and name not in buffers and not _is_constant(model, name):
            unknown.append(full_name)
        if np.isnan(total) or (np.isinf(total) and name in canonical):  # A mask may contain −∞.
            not_finite.append(full_name)
    absent = (name for name in first_name.values() if name not in squares)
    missing = [name for name in absent if not file_removals.covers(model_removals.dense_name(name))]
    return InitializerMatch(squares, missing, unknown, not_finite)


def _wrapper_prefix(initializers: Iterable[str], parameters: dict[str, str]) -> str:
    """Return the prefix, such as `net.`, that most initializers have before a parameter's name.

    There is one if the model was exported inside a wrapper module. Otherwise it is empty.
    """
    votes = Counter({"": 0})
    for name in initializers:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        votes.update(name[:start] for start in starts if name[start:] in parameters)
    return votes.most_common(1)[0][0]


def _is_constant(model: nn.Module, name: str) -> bool:
    """Return whether `name` is a buffer, a plain tensor attribute or a literal in `forward`."""
    try:
        return isinstance(attrgetter(name)(model), Tensor)
    except AttributeError:
        return "lifted_tensor_" in name


def _sum_of_squares(tensor: ir.TensorProtocol) -> float:
    """Return the sum of the squares of an ONNX tensor's values, computed in double precision."""
    values, step = tensor.numpy().reshape(-1), _CHUNK_SIZE
    pieces = (values[at : at + step].astype(np.float64) for at in range(0, values.size, step))
    return float(sum(piece @ piece for piece in pieces))
