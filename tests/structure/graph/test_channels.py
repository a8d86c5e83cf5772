"""Each structure loses exactly its duplicate neurons, so its outputs on new inputs stay."""

import pytest
import torch
import torch.nn.functional as F
import torch_pruning as tp
from timm.layers import BatchNormAct2d, Conv2dSame
from torch import cat, nn, relu
from torchvision.ops import FrozenBatchNorm2d

from tests.structure.graph.toys import (
    Net,
    conv,
    distance,
    images,
    narrowed,
    plant_twins,
    prune,
    sequences,
    twin,
    unusual,
    vectors,
    widths,
)


def chain(*middle, width=8, head=None):
    layers = nn.Sequential(conv(4, 8), nn.Tanh(), *middle, nn.Tanh())
    return Net(lambda n, x: n.head(n.body(x)), body=layers, head=head or conv(width, 3))


def residual():
    def wiring(n, x):
        x = relu(n.stem(x))
        x = relu(x + n.norm(n.b(relu(n.a(x)))))
        return n.head(relu(n.down(x) + n.c(x)))

    parts = {"a": conv(8, 12, 3), "b": conv(12, 8), "c": conv(8, 6, 3), "down": conv(8, 6)}
    return Net(wiring, stem=conv(4, 8), norm=unusual(nn.BatchNorm2d(8)), head=conv(6, 3), **parts)


def dense_block():
    def wiring(n, x):
        x = n.a(x)
        x = cat([x, n.b(relu(n.first(x)))], 1)
        x = cat([x, n.c(relu(n.second(x)))], 1)
        return n.head(relu(x))

    norms = {"first": unusual(nn.BatchNorm2d(6)), "second": unusual(nn.BatchNorm2d(10))}
    return Net(wiring, a=conv(4, 6), b=conv(6, 4, 3), c=conv(10, 8, 3), head=conv(18, 3), **norms)


def joined(wiring, width):
    return Net(wiring, a=conv(4, 6, 3), b=conv(4, 4, 3), head=conv(width, 3))


def cat_then_depthwise():
    model = joined(lambda n, x: n.head(n.depthwise(cat([n.a(x), n.b(x)], 1).tanh())), 10)
    model.depthwise = conv(10, 10, 3, groups=10)
    return model


def c2f(halve):
    def wiring(n, x):
        parts = list(halve(n, F.silu(n.a(x))))
        parts.append(parts[-1] + F.silu(n.inner_b(F.silu(n.inner_a(parts[-1])))))
        return n.head(cat(parts, 1))

    inner = {"inner_a": conv(6, 4, 3), "inner_b": conv(4, 6)}
    return Net(wiring, a=conv(4, 12, 3), head=conv(18, 3), half_width=6, **inner)


def squeeze_and_excitation():
    def wiring(n, x):
        x = relu(n.a(x))
        gate = n.excite(n.squeeze(x.mean((2, 3))).tanh()).sigmoid()
        return n.head(x * gate[:, :, None, None])

    gate = {"squeeze": nn.Linear(8, 4), "excite": nn.Linear(4, 8)}
    return Net(wiring, a=conv(4, 8), head=conv(8, 3), **gate)


def flattened(flatten):
    return Net(
        lambda n, x: n.head(flatten(F.avg_pool2d(n.a(x).tanh(), 3))),
        a=conv(4, 8, 3),
        head=nn.Linear(32, 3),
    )


def flatten_beside_a_sequence():
    def wiring(n, x):
        return n.head(n.c(n.a(x).tanh().transpose(1, 2)).tanh().flatten(1))

    return Net(wiring, a=nn.Linear(6, 8), c=nn.Conv1d(8, 6, 3), head=nn.Linear(18, 3))


def linears(wiring, last=8, **others):
    return Net(wiring, a=nn.Linear(6, 8), head=nn.Linear(last, 3), **others)


def scaled():
    scale = nn.Parameter(torch.rand(8) + 0.5)
    twin(scale)
    return linears(lambda n, x: n.head(n.a(x).tanh() * n.scale), scale=scale)


IMAGES = {
    "residual": residual,
    "dense block": dense_block,
    "inception": lambda: joined(lambda n, x: n.head(relu(cat([n.a(x), n.b(x)], 1))), 10),
    "cat after the input": lambda: joined(lambda n, x: n.head(cat([x, n.a(x), n.b(x)], 1)), 14),
    "cat of one tensor twice": lambda: joined(
        lambda n, x: n.head(cat([h := n.a(x), n.b(x), h.tanh()], -3)), 16
    ),
    "cat along the height": lambda: Net(
        lambda n, x: n.head(cat([n.a(x), n.b(x)], 2).tanh()),
        a=conv(4, 8, 3),
        b=conv(4, 8, 3),
        head=conv(8, 3),
    ),
    "cat then depthwise": cat_then_depthwise,
    "chunk": lambda: c2f(lambda n, h: h.chunk(2, 1)),
    "split by an attribute": lambda: c2f(lambda n, h: h.split((n.half_width, n.half_width), 1)),
    "squeeze and excitation": squeeze_and_excitation,
    "depthwise": lambda: chain(conv(8, 8, 3, groups=8)),
    "grouped": lambda: chain(conv(8, 12, 3, groups=2), width=12),
    "transposed": lambda: chain(nn.ConvTranspose2d(8, 6, 3, 2, 1, 1), width=6),
    "grouped transposed": lambda: chain(nn.ConvTranspose2d(8, 12, 2, 2, groups=2), width=12),
    "depthwise transposed": lambda: chain(nn.ConvTranspose2d(8, 8, 2, 2, groups=8)),
    "reflected and strided": lambda: chain(conv(8, 8, 3, stride=2, padding_mode="reflect")),
    "circular and dilated": lambda: chain(conv(8, 8, 3, dilation=2, padding_mode="circular")),
    "padded as in TensorFlow": lambda: chain(Conv2dSame(8, 8, 3, 2)),
    "frozen norm": lambda: chain(unusual(FrozenBatchNorm2d(8))),
    "norm with an activation": lambda: chain(conv(8, 8), unusual(BatchNormAct2d(8))),
    "norm with no terms": lambda: chain(conv(8, 8), unusual(nn.BatchNorm2d(8, affine=False))),
    "instance norm": lambda: chain(unusual(nn.InstanceNorm2d(8, affine=True)), nn.ReLU(True)),
    "instance norm with statistics": lambda: chain(
        unusual(nn.InstanceNorm2d(8, track_running_stats=True))
    ),
    "PReLU": lambda: chain(unusual(nn.PReLU(8))),
    "flatten": lambda: flattened(lambda h: h.flatten(1)),
    "permute then flatten": lambda: flattened(lambda h: h.permute(0, 2, 3, 1).flatten(1)),
}
VECTORS = {
    "cat with the input": lambda: linears(lambda n, x: n.head(cat([x, relu(n.a(x))], 1)), 14),
    "called twice": lambda: linears(
        lambda n, x: n.head(n.b(n.b(n.a(x).tanh()).tanh()).tanh()), b=nn.Linear(8, 8)
    ),
    "siamese": lambda: linears(lambda n, x: n.head(relu(n.a(x))) - n.head(relu(n.a(-x)))),
    "called by keyword": lambda: linears(lambda n, x: n.head(input=relu(n.a(input=x)))),
    "gated": lambda: linears(lambda n, x: n.head(F.silu(n.b(x)) * n.a(x)), b=nn.Linear(6, 8)),
    "GLU": lambda: linears(lambda n, x: n.head(F.glu(n.a(x))), 4),
    "bare parameter": scaled,
}
SEQUENCES = {
    "in-place ReLU on three axes": lambda: linears(lambda n, x: n.head(n.a(x).relu_())),
    "flatten beside a Linear on three axes": flatten_beside_a_sequence,
}
STRUCTURES = [
    pytest.param(build, inputs, id=name)
    for builders, inputs in ((IMAGES, images), (VECTORS, vectors), (SEQUENCES, sequences))
    for name, build in builders.items()
]


@pytest.mark.parametrize(("build", "inputs"), STRUCTURES)
def test_duplicate_neurons_go_at_no_loss(build, inputs):
    model = build()
    hidden = widths(model).keys() - {"head"}
    dense, report = prune(plant_twins(model, hidden), inputs, 256)
    assert not report.skipped
    assert widths(model) == {n: w // 2 if n in hidden else w for n, w in widths(dense).items()}
    assert distance(model, dense, inputs(64)) < 1e-3
    assert report.params_after == sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_depthwise_multiplier_loses_all_outputs_of_an_input(kind):
    model = plant_twins(chain(depthwise := kind(8, 16, 3, groups=8), width=16), {"body.0"})
    twin(depthwise.weight, block=len(depthwise.weight) // 8)
    twin(depthwise.bias, block=2)
    dense, _ = prune(model, images)
    assert (depthwise.in_channels, depthwise.groups, depthwise.out_channels) == (4, 4, 8)
    assert distance(model, dense, images(8)) < 1e-3


def test_a_depthwise_multiplier_on_the_input_loses_some_outputs_of_each():
    model = nn.Sequential(conv(4, 16, 3, groups=4), nn.Tanh(), conv(16, 3))
    dense, _ = prune(plant_twins(model, {"0"}), images)
    assert (model[0].groups, model[0].out_channels) == (4, 8)
    assert distance(model, dense, images(8)) < 1e-3


def test_a_convolution_with_one_output_in_each_group_is_not_taken_for_depthwise():
    model = plant_twins(chain(conv(8, 2, 3, groups=2), width=2), {"body.0"})
    dense, report = prune(model, images)
    assert narrowed(dense, model) == {"body.0"}
    assert "none to spare" in report.skipped["body.2"]
    assert distance(model, dense, images(8)) < 1e-3


@pytest.mark.slow
def test_a_flatten_as_wide_as_vggs_needs_no_gram_matrix_of_that_size():
    model = nn.Sequential(conv(2, 32), nn.Tanh(), nn.Flatten(), nn.Linear(25_088, 3))
    prune(model, lambda count: torch.randn(count, 2, 28, 28), 32, memory_limit="1GB")
    assert model[3].weight.shape == (3, 12_544)


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.rand(8) + 0.5)
        twin(self.gain)

    def forward(self, x):
        return x * self.gain


class GainPruner(tp.pruner.BasePruningFunc):
    def prune_out_channels(self, layer, idxs):
        layer.gain = layer.gain[[i for i in range(len(layer.gain)) if i not in idxs]]
        return layer

    def get_out_channels(self, layer):
        return len(layer.gain)

    prune_in_channels = prune_out_channels
    get_in_channels = get_out_channels


def test_a_customized_pruner_cuts_a_layer_that_acts_on_each_channel():
    model = plant_twins(linears(lambda n, x: n.head(n.gain(relu(n.a(x)))), gain=Gain()), {"a"})
    assert "the old width" in prune(model, vectors)[1].skipped["a"]
    dense, _ = prune(model, vectors, 256, customized_pruners={Gain: GainPruner()})
    assert len(model.gain.gain) == 4
    assert distance(model, dense, vectors(8)) < 1e-3
