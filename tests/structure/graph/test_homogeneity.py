"""Whether a layer may be rescaled is found by trying, and not from the names of its operations."""

import copy

import pytest
import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import nn, relu

import tp_mtlasso as mtl
from tests.structure.graph.toys import (
    Net,
    conv,
    distance,
    images,
    mlp,
    narrowed,
    prune,
    unusual,
    vectors,
)

ACTIVATIONS = {
    "ReLU": (relu, True),
    "leaky ReLU": (F.leaky_relu, True),
    "abs": (torch.abs, True),
    "identity": (lambda h: h, True),
    "ReLU6": (F.relu6, False),
    "shifted ReLU": (lambda h: relu(h + 1), False),
    "squared ReLU": (lambda h: relu(h) * h, False),
    "GELU": (F.gelu, False),
    "SiLU": (F.silu, False),
    "hard-swish": (F.hardswish, False),
    "tanh": (torch.tanh, False),
}


def is_rescaled(model, inputs):
    """Whether rebalancing changes the weights. It must never change the outputs."""
    balanced = mtl.rebalance(copy.deepcopy(model), inputs(2))
    assert distance(balanced, model, 30 * inputs(16)) < 1e-5  # large enough to saturate
    return not all(map(torch.equal, model.parameters(), balanced.parameters()))


@pytest.mark.parametrize(("activation", "homogeneous"), ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_only_homogeneous_activations_are_rescaled_and_all_are_pruned(activation, homogeneous):
    model = mlp(Net(lambda _, h: activation(h)))
    assert is_rescaled(model, vectors) == homogeneous
    (layer,) = prune(model, vectors)[1].layers
    assert (layer.homogeneous, layer.width_after) == (homogeneous, 4)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.SiLU])
def test_an_activation_inside_a_norm_is_told_apart(activation):
    norm = unusual(BatchNormAct2d(8, act_layer=activation))
    model = nn.Sequential(conv(4, 8), norm, conv(8, 3))
    assert is_rescaled(model, images) == (activation is nn.ReLU)


def test_a_gated_unit_is_rescaled_in_its_up_projection_alone():
    parts = {"gate": nn.Linear(6, 8), "up": nn.Linear(6, 8), "down": nn.Linear(8, 3)}
    model = Net(lambda n, x: n.down(F.silu(n.gate(x)) * n.up(x)), **parts)
    assert is_rescaled(model, vectors)
    gate = model.gate.weight.clone()
    mtl.rebalance(model, vectors(2))
    assert torch.equal(model.gate.weight, gate)


def test_homogeneous_only_leaves_the_other_layers_alone():
    model = nn.Sequential(nn.Linear(6, 8), nn.GELU(), mlp(inputs=8))
    dense, report = prune(model, vectors, homogeneous_only=True)
    assert narrowed(dense, model) == {"2.0"}
    assert "homogeneous_only" in report.skipped["0"]
