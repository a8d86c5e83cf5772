"""The certificate: how far weights can be from the optimum, whichever solver found them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tp_mtlasso.lasso.problem import Fit, Problem


def duality_gap(
    problem: Problem,
    lam: float,
    penalty: Tensor,
    weights: Sequence[Tensor],
    pulls: Sequence[Tensor],
) -> tuple[float, float]:
    """The objective and the relative gap, given the pulls R = (C − GB)/λ.

    The dual point is the residual, shrunk until ‖Rₖ‖ ≤ ωₖ. The gap is written as a sum of
    non-negative parts, because primal minus dual would cancel in float32.
    """
    explained = sum(inner(t.cross, b) for t, b in zip(problem.terms, weights, strict=True))
    aligned = sum(inner(r, b) for r, b in zip(pulls, weights, strict=True))
    cost = inner(penalty, problem.norms(weights))
    shrink = 1 / max(float((problem.norms(pulls) / penalty).max()), 1.0)
    loss = max(problem.energy - explained - lam * aligned, 0.0) / 2
    objective = loss + lam * cost
    gap = (1 - shrink) ** 2 * loss + lam * abs(cost - shrink * aligned)
    return objective, gap / objective if objective else 0.0


def certify(
    problem: Problem, lam: float, penalty: Tensor, weights: Sequence[Tensor], tol: float
) -> Fit:
    """Judges weights from the problem alone, trusting nothing else that a solver computed."""
    pulls = []
    for term, matrix in zip(problem.terms, weights, strict=True):
        rows = matrix.any(1).nonzero().flatten()
        gram = term.gram if len(rows) == len(matrix) else term.gram.index_select(0, rows)
        pulls.append(torch.addmm(term.cross, gram.T, matrix[rows], alpha=-1).div_(lam))
    objective, gap = duality_gap(problem, lam, penalty, weights, pulls)
    return Fit(tuple(weights), problem.norms(weights), objective, gap, gap <= tol)


def inner(left: Tensor, right: Tensor) -> float:
    return float((left * right).sum())
