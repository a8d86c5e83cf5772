"""The subproblem of a Newton step: minimise ½dᵀHd − descentᵀd over d ≥ floor.

The Hessian H has been scaled to a unit diagonal, `descent` is the negative gradient, and floor ≤ 0.
"""

import torch
from torch import Tensor

from tp_mtlasso.numerics.solvers.problem import submatrix
from tp_mtlasso.numerics.solvers.tuning import TUNING
from tp_mtlasso.utils.linalg import cholesky, cholesky_solve


def bounded_step(hessian: Tensor, descent: Tensor, floor: Tensor) -> Tensor | None:
    """Return the vector d ≥ floor that minimises ½dᵀ·hessian·d − descentᵀd.

    The result is None if the Hessian is too close to singular to find it. More damping cures that.
    """
    if len(descent) < TUNING.projected_gradient_min_size:
        return _solve_active_set(hessian, descent, floor, descent <= floor)
    step, converged = _project_gradients(hessian, descent, floor)
    return step if converged else _solve_active_set(hessian, descent, floor, step <= floor)


def _project_gradients(hessian: Tensor, descent: Tensor, floor: Tensor) -> tuple[Tensor, bool]:
    """Minimise ½dᵀ·hessian·d − descentᵀd over d ≥ floor by projected Barzilai–Borwein steps.

    The steps together cost about as much as one factorisation. With many tasks the Hessian is close
    to diagonal, and they are enough.

    Returns:
        The last iterate d, and whether it has converged.
    """
    step, step_size = torch.zeros_like(descent), 1.0
    goal = TUNING.projected_gradient_rtol * descent.maximum(floor).norm()
    for _ in range(len(descent) // 16):
        moved = (step + step_size * descent).maximum(floor)
        change = moved - step
        gradient_change = hessian @ change
        step, descent = moved, descent - gradient_change
        if descent.maximum(floor - step).norm() <= goal:
            return step, True
        step_size = float(change @ gradient_change / (gradient_change @ gradient_change))
        if not step_size > 0:
            break
    return step, False


def _solve_active_set(
    hessian: Tensor, descent: Tensor, floor: Tensor, at_floor: Tensor
) -> Tensor | None:
    """Minimise ½dᵀ·hessian·d − descentᵀd over d ≥ floor by an active-set method.

    `at_floor` is a boolean guess of which entries lie on their bound. Each round solves for the
    other entries and corrects the guess. The result is None if a factorisation fails, or if the
    guess does not settle.
    """
    for _ in range(TUNING.max_pivots):
        step = torch.where(at_floor, floor, 0.0)
        free = (~at_floor).nonzero().flatten()
        factor = cholesky(submatrix(hessian, free))
        if factor is None:
            return None
        step[free] = cholesky_solve(factor, (descent - hessian @ step)[free, None])[:, 0]
        guess = torch.where(at_floor, hessian @ step > descent, step < floor)
        if torch.equal(guess, at_floor):
            return step
        at_floor = guess
    return None
