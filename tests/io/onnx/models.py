"""Small models for the ONNX tests, and a way to edit their files."""

import onnx
import torch
from onnx import numpy_helper
from torch import nn


def convnet(width=6, classes=3, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(16, width),
        nn.ReLU(),
        nn.Linear(width, classes),
    )
    model[1].running_mean.normal_(0, 0.1)
    model[1].running_var.uniform_(0.5, 2)
    return model.eval()


def images(count, seed=1):
    return torch.randn(count, 3, 4, 4, generator=torch.Generator().manual_seed(seed))


class Tagger(nn.Module):
    """Keywords in and a dict out, with tied, equal, unused and discarded weights, and constants."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(11, 8)
        self.norms = nn.Sequential(nn.LayerNorm(8), nn.LayerNorm(8))
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight
        self.linear = nn.Parameter(torch.tensor(1.5), requires_grad=False)  # also a node's name
        self.spare = nn.Linear(8, 8)
        self.discarded = nn.Linear(8, 2)
        self.register_buffer("shift", torch.randn(8), persistent=False)
        self.gain = torch.rand(8)

    def forward(self, input_ids, cache=None, attention_mask=None, doubled=False):
        assert cache is None
        hidden = self.norms(self.embed(input_ids) * self.gain + self.shift) * self.linear
        hidden = hidden + torch.tensor([0.5, -0.5] * 4)
        self.discarded(hidden)
        if doubled:
            hidden = 2 * hidden
        pooled = (hidden * attention_mask.unsqueeze(-1)).sum(1)
        return {"logits": self.head(hidden), "extra": {"pooled": pooled}}


def tokens(count, length):
    """Ids from 1 to 10, with the first sample's last position padded with 0."""
    ids = torch.randint(1, 11, (count, length), generator=torch.Generator().manual_seed(length))
    if length > 1:
        ids[0, -1] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def initializers(path):
    return {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


def edited(source, target, changes):
    """Copy a file, passing some initializers through a function and touching nothing else."""
    model = onnx.load(source)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for name, change in changes.items():
        values = change(numpy_helper.to_array(stored[name]).copy())
        stored[name].CopyFrom(numpy_helper.from_array(values, name))
    onnx.save(model, target)
    return target
