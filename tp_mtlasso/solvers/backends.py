"""The two problems, each by either back end."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from tp_mtlasso.solvers.constraints import Constraint, from_gram
from tp_mtlasso.solvers.equality import solve_equality
from tp_mtlasso.solvers.interior import interior_point
from tp_mtlasso.solvers.newton import newton
from tp_mtlasso.solvers.problem import Fit, Problem

Solver = Literal["newton", "cvxpy"]

MAX_STEPS = 200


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
    """Minimises Σ ½‖Y − XB‖² + λ Σ ωₖ‖Bₖ‖, for λ > 0, in the problem's dtype and on its device.

    `start` is a guess of each ‖Bₖ‖. It and `max_steps` guide Newton's method only.
    """
    like = problem.terms[0].gram
    penalty, start = penalty.to(like), None if start is None else start.to(like)
    if solver == "cvxpy":
        from tp_mtlasso.solvers.reference import cone_lasso

        return cone_lasso(problem.to(torch.float64), lam, penalty.double(), tol).to(like.dtype)
    with torch.autocast(like.device.type, enabled=False):
        problem, bases = _with_fewer_tasks(problem)
        fit = newton(problem, lam, penalty, start, tol, max_steps)
        pairs = zip(fit.weights, bases, strict=True)
        return replace(
            fit, weights=tuple(b if basis is None else b @ basis.T for b, basis in pairs)
        )


def interpolate(
    problem: Problem, penalty: Tensor, *, tol: float = 1e-6, solver: Solver = "newton"
) -> Fit:
    """Minimises Σ ωₖ‖Bₖ‖ subject to XB = Y, on at most Σ rank(X)·rank(Y) neurons.

    The problem must be in float64. Raises `InfeasibleError` if no B meets the constraint.
    """
    constraints = [from_gram(term) for term in problem.terms]
    return satisfy(constraints, penalty.to(problem.terms[0].gram), tol, MAX_STEPS, solver)


def satisfy(
    constraints: Sequence[Constraint], penalty: Tensor, tol: float, max_steps: int, solver: Solver
) -> Fit:
    """`interpolate`, for equations that are already reduced."""
    if solver == "cvxpy":
        from tp_mtlasso.solvers.reference import cone_equality

        return solve_equality(constraints, penalty, cone_equality, tol, max_steps)
    return solve_equality(constraints, penalty, interior_point, tol, max_steps)


def _with_fewer_tasks(problem: Problem) -> tuple[Problem, list[Tensor | None]]:
    """Rotates the tasks into the row space of C, where B lies, if that is much smaller."""
    terms, bases = [], []
    for term in problem.terms:
        rows, tasks = term.cross.shape
        basis, triangle = torch.linalg.qr(term.cross.T) if tasks > 4 * rows else (None, None)
        terms.append(term if triangle is None else replace(term, cross=triangle.T.contiguous()))
        bases.append(basis)
    return Problem(tuple(terms), problem.width), bases
