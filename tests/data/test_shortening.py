import pytest
import torch
from torch import nn

from tp_mtlasso.data.shortening import recording_calls, shorten_sequences
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.padding import Padding

IDS = torch.arange(400).view(2, 200)


class Reader(nn.Module):
    def __init__(self, kind="any length"):
        super().__init__()
        self.words, self.far, self.kind = nn.Embedding(400, 4), nn.Linear(4, 4), kind

    def forward(self, input_ids, attention_mask=None):
        x = self.words(input_ids)
        if self.kind == "fixed length":
            return x.view(2, 800)
        if self.kind == "rebuilds itself" and x.shape[1] < 100:
            self.far = nn.Identity()
        return self.far(x) if self.kind == "any length" or x.shape[1] > 100 else x


def short_probe(model, probe):
    with recording_calls(model) as route:
        Runner(model)(probe)
    return shorten_sequences(Runner(model), probe, route, Padding.of(Runner(model), [probe]))


@pytest.mark.parametrize("real", [slice(60), slice(-60, None)])
def test_a_long_sequence_is_cut_down_to_real_tokens(real):
    mask = torch.zeros_like(IDS)
    mask[:, real] = 1
    short = short_probe(Reader(), {"input_ids": IDS, "attention_mask": mask})
    assert short["input_ids"].shape == short["attention_mask"].shape == (2, 48)
    assert torch.isin(short["input_ids"], IDS[:, real]).all()


@pytest.mark.parametrize("kind", ["fixed length", "another route", "rebuilds itself"])
def test_the_probe_stays_whole_if_the_model_treats_short_ones_differently(kind):
    model = Reader(kind)
    assert short_probe(model, IDS) is IDS
    assert isinstance(model.far, nn.Linear)
