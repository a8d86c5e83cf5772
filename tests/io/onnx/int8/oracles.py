"""Running and inspecting ONNX files with plain ONNX Runtime, without the package's help."""

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper

# The position of the weight among the inputs of each integer kernel.
INTEGER_KERNELS = {
    "QLinearConv": 3,
    "MatMulInteger": 1,
    "MatMulIntegerToFloat": 1,
    "DynamicQuantizeMatMul": 1,
}
BIAS = 8  # The same for a convolution's bias.


def run_file(path, *inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    feed = {x.name: given.numpy() for x, given in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(y) for y in session.run(None, feed)]


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def optimise(path):
    """Return the graph that ONNX Runtime really runs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.optimized_model_filepath = str(path.with_suffix(".optimised"))
    onnxruntime.InferenceSession(path, options)
    return onnx.load(options.optimized_model_filepath, format="protobuf").graph


def check_portable(path):
    """Assert that the file is standard and that no sum can overflow. Count its integer layers."""
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    graph = optimise(path)
    stored = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
    kernels = [node for node in graph.node if node.op_type in INTEGER_KERNELS]
    assert not {"QGemm", "QLinearMatMul", "MatMulNBits"} & {node.op_type for node in graph.node}
    for node in kernels:
        weight = stored[node.input[INTEGER_KERNELS[node.op_type]]]
        assert weight.dtype == np.int8
        sizes = np.abs(weight.astype(np.int64))
        sizes = sizes.reshape(len(sizes), -1) if node.op_type == "QLinearConv" else sizes.T
        # Any two weights of an output may be neighbours in the packed matrix.
        assert 255 * np.sort(sizes)[:, -2:].sum(1).max() < 2**15
        has_bias = node.op_type == "QLinearConv" and len(node.input) > BIAS
        bias = np.abs(stored[node.input[BIAS]].astype(np.int64)) if has_bias else 0
        assert (255 * sizes.sum(1) + bias).max() < 2**31
    return len(kernels)
