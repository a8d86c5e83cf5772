"""Repairing layers through their input, against refitting each on its own."""

import pytest
import torch
from torch import nn

from tests.networks import error, mlp, prune
from tp_mtlasso.compression.reconstruction import sweep


class Readers(nn.Module):
    """Two layers that lose no inputs, after one that does."""

    def __init__(self, between, bias=True):
        super().__init__()
        self.body, self.between = mlp(8, 32, 6, activation=nn.Tanh), between
        self.left, self.right = nn.Linear(6, 6, bias), nn.Linear(6, 6)

    def forward(self, x):
        shared = self.body(x).tanh() + 0
        return torch.cat([self.left(shared), self.right(self.between(shared))], 1)


def pruned(dense, x, monkeypatch, *, alone, **keywords):
    """The slim model, and the names of the layers that were repaired together."""
    groups, restore = [], sweep.refit_through_input

    def noting(collector, sites, *rest):
        groups.append([site.name for site in sites])
        return restore(collector, sites, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(sweep, "refit_through_input", noting)
        if alone:
            patch.setattr(sweep, "group_by_shared_input", lambda *_, **__: {})
        slim, _ = prune(dense, x, pruning_ratio=0.8, max_cost_ratio=None, **keywords)
    return slim, groups


@pytest.mark.parametrize("bias", [True, False])
def test_a_widening_layer_gets_the_weights_that_its_own_refit_would_give(bias, monkeypatch):
    dense = nn.Sequential(*mlp(8, 32, 6, activation=nn.Tanh), nn.Tanh(), nn.Linear(6, 40, bias))
    x, keywords = torch.randn(500, 8), {"ignored": ["2"], "validation": 0}
    restored, groups = pruned(dense, x, monkeypatch, alone=False, **keywords)
    refitted, none = pruned(dense, x, monkeypatch, alone=True, **keywords)
    assert (groups, none) == ([["4"]], [])
    assert not torch.allclose(restored[4].weight, dense[4].weight, atol=1e-3)
    torch.testing.assert_close(restored.state_dict(), refitted.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("between", "bias", "expected"),
    [
        (lambda x: x, True, [["left", "right"]]),
        (lambda x: x, False, []),  # only one of them can take an intercept
        (torch.sin, True, []),
        (torch.Tensor.sin_, True, []),
    ],
)
def test_layers_share_a_repair_only_if_they_read_the_same(between, bias, expected, monkeypatch):
    dense, x = Readers(between, bias), torch.randn(500, 8)
    slim, groups = pruned(dense, x, monkeypatch, alone=False, ignored=["body.2"])
    alone, _ = pruned(dense, x, monkeypatch, alone=True, ignored=["body.2"])
    assert groups == expected
    assert error(slim, dense, x) == pytest.approx(error(alone, dense, x), rel=0.02)
