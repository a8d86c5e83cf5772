"""Folding and equalising keep a graph's outputs, and its integer form is accurate and portable."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.io.onnx.int8.oracles import check_portable, optimise, relative_error, run_file
from tests.stock import noise, seeded
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.io.onnx.export import trace_with_axes, write_graph
from tp_mtlasso.io.onnx.int8.channels import equalise_channels, follow_channels, measure_ranges
from tp_mtlasso.io.onnx.int8.convolutions import (
    plan_activations,
    write_int8_activations,
    write_int8_weights,
)
from tp_mtlasso.io.onnx.int8.editing import tidy
from tp_mtlasso.io.onnx.int8.kernel_times import time_convolution
from tp_mtlasso.io.onnx.int8.layers import find_convolutions
from tp_mtlasso.numerics.quantization.rounding import find_weight_steps, round_to_nearest

X = noise(64, 4, 6, 6)


def convolve(inputs=8, outputs=8, **options):
    norm = nn.BatchNorm2d(outputs)
    nn.init.normal_(norm.running_mean, std=0.1)
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, **options), norm)


class Wirings(nn.Module):
    """Each output takes another path from one stem, so that a single export covers them all."""

    def __init__(self):
        super().__init__()
        self.stem, self.wide, self.narrow = convolve(4, bias=False), convolve(16), convolve(8, 1)
        self.grouped, self.depthwise = convolve(groups=2), convolve(8, 16, groups=8)
        self.shared, self.line = convolve(), nn.Conv1d(8, 8, 3)
        self.plain = nn.ModuleList(convolve() for _ in range(15))
        self.head = nn.Conv2d(8, 5, 1)
        with torch.no_grad():
            for parameter in self.head.parameters():
                parameter[:4] *= 1000

    def forward(self, x):
        x, plain = self.stem(x).relu(), iter(self.plain)

        def step(y):
            return next(plain)(y)

        return {
            "sum": step((x + step(x)).relu()),
            "broadcast sum": step(x + self.narrow(x)),
            "concatenation": self.wide(torch.cat([x, F.leaky_relu(step(x))], 1)),
            "relu6": step(F.relu6(8 * step(x)) + F.relu6(self.grouped(x))),
            "depthwise": self.depthwise(x),
            "one axis": self.line(x.flatten(2)),
            "shared": self.shared(self.shared(x).relu()),
            "pools": step(F.avg_pool2d(F.interpolate(F.max_pool2d(x, 2), scale_factor=2), 2)),
            "two rectifiers": step(step(x).relu().relu()),
            "two last rectifiers": F.relu6(step(x).relu()),
            "hard-swish": F.hardswish(step(4 * x)),
            "silu": F.silu(step(8 * x)),
            "gate": step(x * step(x.mean((2, 3), keepdim=True)).sigmoid()),
            "mixed scales": self.head(x),
        }


@pytest.fixture(scope="module")
def traced():
    model = seeded(Wirings)().requires_grad_(False)
    return trace_with_axes(Signature(model), X[:2], [{0: "batch"}]), model(X)


def equalise(graph):
    convolutions = find_convolutions(graph.graph)
    channels = follow_channels(graph.graph, convolutions)
    ranges = measure_ranges(graph, channels, [{"x": X}])
    return convolutions, equalise_channels(convolutions, channels, ranges, 0.7)


def write_in_int8(graph, path, chosen=slice(None)):
    convolutions, ranges = equalise(graph := graph.clone())
    grids, integer_nodes = plan_activations(graph.graph, convolutions[chosen], ranges)
    for layer in convolutions[chosen]:
        rounded = round_to_nearest(layer.matrix, find_weight_steps(layer.matrix))
        write_int8_weights(layer, rounded, layer.bias, grids[layer.input][0])
    write_int8_activations(graph.graph, grids, integer_nodes)
    tidy(graph)
    return write_graph(graph, path), len(convolutions[chosen])


def test_folding_and_equalising_keep_the_outputs_and_the_original_graph(traced, tmp_path):
    original, expected = traced
    convolutions, _ = equalise(graph := original.clone())
    assert all(node.op_type != "BatchNormalization" for node in graph.graph)
    assert sum(not layer.input_scales.eq(1).all() for layer in convolutions) > 15
    for each in (graph, original):
        outputs = run_file(write_graph(each, tmp_path / "model.onnx"), X)
        for name, actual in zip(expected, outputs, strict=True):
            assert relative_error(actual, expected[name]) < 1e-5, name


@pytest.mark.parametrize("chosen", [slice(None), slice(0, None, 2), slice(1, None, 2), slice(1)])
def test_just_the_chosen_layers_run_on_integers_and_are_accurate(traced, chosen, tmp_path):
    graph, expected = traced
    path, count = write_in_int8(graph, tmp_path / "model.onnx", chosen)
    assert check_portable(path) == count
    for name, actual in zip(expected, run_file(path, X), strict=True):
        assert relative_error(actual, expected[name]) < 0.06, name


def test_a_channel_a_thousand_times_as_narrow_as_its_neighbours_stays_right(traced, tmp_path):
    graph, expected = traced
    path, _ = write_in_int8(graph, tmp_path / "model.onnx")
    assert relative_error(run_file(path, X)[-1][:, 4], expected["mixed scales"][:, 4]) < 0.06


def test_activations_stay_bytes_through_sums_pools_and_concatenations(traced, tmp_path):
    path, _ = write_in_int8(traced[0], tmp_path / "model.onnx")
    operators = {node.op_type for node in optimise(path).node}
    assert operators >= {"QLinearAdd", "QLinearConcat", "QLinearAveragePool"}


def test_a_layer_that_pads_in_a_node_of_its_own_can_be_timed_on_a_small_input():
    assert min(time_convolution((1, 2, 2, 2), (2, 2, 3, 3), (("dilations", (2, 1)),))) > 0
