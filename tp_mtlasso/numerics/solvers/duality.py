"""The duality gap, which bounds how far any solver's weights can be from the optimum."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tp_mtlasso.numerics.solvers.problem import Fit, Problem


def duality_gap(
    lam: float, loss: float, cost: float, alignment: float, dual_norm: float
) -> tuple[float, float]:
    """Return the lasso's objective, and its duality gap as a fraction of that objective.

    The dual point is the residual, scaled down until it is feasible. The gap is computed as a sum
    of non-negative parts, because subtracting the dual from the primal would lose its digits.
    Below, R = Xᵀ(Y − XB)/λ holds the correlations of the features with the residual.

    Args:
        lam: The penalty strength λ.
        loss: ½‖Y − XB‖².
        cost: Σₖ ωₖ‖Bₖ‖.
        alignment: The inner product ⟨R, B⟩.
        dual_norm: The largest ‖Rₖ‖/ωₖ, which is at most 1 if the residual is dual feasible.
    """
    shrink = 1 / max(dual_norm, 1.0)
    loss = max(loss, 0.0)
    objective = loss + lam * cost
    gap = (1 - shrink) ** 2 * loss + lam * abs(cost - shrink * alignment)
    return objective, gap / objective if objective else 0.0


def certify(
    problem: Problem, lam: float, penalty: Tensor, weights: Sequence[Tensor], tol: float
) -> Fit:
    """Compute the objective and duality gap of the given lasso weights, and return them as a `Fit`.

    Everything is recomputed from `problem`, so nothing else that a solver computed is trusted.
    `weights` has one P×D matrix for each term. The fit is converged if its gap is at most `tol`.
    """
    correlations, explained, alignment = [], 0.0, 0.0
    for term, matrix in zip(problem.terms, weights, strict=True):
        rows = matrix.any(1).nonzero().flatten()
        gram = term.gram if len(rows) == len(matrix) else term.gram.index_select(0, rows)
        used = matrix[rows]
        correlations.append(torch.addmm(term.cross, gram.T, used, alpha=-1).div_(lam))
        explained += inner(term.cross[rows], used)
        alignment += inner(correlations[-1][rows], used)
    norms = problem.norms(weights)
    loss = (problem.energy - explained - lam * alignment) / 2
    dual_norm = float((problem.norms(correlations) / penalty).max())
    objective, gap = duality_gap(lam, loss, inner(penalty, norms), alignment, dual_norm)
    return Fit(tuple(weights), norms, objective, gap, gap <= tol)


def inner(left: Tensor, right: Tensor) -> float:
    """Return the Frobenius inner product: the sum of the elementwise products."""
    return float((left * right).sum())
