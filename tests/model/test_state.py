import gc

import pytest
import torch
from torch import nn

from tests.stock import mlp, noise
from tests.trust.witness import everything_about, random_states
from tp_mtlasso.model.calling import Runner, inference_state
from tp_mtlasso.model.state import Values, assign, tentatively
from tp_mtlasso.model.transaction import transaction


class Observer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("last", torch.zeros(0))

    def forward(self, x):
        self.total.data += x.abs().sum()
        self.last.resize_(x.shape).copy_(x)
        return x


class Merging(nn.Linear):
    """Adds an update to its weight while it is in eval mode, as low-rank adapters do."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -0.1 if mode else 0.1
            self.merged = not mode
        return super().train(mode)


@pytest.mark.parametrize("context", [inference_state, transaction])
def test_what_a_model_writes_to_itself_is_undone(context):
    model = nn.Sequential(nn.Embedding(5, 4, max_norm=0.1), Observer(), Merging(4, 2))
    model[2].merged = False
    before = everything_about(model)
    with context(model):
        model(torch.arange(5))
        assert model[1].total > 0
        assert model[2].merged
    assert everything_about(model) == before
    assert not model[2].merged


def test_an_edit_to_a_buffer_stays():
    model = nn.BatchNorm1d(3)
    with transaction(model):
        assign(model.running_mean, torch.ones(3))
    assert model.running_mean.tolist() == [1, 1, 1]


def test_assign_never_writes_to_memory_that_others_hold():
    layer = nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)
    held, values = layer.weight.data, layer.weight.detach().clone()
    assign(layer.weight, torch.ones(2, 3, 2, 2, dtype=torch.float64))
    assert held.equal(values)
    assert (layer.weight.dtype, layer.weight.stride()) == (held.dtype, held.stride())


def test_a_failed_edit_leaves_nothing_behind():
    model = mlp().half().train()
    model(noise(2, 6).half()).sum().backward()
    before = everything_about(model), random_states()
    with pytest.raises(KeyboardInterrupt), transaction(model):
        assert model[0].weight.dtype == torch.float32
        Runner(model)(noise(2, 6))
        assign(model[0].weight, torch.zeros(32, 6))
        model[2].weight, model[2].out_features = nn.Parameter(torch.ones(1, 32)), 1
        model[4].register_forward_hook(print)
        raise KeyboardInterrupt
    assert (everything_about(model), random_states()) == before


@pytest.mark.parametrize("context", [tentatively, lambda model: Values(model).active()])
def test_a_block_that_is_never_left_does_not_undo_later_work(context):
    model = mlp()
    abandoned = context(model)
    abandoned.__enter__()
    assign(model[0].bias, torch.ones(32))
    del abandoned
    gc.collect(0)
    assert model[0].bias.equal(torch.ones(32))


def test_a_config_that_refuses_changes_is_let_be():
    class Frozen(dict):
        def update(self, *_):
            raise TypeError

    model = mlp()
    model.config = Frozen(depth=3)
    with tentatively(model):
        model.extra = 1
    assert model.config == {"depth": 3}
    assert not hasattr(model, "extra")
