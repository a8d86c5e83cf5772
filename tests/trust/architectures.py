"""Random tiny networks of chains, branches, sums, concatenations and gates."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from torch import nn

from tests.structure.graph.foreign import OwnLinear, PaddingConv, ScaledConv, ScaledLinear

HOMOGENEOUS = {
    "relu": nn.ReLU,
    "relu_": lambda: nn.ReLU(inplace=True),
    "leaky": lambda: nn.LeakyReLU(0.2),
    "prelu": nn.PReLU,
}
ACTIVATIONS = HOMOGENEOUS | {
    "identity": nn.Identity,
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
    "relu6": nn.ReLU6,
    "sigmoid": nn.Sigmoid,
    "hardswish": nn.Hardswish,
}
SAME_WIDTH = ("shared", "residual", "depthwise")
INPUTS, SIDE = 4, 3


@dataclass(frozen=True)
class Block:
    """A layer on an earlier value, whose result is joined with another by `join`."""

    join: str  # "chain", "add", "cat", "gate", "residual", "depthwise" or "shared" (applied twice)
    source: int  # counted back from the latest value
    other: int
    width: int
    activation: str
    bias: bool
    norm: bool
    kind: str = "torch"  # or a library's own class: "own", or "scaled" if it scales its weight


@dataclass(frozen=True)
class Architecture:
    blocks: tuple[Block, ...]
    kernel: int  # 0 for linear layers
    flatten: bool  # or else pool, before the head of a convolutional network
    outputs: int
    double: bool
    seed: int

    def data(self, count, seed=0):
        shape = (count, INPUTS, SIDE, SIDE) if self.kernel else (count, INPUTS)
        x = torch.randn(shape, generator=torch.Generator().manual_seed(self.seed + seed))
        return x.double() if self.double else x

    def build(self):
        with torch.random.fork_rng([]):
            torch.manual_seed(self.seed)
            model = Network(self).eval()
        return model.double() if self.double else model


class Network(nn.Module):
    """Every value that no block reads gets a head, so there may be several outputs."""

    def __init__(self, plan):
        super().__init__()
        self.plan, self.wiring = plan, []
        self.layers, self.activations = nn.ModuleList(), nn.ModuleList()
        widths, unread = [INPUTS], set()
        for block in plan.blocks:
            source, other = (max(len(widths) - 1 - back, 0) for back in (block.source, block.other))
            width = widths[other] if block.join in ("add", "gate") else block.width
            width = widths[source] if block.join in SAME_WIDTH else width
            self.layers.append(_layer(widths[source], width, plan.kernel, block))
            if block.join == "residual":
                self.layers[-1] = Residual(width, plan.kernel, block)
            self.activations.append(ACTIVATIONS[block.activation]())
            self.wiring.append((block.join, source, other))
            unread -= {source} if block.join in ("chain", *SAME_WIDTH) else {source, other}
            unread.add(len(widths))
            widths.append(width + widths[other] * (block.join == "cat"))
        area = SIDE**2 if plan.kernel and plan.flatten else 1
        self.heads = nn.ModuleDict(
            {str(i): nn.Linear(widths[i] * area, plan.outputs) for i in sorted(unread)}
        )

    def forward(self, x):
        values = [x]
        steps = zip(self.wiring, self.layers, self.activations, strict=True)
        for (join, source, other), layer, activation in steps:
            y = layer(values[source])
            y = activation(y + values[other] if join == "add" else y)
            if join == "cat":
                y = torch.cat([values[other], y], 1)
            elif join == "gate":
                y = y * values[other]
            elif join == "shared":
                y = activation(layer(y))
            values.append(y)
        return [head(self._flat(values[int(i)])) for i, head in self.heads.items()]

    def _flat(self, y):
        return y.flatten(1) if self.plan.flatten or y.dim() == 2 else y.mean((2, 3))


class Residual(nn.Module):
    def __init__(self, width, kernel, block):
        super().__init__()
        self.up = _layer(width, block.width, kernel, block)
        self.activation = ACTIVATIONS[block.activation]()
        self.down = _layer(block.width, width, kernel, block)

    def forward(self, x):
        return x + self.down(self.activation(self.up(x)))


def _layer(inputs, outputs, kernel, block):
    if kernel:
        groups = inputs if block.join == "depthwise" else 1
        layer = nn.Conv2d(inputs, outputs, kernel, padding="same", groups=groups, bias=block.bias)
    else:
        layer = nn.Linear(inputs, outputs, bias=block.bias)
    nn.init.kaiming_normal_(layer.weight)
    if block.kind == "own" and kernel:
        layer = PaddingConv(inputs, outputs, kernel, groups=groups, bias=block.bias)
    elif block.kind == "scaled" and kernel:
        layer = ScaledConv(inputs, outputs, kernel, block.bias)
    elif block.kind != "torch":
        layer = (OwnLinear if block.kind == "own" else ScaledLinear)(inputs, outputs, block.bias)
    if not block.norm:
        return nn.Sequential(layer)
    norm = (nn.BatchNorm2d if kernel else nn.BatchNorm1d)(outputs)
    for tensor in (norm.weight, norm.bias, norm.running_mean):
        nn.init.normal_(tensor)
    nn.init.uniform_(norm.running_var, 0.5, 2)
    return nn.Sequential(layer, norm)


def architectures(*, homogeneous_chains=False):
    joins = ["chain", "chain", "add", "cat", "gate", "shared", "residual", "residual", "depthwise"]
    joins = joins[:1] if homogeneous_chains else joins
    blocks = st.builds(
        Block,
        join=st.sampled_from(joins),
        source=st.sampled_from([0, 0, 0, 1, 2]),
        other=st.integers(0, 2),
        width=st.sampled_from([6, 9, 4, 12, 3, 2, 1]),
        activation=st.sampled_from(list(HOMOGENEOUS if homogeneous_chains else ACTIVATIONS)),
        bias=st.booleans(),
        norm=st.sampled_from([False, False, True]),
        kind=st.sampled_from(
            ["torch"] if homogeneous_chains else ["torch", "torch", "own", "scaled"]
        ),
    )
    return st.builds(
        Architecture,
        blocks=st.lists(blocks, min_size=1, max_size=4).map(tuple),
        kernel=st.sampled_from([0, 0, 1, 3]),
        flatten=st.booleans(),
        outputs=st.sampled_from([3, 1]),
        double=st.sampled_from([False, False, True]),
        seed=st.integers(0, 2**16),
    )
