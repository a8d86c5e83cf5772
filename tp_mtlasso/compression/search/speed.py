"""The search for the most accurate model that is measured to reach a given speed-up."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from tp_mtlasso.compression.context import Context
from tp_mtlasso.compression.reconstruction.candidates import Candidate
from tp_mtlasso.compression.search.search import Route, Search
from tp_mtlasso.compression.search.tuning import TUNING
from tp_mtlasso.compression.search.widths import Limits, find_allowed_widths
from tp_mtlasso.compression.timing.latency import (
    draw_probe_shapes,
    find_width_step,
    fit_latency_model,
)
from tp_mtlasso.errors import InfeasibleError
from tp_mtlasso.structure.size import Size, Widths

_MAX_REASONS_SHOWN = 3  # An error message lists this many skipped layers.


class SpeedSearch:
    """A search that proposes widths from a latency model, times them, and corrects the model.

    Attributes:
        clock: Times the student at any widths, relative to the dense model.
        allowed: The widths that each layer may have, in steps that suit the timed kernels.
    """

    def __init__(
        self, context: Context, limits: Limits, uncut_speedup: float | None = None
    ) -> None:
        """Time the dense model, and find the step in which widths save time if none is given.

        `uncut_speedup` is the speed-up of int8 alone, if the caller has measured that.
        """
        self._known_uncut_speedup = uncut_speedup
        self._context = context
        self._student, self._calibration = context.student, context.calibration
        self._shipper = context.shipper
        self.clock = clock = self._shipper.clock
        self._limits = replace(
            limits, round_to=limits.round_to or find_width_step(clock, self._student)
        )
        self.allowed = find_allowed_widths(self._student, self._limits)

    def find_best(self, speedup: float) -> Candidate:
        """Return the most accurate candidate found that is at least `speedup` times as fast.

        Raises:
            InfeasibleError: Even the narrowest model is too slow.
        """
        if not self._limits.ratios and self._uncut_speedup >= speedup:
            return self._shipper.uncut  # Int8 alone is enough.
        # An impossible target should fail before the slow measurements.
        self._check_reach(speedup, self.allowed.options)
        search = self.start()
        self._check_reach(speedup, options := search.options_after_global_ratios())
        latency, share = self.fit_latency_model(), 1 / speedup

        def realise(route: Route, route_options: list[Widths]) -> Candidate | None:
            widths = self._find_fast_enough(search, route, route_options, share)
            is_fast_enough = self.clock.time_share(widths) <= share
            return self.build_timed_candidate(search, widths) if is_fast_enough else None

        best = search.build_best_within(
            partial(_is_predicted_within, latency, share), options, latency, realise
        )
        return best if self._shipper.quantizer is None else self._quantize(best, speedup)

    def _quantize(self, best: Candidate, speedup: float) -> Candidate:
        """Return `best` with an int8 file that is at least `speedup` times as fast."""
        shipper = self._shipper
        if ((own := shipper.time(shipper.quantize(best))).speedup or 0) >= speedup:
            return own
        # Its own remedies take too long. These are the ones with which its widths were timed.
        return replace(shipper.quantize(best, like=shipper.dense_file), speedup=best.speedup)

    def start(self) -> Search:
        """Time a few probe shapes, measure the layers' sensitivity, and return the search."""
        shapes = list(draw_probe_shapes(self._student, self.allowed.options, self.clock.probes))
        for widths in self._calibration.track_progress(shapes, "Timing"):
            self.clock.time_share(widths)
        return Search.start(self._context, self.allowed)

    def fit_latency_model(self) -> Size:
        """Fit and return a model of the share of the dense time, from all timings so far."""
        return fit_latency_model(self._student.sizes, self.clock, 1 / self._uncut_speedup)

    @property
    def _uncut_speedup(self) -> float:
        """The speed-up with nothing cut, which is 1 except with int8."""
        if self._shipper.quantizer is None:
            return 1.0
        return self._known_uncut_speedup or self._shipper.uncut.speedup or 1.0

    def build_timed_candidate(self, search: Search, widths: Widths) -> Candidate:
        """Return the refitted candidate at `widths`, with its measured speed-up."""
        return replace(search.build_candidate(widths), speedup=1 / self.clock.time_share(widths))

    def _find_fast_enough(
        self, search: Search, route: Route, options: list[Widths], share: float
    ) -> Widths:
        """Time widths along `route`, and return the best within `share` of the dense time.

        The best is the one with the least predicted error. If none is fast enough, the result is
        the fastest widths, which may be too slow as well.
        """
        passing: list[Widths] = []
        aim = wanted = share * (1 + TUNING.speed_near_enough) / 2
        for attempt in range(2 * TUNING.speed_rounds):
            if attempt < TUNING.latency_fits:
                path, aim = route(options, latency := self.fit_latency_model()), wanted
                low, high = latency(path[len(path) - 1]), latency.total
            widths = path.widest_that_fits(partial(_is_predicted_within, latency, max(aim, low)))
            if (measured := self.clock.time_share(widths)) <= share:
                passing.append(widths)
            if passing and (
                attempt + 1 >= TUNING.speed_rounds
                or TUNING.speed_near_enough * share <= measured <= share
            ):
                break
            low, high = (max(aim, low), high) if measured <= share else (low, latency(widths))
            # The latency model is likely to be off by the same amount at nearby widths.
            aim = latency(widths) + wanted - measured
            aim = aim if low < aim < high else (low + high) / 2
        return min(passing or [self._find_fastest(options)], key=search.predict_error)

    def _find_fastest(self, options: list[Widths]) -> Widths:
        """Return the narrowest widths in `options`, factorising layers only if that is faster."""
        factorised = np.array([choices[-1] for choices in options], dtype=int)
        unfactorised, ranks = factorised.copy(), self._student.sizes.macs.ranks
        unfactorised[ranks] = self._student.sizes.macs.full[ranks]
        distinct = self._student.sizes.macs.is_worth_factorising(factorised).any()
        return min(
            [unfactorised, factorised] if distinct else [unfactorised], key=self.clock.time_share
        )

    def _check_reach(self, speedup: float, options: list[Widths]) -> None:
        """Raise `InfeasibleError` if the fastest widths in `options` do not reach `speedup`."""
        if (share := self.clock.time_share(widths := self._find_fastest(options))) <= 1 / speedup:
            return
        student = self._student
        macs = student.sizes.macs(widths) / student.sizes.macs.total
        reasons = [*student.skipped.items(), *student.intact_reasons.items()][:_MAX_REASONS_SHOWN]
        raise InfeasibleError(
            f"`speedup` asks for {speedup:g} times as fast, and the best on offer is "
            f"{math.floor(100 / share) / 100:g}. Even the narrowest model, with widths in steps of "
            f"{self._limits.round_to}, has {macs:.0%} of the MACs and takes {share:.0%} of the "
            "time: the rest cannot be cut, or is the fixed overhead of each layer. Ask for less, "
            "time a larger batch, or relax `ignored_layers` or `max_pruning_ratio`."
            + " `prune_blocks=True` may help." * (not student.blocks)
            + "".join(f" {name!r} is skipped: {why}." for name, why in reasons)
        )


def _is_predicted_within(latency: Size, share: float, widths: Widths) -> bool:
    """Return whether `latency` predicts at most `share` of the dense time at `widths`."""
    return latency(widths) <= share
