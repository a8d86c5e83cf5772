"""The subproblem of a Newton step: a convex quadratic under lower bounds."""

from __future__ import annotations

import torch
from torch import Tensor

from tp_mtlasso.lasso.problem import submatrix

MAX_PIVOTS = 8


def bounded_step(hessian: Tensor, descent: Tensor, floor: Tensor) -> Tensor | None:
    """About the d ≥ floor that minimises ½dᵀHd − descentᵀd, for H with a unit diagonal.

    Guesses which bounds hold, solves for the rest and corrects the guess. Returns None if H is
    not positive definite to working precision.
    """
    held = descent <= floor
    for _ in range(MAX_PIVOTS):
        step = torch.where(held, floor, 0.0)
        free = (~held).nonzero().flatten()
        factor, failed = torch.linalg.cholesky_ex(submatrix(hessian, free))
        if failed:
            return None
        step[free] = torch.cholesky_solve((descent - hessian @ step)[free, None], factor)[:, 0]
        guess = torch.where(held, hessian @ step > descent, step < floor)
        if torch.equal(guess, held):
            break
        held = guess
    return step.maximum(floor)
