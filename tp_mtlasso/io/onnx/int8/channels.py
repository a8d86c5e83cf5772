"""Following channels from convolution to convolution, so that their ranges can be equalised.

Rectifiers, pools, sums and concatenations commute with a positive scale for each channel. Across
them, a scale moves from one convolution's weights into the next one's at no cost. Any other
operator gets an explicit multiplication on either side.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from tp_mtlasso.io.onnx.export import open_graph
from tp_mtlasso.io.onnx.int8.editing import Inserter, find_only_reader
from tp_mtlasso.io.onnx.int8.layers import Convolution
from tp_mtlasso.numerics.quantization.ranges import (
    Ranges,
    find_equalising_scales,
    find_free_scales,
)

# An integer kernel applies these for free, by clipping its result to the grid's range.
CLIPPING = ("Relu", "Clip")
_ONE_INPUT = (*CLIPPING, "LeakyRelu", "MaxPool", "AveragePool", "Resize")
# Outside these intervals an activation is constant, so its input's grid need not reach further.
_HARD_SWISH_DOMAIN = (-3.0, math.inf)
_SILU_DOMAIN = (-12.0, math.inf)  # Below this, it is within 0.0001 of zero.


@dataclass(frozen=True)
class Channels:
    """The tensors between a graph's convolutions, and which of their channels share a scale.

    Attributes:
        inner: For each tensor that carries convolutions' outputs, a label for each channel.
        entering: The same for each other tensor that a convolution reads.
        ranks: The number of axes of each of those tensors.
        fixed: The labels of the channels that cannot be scaled, because they are clipped above.
    """

    inner: dict[ir.Value, Tensor]
    entering: dict[ir.Value, Tensor]
    ranks: dict[ir.Value, int]
    fixed: Tensor


def carried_inputs(node: ir.Node) -> Sequence[ir.Value | None]:
    """Return the inputs whose channels `node` passes on, or none if it is of another kind."""
    if node.op_type in _ONE_INPUT:
        return node.inputs[:1]
    joins_channels = node.op_type == "Concat" and node.attributes.get_int("axis") == 1
    return node.inputs if joins_channels or node.op_type == "Add" else ()


def find_sources(graph: ir.Graph, convolutions: Iterable[Convolution]) -> set[ir.Value | None]:
    """Return the tensors whose channels reach the input of one of `convolutions`."""
    sources: set[ir.Value | None] = {convolution.input for convolution in convolutions}
    for node in reversed(graph):
        if node.outputs[0] in sources:
            sources.update(carried_inputs(node))
    return sources


def find_clipped_output(node: ir.Node) -> ir.Value:
    """Return the node's output, or that of a rectifier which alone reads it."""
    return (find_only_reader(node.outputs[0], *CLIPPING) or node).outputs[0]


def follow_channels(graph: ir.Graph, convolutions: Sequence[Convolution]) -> Channels:
    """Label the channels of the tensors between `convolutions`, alike where a sum ties them."""
    by_node = {convolution.node: convolution for convolution in convolutions}
    wanted = find_sources(graph, convolutions) | {find_clipped_output(node) for node in by_node}
    labels, clipped = DisjointSet(), []
    inner: dict[ir.Value, list[int]] = {}
    entering: dict[ir.Value, list[int]] = {}
    ranks: dict[ir.Value, int] = {}

    def make_labels(count: int) -> list[int]:
        new = list(range(len(labels), len(labels) + count))
        for label in new:
            labels.add(label)
        return new

    for node in graph:
        output, inputs = node.outputs[0], carried_inputs(node)
        if (convolution := by_node.get(node)) is not None:
            if convolution.input not in inner and convolution.input not in entering:
                entering[convolution.input] = make_labels(len(convolution.input_scales))
            inner[output] = make_labels(len(convolution.weight))
            ranks[output] = ranks[convolution.input] = convolution.weight.dim()
            continue
        known = [x for x in inputs if x is not None and x in inner]
        if output not in wanted or not known or len(known) < len(inputs):
            continue
        parts = [inner[x] for x in known]
        if node.op_type == "Add":
            if len({(len(inner[x]), ranks[x]) for x in known}) > 1:
                continue  # One side is broadcast over the channels.
            for first, second in zip(*parts, strict=True):
                labels.merge(first, second)
            parts = parts[:1]
        inner[output], ranks[output] = [i for part in parts for i in part], ranks[known[0]]
        if node.op_type == "Clip":
            clipped += inner[output]

    def find_roots(members: list[int]) -> Tensor:
        return torch.tensor([labels[i] for i in members], dtype=torch.long, device="cpu")

    return Channels(
        {value: find_roots(members) for value, members in inner.items()},
        {value: find_roots(members) for value, members in entering.items()},
        ranks,
        find_roots(clipped),
    )


def measure_ranges(
    model: ir.Model, channels: Channels, feeds: Iterable[dict[str, Tensor]]
) -> dict[ir.Value, Ranges]:
    """Run the float32 graph on `feeds`, and return the ranges of the tensors that may be rounded.

    The graph itself reduces each tensor to its channels' extremes, so this needs little memory.
    """
    graph, outputs = model.graph, list(model.graph.outputs)
    values = [v for v in channels.inner if not _is_clipped_at_once(v)]
    values += channels.entering
    add, extremes = Inserter(graph[-1]), []
    for value in values:
        axes = np.array([0, *range(2, channels.ranks[value])])
        extremes += [add(reduce, value, axes, keepdims=0) for reduce in ("ReduceMin", "ReduceMax")]
    for extreme in extremes:
        extreme.dtype = ir.DataType.FLOAT
    graph.outputs[:] = extremes
    runtime = open_graph(model)
    graph.outputs[:] = outputs
    graph.remove([node for x in extremes if (node := x.producer())], safe=True)
    results = [runtime.execute(runtime.order_inputs(feed)).values() for feed in feeds]
    stacked = [torch.stack(batches) for batches in zip(*results, strict=True)]
    return {
        value: Ranges(*stacked[2 * i : 2 * i + 2]).clamp(*_find_domain(value))
        for i, value in enumerate(values)
    }


def _is_clipped_at_once(value: ir.Value) -> bool:
    """Return whether `value` is never rounded, since the kernel that makes it also rectifies it."""
    producer = value.producer()
    is_rectified = producer is not None and producer.op_type in CLIPPING
    return not is_rectified and find_only_reader(value, *CLIPPING) is not None


def _find_domain(value: ir.Value) -> tuple[float, float]:
    """Return an interval to which `value` can be clipped without changing what reads it."""
    if find_only_reader(value, "HardSwish"):
        return _HARD_SWISH_DOMAIN
    readers = {node.op_type: node for node in value.consumers()}
    if len(value.uses()) == 2 and readers.keys() == {"Sigmoid", "Mul"}:
        is_silu = find_only_reader(readers["Sigmoid"].outputs[0], "Mul") is readers["Mul"]
        return _SILU_DOMAIN if is_silu else (-math.inf, math.inf)
    return -math.inf, math.inf


def equalise_channels(
    convolutions: Sequence[Convolution],
    channels: Channels,
    ranges: Mapping[ir.Value, Ranges],
    exponent: float,
) -> dict[ir.Value, Ranges]:
    """Rescale the channels between `convolutions` towards equal ranges, keeping the outputs.

    Returns:
        The new ranges of the tensors that may be rounded.
    """
    labels = channels.inner | channels.entering
    by_node = {convolution.node: convolution for convolution in convolutions}
    outputs = (node.outputs[0] for node in by_node)
    free = {y for y in outputs if all(x.outputs[0] not in channels.inner for x in y.consumers())}
    scales = _choose_scales(labels, channels.fixed, free, ranges, exponent)
    rescaled = {value: ranges[value].rescale(scales[labels[value]]) for value in ranges}
    for value, own in labels.items():
        factors = scales[own].view(-1, *[1] * (channels.ranks[value] - 2))
        if factors.eq(1).all():
            continue
        if value in channels.entering:
            readers = [node for node in by_node if node.inputs[0] is value]
            new = _multiply_before([(node, 0) for node in readers], value, 1 / factors)
            rescaled[new] = rescaled.pop(value)
        else:
            readers = [node for node in value.consumers() if node in by_node]
            leaving = [
                (node, index)
                for node, index in value.uses()
                if node.outputs[0] not in channels.inner and node.op_type != "Shape"
            ]
            if leaving:
                _multiply_before(leaving, value, factors)
            if (producer := value.producer()) in by_node:
                by_node[producer].scale_outputs(1 / scales[own])
        for node in readers:
            by_node[node].scale_inputs(scales[own])
    return rescaled


def _choose_scales(
    labels: Mapping[ir.Value, Tensor],
    fixed: Tensor,
    free: Collection[ir.Value],
    ranges: Mapping[ir.Value, Ranges],
    exponent: float,
) -> Tensor:
    """Return a divisor for each label: the largest that any tensor with that label asks for.

    `free` holds the tensors whose scales reach no weights, because only other operators read them.
    """
    count = max(int(own.max()) for own in labels.values()) + 1
    scales = torch.zeros(count, device="cpu")
    for value, measured in ranges.items():
        if value in free:
            wanted = find_free_scales(measured.magnitudes)
        else:
            wanted = find_equalising_scales(measured.magnitudes, exponent)
        scales.scatter_reduce_(0, labels[value], wanted / wanted.max(), "amax")
    return scales.index_fill(0, fixed, 1)


def _multiply_before(
    uses: Sequence[tuple[ir.Node, int]], value: ir.Value, factors: Tensor
) -> ir.Value:
    """Make the given inputs of nodes read `value` times `factors`, and return that product."""
    readers = {node for node, _ in uses}
    first = next(node for node in uses[0][0].graph or () if node in readers)
    product = Inserter(first)("Mul", value, factors)
    for node, index in uses:
        node.replace_input_with(index, product)
    return product
