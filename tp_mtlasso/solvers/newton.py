"""Damped Newton steps on f(η) of `ridge`, under η ≥ 0, until the duality gap is small.

A plain Newton step grows a small η by half at most, and overshoots a large one. But a change Δη
leads exactly to R' = R − M·Δη·R', and at the optimum ‖Rₖ'‖ = ωₖ. So the step predicts R' by
stretching each Rₖ to that length. This is Newton's method near the optimum, and is exact from any
distance while the Rₖ keep their directions.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.solvers.duality import certify, duality_gap, inner
from tp_mtlasso.solvers.problem import Fit, Problem, block_sum
from tp_mtlasso.solvers.quadratic import bounded_step
from tp_mtlasso.solvers.ridge import Ridge, ridge

MIN_ENTERING = 64
FIRST_DAMPING = 1e-3
MAX_DAMPING = 1e4
PATIENCE = 10


@dataclass(frozen=True)
class Point:
    """Everything that is known at one η."""

    eta: Tensor
    ridges: tuple[Ridge, ...]
    pull: Tensor  # ‖Rₖ‖, which at the optimum is ωₖ on the support and no more elsewhere
    distance: float  # from the optimum: the relative duality gap, or more

    def weights(self) -> list[Tensor]:
        # Adding 0 turns −0 into 0.
        return [r.pull.mul(self.eta[r.term.owner, None]).add_(0) for r in self.ridges]


@dataclass(frozen=True)
class Objective:
    """f(η) for one problem."""

    problem: Problem
    lam: float
    penalty: Tensor

    def at(self, eta: Tensor) -> Point | None:
        ridges, explained = [], 0.0
        for term in self.problem.terms:
            solved = ridge(term, self.lam, eta)
            if solved is None:
                return None
            ridges.append(solved)
            rows = solved.active
            explained += inner(_row_dots(term.cross, solved.pull, rows), eta[term.owner[rows]])
        pull = self.problem.norms([r.pull for r in ridges])
        cost, aligned = inner(eta * pull, self.penalty), inner(eta * pull, pull)
        loss = (self.problem.energy - explained - self.lam * aligned) / 2
        _, gap = duality_gap(self.lam, loss, cost, aligned, float((pull / self.penalty).max()))
        # With a lone neuron the gap is quadratic in the weights' error. This is always linear.
        imbalance = abs(1 - aligned / cost) if cost else 0.0
        return Point(eta, tuple(ridges), pull, max(gap, imbalance))

    def change(self, old: Point, new: Point) -> float:
        """f(new) − f(old) = ½ Σ Δηₖ(ωₖ² − ⟨Rₖ, Rₖ'⟩), which is exact and does not cancel."""
        slope, moved = self.penalty.square(), new.eta - old.eta
        for a, b in zip(old.ridges, new.ridges, strict=True):
            rows = moved[a.term.owner].nonzero().flatten()
            slope.index_add_(0, a.term.owner[rows], _row_dots(a.pull, b.pull, rows), alpha=-1)
        return inner(moved, slope) / 2

    def working_set(self, point: Point) -> Tensor:
        """The support, then the neurons that most want to join it."""
        support = point.eta.nonzero().flatten()
        excess = torch.where(point.eta > 0, 0.0, point.pull / self.penalty)
        count = min(int((excess > 1).sum()), max(MIN_ENTERING, 2 * len(support)))
        return torch.cat([support, excess.topk(count).indices.sort().values])

    def hessian(self, point: Point, neurons: Tensor) -> Tensor:
        """The Hessian among a working set, with each Rₖ at unit length."""
        place = neurons.new_full((self.problem.width,), -1)
        place[neurons] = torch.arange(len(neurons), device=neurons.device)
        joining = (place >= 0) & (point.eta == 0)
        lengths = torch.where(point.pull > 0, point.pull, 1.0)
        parts = []
        for solved in point.ridges:
            owner = solved.term.owner
            entering = joining[owner].nonzero().flatten()
            owners = place[owner[torch.cat([solved.active, entering])]]
            parts.append(block_sum(solved.curvature(entering, lengths), owners, len(neurons)))
        return sum(parts[1:], parts[0])


def newton(
    problem: Problem, lam: float, penalty: Tensor, start: Tensor | None, tol: float, max_steps: int
) -> Fit:
    """Minimises the lasso from `start`, a guess of each ‖Bₖ‖."""
    objective = Objective(problem, lam, penalty)
    point = None if start is None else objective.at(start / penalty)
    if point is None or not point.distance >= 0:  # no guess, or one that overflows
        point = objective.at(torch.zeros_like(penalty))
    assert point is not None  # at η = 0 there is nothing to factorise
    damping, distances = FIRST_DAMPING, []
    for _ in range(max_steps):
        distances.append(point.distance)
        if point.distance <= tol / 2 or _stalled(distances, penalty.dtype):
            break
        moved, damping = _step(objective, point, damping)
        if moved is None:
            break
        point = moved
    return certify(problem, lam, penalty, point.weights(), tol)


def _stalled(distances: list[float], dtype: torch.dtype) -> bool:
    """Whether the latest steps have only wandered in the rounding noise."""
    earlier = min(distances[:-PATIENCE], default=math.inf)
    return earlier < torch.finfo(dtype).eps ** 0.5 and min(distances) > earlier / 2


def _step(objective: Objective, point: Point, damping: float) -> tuple[Point | None, float]:
    """A point with a lower f, if rounding leaves one to be found, and the next damping."""
    neurons = objective.working_set(point)
    hessian = objective.hessian(point, neurons)
    useful = hessian.diagonal() > 0  # the others have B = 0 whatever their η
    scale = torch.where(useful, hessian.diagonal().rsqrt(), 1.0)
    hessian.mul_(scale).mul_(scale[:, None])
    penalty = objective.penalty[neurons]
    floor = -point.eta[neurons] * penalty / scale
    descent = torch.where(useful, (point.pull[neurons] - penalty) * scale, 2 * floor)
    while damping <= MAX_DAMPING:
        hessian.diagonal().fill_(1 + damping)
        step = bounded_step(hessian, descent, floor)
        if step is not None:
            eta = point.eta.index_copy(0, neurons, (step - floor) * scale / penalty)
            trial = objective.at(eta)
            if trial is not None and objective.change(point, trial) < 0:
                return trial, max(damping / 10, 10 * torch.finfo(hessian.dtype).eps)
        damping *= 10
    return None, damping


def _row_dots(left: Tensor, right: Tensor, rows: Tensor) -> Tensor:
    return left[rows].mul_(right[rows]).sum(1)
