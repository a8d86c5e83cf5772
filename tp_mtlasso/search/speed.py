"""The best model that is measured to be so many times as fast."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from tp_mtlasso.errors import InfeasibleError
from tp_mtlasso.reconstruction.candidates import Candidate
from tp_mtlasso.search.context import Context
from tp_mtlasso.search.search import Route, Search
from tp_mtlasso.search.tuning import TUNING
from tp_mtlasso.search.widths import Limits, allowed_widths
from tp_mtlasso.size.size import Size, Widths
from tp_mtlasso.timing.clocks import make_clock
from tp_mtlasso.timing.latency import fitted, multiple_of, probes

_SHOWN = 3


class SpeedSearch:
    """Proposes widths by a fitted latency, measures them, and corrects the fit."""

    def __init__(self, context: Context, limits: Limits) -> None:
        self._context = context
        self._student, self._calibration = context.student, context.calibration
        self.clock = clock = make_clock(
            self._student, self._calibration.processes, context.latency_fn
        )
        self._limits = replace(
            limits, round_to=limits.round_to or multiple_of(clock, self._student)
        )
        self.allowed = allowed_widths(self._student, self._limits)

    def best(self, speedup: float) -> Candidate:
        self._check_reach(speedup, self.allowed.options)  # before the work that takes long
        search = self.start()
        self._check_reach(speedup, options := search.settled())
        latency, share = self.latency(), 1 / speedup

        def realise(route: Route, own: list[Widths]) -> Candidate | None:
            widths = self._fast_enough(search, route, own, share)
            return self.timed(search, widths) if self.clock.share(widths) <= share else None

        return search.best_that(partial(_within, latency, share), options, latency, realise)

    def start(self) -> Search:
        shapes = list(probes(self._student, self.allowed.options, self.clock.probes))
        for widths in self._calibration.progress(shapes, "Timing"):
            self.clock.share(widths)
        return Search.start(self._context, self.allowed)

    def latency(self) -> Size:
        return fitted(self._student.sizes, self.clock)

    def timed(self, search: Search, widths: Widths) -> Candidate:
        return replace(search.candidate(widths), speedup=1 / self.clock.share(widths))

    def _fast_enough(
        self, search: Search, route: Route, options: list[Widths], share: float
    ) -> Widths:
        """Of the shapes that were measured to take at most `share`, the one that loses least."""
        passing: list[Widths] = []
        aim = wanted = share * (1 + TUNING.speed_near_enough) / 2
        for attempt in range(2 * TUNING.speed_rounds):
            if attempt < TUNING.latency_fits:
                path, aim = route(options, latency := self.latency()), wanted
                low, high = latency(path[len(path) - 1]), latency.total
            widths = path.filling(partial(_within, latency, max(aim, low)))
            if (measured := self.clock.share(widths)) <= share:
                passing.append(widths)
            if passing and (
                attempt + 1 >= TUNING.speed_rounds
                or TUNING.speed_near_enough * share <= measured <= share
            ):
                break
            low, high = (max(aim, low), high) if measured <= share else (low, latency(widths))
            aim = latency(widths) + wanted - measured  # what the fit misses here, it misses nearby
            aim = aim if low < aim < high else (low + high) / 2
        return min(passing or [self._fastest(options)], key=search.predicted)

    def _fastest(self, options: list[Widths]) -> Widths:
        """The narrowest shape, with its layers split only if that is faster."""
        split = np.array([own[-1] for own in options], dtype=int)
        whole, ranks = split.copy(), self._student.sizes.macs.ranks
        whole[ranks] = self._student.sizes.macs.full[ranks]
        distinct = self._student.sizes.macs.gains(split).any()
        return min([whole, split] if distinct else [whole], key=self.clock.share)

    def _check_reach(self, speedup: float, options: list[Widths]) -> None:
        if (share := self.clock.share(widths := self._fastest(options))) <= 1 / speedup:
            return
        student = self._student
        macs = student.sizes.macs(widths) / student.sizes.macs.total
        reasons = [*student.skipped.items(), *student.whole.items()][:_SHOWN]
        raise InfeasibleError(
            f"`speedup` asks for {speedup:g} times as fast, and the best on offer is "
            f"{math.floor(100 / share) / 100:g}. Even the narrowest model, with widths in steps of "
            f"{self._limits.round_to}, has {macs:.0%} of the MACs and takes {share:.0%} of the "
            "time: what is left cannot be cut, or is the fixed cost of each layer. Ask for less, "
            "time a larger batch, or relax `ignored_layers` or `max_pruning_ratio`."
            + " `prune_blocks=True` may help." * (not student.blocks)
            + "".join(f" {name!r} is skipped: {why}." for name, why in reasons)
        )


def _within(latency: Size, share: float, widths: Widths) -> bool:
    return latency(widths) <= share
