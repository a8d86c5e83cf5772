"""Following the lasso's path until about a given number of neurons are left."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.regression.greedy import block_quadratics
from tp_mtlasso.regression.least_squares import LeastSquares
from tp_mtlasso.solvers.backends import Solver, minimise
from tp_mtlasso.solvers.problem import Problem, Term
from tp_mtlasso.utils.linalg import cholesky_inverse

_MOST_TASKS = 128  # more are sketched down to this: a shortlist needs only each neuron's norm
_JITTER = 1e-4  # of each feature's variance, which keeps single precision safe
_GAP = 3e-3
_FIRST_BOOST = 2.5
_TRIES = 5  # at a λ that drops some neurons but not too many
_SOFTENING = 0.1  # of the median neuron, added to each before reweighting


@dataclass(frozen=True)
class Shortlist:
    """The support of one lasso."""

    neurons: Tensor  # ascending
    norms: Tensor  # ‖wₖ‖‖vₖ‖ of each, up to a common factor
    gap: float | None = None


def lasso_path(
    terms: Sequence[LeastSquares],
    in_norms: Tensor,
    aim: int,
    least: int,
    *,
    reweight: bool,
    solver: Solver,
) -> Iterator[Shortlist]:
    """Ever smaller supports on the way to `aim` neurons, and none of fewer than `least`.

    The plain lasso penalises ‖wₖ‖‖vₖ‖, and so shrinks most the neurons that matter most.
    Reweighting divides each penalty by that product in the last refit, which is nearer to counting.
    """
    problem, unit = _standardised(terms, len(in_norms))
    neurons = torch.arange(problem.width, device=in_norms.device)
    plain = (in_norms / unit / (in_norms / unit).max()).float().clamp(min=1e-12)
    boost = _FIRST_BOOST
    while len(neurons) > aim:
        problem, sizes, rises = _refitted(problem)
        if not sizes.any():
            return
        penalty = plain[neurons]
        if reweight:
            variation = penalty * sizes
            penalty = penalty / (variation + _SOFTENING * variation[variation > 0].median())
        # Were the others to stay, each neuron would leave the support at this λ. As they go too,
        # it takes more: `boost` is how much more it took last time.
        exits = (rises / (penalty * sizes)).nan_to_num(0, 0)
        thresholds = exits.sort().values.clamp(min=1e-7 * float(exits.max()))
        leaving = len(neurons) - max(aim, len(neurons) // 2)
        for _ in range(_TRIES):
            lam = boost * float(thresholds[leaving - 1])
            start = sizes * exits / (exits + lam)
            fit = minimise(problem, lam, penalty, start=start, tol=_GAP, max_steps=8, solver=solver)
            left = len(neurons) - len(fit.support)
            needed = lam / float(thresholds[left - 1]) if left else 3 * boost
            if len(fit.support) < least:
                boost = min(max(needed, boost / 2), 0.8 * boost)
                continue
            boost = min(max(needed, boost / 2), 3 * boost)
            if left:
                break
        else:
            return
        norms = (fit.norms * plain[neurons])[fit.support]
        neurons, problem = neurons[fit.support], problem.restricted(fit.support)
        yield Shortlist(neurons, norms, fit.gap)


def _standardised(terms: Sequence[LeastSquares], width: int) -> tuple[Problem, Tensor]:
    """The problem in single precision, with each neuron's features divided by the unit returned."""
    variances = [term.gram.diagonal().double().view(width, -1).mean(1) for term in terms]
    unit = torch.stack(variances).sum(0).sqrt()
    generator = torch.Generator().manual_seed(0)
    scaled = []
    for term in terms:
        owner = torch.arange(width, device=unit.device).repeat_interleave(len(term.gram) // width)
        cross, scale = term.cross / unit[owner, None], (1 / unit[owner]).to(term.gram)
        if cross.shape[1] > _MOST_TASKS:
            signs = (
                torch.randint(2, (cross.shape[1], _MOST_TASKS), generator=generator, device="cpu")
                * 2
                - 1
            )
            cross = cross @ signs.to(cross) / math.sqrt(_MOST_TASKS)
        gram = (term.gram * scale).mul_(scale[:, None]).float()
        gram.diagonal().mul_(1 + _JITTER)
        scaled.append((gram, cross, owner))
    size = max(float(cross.abs().max()) for _, cross, _ in scaled) or 1.0
    return Problem(tuple(Term(g, (c / size).float(), 0.0, o) for g, c, o in scaled), width), unit


def _refitted(problem: Problem) -> tuple[Problem, Tensor, Tensor]:
    """Least squares on all neurons: each one's ‖Bₖ‖, and the loss that dropping it would add.

    The problem comes back with just the energy that these neurons explain, so that a duality gap
    is relative to what the choice among them can change.
    """
    terms, weights, rises = [], [], []
    for term in problem.terms:
        inverse = cholesky_inverse(torch.linalg.cholesky(term.gram))
        weights.append(solved := inverse @ term.cross)
        terms.append(Term(term.gram, term.cross, float((solved * term.cross).sum()), term.owner))
        rises.append(block_quadratics(inverse, solved, problem.width))
    return Problem(tuple(terms), problem.width), problem.norms(weights), torch.stack(rises).sum(0)
