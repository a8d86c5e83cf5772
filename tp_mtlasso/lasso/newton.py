"""Damped Newton steps on f(η) of `ridge`, under η ≥ 0, until the duality gap is small."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.lasso.duality import certify, duality_gap, inner
from tp_mtlasso.lasso.problem import Fit, Problem, block_sum
from tp_mtlasso.lasso.quadratic import bounded_step
from tp_mtlasso.lasso.ridge import Ridge, ridge

MIN_ENTERING = 32
MAX_RETRIES = 12


@dataclass(frozen=True)
class Point:
    """Everything that is known at one η."""

    eta: Tensor
    ridges: tuple[Ridge, ...]
    pull: Tensor  # ‖Rₖ‖, which at the optimum is ωₖ on the support and no more elsewhere
    gap: float


@dataclass(frozen=True)
class Objective:
    """f(η) for one problem."""

    problem: Problem
    lam: float
    penalty: Tensor

    def at(self, eta: Tensor) -> Point | None:
        ridges = []
        for term in self.problem.terms:
            solved = ridge(term, self.lam, eta)
            if solved is None:
                return None
            ridges.append(solved)
        weights, pulls = [r.weights for r in ridges], [r.pull for r in ridges]
        _, gap = duality_gap(self.problem, self.lam, self.penalty, weights, pulls)
        return Point(eta, tuple(ridges), self.problem.norms(pulls), gap)

    def change(self, old: Point, new: Point) -> float:
        """f(new) − f(old) = ½ Σ Δηₖ(ωₖ² − ⟨Rₖ, Rₖ'⟩), which is exact and does not cancel."""
        slope = self.penalty.square()
        for a, b in zip(old.ridges, new.ridges, strict=True):
            slope.index_add_(0, a.term.owner, (a.pull * b.pull).sum(1), alpha=-1)
        return inner(new.eta - old.eta, slope) / 2

    def working_set(self, point: Point) -> Tensor:
        """The support, then the neurons that most want to join it."""
        support = point.eta.nonzero().flatten()
        excess = torch.where(point.eta > 0, 0.0, point.pull / self.penalty)
        count = min(int((excess > 1).sum()), max(MIN_ENTERING, len(support)))
        return torch.cat([support, excess.topk(count).indices.sort().values])

    def hessian(self, point: Point, neurons: Tensor) -> Tensor:
        place = neurons.new_full((self.problem.width,), -1)
        place[neurons] = torch.arange(len(neurons), device=neurons.device)
        joining = (place >= 0) & (point.eta == 0)
        parts = []
        for solved in point.ridges:
            owner = solved.term.owner
            entering = joining[owner].nonzero().flatten()
            owners = place[owner[torch.cat([solved.active, entering])]]
            if len(owners) == len(neurons) and bool(owners.diff().all()):
                parts.append(solved.curvature(entering))
            else:
                parts.append(block_sum(solved.curvature(entering), owners, len(neurons)))
        return sum(parts[1:], parts[0])


def newton(
    problem: Problem, lam: float, penalty: Tensor, start: Tensor | None, tol: float, max_steps: int
) -> Fit:
    """Minimises the lasso from `start`, a guess of each ‖Bₖ‖."""
    objective = Objective(problem, lam, penalty)
    point = None if start is None else objective.at(start / penalty)
    point = point or objective.at(torch.zeros_like(penalty))
    assert point is not None  # at η = 0 there is nothing to factorise
    damping = 1e-3
    for _ in range(max_steps):
        if point.gap <= tol / 2:
            break
        moved, damping = _step(objective, point, damping)
        if moved is None:
            break
        point = moved
    return certify(problem, lam, penalty, [r.weights for r in point.ridges], tol)


def _step(objective: Objective, point: Point, damping: float) -> tuple[Point | None, float]:
    """A point with a lower f, if rounding leaves one to be found, and the next damping."""
    neurons = objective.working_set(point)
    hessian = objective.hessian(point, neurons)
    limits = torch.finfo(hessian.dtype)
    scale = hessian.diagonal().clamp_min(limits.tiny).rsqrt()
    hessian.mul_(scale).mul_(scale[:, None])
    eta, pull, penalty = point.eta[neurons], point.pull[neurons], objective.penalty[neurons]
    descent = (pull - penalty) * (pull + penalty) / 2
    floor = -eta / scale
    for _ in range(MAX_RETRIES):
        hessian.diagonal().fill_(1 + damping)
        step = bounded_step(hessian, descent * scale, floor)
        if step is not None:
            moved = torch.where(step > floor, eta + step * scale, 0.0).clamp_min(0)
            trial = objective.at(point.eta.index_copy(0, neurons, moved))
            if trial is not None and objective.change(point, trial) < 0:
                return trial, max(damping / 10, 100 * limits.eps)
        damping = max(10 * damping, 1e-4)
    return None, damping
