"""An interior-point method for the equality problem: minimise Σ ωₖ‖Bₖ‖ subject to XB = Y.

This is f(η) of `ridge` at λ = 0, where B(η) is the solution of least Σ ‖Bₖ‖²/ηₖ. The equations
are solvable only while enough η are positive, so a barrier keeps all of them so.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.solvers.constraints import Constraint, block_norms
from tp_mtlasso.solvers.problem import block_sum
from tp_mtlasso.utils.linalg import cholesky, cholesky_solve, gram

ACCURACY = 1e-10  # the gap at which the neurons off the support are small enough to tell apart
TO_BOUNDARY = 0.99
FAINT = 0.1  # a row of the Hessian that is this small beside the barrier's is not factorised


@dataclass(frozen=True)
class Feasible:
    """B(η), which meets the constraints at every η > 0."""

    eta: Tensor
    bases: tuple[Tensor, ...]  # Qᵀ, whose rows are an orthonormal basis of those of X·√η
    weights: tuple[Tensor, ...]
    norms: Tensor


def least_norm(constraints: Sequence[Constraint], eta: Tensor) -> Feasible:
    bases, weights = [], []
    for equations in constraints:
        root = eta[equations.owner].sqrt()
        triangle, basis = _graded_lq(equations.features * root)
        solved = torch.linalg.solve_triangular(triangle, equations.targets, upper=False)
        bases.append(basis)
        weights.append((solved.T @ basis).mul_(root).T)
    return Feasible(eta, tuple(bases), tuple(weights), block_norms(constraints, weights, len(eta)))


def _graded_lq(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """LQ that keeps the accuracy of tiny columns, as Householder's does if the large come first."""
    order = matrix.square().sum(0).argsort(descending=True)
    basis, triangle = torch.linalg.qr(matrix.gather(1, order.expand_as(matrix)).T)
    return triangle.T, torch.empty_like(matrix).scatter_(1, order.expand_as(matrix), basis.T)


def interior_point(
    constraints: Sequence[Constraint], penalty: Tensor, max_steps: int
) -> tuple[tuple[Tensor, ...], float]:
    """Feasible weights, and a lower bound on the optimal cost that is close to theirs."""
    guess = least_norm(constraints, penalty**-2)
    if all(c.features.any(0).sum() == len(c.features) for c in constraints):
        return _in_rows(guess), float(penalty @ guess.norms)  # there is nothing to choose
    costs = penalty * guess.norms
    point = least_norm(constraints, (costs + costs.mean()) / penalty**2)
    slack, bound = penalty**2 / 2, 0.0
    for _ in range(max_steps):
        pull = point.norms / point.eta
        bound = max(bound, float(pull @ point.norms / (pull / penalty).max()))
        if float(penalty @ point.norms) <= bound * (1 + ACCURACY):
            break
        moved = _step(constraints, penalty, point, slack)
        if moved is None:
            break
        point, slack = least_norm(constraints, moved[0]), moved[1]
    return _in_rows(point), bound


def _in_rows(point: Feasible) -> tuple[Tensor, ...]:
    return tuple(weights.contiguous() for weights in point.weights)


class _System:
    """diag(barrier) + the block sums of (QQᵀ) ∘ (WWᵀ), for the bases Q and W = B/√η.

    A neuron on its way out has a row that the barrier dominates. It follows the others and barely
    moves them, so only the strong rest are factorised, and they are soon just the support.
    """

    def __init__(self, constraints: Sequence[Constraint], point: Feasible, barrier: Tensor) -> None:
        # Qᵀ and Wᵀ: with the long axis last, their thin products take a third of the time.
        self.parts = [
            (c.owner, basis, weights.T / point.eta[c.owner].sqrt())
            for c, basis, weights in zip(constraints, point.bases, point.weights, strict=True)
        ]
        leverage = torch.zeros_like(barrier)
        for owner, q, _ in self.parts:
            leverage.index_add_(0, owner, q.square().sum(0))
        curvature = leverage * point.norms**2 / point.eta  # no less than the Hessian's diagonal
        self.barrier, self.diagonal = barrier, barrier + curvature
        self.is_strong = curvature > FAINT * barrier
        self.strong = self.is_strong.nonzero().flatten()

    def strong_block(self) -> Tensor:
        block = torch.diag(self.barrier[self.strong])
        for owner, q, w in self.parts:
            rows = self.is_strong[owner].nonzero().flatten()
            square = gram(q.index_select(1, rows)).mul_(gram(w.index_select(1, rows)))
            block += block_sum(square, torch.searchsorted(self.strong, owner[rows]), len(block))
        return block

    def solve(self, factor: Tensor, right: Tensor) -> Tensor:
        """One symmetric Gauss–Seidel sweep: the faint neurons, the strong, the faint again."""
        change = torch.where(self.is_strong, 0.0, right / self.diagonal)
        solved = cholesky_solve(factor, (right - self._times(change))[self.strong, None])[:, 0]
        change.index_copy_(0, self.strong, solved)
        return torch.where(
            self.is_strong, change, change + (right - self._times(change)) / self.diagonal
        )

    def _times(self, change: Tensor) -> Tensor:
        product = self.barrier * change
        for owner, q, w in self.parts:
            product.index_add_(0, owner, ((w * change[owner]) @ q.T @ q).mul_(w).sum(0))
        return product


def _step(
    constraints: Sequence[Constraint], penalty: Tensor, point: Feasible, slack: Tensor
) -> tuple[Tensor, Tensor] | None:
    """Mehrotra's step towards ∇f = slack and η·slack = 0, in changes relative to each."""
    eta = point.eta
    products = eta * slack
    system = _System(constraints, point, products)
    factor = cholesky(system.strong_block())
    if factor is None:
        return None
    descent = (point.norms**2 / eta - penalty**2 * eta) / 2

    def towards(goal: Tensor) -> tuple[Tensor, Tensor]:
        change = system.solve(factor, descent + goal)
        return change, goal / products - 1 - change

    change, slack_change = towards(torch.zeros_like(eta))
    reached = products * _advance(change, 1.0) * _advance(slack_change, 1.0)
    centre = products.mean() * (reached.mean() / products.mean()).clamp(0.1, 1) ** 2
    centre = centre.maximum(0.1 * (descent + products).abs().mean())
    change, slack_change = towards(centre - products * change * slack_change)
    return eta * _advance(change, TO_BOUNDARY), slack * _advance(slack_change, TO_BOUNDARY)


def _advance(change: Tensor, limit: float) -> Tensor:
    """1 + t·change for the largest t ≤ 1 that takes no more than `limit` from any entry."""
    return 1 + change * (limit / max(-float(change.min()), limit))
