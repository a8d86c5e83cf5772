"""The paper's exact method (Theorem 10 and equation 52), with no weighting, damping or refit.

Each layer is solved, cut and rebalanced before the next, which keeps the weight-decay cost from
rising.
"""

import math
import warnings
from dataclasses import replace

import torch
from torch import Tensor

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.statistics import collecting
from tp_mtlasso.compression.reconstruction.candidates import Candidate
from tp_mtlasso.compression.reconstruction.ranks import Ranks
from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.errors import MTLassoWarning
from tp_mtlasso.model.checks import run_and_check
from tp_mtlasso.model.state import Snapshot, tentatively
from tp_mtlasso.numerics.regression.selection import Choice
from tp_mtlasso.numerics.solvers.backends import Solver, interpolate, minimise
from tp_mtlasso.numerics.solvers.problem import Fit, Problem, Term
from tp_mtlasso.structure.graph.layer import HiddenLayer
from tp_mtlasso.structure.graph.sites import Site
from tp_mtlasso.structure.size import Widths


def compress(
    start: Candidate,
    allowed: dict[int, Widths],
    lam_ratio: float,
    student: Student,
    calibration: Calibration,
    ranks: Ranks,
    solver: Solver,
) -> Candidate:
    """Return `start` narrowed further by solving the paper's lasso for one layer after another.

    Args:
        start: The candidate to continue from. Its `sweep` record is updated in place.
        allowed: The allowed widths, in descending order, of each hidden layer to solve, by its
            index in `student.layers`.
        lam_ratio: The lasso's λ as a fraction of the smallest λ that drops every neuron. At 0, the
            outputs on the fitted samples are preserved.
        ranks: Records each layer's ranks for the report.
    """
    consumers = {port.module for i in allowed for port in student.layers[i].consumers}
    calibration.memory.check(calibration.schedule.sites(consumers), exact=True)
    layers, result = start.layers, start.sweep
    with tentatively(student.model):
        start.state.restore()
        for batch in calibration.samples.fit:
            run_and_check(student.run, batch)
        for i in calibration.track_progress(allowed, "Solving"):
            layer = layers[i]
            sites = calibration.schedule.sites({port.module for port in layer.consumers})
            problem = _build_problem(layer, sites, calibration, ranks)
            fit = _solve_lasso(layer, problem, student.in_norms(layer), lam_ratio, solver)
            result.errors |= dict.fromkeys(
                (site.name for site in sites), _relative_error(problem, fit)
            )
            _write_solution(layer, sites, fit)
            kept = _round_up_support(fit.norms.cpu(), allowed[i])
            result.choices[student.layers[i]] = Choice(kept, fit.gap)
            layers = student.cut(layers, {layer: kept}, calibration.samples.probe)
        student.transaction.round_off()
        return replace(start, state=Snapshot(student.model), layers=layers, cost=student.cost())


def _build_problem(
    layer: HiddenLayer, sites: list[Site], calibration: Calibration, ranks: Ranks
) -> Problem:
    """Return the multi-task lasso that reproduces the outputs of the consumers of `layer`.

    It has one term for each group of each consumer in `sites`, with the layer's activations Φ as
    features and Ψ = VΦ as targets, where V is the consumer's current weight.
    """
    ports, terms = {port.module: port for port in layer.consumers}, []
    with collecting(calibration, sites, None, exact=True) as collector:
        for site in sites:
            regression = collector.collect_regression(site, has_intercept=False, subtract_bias=True)
            ranks.record(layer, ports[site.module], regression)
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


def _solve_lasso(
    layer: HiddenLayer, problem: Problem, penalty: Tensor, lam_ratio: float, solver: Solver
) -> Fit:
    """Solve `problem` at `lam_ratio` times its largest useful λ, and warn if it does not converge.

    `penalty` weights each neuron's norm. At λ = 0 the result is the exact fit with the least
    penalty. `layer` is only named in the warning.
    """
    lam = lam_ratio * problem.lam_max(penalty)
    if lam > 0:
        fit = minimise(problem, lam, penalty, solver=solver)
    else:
        fit = interpolate(problem, penalty, solver=solver)
    if not fit.converged:
        warnings.warn(
            f"The lasso of {layer.name!r} stopped at a duality gap of {fit.gap:.1e}, so the layer "
            "may be wider, or have a higher weight-decay cost, than necessary. The output error in "
            "the report is measured, so it is still valid.",
            MTLassoWarning,
            stacklevel=2,
        )
    return fit


def _write_solution(layer: HiddenLayer, sites: list[Site], fit: Fit) -> None:
    """Write the lasso's solution into the weights with which `sites` read the hidden `layer`."""
    ports, solved = {port.module: port for port in layer.consumers}, iter(fit.weights)
    for site in sites:
        matrix = site.adapter.matrix(site.module).clone()
        for group in matrix:
            group[ports[site.module].columns.flatten()] = next(solved).to(group)
        site.adapter.set_matrix(site.module, matrix)


def _relative_error(problem: Problem, fit: Fit) -> float:
    """Return the norm of the fit's residual as a fraction of the norm of the targets."""
    loss = sum(
        term.energy + float((weights * (term.gram @ weights - 2 * term.cross)).sum())
        for term, weights in zip(problem.terms, fit.weights, strict=True)
    )
    return math.sqrt(max(loss, 0) / problem.energy) if problem.energy else 0.0


def _round_up_support(norms: Tensor, allowed: Widths) -> Tensor:
    """Return the sorted indices of the neurons to keep, given the norm of each one's weights.

    All neurons with a nonzero norm are kept, and others are added up to the next `allowed` width.
    """
    width = int(allowed[allowed >= int(norms.count_nonzero())][-1])
    return norms.argsort(descending=True, stable=True)[:width].sort().values
