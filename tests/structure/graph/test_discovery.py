"""A library's own layer classes are found out by experiment, and pruned with no adapter."""

import copy

import pytest
import torch
import torch.nn.functional as F
from timm.layers import StdConv2d
from torch import nn

import tp_mtlasso as mtl
from tests.io.onnx.int8.oracles import relative_error, run_file
from tests.structure.graph.foreign import OwnLinear, PaddingConv, ScaledConv, ScaledLinear
from tests.structure.graph.toys import Net, conv, distance, images, prune, twin, vectors
from tests.trust.witness import everything_about
from tp_mtlasso.structure.graph.adapters import find_adapter
from tp_mtlasso.structure.graph.adapters.lookup import forget_discoveries

KINDS = {
    "own linear": (lambda: (OwnLinear(6, 8), OwnLinear(8, 8)), vectors),
    "scaled linear": (lambda: (ScaledLinear(6, 8), ScaledLinear(8, 3)), vectors),
    "padding": (lambda: (PaddingConv(4, 8, 3, stride=2), PaddingConv(8, 3, 2)), images),
    "scaled convolution": (lambda: (ScaledConv(4, 8, 3), ScaledConv(8, 3, 3)), images),
}


def build(kind):
    first, last = KINDS[kind][0]()
    return nn.Sequential(first, nn.ReLU(), last).eval()


@pytest.mark.parametrize("kind", KINDS)
def test_twins_go_and_the_model_is_saved_and_rounded(kind, tmp_path):
    model, inputs = build(kind), KINDS[kind][1]
    for parameter in model[0].parameters():
        twin(parameter, -1 if kind == "own linear" else 0)
    dense, x = copy.deepcopy(model), inputs(16)
    keywords = {"pruning_ratio": 0.5, "int8": True, "latency_fn": lambda _: 1.0}
    pruner = mtl.MultiTaskLassoPruner(model, x[:2], calibration=inputs(256), **keywords)
    pruner.step()
    assert model[0](x).shape[1] == getattr(model[0], "out_channels", 4) == 4
    assert getattr(model[2], "in_channels", 4) == 4 and distance(model, dense, x) < 1e-3
    for fresh in (build(kind), build(kind).to("meta")):
        assert distance(mtl.load(fresh, mtl.save(pruner, tmp_path / "slim"), x), model, x) == 0
    [rounded] = run_file(pruner.export_onnx(tmp_path / "slim.onnx"), x)
    assert relative_error(rounded, dense(x).detach()) < 0.05


def test_a_scaled_bias_takes_over_from_neurons_that_are_constant():
    model = build("scaled linear")
    model[0].weight.data[4:], model[0].bias.data[4:] = 0, 2
    dense, _ = prune(model, vectors, max_cost_ratio=None)
    assert len(model[0].weight) == 4 and distance(model, dense, vectors(64)) < 1e-3


def test_a_layer_keeps_its_layout_when_it_is_cut_to_a_single_weight():
    layer = OwnLinear(6, 8, bias=False)
    assert find_adapter(layer).in_axis == 0
    layer.kernel.data, layer.in_channels, layer.out_channels = torch.ones(1, 1), 1, 1
    forget_discoveries(layer)
    assert find_adapter(layer).in_axis == 0


def test_the_layout_of_a_symmetric_weight_is_found():
    nn.init.eye_((layer := OwnLinear(8, 8)).kernel)
    assert find_adapter(layer).in_axis == 0 and layer.kernel.equal(torch.eye(8))


def test_a_layer_is_tried_afresh_after_its_scale_has_changed():
    find_adapter((model := build("scaled linear"))[2])
    model[2].scale *= 3
    assert not prune(model, vectors)[1].skipped and len(model[0].weight) == 4


class Activated(ScaledLinear):
    def forward(self, x):
        return super().forward(x).tanh()


class Cosine(ScaledLinear):
    def forward(self, x):
        return F.linear(x, self.weight / self.weight.norm(), self.bias)


@pytest.mark.parametrize(
    ("make_last", "remedy"),
    [
        (lambda: Activated(8, 3), "apply that weight by calling an `nn.Linear`"),
        (lambda: Cosine(8, 3), "apply that weight by calling an `nn.Linear`"),
        (lambda: StdConv2d(8, 3, 3), "fold that into a plain layer"),
    ],
)
def test_a_layer_that_does_more_is_left_alone_with_a_remedy(make_last, remedy):
    is_convolution = isinstance(last := make_last(), nn.Conv2d)
    model = nn.Sequential(conv(4, 8) if is_convolution else nn.Linear(6, 8), nn.ReLU(), last)
    dense, report = prune(model, inputs := images if is_convolution else vectors)
    assert remedy in report.skipped["0"] and distance(model, dense, inputs(4)) == 0


def test_the_experiment_leaves_the_layer_and_the_random_state_alone():
    layer = ScaledConv(4, 8, 3).train()
    before, state = everything_about(layer), torch.get_rng_state()
    assert find_adapter(layer).gain == pytest.approx(layer.scale)
    assert everything_about(layer) == before and torch.get_rng_state().equal(state)


def test_a_weight_that_is_multiplied_outside_its_layer_is_named():
    def wiring(net, x):
        return F.normalize(net.body(x).relu()) @ F.normalize(net.centres.weight).T

    _, report = prune(Net(wiring, body=nn.Linear(6, 8), centres=nn.Linear(8, 3)), vectors)
    assert "'centres.weight'" in report.skipped["body"]
    assert report.skipped["centres"] in report.out_of_reach


def test_attention_around_a_depthwise_convolution_stays_with_a_reason():
    def wiring(net, x):
        q, k, v = (y.reshape(len(x), 2, 4, -1) for y in net.local(net.qkv(x)).chunk(3, 1))
        return net.out(((q @ k.mT).softmax(-1) @ v).reshape(len(x), 8, 6, 6))

    model = Net(wiring, qkv=conv(4, 24), local=conv(24, 24, 3, groups=24), out=conv(8, 3))
    dense, report = prune(model, images, prune_num_heads=True)
    assert "depthwise" in report.skipped["local"] and distance(model, dense, images(2)) == 0


@pytest.mark.ecosystem
def test_pytorch_geometrics_layers_are_pruned():
    layers = pytest.importorskip("torch_geometric.nn")

    def graph():
        return torch.randn(40, 6), torch.randint(40, (2, 160))

    def wiring(net, x, edges):
        return net.last(net.second(net.first(x, edges).relu(), edges).relu())

    parts = layers.GCNConv(6, 64), layers.SAGEConv(64, 64), layers.Linear(64, 3)
    model = Net(wiring, **dict(zip(("first", "second", "last"), parts, strict=True))).eval()
    dense, data = copy.deepcopy(model), [graph() for _ in range(64)]
    report = mtl.MultiTaskLassoPruner(model, graph(), calibration=data, target_macs=0.6).step()
    assert report.macs_after <= 0.6 * report.macs_before and distance(model, dense, graph()) < 0.1


@pytest.mark.ecosystem
@pytest.mark.filterwarnings("ignore::tp_mtlasso.MTLassoWarning")
def test_efficientnet_pytorchs_padding_convolutions_are_pruned():
    library = pytest.importorskip("efficientnet_pytorch")
    model = library.EfficientNet.from_name("efficientnet-b0", image_size=64, num_classes=5).eval()
    _, report = prune(model, lambda count: torch.randn(count, 3, 64, 64), samples=32)
    assert report.macs_after < 0.4 * report.macs_before
