"""A residual branch is computed at its sum, whatever else the model does with it."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tp_mtlasso as mtl
from tests.networks import digits, error, prune, same_state, trained_resnet


class Residual(nn.Module):
    """Its hidden neurons come in identical pairs, so that half of them are enough."""

    def __init__(self, join):
        super().__init__()
        self.up, self.down, self.head = nn.Linear(6, 16), nn.Linear(16, 6), nn.Linear(6, 3)
        self.stem, self.join = nn.Linear(6, 6), join
        with torch.no_grad():
            self.up.weight[8:], self.up.bias[8:] = self.up.weight[:8], self.up.bias[:8]

    def forward(self, x):
        skip = self.stem(x)
        hidden = self.up(skip).tanh()
        return self.head(self.join(skip, self.down(hidden), hidden))


def overwriting(skip, branch, hidden):
    hidden.detach().zero_()
    return skip + branch


def as_statements(skip, branch, _):
    branch.add_(skip)
    return branch


def clamped_in_large_batches(skip, branch, _):
    return skip + (branch.clamp(-99, 99) if len(skip) > 20 else branch)


def scaled_in_large_batches(skip, branch, _):
    if len(skip) > 20:
        branch.mul_(1.0)
    return skip + branch


def scripted():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        add = torch.jit.CompilationUnit("def add(a, b):\n    return a + b\n").add
    return lambda skip, branch, _: add(skip, branch)


JOINS = {
    "dropout": lambda skip, branch, _: skip + F.dropout(branch, 0.5, training=False),
    "shape and dtype": lambda skip, branch, _: skip.view(branch.shape) + branch.to(branch.dtype),
    "in place": lambda skip, branch, _: branch.add_(skip),
    "as statements": as_statements,
    "contiguous": lambda skip, branch, _: skip + branch.contiguous(),
    "clamped at times": clamped_in_large_batches,
    "written to at times": scaled_in_large_batches,
    "by keyword": lambda skip, branch, _: torch.add(input=skip, other=branch),
    "input overwritten": overwriting,
    "scripted": scripted(),
}


@pytest.mark.parametrize("join", JOINS)
def test_twins_merge_however_the_sum_is_written(join):
    dense, x = Residual(JOINS[join]).eval(), torch.randn(400, 6)
    slim, _ = prune(dense, x, pruning_ratio=0.5, ignored=["stem"], max_cost_ratio=None)
    assert slim.down.in_features == 8
    assert error(slim, dense, torch.randn(50, 6)) < 1e-3


def test_a_branch_is_computed_no_more_often_than_the_layer_before_it(monkeypatch):
    rows, linear = {6: 0, 16: 0}, F.linear

    def counting(x, weight, bias):
        if 16 in weight.shape:
            rows[weight.shape[1]] += len(x)
        return linear(x, weight, bias)

    monkeypatch.setattr(F, "linear", counting)
    prune(Residual(JOINS["dropout"]), torch.randn(4000, 6), pruning_ratio=0.5, ignored=["stem"])
    assert 0.9 * rows[6] < rows[16] < 1.1 * rows[6]


def test_a_hook_on_a_branch_reads_real_values_and_changes_nothing():
    dense, x = trained_resnet(), digits(spatial=True)[0][:100]
    plain, peaks = prune(dense, x, pruning_ratio=0.5)[0], []
    for layer in (dense[3].conv2, dense[3].bn2):
        layer.register_forward_hook(lambda _, __, y: peaks.append(float(y.detach().max())))
    watched = prune(dense, x, pruning_ratio=0.5)[0]
    assert min(peaks) > 0
    assert same_state(watched, plain)
    assert not any("forward" in vars(module) for module in watched.modules())


def test_a_model_without_a_backward_pass_is_pruned_with_a_warning():
    with pytest.warns(mtl.MTLassoWarning, match="backward pass fails"):
        prune(Residual(overwriting), torch.randn(400, 6), pruning_ratio=0.5)


def test_a_branch_that_is_copied_in_one_layout_only_is_pruned_as_any_other():
    dense, x = trained_resnet(), digits(spatial=True)[0][:100]
    plain = prune(dense, x, pruning_ratio=0.5)[1].output_error
    dense[3].bn2.register_forward_hook(lambda _, __, y: y.contiguous())
    assert prune(dense, x, pruning_ratio=0.5)[1].output_error == pytest.approx(plain, rel=0.02)
