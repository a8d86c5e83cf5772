"""Random problems for the solver's tests, and oracles that share no code with it."""

import cvxpy as cp
import numpy as np
import torch

from tp_mtlasso.numerics.solvers.problem import Problem, Term


def regression(samples, columns, tasks, *, rank=None, seed=0):
    """Features, of low rank if asked, and targets that they reproduce."""
    random = np.random.default_rng(seed)
    features = random.standard_normal((samples, rank or columns))
    if rank:
        features = features @ random.standard_normal((rank, columns))
    return features, features @ random.standard_normal((columns, tasks))


def activations(samples, width, tasks, seed=0):
    """ReLU features of few inputs, which are as collinear as a trained layer's."""
    features = np.maximum(regression(samples, width, 1, rank=6, seed=seed)[0] + 0.5, 0)
    return features, features @ np.random.default_rng(seed + 1).standard_normal((width, tasks))


def as_problem(terms, width, dtype=torch.float64):
    """From triples of features, targets and each feature's owner."""
    parts = []
    for x, y, owner in terms:
        gram, cross = torch.tensor(x.T @ x, dtype=dtype), torch.tensor(x.T @ y, dtype=dtype)
        parts.append(Term(gram, cross, float(np.vdot(y, y)), torch.tensor(owner)))
    return Problem(tuple(parts), width)


def lam_max(features, targets):
    return np.linalg.norm(features.T @ targets, axis=1).max()


def true_gap(features, targets, lam, weights):
    """The relative duality gap, from its definition."""
    residual = targets - features @ weights
    primal = np.vdot(residual, residual) / 2 + lam * np.linalg.norm(weights, axis=1).sum()
    point = residual / max(1, lam_max(features, residual) / lam)
    return 1 - (np.vdot(point, targets) - np.vdot(point, point) / 2) / primal


def oracle(terms, lam, penalty):
    """The optimum and its weights, with the problem given to CVXPY as it is written on paper."""
    weights = [cp.Variable((x.shape[1], y.shape[1])) for x, y, _ in terms]
    cost = 0
    for neuron, price in enumerate(penalty):
        rows = [np.flatnonzero(owner == neuron) for _, _, owner in terms]
        owned = [cp.vec(b[r], order="C") for b, r in zip(weights, rows, strict=True) if len(r)]
        cost += price * cp.norm(cp.hstack(owned))
    residuals = [y - x @ b for (x, y, _), b in zip(terms, weights, strict=True)]
    if lam:
        program = cp.Problem(cp.Minimize(sum(map(cp.sum_squares, residuals)) / 2 + lam * cost))
    else:
        program = cp.Problem(cp.Minimize(cost), [r == 0 for r in residuals])
    return program.solve(solver=cp.CLARABEL), [b.value for b in weights]
