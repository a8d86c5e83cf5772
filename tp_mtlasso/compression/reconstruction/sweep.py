"""The sweep: one pass from the input to the output that chooses neurons and refits layers.

Dropped neurons are only masked here, and are cut afterwards. Each site (a linear or convolutional
layer) is fitted to the teacher's outputs from the inputs that it gets in the slim model, so it also
repairs the errors of the sites before it.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.statistics import Collector, collecting
from tp_mtlasso.compression.reconstruction.fitting import (
    Inputs,
    build_regression,
    columns_except,
    find_layer_inputs,
    write_refit,
)
from tp_mtlasso.compression.reconstruction.in_weights import find_pairs, refit_pairs
from tp_mtlasso.compression.reconstruction.ranks import Ranks
from tp_mtlasso.compression.reconstruction.shared_inputs import (
    group_by_shared_input,
    refit_through_input,
)
from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.compression.reconstruction.tuning import TUNING
from tp_mtlasso.data.samples import take_first_batches
from tp_mtlasso.model.replacement.stand_ins import Bypasses
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.numerics.regression.least_squares import LeastSquares, Regression
from tp_mtlasso.numerics.regression.low_rank import Rank
from tp_mtlasso.numerics.regression.refit import Refit, refit
from tp_mtlasso.numerics.regression.selection import Choice, Selector
from tp_mtlasso.structure.blocks import Block, stand_ins_of
from tp_mtlasso.structure.graph.factors import Factorable
from tp_mtlasso.structure.graph.layer import (
    HiddenLayer,
    Port,
    Supports,
    complement,
    removed_channels,
)
from tp_mtlasso.structure.graph.norms import masked_norms, refit_norms
from tp_mtlasso.structure.graph.sites import Site, find_downstream


@dataclass(frozen=True)
class Plan:
    """The cuts that a sweep is to make, and the constraints on its refits.

    Attributes:
        widths: The number of neurons that each hidden layer keeps.
        choices: The selections of neurons that have already been made.
        pools: For some hidden layers, the only neurons that may be chosen, in ascending order. The
            moments of the others are not gathered.
        terms: The selection problems of hidden layers with several consumers, whose neurons must be
            chosen before the sweep has reached all of those.
        losing_inputs: The modules whose inputs another pruner has cut.
        ridge: The strength of the penalty on the refitted weights.
        ranks: The rank of each layer to factorise.
        blocks: The residual blocks to remove.
        fixed_biases: The biases that must not change.
    """

    widths: Mapping[HiddenLayer, int] = field(default_factory=dict)
    choices: Mapping[HiddenLayer, Choice] = field(default_factory=dict)
    terms: Mapping[HiddenLayer, list[LeastSquares]] = field(default_factory=dict)
    losing_inputs: Collection[nn.Module] = ()
    ridge: float = 0.0
    ranks: Mapping[Factorable, int] = field(default_factory=dict)
    blocks: Sequence[Block] = ()
    fixed_biases: frozenset[Tensor] = frozenset()
    pools: Mapping[HiddenLayer, Tensor] = field(default_factory=dict)


@dataclass
class SweepResult:
    """The neurons that a sweep chose, and how well it refitted each layer.

    Attributes:
        choices: The selection made in each narrowed hidden layer.
        errors: The relative error of each refitted layer on the held-out rows, by name.
        refitted_in_weights: Whether refitting the in-weights of any ReLU layer lowered its loss.
    """

    choices: dict[HiddenLayer, Choice] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    refitted_in_weights: bool = False

    @property
    def supports(self) -> Supports:
        """The indices of the kept neurons in each narrowed hidden layer."""
        return {layer: choice.kept for layer, choice in self.choices.items()}


@dataclass(frozen=True)
class _Offer:
    """The neurons of one hidden layer that are among the features of a regression.

    Attributes:
        neurons: Their indices in the layer, in ascending order.
        columns: The indices of their features in the regression, as neurons × features.
    """

    layer: HiddenLayer
    neurons: Tensor
    columns: Tensor

    @classmethod
    def of(
        cls, layer: HiddenLayer, port: Port, gathered: Tensor | None, pools: Supports
    ) -> "_Offer":
        """Locate the layer's pool among the `gathered` features, or all neurons if that is None."""
        if gathered is None:
            return cls(layer, torch.arange(layer.width, device="cpu"), port.columns)
        return cls(layer, pools[layer], torch.searchsorted(gathered, port.columns[pools[layer]]))

    def columns_outside(self, kept: Tensor) -> Tensor:
        """Return the features of the neurons that are not among `kept`."""
        return self.columns[~torch.isin(self.neurons, kept)].flatten()


@dataclass(frozen=True)
class Sweep:
    """A callable that chooses neurons and refits the student's layers, from input to output.

    Attributes:
        selector: Chooses the neurons of one hidden layer.
        ranks: Records each hidden layer's ranks for the report.
        repair: Whether the layers that lose no inputs are refitted too.
    """

    student: Student
    teacher: Teacher
    calibration: Calibration
    selector: Selector
    ranks: Ranks
    repair: bool

    def __call__(self, plan: Plan) -> SweepResult:
        """Choose neurons and refit the student's weights in place, as `plan` says.

        No shape changes: the weights that read a dropped neuron are set to zero.
        """
        narrowed = [layer for layer, width in plan.widths.items() if width < layer.width]
        result = SweepResult(dict(plan.choices))
        for layer in narrowed:
            if layer not in result.choices and layer in plan.terms:
                result.choices[layer] = self._choose_neurons(
                    layer, plan.terms[layer], plan.widths[layer]
                )
        inputs = find_layer_inputs(narrowed)
        factorised = {layer.site.module for layer in plan.ranks}
        removed = {m for b in plan.blocks for m in b.parts if m in self.student.trace.module2node}
        losing_inputs = {*inputs, *plan.losing_inputs, *factorised, *removed}
        if not (
            sites := [s for s in self.sites_to_refit(losing_inputs) if s.module not in removed]
        ):
            return result
        shared = self.group_shared_inputs(sites, losing_inputs, penalised=plan.ridge > 0)
        solved_sites = [site for site in sites if site not in shared or site is shared[site][0]]
        calibration, frozen = self.calibration.weighted, self.student.frozen | plan.fixed_biases
        bypassed: Bypasses = {
            **self.mask_norms(result.supports, refitted=not plan.ridge),
            **stand_ins_of(plan.blocks),
        }
        calibration = replace(calibration, bypassed=bypassed)
        with collecting(calibration, solved_sites, self.teacher, restoring=shared) as collector:
            for site in calibration.track_progress(solved_sites, "Refitting"):
                if site in shared:
                    error = refit_through_input(collector, shared[site], plan.ridge, frozen)
                    result.errors |= {member.name: error for member in shared[site]}
                else:
                    self._refit_site(site, collector, inputs[site.module], plan, result)
        # The refit of in-weights supports neither a ridge penalty nor fixed biases.
        if self.repair and not (plan.ridge or plan.fixed_biases):
            pairs = find_pairs(
                self.student, calibration, losing_inputs, sites, factorised | removed
            )
            loss_ratios = refit_pairs(pairs, self.teacher, calibration, result.supports)
            for name, loss_ratio in loss_ratios.items():
                result.errors[name] *= math.sqrt(loss_ratio)
                result.refitted_in_weights |= loss_ratio < 1
        return result

    def mask_norms(self, supports: Supports, *, refitted: bool = True) -> Bypasses:
        """Return forward functions that make norm layers act as if cut to the kept channels.

        With `refitted`, the norms' scales and shifts are first refitted in place to make up for
        their new statistics. That refit does not support a ridge penalty.
        """
        batches = take_first_batches(self.calibration.samples.fit, TUNING.norm_samples)
        total = self.calibration.processes.sum
        refit_norms(
            self.student.run, supports, batches if refitted else [], self.student.frozen, total
        )
        return masked_norms(supports)

    def sites_to_refit(self, losing_inputs: Collection[nn.Module]) -> list[Site]:
        """Return the layers to refit when the modules `losing_inputs` lose inputs, in order.

        These are those modules and, with `repair`, every later layer that can be repaired.
        """
        after = find_downstream(self.student.trace, losing_inputs) if self.repair else losing_inputs
        sites = self.calibration.schedule.sites(after)
        return [site for site in sites if site.module in losing_inputs or self._can_repair(site)]

    def _can_repair(self, site: Site) -> bool:
        """Return whether a layer that loses no inputs should be refitted to repair earlier errors.

        It must be unfrozen and not a routed expert. It also needs enough rows: with far fewer rows
        than inputs, as in a classifier head, a fit would only memorise them.
        """
        shape = self.calibration.memory.regression_shape(site)
        is_unfrozen = site.adapter.weight(site.module) not in self.student.frozen
        # Each refit keeps a copy of the weight, which is too expensive in a half-precision model.
        if self.student.transaction.half and not site.residual:
            return False
        has_enough_rows = shape.rows > TUNING.min_rows_per_feature * shape.features
        return is_unfrozen and not site.routed and has_enough_rows

    def group_shared_inputs(
        self, sites: list[Site], losing_inputs: Collection[nn.Module], *, penalised: bool
    ) -> dict[Site, list[Site]]:
        """Map each of `sites` that is refitted through its input to all that share that input.

        That method needs the layers to hold the teacher's weights, so the result is empty if the
        teacher is a separate model.
        """
        if self.teacher.run.model is not self.student.model:
            return {}
        schedule, frozen = self.calibration.schedule, self.student.frozen
        return group_by_shared_input(sites, losing_inputs, schedule, frozen, penalised=penalised)

    def _refit_site(
        self, site: Site, collector: Collector, inputs: Inputs, plan: Plan, result: SweepResult
    ) -> None:
        """Choose the neurons that the layer `site` reads, and refit its weights in place.

        `inputs` lists the narrowed hidden layers that it reads. The new choices and the layer's
        error are added to `result`.
        """
        features = self.calibration.memory.regression_shape(site).features
        pools, columns = {**plan.pools, **result.supports}, None
        is_narrowed = all(x in pools and self.ranks.is_recorded(x, port) for x, port in inputs)
        # Only the scale of a ridge penalty would depend on the features that are sure to go.
        if (
            inputs
            and is_narrowed
            and features > TUNING.max_cheap_features
            and not (site.routed or plan.ridge)
        ):
            dropped = [port.columns[x.dropped(pools[x])].flatten() for x, port in inputs]
            columns = complement(torch.cat(dropped), features)
        frozen = self.student.frozen | plan.fixed_biases
        regression = build_regression(collector, site, frozen, columns)
        regression = _ignore_dropped_outputs(regression, site, result.supports)
        for layer, port in inputs:
            self.ranks.record(layer, port, regression)
        offers = [_Offer.of(x, port, columns, pools) for x, port in inputs]
        rank = next(
            (Rank(x.taps, r) for x, r in plan.ranks.items() if x.site.module is site.module), None
        )
        solve = partial(self._choose_and_refit, regression, offers, plan, rank, result.supports)
        choices, fitted = solve(regression.damping)
        if choices and fitted.damping < TUNING.rechoose_below_damping * regression.damping:
            # The initial damping was too strong. That favours duplicates of strong neurons over
            # weak neurons that nothing can replace, so the choice is made again.
            second_try = solve(fitted.damping)
            choices, fitted = min((choices, fitted), second_try, key=lambda pair: pair[1].error)
        if columns is not None:
            weights = fitted.weights.new_zeros(
                len(fitted.weights), features, fitted.weights.shape[2]
            )
            fitted = replace(fitted, weights=weights.index_copy_(1, columns, fitted.weights))
        write_refit(site, fitted, frozen)
        result.choices.update(choices)
        result.errors[site.name] = fitted.error

    def _choose_and_refit(
        self,
        regression: Regression,
        offers: list[_Offer],
        plan: Plan,
        rank: Rank | None,
        supports: Supports,
        damping: float,
    ) -> tuple[dict[HiddenLayer, Choice], Refit]:
        """Choose neurons for the `offers` not yet in `supports`, and solve the refit on those kept.

        The result is the new choices and the fitted weights. The model does not change. `damping`
        applies to the choice, and `rank`, unless None, limits the rank of the weights.
        """
        choices, supports = {}, dict(supports)

        def find_kept_columns() -> Tensor:
            dropped = [x.columns_outside(supports[x.layer]) for x in offers if x.layer in supports]
            return columns_except(regression, dropped)

        for offer in offers:
            if (layer := offer.layer) not in supports:
                kept = find_kept_columns()
                others = kept[~torch.isin(kept, offer.columns)]
                terms = regression.selection_problems(
                    offer.columns, others, damping, mixed=not layer.stream
                )
                choices[layer] = self._choose_neurons(
                    layer, terms, plan.widths[layer], offer.neurons
                )
                del terms  # This frees memory for the refit.
                supports[layer] = choices[layer].kept
        return choices, refit(regression, find_kept_columns(), plan.ridge, rank=rank)

    def _choose_neurons(
        self,
        layer: HiddenLayer,
        terms: list[LeastSquares],
        width: int,
        offered: Tensor | None = None,
    ) -> Choice:
        """Select the `width` neurons of `layer` that best fit the least-squares `terms`.

        `offered` lists the neurons that the terms are about. By default those are all of them.
        """
        with self.teacher.layer_weights.active():  # The features are in the teacher's scale.
            in_norms = self.student.in_norms(layer)
        if offered is None:
            offered = torch.arange(layer.width, device="cpu")
        choice = self.selector.choose(terms, in_norms[offered], width)
        return replace(choice, kept=offered[choice.kept.cpu()])


def _ignore_dropped_outputs(regression: Regression, site: Site, supports: Supports) -> Regression:
    """Return `regression` with zero importance on the outputs of `site` that will be cut."""
    owners = {layer: kept for layer, kept in supports.items() if layer.owns([site.module])}
    if (removed := removed_channels(owners).get((site.name, False))) is None:
        return regression
    importance: Tensor = regression.importance.flatten().clone()
    importance[removed[1]] = 0
    return replace(regression, importance=importance.view_as(regression.importance))
