"""A sequence of lassos that narrows a layer until about a given number of neurons remain."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.numerics.regression.greedy import block_quadratics
from tp_mtlasso.numerics.regression.least_squares import LeastSquares
from tp_mtlasso.numerics.regression.tuning import TUNING
from tp_mtlasso.numerics.solvers.backends import Solver, minimise
from tp_mtlasso.numerics.solvers.problem import Problem, Term
from tp_mtlasso.utils.linalg import cholesky_inverse

# Each feature's variance is raised by this fraction, which keeps single precision safe.
_JITTER = 1e-4


@dataclass(frozen=True)
class Shortlist:
    """The neurons to which one lasso gave non-zero weights."""

    neurons: Tensor  # their indices, in ascending order
    norms: Tensor  # ‖wₖ‖‖vₖ‖ of each, up to a common factor
    gap: float | None = None  # the lasso's relative duality gap, or None if no lasso was solved


def lasso_path(
    terms: Sequence[LeastSquares],
    in_norms: Tensor,
    target_width: int,
    min_width: int,
    *,
    reweight: bool,
    solver: Solver,
) -> Iterator[Shortlist]:
    """Yield ever smaller sets of neurons, by solving each lasso on the survivors of the last.

    The path ends when at most `target_width` neurons remain, or when no suitable λ is found.

    Args:
        terms: The regressions that read the neurons.
        in_norms: The norm ‖wₖ‖ of each neuron's in-weights.
        target_width: The number of neurons to come down to.
        min_width: No set with fewer neurons than this is yielded.
        reweight: Whether to divide each neuron's penalty by its ‖wₖ‖‖vₖ‖ in the last refit. The
            plain lasso penalises that product, and so shrinks the most important neurons most.
            Reweighting brings the penalty closer to a count of neurons.
        solver: The lasso solver.
    """
    problem, unit = _standardise(terms, len(in_norms))
    neurons = torch.arange(problem.width, device=in_norms.device)
    plain_penalty = (in_norms / unit / (in_norms / unit).max()).float().clamp(min=1e-12)
    boost = TUNING.initial_lam_boost
    while len(neurons) > target_width:
        problem, sizes, drop_losses = _fit_least_squares(problem)
        if not sizes.any():
            return
        penalty = plain_penalty[neurons]
        if reweight:
            variation = penalty * sizes
            penalty = penalty / (
                variation + TUNING.reweighting_offset * variation[variation > 0].median()
            )
        # Each neuron would leave the support at this λ if all the others stayed. Since others leave
        # too, a larger λ is needed, and `boost` is the factor that was needed last time.
        exit_lams = (drop_losses / (penalty * sizes)).nan_to_num(0, 0)
        thresholds = exit_lams.sort().values.clamp(min=1e-7 * float(exit_lams.max()))
        to_drop = len(neurons) - max(target_width, len(neurons) // 2)
        for _ in range(TUNING.max_lam_tries):
            lam = boost * float(thresholds[to_drop - 1])
            start = sizes * exit_lams / (exit_lams + lam)
            fit = minimise(
                problem,
                lam,
                penalty,
                start=start,
                tol=TUNING.lasso_gap,
                max_steps=TUNING.max_lasso_steps,
                solver=solver,
            )
            dropped = len(neurons) - len(fit.support)
            needed_boost = lam / float(thresholds[dropped - 1]) if dropped else 3 * boost
            if len(fit.support) < min_width:
                boost = min(max(needed_boost, boost / 2), 0.8 * boost)
                continue
            boost = min(max(needed_boost, boost / 2), 3 * boost)
            if dropped:
                break
        else:
            return
        norms = (fit.norms * plain_penalty[neurons])[fit.support]
        neurons, problem = neurons[fit.support], problem.restrict(fit.support)
        yield Shortlist(neurons, norms, fit.gap)


def _standardise(terms: Sequence[LeastSquares], width: int) -> tuple[Problem, Tensor]:
    """Convert regressions to a well-scaled, single-precision lasso problem over `width` neurons.

    If there are many tasks, they are randomly projected down to fewer.

    Returns:
        The problem, and for each neuron the scale by which its features were divided.
    """
    variances = [term.gram.diagonal().double().view(width, -1).mean(1) for term in terms]
    unit = torch.stack(variances).sum(0).sqrt()
    generator = torch.Generator().manual_seed(0)
    scaled = []
    for term in terms:
        owner = torch.arange(width, device=unit.device).repeat_interleave(len(term.gram) // width)
        cross = term.cross / unit[owner, None]
        scale = (1 / unit[owner]).to(term.gram)
        if cross.shape[1] > TUNING.max_lasso_tasks:
            shape = (cross.shape[1], TUNING.max_lasso_tasks)
            signs = torch.randint(2, shape, generator=generator, device="cpu") * 2 - 1
            cross = cross @ signs.to(cross) / math.sqrt(TUNING.max_lasso_tasks)
        gram = (term.gram * scale).mul_(scale[:, None]).float()
        gram.diagonal().mul_(1 + _JITTER)
        scaled.append((gram, cross, owner))
    size = max(float(cross.abs().max()) for _, cross, _ in scaled) or 1.0
    return Problem(tuple(Term(g, (c / size).float(), 0.0, o) for g, c, o in scaled), width), unit


def _fit_least_squares(problem: Problem) -> tuple[Problem, Tensor, Tensor]:
    """Fit unpenalised least squares on all of the problem's neurons, and measure each neuron.

    Returns:
        The problem, each neuron's ‖Bₖ‖, and the squared error that dropping it alone would add. The
        returned problem's energy is only what these neurons explain, so that a duality gap is
        relative to what the choice among them can change.
    """
    terms, weights, drop_losses = [], [], []
    for term in problem.terms:
        inverse = cholesky_inverse(torch.linalg.cholesky(term.gram))
        solved = inverse @ term.cross
        weights.append(solved)
        terms.append(Term(term.gram, term.cross, float((solved * term.cross).sum()), term.owner))
        drop_losses.append(block_quadratics(inverse, solved, problem.width))
    return (
        Problem(tuple(terms), problem.width),
        problem.norms(weights),
        torch.stack(drop_losses).sum(0),
    )
