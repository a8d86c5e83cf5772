"""The subproblem of a Newton step: minimise ½dᵀHd − descentᵀd over d ≥ floor.

H has been scaled to a unit diagonal, and floor ≤ 0.
"""

import torch
from torch import Tensor

from tp_mtlasso.solvers.problem import submatrix
from tp_mtlasso.utils.linalg import cholesky, cholesky_solve

MAX_PIVOTS = 12
GRADIENT_MIN_SIZE = 256  # below this a factorisation costs less than Python's overhead
GRADIENT_RTOL = 1e-3


def bounded_step(hessian: Tensor, descent: Tensor, floor: Tensor) -> Tensor | None:
    """The minimiser, or None if H is too near singular to find it: damping cures that."""
    if len(descent) < GRADIENT_MIN_SIZE:
        return _pivot(hessian, descent, floor, descent <= floor)
    step, settled = _project_gradients(hessian, descent, floor)
    return step if settled else _pivot(hessian, descent, floor, step <= floor)


def _project_gradients(hessian: Tensor, descent: Tensor, floor: Tensor) -> tuple[Tensor, bool]:
    """Barzilai–Borwein steps, for about the price of one factorisation.

    With many tasks H is close to diagonal, and these are enough.
    """
    step, rate = torch.zeros_like(descent), 1.0
    goal = GRADIENT_RTOL * descent.maximum(floor).norm()
    for _ in range(len(descent) // 16):
        moved = (step + rate * descent).maximum(floor)
        change = moved - step
        bend = hessian @ change
        step, descent = moved, descent - bend
        if descent.maximum(floor - step).norm() <= goal:
            return step, True
        rate = float(change @ bend / (bend @ bend))
        if not rate > 0:
            break
    return step, False


def _pivot(hessian: Tensor, descent: Tensor, floor: Tensor, held: Tensor) -> Tensor | None:
    """Solves with the `held` entries on their floors, and corrects that guess until it stands."""
    for _ in range(MAX_PIVOTS):
        step = torch.where(held, floor, 0.0)
        free = (~held).nonzero().flatten()
        factor = cholesky(submatrix(hessian, free))
        if factor is None:
            return None
        step[free] = cholesky_solve(factor, (descent - hessian @ step)[free, None])[:, 0]
        guess = torch.where(held, hessian @ step > descent, step < floor)
        if torch.equal(guess, held):
            return step
        held = guess
    return None
