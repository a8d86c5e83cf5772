"""What each layer of the dense model would lose at each width, measured before anything is cut."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tp_mtlasso.calibration.statistics import collecting
from tp_mtlasso.compression.context import Context
from tp_mtlasso.compression.reconstruction.fitting import (
    build_regression,
    columns_of,
    find_layer_inputs,
    kept_columns,
)
from tp_mtlasso.compression.search.trial_cuts import Scaling
from tp_mtlasso.compression.search.tuning import TUNING
from tp_mtlasso.numerics.regression.least_squares import LeastSquares, Regression
from tp_mtlasso.numerics.regression.low_rank import LowRank
from tp_mtlasso.numerics.regression.refit import Refit, refit
from tp_mtlasso.structure.graph.factors import Factorable
from tp_mtlasso.structure.graph.layer import HiddenLayer, Port, complement
from tp_mtlasso.structure.graph.sites import Site

# Each layer that reads a hidden layer, with the channels that it reads and its regression.
_Consumers = list[tuple[Site, Port, Regression]]


@dataclass(frozen=True)
class Curve:
    """The loss of one hidden layer as a function of its width.

    Attributes:
        order: The layer's neurons, in the order in which they would be removed.
        local_losses: The loss at the layers that read it, for each width from zero up.
        scale: The squared output error per unit of local loss.
    """

    order: Tensor
    local_losses: Tensor
    scale: float = 1.0

    @property
    def losses(self) -> Tensor:
        """What the layer adds to the squared output error, for each width from zero up."""
        return self.local_losses * self.scale


@dataclass
class Sensitivity:
    """The measurements on the dense model from which widths are chosen.

    Attributes:
        terms: The least-squares problems of each layer whose neurons must be chosen before the
            sweep (the refit from input to output) reaches all of its consumers.
        curves: The loss of each hidden layer at each width.
        ranks: What each factorable layer adds to the squared output error, for each rank from zero
            up.
    """

    terms: dict[HiddenLayer, list[LeastSquares]] = field(default_factory=dict)
    curves: dict[HiddenLayer, Curve] = field(default_factory=dict)
    ranks: dict[Factorable, Tensor] = field(default_factory=dict)


def measure_sensitivity(
    context: Context,
    layers: Collection[HiddenLayer],
    factorable: Collection[Factorable] = (),
    *,
    curves: bool,
    by_lasso: bool = False,
) -> Sensitivity:
    """Measure on the dense model how much output error each width or rank would cause.

    Args:
        context: The shared parts of the pruning step.
        layers: The hidden layers that may be narrowed.
        factorable: The layers that may be factorised.
        curves: Whether to measure the loss curves of `layers`. If not, only the terms of those that
            choose their neurons early are gathered.
        by_lasso: Whether to order neurons by the lasso, and not greedily. Use it when the order
            itself is applied, and not only its losses.
    """
    student, calibration, sweep = context.student, context.calibration, context.sweep
    result = Sensitivity()
    inputs = find_layer_inputs(layer for layer in layers if curves or layer.chooses_early)
    by_module = {layer.site.module: layer for layer in factorable}
    if not (sites := calibration.schedule.sites({*inputs, *by_module})):
        return result
    seen: dict[HiddenLayer, _Consumers] = defaultdict(list)
    tried: list[HiddenLayer | Factorable] = [*(layers if curves else ()), *factorable]
    scales = Scaling(tried, student, calibration, context.validation, sweep)
    deciding = {m for m, read in inputs.items() if any(layer.chooses_early for layer, _ in read)}
    exact = [site for site in sites if by_lasso or site.module in by_module]
    wide = {site: taps for site in sites if (taps := _count_taps_if_wide(site)) > 1}
    pointwise = {site for site in wide if site not in exact}
    rough = {site for site in sites if site.module not in deciding and not site.routed}
    rough |= set() if by_lasso else wide.keys() - pointwise  # Their taps are separated later.
    order = sweep.selector.order if by_lasso else sweep.selector.rough_order
    with collecting(
        calibration.weighted, sites, None, rough=rough, pointwise=pointwise
    ) as collector:
        for site in calibration.track_progress(sites, "Measuring sensitivity"):
            regression = build_regression(collector, site, student.frozen)
            if (factorable_layer := by_module.get(site.module)) is not None:
                result.ranks[factorable_layer] = _compute_rank_losses(
                    factorable_layer, regression, scales
                )
            if site in wide and site not in pointwise and not by_lasso:
                regression = regression.separate_taps(wide[site])  # Only ranks needed all moments.
            for layer, port in inputs[site.module]:
                sweep.ranks.record(layer, port, regression)
                columns = columns_of(port, regression)
                others = complement(columns, regression.prior.shape[1])
                result.terms.setdefault(layer, []).extend(
                    regression.selection_problems(columns, others, mixed=not layer.stream)
                )
                if curves:
                    seen[layer].append((site, port, replace(regression, held_out=None)))
                if len(seen[layer]) == len(layer.consumers):
                    ranked = order(result.terms[layer], student.in_norms(layer))
                    result.curves[layer] = _build_curve(layer, ranked, seen.pop(layer), scales)
                if not layer.chooses_early:
                    del result.terms[layer]  # The sweep will choose on better inputs.
            del regression  # This frees its memory before the next one is gathered.
    return Sensitivity(
        result.terms,
        {x: replace(curve, scale=scales.factors[x]) for x, curve in result.curves.items()},
        {x: losses * scales.factors[x] for x, losses in result.ranks.items()},
    )


def _count_taps_if_wide(site: Site) -> int:
    """Return the taps of a convolution that has too many features for exact moments, or 1."""
    _, *taps, inputs, _ = site.adapter.arranged(site.module, site.adapter.weight(site.module)).shape
    return math.prod(taps) if math.prod(taps) * inputs > TUNING.max_exact_features else 1


def _build_curve(
    layer: HiddenLayer, ranked: tuple[Tensor, Tensor], consumers: _Consumers, scales: Scaling
) -> Curve:
    """Return how much a hidden layer's readers lose at each of its widths.

    That loss is local. To learn how much of it reaches the model's output, one trial cut of the
    layer is added to `scales`, which runs the trials later.

    Args:
        ranked: The neurons in order of removal, and the loss that each removal adds.
        consumers: The layers that read the neurons, each with its regression.
    """
    order, rises = ranked[0].cpu(), ranked[1].cpu().double()
    losses = torch.cat([rises.new_zeros(1), rises.clamp(min=0).cumsum(0)]).flip(0)
    width = _choose_trial_width(losses)
    if layer.stream:
        width = max(width, int(TUNING.stream_trial_share * layer.width))
    supports = {layer: order[-width:].sort().values}
    refits = (
        (
            site,
            _refit_for_trial(site, regression, kept_columns(regression, [(layer, port)], supports)),
        )
        for site, port, regression in consumers
    )
    scales.add(layer, float(losses[width]), refits, supports if layer.stream else {})
    return Curve(order, losses)


def _refit_for_trial(site: Site, regression: Regression, kept: Tensor) -> Refit:
    """Return a quick, untuned refit of `site` on the input columns `kept`, for a trial cut.

    If the regression treats a convolution's taps separately, they are joined into one kernel again.
    """
    fitted = refit(regression, kept, tune=False)
    if regression.taps == 1:
        return fitted
    weights = fitted.weights.unflatten(2, (regression.taps, -1)).transpose(1, 2).flatten(1, 2)
    bias = site.adapter.intercept(site.module) if site.norm is None else None
    return Refit(weights, torch.zeros_like(weights[:, :1]) if bias is None else bias)


def _compute_rank_losses(layer: Factorable, regression: Regression, scales: Scaling) -> Tensor:
    """Return a layer's local loss at each rank from zero up, and queue a trial cut in `scales`.

    A factorisation is a hidden layer of identity neurons, whose order and losses an SVD gives.
    """
    moments, prior = regression.moments, regression.prior
    gram = moments.about_zero(not regression.has_intercept).as_gram().gram[0]
    penalty, importance = (
        regression.damping * regression.feature_variance[0],
        regression.importance.flatten(),
    )
    problem = LowRank.of(gram, penalty, prior[0], importance, layer.taps, regression.mixing)
    energies, first = problem.spectrum()
    tails = energies.flip(0).cumsum(0).flip(0)[: layer.width] * importance.max()
    losses = torch.cat([tails, energies.new_zeros(1)]).cpu()
    rank = _choose_trial_width(losses)
    weights = problem.solve(first[:, :rank], rounds=0)[None]
    intercept = (moments.target_mean - moments.feature_mean @ weights) * regression.has_intercept
    scales.add(layer, float(losses[rank]), [(layer.site, Refit(weights, intercept))])
    return losses


def _choose_trial_width(losses: Tensor) -> int:
    """Return the width for a trial cut: half, or less if half would lose too little to measure.

    `losses` has the layer's loss at each width from zero up.
    """
    widest_measurable = int((losses >= TUNING.min_trial_loss * losses[0]).sum()) - 1
    return max(min((len(losses) - 1) // 2, widest_measurable), 1)
