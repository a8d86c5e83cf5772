"""Theorems 10 and 11, and equation 52."""

import copy

import cvxpy as cp
import pytest
import torch
from torch import nn

import tp_mtlasso as mtl
from tests.networks import cost, digits, error, mlp, prune, trained_mlp, widths


@pytest.fixture(scope="module")
def optimal():
    """A network that L-BFGS has trained to the weight-decay optimum, less its dead neurons."""
    torch.manual_seed(0)
    x = torch.randn(200, 4, dtype=torch.float64)
    y, model = 4 * mlp(4, 3, 3).double()(x).detach(), mlp(4, 12, 3).double()
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=1500, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def objective():
        optimizer.zero_grad()
        loss = (model(x) - y).square().mean() + 1e-3 * sum(
            p.square().sum() for p in model.parameters()
        )
        loss.backward()
        return loss

    optimizer.step(objective)
    alive = model[2].weight.norm(dim=0) > 1e-3
    return rewired(model, alive.nonzero().flatten(), 1, 1).float(), x.float()


def rewired(model, neurons, shares, scales):
    """A network with copies of `neurons`, each with a share of the out-weights and a new scale."""
    first, last = model[0], model[2]
    new = mlp(first.in_features, len(neurons), last.out_features).to(first.weight.dtype)
    with torch.no_grad():
        new[0].weight.copy_((first.weight[neurons].T * scales).T)
        new[0].bias.copy_(first.bias[neurons] * scales)
        new[2].weight.copy_(last.weight[:, neurons] * shares / scales)
        new[2].bias.copy_(last.bias)
    return new


@pytest.mark.parametrize("solver", ["newton", "cvxpy"])
def test_a_split_duplicated_and_rescaled_optimum_comes_back(optimal, solver):
    model, x = optimal
    width = model[0].out_features
    shares = torch.cat([torch.full((width,), share) for share in (0.3, 0.3, 0.15, 0.25)])
    scales = 10 ** (2 * torch.rand(4 * width) - 1)
    bloated = rewired(model, torch.arange(width).repeat(4), shares, scales)
    assert cost(bloated) > 2 * cost(model)

    slim, report = prune(bloated, x, exact=True, solver=solver, validation=0)
    assert widths(slim)[0] <= width
    assert error(slim, model, x) < 1e-5
    assert cost(slim) == pytest.approx(cost(model), rel=1e-5)
    assert report.cost_after == pytest.approx(report.cost_balanced, rel=1e-5)


def test_exact_meets_the_bound_and_warns_beyond_the_fitted_samples():
    dense, x, other = mlp(5, 80, 60, 2), torch.randn(6, 5), torch.randn(50, 5)
    with pytest.warns(mtl.MTLassoWarning, match="fitted samples only"):
        slim, report = prune(dense, x, exact=True, validation=other)
    assert error(slim, dense, x) < 1e-5
    assert report.output_error == pytest.approx(error(slim, dense, other), rel=1e-4)
    assert cost(slim) <= report.cost_balanced < cost(dense)
    assert torch.equal(slim[4].bias, dense[4].bias)
    assert (report.layers[1].rank_features, report.layers[1].rank_targets) == (6, 2)
    for layer in report.layers:
        assert layer.rank_features <= layer.width_after <= layer.bound
        assert layer.gap < 1e-5


def test_exact_works_on_convolutions_with_batch_norm():
    dense = nn.Sequential(nn.Conv1d(2, 40, 3), nn.BatchNorm1d(40), nn.ReLU(), nn.Conv1d(40, 1, 2))
    x = torch.randn(4, 2, 6)
    slim, _ = prune(dense.eval(), x, exact=True, validation=0)
    assert slim[0].out_channels <= 12  # four samples of three positions, and one output
    assert error(slim, dense, x) < 1e-5
    assert cost(slim) < cost(dense)


def test_lam_ratio_is_equation_52_on_unit_norm_in_weights():
    dense, x = mlp(4, 20, 3).double(), torch.randn(60, 4, dtype=torch.float64)
    with torch.no_grad():
        dense[0].weight *= torch.logspace(-1, 1, 20)[:, None]
        in_norms = torch.cat([dense[0].weight, dense[0].bias[:, None]], 1).norm(dim=1)
        features, targets = dense[:2](x) / in_norms, dense(x) - dense[2].bias
    lam = 0.05 * float((features.T @ targets).norm(dim=1).max())
    v = cp.Variable((20, 3))
    loss = cp.sum_squares(targets.numpy() - features.numpy() @ v) / 2
    cp.Problem(cp.Minimize(loss + lam * cp.sum(cp.norm(v, axis=1)))).solve()
    weights = torch.tensor(v.value)

    slim, _ = prune(dense, x, lam_ratio=0.05, validation=0)
    assert widths(slim) == [int((weights.norm(dim=1) > 1e-5).sum())] != [20]
    torch.testing.assert_close(slim(x) - dense[2].bias, features @ weights, rtol=0, atol=1e-3)


def test_a_larger_lam_ratio_gives_a_narrower_and_cheaper_model():
    dense, (x, _) = trained_mlp(), digits()
    models = [prune(dense, x, lam_ratio=ratio)[0] for ratio in (1e-3, 3e-2)]
    assert sum(widths(dense)) > sum(widths(models[0])) > sum(widths(models[1]))
    assert cost(dense) > cost(models[0]) > cost(models[1])


def test_pins_caps_and_rounding_hold_under_lam_ratio():
    dense, (x, _) = trained_mlp(), digits()
    slim, _ = prune(dense, x, lam_ratio=0.2, ratios={"0": 0.5}, max_pruning_ratio=0.6, round_to=8)
    assert widths(slim) == [48, 32]


def test_exact_refuses_to_raise_the_cost_where_the_theorem_is_silent():
    half = mlp(3, 2, 2, activation=nn.Tanh)
    dense = rewired(half, torch.arange(2).repeat(4), 25.0, 1.0)
    dense[1] = nn.Tanh()
    untouched, x = copy.deepcopy(dense), torch.randn(50, 3)
    with pytest.raises(mtl.InfeasibleError, match="max_cost_ratio"):
        mtl.MultiTaskLassoPruner(dense, x, calibration=x, exact=True).step()
    assert error(dense, untouched, x) == 0
    assert widths(prune(dense, x, exact=True, max_cost_ratio=None)[0]) == [2]
