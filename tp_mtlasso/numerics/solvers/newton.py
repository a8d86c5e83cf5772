"""Damped Newton steps on the function f(η) of `ridge.py`, under η ≥ 0, until the gap is small.

A plain Newton step grows a small η by at most half, and overshoots a large one. But a change Δη
turns the correlations R into exactly R' = R − M·Δη·R', and at the optimum ‖Rₖ'‖ = ωₖ. So the step
predicts R' by stretching each Rₖ to that length. This is Newton's method near the optimum, and it
is exact from any distance as long as the Rₖ keep their directions.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.numerics.solvers.duality import certify, duality_gap, inner
from tp_mtlasso.numerics.solvers.problem import Fit, Problem, block_sum
from tp_mtlasso.numerics.solvers.quadratic import bounded_step
from tp_mtlasso.numerics.solvers.ridge import RidgeSolution, solve_ridge
from tp_mtlasso.numerics.solvers.tuning import TUNING


@dataclass(frozen=True)
class Point:
    """The state of the Newton solver at one value of η.

    Attributes:
        eta: The variable ηₖ of each neuron, which is zero outside the support.
        ridges: The solved ridge regression of each term.
        correlation_norms: ‖Rₖ‖ for each neuron. At the optimum it equals ωₖ on the support, and is
            at most ωₖ elsewhere.
        distance: A measure of the distance from the optimum, at least the relative duality gap.
    """

    eta: Tensor
    ridges: tuple[RidgeSolution, ...]
    correlation_norms: Tensor
    distance: float

    def weights(self) -> list[Tensor]:
        """Return the lasso weights B = ηR at this point, one P×D matrix for each term."""
        # Adding 0 turns −0 into 0.
        return [r.correlations.mul(self.eta[r.term.owner, None]).add_(0) for r in self.ridges]


@dataclass(frozen=True)
class Objective:
    """The smooth, convex function f(η) whose minimum over η ≥ 0 solves one lasso problem."""

    problem: Problem
    lam: float
    penalty: Tensor

    def evaluate(self, eta: Tensor) -> Point | None:
        """Solve every term's ridge regression at `eta`, and return the solver's state there.

        The result is None if rounding has made one of the systems indefinite.
        """
        ridges, explained = [], 0.0
        for term in self.problem.terms:
            solved = solve_ridge(term, self.lam, eta)
            if solved is None:
                return None
            ridges.append(solved)
            rows = solved.active
            explained += inner(
                _row_dots(term.cross, solved.correlations, rows), eta[term.owner[rows]]
            )
        correlation_norms = self.problem.norms([r.correlations for r in ridges])
        cost = inner(eta * correlation_norms, self.penalty)
        alignment = inner(eta * correlation_norms, correlation_norms)
        loss = (self.problem.energy - explained - self.lam * alignment) / 2
        _, gap = duality_gap(
            self.lam, loss, cost, alignment, float((correlation_norms / self.penalty).max())
        )
        # With a single neuron, the gap is quadratic in the weights' error and so understates it.
        # The imbalance is always linear in that error.
        imbalance = abs(1 - alignment / cost) if cost else 0.0
        return Point(eta, tuple(ridges), correlation_norms, max(gap, imbalance))

    def change(self, old: Point, new: Point) -> float:
        """Return f(new) − f(old), the change of the objective between two points.

        It is computed as ½ Σₖ Δηₖ(ωₖ² − ⟨Rₖ, Rₖ'⟩), which is exact and avoids cancellation.
        """
        slope = self.penalty.square()
        eta_change = new.eta - old.eta
        for a, b in zip(old.ridges, new.ridges, strict=True):
            rows = eta_change[a.term.owner].nonzero().flatten()
            slope.index_add_(
                0, a.term.owner[rows], _row_dots(a.correlations, b.correlations, rows), alpha=-1
            )
        return inner(eta_change, slope) / 2

    def working_set(self, point: Point) -> Tensor:
        """Return the indices of the neurons that the next Newton step may change.

        The support comes first, then the neurons that most violate the condition ‖Rₖ‖ ≤ ωₖ.
        """
        support = point.eta.nonzero().flatten()
        violation = torch.where(point.eta > 0, 0.0, point.correlation_norms / self.penalty)
        count = min(int((violation > 1).sum()), max(TUNING.entering_neurons, 2 * len(support)))
        return torch.cat([support, violation.topk(count).indices.sort().values])

    def hessian(self, point: Point, neurons: Tensor) -> Tensor:
        """Return f's Hessian on the working set `neurons`, with each Rₖ scaled to unit length."""
        position = neurons.new_full((self.problem.width,), -1)
        position[neurons] = torch.arange(len(neurons), device=neurons.device)
        joining = (position >= 0) & (point.eta == 0)
        lengths = torch.where(point.correlation_norms > 0, point.correlation_norms, 1.0)
        parts = []
        for solved in point.ridges:
            owner = solved.term.owner
            entering = joining[owner].nonzero().flatten()
            owners = position[owner[torch.cat([solved.active, entering])]]
            parts.append(block_sum(solved.curvature(entering, lengths), owners, len(neurons)))
        return sum(parts[1:], parts[0])


def minimise_newton(
    problem: Problem, lam: float, penalty: Tensor, start: Tensor | None, tol: float, max_steps: int
) -> Fit:
    """Minimise the multi-task lasso by damped Newton steps, and return the certified fit.

    `penalty` holds ωₖ, and `start` is a guess of each ‖Bₖ‖, or None to start from zero. The steps
    end when the relative duality gap is safely below `tol`, when they stall, or at `max_steps`.
    """
    objective = Objective(problem, lam, penalty)
    point = None if start is None else objective.evaluate(start / penalty)
    if point is None or not point.distance >= 0:  # There is no guess, or it overflows.
        point = objective.evaluate(torch.zeros_like(penalty))
    assert point is not None  # At η = 0 there is no factorisation that could fail.
    damping, distances = TUNING.initial_damping, []
    for _ in range(max_steps):
        distances.append(point.distance)
        if point.distance <= tol / 2 or _has_stalled(distances, penalty.dtype):
            break
        next_point, damping = _step(objective, point, damping)
        if next_point is None:
            break
        point = next_point
    return certify(problem, lam, penalty, point.weights(), tol)


def _has_stalled(distances: list[float], dtype: torch.dtype) -> bool:
    """Return whether the solver has reached rounding level and stopped making progress.

    `distances` holds the distance from the optimum at every step so far.
    """
    earlier = min(distances[: -TUNING.stall_patience], default=math.inf)
    return earlier < torch.finfo(dtype).eps ** 0.5 and min(distances) > earlier / 2


def _step(objective: Objective, point: Point, damping: float) -> tuple[Point | None, float]:
    """Take one Newton step from `point`, raising the damping until the objective falls.

    Returns:
        The new point, or None if no damping lowers the objective, and the next step's damping.
    """
    neurons = objective.working_set(point)
    hessian = objective.hessian(point, neurons)
    useful = hessian.diagonal() > 0  # The other neurons have B = 0 for every η.
    scale = torch.where(useful, hessian.diagonal().rsqrt(), 1.0)
    hessian.mul_(scale).mul_(scale[:, None])
    penalty = objective.penalty[neurons]
    floor = -point.eta[neurons] * penalty / scale
    descent = torch.where(useful, (point.correlation_norms[neurons] - penalty) * scale, 2 * floor)
    while damping <= TUNING.max_damping:
        hessian.diagonal().fill_(1 + damping)
        step = bounded_step(hessian, descent, floor)
        if step is not None:
            eta = point.eta.index_copy(0, neurons, (step - floor) * scale / penalty)
            trial = objective.evaluate(eta)
            if trial is not None and objective.change(point, trial) < 0:
                return trial, max(damping / 10, 10 * torch.finfo(hessian.dtype).eps)
        damping *= 10
    return None, damping


def _row_dots(left: Tensor, right: Tensor, rows: Tensor) -> Tensor:
    """Return the dot product of `left[i]` and `right[i]` for each index i in `rows`."""
    return left[rows].mul_(right[rows]).sum(1)
