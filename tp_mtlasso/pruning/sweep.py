"""One pass from the input to the output that chooses neurons and refits, with masks for cuts.

Each site is fitted to the dense model's outputs from the inputs that it really gets, so it also
repairs what the sites before it have lost.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from tp_mtlasso.graph.layer import HiddenLayer, Port, Supports, removed_channels
from tp_mtlasso.graph.sites import Site, downstream
from tp_mtlasso.lasso.refit import refit
from tp_mtlasso.lasso.regression import LeastSquares, Regression
from tp_mtlasso.lasso.selection import Choice
from tp_mtlasso.pruning.fitting import Readings, kept_columns, pose, readings, write
from tp_mtlasso.pruning.job import Job
from tp_mtlasso.pruning.survey import Survey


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
    if not (sites := refitted_sites(job, {*read, *plan.starved})):
        return swept
    with job.weighted.collector(sites, job.teacher) as collector:
        for site in job.progress(sites, "Refitting"):
            regression = _heeding(pose(collector, site, job.bench.frozen), site, swept.supports)
            for layer, port in read[site.module]:
                survey.ranks.note(layer, port, regression, job.settings.rank_rtol)
                if layer not in swept.choices:
                    terms = _terms(regression, port, read[site.module], swept.supports)
                    swept.choices[layer] = _choose(job, layer, terms, plan.widths[layer])
            kept = kept_columns(regression, read[site.module], swept.supports)
            write(site, fitted := refit(regression, kept, plan.ridge), job.bench.frozen)
            swept.errors[site.name] = fitted.error
    return swept


def _choose(job: Job, layer: HiddenLayer, terms: list[LeastSquares], width: int) -> Choice:
    with job.teacher.values.active():  # the features are in the dense model's scale
        in_norms = job.in_norms(layer)
    choice = job.selector.choose(terms, in_norms, width)
    return replace(choice, kept=choice.kept.cpu())


def _terms(
    regression: Regression, port: Port, read: Readings, supports: Supports
) -> list[LeastSquares]:
    kept = kept_columns(regression, read, supports)
    return regression.choice(port.columns, kept[~torch.isin(kept, port.columns)])


def _heeding(regression: Regression, site: Site, supports: Supports) -> Regression:
    """The regression with no regard for those outputs that are known to be dropped."""
    owners = {layer: kept for layer, kept in supports.items() if layer.owns([site.module])}
    if (removed := removed_channels(owners).get((site.name, False))) is None:
        return regression
    importance: Tensor = regression.importance.flatten().clone()
    importance[removed[1]] = 0
    return replace(regression, importance=importance.view_as(regression.importance))
