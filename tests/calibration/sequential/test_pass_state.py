"""Passes that wait must not meet through what a model keeps outside its local variables."""

import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import tp_mtlasso as mtl
from tests.networks import mlp, prune, same_state
from tp_mtlasso.calibration import passes
from tp_mtlasso.calibration.sequential import streams
from tp_mtlasso.calibration.sequential.pass_state import PassState, SharedState
from tp_mtlasso.data import batching
from tp_mtlasso.model.calling import Runner, global_modes


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(batching, "_ACTIVATION", 1 << 12)


class Noting(nn.Module):
    """Notes something of its input before one block, and uses it before the next."""

    def __init__(self, note, place):
        super().__init__()
        self.first, self.second = (mlp(4, 16, 16, 4, activation=nn.GELU) for _ in range(2))
        self.note, self.place = note, place
        self.table, self.stack, self.context = {}, [], SimpleNamespace()

    def forward(self, x):
        if self.place == "list":
            self.stack.append(self.note(x))
            return self.second(self.first(x) * self.stack.pop())
        places = {"self": vars(self), "dict": self.table, "object": vars(self.context)}
        places[self.place]["noted"] = self.note(x)
        return self.second(self.first(x) * places[self.place]["noted"])


NOTES = {
    "activation": lambda x: x,
    "length": lambda x: x.shape[1] // 2,
    "mask": lambda x: x[..., :1] != 0,
}


def sequences():
    """Of two lengths, and only the rarer one is padded."""
    padded = torch.randn(100, 6, 4)
    padded[::2, 4:] = 0
    return [torch.randn(300, 4, 4), padded]


def waiting_and_replayed(model, batches):
    """The slim model and the number of passes started, with room for all passes and for none."""

    def pruned():
        slim, example = copy.deepcopy(model), batches[0][:2]
        with mock.patch.object(streams, "run_and_check", wraps=streams.run_and_check) as run:
            mtl.MultiTaskLassoPruner(slim, example, calibration=batches, pruning_ratio=0.5).step()
        return slim, run.call_count

    roomy = pruned()
    with mock.patch.object(passes.Passes, "_claims_that_fit", lambda *_: {}):
        return roomy, pruned()


@pytest.mark.parametrize("place", ["self", pytest.param("dict", marks=pytest.mark.slow)])
@pytest.mark.parametrize("note", NOTES)
def test_a_waiting_pass_finds_its_own_attributes(note, place):
    model = Noting(NOTES[note], place)
    (waited, few), (replayed, many) = waiting_and_replayed(model, sequences())
    assert same_state(waited, replayed)
    assert few < many / 2


@pytest.mark.parametrize("place", ["list", pytest.param("object", marks=pytest.mark.slow)])
@pytest.mark.parametrize("note", ["activation", "mask"])
def test_a_model_that_keeps_tensors_elsewhere_is_replayed(note, place):
    model = Noting(NOTES[note], place)
    (waited, few), (replayed, many) = waiting_and_replayed(model, sequences())
    assert same_state(waited, replayed)
    assert few == many


class Noisy(nn.Module):
    def forward(self, x):
        return x + 0.1 * torch.randn_like(x)


def test_the_dense_and_the_slim_pass_draw_the_same_noise():
    model = nn.Sequential(mlp(4, 16, 16, 4), Noisy(), mlp(4, 16, 16, 4))
    batches = list(torch.randn(400, 8, 4).split(50))
    (waited, few), (replayed, many) = waiting_and_replayed(model, batches)
    assert same_state(waited, replayed)
    assert few < many / 2


def test_a_turn_takes_back_its_own_notes_and_not_an_edit_between_sites():
    model = Noisy()
    state = PassState(shared := SharedState(Runner(model)))
    with shared.sharing_one_copy():
        state.run_in_state(lambda: setattr(model, "mask", "noted"))
        assert not hasattr(model, "mask")
    model.width = 3
    assert state.run_in_state(lambda: (model.mask, model.width)) == ("noted", 3)
    assert model.width == 3
    assert state.values == ["noted"]


class Within(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.body, self.mode = mlp(4, 16, 16, 4), mode

    def forward(self, x):
        with self.mode():
            return self.body(x)


@pytest.mark.parametrize(
    "mode",
    [lambda: sdpa_kernel(SDPBackend.MATH), lambda: torch.backends.cudnn.flags(enabled=False)],
)
def test_a_mode_that_the_model_enters_does_not_outlast_the_step(mode):
    before = global_modes(model := Within(mode))
    with mode():
        assert global_modes(model) != before
    prune(model, torch.randn(2000, 4), pruning_ratio=0.5)
    assert global_modes(model) == before
