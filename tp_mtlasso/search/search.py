"""What the targets' searches share: the layers' sensitivities, and paths through the widths."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from torch import Tensor

from tp_mtlasso.blocks.finding import Block
from tp_mtlasso.errors import InfeasibleError
from tp_mtlasso.graph.factors import Factorable
from tp_mtlasso.graph.layer import HiddenLayer
from tp_mtlasso.reconstruction.candidates import Candidate, Reconstructor
from tp_mtlasso.reconstruction.student import Student
from tp_mtlasso.reconstruction.sweep import Plan
from tp_mtlasso.regression.selection import Choice
from tp_mtlasso.search.allocation import Path, cheapest_path, even_path
from tp_mtlasso.search.context import Context
from tp_mtlasso.search.scaling import block_losses, trial_batches
from tp_mtlasso.search.sensitivity import Sensitivity, measure_sensitivity
from tp_mtlasso.search.tuning import TUNING
from tp_mtlasso.search.widths import AllowedWidths, Pool
from tp_mtlasso.size.size import Flags, Floats, Size, Widths
from tp_mtlasso.utils import compat

Route = Callable[[list[Widths], Size], Path]
Realise = Callable[[Route, list[Widths]], Candidate | None]


@dataclass(frozen=True)
class Search:
    student: Student
    reconstructor: Reconstructor
    allowed: AllowedWidths
    sensitivity: Sensitivity
    losses: list[Floats]  # what each layer adds to the squared output error, at each width

    @classmethod
    def start(cls, context: Context, allowed: AllowedWidths) -> Search:
        """Check that the work fits in memory, and measure as much as the open widths call for."""
        student, calibration = context.student, context.calibration
        pairs = zip(student.choosable, student.leaders, strict=True)
        movable = [layer for layer, i in pairs if allowed.options[i][-1] < layer.width]
        narrowable = [layer for layer in movable if isinstance(layer, HiddenLayer)]
        factorable = [layer for layer in movable if isinstance(layer, Factorable)]
        blocks = [block for block in movable if isinstance(block, Block)]
        consumers = {port.module for layer in narrowable for port in layer.consumers}
        consumers |= {layer.site.module for layer in factorable}
        context.reconstructor.check_memory(consumers)
        undecided = any(len(options) > 1 for options in allowed.options)
        found = measure_sensitivity(context, narrowable, factorable, curves=undecided)
        known: dict[object, Tensor] = {x: curve.losses for x, curve in found.curves.items()}
        known.update(found.ranks.items())
        few = trial_batches(calibration, len(blocks))
        for block in calibration.progress(blocks, "Trying blocks"):
            known[block] = block_losses(block, student, context.validation, few)
        losses = [
            known[x].numpy() if x in known else np.zeros(x.width + 1) for x in student.choosable
        ]
        for i, leader in enumerate(student.leaders):
            if leader != i:
                losses[leader], losses[i] = losses[leader] + losses[i], 0 * losses[i]
        return cls(student, context.reconstructor, allowed, found, losses)

    def candidate(self, widths: Widths) -> Candidate:
        candidate = self.reconstructor.candidate(self._plan(widths))
        losses = {layer: curve.own for layer, curve in self.sensitivity.curves.items()}
        return replace(candidate, losses=losses, warnings=self.allowed.unmet)

    def better(self, *rivals: Widths) -> Candidate:
        """The best on the samples set aside, of those that are not expected to lose clearly."""
        best = min(rivals, key=self.predicted)
        close = {widths.tobytes(): widths for widths in rivals if self._may_win(widths, best)}
        return min(map(self.candidate, close.values()), key=lambda candidate: candidate.error)

    def best_that(
        self,
        fits: Callable[[Widths], bool],
        options: list[Widths],
        size: Size,
        realise: Realise | None = None,
    ) -> Candidate:
        """With every kind of cut, unless channels alone, or even widths, turn out better.

        `realise` makes a candidate on a route, if the widths that fit are only a first guess.
        """
        plain, found, faults = self._whole(options), list[Candidate](), list[Exception]()
        routes = [(self.cheapest, options), (self.cheapest, plain), (self.even, plain)]
        guesses: list[Widths] = []
        for route, own in routes:
            widths = route(own, size).filling(fits)
            if (guesses and not fits(widths)) or any(map(partial(np.array_equal, widths), guesses)):
                continue
            rivals = [g for g in guesses if self._is_predictable(g)]
            bound = any(candidate.cap_bound for candidate in found) or faults
            if bound or all(self._may_win(widths, rival) for rival in rivals):
                guesses.append(widths)
                try:
                    found += filter(
                        None, [realise(route, own) if realise else self.candidate(widths)]
                    )
                except InfeasibleError as fault:  # factors may cost more than the cap allows
                    faults.append(fault)
                found = sorted(found, key=lambda candidate: candidate.error)[:1]
        if not found:
            raise faults[0]
        return found[0]

    def _may_win(self, widths: Widths, favourite: Widths) -> bool:
        ports = [port for layer in self.student.layers for port in layer.consumers]
        convolved = 2 * sum(isinstance(x.module, compat.Convolution) for x in ports) > len(ports)
        margin = TUNING.rival_margin_convolutional if convolved else TUNING.rival_margin
        return margin * self.predicted(widths) <= self.predicted(favourite)

    def _is_predictable(self, widths: Widths) -> bool:
        """Errors in a transformer's ranks, blocks and stream compound far beyond their sum."""
        if not TUNING.distrust_transformer_cuts:
            return True
        layers, ranks, blocks = self.student.shape_at(widths)
        changed = [*({layer.site.module} for layer in ranks), *(block.parts for block in blocks)]
        convolved = all(any(isinstance(m, compat.Convolution) for m in own) for own in changed)
        return convolved and not any(x.stream and width < x.width for x, width in layers.items())

    def for_ratios(self) -> Candidate:
        """Each pool shares its total by sensitivity, unless even widths turn out better."""

        def even(options: list[Widths], _: Size) -> Path:
            return even_path(options, self.allowed.original)

        return self.better(self._pooled(self.cheapest), self._pooled(even))

    def predicted(self, widths: Widths) -> float:
        """The output error, if the layers' errors were independent and went unrepaired."""
        losses = [loss[width] for loss, width in zip(self.losses, widths, strict=True)]
        removed = widths[self.student.sizes.macs.blocks] == 0
        return math.sqrt(np.sum(losses, where=~self._held[removed].any(0)))

    def cheapest(self, options: list[Widths], size: Size) -> Path:
        return cheapest_path(options, self.losses, size, self._held[: size.inside.shape[1]])

    def even(self, options: list[Widths], _: Size) -> Path:
        return even_path(self._whole(options), self.allowed.original)

    def settled(self) -> list[Widths]:
        """Each layer's options, with one left for those in a pool."""
        widths, pooled = self._pooled(self.cheapest), self.allowed.pooled
        return [widths[[i]] if i in pooled else own for i, own in enumerate(self.allowed.options)]

    @cached_property
    def _held(self) -> Flags:
        """What goes with each block, but for widths that layers elsewhere take too."""
        student = self.student
        alone: Flags = np.bincount(student.leaders, minlength=len(student.leaders)) == 1
        return student.held & alone

    def _whole(self, options: list[Widths]) -> list[Widths]:
        """With every layer in one piece, every block, and the residual widths as they are."""
        pairs = zip(self.student.choosable, options, strict=True)
        return [own if isinstance(x, HiddenLayer) and not x.stream else own[:1] for x, own in pairs]

    def _plan(self, widths: Widths) -> Plan:
        by_layer, ranks, blocks = self.student.shape_at(widths)
        # A layer must know which of its outputs stay, or it would spend its rank on the others too.
        factorised = [layer.site.module for layer in ranks]
        choices = {
            layer: Choice(self.sensitivity.curves[layer].order[-width:].sort().values)
            for layer, width in by_layer.items()
            if width < layer.width
            and layer not in self.sensitivity.terms
            and layer.owns(factorised)
        }
        return Plan(by_layer, choices, self.sensitivity.terms, ranks=ranks, blocks=blocks)

    def _pooled(self, route: Route) -> Widths:
        """The widths with each pool brought to its total, and all other layers at their widest."""
        widths = np.array([options[0] for options in self.allowed.options], dtype=int)
        for pool in self.allowed.pools:
            widths = self._shared_out(pool, widths, route)
        return widths

    def _shared_out(self, pool: Pool, widths: Widths, route: Route) -> Widths:
        options = [widths[[i]] for i in range(len(widths))]
        for i in pool.members:
            options[i] = self.allowed.options[i]
        student = self.student
        own = [getattr(layer, "unit", 1) for layer in student.choosable]
        units = np.bincount(student.leaders, own, len(own)).astype(int)

        def total(widths: Widths) -> int:
            return int((widths * units)[pool.members].sum())

        path = route(options, Size.of_neurons(student.sizes.macs.full, units))
        if total(narrowest := path[len(path) - 1]) > pool.total:
            raise InfeasibleError(
                f"The ratio leaves {pool.total} neurons for {len(pool.members)} layers, which need "
                f"{total(narrowest)}. Lower it, or relax `max_pruning_ratio` or `round_to`."
            )
        return path.filling(lambda widths: total(widths) <= pool.total)
