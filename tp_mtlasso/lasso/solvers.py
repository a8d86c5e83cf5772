"""The two problems, each by either back end."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from tp_mtlasso.lasso.equality import solve_equality
from tp_mtlasso.lasso.interior import interior_point
from tp_mtlasso.lasso.newton import newton
from tp_mtlasso.lasso.problem import Fit, Problem

Solver = Literal["newton", "cvxpy"]


def minimise(
    problem: Problem,
    lam: float,
    penalty: Tensor,
    *,
    start: Tensor | None = None,
    tol: float = 1e-6,
    max_steps: int = 200,
    solver: Solver = "newton",
) -> Fit:
    """Minimises Σ ½‖Y − XB‖² + λ Σ ωₖ‖Bₖ‖, for λ > 0, in the problem's dtype and on its device.

    `start` is a guess of each ‖Bₖ‖. It and `max_steps` guide Newton's method only.
    """
    like = problem.terms[0].gram
    if solver == "cvxpy":
        from tp_mtlasso.lasso.reference import cone_lasso

        fit = cone_lasso(problem.to(torch.float64), lam, penalty.to(like).double(), tol)
        return fit.to(like.dtype)
    start = None if start is None else start.to(like)
    return newton(problem, lam, penalty.to(like), start, tol, max_steps)


def interpolate(
    problem: Problem,
    penalty: Tensor,
    *,
    tol: float = 1e-6,
    max_steps: int = 200,
    solver: Solver = "newton",
) -> Fit:
    """Minimises Σ ωₖ‖Bₖ‖ subject to XB = Y, on at most Σ rank(X)·rank(Y) neurons."""
    penalty = penalty.to(problem.terms[0].gram)
    if solver == "cvxpy":
        from tp_mtlasso.lasso.reference import cone_equality

        return solve_equality(problem, penalty, cone_equality, tol, max_steps)
    return solve_equality(problem, penalty, interior_point, tol, max_steps)
