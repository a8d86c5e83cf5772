"""The lasso on raw features and targets, which avoids forming all of XᵀX when that is expensive."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.numerics.solvers.backends import minimise
from tp_mtlasso.numerics.solvers.duality import duality_gap, inner
from tp_mtlasso.numerics.solvers.problem import Fit, Problem, Term
from tp_mtlasso.numerics.solvers.tuning import TUNING
from tp_mtlasso.utils import linalg


@dataclass(frozen=True)
class SampleTerm:
    """One least-squares term as raw features and targets, before it is reduced to Gram matrices."""

    features: Tensor  # X, N×P
    targets: Tensor  # Y, N×D
    owner: Tensor  # the neuron that owns each of the P columns, in ascending order

    def problem(self) -> Problem:
        """Compute XᵀX and XᵀY, and return them as a `Problem` with one term."""
        gram, cross = linalg.gram(self.features), self.features.T @ self.targets
        term = Term(gram, cross, inner(self.targets, self.targets), self.owner)
        return Problem((term,), int(self.owner[-1]) + 1)

    def norms(self, matrix: Tensor) -> Tensor:
        """Return the norm of each neuron's rows of a P×D matrix."""
        squares = matrix.new_zeros(int(self.owner[-1]) + 1)
        return squares.index_add_(0, self.owner, matrix.square().sum(1)).sqrt()


def minimise_samples(
    samples: SampleTerm,
    lam: float,
    penalty: Tensor,
    start: Tensor | None,
    tol: float,
    max_steps: int,
) -> Fit:
    """Minimise the multi-task lasso on raw features and targets, by the cheaper of two routes.

    With very many features and few tasks or samples, it solves on growing working sets of neurons.
    Otherwise it forms the whole Gram matrix. `start` is a guess of each ‖Bₖ‖, or None.
    """
    count, columns = samples.features.shape
    tasks = samples.targets.shape[1]
    # A round costs two products with X. Working sets pay if about ten rounds cost less than XᵀX.
    if len(penalty) > 16 * TUNING.working_set_margin and 64 * min(tasks, count) < columns:
        return _minimise_by_working_sets(samples, lam, penalty, start, tol, max_steps)
    return minimise(samples.problem(), lam, penalty, start=start, tol=tol, max_steps=max_steps)


def _minimise_by_working_sets(
    samples: SampleTerm,
    lam: float,
    penalty: Tensor,
    start: Tensor | None,
    tol: float,
    max_steps: int,
) -> Fit:
    """Minimise the lasso by solving it on growing subsets of the neurons, without forming XᵀX.

    Each round solves on the current support and the neurons most correlated with the residual, and
    then checks the duality gap on all neurons.
    """
    weights = samples.targets.new_zeros(len(samples.owner), samples.targets.shape[1])
    fit, dual_norms = _certify_samples(samples, lam, penalty, weights, samples.targets, tol)
    norms = fit.norms if start is None else start
    for _ in range(max_steps):
        if fit.converged:
            break
        width = min(2 * int(norms.count_nonzero()) + TUNING.working_set_margin, len(penalty))
        chosen = torch.where(norms > 0, torch.inf, dual_norms).topk(width).indices.sort().values
        rows = torch.isin(samples.owner, chosen).nonzero().flatten()
        owner = torch.searchsorted(chosen, samples.owner[rows])
        part = SampleTerm(samples.features[:, rows], samples.targets, owner)
        is_last_round = int(((dual_norms > 1) & (norms == 0)).sum()) <= width // 2
        goal = (
            tol / 2 if is_last_round else max(tol / 2, TUNING.working_set_gap_reduction * fit.gap)
        )
        solved = minimise(
            part.problem(), lam, penalty[chosen], start=norms[chosen], tol=goal, max_steps=max_steps
        )
        weights = torch.zeros_like(weights).index_copy_(0, rows, solved.weights[0])
        residual = samples.targets - part.features @ solved.weights[0]
        fit, dual_norms = _certify_samples(samples, lam, penalty, weights, residual, tol)
        if is_last_round and not (dual_norms.index_fill(0, chosen, 0) > 1).any():
            break  # No other neuron can help, so any remaining gap comes from the inner solver.
        norms = fit.norms
    return fit


def _certify_samples(
    samples: SampleTerm, lam: float, penalty: Tensor, weights: Tensor, residual: Tensor, tol: float
) -> tuple[Fit, Tensor]:
    """Compute the objective and duality gap of `weights` over all neurons, given their residual.

    Returns:
        The `Fit`, and each neuron's ‖XₖᵀE‖/(λωₖ) for the residual E = Y − XB. A neuron outside the
        support whose value exceeds 1 would lower the objective by joining it.
    """
    correlations = samples.features.T @ residual / lam
    norms = samples.norms(weights)
    dual_norms = samples.norms(correlations) / penalty
    loss = inner(residual, residual) / 2
    cost = inner(penalty, norms)
    objective, gap = duality_gap(
        lam, loss, cost, inner(correlations, weights), float(dual_norms.max())
    )
    return Fit((weights,), norms, objective, gap, gap <= tol), dual_norms
