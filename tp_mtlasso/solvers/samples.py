"""The lasso on features and targets themselves, forming no more of XᵀX than is worth it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.solvers.backends import minimise
from tp_mtlasso.solvers.duality import duality_gap, inner
from tp_mtlasso.solvers.problem import Fit, Problem, Term
from tp_mtlasso.utils import linalg

FIRST_WIDTH = 128
ROUGH_TOL = 0.03  # enough to see which neurons a working set lacks


@dataclass(frozen=True)
class Samples:
    """One least-squares term, before it is reduced to Gram matrices."""

    features: Tensor  # X, N×P
    targets: Tensor  # Y, N×D
    owner: Tensor  # the neuron that owns each of the P columns, in ascending order

    def problem(self) -> Problem:
        gram, cross = linalg.gram(self.features), self.features.T @ self.targets
        term = Term(gram, cross, inner(self.targets, self.targets), self.owner)
        return Problem((term,), int(self.owner[-1]) + 1)

    def norms(self, matrix: Tensor) -> Tensor:
        """The norm of each neuron's rows of a P×D matrix."""
        squares = matrix.new_zeros(int(self.owner[-1]) + 1)
        return squares.index_add_(0, self.owner, matrix.square().sum(1)).sqrt()


def minimise_samples(
    samples: Samples, lam: float, penalty: Tensor, start: Tensor | None, tol: float, max_steps: int
) -> Fit:
    """Solves on a growing set of neurons while that is cheaper than the whole Gram matrix."""
    (count, columns), tasks = samples.features.shape, samples.targets.shape[1]
    # A round costs two products with X, and some ten rounds must cost less than XᵀX.
    if len(penalty) > 16 * FIRST_WIDTH and 64 * min(tasks, count) < columns:
        return _by_working_sets(samples, lam, penalty, start, tol, max_steps)
    return minimise(samples.problem(), lam, penalty, start=start, tol=tol, max_steps=max_steps)


def _by_working_sets(
    samples: Samples, lam: float, penalty: Tensor, start: Tensor | None, tol: float, max_steps: int
) -> Fit:
    weights = samples.targets.new_zeros(len(samples.owner), samples.targets.shape[1])
    fit, excess = _judge(samples, lam, penalty, weights, samples.targets, tol)
    norms = fit.norms if start is None else start
    for _ in range(max_steps):
        if fit.converged:
            break
        width = min(2 * int(norms.count_nonzero()) + FIRST_WIDTH, len(penalty))
        chosen = torch.where(norms > 0, torch.inf, excess).topk(width).indices.sort().values
        rows = torch.isin(samples.owner, chosen).nonzero().flatten()
        owner = torch.searchsorted(chosen, samples.owner[rows])
        part = Samples(samples.features[:, rows], samples.targets, owner)
        last = int(((excess > 1) & (norms == 0)).sum()) <= width // 2
        goal = tol / 2 if last else max(tol / 2, ROUGH_TOL * fit.gap)
        solved = minimise(
            part.problem(), lam, penalty[chosen], start=norms[chosen], tol=goal, max_steps=max_steps
        )
        weights = torch.zeros_like(weights).index_copy_(0, rows, solved.weights[0])
        residual = samples.targets - part.features @ solved.weights[0]
        fit, excess = _judge(samples, lam, penalty, weights, residual, tol)
        if last and not (excess.index_fill(0, chosen, 0) > 1).any():
            break  # no other neuron can help, so any gap that is left is the inner solver's
        norms = fit.norms
    return fit


def _judge(
    samples: Samples, lam: float, penalty: Tensor, weights: Tensor, residual: Tensor, tol: float
) -> tuple[Fit, Tensor]:
    """The certificate on all neurons, and each one's ‖Rₖ‖/ωₖ."""
    pull = samples.features.T @ residual / lam
    norms, excess = samples.norms(weights), samples.norms(pull) / penalty
    loss, cost = inner(residual, residual) / 2, inner(penalty, norms)
    objective, gap = duality_gap(lam, loss, cost, inner(pull, weights), float(excess.max()))
    return Fit((weights,), norms, objective, gap, gap <= tol), excess
