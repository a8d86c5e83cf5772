"""Each precision of a linear layer, in a transformer whose head is tied to its embeddings."""

import pytest
import torch
from torch import nn

import tp_mtlasso as mtl
from tests.io.onnx.int8.oracles import check_portable, optimise, relative_error, run_file
from tests.stock import noise, seeded, tokens, transformer
from tp_mtlasso.compression.int8.conversion import Conversion
from tp_mtlasso.compression.int8.units import Precision
from tp_mtlasso.io.onnx.export import write_graph


def prepare_converter(model, x, folder):
    """Take one step, and return a function that writes its graph in a given precision."""
    calls, convert = [], Conversion.__init__

    def record(self, graph, *arguments):
        calls.append((graph.clone(), *arguments))
        convert(self, graph, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Conversion, "__init__", record)
        mtl.MultiTaskLassoPruner(
            model, x[:2], calibration=x, pruning_ratio=0, int8=True, latency_fn=lambda _: 1.0
        ).step()
    graph, *arguments = calls[0]
    model.requires_grad_(False)

    def write(precision, free_bytes=1e9):
        conversion = Conversion(copy := graph.clone(), *arguments)
        conversion.finish(lambda _: precision, free_bytes)
        return write_graph(copy, folder / f"{precision.name}-{free_bytes}.onnx")

    return write


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    model = transformer(tied=True)
    return model, prepare_converter(model, tokens(128), tmp_path_factory.mktemp("tied"))


@pytest.mark.parametrize("precision", Precision)
def test_each_precision_is_accurate_and_portable(tied, precision):
    model, write = tied
    path, x, is_exact = write(precision), tokens(32, seed=1), precision is Precision.FLOAT32
    assert check_portable(path) == (0 if is_exact else 7)
    assert relative_error(run_file(path, x)[0], model(x)) < (1e-3 if is_exact else 0.02)


def test_a_tied_head_multiplies_integers_and_no_run_converts_the_whole_table(tied):
    graph = optimise(tied[1](Precision.INT8))
    tables = {x.name for x in graph.initializer if list(x.dims) == [11, 16]}
    assert [node.op_type for node in graph.node if tables & set(node.input)] == ["Gather"]


def test_gathering_one_covariance_at_a_time_is_as_accurate(tied):
    model, write = tied
    x = tokens(32, seed=1)
    together, apart = (run_file(write(Precision.INT8, room), x)[0] for room in (1e9, 0))
    assert relative_error(apart, model(x)) < 1.2 * relative_error(together, model(x))


def test_each_remedy_removes_the_error_that_it_is_for(tmp_path):
    widths = torch.tensor([300.0] * 2 + [1.0] * 30)
    model = seeded(lambda: nn.Sequential(nn.Linear(32, 16)))()
    model[0].weight.data /= widths
    model[0].bias.data.zero_()
    write = prepare_converter(model, noise(256, 32) * widths, tmp_path)

    def error_of(precision, x):
        actual, expected = run_file(write(precision), x)[0], model(x)
        return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).mean())

    x = noise(64, 32, seed=1) * widths
    assert error_of(Precision.SCALED, x) < error_of(Precision.INT8, x) / 2
    assert error_of(Precision.OUTLIERS, x) < 0.03
    x[0] *= 100
    assert error_of(Precision.OUTLIERS_PER_TOKEN, x) < 0.03 < error_of(Precision.OUTLIERS, x) / 5
