"""Writing convolutions in int8. Their activations are rounded within ranges fixed in advance.

Each tensor is quantised once, and dequantised for each node that reads it. ONNX Runtime replaces
every node that stands between such operators with an integer kernel, so activations stay bytes from
one convolution to the next.
"""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from tp_mtlasso.io.onnx.int8.channels import (
    CLIPPING,
    carried_inputs,
    find_clipped_output,
    find_sources,
)
from tp_mtlasso.io.onnx.int8.editing import Inserter
from tp_mtlasso.io.onnx.int8.layers import Convolution
from tp_mtlasso.numerics.quantization.ranges import Ranges
from tp_mtlasso.numerics.quantization.rounding import RoundedWeights

Grid = tuple[float, int]  # The step of a tensor's values, and the byte that stands for zero.
_KEEPS_GRID = ("MaxPool", "Resize")  # Their integer kernels only move bytes.


def plan_activations(
    graph: ir.Graph, convolutions: Collection[Convolution], ranges: Mapping[ir.Value, Ranges]
) -> tuple[dict[ir.Value, Grid], set[ir.Node]]:
    """Return the grid of each tensor to round, and the nodes that will then run on integers.

    Those are `convolutions`, and the pools, sums and concatenations between them.
    """
    grids = {c.input: ranges[c.input].find_static_grid() for c in convolutions}
    integer_nodes = {convolution.node for convolution in convolutions}
    sources = find_sources(graph, convolutions)
    for node in graph:
        inputs, output = carried_inputs(node), find_clipped_output(node)
        is_between = output in sources and output in ranges and node.op_type not in CLIPPING
        if is_between and inputs and all(x in grids for x in inputs):
            integer_nodes.add(node)
        if node in integer_nodes:
            keeps_grid = node.op_type in _KEEPS_GRID and output is node.outputs[0]
            like = inputs[0] if keeps_grid else None
            grids[output] = ranges[output].find_static_grid() if like is None else grids[like]
    return grids, integer_nodes


def write_int8_weights(
    convolution: Convolution, weights: RoundedWeights, bias: Tensor, input_step: float
) -> None:
    """Give a convolution integer weights and an integer bias. `input_step` is its input's step."""
    add, steps = Inserter(convolution.node), weights.steps.flatten()
    bias_steps = steps * input_step
    parts = (
        (convolution.to_kernel(weights.integers), steps),
        ((bias / bias_steps).round().to(torch.int32), bias_steps),
    )
    convolution.node.resize_inputs(3)
    for index, (integers, unit) in enumerate(parts, 1):
        zeros = integers.new_zeros(len(unit))
        value = add("DequantizeLinear", integers, unit, zeros, axis=0)
        convolution.node.replace_input_with(index, value)


def write_int8_activations(
    graph: ir.Graph, grids: Mapping[ir.Value, Grid], integer_nodes: Collection[ir.Node]
) -> None:
    """Round each tensor in `grids` for the nodes that read it, as `plan_activations` planned."""
    made_as_bytes = {find_clipped_output(node) for node in integer_nodes}
    quantised: dict[ir.Value, ir.Value] = {}
    for node in list(graph):
        for index, value in enumerate(node.inputs):
            if value is None or value not in grids:
                continue
            if node not in integer_nodes and value not in made_as_bytes:
                continue  # A float32 node reads the exact tensor, since there is one.
            add, step, zero = Inserter(node), grids[value][0], np.uint8(grids[value][1])
            if value not in quantised:
                quantised[value] = add("QuantizeLinear", value, step, zero)
            if node in integer_nodes or node.op_type in ("Mul", "Shape"):
                restored = add("DequantizeLinear", quantised[value], step, zero)
            else:
                # ONNX Runtime rounds the weights of any layer that directly follows a
                # dequantisation, to 8 bits with one step. The extra product keeps them exact.
                restored = add(
                    "Mul", add("DequantizeLinear", quantised[value], step / 2, zero), 2.0
                )
            node.replace_input_with(index, restored)
