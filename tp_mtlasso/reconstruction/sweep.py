"""One pass from the input to the output that chooses neurons and refits, with masks for cuts.

Each site is fitted to the dense model's outputs from the inputs that it really gets, so it also
repairs what the sites before it have lost.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from tp_mtlasso.calibration.statistics import Collector, collecting
from tp_mtlasso.graph.layer import HiddenLayer, Supports, removed_channels
from tp_mtlasso.graph.sites import Site, downstream
from tp_mtlasso.pipeline import Job
from tp_mtlasso.reconstruction.fitting import Readings, kept_columns, pose, readings, write
from tp_mtlasso.reconstruction.in_weights import turn_neurons
from tp_mtlasso.reconstruction.shared_inputs import restore
from tp_mtlasso.regression.least_squares import LeastSquares, Regression
from tp_mtlasso.regression.refit import Refit, refit
from tp_mtlasso.regression.selection import Choice
from tp_mtlasso.search.sensitivity import Survey

_FAR_LESS = 0.1


@dataclass(frozen=True)
class Plan:
    """What a sweep is to do."""

    widths: Mapping[HiddenLayer, int] = field(default_factory=dict)
    choices: Mapping[HiddenLayer, Choice] = field(default_factory=dict)  # those already made
    starved: Collection[nn.Module] = ()  # layers whose inputs have been cut by others
    ridge: float = 0.0


@dataclass
class Swept:
    choices: dict[HiddenLayer, Choice] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # of each site, on held-out rows
    turned: bool = False  # whether any in-weights were refitted through their ReLU

    @property
    def supports(self) -> Supports:
        return {layer: choice.kept for layer, choice in self.choices.items()}


def refitted_sites(job: Job, starved: Collection[nn.Module]) -> list[Site]:
    """The layers that lose inputs and, to repair, all after them that are not frozen."""
    after = downstream(job.structure.trace, starved) if job.settings.repair else starved
    return [
        site
        for site in job.sites(after)
        if site.module in starved or site.adapter.weight(site.module) not in job.bench.frozen
    ]


def sweep(job: Job, plan: Plan, survey: Survey) -> Swept:
    narrowed = [layer for layer, width in plan.widths.items() if width < layer.width]
    swept = Swept(dict(plan.choices))
    for layer in narrowed:
        if layer not in swept.choices and layer in survey.terms:
            swept.choices[layer] = _choose(job, layer, survey.terms[layer], plan.widths[layer])
    read = readings(narrowed)
    starved = {*read, *plan.starved}
    if not (sites := refitted_sites(job, starved)):
        return swept
    shared = job.restorable(sites, starved, penalised=plan.ridge > 0)
    posed = [site for site in sites if site not in shared or site is shared[site][0]]
    with collecting(job.weighted, posed, job.teacher, restoring=shared) as collector:
        for site in job.progress(posed, "Refitting"):
            if site not in shared:
                _refit_site(job, plan, survey, collector, site, read[site.module], swept)
            else:
                error = restore(collector, shared[site], plan.ridge, job.bench.frozen)
                swept.errors |= {member.name: error for member in shared[site]}
    if not plan.ridge:  # the turn knows no penalty
        for name, share in turn_neurons(job, starved, sites, swept.supports).items():
            swept.errors[name] *= math.sqrt(share)
            swept.turned |= share < 1
    return swept


def _refit_site(
    job: Job,
    plan: Plan,
    survey: Survey,
    collector: Collector,
    site: Site,
    read: Readings,
    swept: Swept,
) -> None:
    regression = _heeding(pose(collector, site, job.bench.frozen), site, swept.supports)
    for layer, port in read:
        survey.ranks.note(layer, port, regression, job.settings.rank_rtol)
    solve = partial(_solve, job, plan, regression, read, swept.supports)
    choices, fitted = solve(regression.damping)
    if choices and fitted.damping < _FAR_LESS * regression.damping:
        # The damping was too cautious, and then favours copies of strong neurons over weak
        # neurons that nothing else can stand in for.
        again = solve(fitted.damping)
        choices, fitted = min((choices, fitted), again, key=lambda pair: pair[1].error)
    write(site, fitted, job.bench.frozen)
    swept.choices.update(choices)
    swept.errors[site.name] = fitted.error


def _solve(
    job: Job, plan: Plan, regression: Regression, read: Readings, supports: Supports, damping: float
) -> tuple[dict[HiddenLayer, Choice], Refit]:
    """Choose the neurons of the layers that are read here and still open, and refit on them."""
    choices, supports = {}, dict(supports)
    for layer, port in read:
        if layer not in supports:
            kept = kept_columns(regression, read, supports)
            terms = regression.choice(port.columns, kept[~torch.isin(kept, port.columns)], damping)
            choices[layer] = _choose(job, layer, terms, plan.widths[layer])
            del terms  # to make room for the refit
            supports[layer] = choices[layer].kept
    return choices, refit(regression, kept_columns(regression, read, supports), plan.ridge)


def _choose(job: Job, layer: HiddenLayer, terms: list[LeastSquares], width: int) -> Choice:
    with job.teacher.values.active():  # the features are in the dense model's scale
        in_norms = job.in_norms(layer)
    choice = job.selector.choose(terms, in_norms, width)
    return replace(choice, kept=choice.kept.cpu())


def _heeding(regression: Regression, site: Site, supports: Supports) -> Regression:
    """The regression with no regard for those outputs that are known to be dropped."""
    owners = {layer: kept for layer, kept in supports.items() if layer.owns([site.module])}
    if (removed := removed_channels(owners).get((site.name, False))) is None:
        return regression
    importance: Tensor = regression.importance.flatten().clone()
    importance[removed[1]] = 0
    return replace(regression, importance=importance.view_as(regression.importance))
