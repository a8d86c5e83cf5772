"""Random tiny networks of norms, attention, experts, recurrent layers, shuffles and ghost sums."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from torch import nn

LENGTH, INPUTS = 4, 5


class Branch(nn.Module):
    """A residual branch behind a norm, as transformers have."""

    def __init__(self, width, inner):
        super().__init__()
        self.norm, self.inner = nn.LayerNorm(width), inner

    def forward(self, x):
        return x + self.inner(self.norm(x))


class SelfAttention(nn.Module):
    def __init__(self, width, size):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, 2 * size, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x, need_weights=False)[0]


class BiasedAttention(nn.Module):
    """A fused projection, and a table with a bias for each head and distance."""

    def __init__(self, width, size):
        super().__init__()
        self.num_heads, self.table = size + 1, nn.Parameter(torch.randn(LENGTH, size + 1))
        self.qkv, self.out = nn.Linear(width, 15 * (size + 1)), nn.Linear(5 * (size + 1), width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        distances = (torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)).abs()
        scores = q @ k.mT + self.table[distances].permute(2, 0, 1)
        return self.out((scores.softmax(3) @ v).transpose(1, 2).flatten(2))


class StackedExperts(nn.Module):
    def __init__(self, width, size):
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(2, 32 * size, width) / 3)
        self.down_proj, self.act_fn = nn.Parameter(torch.randn(2, width, 16 * size) / 4), nn.SiLU()

    def forward(self, x, chosen, weights):
        gate, up = torch.einsum("th,tih->ti", x, self.gate_up_proj[chosen[:, 0]]).chunk(2, 1)
        return (
            torch.einsum("ti,thi->th", self.act_fn(gate) * up, self.down_proj[chosen[:, 0]])
            * weights
        )


class Mixture(nn.Module):
    def __init__(self, width, size):
        super().__init__()
        self.router, self.experts = nn.Linear(width, 2), StackedExperts(width, size)

    def forward(self, x):
        weights, chosen = self.router(tokens := x.flatten(0, 1)).softmax(1).topk(1)
        return self.experts(tokens, chosen, weights).view_as(x)


class Recurrent(nn.Module):
    def __init__(self, width, size, kind, **options):
        super().__init__()
        self.rnn = kind(width, 3 * size, batch_first=True, **options)
        self.out = nn.Linear(3 * size * (1 + self.rnn.bidirectional), width)

    def forward(self, x):
        return self.out(self.rnn(x)[0])


class Spatial(nn.Module):
    """Convolutions, with the positions as an image of 2×2."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x.mT.unflatten(2, (2, 2))).flatten(2).mT


class Ghost(nn.Module):
    def __init__(self, half):
        super().__init__()
        self.primary, self.cheap = (
            nn.Conv2d(2 * half, half, 1),
            nn.Conv2d(half, half, 1, groups=half),
        )

    def forward(self, x):
        return x + torch.cat([primary := self.primary(x), self.cheap(primary)], 1)


def _around(width, inner, *layers, left=None, stride=1):
    return Spatial(
        nn.Conv2d(width, inner, 1), *layers, nn.Conv2d(left or inner, width, stride, stride)
    )


def _normed(width, inner, norm):
    return nn.Sequential(nn.Linear(width, inner), norm(inner), nn.GELU(), nn.Linear(inner, width))


KINDS = {
    "layer norm": lambda w, n: _normed(w, 5 * n, nn.LayerNorm),
    "rms norm": lambda w, n: _normed(w, 5 * n, nn.RMSNorm),
    "group norm": lambda w, n: _around(w, 6 * n, nn.GroupNorm(2, 6 * n), nn.SiLU()),
    "shuffle": lambda w, n: _around(w, 12 * n, nn.PixelShuffle(2), nn.ReLU(), left=3 * n, stride=2),
    "ghost": lambda w, n: _around(w, 6 * n, Ghost(3 * n), nn.ReLU()),
    "attention": SelfAttention,
    "biased attention": BiasedAttention,
    "experts": Mixture,
    "lstm": lambda w, n: Recurrent(w, n, nn.LSTM, bidirectional=True),
    "gru": lambda w, n: Recurrent(w, n, nn.GRU, num_layers=2),
}


@dataclass(frozen=True)
class Stack:
    parts: tuple[tuple[str, int, bool], ...]  # a kind, a size, and whether it is a residual branch
    width: int
    seed: int

    def data(self, count, seed=0):
        generator = torch.Generator().manual_seed(self.seed + seed)
        return torch.randn(count, LENGTH, INPUTS, generator=generator)

    def build(self):
        with torch.random.fork_rng([]):
            torch.manual_seed(self.seed)
            inner = [(KINDS[kind](self.width, size), added) for kind, size, added in self.parts]
            layers = [Branch(self.width, layer) if added else layer for layer, added in inner]
            return nn.Sequential(
                nn.Linear(INPUTS, self.width), *layers, nn.Linear(self.width, 3)
            ).eval()


def stacks():
    parts = st.tuples(st.sampled_from(list(KINDS)), st.integers(1, 2), st.booleans())
    lists = st.lists(parts, min_size=1, max_size=3).map(tuple)
    return st.builds(Stack, lists, st.sampled_from([8, 12]), st.integers(0, 2**16))
