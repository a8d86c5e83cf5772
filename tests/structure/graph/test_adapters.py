"""An adapter's features times its matrix are the layer's own forward."""

import itertools

import pytest
import torch
from timm.layers import Conv2dSame
from torch import nn
from transformers.pytorch_utils import Conv1D

import tp_mtlasso as mtl
from tests.structure.graph.toys import distance, prune, twin, vectors
from tp_mtlasso.structure.graph.adapters import adapter_of, lookup

CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
TRANSPOSED = {1: nn.ConvTranspose1d, 2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}
# Each axis differs from the others, so that a mix-up shows.
SIZE, KERNEL = (7, 8, 6), (3, 2, 1)
GEOMETRIES = list(itertools.product([(1, 1, 1), (2, 3, 1)], [(1, 1, 1), (2, 1, 3)], [1, 2, 4]))


def assert_described(layer, x):
    layer, x = layer.double(), x.double()
    adapter, y = adapter_of(layer), layer(x)
    positions = adapter.positions(layer, y)
    rows = torch.randperm(positions.numel())
    products = adapter.features(layer, x, positions, rows) @ adapter.matrix(layer)
    expected = y.movedim(adapter.channel_axis(layer), -1).flatten(0, -2)[rows]
    torch.testing.assert_close(products.transpose(0, 1).flatten(1) + layer.bias, expected)

    with torch.no_grad():
        weight = layer.weight.clone()
        adapter.set_matrix(layer, 2 * adapter.matrix(layer))
        assert torch.equal(layer.weight, 2 * weight)
        factors = torch.rand(adapter.get_in_channels(layer), dtype=torch.float64)
        expected = layer(x * factors.view(-1, *[1] * (-1 - adapter.channel_axis(layer))))
        adapter.scale(layer, factors, inputs=True)
        torch.testing.assert_close(layer(x), expected)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("dims", CONVOLUTIONS)
def test_convolutions_are_described(dims, mode):
    for stride, dilation, groups in GEOMETRIES:
        for padding in [(2, 1, 0)[:dims], "valid", *["same"] * (stride[0] == 1)]:
            geometry = KERNEL[:dims], stride[:dims], padding, dilation[:dims], groups
            layer = CONVOLUTIONS[dims](4, 8, *geometry, padding_mode=mode)
            assert_described(layer, torch.randn(2, 4, *SIZE[:dims]))


@pytest.mark.parametrize("dims", TRANSPOSED)
def test_transposed_convolutions_are_described(dims):
    for (stride, dilation, groups), padding in itertools.product(GEOMETRIES, [0, (2, 1, 0)[:dims]]):
        extra = [step - 1 for step in stride[:dims]]
        geometry = KERNEL[:dims], stride[:dims], padding, extra, groups
        layer = TRANSPOSED[dims](4, 8, *geometry, dilation=dilation[:dims])
        assert_described(layer, torch.randn(2, 4, *SIZE[:dims]))


def test_convolutions_padded_as_in_tensorflow_are_described():
    for (stride, dilation, groups), size in itertools.product(GEOMETRIES, [(7, 8), (6, 9)]):
        layer = Conv2dSame(4, 8, (3, 4), stride[:2], dilation=dilation[:2], groups=groups)
        assert_described(layer, torch.randn(2, 4, *size))


def test_a_convolution_on_an_image_with_no_batch_axis_is_described():
    assert_described(nn.Conv2d(4, 8, 3, padding=1), torch.randn(4, 5, 6))


@pytest.mark.parametrize("shape", [(5, 4), (2, 3, 4), (2, 3, 2, 4)])
def test_linear_layers_are_described(shape):
    assert_described(nn.Linear(4, 6), torch.randn(shape))
    assert_described(Conv1D(6, 4), torch.randn(shape))


class Dense(nn.Module):
    def __init__(self, inputs, units):
        super().__init__()
        self.units = units
        self.kernel = nn.Parameter(torch.randn(inputs, units) / inputs**0.5)
        self.offset = nn.Parameter(torch.randn(units))
        self.spare = nn.Parameter(torch.zeros(()))  # With this, no experiment is made on it.

    def forward(self, x):
        return x @ self.kernel + self.offset


class DenseAdapter(mtl.Adapter):
    weight_name, bias_name = "kernel", "offset"
    in_axis, out_axis = 0, 1
    out_attribute = "units"


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(lookup, "_ADAPTERS", dict(lookup._ADAPTERS))
    model = nn.Sequential(Dense(6, 8), nn.ReLU(), Dense(8, 3))
    twin(model[0].kernel, axis=1)
    twin(model[0].offset)
    return model


def test_one_adapter_makes_a_new_layer_type_prunable(model):
    assert "register_adapter" in prune(model, vectors)[1].skipped["0.kernel"]
    mtl.register_adapter(Dense, DenseAdapter())
    dense, report = prune(model, vectors)
    assert (model[0].units, model[2].kernel.shape) == (4, (4, 3))
    assert report.layers[0].homogeneous
    assert distance(model, dense, vectors(32)) < 1e-3


def test_an_adapter_that_misdescribes_its_layer_is_found_out(model):
    class Forgetful(DenseAdapter):
        bias_name = "none"

    mtl.register_adapter(Dense, Forgetful())
    dense, report = prune(model, vectors)
    assert "does not just apply its own weight" in report.skipped["0"]
    assert distance(model, dense, vectors(4)) == 0


@pytest.mark.parametrize("arguments", [(Dense, DenseAdapter), ("Dense", DenseAdapter())])
def test_registering_needs_a_type_and_an_instance(arguments):
    with pytest.raises(mtl.ArgumentError, match="must be"):
        mtl.register_adapter(*arguments)
