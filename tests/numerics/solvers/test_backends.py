import numpy as np
import pytest
import torch

from tests.numerics.solvers.problems import activations, as_problem, oracle, regression, true_gap
from tp_mtlasso.errors import InfeasibleError
from tp_mtlasso.numerics.solvers import newton
from tp_mtlasso.numerics.solvers.backends import interpolate, minimise

SOLVERS = pytest.mark.parametrize("solver", ["newton", "cvxpy"])


def single(x, y, dtype=torch.float64):
    return as_problem([(x, y, np.arange(x.shape[1]))], x.shape[1], dtype)


@SOLVERS
@pytest.mark.parametrize("ratio", [0.5, 0.01, 0])
def test_terms_share_one_support(solver, ratio):
    terms = [
        (*regression(4, 8, 2), np.arange(8)),
        (*regression(5, 24, 3, seed=1), np.arange(24) // 3),
        (*regression(3, 8, 1, seed=2), np.array([0, 0, 0, 2, 5, 5, 7, 7])),
    ]
    problem, penalty = as_problem(terms, 8), torch.linspace(1, 2, 8).double()
    lam = ratio * problem.lam_max(penalty)
    if lam:
        fit = minimise(problem, lam, penalty, tol=1e-9, solver=solver)
    else:
        fit = interpolate(problem, penalty, solver=solver)
    optimum, expected = oracle(terms, lam, penalty.numpy())
    assert fit.converged
    assert fit.objective == pytest.approx(optimum, rel=1e-6)
    for term, weights, reference in zip(problem.terms, fit.weights, expected, strict=True):
        assert np.allclose(weights, reference, atol=2e-3)
        assert not weights[~torch.isin(term.owner, fit.support)].any()


def test_float32_stays_float32_and_needs_few_steps_from_the_dense_weights():
    x = np.vstack([activations(600, 400, 1)[0], 3 * np.eye(400)])
    dense = np.random.default_rng(0).standard_normal((400, 32))
    problem, penalty = single(x, x @ dense, torch.float32), torch.ones(400)
    lam, start = 3e-4 * problem.lam_max(penalty), torch.tensor(dense).norm(dim=1)
    with torch.autocast("cpu"):
        fit = minimise(problem, lam, penalty, start=start, tol=1e-3, max_steps=5)
    assert fit.converged
    assert fit.weights[0].dtype == torch.float32
    assert 0 < len(fit.support) < 400
    assert true_gap(x, x @ dense, lam, fit.weights[0].double().numpy()) <= 2e-3


def test_a_tolerance_below_rounding_ends_early_and_unconverged(monkeypatch):
    steps, step = [], newton._step
    monkeypatch.setattr(newton, "_step", lambda *args: steps.append(1) or step(*args))
    problem, penalty = single(*regression(200, 60, 8), torch.float32), torch.ones(60)
    fit = minimise(problem, 0.1 * problem.lam_max(penalty), penalty, tol=1e-12)
    assert not fit.converged
    assert fit.gap < 1e-5
    assert len(steps) < 40


@pytest.mark.parametrize("size", [1e-30, 1e-8, 1e8, 1e30])
def test_a_poor_start_does_no_harm(size):
    problem, penalty = single(*activations(20, 40, 2)), torch.ones(40).double()
    lam = 1e-2 * problem.lam_max(penalty)
    fit = minimise(problem, lam, penalty, start=size * penalty)
    assert fit.converged
    assert torch.equal(fit.support, minimise(problem, lam, penalty).support)


@SOLVERS
def test_a_degenerate_optimum_is_reduced_to_the_product_of_the_ranks(solver):
    # Every feature has the same pull, so all convex combinations that fit are optimal.
    x = np.vstack([np.ones(60), regression(3, 60, 1)[0]])
    y = x.mean(axis=1, keepdims=True) * np.array([3.0, 4.0])
    fit = interpolate(single(x, y), torch.ones(60), solver=solver)
    assert len(fit.support) <= 4 * 1
    assert fit.objective == pytest.approx(5, rel=1e-6)
    assert np.allclose(x @ fit.weights[0].numpy(), y)


@SOLVERS
@pytest.mark.parametrize("samples", [8, 200])
def test_neurons_duplicated_in_float32_are_merged(solver, samples):
    x, y = activations(samples, 20, 3)
    best = interpolate(single(x, y), torch.ones(20))
    random = np.random.default_rng(1)
    scales, shares = random.uniform(0.1, 10, 60), random.dirichlet(np.ones(3), 20).T.reshape(60, 1)
    used = np.tile(best.norms.numpy() > 0, 3)
    copies = ((np.tile(x, 3) * scales).astype(np.float32) / scales)[:, used]
    targets = copies @ (np.tile(best.weights[0], (3, 1)) * shares)[used]
    fit = interpolate(single(copies, targets), torch.ones(used.sum()), solver=solver)
    assert fit.converged
    assert len(fit.support) <= len(best.support)
    assert fit.objective == pytest.approx(best.objective, rel=1e-5)
    assert np.linalg.norm(copies @ fit.weights[0].numpy() - y) <= 1e-5 * np.linalg.norm(y)


def test_a_sparse_solution_is_recovered_with_exact_zeros():
    x = regression(30, 80, 1)[0]
    y = x[:, [3, 50, 77]] @ regression(3, 4, 1)[0]
    assert interpolate(single(x, y), torch.ones(80)).support.tolist() == [3, 50, 77]


def test_a_term_of_dead_features_constrains_nothing():
    x, y = regression(4, 9, 2)
    problem = as_problem([(x, y, np.arange(9)), (0 * x, 0 * y, np.arange(9))], 9)
    alone = interpolate(single(x, y), torch.ones(9))
    assert interpolate(problem, torch.ones(9)).objective == pytest.approx(alone.objective)


def test_targets_out_of_reach_are_infeasible():
    x, y = regression(10, 4, 2)
    with pytest.raises(InfeasibleError):
        interpolate(single(x, y + 1e-3), torch.ones(4))
