"""The search for the model with the fewest MACs within a given drop in the user's score."""

import math
from dataclasses import replace

from tp_mtlasso.compression.context import Context
from tp_mtlasso.compression.reconstruction.candidates import Candidate
from tp_mtlasso.compression.reconstruction.scoring import Scorer
from tp_mtlasso.compression.recovery.distillation import Recoverer
from tp_mtlasso.compression.search.search import Search
from tp_mtlasso.compression.search.tuning import TUNING
from tp_mtlasso.compression.shipping import Shipper
from tp_mtlasso.errors import InfeasibleError
from tp_mtlasso.structure.size import Size


def find_cheapest_within(context: Context, search: Search, drop: float) -> Candidate:
    """Return the candidate with the fewest MACs whose score is within `drop` of the dense one."""
    student, scorer = context.student, context.scorer
    bisection = _Bisection(search, student.sizes.macs, scorer, context.shipper, drop)
    if context.recoverer is None:
        best = bisection.run(TUNING.evaluate_calls)
    else:
        # A search without recovery cheaply finds where the expensive candidates should start.
        best = bisection.run(TUNING.evaluate_calls - TUNING.recovered_evaluate_calls)
        best = bisection.run(TUNING.recovered_evaluate_calls, context.recoverer) or best
    warnings = []
    if bisection.saw_nan:
        warnings.append("`evaluate` returned NaN for some slim models, which counted as failing.")
    if best is not None and not bisection.saw_failure:
        warnings.append(
            "`evaluate` passed even the narrowest model that was tried. Check `higher_is_better`, "
            "and that it compares with a copy of the dense model, not with the one being pruned."
        )
    if best is None:
        best = _keep_dense(context, drop)
        warnings.append(
            f"Nothing can go within `max_drop`={drop:g}, so the model is unchanged. Allow a larger "
            "drop, or pass more calibration data."
        )
    return replace(best, warnings=(*best.warnings, *warnings), is_final=True)


def _keep_dense(context: Context, drop: float) -> Candidate:
    """Return the dense model, scored. Under int8, its file is made accurate enough for `drop`."""
    dense, scorer = context.reconstructor.dense_candidate(), context.scorer
    if context.shipper.quantizer is None:
        return replace(dense, score=scorer.dense_score)
    for max_error in TUNING.int8_error_limits:
        candidate = scorer.score(context.shipper.quantize(dense, max_error=max_error))
        if scorer.drop_from_dense(candidate) <= drop:
            return candidate
    raise InfeasibleError(
        f"No int8 file scores within `max_drop`={drop:g}, even with nothing cut. Allow a larger "
        "drop, or leave `int8` out."
    )


class _Bisection:
    """A bisection along the cheapest path, for the fewest MACs whose score still passes."""

    def __init__(
        self, search: Search, macs: Size, scorer: Scorer, shipper: Shipper, drop: float
    ) -> None:
        """Prepare to search for a score that is at most `drop` worse than the dense model's."""
        self._search, self._macs = search, macs
        self._scorer, self._shipper, self._drop = scorer, shipper, drop
        self._path = search.cheapest_path(search.options_after_global_ratios(), self._macs)
        # The first position is known to pass only if fixed ratios have cut nothing there.
        self._passing = 0 if self._share(0) == 1 else -1
        self.saw_nan = self.saw_failure = False

    def run(self, calls: int, recoverer: Recoverer | None = None) -> Candidate | None:
        """Bisect with at most `calls` evaluations, and return the smallest passing candidate.

        Only widths narrower than any that passed in an earlier run are tried, and the result is
        None if none passes. With a `recoverer`, each candidate is distilled before it is scored.
        """
        best, failing = None, len(self._path)
        for _ in range(calls):
            high, low = self._share(max(self._passing, 0)), self._share(failing)
            if failing - self._passing < 2 or (best and high - low < TUNING.drop_resolution):
                break
            # Recovery moves the limit only a little, so half of the way would be too far.
            step = TUNING.recovered_step if recoverer and failing == len(self._path) else 0.5
            position = self._first_below(high - step * (high - low))
            position = min(max(position, self._passing + 1), failing - 1)
            if self._passes(candidate := self._score_at(position, recoverer)):
                self._passing, best = position, candidate
            else:
                failing, self.saw_failure = position, True
            del candidate  # It holds a copy of the weights.
        return best

    def _share(self, position: int) -> float:
        """Return the share of the dense MACs that remains at `position` on the path."""
        return self._macs(self._path[min(position, len(self._path) - 1)]) / self._macs.total

    def _first_below(self, share: float) -> int:
        """Return the first position on the path with at most `share` of the dense MACs."""
        return self._path.first_position(
            lambda widths: self._macs(widths) <= share * self._macs.total
        )

    def _score_at(self, position: int, recoverer: Recoverer | None) -> Candidate:
        """Return the scored candidate at `position` on the path, recovered first if asked."""
        candidate = self._search.build_candidate(self._path[position])
        if recoverer is not None:
            candidate = recoverer.recover(candidate)
        return self._scorer.score(self._shipper.quantize(candidate))

    def _passes(self, candidate: Candidate) -> bool:
        """Return whether a scored candidate is within the drop, and note a score that is NaN."""
        assert candidate.score is not None
        self.saw_nan |= math.isnan(candidate.score)
        return self._scorer.drop_from_dense(candidate) <= self._drop
