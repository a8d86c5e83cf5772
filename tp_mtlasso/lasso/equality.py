"""The equality problem of Theorem 10, with the narrow solution that Theorem 11 promises."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tp_mtlasso.errors import InfeasibleError
from tp_mtlasso.lasso.constraints import Constraint, square_root, whitened
from tp_mtlasso.lasso.duality import inner
from tp_mtlasso.lasso.problem import Fit, Problem

Weights = tuple[Tensor, ...]
Method = Callable[[Sequence[Constraint], Tensor, int], tuple[Weights, float]]

FEASIBLE_RTOL = 1e-5  # the largest ‖Y − XB‖/‖Y‖ that counts as equality
ROUNDING_RTOL = 1e-6  # how much a narrower solution may add to that, and to the cost


def solve_equality(
    problem: Problem, penalty: Tensor, method: Method, tol: float, max_steps: int
) -> Fit:
    """Minimises the cost by `method`, then removes the neurons that the optimum can spare."""
    roots = [square_root(term) for term in problem.terms]
    missed = problem.energy - sum(inner(targets, targets) for _, targets in roots)
    if missed > FEASIBLE_RTOL**2 * problem.energy:
        raise InfeasibleError(
            "No weights reproduce the targets: the best leave a relative error of "
            f"{(missed / problem.energy) ** 0.5:.2g}. Use a positive lam, or more features."
        )
    if not problem.energy:
        zeros = tuple(torch.zeros_like(term.cross) for term in problem.terms)
        return Fit(zeros, torch.zeros_like(penalty), 0.0, 0.0, True)
    constraints = [whitened(*root, t.owner) for root, t in zip(roots, problem.terms, strict=True)]
    weights, bound = method(constraints, penalty, max_steps)
    weights = _narrowest(problem, penalty, weights)
    norms = problem.norms(weights)
    cost = inner(penalty, norms)
    gap = max(1 - bound / cost, 0.0)
    feasible = _error(problem, weights) <= 2 * FEASIBLE_RTOL * problem.energy**0.5
    return Fit(weights, norms, cost, gap, feasible and gap <= tol)


def _narrowest(problem: Problem, penalty: Tensor, weights: Weights) -> Weights:
    """Rounds a solution as boldly as keeps its outputs and its cost."""
    costs = penalty * problem.norms(weights)
    allowed = _error(problem, weights) + ROUNDING_RTOL * problem.energy**0.5
    for rtol in (1e-4, 1e-6, 1e-7):
        large = (costs > rtol / 100 * costs.sum()).to(costs.dtype)
        rounded = independent(problem, penalty, _scaled(problem, weights, large), rtol)
        rounded = _repaired(problem, rounded)
        cost = inner(penalty, problem.norms(rounded))
        if _error(problem, rounded) <= allowed and cost <= (1 + ROUNDING_RTOL) * costs.sum():
            return rounded
    return independent(problem, penalty, weights, 1e-7)


def independent(problem: Problem, penalty: Tensor, weights: Weights, rtol: float) -> Weights:
    """Removes neurons until the atoms XₖBₖ are linearly independent, at no higher cost."""
    while True:
        pairs = zip(problem.terms, weights, strict=True)
        overlaps = problem.block_sums((b @ b.T).mul_(term.gram) for term, b in pairs)
        live = (overlaps.diagonal() > 0).nonzero().flatten()
        sizes = overlaps.diagonal()[live].sqrt()
        strengths, directions = torch.linalg.eigh(overlaps[live][:, live] / sizes / sizes[:, None])
        null = directions[:, strengths < rtol**2 * strengths[-1:]]
        prices = (penalty * problem.norms(weights))[live] / sizes
        factors = torch.zeros_like(penalty)
        factors[live] = _slide(sizes, prices, null) / sizes
        weights = _scaled(problem, weights, factors)
        if not null.shape[1]:
            return weights


def _slide(sizes: Tensor, prices: Tensor, null: Tensor) -> Tensor:
    """Carathéodory's argument: follow each null vector downhill until a size reaches zero."""
    while null.shape[1]:
        direction = null[:, 0] if prices @ null[:, 0] <= 0 else -null[:, 0]
        distance, gone = torch.where(direction < 0, sizes / -direction, torch.inf).min(0)
        sizes = (sizes + distance * direction).clamp_min(0)
        # Reflect the basis so that only its first vector moves that neuron, and drop that vector.
        mirror = null[gone] / null[gone].norm()
        mirror[0] += mirror[0].sign()
        null = torch.addr(null, null @ mirror, mirror / mirror[0].abs(), alpha=-1)[:, 1:]
        sizes[gone] = null[gone] = 0
    return sizes


def _repaired(problem: Problem, weights: Weights) -> Weights:
    """The nearest weights on the same support that fit the targets as well as it can."""
    norms, repaired = problem.norms(weights), []
    for term, matrix in zip(problem.terms, weights, strict=True):
        rows = (norms[term.owner] * term.gram.diagonal()).nonzero().flatten()
        gram = term.gram[rows][:, rows]
        scale = gram.diagonal().sqrt()[:, None]
        inverse = torch.linalg.pinv(gram / scale / scale.T, rtol=1e-12, hermitian=True)
        change = inverse @ ((term.cross[rows] - gram @ matrix[rows]) / scale) / scale
        repaired.append(matrix.index_add(0, rows, change))
    return tuple(repaired)


def _scaled(problem: Problem, weights: Weights, factors: Tensor) -> Weights:
    return tuple(b * factors[t.owner, None] for t, b in zip(problem.terms, weights, strict=True))


def _error(problem: Problem, weights: Weights) -> float:
    """‖Y − XB‖."""
    pairs = zip(problem.terms, weights, strict=True)
    square = problem.energy - sum(inner(2 * t.cross - t.gram @ b, b) for t, b in pairs)
    return float(max(square, 0.0) ** 0.5)
