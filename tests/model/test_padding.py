"""Masks in every convention, and only where they belong."""

import pytest
import torch
from torch import nn

from tests.stock import noise
from tp_mtlasso.model.calling import Runner, inference_state
from tp_mtlasso.model.comparison.distance import OutputError
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.tasks.schema import OutputSchema

X = noise(6, 8, 4)
RIGHT = torch.arange(8) < torch.tensor([3, 5, 7, 4, 6, 2])[:, None]  # no sample is whole
CONVENTIONS = {
    "1 is real": (lambda real: real.long(), lambda mask: mask == 1),
    "True is real": (lambda real: real, lambda mask: mask),
    "True is padding": (lambda real: ~real, lambda mask: ~mask),
    "additive": (lambda real: ~real * -1e4, lambda mask: mask == 0),
    "infinite": (lambda real: real.float().log(), lambda mask: mask == 0),
    "for each head": (lambda real: ~real[:, None, None] * -1e9, lambda mask: mask[:, 0, 0] == 0),
}


class Mixer(nn.Module):
    def __init__(self, read, arrange=lambda y: y):
        super().__init__()
        self.read, self.arrange = read, arrange
        self.inner, self.pooled = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, **masks):
        (mask,) = masks.values()
        h = self.inner(x)
        return self.arrange(h + self.pooled((h * self.read(mask)[..., None]).sum(1))[:, None])


def error_with(model, batch, spoil):
    with inference_state(model):
        run = Runner(model)
        measured = OutputError(OutputSchema.of(run, batch, Padding.of(run, [batch]), None))
        measured.add(spoil(dense := run(batch)), dense, batch)
    return measured.distance().error


@pytest.mark.parametrize("real", [RIGHT, RIGHT.flip(1)], ids=["right", "left"])
@pytest.mark.parametrize("name", ["attention_mask", "src_key_padding_mask", "mask"])
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_padded_positions_do_not_count_and_real_ones_do(convention, name, real):
    write, read = CONVENTIONS[convention]
    name = "attention_mask" if write(real).dim() > 2 else name
    batch = {"x": X, name: write(real)}
    found = error_with(Mixer(read), batch, lambda y: torch.where(real[..., None], 1.5 * y, 100))
    assert found == pytest.approx(0.5)


@pytest.mark.parametrize("axes", [(0, 1), (1, 2)], ids=["time first", "channels first"])
def test_the_positions_are_found_along_any_axis(axes):
    def spoil(y):
        return torch.where(RIGHT[..., None].transpose(*axes), 1.5 * y, 100)

    model = Mixer(lambda mask: mask, lambda y: y.transpose(*axes))
    assert error_with(model, {"x": X, "attention_mask": RIGHT}, spoil) == pytest.approx(0.5)


def test_the_memorys_padding_says_nothing_of_the_targets():
    model = nn.TransformerDecoderLayer(4, 2, 8, batch_first=True)
    batch = {"tgt": X, "memory": X.flip(0), "memory_key_padding_mask": ~RIGHT}
    assert error_with(model, batch, lambda y: y * RIGHT[..., None]) > 0.5
    with inference_state(model):
        padding = Padding.of(Runner(model), [batch])
    assert padding.at_module(batch, "linear1", RIGHT.shape) is None


def test_a_layer_gets_the_mask_of_its_own_sequence():
    model = nn.Transformer(4, 2, 1, 1, 8, batch_first=True)
    masks = {"src_key_padding_mask": ~RIGHT, "tgt_key_padding_mask": ~RIGHT.flip(0)}
    batch = {"src": X, "tgt": X.flip(1), **masks}
    with inference_state(model):
        padding = Padding.of(Runner(model), [batch])
    assert padding.at_module(batch, "encoder.layers.0.linear1", RIGHT.shape).equal(RIGHT)
    assert padding.at_module(batch, "decoder.layers.0.linear1", RIGHT.shape).equal(RIGHT.flip(0))


def test_a_mask_that_only_zeroes_the_outputs_is_not_read_by_its_name():
    model = nn.Linear(4, 4)
    model.forward = lambda x, padding_mask: (x @ model.weight) * padding_mask[..., None]
    batch = {"x": X, "padding_mask": RIGHT}
    assert error_with(model, batch, lambda y: 1.5 * y) == pytest.approx(0.5)
