"""How long ONNX Runtime takes, on one thread of this processor, for a layer of a given shape.

Each shape is measured once in a process, in a graph that holds that layer alone.
"""

import functools
import math
import time
import zlib
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime

from tp_mtlasso.io.onnx.int8.editing import Inserter
from tp_mtlasso.utils.interruption.journal import time_once

_RUNS = 7
_MAX_TIMED_OUTPUTS = 2048  # A wider layer is timed at this width, and its time scaled up.
_OPSET, _IR_VERSION = 20, 10

Shape = tuple[int, ...]


class KernelTimes(NamedTuple):
    """The seconds that one layer takes in each precision."""

    float32: float
    int8: float


@functools.cache
def time_product(rows: int, inputs: int, outputs: int) -> KernelTimes:
    """Time a linear layer on `rows` tokens, including the rounding of its input for int8."""
    timed = min(outputs, _MAX_TIMED_OUTPUTS)
    weight = np.ones((inputs, timed), np.int8)

    def in_float32(add: Inserter, x: ir.Value) -> ir.Value:
        return add("MatMul", x, weight.astype(np.float32))

    def in_int8(add: Inserter, x: ir.Value) -> ir.Value:
        integers, step, zero = add.insert("DynamicQuantizeLinear", (x,), {}, outputs=3)
        y = add("Cast", add("MatMulInteger", integers, weight, zero), to=int(ir.DataType.FLOAT))
        return add("Mul", y, add("Mul", step, np.ones(timed, np.float32)))

    x = np.ones((rows, inputs), np.float32)
    return KernelTimes(*(_time_graph(f, x) * outputs / timed for f in (in_float32, in_int8)))


@functools.cache
def time_convolution(
    input_shape: Shape, weight_shape: Shape, attributes: tuple[tuple[str, Any], ...]
) -> KernelTimes:
    """Time a convolution that has the given ONNX `attributes`."""
    weight, zero = np.ones(weight_shape, np.int8), np.uint8(0)
    # A layer may pad its input in a node of its own, and the input alone may then be too small.
    kernel = np.array(weight_shape[2:])
    reach = (kernel - 1) * dict(attributes).get("dilations", 1) + 1
    pads = np.reshape(dict(attributes).get("pads", [0] * 2 * len(kernel)), (2, -1)).sum(0)
    input_shape = (*input_shape[:2], *np.maximum(input_shape[2:], reach - pads))

    def in_float32(add: Inserter, x: ir.Value) -> ir.Value:
        return add("Conv", x, weight.astype(np.float32), **dict(attributes))

    def in_int8(add: Inserter, x: ir.Value) -> ir.Value:
        inputs = x, 1.0, zero, weight, 1.0, np.int8(0), 1.0, zero
        return add("QLinearConv", *inputs, **dict(attributes))

    return KernelTimes(
        _time_graph(in_float32, np.ones(input_shape, np.float32)),
        _time_graph(in_int8, np.ones(input_shape, np.uint8)),
    )


@functools.cache
def time_elementwise(rows: int, channels: int) -> float:
    """Time one pass over a float32 tensor, such as a multiplication of each channel."""
    factors = np.full(channels, 2, np.float32)
    return _time_graph(lambda add, x: add("Mul", x, factors), np.ones((rows, channels), np.float32))


def _time_graph(build: Any, x: Any) -> float:
    """Return the shortest time that the nodes of `build(inserter, input)` take on the array `x`."""
    dtype = ir.DataType.from_numpy(x.dtype)
    source = ir.val("x", dtype, list(x.shape))
    end = ir.node("Identity", [source], outputs=[ir.val("y", dtype)])
    graph = ir.Graph([source], end.outputs, nodes=[end], opset_imports={"": _OPSET}, name="layer")
    end.replace_input_with(0, build(Inserter(end), source))
    serialised = ir.to_proto(ir.Model(graph, ir_version=_IR_VERSION)).SerializeToString()
    return time_once(
        f"kernel {zlib.crc32(serialised)} {x.shape}", lambda: _run_graph(serialised, x)
    )


def _run_graph(serialised: bytes, x: Any) -> float:
    """Return the shortest time that an ONNX graph takes on the array `x`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(serialised, options, providers=["CPUExecutionProvider"])
    shortest = math.inf
    for _ in range(_RUNS):
        start = time.perf_counter()
        session.run(None, {"x": x})
        shortest = min(shortest, time.perf_counter() - start)
    return shortest
