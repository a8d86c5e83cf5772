"""Small networks with the parts that make state hard to keep."""

import torch
from torch import nn

from tests.stock import seeded


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 6, 1), nn.BatchNorm2d(6), nn.ReLU())
        self.branch = nn.Sequential(nn.Conv2d(6, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 6, 1))
        self.dropout, self.head = nn.Dropout(), nn.Linear(6, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, images):
        self.calls += 1
        x = self.stem(images)
        return self.head(self.dropout((x + self.branch(x)).relu().mean((2, 3))))


class _Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 6, max_norm=1.0)
        self.body = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))

    def forward(self, input_ids, attention_mask=None):
        return self.body(self.embedding(input_ids).cumsum(1))


convnet, tagger = seeded(_Block), seeded(_Tagger)
