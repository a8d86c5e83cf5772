"""One pass from the input to the output that chooses neurons and refits, with masks for cuts.

Each site is fitted to the teacher's outputs from the inputs that it really gets, so it also
repairs what the sites before it have lost.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from tp_mtlasso.blocks.finding import Block, stand_ins_of
from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.statistics import Collector, collecting
from tp_mtlasso.data.samples import leading
from tp_mtlasso.graph.factors import Factorable
from tp_mtlasso.graph.layer import HiddenLayer, Supports, complement, removed_channels
from tp_mtlasso.graph.norms import masked_norms, refit_norms
from tp_mtlasso.graph.sites import Site, downstream
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.reconstruction.fitting import Inputs, inputs_of, kept_columns, pose, write
from tp_mtlasso.reconstruction.in_weights import find_pairs, refit_pairs
from tp_mtlasso.reconstruction.ranks import Ranks
from tp_mtlasso.reconstruction.shared_inputs import restorable, restore
from tp_mtlasso.reconstruction.student import Student
from tp_mtlasso.reconstruction.tuning import TUNING
from tp_mtlasso.regression.least_squares import LeastSquares, Regression
from tp_mtlasso.regression.low_rank import Rank
from tp_mtlasso.regression.refit import Refit, refit
from tp_mtlasso.regression.selection import Choice, Selector
from tp_mtlasso.replacement.stand_ins import Bypasses


@dataclass(frozen=True)
class Plan:
    """What a sweep is to do."""

    widths: Mapping[HiddenLayer, int] = field(default_factory=dict)
    choices: Mapping[HiddenLayer, Choice] = field(default_factory=dict)  # those already made
    # For layers with several consumers, which must choose before the sweep has come to them all.
    terms: Mapping[HiddenLayer, list[LeastSquares]] = field(default_factory=dict)
    losing_inputs: Collection[nn.Module] = ()  # layers whose inputs another pruner has cut
    ridge: float = 0.0
    ranks: Mapping[Factorable, int] = field(default_factory=dict)
    blocks: Sequence[Block] = ()  # that go
    held: frozenset[Tensor] = frozenset()  # biases that stay as they are


@dataclass
class SweepResult:
    choices: dict[HiddenLayer, Choice] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # of each site, on held-out rows
    refitted_in_weights: bool = False

    @property
    def supports(self) -> Supports:
        return {layer: choice.kept for layer, choice in self.choices.items()}


@dataclass(frozen=True)
class Sweep:
    student: Student
    teacher: Teacher
    calibration: Calibration
    selector: Selector
    ranks: Ranks
    repair: bool  # whether layers that lose no inputs are refitted too

    def __call__(self, plan: Plan) -> SweepResult:
        narrowed = [layer for layer, width in plan.widths.items() if width < layer.width]
        result = SweepResult(dict(plan.choices))
        for layer in narrowed:
            if layer not in result.choices and layer in plan.terms:
                result.choices[layer] = self._choose(layer, plan.terms[layer], plan.widths[layer])
        inputs = inputs_of(narrowed)
        factorised = {layer.site.module for layer in plan.ranks}
        gone = {m for b in plan.blocks for m in b.parts if m in self.student.trace.module2node}
        losing_inputs = {*inputs, *plan.losing_inputs, *factorised, *gone}
        if not (sites := [s for s in self.sites(losing_inputs) if s.module not in gone]):
            return result
        shared = self.sharing_inputs(sites, losing_inputs, penalised=plan.ridge > 0)
        posed = [site for site in sites if site not in shared or site is shared[site][0]]
        calibration, frozen = self.calibration.weighted, self.student.frozen | plan.held
        bypassed: Bypasses = {
            **self.mask_norms(result.supports, refitted=not plan.ridge),
            **stand_ins_of(plan.blocks),
        }
        calibration = replace(calibration, bypassed=bypassed)
        with collecting(calibration, posed, self.teacher, restoring=shared) as collector:
            for site in calibration.progress(posed, "Refitting"):
                if site in shared:
                    error = restore(collector, shared[site], plan.ridge, frozen)
                    result.errors |= {member.name: error for member in shared[site]}
                else:
                    self._refit(site, collector, inputs[site.module], plan, result)
        if self.repair and not (plan.ridge or plan.held):  # the in-weight refit knows neither
            pairs = find_pairs(self.student, calibration, losing_inputs, sites, factorised | gone)
            shares = refit_pairs(pairs, self.teacher, calibration, result.supports)
            for name, left in shares.items():
                result.errors[name] *= math.sqrt(left)
                result.refitted_in_weights |= left < 1
        return result

    def mask_norms(self, supports: Supports, *, refitted: bool = True) -> Bypasses:
        """The calls of the norms whose statistics change with the cut. A refit knows no penalty."""
        few, total = (
            leading(self.calibration.samples.fit, TUNING.norm_samples),
            self.calibration.processes.sum,
        )
        refit_norms(self.student.run, supports, few if refitted else [], self.student.frozen, total)
        return masked_norms(supports)

    def sites(self, losing_inputs: Collection[nn.Module]) -> list[Site]:
        """Those to refit: the layers that lose inputs and, to repair, all free ones after them."""
        after = downstream(self.student.trace, losing_inputs) if self.repair else losing_inputs
        sites = self.calibration.schedule.sites(after)
        return [site for site in sites if site.module in losing_inputs or self._repairs(site)]

    def _repairs(self, site: Site) -> bool:
        """With far fewer rows than inputs, as a classifier has, a fit only learns them by heart."""
        shape = self.calibration.memory.shape(site)
        is_free = site.adapter.weight(site.module) not in self.student.frozen
        if self.student.edit.half and not site.residual:  # each refit is a copy of the weight
            return False
        has_enough_rows = shape.rows > TUNING.min_rows_per_feature * shape.features
        return is_free and not site.routed and has_enough_rows

    def sharing_inputs(
        self, sites: list[Site], losing_inputs: Collection[nn.Module], *, penalised: bool
    ) -> dict[Site, list[Site]]:
        """Those that are repaired through their input, which takes the teacher's own weights."""
        if self.teacher.run.model is not self.student.model:
            return {}
        schedule, frozen = self.calibration.schedule, self.student.frozen
        return restorable(sites, losing_inputs, schedule, frozen, penalised=penalised)

    def _refit(
        self, site: Site, collector: Collector, inputs: Inputs, plan: Plan, result: SweepResult
    ) -> None:
        columns, supports = None, result.supports
        chosen = all(x in supports and self.ranks.knows(x, port) for x, port in inputs)
        features = self.calibration.memory.shape(site).features
        if (
            inputs
            and chosen
            and features > TUNING.max_cheap_features
            and not (site.routed or plan.ridge)
        ):
            # Nothing is left to choose, so only a ridge's unit would need the dropped features.
            gone = [port.columns[x.dropped(supports[x])].flatten() for x, port in inputs]
            columns, inputs = complement(torch.cat(gone), features), []
        frozen = self.student.frozen | plan.held
        regression = pose(collector, site, frozen, columns)
        regression = _ignoring_dropped_outputs(regression, site, result.supports)
        for layer, port in inputs:
            self.ranks.note(layer, port, regression)
        rank = next(
            (Rank(x.taps, r) for x, r in plan.ranks.items() if x.site.module is site.module), None
        )
        solve = partial(self._solve, regression, inputs, plan, rank, result.supports)
        choices, fitted = solve(regression.damping)
        if choices and fitted.damping < TUNING.rechoose_below_damping * regression.damping:
            # The damping was too cautious, and then favours copies of strong neurons over weak
            # neurons that nothing else can stand in for.
            again = solve(fitted.damping)
            choices, fitted = min((choices, fitted), again, key=lambda pair: pair[1].error)
        if columns is not None:
            weights = fitted.weights.new_zeros(
                len(fitted.weights), features, fitted.weights.shape[2]
            )
            fitted = replace(fitted, weights=weights.index_copy_(1, columns, fitted.weights))
        write(site, fitted, frozen)
        result.choices.update(choices)
        result.errors[site.name] = fitted.error

    def _solve(
        self,
        regression: Regression,
        inputs: Inputs,
        plan: Plan,
        rank: Rank | None,
        supports: Supports,
        damping: float,
    ) -> tuple[dict[HiddenLayer, Choice], Refit]:
        """Choose the neurons of the layers that are read here and still open, and refit on them."""
        choices, supports = {}, dict(supports)
        for layer, port in inputs:
            if layer not in supports:
                kept = kept_columns(regression, inputs, supports)
                others = kept[~torch.isin(kept, port.columns)]
                terms = regression.choice(port.columns, others, damping)
                choices[layer] = self._choose(layer, terms, plan.widths[layer])
                del terms  # to make room for the refit
                supports[layer] = choices[layer].kept
        return choices, refit(
            regression, kept_columns(regression, inputs, supports), plan.ridge, rank=rank
        )

    def _choose(self, layer: HiddenLayer, terms: list[LeastSquares], width: int) -> Choice:
        with self.teacher.layer_weights.active():  # the features are in the teacher's scale
            in_norms = self.student.in_norms(layer)
        choice = self.selector.choose(terms, in_norms, width)
        return replace(choice, kept=choice.kept.cpu())


def _ignoring_dropped_outputs(regression: Regression, site: Site, supports: Supports) -> Regression:
    owners = {layer: kept for layer, kept in supports.items() if layer.owns([site.module])}
    if (removed := removed_channels(owners).get((site.name, False))) is None:
        return regression
    importance: Tensor = regression.importance.flatten().clone()
    importance[removed[1]] = 0
    return replace(regression, importance=importance.view_as(regression.importance))
