"""The equality problem of Theorem 10, with the narrow solution that Theorem 11 promises."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tp_mtlasso.errors import InfeasibleError
from tp_mtlasso.solvers.constraints import (
    FEASIBLE_RTOL,
    RANK_RTOL,
    Constraint,
    block_norms,
    column_lengths,
)
from tp_mtlasso.solvers.duality import inner
from tp_mtlasso.solvers.problem import Fit, block_sum
from tp_mtlasso.utils.linalg import cholesky, gram

Weights = tuple[Tensor, ...]
Method = Callable[[Sequence[Constraint], Tensor, int], tuple[Weights, float]]


def solve_equality(
    constraints: Sequence[Constraint], penalty: Tensor, method: Method, tol: float, max_steps: int
) -> Fit:
    """Minimises the cost by `method`, then removes the neurons that the optimum can spare."""
    missed = sum(c.missed for c in constraints) ** 0.5
    size = (missed**2 + sum(inner(c.targets, c.targets) for c in constraints)) ** 0.5
    if missed > FEASIBLE_RTOL * size:
        raise InfeasibleError(
            "No weights reproduce the targets: the best leave a relative error of "
            f"{missed / size:.2g}. Use a positive lam, or more features."
        )
    if not size:
        zeros = tuple(penalty.new_zeros(len(c.owner), c.targets.shape[1]) for c in constraints)
        return Fit(zeros, torch.zeros_like(penalty), 0.0, 0.0, True)
    weights, bound = method([c.whitened() for c in constraints], penalty, max_steps)
    weights = _narrowest(constraints, penalty, weights, RANK_RTOL * size, tol / 2)
    norms = block_norms(constraints, weights, len(penalty))
    cost = inner(penalty, norms)
    gap = max(1 - bound / cost, 0.0)
    feasible = _error(constraints, weights) <= FEASIBLE_RTOL * size
    return Fit(weights, norms, cost, gap, feasible and gap <= tol)


def _narrowest(
    constraints: Sequence[Constraint], penalty: Tensor, weights: Weights, error: float, rise: float
) -> Weights:
    """Rounds a solution as boldly as adds at most `error`, and a share `rise` to its cost."""
    costs = penalty * block_norms(constraints, weights, len(penalty))
    error += _error(constraints, weights)
    for rtol, dust in ((1e-4, 1e-6), (1e-6, 1e-8), (1e-7, 1e-10), (1e-7, 0.0)):
        rounded = _scaled(constraints, weights, costs > dust * costs.sum())
        rounded = _independent(constraints, penalty, rounded, rtol)
        norms = block_norms(constraints, rounded, len(penalty))
        repaired = tuple(_repaired(c, b, norms) for c, b in zip(constraints, rounded, strict=True))
        for candidate in (repaired, rounded):
            cost = inner(penalty, block_norms(constraints, candidate, len(penalty)))
            if _error(constraints, candidate) <= error and cost <= (1 + rise) * costs.sum():
                return candidate
    return weights


def _independent(
    constraints: Sequence[Constraint], penalty: Tensor, weights: Weights, rtol: float
) -> Weights:
    """Removes neurons until the atoms XₖBₖ are linearly independent, at no higher cost."""
    while True:
        norms = block_norms(constraints, weights, len(penalty))
        support = norms.nonzero().flatten()
        overlaps = norms.new_zeros(len(support), len(support))
        for c, matrix in zip(constraints, weights, strict=True):
            rows = norms[c.owner].nonzero().flatten()
            products = gram(c.features[:, rows]).mul_(gram(matrix[rows].T))
            overlaps += block_sum(
                products, torch.searchsorted(support, c.owner[rows]), len(support)
            )
        felt = overlaps.diagonal() > 0
        support, overlaps = support[felt], overlaps[felt][:, felt]
        sizes = overlaps.diagonal().sqrt()
        null = _null_space(overlaps / sizes / sizes[:, None], rtol**2)
        factors = torch.zeros_like(penalty)
        factors[support] = _slide(sizes, (penalty * norms)[support] / sizes, null) / sizes
        weights = _scaled(constraints, weights, factors)
        if not null.shape[1]:
            return weights


def _null_space(overlaps: Tensor, rtol: float) -> Tensor:
    """Usually there is none, which a Cholesky factor shows at a tenth of the cost."""
    shifted = overlaps.clone()
    shifted.diagonal().sub_(rtol * overlaps.norm())  # which no eigenvalue exceeds
    if cholesky(shifted) is not None:
        return overlaps[:, :0]
    strengths, directions = torch.linalg.eigh(overlaps)
    null: Tensor = directions[:, strengths < rtol * strengths[-1:]]
    return null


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


def _repaired(constraint: Constraint, weights: Tensor, norms: Tensor) -> Tensor:
    """The nearest weights on the same support that fit the targets as well as it can."""
    rows = norms[constraint.owner].nonzero().flatten()
    features = constraint.features[:, rows]
    lengths = column_lengths(features)
    residual = constraint.targets - features @ weights[rows]
    change = torch.linalg.pinv(features / lengths, rtol=RANK_RTOL) @ residual
    return weights.index_add(0, rows, change / lengths[:, None])


def _scaled(constraints: Sequence[Constraint], weights: Weights, factors: Tensor) -> Weights:
    pairs = zip(constraints, weights, strict=True)
    return tuple(b * factors[c.owner, None] + 0 for c, b in pairs)  # adding 0 turns −0 into 0


def _error(constraints: Sequence[Constraint], weights: Weights) -> float:
    """The part of ‖Y − XB‖ that other weights could remove."""
    residuals = [c.targets - c.features @ b for c, b in zip(constraints, weights, strict=True)]
    return float(sum(inner(r, r) for r in residuals) ** 0.5)
