"""Theorem 10 and equation 52 to the letter: no weighing, no damping, no refit.

Each layer is solved, cut and rebalanced before the next, which is what keeps the cost from rising.
"""

import math
import warnings
from dataclasses import replace

import torch
from torch import Tensor

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.statistics import collecting
from tp_mtlasso.errors import MTLassoWarning
from tp_mtlasso.graph.layer import HiddenLayer
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.model.checks import checked_run
from tp_mtlasso.model.state import Snapshot, tentatively
from tp_mtlasso.reconstruction.candidates import Candidate
from tp_mtlasso.reconstruction.ranks import Ranks
from tp_mtlasso.reconstruction.student import Student
from tp_mtlasso.regression.selection import Choice
from tp_mtlasso.size.size import Widths
from tp_mtlasso.solvers.backends import Solver, interpolate, minimise
from tp_mtlasso.solvers.problem import Fit, Problem, Term


def compress(
    start: Candidate,
    allowed: dict[int, Widths],
    lam_ratio: float,
    student: Student,
    calibration: Calibration,
    ranks: Ranks,
    solver: Solver,
) -> Candidate:
    """Go on from `start` with the layers at the positions that `allowed` has."""
    consumers = {port.module for i in allowed for port in student.layers[i].consumers}
    calibration.memory.check(calibration.schedule.sites(consumers), exact=True)
    layers, result = start.layers, start.sweep
    with tentatively(student.model):
        start.state.restore()
        for batch in calibration.samples.fit:
            checked_run(student.run, batch)
        for i in calibration.progress(allowed, "Solving"):
            layer = layers[i]
            sites = calibration.schedule.sites({port.module for port in layer.consumers})
            problem = _problem(layer, sites, calibration, ranks)
            fit = _solved(layer, problem, student.in_norms(layer), lam_ratio, solver)
            result.errors |= dict.fromkeys((site.name for site in sites), _error(problem, fit))
            _write(layer, sites, fit)
            kept = _rounded_up(fit.norms.cpu(), allowed[i])
            result.choices[student.layers[i]] = Choice(kept, fit.gap)
            layers = student.cut(layers, {layer: kept}, calibration.samples.probe)
        student.edit.round_off()
        return replace(start, state=Snapshot(student.model), layers=layers, cost=student.cost())


def _problem(
    layer: HiddenLayer, sites: list[Site], calibration: Calibration, ranks: Ranks
) -> Problem:
    """Φ and Ψ = VΦ for each of the consumers `sites`, and for each of its groups."""
    ports, terms = {port.module: port for port in layer.consumers}, []
    with collecting(calibration, sites, None, exact=True) as collector:
        for site in sites:
            regression = collector.regression(site, has_intercept=False, less_bias=True)
            ranks.note(layer, ports[site.module], regression)
            columns = ports[site.module].columns
            owner = (
                torch.arange(layer.width, device="cpu")
                .repeat_interleave(columns.shape[1])
                .to(columns)
            )
            grams = regression.moments.about_zero(1, columns.flatten()).as_gram().gram
            for gram, weights in zip(grams, regression.prior[:, columns.flatten()], strict=True):
                cross = gram @ weights
                terms.append(Term(gram, cross, float((weights * cross).sum()), owner))
    return Problem(tuple(terms), layer.width)


def _solved(
    layer: HiddenLayer, problem: Problem, penalty: Tensor, lam_ratio: float, solver: Solver
) -> Fit:
    lam = lam_ratio * problem.lam_max(penalty)
    if lam > 0:
        fit = minimise(problem, lam, penalty, solver=solver)
    else:
        fit = interpolate(problem, penalty, solver=solver)
    if not fit.converged:
        warnings.warn(
            f"The lasso of {layer.name!r} stopped at a duality gap of {fit.gap:.1e}, so the layer "
            "may be wider or dearer than it could be. The report's output error is "
            "measured, and holds.",
            MTLassoWarning,
            stacklevel=2,
        )
    return fit


def _write(layer: HiddenLayer, sites: list[Site], fit: Fit) -> None:
    ports, solved = {port.module: port for port in layer.consumers}, iter(fit.weights)
    for site in sites:
        matrix = site.adapter.matrix(site.module).clone()
        for group in matrix:
            group[ports[site.module].columns.flatten()] = next(solved).to(group)
        site.adapter.set_matrix(site.module, matrix)


def _error(problem: Problem, fit: Fit) -> float:
    loss = sum(
        term.energy + float((weights * (term.gram @ weights - 2 * term.cross)).sum())
        for term, weights in zip(problem.terms, fit.weights, strict=True)
    )
    return math.sqrt(max(loss, 0) / problem.energy) if problem.energy else 0.0


def _rounded_up(norms: Tensor, allowed: Widths) -> Tensor:
    """The support, with idle neurons added up to the next width that is allowed."""
    width = int(allowed[allowed >= int(norms.count_nonzero())][-1])
    return norms.argsort(descending=True, stable=True)[:width].sort().values
