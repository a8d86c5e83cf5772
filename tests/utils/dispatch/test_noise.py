"""`Noise` on a machine with two GPUs, for which generators on the CPU stand in."""

from unittest import mock

import pytest
import torch

from tp_mtlasso.utils.dispatch.noise import Noise

CURRENT = 1


@pytest.fixture
def shared(monkeypatch):
    """Return the default generator of each GPU, of which the second is the current one."""
    generator_type = torch.Generator
    generators = [generator_type().manual_seed(seed) for seed in (100, 101)]
    monkeypatch.setattr(torch.cuda, "default_generators", generators)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: CURRENT)
    monkeypatch.setattr(torch, "Generator", lambda device: generator_type())
    return generators


def draw(noise, device, generator):
    """Run an operator that takes no generator, and whose kernel draws from `generator`."""
    dropout = torch.ops.aten.native_dropout.default
    operator = mock.Mock(lambda: None, side_effect=lambda **_: torch.rand(3, generator=generator))
    operator.tags, operator.overloadpacket = dropout.tags, dropout.overloadpacket
    operator._schema = dropout._schema
    return noise.__torch_dispatch__(operator, (), (), {"device": device})


@pytest.mark.parametrize(("device", "index"), [("cuda:0", 0), ("cuda:1", 1), ("cuda", CURRENT)])
def test_noise_on_any_gpu_follows_the_seed_and_leaves_the_shared_generator(shared, device, index):
    before = shared[index].get_state()
    found = draw(Noise(seed=7), device, shared[index])
    assert shared[index].get_state().equal(before)
    assert found.equal(torch.rand(3, generator=shared[index].manual_seed(7)))


def test_two_names_of_one_gpu_draw_from_one_stream(shared):
    noise = Noise(seed=7)
    found = torch.cat([draw(noise, name, shared[CURRENT]) for name in ("cuda", "cuda:1")])
    assert found.equal(torch.rand(6, generator=shared[CURRENT].manual_seed(7)))
