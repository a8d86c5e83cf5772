"""Theorem 10 and equation 52 to the letter: no weighing, no damping, no refit.

Each layer is solved, cut and rebalanced before the next, which is what keeps the cost from rising.
"""

from __future__ import annotations

import math
import warnings
from dataclasses import replace

import torch
from torch import Tensor

from tp_mtlasso.calibration.statistics import collecting
from tp_mtlasso.errors import InfeasibleError, MTLassoWarning
from tp_mtlasso.graph.adapters import adapter_of
from tp_mtlasso.graph.layer import HiddenLayer
from tp_mtlasso.model.checks import checked_run
from tp_mtlasso.model.state import Snapshot, tentatively
from tp_mtlasso.pipeline import Job
from tp_mtlasso.reconstruction.candidates import Outcome, checked_cut, cost_limit, judged
from tp_mtlasso.reconstruction.ranks import Ranks
from tp_mtlasso.regression.selection import Choice
from tp_mtlasso.search.allocation import Widths
from tp_mtlasso.search.widths import Target
from tp_mtlasso.solvers.backends import interpolate, minimise
from tp_mtlasso.solvers.problem import Fit, Problem, Term

_ROUNDING = 1e-6  # of the cost, which at the optimum comes out the same


def compress(
    job: Job, start: Outcome, ladders: dict[int, Widths], target: Target, ranks: Ranks
) -> Outcome:
    """Go on from `start` with the layers at the positions that `ladders` has."""
    consumers = {port.module for i in ladders for port in job.layers[i].consumers}
    job.footprint.check(job.sites(consumers), exact=True)
    layers, swept = start.layers, start.swept
    with tentatively(job.model):
        start.state.restore()
        for batch in job.samples.fit:
            checked_run(job.run, batch)
        for i in job.progress(ladders, "Solving"):
            layer = layers[i]
            problem, penalty = _problem(job, layer, ranks), job.in_norms(layer)
            fit = _solved(job, layer, problem, penalty, target)
            swept.errors.update(
                dict.fromkeys((p.name for p in layer.consumers), _error(problem, fit))
            )
            _write(job, layer, fit)
            kept = _rounded_up(fit.norms.cpu(), ladders[i])
            swept.choices[job.layers[i]] = Choice(kept, fit.gap)
            layers = checked_cut(job, layers, {layer: kept})
        job.bench.round_off()
        outcome = replace(start, state=Snapshot(job.model), layers=layers, cost=job.cost())
    if outcome.cost > (1 + _ROUNDING) * cost_limit(job):
        raise InfeasibleError(
            f"With `{target.kind}` the cost would be {outcome.cost / job.cost_before:.4g} of the "
            f"dense model's, above `max_cost_ratio`. The theorem bounds it for homogeneous layers "
            "only: pass homogeneous_only=True, or max_cost_ratio=None."
        )
    return judged(job, outcome)


def _problem(job: Job, layer: HiddenLayer, ranks: Ranks) -> Problem:
    """Φ and Ψ = VΦ for each consumer, in the order of the sweep, and for each of its groups."""
    ports = {port.module: port for port in layer.consumers}
    sites, terms = job.sites(ports), []
    with collecting(job.calibration, sites, None, exact=True) as collector:
        for site in sites:
            regression = collector.regression(site, has_intercept=False, less_bias=True)
            ranks.note(layer, ports[site.module], regression, job.settings.rank_rtol)
            columns = ports[site.module].columns
            owner = torch.arange(layer.width).repeat_interleave(columns.shape[1]).to(columns)
            grams = regression.moments.about_zero(1, columns.flatten()).as_gram().gram
            for gram, weights in zip(grams, regression.prior[:, columns.flatten()], strict=True):
                cross = gram @ weights
                terms.append(Term(gram, cross, float((weights * cross).sum()), owner))
    return Problem(tuple(terms), layer.width)


def _solved(job: Job, layer: HiddenLayer, problem: Problem, penalty: Tensor, target: Target) -> Fit:
    lam = target.value * problem.lam_max(penalty)
    if lam > 0:
        fit = minimise(problem, lam, penalty, solver=job.settings.solver)
    else:
        fit = interpolate(problem, penalty, solver=job.settings.solver)
    if not fit.converged:
        warnings.warn(
            f"The lasso of {layer.name!r} stopped at a duality gap of {fit.gap:.1e}, so the layer "
            "may be wider or dearer than it could be. The report's output error is "
            "measured, and holds.",
            MTLassoWarning,
            stacklevel=2,
        )
    return fit


def _write(job: Job, layer: HiddenLayer, fit: Fit) -> None:
    ports, solved = {port.module: port for port in layer.consumers}, iter(fit.weights)
    for site in job.sites(ports):
        matrix = adapter_of(site.module).matrix(site.module).clone()
        for group in matrix:
            group[ports[site.module].columns.flatten()] = next(solved).to(group)
        site.adapter.set_matrix(site.module, matrix)


def _error(problem: Problem, fit: Fit) -> float:
    loss = sum(
        term.energy + float((weights * (term.gram @ weights - 2 * term.cross)).sum())
        for term, weights in zip(problem.terms, fit.weights, strict=True)
    )
    return math.sqrt(max(loss, 0) / problem.energy) if problem.energy else 0.0


def _rounded_up(norms: Tensor, ladder: Widths) -> Tensor:
    """The support, with idle neurons added up to the next width that is allowed."""
    width = int(ladder[ladder >= int(norms.count_nonzero())][-1])
    return norms.argsort(descending=True, stable=True)[:width].sort().values
