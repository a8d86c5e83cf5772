"""What each layer of the dense model would lose at each width, measured before anything is cut."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tp_mtlasso.calibration.statistics import collecting
from tp_mtlasso.calibration.validation import Validation
from tp_mtlasso.data.samples import leading
from tp_mtlasso.graph.layer import HiddenLayer, Port, complement
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.reconstruction.fitting import inputs_of, kept_columns, pose, write
from tp_mtlasso.reconstruction.student import Student
from tp_mtlasso.reconstruction.sweep import Sweep
from tp_mtlasso.regression.least_squares import LeastSquares, Regression
from tp_mtlasso.regression.refit import refit

_TRIAL_SAMPLES = 64
_RUINOUS = 1e6
_LEAST_TRIAL_LOSS = 1e-3  # of all that a layer explains; less could be lost in rounding

_Consumers = list[tuple[Site, Port, Regression]]


@dataclass(frozen=True)
class Curve:
    """What a layer loses as it is narrowed."""

    order: Tensor  # its neurons, the first to go first
    own: Tensor  # the loss at its consumers, for each width from zero up
    scale: float  # the squared output error for each unit of that

    @property
    def losses(self) -> Tensor:
        return self.own * self.scale


@dataclass
class Sensitivity:
    terms: dict[HiddenLayer, list[LeastSquares]] = field(default_factory=dict)
    curves: dict[HiddenLayer, Curve] = field(default_factory=dict)


def measure_sensitivity(
    sweep: Sweep, validation: Validation, layers: Collection[HiddenLayer], *, curves: bool
) -> Sensitivity:
    """The terms of those `layers` that have several consumers, and the curves of all if wanted."""
    student, calibration, found = sweep.student, sweep.calibration, Sensitivity()
    inputs = inputs_of(layer for layer in layers if curves or len(layer.consumers) > 1)
    if not (sites := calibration.schedule.sites(inputs)):
        return found
    seen: dict[HiddenLayer, _Consumers] = defaultdict(list)
    with collecting(calibration.weighted, sites, None) as collector:
        for site in calibration.progress(sites, "Measuring sensitivity"):
            regression = pose(collector, site, student.frozen)
            for layer, port in inputs[site.module]:
                sweep.ranks.note(layer, port, regression)
                others = complement(port.columns, regression.prior.shape[1])
                found.terms.setdefault(layer, []).extend(regression.choice(port.columns, others))
                if curves:
                    seen[layer].append((site, port, replace(regression, held_out=None)))
                if len(seen[layer]) == len(layer.consumers):
                    ranked = sweep.selector.order(found.terms[layer], student.in_norms(layer))
                    found.curves[layer] = _curve(
                        layer, ranked, seen.pop(layer), student, validation
                    )
                if len(layer.consumers) == 1:
                    del found.terms[layer]  # the sweep will choose on better inputs
            del regression  # before the next is gathered
    return found


def _curve(
    layer: HiddenLayer,
    ranked: tuple[Tensor, Tensor],
    consumers: _Consumers,
    student: Student,
    validation: Validation,
) -> Curve:
    """The layer's own losses, scaled by what one trial cut does to the model's output."""
    order, rises = (values.cpu() for values in ranked)
    losses = torch.cat([rises.new_zeros(1), rises.clamp(min=0).cumsum(0)]).flip(0)
    telling = int((losses >= _LEAST_TRIAL_LOSS * losses[0]).sum()) - 1
    width = max(min(layer.width // 2, telling), 1)
    supports = {layer: order[-width:].sort().values}
    with tentatively(student.model):
        for site, port, regression in consumers:
            kept = kept_columns(regression, [(layer, port)], supports)
            write(site, refit(regression, kept, tune=False), student.frozen)
        error = validation.distance(leading(validation.samples.measured, _TRIAL_SAMPLES)).held
    error = error if error < _RUINOUS else _RUINOUS  # NaN included
    return Curve(order, losses, error**2 / float(losses[width]) if losses[width] > 0 else 0.0)
