"""Both lasso problems as cone programs in CVXPY: a slow reference, independent of our solvers."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import cvxpy as cp
import numpy as np
import torch
from cvxpy.atoms.affine.hstack import hstack
from cvxpy.atoms.affine.vstack import vstack
from cvxpy.atoms.norm import norm
from cvxpy.atoms.sum_squares import sum_squares
from torch import Tensor

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.numerics.solvers.constraints import Constraint, block_norms, constraint_from_gram
from tp_mtlasso.numerics.solvers.duality import certify, inner
from tp_mtlasso.numerics.solvers.problem import Fit, Problem
from tp_mtlasso.numerics.solvers.ridge import solve_ridge
from tp_mtlasso.numerics.solvers.tuning import TUNING

# This is the accuracy requested from Clarabel. Its result is judged by the duality gap alone.
ACCURACY = 1e-11
# Where the optimum has zeros, an interior-point solver leaves up to this share of the largest norm.
NEGLIGIBLE = 1e-6


def cone_lasso(problem: Problem, lam: float, penalty: Tensor, tol: float) -> Fit:
    """Minimise the penalised multi-task lasso with CVXPY, and return the certified fit.

    The duality gap is the smaller of two: that at the residual, and that at CVXPY's own dual point.
    """
    zeros = [torch.zeros_like(term.cross) for term in problem.terms]
    if lam >= problem.lam_max(penalty):
        return certify(problem, lam, penalty, zeros, tol)
    equations = [
        constraint_from_gram(term, torch.finfo(torch.float64).eps ** 0.5) for term in problem.terms
    ]
    weights, duals = _solve_cone_program(equations, lam, penalty)
    pairs = zip(equations, duals, strict=True)
    bound = sum(
        e.unreachable_energy / 2 + lam * inner(dual, e.targets - lam * dual / 2)
        for e, dual in pairs
    )
    norms = problem.norms(weights)
    slack = 1 - _dual_norms(equations, duals, penalty)
    kept = (norms > NEGLIGIBLE * norms.max()) | (slack < NEGLIGIBLE)
    weights = tuple(b * kept[t.owner, None] for t, b in zip(problem.terms, weights, strict=True))
    fit = _polish(problem, lam, penalty, certify(problem, lam, penalty, weights, tol), tol)
    gap = min(fit.gap, abs(1 - bound / fit.objective))
    return replace(fit, gap=gap, converged=gap <= tol)


def _polish(problem: Problem, lam: float, penalty: Tensor, fit: Fit, tol: float) -> Fit:
    """Refine an approximate lasso fit by repeated ridge refits, until it stops improving.

    This is needed because Clarabel's weights are only accurate to the square root of its gap.
    """
    for _ in range(TUNING.max_polish_steps):
        eta, weights = fit.norms / penalty, []
        for term in problem.terms:
            solved = solve_ridge(term, lam, eta)
            if solved is None:
                return fit
            # Adding 0 turns −0 into 0.
            weights.append(solved.correlations * eta[term.owner, None] + 0)
        refit = certify(problem, lam, penalty, weights, tol)
        if not refit.objective <= fit.objective * (1 + ACCURACY):
            break
        moved = (refit.norms - fit.norms).norm()
        fit = refit
        if moved <= ACCURACY * fit.norms.norm():
            break
    return fit


def cone_equality(
    constraints: Sequence[Constraint], penalty: Tensor, max_steps: int
) -> tuple[tuple[Tensor, ...], float]:
    """Minimise Σₖ ωₖ‖Bₖ‖ subject to the equality constraints, with CVXPY.

    Returns:
        The weights, one P×D matrix for each constraint, and a lower bound on the optimal cost.
    """
    weights, duals = _solve_cone_program(constraints, 0.0, penalty, max_steps)
    return weights, sum(inner(d, c.targets) for d, c in zip(duals, constraints, strict=True))


def _solve_cone_program(
    equations: Sequence[Constraint], lam: float, penalty: Tensor, max_steps: int = 200
) -> tuple[tuple[Tensor, ...], list[Tensor]]:
    """Build and solve the cone program: minimise Σₖ ωₖ‖Bₖ‖ + ½λ‖E‖² subject to XB + λE = Y.

    With λ > 0 this is the penalised lasso, and with λ = 0 the equality-constrained one.

    Returns:
        The P×D weights of each constraint, and a feasible r×D dual point for each.
    """
    # Clarabel's tolerances are partly absolute, so X, Y and ω are each brought to unit size.
    x_unit = max(float(e.features.norm(dim=0).max()) for e in equations)
    y_unit = sum(inner(e.targets, e.targets) for e in equations) ** 0.5
    penalty_unit = float(penalty.median())
    shift = lam * penalty_unit / (x_unit * y_unit)
    variables = [cp.Variable((len(e.owner), e.targets.shape[1])) for e in equations]
    gathered = [
        part
        for e, b in zip(equations, variables, strict=True)
        for part in _group_rows_by_neuron(e, b, len(penalty))
    ]
    objective = _to_numpy(penalty / penalty_unit) @ norm(hstack(gathered), axis=1)
    constraints = []
    for e, variable in zip(equations, variables, strict=True):
        fitted = _to_numpy(e.features / x_unit) @ variable
        if lam:
            residual = cp.Variable(tuple(e.targets.shape))
            fitted = fitted + shift**0.5 * residual
            objective = objective + sum_squares(residual) / 2
        constraints.append(fitted == _to_numpy(e.targets / y_unit))
    _run_clarabel(cp.Problem(cp.Minimize(objective), constraints), max_steps)
    weights = tuple(penalty.new_tensor(v.value) * (y_unit / x_unit) for v in variables)
    duals = [penalty.new_tensor(c.dual_value) * (-penalty_unit / x_unit) for c in constraints]
    dual_norm = _dual_norms(equations, duals, penalty).max().clamp_min(1)
    return weights, [dual / dual_norm for dual in duals]


def _group_rows_by_neuron(
    equations: Constraint, variable: cp.Variable, width: int
) -> list[cp.Expression]:
    """Regroup the rows of a P×D variable into width×D matrices that have one row for each neuron.

    The i-th matrix holds each neuron's i-th row, or zeros if the neuron has fewer rows.
    """
    owner = _to_numpy(equations.owner)
    depth = np.arange(len(owner)) - np.searchsorted(owner, owner)
    rows = np.full((depth.max() + 1, width), len(owner))
    rows[depth, owner] = np.arange(len(owner))
    padded = vstack([variable, np.zeros((1, variable.shape[1]))])
    return [padded[level] for level in rows]


def _run_clarabel(program: cp.Problem, max_steps: int) -> None:
    """Solve a CVXPY program with Clarabel, and raise `ArgumentError` if it gives no solution."""
    accuracy = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), ACCURACY)
    remedy = 'Use solver="newton", which does not depend on the scale of the features.'
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Solution may be inaccurate")
            program.solve(solver=cp.CLARABEL, max_iter=max_steps, **accuracy)
    except cp.SolverError as error:
        raise ArgumentError(f'solver="cvxpy" failed on this problem. {remedy}') from error
    if program.status not in cp.settings.SOLUTION_PRESENT:
        raise ArgumentError(f'solver="cvxpy" ended with the status {program.status}. {remedy}')


def _dual_norms(equations: Sequence[Constraint], duals: list[Tensor], penalty: Tensor) -> Tensor:
    """Return ‖XₖᵀΘ‖/ωₖ for each neuron. The dual point Θ is feasible if none of them exceeds 1."""
    correlations = [e.features.T @ dual for e, dual in zip(equations, duals, strict=True)]
    return block_norms(equations, correlations, len(penalty)) / penalty


def _to_numpy(tensor: Tensor) -> np.ndarray:
    """Return the tensor as a NumPy array on the CPU."""
    return tensor.cpu().numpy()
