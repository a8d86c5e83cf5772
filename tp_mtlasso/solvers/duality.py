"""The certificate: how far weights can be from the optimum, whichever solver found them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tp_mtlasso.solvers.problem import Fit, Problem


def duality_gap(
    lam: float, loss: float, cost: float, aligned: float, excess: float
) -> tuple[float, float]:
    """The objective and the relative gap.

    `loss` is ½‖Y − XB‖² and `cost` is Σ ωₖ‖Bₖ‖. With the pulls R = Xᵀ(Y − XB)/λ, `aligned` is
    ⟨R, B⟩ and `excess` is the largest ‖Rₖ‖/ωₖ. The dual point is the residual, shrunk until that is
    at most 1. The gap is a sum of non-negative parts, since primal minus dual would cancel.
    """
    shrink, loss = 1 / max(excess, 1.0), max(loss, 0.0)
    objective = loss + lam * cost
    gap = (1 - shrink) ** 2 * loss + lam * abs(cost - shrink * aligned)
    return objective, gap / objective if objective else 0.0


def certify(
    problem: Problem, lam: float, penalty: Tensor, weights: Sequence[Tensor], tol: float
) -> Fit:
    """Judges weights from the problem alone, trusting nothing else that a solver computed."""
    pulls, explained, aligned = [], 0.0, 0.0
    for term, matrix in zip(problem.terms, weights, strict=True):
        rows = matrix.any(1).nonzero().flatten()
        gram = term.gram if len(rows) == len(matrix) else term.gram.index_select(0, rows)
        used = matrix[rows]
        pulls.append(torch.addmm(term.cross, gram.T, used, alpha=-1).div_(lam))
        explained += inner(term.cross[rows], used)
        aligned += inner(pulls[-1][rows], used)
    norms, loss = problem.norms(weights), (problem.energy - explained - lam * aligned) / 2
    excess = float((problem.norms(pulls) / penalty).max())
    objective, gap = duality_gap(lam, loss, inner(penalty, norms), aligned, excess)
    return Fit(tuple(weights), norms, objective, gap, gap <= tol)


def inner(left: Tensor, right: Tensor) -> float:
    return float((left * right).sum())
