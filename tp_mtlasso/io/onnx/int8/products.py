"""Writing linear layers in int8. Their inputs are rounded within a range that each run measures.

A transformer's ranges vary too much from input to input to be fixed in advance.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from torch import Tensor

from tp_mtlasso.io.onnx.int8.editing import Inserter, read_constant
from tp_mtlasso.io.onnx.int8.layers import Product
from tp_mtlasso.numerics.quantization.rounding import RoundedWeights

_MIN_MAGNITUDE = 1e-12  # A token whose values are all zero is divided by this.


@dataclass(frozen=True)
class InputTransform:
    """What happens to a tensor before it is rounded.

    Attributes:
        scales: One divisor for each channel, or None for none.
        outliers: The channels that are multiplied in float32 instead, or None. Their scales must
            be so large that they are rounded to zero.
        token_skew: If it is not None, each token is also scaled to fit in [−1 / token_skew, 1].
    """

    scales: Tensor | None = None
    outliers: Tensor | None = None
    token_skew: float | None = None


def write_int8_products(
    products: Sequence[Product],
    transform: InputTransform,
    weights: Sequence[RoundedWeights],
    biases: Sequence[Tensor],
) -> None:
    """Replace linear layers that read one tensor with integer ones, which share its rounding.

    `weights` and `biases` have an entry for each layer, and apply to the transformed input.
    """
    add, scales, channels = Inserter(products[0].node), transform.scales, transform.outliers
    x = products[0].input if scales is None else _divide_channels(add, products, scales)
    outliers = None if channels is None else add("Gather", x, channels, axis=-1)
    magnitudes = None
    if transform.token_skew is not None:
        last_axis = np.array([-1])
        lowest = add("Mul", add("ReduceMin", x, last_axis), -transform.token_skew)
        magnitudes = add("Max", add("ReduceMax", x, last_axis), lowest, _MIN_MAGNITUDE)
        x = add("Mul", x, add("Reciprocal", magnitudes))
    integers, step, zero = add.insert("DynamicQuantizeLinear", (x,), {}, outputs=3)
    for product, rounded, bias in zip(products, weights, biases, strict=True):
        add = Inserter(product.node)
        sums = add("MatMulInteger", integers, rounded.integers[0], zero)
        y = add("Cast", sums, to=int(ir.DataType.FLOAT))
        y = add("Mul", y, add("Mul", step, rounded.steps.flatten()))
        y = add("Add", y if magnitudes is None else add("Mul", y, magnitudes), bias)
        if scales is not None and channels is not None:
            exact = product.matrix[0, channels] * scales[channels, None]
            y = add("Add", y, add("MatMul", outliers, exact))
        product.output.replace_all_uses_with(y)


def find_absorbing_node(products: Sequence[Product]) -> ir.Node | None:
    """Return the norm whose own weights can scale the layers' input at no cost, or None.

    That is a LayerNormalization, or the last Mul of an RMSNorm. Nothing but these layers may
    read its output.
    """
    value, readers = products[0].input, {product.node for product in products}
    channels = products[0].matrix.shape[1]
    while (node := value.producer()) is not None:
        if any(other not in readers and other.op_type != "Shape" for other in value.consumers()):
            return None
        if node.op_type != "Reshape" or node.inputs[0] is None:
            break
        value, readers = node.inputs[0], {node}
    if node is None or node.op_type not in ("LayerNormalization", "Mul"):
        return None
    vectors = [x for x in map(read_constant, node.inputs) if x is not None]
    is_per_channel = all(vector.shape == (channels,) for vector in vectors)
    return node if is_per_channel and len(vectors) == len(node.inputs) - 1 else None


def _divide_channels(add: Inserter, products: Sequence[Product], scales: Tensor) -> ir.Value:
    """Return the layers' input divided by `scales`. The norm before them does that if it can."""
    if (norm := find_absorbing_node(products)) is None:
        return add("Mul", products[0].input, 1 / scales)
    for index, constant in enumerate(map(read_constant, norm.inputs)):
        if constant is not None:
            norm.replace_input_with(index, add.constant(constant / scales))
    return products[0].input
