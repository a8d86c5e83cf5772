"""The equality-constrained lasso (Theorem 10), solved on as few neurons as Theorem 11 promises."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tp_mtlasso.errors import InfeasibleError
from tp_mtlasso.numerics.solvers.constraints import (
    FEASIBLE_RTOL,
    RANK_RTOL,
    Constraint,
    block_norms,
    column_lengths,
)
from tp_mtlasso.numerics.solvers.duality import inner
from tp_mtlasso.numerics.solvers.problem import Fit, block_sum
from tp_mtlasso.utils.linalg import cholesky, gram

Weights = tuple[Tensor, ...]  # one P×D matrix for each constraint
# A method takes the constraints, the penalty weights and a limit on its steps. It returns feasible
# weights and a lower bound on the optimal cost.
Method = Callable[[Sequence[Constraint], Tensor, int], tuple[Weights, float]]


def solve_equality(
    constraints: Sequence[Constraint], penalty: Tensor, method: Method, tol: float, max_steps: int
) -> Fit:
    """Minimise Σₖ ωₖ‖Bₖ‖ subject to the constraints, then remove the redundant neurons.

    `method` finds an optimum, which may be dense. `penalty` holds ωₖ, and `tol` is the relative
    duality gap at which the fit counts as converged.

    Raises:
        InfeasibleError: No weights meet the constraints.
    """
    unreachable = sum(c.unreachable_energy for c in constraints) ** 0.5
    target_norm = (unreachable**2 + sum(inner(c.targets, c.targets) for c in constraints)) ** 0.5
    if unreachable > FEASIBLE_RTOL * target_norm:
        raise InfeasibleError(
            "No weights reproduce the targets: the best leave a relative error of "
            f"{unreachable / target_norm:.2g}. Use a positive lam, or more features."
        )
    if not target_norm:
        zeros = tuple(penalty.new_zeros(len(c.owner), c.targets.shape[1]) for c in constraints)
        return Fit(zeros, torch.zeros_like(penalty), 0.0, 0.0, True)
    weights, bound = method([c.whiten() for c in constraints], penalty, max_steps)
    weights = _sparsify(constraints, penalty, weights, RANK_RTOL * target_norm, tol / 2)
    norms = block_norms(constraints, weights, len(penalty))
    cost = inner(penalty, norms)
    gap = max(1 - bound / cost, 0.0)
    feasible = _residual_norm(constraints, weights) <= FEASIBLE_RTOL * target_norm
    return Fit(weights, norms, cost, gap, feasible and gap <= tol)


def _sparsify(
    constraints: Sequence[Constraint],
    penalty: Tensor,
    weights: Weights,
    max_error: float,
    max_cost_rise: float,
) -> Weights:
    """Return nearly equivalent weights on as few neurons as possible.

    Negligible and linearly dependent neurons are removed, at the most aggressive thresholds that
    add at most `max_error` to ‖Y − XB‖ and at most the fraction `max_cost_rise` to the cost. If no
    threshold qualifies, `weights` is returned unchanged.
    """
    costs = penalty * block_norms(constraints, weights, len(penalty))
    max_error += _residual_norm(constraints, weights)
    for rtol, negligible_share in ((1e-4, 1e-6), (1e-6, 1e-8), (1e-7, 1e-10), (1e-7, 0.0)):
        sparse = _scale_neurons(constraints, weights, costs > negligible_share * costs.sum())
        sparse = _remove_dependent_neurons(constraints, penalty, sparse, rtol)
        norms = block_norms(constraints, sparse, len(penalty))
        repaired = tuple(
            _refit_on_support(c, b, norms) for c, b in zip(constraints, sparse, strict=True)
        )
        for candidate in (repaired, sparse):
            cost = inner(penalty, block_norms(constraints, candidate, len(penalty)))
            if (
                _residual_norm(constraints, candidate) <= max_error
                and cost <= (1 + max_cost_rise) * costs.sum()
            ):
                return candidate
    return weights


def _remove_dependent_neurons(
    constraints: Sequence[Constraint], penalty: Tensor, weights: Weights, rtol: float
) -> Weights:
    """Return weights in which the neurons' contributions XₖBₖ are linearly independent.

    Dependent neurons are zeroed and the others rescaled, so that XB stays the same and the cost
    does not rise. `rtol` is the relative singular value below which contributions are dependent.
    """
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
        contributes = overlaps.diagonal() > 0
        support, overlaps = support[contributes], overlaps[contributes][:, contributes]
        sizes = overlaps.diagonal().sqrt()
        null = _null_space(overlaps / sizes / sizes[:, None], rtol**2)
        factors = torch.zeros_like(penalty)
        factors[support] = (
            _follow_null_vectors(sizes, (penalty * norms)[support] / sizes, null) / sizes
        )
        weights = _scale_neurons(constraints, weights, factors)
        if not null.shape[1]:
            return weights


def _null_space(overlaps: Tensor, rtol: float) -> Tensor:
    """Return an orthonormal basis, as columns, of a positive semi-definite matrix's null space.

    Eigenvalues below `rtol` times the largest count as zero. Usually there are none, which a
    Cholesky factorisation shows at a tenth of the cost of an eigendecomposition.
    """
    shifted = overlaps.clone()
    shifted.diagonal().sub_(rtol * overlaps.norm())  # No eigenvalue exceeds the Frobenius norm.
    if cholesky(shifted) is not None:
        return overlaps[:, :0]
    strengths, directions = torch.linalg.eigh(overlaps)
    null: Tensor = directions[:, strengths < rtol * strengths[-1:]]
    return null


def _follow_null_vectors(sizes: Tensor, prices: Tensor, null: Tensor) -> Tensor:
    """Move `sizes` along each null vector until an entry reaches zero, and return the new sizes.

    This is Carathéodory's argument. Each move goes in the direction that does not raise the cost
    `prices @ sizes`, and removes one neuron.

    Args:
        sizes: The non-negative size of each neuron's contribution, of shape (K,).
        prices: The cost of each neuron per unit of size, of shape (K,).
        null: Orthonormal columns of length K: the changes of `sizes` that do not change the fit.
    """
    while null.shape[1]:
        direction = null[:, 0] if prices @ null[:, 0] <= 0 else -null[:, 0]
        distance, removed = torch.where(direction < 0, sizes / -direction, torch.inf).min(0)
        sizes = (sizes + distance * direction).clamp_min(0)
        # A Householder reflection leaves only the first basis vector able to move the removed
        # neuron. Dropping that vector then keeps the neuron at zero.
        reflector = null[removed] / null[removed].norm()
        reflector[0] += reflector[0].sign()
        null = torch.addr(null, null @ reflector, reflector / reflector[0].abs(), alpha=-1)[:, 1:]
        sizes[removed] = null[removed] = 0
    return sizes


def _refit_on_support(constraint: Constraint, weights: Tensor, norms: Tensor) -> Tensor:
    """Return the weights closest to `weights` that fit the targets best on the same neurons.

    The neurons in use are those whose entry in `norms` is not zero.
    """
    rows = norms[constraint.owner].nonzero().flatten()
    features = constraint.features[:, rows]
    lengths = column_lengths(features)
    residual = constraint.targets - features @ weights[rows]
    change = torch.linalg.pinv(features / lengths, rtol=RANK_RTOL) @ residual
    return weights.index_add(0, rows, change / lengths[:, None])


def _scale_neurons(constraints: Sequence[Constraint], weights: Weights, factors: Tensor) -> Weights:
    """Return the weights with each neuron's rows multiplied by its entry in `factors`."""
    pairs = zip(constraints, weights, strict=True)
    return tuple(b * factors[c.owner, None] + 0 for c, b in pairs)  # Adding 0 turns −0 into 0.


def _residual_norm(constraints: Sequence[Constraint], weights: Weights) -> float:
    """Return the norm of the constraints' residual, without the part that no weights can reach."""
    residuals = [c.targets - c.features @ b for c, b in zip(constraints, weights, strict=True)]
    return float(sum(inner(r, r) for r in residuals) ** 0.5)
