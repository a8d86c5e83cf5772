"""The cheapest model that stays within a drop in the user's own score."""

import math
from dataclasses import replace

from tp_mtlasso.reconstruction.candidates import Candidate
from tp_mtlasso.recovery.distillation import recovered
from tp_mtlasso.search.search import Search

_CALLS = 9  # of `evaluate`, beside the one on the dense model
_RECOVERED_CALLS = 4  # of those, since recovery takes far longer than a sweep
_RESOLUTION = 0.015  # of the dense model's MACs


def cheapest_within(search: Search, drop: float) -> Candidate:
    reconstructor = search.reconstructor
    bisection, found = _Bisection(search, drop), None
    if reconstructor.settings.recover:
        # Without recovery first, which tells cheaply where the costly candidates should start.
        found = bisection.run(_CALLS - _RECOVERED_CALLS, recovering=False)
        found = bisection.run(_RECOVERED_CALLS, recovering=True) or found
    else:
        found = bisection.run(_CALLS, recovering=False)
    warnings = ["`evaluate` returned NaN for some slim models, which counted as failing."]
    warnings = warnings if bisection.saw_nan else []
    if found is not None and not bisection.saw_failure:
        warnings.append(
            "`evaluate` passed even the narrowest model that was tried. Check `higher_is_better`, "
            "and that it compares with a copy of the dense model, not with the one being pruned."
        )
    if found is None:
        found = replace(reconstructor.unchanged(), score=reconstructor.dense_score)
        warnings.append(
            f"Nothing can go within `max_drop`={drop:g}, so the model is as it was. Allow a larger "
            "drop, or pass more calibration data."
        )
    return replace(found, warnings=(*found.warnings, *warnings))


class _Bisection:
    """On the share of the MACs that stays, along the cheapest path."""

    def __init__(self, search: Search, drop: float) -> None:
        self._search, self._drop = search, drop
        self._macs = search.reconstructor.student.sizes.macs
        self._path = search.cheapest(search.settled(), self._macs)
        self._passing = 0 if self._share(0) == 1 else -1  # ratios may have cut something already
        self.saw_nan = self.saw_failure = False

    def run(self, calls: int, *, recovering: bool) -> Candidate | None:
        """The cheapest candidate that passes, of those beyond any that passed before."""
        found, failing = None, len(self._path)
        for _ in range(calls):
            high, low = self._share(max(self._passing, 0)), self._share(failing)
            if failing - self._passing < 2 or (found and high - low < _RESOLUTION):
                break
            # Recovery moves the limit a little, and not halfway to nothing.
            step = 0.25 if recovering and failing == len(self._path) else 0.5
            position = self._first_below(high - step * (high - low))
            position = min(max(position, self._passing + 1), failing - 1)
            if self._passes(candidate := self._scored(position, recovering)):
                self._passing, found = position, candidate
            else:
                failing, self.saw_failure = position, True
            del candidate  # which holds a copy of the weights
        return found

    def _share(self, position: int) -> float:
        return self._macs(self._path[min(position, len(self._path) - 1)]) / self._macs.total

    def _first_below(self, share: float) -> int:
        return self._path.first(lambda widths: self._macs(widths) <= share * self._macs.total)

    def _scored(self, position: int, recovering: bool) -> Candidate:
        reconstructor = self._search.reconstructor
        candidate = self._search.candidate(self._path[position])
        return reconstructor.scored(
            recovered(candidate, reconstructor) if recovering else candidate
        )

    def _passes(self, candidate: Candidate) -> bool:
        reconstructor = self._search.reconstructor
        assert candidate.score is not None and reconstructor.dense_score is not None
        self.saw_nan |= math.isnan(candidate.score)
        sign = 1 if reconstructor.settings.higher_is_better else -1
        return sign * (reconstructor.dense_score - candidate.score) <= self._drop
