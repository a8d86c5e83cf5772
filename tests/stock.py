"""Small models, and Torch-Pruning's stock pruner, for the tests of what works beside it."""

import warnings

import torch
import torch_pruning as tp
from torch import nn


def seeded(build):
    def built(*args, seed=0, **kwargs):
        torch.manual_seed(seed)
        model = build(*args, **kwargs)
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.weight.data.uniform_(0.5, 1.5)
                module.bias.data.normal_(0.2, 0.2)
                module.running_var.uniform_(0.1, 0.3)
        return model.eval()

    return built


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@seeded
def mlp(width=32, outputs=3, activation=nn.ReLU):
    return nn.Sequential(
        nn.Linear(6, width), activation(), nn.Linear(width, 24), nn.ReLU(), nn.Linear(24, outputs)
    )


def _conv(inputs, outputs, **options):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False, **options)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, stride=1):
        super().__init__()
        self.stem, self.inner = _conv(2, 12, stride=stride), _conv(12, 16)
        self.outer, self.head = _conv(16, 12), nn.Linear(12 * 4, 4)

    def forward(self, x):
        x = self.stem(x).relu()
        x = (x + self.outer(self.inner(x).relu())).relu()
        return self.head(nn.functional.adaptive_avg_pool2d(x, 2).flatten(1))


class Joined(nn.Module):
    """A concatenation, then a depthwise and a grouped convolution."""

    def __init__(self):
        super().__init__()
        self.left, self.right = _conv(2, 8), _conv(2, 12)
        self.depthwise, self.mix = _conv(20, 20, groups=20), _conv(20, 16)
        self.grouped, self.head = _conv(16, 16, groups=2), nn.Linear(16, 4)

    def forward(self, x):
        x = torch.cat([self.left(x), self.right(x)], 1).relu()
        x = self.mix(self.depthwise(x).relu()).relu()
        return self.head(self.grouped(x).relu().mean((2, 3)))


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.num_heads = 4
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        q, k, v = (
            layer(x).view(*x.shape[:2], self.num_heads, -1).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        return self.o(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))


class Transformer(nn.Module):
    def __init__(self, width=16, tied=False):
        super().__init__()
        self.embed, self.first = nn.Embedding(11, width), nn.LayerNorm(width)
        self.attention, self.second = Attention(width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 32), nn.Linear(32, width)
        self.head = nn.Linear(width, 11)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        x = x + self.attention(self.first(x))
        return self.head(x + self.down(nn.functional.gelu(self.up(self.second(x)))))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.half_width = 16
        self.fused, self.head = nn.Linear(6, 32), nn.Linear(16, 3)

    def forward(self, x):
        gate, up = self.fused(x).split(self.half_width, -1)
        return self.head(nn.functional.silu(gate) * up)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.lstm = nn.Linear(6, 16), nn.LSTM(16, 8, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.lstm(self.first(x).relu())[0])


residual, joined, transformer = seeded(Residual), seeded(Joined), seeded(Transformer)
gated, recurrent = seeded(Gated), seeded(Recurrent)


def tokens(count, seed=0):
    return torch.randint(11, (count, 5), generator=torch.Generator().manual_seed(seed))


def stock_pruner(model, x, importance=None, ignored=(), **options):
    head = model.head if hasattr(model, "head") else model[-1]
    # Fresh dicts, since the stock defaults are shared between pruners.
    options = {"in_channel_groups": {}, "out_channel_groups": {}, "num_heads": {}} | options
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return tp.pruner.BasePruner(
            model,
            (x[:2],),
            importance or tp.importance.GroupMagnitudeImportance(),
            ignored_layers=[head, *ignored],
            **options,
        )


@torch.no_grad()
def error(model, dense, x):
    return float((model(x) - dense(x)).norm() / dense(x).norm())


def state(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def has_state(model, expected):
    found = model.state_dict()
    return found.keys() == expected.keys() and all(
        found[name].dtype == tensor.dtype and torch.equal(found[name], tensor)
        for name, tensor in expected.items()
    )
