"""What each layer of the dense model would lose at each width, measured before anything is cut."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tp_mtlasso.calibration.statistics import collecting
from tp_mtlasso.graph.factors import Factorable
from tp_mtlasso.graph.layer import HiddenLayer, Port, complement
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.reconstruction.fitting import columns_of, inputs_of, kept_columns, pose
from tp_mtlasso.regression.least_squares import LeastSquares, Regression
from tp_mtlasso.regression.low_rank import LowRank
from tp_mtlasso.regression.refit import Refit, refit
from tp_mtlasso.search.context import Context
from tp_mtlasso.search.scaling import Scaling
from tp_mtlasso.search.tuning import TUNING

_Consumers = list[tuple[Site, Port, Regression]]


@dataclass(frozen=True)
class Curve:
    """What a layer loses as it is narrowed."""

    order: Tensor  # its neurons, the first to go first
    own: Tensor  # the loss at its consumers, for each width from zero up
    scale: float = 1.0  # the squared output error for each unit of that

    @property
    def losses(self) -> Tensor:
        return self.own * self.scale


@dataclass
class Sensitivity:
    terms: dict[HiddenLayer, list[LeastSquares]] = field(default_factory=dict)
    curves: dict[HiddenLayer, Curve] = field(default_factory=dict)
    ranks: dict[Factorable, Tensor] = field(default_factory=dict)  # as `Curve.losses`


def measure_sensitivity(
    context: Context,
    layers: Collection[HiddenLayer],
    factorable: Collection[Factorable] = (),
    *,
    curves: bool,
    by_lasso: bool = False,
) -> Sensitivity:
    """The terms of those `layers` that choose early, and the curves of all if wanted.

    `by_lasso` is for orders that are used as they are, and not only for what they lose.
    """
    student, calibration, sweep = context.student, context.calibration, context.sweep
    found = Sensitivity()
    inputs = inputs_of(layer for layer in layers if curves or layer.chooses_early)
    by_module = {layer.site.module: layer for layer in factorable}
    if not (sites := calibration.schedule.sites({*inputs, *by_module})):
        return found
    seen: dict[HiddenLayer, _Consumers] = defaultdict(list)
    tried: list[HiddenLayer | Factorable] = [*(layers if curves else ()), *factorable]
    scales = Scaling(tried, student, calibration, context.validation, sweep)
    deciding = {m for m, read in inputs.items() if any(layer.chooses_early for layer, _ in read)}
    rough = {site for site in sites if site.module not in deciding and not site.routed}
    whole = [site for site in sites if by_lasso or site.module in by_module]
    pointwise = {site for site in sites if site not in whole and _is_wide(site)}
    order = sweep.selector.order if by_lasso else sweep.selector.rough_order
    with collecting(
        calibration.weighted, sites, None, rough=rough, pointwise=pointwise
    ) as collector:
        for site in calibration.progress(sites, "Measuring sensitivity"):
            regression = pose(collector, site, student.frozen)
            if (own := by_module.get(site.module)) is not None:
                found.ranks[own] = _rank_losses(own, regression, scales)
            for layer, port in inputs[site.module]:
                sweep.ranks.note(layer, port, regression)
                own_columns = columns_of(port, regression)
                others = complement(own_columns, regression.prior.shape[1])
                found.terms.setdefault(layer, []).extend(regression.choice(own_columns, others))
                if curves:
                    seen[layer].append((site, port, replace(regression, held_out=None)))
                if len(seen[layer]) == len(layer.consumers):
                    ranked = order(found.terms[layer], student.in_norms(layer))
                    found.curves[layer] = _curve(layer, ranked, seen.pop(layer), scales)
                if not layer.chooses_early:
                    del found.terms[layer]  # the sweep will choose on better inputs
            del regression  # before the next is gathered
    return Sensitivity(
        found.terms,
        {x: replace(curve, scale=scales.found[x]) for x, curve in found.curves.items()},
        {x: losses * scales.found[x] for x, losses in found.ranks.items()},
    )


def _is_wide(site: Site) -> bool:
    """Whether it is a convolution whose taps are too dear to tell apart in an estimate."""
    _, *taps, inputs, _ = site.adapter.arranged(site.module, site.adapter.weight(site.module)).shape
    return math.prod(taps) > 1 and math.prod(taps) * inputs > TUNING.max_exact_features


def _curve(
    layer: HiddenLayer, ranked: tuple[Tensor, Tensor], consumers: _Consumers, scales: Scaling
) -> Curve:
    """The layer's own losses. `scales` gets a trial cut."""
    order, rises = ranked[0].cpu(), ranked[1].cpu().double()
    losses = torch.cat([rises.new_zeros(1), rises.clamp(min=0).cumsum(0)]).flip(0)
    width = _trial_width(losses)
    if layer.stream:
        width = max(width, int(TUNING.stream_trial_share * layer.width))
    supports = {layer: order[-width:].sort().values}
    refits = (
        (site, _trial(site, regression, kept_columns(regression, [(layer, port)], supports)))
        for site, port, regression in consumers
    )
    scales.add(layer, float(losses[width]), refits, supports if layer.stream else {})
    return Curve(order, losses)


def _trial(site: Site, regression: Regression, kept: Tensor) -> Refit:
    fitted = refit(regression, kept, tune=False)
    if regression.taps == 1:
        return fitted
    weights = fitted.weights.unflatten(2, (regression.taps, -1)).transpose(1, 2).flatten(1, 2)
    bias = site.adapter.bias(site.module) if site.norm is None else None
    return Refit(weights, torch.zeros_like(weights[:, :1]) if bias is None else bias)


def _rank_losses(layer: Factorable, regression: Regression, scales: Scaling) -> Tensor:
    """The same for identity neurons, whose order and losses an SVD gives."""
    moments, prior = regression.moments, regression.prior
    gram = moments.about_zero(not regression.has_intercept).as_gram().gram[0]
    penalty, importance = regression.damping * regression.spread[0], regression.importance.flatten()
    problem = LowRank.of(gram, penalty, prior[0], importance, layer.taps)
    energies, first = problem.spectrum()
    tails = energies.flip(0).cumsum(0).flip(0)[: layer.width] * importance.max()
    losses = torch.cat([tails, energies.new_zeros(1)]).cpu()
    rank = _trial_width(losses)
    weights = problem.solve(first[:, :rank], rounds=0)[None]
    intercept = (moments.target_mean - moments.feature_mean @ weights) * regression.has_intercept
    scales.add(layer, float(losses[rank]), [(layer.site, Refit(weights, intercept))])
    return losses


def _trial_width(losses: Tensor) -> int:
    telling = int((losses >= TUNING.min_trial_loss * losses[0]).sum()) - 1
    return max(min((len(losses) - 1) // 2, telling), 1)
