"""Both problems as cone programs in CVXPY: slow, but independent of our Newton steps."""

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
from tp_mtlasso.solvers.constraints import Constraint, block_norms, from_gram
from tp_mtlasso.solvers.duality import certify, inner
from tp_mtlasso.solvers.problem import Fit, Problem
from tp_mtlasso.solvers.ridge import ridge

ACCURACY = 1e-11  # asked of Clarabel. The result is judged by its duality gap alone.
NEGLIGIBLE = 1e-6  # an interior-point method leaves such shares of the largest norm for zeros
MAX_POLISHES = 50


def cone_lasso(problem: Problem, lam: float, penalty: Tensor, tol: float) -> Fit:
    """Minimises the lasso. The gap is measured against CVXPY's own dual point."""
    zeros = [torch.zeros_like(term.cross) for term in problem.terms]
    if lam >= problem.lam_max(penalty):
        return certify(problem, lam, penalty, zeros, tol)
    equations = [from_gram(term, torch.finfo(torch.float64).eps ** 0.5) for term in problem.terms]
    weights, duals = _solve(equations, lam, penalty)
    pairs = zip(equations, duals, strict=True)
    bound = sum(e.missed / 2 + lam * inner(dual, e.targets - lam * dual / 2) for e, dual in pairs)
    norms, slack = problem.norms(weights), 1 - _excess(equations, duals, penalty)
    kept = (norms > NEGLIGIBLE * norms.max()) | (slack < NEGLIGIBLE)
    weights = tuple(b * kept[t.owner, None] for t, b in zip(problem.terms, weights, strict=True))
    fit = _polished(problem, lam, penalty, certify(problem, lam, penalty, weights, tol), tol)
    gap = min(fit.gap, abs(1 - bound / fit.objective))
    return replace(fit, gap=gap, converged=gap <= tol)


def _polished(problem: Problem, lam: float, penalty: Tensor, fit: Fit, tol: float) -> Fit:
    """Clarabel's weights are only as good as the root of its gap. Ridge refits sharpen them."""
    for _ in range(MAX_POLISHES):
        eta, weights = fit.norms / penalty, []
        for term in problem.terms:
            solved = ridge(term, lam, eta)
            if solved is None:
                return fit
            weights.append(solved.pull * eta[term.owner, None] + 0)  # adding 0 turns −0 into 0
        refit = certify(problem, lam, penalty, weights, tol)
        if not refit.objective <= fit.objective * (1 + ACCURACY):
            break
        moved, fit = (refit.norms - fit.norms).norm(), refit
        if moved <= ACCURACY * fit.norms.norm():
            break
    return fit


def cone_equality(
    constraints: Sequence[Constraint], penalty: Tensor, max_steps: int
) -> tuple[tuple[Tensor, ...], float]:
    """Weights that meet the constraints, and a lower bound on the optimal cost."""
    weights, duals = _solve(constraints, 0.0, penalty, max_steps)
    return weights, sum(inner(d, c.targets) for d, c in zip(duals, constraints, strict=True))


def _solve(
    equations: Sequence[Constraint], lam: float, penalty: Tensor, max_steps: int = 200
) -> tuple[tuple[Tensor, ...], list[Tensor]]:
    """Minimises Σ ωₖ‖Bₖ‖ + ½λ‖E‖² subject to XB + λE = Y, and gives a feasible dual point too."""
    # Clarabel's tolerances are partly absolute, so X, Y and ω are each brought to unit size.
    x_unit = max(float(e.features.norm(dim=0).max()) for e in equations)
    y_unit = sum(inner(e.targets, e.targets) for e in equations) ** 0.5
    price = float(penalty.median())
    shift = lam * price / (x_unit * y_unit)
    variables = [cp.Variable((len(e.owner), e.targets.shape[1])) for e in equations]
    gathered = [
        part
        for e, b in zip(equations, variables, strict=True)
        for part in _by_neuron(e, b, len(penalty))
    ]
    objective = _array(penalty / price) @ norm(hstack(gathered), axis=1)
    constraints = []
    for e, variable in zip(equations, variables, strict=True):
        fitted = _array(e.features / x_unit) @ variable
        if lam:
            residual = cp.Variable(tuple(e.targets.shape))
            fitted = fitted + shift**0.5 * residual
            objective = objective + sum_squares(residual) / 2
        constraints.append(fitted == _array(e.targets / y_unit))
    _run(cp.Problem(cp.Minimize(objective), constraints), max_steps)
    weights = tuple(penalty.new_tensor(v.value) * (y_unit / x_unit) for v in variables)
    duals = [penalty.new_tensor(c.dual_value) * (-price / x_unit) for c in constraints]
    excess = _excess(equations, duals, penalty).max().clamp_min(1)
    return weights, [dual / excess for dual in duals]


def _by_neuron(equations: Constraint, variable: cp.Variable, width: int) -> list[cp.Expression]:
    """Each neuron's first row, its second, and so on, as matrices with zeros where it has none."""
    owner = _array(equations.owner)
    depth = np.arange(len(owner)) - np.searchsorted(owner, owner)
    rows = np.full((depth.max() + 1, width), len(owner))
    rows[depth, owner] = np.arange(len(owner))
    padded = vstack([variable, np.zeros((1, variable.shape[1]))])
    return [padded[level] for level in rows]


def _run(program: cp.Problem, max_steps: int) -> None:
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


def _excess(equations: Sequence[Constraint], duals: list[Tensor], penalty: Tensor) -> Tensor:
    """‖XₖᵀΘ‖/ωₖ, which is at most 1 for every neuron if the dual point Θ is feasible."""
    pulls = [e.features.T @ dual for e, dual in zip(equations, duals, strict=True)]
    return block_norms(equations, pulls, len(penalty)) / penalty


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy()
