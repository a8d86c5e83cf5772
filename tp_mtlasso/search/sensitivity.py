"""A look at the dense model before anything is cut.

A layer with several consumers needs one, since its neurons must be chosen before the sweep has
come to them all. So does a budget, which needs to know what each width of each layer would cost.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tp_mtlasso.calibration.statistics import collecting
from tp_mtlasso.data.samples import leading
from tp_mtlasso.graph.layer import HiddenLayer, Port, complement
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.pipeline import Job
from tp_mtlasso.reconstruction.fitting import kept_columns, pose, readings, write
from tp_mtlasso.reconstruction.ranks import Ranks
from tp_mtlasso.regression.least_squares import LeastSquares, Regression
from tp_mtlasso.regression.refit import refit

_TRIAL_SAMPLES = 64
_RUINOUS = 1e6
_LEAST_TRIAL_LOSS = 1e-3  # of all that a layer explains; less could be lost in rounding


@dataclass(frozen=True)
class Curve:
    """What a layer loses as it is narrowed."""

    order: Tensor  # its neurons, the first to go first
    own: Tensor  # the loss at its consumers, for each width from zero up
    sensitivity: float  # the squared output error for each unit of that

    @property
    def losses(self) -> Tensor:
        return self.own * self.sensitivity


@dataclass
class Survey:
    terms: dict[HiddenLayer, list[LeastSquares]] = field(default_factory=dict)
    curves: dict[HiddenLayer, Curve] = field(default_factory=dict)
    ranks: Ranks = field(default_factory=Ranks)


def survey(job: Job, layers: Collection[HiddenLayer], *, curves: bool) -> Survey:
    """The terms of those `layers` that have several consumers, and the curves of all if wanted."""
    found = Survey()
    read = readings(layer for layer in layers if curves or len(layer.consumers) > 1)
    sites = job.sites(read)
    if not sites:
        return found
    seen: dict[HiddenLayer, list[tuple[Site, Port, Regression]]] = defaultdict(list)
    with collecting(job.weighted, sites, None) as collector:
        for site in job.progress(sites, "Surveying"):
            regression = pose(collector, site, job.bench.frozen)
            for layer, port in read[site.module]:
                found.ranks.note(layer, port, regression, job.settings.rank_rtol)
                others = complement(port.columns, regression.prior.shape[1])
                found.terms.setdefault(layer, []).extend(regression.choice(port.columns, others))
                if curves:
                    seen[layer].append((site, port, replace(regression, held_out=None)))
                if len(seen[layer]) == len(layer.consumers):
                    found.curves[layer] = _curve(job, layer, found.terms[layer], seen.pop(layer))
                if len(layer.consumers) == 1:
                    del found.terms[layer]  # the sweep will choose on better inputs
            del regression  # before the next is gathered
    return found


def _curve(
    job: Job,
    layer: HiddenLayer,
    terms: list[LeastSquares],
    seen: list[tuple[Site, Port, Regression]],
) -> Curve:
    """The layer's own losses, scaled by what one trial cut does to the model's output."""
    order, rises = (values.cpu() for values in job.selector.order(terms, job.in_norms(layer)))
    losses = torch.cat([rises.new_zeros(1), rises.clamp(min=0).cumsum(0)]).flip(0)
    telling = int((losses >= _LEAST_TRIAL_LOSS * losses[0]).sum()) - 1
    width = max(min(layer.width // 2, telling), 1)
    supports = {layer: order[-width:].sort().values}
    with tentatively(job.model):
        for site, port, regression in seen:
            kept = kept_columns(regression, [(layer, port)], supports)
            write(site, refit(regression, kept, tune=False), job.bench.frozen)
        error = job.referee.error(leading(job.samples.measured, _TRIAL_SAMPLES))
    error = error if error < _RUINOUS else _RUINOUS  # NaN included
    return Curve(order, losses, error**2 / float(losses[width]) if losses[width] > 0 else 0.0)
