"""Entry points for the penalised and the equality-constrained lasso, with a choice of solver."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from tp_mtlasso.numerics.solvers.constraints import Constraint, constraint_from_gram
from tp_mtlasso.numerics.solvers.equality import solve_equality
from tp_mtlasso.numerics.solvers.interior import interior_point
from tp_mtlasso.numerics.solvers.newton import minimise_newton
from tp_mtlasso.numerics.solvers.problem import Fit, Problem

Solver = Literal["newton", "cvxpy"]

MAX_STEPS = 200  # the default limit on a solver's iterations


def minimise(
    problem: Problem,
    lam: float,
    penalty: Tensor,
    *,
    start: Tensor | None = None,
    tol: float = 1e-6,
    max_steps: int = MAX_STEPS,
    solver: Solver = "newton",
) -> Fit:
    """Minimise the multi-task lasso Σ ½‖Y − XB‖² + λ Σₖ ωₖ‖Bₖ‖, for λ > 0.

    The result has the problem's dtype and device.

    Args:
        problem: The least-squares terms, over K neurons.
        lam: The penalty strength λ.
        penalty: The positive weight ωₖ of each neuron, of shape (K,).
        start: A guess of each ‖Bₖ‖, of shape (K,), or None to start from zero. CVXPY ignores it.
        tol: The relative duality gap at which the fit counts as converged.
        max_steps: The limit on Newton steps. CVXPY ignores it.
        solver: "newton", or "cvxpy" for the slow, independent reference.
    """
    like = problem.terms[0].gram
    penalty = penalty.to(like)
    start = None if start is None else start.to(like)
    if solver == "cvxpy":
        from tp_mtlasso.numerics.solvers.reference import cone_lasso

        return cone_lasso(problem.to(torch.float64), lam, penalty.double(), tol).to(like.dtype)
    with torch.autocast(like.device.type, enabled=False):
        problem, bases = _reduce_tasks(problem)
        fit = minimise_newton(problem, lam, penalty, start, tol, max_steps)
        pairs = zip(fit.weights, bases, strict=True)
        return replace(
            fit, weights=tuple(b if basis is None else b @ basis.T for b, basis in pairs)
        )


def interpolate(
    problem: Problem, penalty: Tensor, *, tol: float = 1e-6, solver: Solver = "newton"
) -> Fit:
    """Find the weights of least Σₖ ωₖ‖Bₖ‖ that reproduce the targets exactly (XB = Y).

    The solution uses at most rank(X)·rank(Y) neurons, summed over the terms (Theorem 11). The
    problem must be in float64. `penalty` holds ωₖ, and `tol` is the relative duality gap to reach.

    Raises:
        InfeasibleError: No B meets the constraint.
    """
    constraints = [constraint_from_gram(term) for term in problem.terms]
    return solve_constraints(constraints, penalty.to(problem.terms[0].gram), tol, MAX_STEPS, solver)


def solve_constraints(
    constraints: Sequence[Constraint], penalty: Tensor, tol: float, max_steps: int, solver: Solver
) -> Fit:
    """Find the weights of least Σₖ ωₖ‖Bₖ‖ that meet the given equality constraints.

    This is `interpolate` for a caller that has already reduced XB = Y to independent equations.
    """
    if solver == "cvxpy":
        from tp_mtlasso.numerics.solvers.reference import cone_equality

        return solve_equality(constraints, penalty, cone_equality, tol, max_steps)
    return solve_equality(constraints, penalty, interior_point, tol, max_steps)


def _reduce_tasks(problem: Problem) -> tuple[Problem, list[Tensor | None]]:
    """Shrink each term that has far more tasks than features to an equivalent term with fewer.

    The optimal B lies in the row space of XᵀY, so the D tasks can be rotated into a basis of that
    space, which has only P dimensions.

    Returns:
        The smaller problem, and each term's D×P basis, or None if the term is unchanged.
        Multiplying the smaller problem's weights by `basis.T` gives the original problem's.
    """
    terms, bases = [], []
    for term in problem.terms:
        rows, tasks = term.cross.shape
        basis, triangle = torch.linalg.qr(term.cross.T) if tasks > 4 * rows else (None, None)
        terms.append(term if triangle is None else replace(term, cross=triangle.T.contiguous()))
        bases.append(basis)
    return Problem(tuple(terms), problem.width), bases
