"""An interior-point method for the equality problem: minimise Σ ωₖ‖Bₖ‖ subject to XB = Y.

The method minimises the function f(η) of `ridge.py` at λ = 0, where B(η) is the solution of
XB = Y with the least Σₖ ‖Bₖ‖²/ηₖ. The equations are solvable only while enough of the ηₖ are
positive, so a barrier keeps all of them positive.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.numerics.solvers.constraints import Constraint, block_norms
from tp_mtlasso.numerics.solvers.problem import block_sum
from tp_mtlasso.numerics.solvers.tuning import TUNING
from tp_mtlasso.utils.linalg import cholesky, cholesky_solve, gram

# At this relative gap, the neurons outside the support are small enough to be recognised.
ACCURACY = 1e-10


@dataclass(frozen=True)
class FeasiblePoint:
    """The weighted least-norm solution B(η), which meets the constraints for every η > 0.

    Attributes:
        eta: The variable ηₖ of each neuron.
        bases: For each constraint, an r×P matrix Qᵀ whose orthonormal rows span those of X·√η.
        weights: The P×D matrix B of each constraint.
        norms: ‖Bₖ‖ for each neuron.
    """

    eta: Tensor
    bases: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    norms: Tensor


def solve_least_norm(constraints: Sequence[Constraint], eta: Tensor) -> FeasiblePoint:
    """Return the solution of XB = Y that has the least Σₖ ‖Bₖ‖²/ηₖ, for a positive `eta`."""
    bases, weights = [], []
    for equations in constraints:
        root = eta[equations.owner].sqrt()
        triangle, basis = _graded_lq(equations.features * root)
        solved = torch.linalg.solve_triangular(triangle, equations.targets, upper=False)
        bases.append(basis)
        weights.append((solved.T @ basis).mul_(root).T)
    return FeasiblePoint(
        eta, tuple(bases), tuple(weights), block_norms(constraints, weights, len(eta))
    )


def _graded_lq(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Factorise `matrix` as LQ, and return the lower triangle L and Q, whose rows are orthonormal.

    The columns are processed from the largest to the smallest, because in that order Householder's
    method stays accurate for tiny columns.
    """
    order = matrix.square().sum(0).argsort(descending=True)
    basis, triangle = torch.linalg.qr(matrix.gather(1, order.expand_as(matrix)).T)
    return triangle.T, torch.empty_like(matrix).scatter_(1, order.expand_as(matrix), basis.T)


def interior_point(
    constraints: Sequence[Constraint], penalty: Tensor, max_steps: int
) -> tuple[tuple[Tensor, ...], float]:
    """Minimise Σₖ ωₖ‖Bₖ‖ subject to the constraints, by a primal-dual interior-point method.

    Returns:
        Feasible weights, one P×D matrix for each constraint, and a lower bound on the optimal cost
        that is close to their cost. Unused neurons have tiny weights, not exact zeros.
    """
    guess = solve_least_norm(constraints, penalty**-2)
    if all(c.features.any(0).sum() == len(c.features) for c in constraints):
        return _contiguous_weights(guess), float(penalty @ guess.norms)  # The solution is unique.
    costs = penalty * guess.norms
    point = solve_least_norm(constraints, (costs + costs.mean()) / penalty**2)
    slack = penalty**2 / 2
    bound = 0.0
    for _ in range(max_steps):
        correlation_norms = point.norms / point.eta
        bound = max(
            bound, float(correlation_norms @ point.norms / (correlation_norms / penalty).max())
        )
        if float(penalty @ point.norms) <= bound * (1 + ACCURACY):
            break
        moved = _step(constraints, penalty, point, slack)
        if moved is None:
            break
        eta, slack = moved
        point = solve_least_norm(constraints, eta)
    return _contiguous_weights(point), bound


def _contiguous_weights(point: FeasiblePoint) -> tuple[Tensor, ...]:
    """Return the point's weight matrices in contiguous, row-major memory."""
    return tuple(weights.contiguous() for weights in point.weights)


class _StepSystem:
    """The linear system of one interior-point step, with one unknown for each neuron.

    Its matrix is diag(barrier) plus the block sums of (QQᵀ) ∘ (WWᵀ), where Q is a constraint's
    basis and W = B/√η. A neuron that is leaving the support has a *weak* row, which the barrier
    dominates: it follows the other neurons and barely affects them. So only the remaining *strong*
    rows are factorised, and after a few steps those are just the support.
    """

    def __init__(
        self, constraints: Sequence[Constraint], point: FeasiblePoint, barrier: Tensor
    ) -> None:
        # Q and W are stored transposed, because their thin products take a third of the time with
        # the long axis last.
        self.parts = [
            (c.owner, basis, weights.T / point.eta[c.owner].sqrt())
            for c, basis, weights in zip(constraints, point.bases, point.weights, strict=True)
        ]
        leverage = torch.zeros_like(barrier)
        for owner, q, _ in self.parts:
            leverage.index_add_(0, owner, q.square().sum(0))
        # This is an upper bound on the Hessian's diagonal.
        curvature = leverage * point.norms**2 / point.eta
        self.barrier = barrier
        self.diagonal = barrier + curvature
        self.is_strong = curvature > TUNING.weak_row_ratio * barrier
        self.strong = self.is_strong.nonzero().flatten()

    def strong_block(self) -> Tensor:
        """Return the system's matrix on the strong neurons, the part that is factorised."""
        block = torch.diag(self.barrier[self.strong])
        for owner, q, w in self.parts:
            rows = self.is_strong[owner].nonzero().flatten()
            square = gram(q.index_select(1, rows)).mul_(gram(w.index_select(1, rows)))
            block += block_sum(square, torch.searchsorted(self.strong, owner[rows]), len(block))
        return block

    def solve(self, factor: Tensor, right: Tensor) -> Tensor:
        """Solve the system approximately for the vector `right`, by a symmetric Gauss–Seidel pass.

        The pass updates the weak neurons, then the strong ones, then the weak ones again. `factor`
        is the Cholesky factor of `strong_block()`.
        """
        change = torch.where(self.is_strong, 0.0, right / self.diagonal)
        solved = cholesky_solve(factor, (right - self._multiply(change))[self.strong, None])[:, 0]
        change.index_copy_(0, self.strong, solved)
        return torch.where(
            self.is_strong, change, change + (right - self._multiply(change)) / self.diagonal
        )

    def _multiply(self, change: Tensor) -> Tensor:
        """Return the system's matrix times the vector `change`, without forming the matrix."""
        product = self.barrier * change
        for owner, q, w in self.parts:
            product.index_add_(0, owner, ((w * change[owner]) @ q.T @ q).mul_(w).sum(0))
        return product


def _step(
    constraints: Sequence[Constraint], penalty: Tensor, point: FeasiblePoint, slack: Tensor
) -> tuple[Tensor, Tensor] | None:
    """Take one Mehrotra predictor-corrector step towards ∇f = slack and η·slack = 0.

    The step is computed as relative changes of η and of `slack`, the dual variable of η ≥ 0.

    Returns:
        The new η and the new slack, or None if the system could not be factorised.
    """
    eta = point.eta
    products = eta * slack
    system = _StepSystem(constraints, point, products)
    factor = cholesky(system.strong_block())
    if factor is None:
        return None
    descent = (point.norms**2 / eta - penalty**2 * eta) / 2

    def solve_direction(goal: Tensor) -> tuple[Tensor, Tensor]:
        """Return the relative changes of η and slack that would bring η·slack to `goal`."""
        change = system.solve(factor, descent + goal)
        return change, goal / products - 1 - change

    change, slack_change = solve_direction(torch.zeros_like(eta))
    reached = products * _step_multipliers(change, 1.0) * _step_multipliers(slack_change, 1.0)
    centre = products.mean() * (reached.mean() / products.mean()).clamp(0.1, 1) ** 2
    centre = centre.maximum(0.1 * (descent + products).abs().mean())
    change, slack_change = solve_direction(centre - products * change * slack_change)
    return eta * _step_multipliers(change, TUNING.fraction_to_boundary), slack * _step_multipliers(
        slack_change, TUNING.fraction_to_boundary
    )


def _step_multipliers(change: Tensor, limit: float) -> Tensor:
    """Return the multipliers 1 + t·change, for the longest step t ≤ 1 that is safe.

    A step is safe if no multiplier falls below 1 − `limit`.
    """
    return 1 + change * (limit / max(-float(change.min()), limit))
