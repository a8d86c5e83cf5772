import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.numerics.solvers.problems import activations, lam_max, oracle, regression, true_gap
from tp_mtlasso.errors import ArgumentError, DataError, InfeasibleError, MTLassoWarning
from tp_mtlasso.numerics.solvers.solve import solve
from tp_mtlasso.utils import linalg

pytestmark = pytest.mark.filterwarnings("error::tp_mtlasso.errors.MTLassoWarning")

CASES = {
    "tall": (regression(40, 12, 3), [1] * 12),
    "wide": (regression(8, 24, 3), [1] * 24),
    "rank-deficient": (regression(30, 18, 4, rank=5), [1] * 18),
    "blocked": (regression(12, 24, 2), [3] * 8),
    "ragged": (regression(10, 15, 2), [1, 4, 2, 5, 3]),
    "many tasks": (regression(10, 4, 30), [1] * 4),
}


@pytest.mark.parametrize("ratio", [0.3, 1e-3, 0])
@pytest.mark.parametrize("case", CASES)
def test_both_solvers_reach_the_optimum_of_the_problem_as_written(case, ratio):
    (x, y), blocks = CASES[case]
    lam, penalty = ratio * lam_max(x, y), np.linspace(0.5, 2, len(blocks))
    optimum, _ = oracle([(x, y, np.repeat(np.arange(len(blocks)), blocks))], lam, penalty)
    newton, cvxpy = (
        solve(x, y, lam, solver=solver, blocks=blocks, penalty_weights=penalty)
        for solver in ("newton", "cvxpy")
    )
    assert newton.objective == pytest.approx(optimum, rel=1e-6)
    assert cvxpy.objective == pytest.approx(newton.objective, rel=1e-8)
    assert np.array_equal(newton.support, cvxpy.support)
    assert np.linalg.norm(x @ (newton.weights - cvxpy.weights)) <= 1e-6 * np.linalg.norm(y)


def test_orthogonal_features_give_soft_thresholding():
    x, y = np.linalg.qr(regression(20, 10, 1)[0])[0], regression(20, 20, 3)[1]
    norms = np.linalg.norm(x.T @ y, axis=1)
    solution = solve(x, y, lam := np.median(norms))
    assert np.allclose(solution.weights, x.T @ y * np.maximum(1 - lam / norms, 0)[:, None])
    assert np.array_equal(solution.support, np.flatnonzero(norms > lam))
    assert not solution.weights[norms < lam].any()


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    shape=st.tuples(st.integers(1, 12), st.integers(1, 12), st.integers(1, 3)),
    ratio=st.sampled_from([0.9, 0.1, 1e-3]),
    tol=st.sampled_from([0.5, 1e-2, 1e-6]),
    seed=st.integers(0, 1000),
)
def test_the_gap_bounds_the_distance_to_the_optimum(shape, ratio, tol, seed):
    x, y = regression(*shape, seed=seed)
    lam = ratio * lam_max(x, y)
    solution = solve(x, y, lam, tol=tol)
    optimum, _ = oracle([(x, y, np.arange(shape[1]))], lam, np.ones(shape[1]))
    assert solution.gap == pytest.approx(true_gap(x, y, lam, solution.weights), abs=1e-10)
    assert solution.objective * (1 - solution.gap) <= optimum + 1e-7 * max(optimum, 1)


def hard(kind):
    x, y = activations(30, 40, 3)
    if kind == "dead":
        x[:, ::2] = 0
    elif kind == "constant":
        x[:, ::3] = 2
    elif kind == "duplicate":
        x = np.tile(x[:, :10], 4)
    elif kind == "twelve orders of magnitude":
        x = x * np.logspace(-6, 6, 40)
    elif kind == "one neuron":
        x = x[:, :1]
    elif kind == "one sample":
        x = x[:1]
    return x, x @ np.random.default_rng(0).standard_normal((x.shape[1], y.shape[1]))


HARD = ["dead", "constant", "duplicate", "twelve orders of magnitude", "one neuron", "one sample"]


@pytest.mark.parametrize("kind", HARD)
@pytest.mark.parametrize("warm", [False, True])
def test_hard_problems_converge(kind, warm):
    x, y = hard(kind)
    start = np.ones((x.shape[1], 3)) if warm else None
    for lam in np.array([1e-1, 1e-3, 1e-5]) * lam_max(x, y):
        assert true_gap(x, y, lam, solve(x, y, lam, warm_start=start).weights) <= 1e-8


@pytest.mark.parametrize("kind", HARD)
def test_hard_equality_problems_converge(kind):
    x, y = hard(kind)
    solution = solve(x, y, 0)
    assert solution.converged
    assert np.linalg.norm(x @ solution.weights - y) <= 2e-6 * np.linalg.norm(y)


@pytest.mark.parametrize("solver", ["newton", "cvxpy"])
@pytest.mark.parametrize("lam", [0, 1])
def test_zero_targets_give_zero_weights(solver, lam):
    solution = solve(np.ones((4, 3)), np.zeros((4, 2)), lam, solver=solver)
    assert not solution.weights.any()
    assert (solution.objective, solution.gap, len(solution.support)) == (0, 0, 0)


@pytest.mark.parametrize("tasks", [2, 260])
def test_a_wide_support_of_collinear_features_converges(tasks):
    x, y = activations(400, 330, tasks)
    solution = solve(x, y, lam := 1e-7 * lam_max(x, y), tol=1e-6)
    assert len(solution.support) > linalg.STRIP_ROWS
    assert true_gap(x, y, lam, solution.weights) <= 1e-6


def test_very_many_features_are_solved_without_their_gram_matrix(monkeypatch):
    x, y = regression(40, 5000, 3)
    sizes, gram = [], linalg.gram
    monkeypatch.setattr(linalg, "gram", lambda m: sizes.append(m.shape[1]) or gram(m))
    solution = solve(x, y, lam := 1e-2 * lam_max(x, y))
    assert true_gap(x, y, lam, solution.weights) <= 1e-8
    assert max(sizes) < 500
    again = solve(x, y, lam, warm_start=solution, max_steps=1)
    assert np.array_equal(again.support, solution.support)


def test_too_few_steps_warn_and_a_warm_start_needs_no_more():
    x, y = activations(50, 40, 3)
    lam = 1e-3 * lam_max(x, y)
    with pytest.warns(MTLassoWarning, match="did not converge"):
        early = solve(x, y, lam, max_steps=1)
    assert not early.converged
    assert early.gap == pytest.approx(true_gap(x, y, lam, early.weights))
    assert solve(x, y, lam, warm_start=solve(x, y, lam), max_steps=1).converged


def test_a_gap_below_rounding_is_not_claimed():
    x, y = activations(50, 40, 3)
    with pytest.warns(MTLassoWarning):
        assert not solve(x, y, 1e-15 * lam_max(x, y)).converged


@pytest.mark.parametrize("solver", ["newton", "cvxpy"])
def test_targets_out_of_reach_are_infeasible(solver):
    with pytest.raises(InfeasibleError, match="positive lam"):
        solve(regression(10, 3, 1)[0], regression(10, 10, 2, seed=1)[1], 0, solver=solver)


def test_ill_conditioned_features_can_still_interpolate():
    x, y = np.vander(np.linspace(0, 1, 11)), (-1.0) ** np.arange(11)
    assert np.allclose(x @ solve(x, y, 0).weights, y, atol=1e-6)


def test_the_result_has_the_kind_and_shape_of_the_input():
    x, y = regression(20, 6, 1)
    expected = solve(x, y, 1.0).weights[:, 0]
    frozen = x.copy()
    frozen.flags.writeable = False
    for features, targets in [(frozen, y), (x[::-1], y[::-1]), (x.tolist(), y)]:
        solution = solve(features, targets[:, 0], np.float32(1))
        assert isinstance(solution.support, np.ndarray)
        assert solution.weights.shape == (6,)
        assert np.allclose(solution.weights, expected)
    weights = solve(torch.tensor(x).float(), y[:, 0], torch.tensor(1.0)).weights
    torch.testing.assert_close(weights, torch.tensor(expected).float())


@pytest.mark.parametrize("lam", [0, 1])
@pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_autograd_modes_change_nothing(mode, lam):
    x, y = (torch.tensor(a, requires_grad=True) for a in regression(8, 12, 2))
    before = x.detach().clone()
    with mode():
        weights = solve(x, y, lam).weights
    assert torch.equal(weights, solve(before, y.detach(), lam).weights)
    assert torch.equal(x, before)
    assert not weights.requires_grad


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("lam", [0, 1])
def test_cuda_gives_the_same_weights(lam):
    x, y = map(torch.tensor, regression(20, 300, 3))
    expected = solve(x, y, lam, blocks=3).weights.cuda()
    torch.testing.assert_close(solve(x.cuda(), y, lam, blocks=3).weights, expected)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *[("lam", v, ArgumentError) for v in (-1, np.nan, np.inf, "1", None, True)],
        *[("blocks", v, ArgumentError) for v in (0, 3, 2.0, [1, 2], [4, 0], "22", [[2, 2]])],
        *[("penalty_weights", v, ArgumentError) for v in ([1, 1], [1, 1, 0, 1], 1)],
        *[("features", np.full((5, 4), v), DataError) for v in (np.nan, np.inf, 1e200, 1j, "a")],
        *[("features", np.ones(shape), DataError) for shape in (5, (0, 4), (6, 4), (5, 2, 2))],
        ("features", torch.eye(5).to_sparse(), DataError),
        ("targets", np.full(5, np.nan), DataError),
        ("targets", None, DataError),
        ("solver", "admm", ArgumentError),
        ("tol", 0, ArgumentError),
        ("max_steps", 0, ArgumentError),
        ("warm_start", np.ones((4, 3)), ArgumentError),
    ],
)
def test_bad_input_is_named(name, value, error):
    arguments = {"features": np.ones((5, 4)), "targets": np.ones((5, 2)), "lam": 1, name: value}
    with pytest.raises(error, match=name):
        solve(**arguments)
