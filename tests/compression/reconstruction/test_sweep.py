"""What a sweep owes to parts that barely show in a whole model's error."""

import pytest
import torch
from torch import nn

import tp_mtlasso as mtl
from tests.networks import error, mlp, prune
from tests.stock import noise
from tp_mtlasso.compression.reconstruction import sweep


def test_a_constant_neuron_goes_into_the_mean_of_the_next_norm():
    dense = nn.Sequential(mlp(2, 3, 2), nn.BatchNorm1d(2, affine=False)).eval()
    dense[0][0].weight.data[2], dense[0][0].bias.data[2] = 0, 5
    slim, report = prune(dense, x := noise(512, 2), pruning_ratio=0.3, max_cost_ratio=None)
    assert report.layers[0].width_after == 2
    assert error(slim, dense, x) < 1e-3


def test_rows_are_drawn_from_all_of_a_long_signal():
    """Its two halves use different neurons, and there are more positions than rows are wanted."""
    dense = nn.Sequential(nn.Conv1d(1, 4, 1, bias=False), nn.ReLU(), nn.Conv1d(4, 1, 1)).eval()
    dense[0].weight.data = torch.tensor([1.0, 2, -1, -2]).view(4, 1, 1)
    dense[2].weight.data.fill_(1)
    x = noise(2, 1, 100_000).abs() * torch.linspace(1, -1, 100_000).sign()
    slim, _ = prune(dense, x, pruning_ratio=0.5, validation=0)
    assert error(slim, dense, x) < 1e-3


def test_a_half_precision_models_figures_are_those_of_its_rounded_weights():
    dense, x = mlp(4, 32, 2).bfloat16(), noise(256, 4).bfloat16()
    slim, report = prune(dense, x, pruning_ratio=0.25)
    assert report.cost_after == pytest.approx(mtl.weight_decay_cost(slim), rel=1e-9)


def test_a_forward_that_changes_at_the_final_width_is_refused():
    class Fickle(nn.Sequential):
        def forward(self, x):
            h = self[0](x).relu()
            return self[1](2 * h if h.shape[1] == 2 else h)

    with pytest.raises(mtl.ModelError, match="is off by"):
        prune(Fickle(nn.Linear(4, 16), nn.Linear(16, 2)), noise(128, 4), pruning_ratio=0.875)


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block, self.head = nn.Linear(4, 8), mlp(8, 12, 8), nn.Linear(8, 2)

    def forward(self, x):
        h = self.stem(x)
        return self.head(h + self.block(h))


def test_outputs_that_are_dropped_have_no_say_in_a_refit(monkeypatch):
    def noting(regression, *args, **keywords):
        counted.append(int(regression.importance.count_nonzero()))
        return refit(regression, *args, **keywords)

    refit, counted = sweep.refit, []
    monkeypatch.setattr(sweep, "refit", noting)
    prune(Stream().eval(), noise(512, 4), pruning_ratio=0.5)
    assert 4 in counted and 8 not in counted


def test_the_choice_is_made_again_where_the_damping_was_far_too_cautious(monkeypatch):
    def noting(self, *args):
        dampings.append(args[-1])
        return solve(self, *args)

    solve, dampings, dense = sweep.Sweep._choose_and_refit, [], mlp(2, 64, 2)
    monkeypatch.setattr(sweep.Sweep, "_choose_and_refit", noting)
    dense[0].weight.data[8:], dense[0].bias.data[8:] = (
        p.data[:8].repeat(7, *[1] * (p.dim() - 1)) for p in dense[0].parameters()
    )
    prune(dense, noise(96, 2), pruning_ratio=0.85, max_cost_ratio=None)
    assert len(dampings) == 2 and dampings[1] < dampings[0] / 10


@pytest.mark.parametrize("offset", [3e5, -3e5])
def test_the_cap_does_not_shrink_a_regressions_large_mean(offset):
    dense, x = mlp(4, 96, 1), noise(1024, 4)
    dense[2].weight.data *= 1e3
    dense[2].bias.data += offset
    slim, report = prune(dense, x, pruning_ratio=0.25)
    assert report.cost_after <= report.cost_before
    assert (slim(x) - dense(x)).norm() < 0.05 * (dense(x) - dense(x).mean()).norm()


@pytest.mark.parametrize(("activation", "homogeneous"), [(nn.GELU, False), (nn.ReLU, True)])
def test_a_large_bias_does_not_make_a_layer_seem_homogeneous(activation, homogeneous):
    dense = mlp(6, 64, 1, activation=activation)
    dense[2].bias.data += 5e3
    assert prune(dense, noise(512, 6), pruning_ratio=0.5)[1].layers[0].homogeneous == homogeneous
