"""What the targets' searches share: the layers' sensitivities, and paths through the widths."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from torch import Tensor

from tp_mtlasso.compression.context import Context
from tp_mtlasso.compression.reconstruction.candidates import Candidate, Reconstructor
from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.compression.reconstruction.sweep import Plan
from tp_mtlasso.compression.search.allocation import Path, cheapest_path, even_path
from tp_mtlasso.compression.search.sensitivity import Sensitivity, measure_sensitivity
from tp_mtlasso.compression.search.trial_cuts import block_losses, trial_batches
from tp_mtlasso.compression.search.tuning import TUNING
from tp_mtlasso.compression.search.widths import AllowedWidths, Pool
from tp_mtlasso.errors import InfeasibleError
from tp_mtlasso.numerics.regression.selection import Choice
from tp_mtlasso.structure.blocks import Block
from tp_mtlasso.structure.graph.factors import Factorable
from tp_mtlasso.structure.graph.layer import HiddenLayer
from tp_mtlasso.structure.size import Flags, Floats, Size, Widths
from tp_mtlasso.utils import compat

# A route makes a path from each layer's allowed widths and the size that is to be reduced.
Route = Callable[[list[Widths], Size], Path]
# This makes a candidate from a route and the allowed widths, or None if it misses the target.
Realise = Callable[[Route, list[Widths]], Candidate | None]


@dataclass(frozen=True)
class Search:
    """The measured sensitivity of each layer, with methods to choose widths by it.

    Attributes:
        student: The model that is being pruned.
        reconstructor: Makes a candidate (a refitted slim model) from a plan.
        allowed: The widths that each layer may have.
        sensitivity: The measurements on the dense model.
        losses: What each layer adds to the squared output error, at each width. Of layers with tied
            widths, the leader has the sum and the others have zero.
    """

    student: Student
    reconstructor: Reconstructor
    allowed: AllowedWidths
    sensitivity: Sensitivity
    losses: list[Floats]

    @classmethod
    def start(cls, context: Context, allowed: AllowedWidths) -> Search:
        """Check the memory, measure the layers that `allowed` lets shrink, and return a search."""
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
        sensitivity = measure_sensitivity(context, narrowable, factorable, curves=undecided)
        known: dict[object, Tensor] = {x: curve.losses for x, curve in sensitivity.curves.items()}
        known.update(sensitivity.ranks.items())
        batches = trial_batches(calibration, len(blocks))
        for block in calibration.track_progress(blocks, "Trying blocks"):
            known[block] = block_losses(block, student, context.validation, batches)
        losses = [
            known[x].numpy() if x in known else np.zeros(x.width + 1) for x in student.choosable
        ]
        for i, leader in enumerate(student.leaders):
            if leader != i:
                losses[leader], losses[i] = losses[leader] + losses[i], 0 * losses[i]
        return cls(student, context.reconstructor, allowed, sensitivity, losses)

    def build_candidate(self, widths: Widths) -> Candidate:
        """Return the slim model that results from cutting to `widths` and refitting."""
        candidate = self.reconstructor.build_candidate(self._make_plan(widths))
        losses = {layer: curve.local_losses for layer, curve in self.sensitivity.curves.items()}
        return replace(candidate, losses=losses, warnings=self.allowed.unmet)

    def build_best_of(self, *rivals: Widths) -> Candidate:
        """Refit each of the widths arrays `rivals`, and return the candidate with least error.

        Rivals that are predicted to lose clearly are skipped. The error is measured on the
        validation samples.
        """
        best = min(rivals, key=self.predict_error)
        close = {widths.tobytes(): widths for widths in rivals if self._may_win(widths, best)}
        return min(map(self.build_candidate, close.values()), key=lambda candidate: candidate.error)

    def build_best_within(
        self,
        fits: Callable[[Widths], bool],
        options: list[Widths],
        size: Size,
        realise: Realise | None = None,
    ) -> Candidate:
        """Return the candidate with the least measured error among up to three plans that fit.

        The first plan uses every kind of cut. Channel-only and uniform plans are also tried, unless
        they are predicted to be clearly worse.

        Args:
            fits: Returns whether a widths array is within the budget.
            options: The widths that each layer may have.
            size: The count that the budget limits.
            realise: Makes the candidate for a route, where the widths that fit are only a first
                guess.

        Raises:
            InfeasibleError: No plan could be refitted within the cap on the weight-decay cost.
        """
        channels_only = self._restrict_to_channels(options)
        best: list[Candidate] = []
        faults: list[Exception] = []
        routes = [
            (self.cheapest_path, options),
            (self.cheapest_path, channels_only),
            (self.even_path, channels_only),
        ]
        guesses: list[Widths] = []
        for route, route_options in routes:
            widths = route(route_options, size).widest_that_fits(fits)
            if (guesses and not fits(widths)) or any(map(partial(np.array_equal, widths), guesses)):
                continue
            rivals = [g for g in guesses if self._is_predictable(g)]
            hit_cost_cap = any(candidate.cap_bound for candidate in best) or faults
            if hit_cost_cap or all(self._may_win(widths, rival) for rival in rivals):
                guesses.append(widths)
                try:
                    best += filter(
                        None,
                        [
                            realise(route, route_options)
                            if realise
                            else self.build_candidate(widths)
                        ],
                    )
                except InfeasibleError as fault:  # Factors may cost more than the cap allows.
                    faults.append(fault)
                best = sorted(best, key=lambda candidate: candidate.error)[:1]
        if not best:
            raise faults[0]
        return best[0]

    def list_promising_paths(
        self, options: list[Widths], size: Size, fits: Callable[[Widths], bool]
    ) -> list[Path]:
        """Return the cheapest path with every kind of cut, and the channel-only one if it may win.

        The two are compared at the widest widths that `fits`.
        """
        paths = [
            self.cheapest_path(x, size) for x in (options, self._restrict_to_channels(options))
        ]
        favourite, rival = (path.widest_that_fits(fits) for path in paths)
        if np.array_equal(favourite, rival) or not fits(rival):
            return paths[:1]
        is_clear = self._is_predictable(favourite) and not self._may_win(rival, favourite)
        return paths[:1] if is_clear else paths

    def _may_win(self, widths: Widths, favourite: Widths) -> bool:
        """Return whether the predicted error of `widths` is near or below that of `favourite`."""
        ports = [port for layer in self.student.layers for port in layer.consumers]
        convolved = 2 * sum(isinstance(x.module, compat.Convolution) for x in ports) > len(ports)
        margin = TUNING.rival_margin_convolutional if convolved else TUNING.rival_margin
        return margin * self.predict_error(widths) <= self.predict_error(favourite)

    def _is_predictable(self, widths: Widths) -> bool:
        """Return whether the predicted error of `widths` is reliable enough to skip rival plans.

        It is not if the plan narrows a residual stream, or factorises or removes layers other than
        convolutions. In a transformer, those errors compound far beyond their sum.
        """
        if not TUNING.distrust_transformer_cuts:
            return True
        layers, ranks, blocks = self.student.cuts_at(widths)
        changed = [*({layer.site.module} for layer in ranks), *(block.parts for block in blocks)]
        convolved = all(
            any(isinstance(m, compat.Convolution) for m in modules) for modules in changed
        )
        return convolved and not any(x.stream and width < x.width for x, width in layers.items())

    def build_for_ratios(self) -> Candidate:
        """Return the candidate that meets the user's pruning ratios.

        Each pool of globally pruned layers shares its total by sensitivity, unless uniform widths
        measure better.
        """

        def even(options: list[Widths], _: Size) -> Path:
            return even_path(options, self.allowed.original)

        return self.build_best_of(self._narrow_pools(self.cheapest_path), self._narrow_pools(even))

    def predict_error(self, widths: Widths) -> float:
        """Predict the output error at `widths`, assuming independent, unrepaired layer errors."""
        losses = [loss[width] for loss, width in zip(self.losses, widths, strict=True)]
        removed = widths[self.student.sizes.macs.blocks] == 0
        return math.sqrt(np.sum(losses, where=~self._removed_with_block[removed].any(0)))

    def cheapest_path(self, options: list[Widths], size: Size) -> Path:
        """Return the path through `options` that adds the least loss per unit of `size` saved."""
        return cheapest_path(
            options, self.losses, size, self._removed_with_block[: size.inside.shape[1]]
        )

    def even_path(self, options: list[Widths], _: Size) -> Path:
        """Return the path that narrows hidden layers uniformly, and makes no other kind of cut."""
        return even_path(self._restrict_to_channels(options), self.allowed.original)

    def options_after_global_ratios(self) -> list[Widths]:
        """Return each layer's allowed widths, once the ratios of `global_pruning` are applied.

        Layers that share such a ratio are each left with the one width that meets it best.
        """
        widths, pooled = self._narrow_pools(self.cheapest_path), self.allowed.pooled
        return [
            widths[[i]] if i in pooled else choices
            for i, choices in enumerate(self.allowed.options)
        ]

    @cached_property
    def _removed_with_block(self) -> Flags:
        """Which layers are removed with each block, as blocks × layers, except tied layers.

        A tied layer's width is shared with layers elsewhere, so it outlives the block.
        """
        student = self.student
        alone: Flags = np.bincount(student.leaders, minlength=len(student.leaders)) == 1
        return student.inside_blocks & alone

    def _restrict_to_channels(self, options: list[Widths]) -> list[Widths]:
        """Return `options` with factorisation, block removal and residual-stream cuts ruled out."""
        pairs = zip(self.student.choosable, options, strict=True)
        return [
            choices if isinstance(x, HiddenLayer) and not x.stream else choices[:1]
            for x, choices in pairs
        ]

    def _make_plan(self, widths: Widths) -> Plan:
        """Return the refit plan for `widths`, with factorised layers' neurons already chosen."""
        by_layer, ranks, blocks = self.student.cuts_at(widths)
        # A layer must know which of its outputs stay, or it would spend its rank on the others too.
        factorised = [layer.site.module for layer in ranks]
        choices = {
            layer: Choice(self.sensitivity.curves[layer].order[-width:].sort().values)
            for layer, width in by_layer.items()
            if width < layer.width
            and layer not in self.sensitivity.terms
            and layer.owns(factorised)
        }
        pools = {
            layer: curve.order[-size:].sort().values
            for layer, curve in self.sensitivity.curves.items()
            if (
                size := max(
                    TUNING.pool_multiple * by_layer.get(layer, layer.width), TUNING.min_pool
                )
            )
            < layer.width
        }
        return Plan(
            by_layer, choices, self.sensitivity.terms, ranks=ranks, blocks=blocks, pools=pools
        )

    def _narrow_pools(self, route: Route) -> Widths:
        """Return the widths with each pool cut to its total along `route`, and the rest widest."""
        widths = np.array([options[0] for options in self.allowed.options], dtype=int)
        for pool in self.allowed.pools:
            widths = self._narrow_pool(pool, widths, route)
        return widths

    def _narrow_pool(self, pool: Pool, widths: Widths, route: Route) -> Widths:
        """Return `widths` with the layers of `pool` narrowed along `route` to the pool's total.

        Raises:
            InfeasibleError: Even the narrowest allowed widths exceed the total.
        """
        options = [widths[[i]] for i in range(len(widths))]
        for i in pool.members:
            options[i] = self.allowed.options[i]
        student = self.student
        layer_units = [getattr(layer, "unit", 1) for layer in student.choosable]
        units = np.bincount(student.leaders, layer_units, len(layer_units)).astype(int)

        def total(widths: Widths) -> int:
            return int((widths * units)[pool.members].sum())

        path = route(options, Size.of_neurons(student.sizes.macs.full, units))
        if total(narrowest := path[len(path) - 1]) > pool.total:
            raise InfeasibleError(
                f"The ratio leaves {pool.total} neurons for {len(pool.members)} layers, which need "
                f"{total(narrowest)}. Lower it, or relax `max_pruning_ratio` or `round_to`."
            )
        return path.widest_that_fits(lambda widths: total(widths) <= pool.total)
