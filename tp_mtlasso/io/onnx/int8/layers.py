"""The matrix products and convolutions of an ONNX graph that have a stored weight."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor

from tp_mtlasso.io.onnx.int8.editing import Inserter, find_only_reader, read_constant


@dataclass(frozen=True, eq=False)
class Product:
    """A linear layer in the graph.

    Attributes:
        name: The name of its weight, which is that of the torch model's parameter.
        node: The MatMul or Gemm node.
        output: The layer's result, after the bias.
        matrix: The weight, as 1 × inputs × outputs.
        bias: One value for each output, or None.
    """

    name: str
    node: ir.Node
    output: ir.Value
    matrix: Tensor
    bias: Tensor | None

    @property
    def input(self) -> ir.Value:
        """The tensor that the layer reads."""
        assert self.node.inputs[0] is not None
        return self.node.inputs[0]


@dataclass(eq=False)
class Convolution:
    """A convolution in the graph. Its methods edit the graph.

    Attributes:
        name: The name of its weight, which is that of the torch model's parameter.
        node: The Conv node.
        weight: The node's current weight, as outputs × inputs of a group × kernel axes.
        bias: The node's current bias.
        input_scales: The node's input is the torch layer's divided by these, one for each channel.
        output_gains: The node's output is the torch layer's times these, plus a constant.
    """

    name: str
    node: ir.Node
    weight: Tensor
    bias: Tensor
    input_scales: Tensor
    output_gains: Tensor

    @property
    def input(self) -> ir.Value:
        """The tensor that the layer reads."""
        assert self.node.inputs[0] is not None
        return self.node.inputs[0]

    @property
    def groups(self) -> int:
        """The number of groups into which the channels are divided."""
        return self.node.attributes.get_int("group", 1)

    @property
    def matrix(self) -> Tensor:
        """The current weight, as groups × (taps · inputs) × outputs."""
        grouped = torch.unflatten(self.weight, 0, (self.groups, -1))
        return grouped.movedim((1, 2), (-1, -2)).flatten(1, -2)

    @property
    def feature_scales(self) -> Tensor:
        """`input_scales` for each row of `matrix`, as groups × 1 × (taps · inputs)."""
        return self.input_scales.view(self.groups, 1, -1).tile(math.prod(self.weight.shape[2:]))

    def to_kernel(self, matrix: Tensor) -> Tensor:
        """Return a tensor that is shaped like `matrix` in the layout of `weight`."""
        by_tap = matrix.view(self.groups, *self.weight.shape[2:], self.weight.shape[1], -1)
        return by_tap.movedim((-1, -2), (1, 2)).flatten(0, 1)

    def scale_outputs(self, gains: Tensor, offsets: Tensor | float = 0.0) -> None:
        """Make the node compute its output times `gains` plus `offsets`, channel by channel."""
        self.weight = self.weight * gains.view(-1, *[1] * (self.weight.dim() - 1))
        self.bias, self.output_gains = self.bias * gains + offsets, self.output_gains * gains
        self._store()

    def scale_inputs(self, scales: Tensor) -> None:
        """Make the node expect an input whose channels have been divided by `scales`."""
        self.input_scales = self.input_scales * scales
        by_group = scales.view(self.groups, 1, -1, *[1] * (self.weight.dim() - 2))
        self.weight = (self.weight.unflatten(0, (self.groups, -1)) * by_group).flatten(0, 1)
        self._store()

    def _store(self) -> None:
        """Give the node the current weight and bias."""
        self.node.resize_inputs(3)
        for index, tensor in enumerate((self.weight, self.bias), 1):
            old = self.node.inputs[index]
            if old is not None and len(old.uses()) == 1:
                old.const_value = ir.tensor(tensor.contiguous().numpy(), name=old.name)
            else:
                self.node.replace_input_with(index, Inserter(self.node).constant(tensor))


def find_products(graph: ir.Graph) -> list[Product]:
    """Return the linear layers of `graph`, in the order of execution."""
    found = (_read_product(node) for node in graph if node.op_type in ("MatMul", "Gemm"))
    return [product for product in found if product is not None]


def _read_product(node: ir.Node) -> Product | None:
    """Return a MatMul or Gemm node as a layer, or None unless it multiplies by a stored matrix."""
    settings, weight, output = node.attributes, node.inputs[1], node.outputs[0]
    is_transposed = bool(settings.get_int("transB", 0))
    # A language model's head reads the embedding table through a Transpose.
    if weight is not None and (source := weight.producer()) and source.op_type == "Transpose":
        is_transposed ^= list(source.attributes.get_ints("perm", [1, 0])) == [1, 0]
        weight = source.inputs[0]
    is_scaled = settings.get_float("alpha", 1.0) != 1 or settings.get_float("beta", 1.0) != 1
    matrix = read_constant(weight)
    if weight is None or matrix is None or matrix.dim() != 2 or is_scaled:
        return None
    matrix = matrix.T if is_transposed else matrix
    addend = node.inputs[2] if len(node.inputs) > 2 else None
    if addend is None and (addition := find_only_reader(output, "Add")):
        candidate = read_constant(addition.inputs[1])
        if candidate is not None and candidate.shape == matrix.shape[1:]:
            addend, output = addition.inputs[1], addition.outputs[0]
    bias = read_constant(addend)
    has_plain_bias = addend is None or (bias is not None and bias.shape == matrix.shape[1:])
    if settings.get_int("transA", 0) or not has_plain_bias:
        return None
    return Product(str(weight.name), node, output, matrix[None], bias)


def find_convolutions(graph: ir.Graph) -> list[Convolution]:
    """Return the convolutions of `graph` in order, with any BatchNorm after one folded into it."""
    convolutions = []
    for node in graph:
        if node.op_type != "Conv" or (weight := read_constant(node.inputs[1])) is None:
            continue
        ones = weight.new_ones(len(weight))
        if (bias := read_constant(node.inputs[2]) if len(node.inputs) > 2 else 0 * ones) is None:
            continue
        channels = weight.shape[1] * node.attributes.get_int("group", 1)
        name = str(getattr(node.inputs[1], "name", None))
        convolutions.append(Convolution(name, node, weight, bias, weight.new_ones(channels), ones))
    for convolution in convolutions:
        _fold_batch_norm(graph, convolution)
    return convolutions


def _fold_batch_norm(graph: ir.Graph, convolution: Convolution) -> None:
    """Merge the BatchNorm that alone reads a convolution's output into its weight and bias."""
    output = convolution.node.outputs[0]
    if (norm := find_only_reader(output, "BatchNormalization")) is None:
        return
    constants = [x for x in map(read_constant, norm.inputs[1:]) if x is not None]
    if len(constants) < 4:
        return
    scale, shift, mean, variance = constants
    gains = scale / torch.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
    convolution.scale_outputs(gains, shift - mean * gains)
    norm.outputs[0].replace_all_uses_with(output)
    graph.remove(norm, safe=True)
