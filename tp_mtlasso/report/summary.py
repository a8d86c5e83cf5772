"""Putting the chosen slim model in place, and saying what became of it."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace

from tp_mtlasso.data.pieces import count_of
from tp_mtlasso.data.samples import leading
from tp_mtlasso.errors import ModelError, MTLassoWarning
from tp_mtlasso.graph.layer import HiddenLayer
from tp_mtlasso.pipeline import Job
from tp_mtlasso.reconstruction.candidates import Outcome
from tp_mtlasso.report.report import LayerReport, PruningReport
from tp_mtlasso.report.warnings import doubts
from tp_mtlasso.search.sensitivity import Survey

_CURVE_POINTS = 32


def conclude(job: Job, outcome: Outcome, survey: Survey, *, exact: bool = False) -> PruningReport:
    if not math.isfinite(outcome.error):
        raise ModelError(
            "The slim model's output error is not finite, so nothing was changed. Check "
            "`error_fn`, and that the dense outputs are not all zero."
        )
    outcome.state.restore()
    fit_error = outcome.error
    if job.samples.validated:
        fitted = leading(job.samples.fit, sum(map(count_of, job.samples.validation)))
        fit_error = job.referee.error(fitted)
    report = PruningReport(
        layers=tuple(_layer(layer, outcome, survey) for layer in job.layers),
        skipped=job.skipped,
        output_error=outcome.error,
        fit_error=fit_error,
        cost_before=job.cost_before,
        cost_balanced=job.cost_balanced,
        cost_after=outcome.cost,
        cap_bound=outcome.cap_bound,
        macs_before=round(job.macs(job.macs.full)),
        macs_after=round(job.macs(outcome.widths)),
        params_before=round(job.parameters(job.parameters.full)),
        params_after=sum(parameter.numel() for parameter in job.model.parameters()),
    )
    return replace(report, warnings=tuple(doubts(job, outcome, report, exact=exact)))


def announce(report: PruningReport) -> None:
    for message in report.warnings:
        warnings.warn(message, MTLassoWarning, stacklevel=4)


def _layer(layer: HiddenLayer, outcome: Outcome, survey: Survey) -> LayerReport:
    choice = outcome.swept.choices.get(layer)
    errors = [outcome.swept.errors.get(port.name, math.nan) for port in layer.consumers]
    curve = dict(choice.curve) if choice else {}
    if layer in survey.curves and (losses := survey.curves[layer].own)[0] > 0:
        curve = dict(enumerate((losses / losses[0]).sqrt().tolist()))
    widths = sorted(curve.keys() - {0})
    shown = sorted({*widths[:: len(widths) // _CURVE_POINTS + 1], *widths[-2:]})
    rank_features, rank_targets, bound = survey.ranks.of(layer.name)
    return LayerReport(
        name=layer.name,
        width_before=layer.width * layer.unit,
        width_after=(len(choice.kept) if choice else layer.width) * layer.unit,
        homogeneous=layer.homogeneous,
        heads=layer.heads,
        rank_features=rank_features,
        rank_targets=rank_targets,
        bound=bound,
        error=max((error for error in errors if not math.isnan(error)), default=None),
        gap=choice.gap if choice else None,
        curve=tuple((width * layer.unit, curve[width]) for width in shown),
    )
