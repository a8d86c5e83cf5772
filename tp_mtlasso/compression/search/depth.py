"""Guessing how deep a cut can go before it uses up the allowance of a grade.

A cut's *depth* is the logarithm of its predicted speed-up. The strain that it adds, which is its
share of the allowance, is taken to grow with a power of the depth.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tp_mtlasso.compression.search.allocation import Path
from tp_mtlasso.compression.search.tuning import TUNING
from tp_mtlasso.compression.shipping import MIN_GAIN
from tp_mtlasso.structure.size import Size, Widths

RESOLUTION = math.log(MIN_GAIN)  # Depths that differ by less cannot be told apart by timing.
_TINY, _HUGE = 1e-3, 1e3


@dataclass(frozen=True)
class Outcome:
    """A cut that was tried. Its `gain` is its measured speed-up over the uncut model."""

    path: Path
    depth: float
    strain: float
    gain: float


def find_bracket(seen: Sequence[Outcome], limit: float) -> tuple[float, float]:
    """Return the depth of the deepest cut within `limit`, and of the next one beyond that."""
    passing = max((x.depth for x in seen if x.strain <= limit), default=0.0)
    return passing, min((x.depth for x in seen if x.depth > passing), default=math.inf)


@dataclass(frozen=True)
class DepthGuide:
    """A proposer of depths.

    Attributes:
        latency: The predicted time at any widths.
        floor: The strain with nothing cut, which is that of int8 alone.
    """

    latency: Size
    floor: float

    def depth_of(self, widths: Widths) -> float:
        """Return the depth of the cut to `widths`."""
        return math.log(self.latency.total / self.latency(widths))

    def find_widths(self, path: Path, depth: float) -> Widths:
        """Return the widest widths on `path` that reach `depth`, or else its narrowest."""
        return path.widest_that_fits(lambda widths: self.depth_of(widths) >= depth)

    def guess_first_depth(
        self, path: Path, predict_error: Callable[[Widths], float], int8_error: float
    ) -> float:
        """Return the depth to try first.

        If int8 alone has the output error `int8_error`, that shows how much strain an error causes.
        """
        if not (0 < self.floor < 1 and int8_error > 0):
            return TUNING.first_depth
        error = int8_error * math.sqrt(1 / self.floor - 1)
        position = path.first_position(lambda widths: predict_error(widths) > error)
        least, most = TUNING.first_depth_bounds
        return min(max(self.depth_of(path[min(position, len(path) - 1)]), least), most)

    def rate(self, outcome: Outcome) -> float:
        """Return the strain that a cut adds for the speed that it gains. Lower is better."""
        depth = max(math.log(outcome.gain), _TINY)
        return self._log_added_strain(outcome.strain) - TUNING.strain_exponent * math.log(depth)

    def propose_depth(self, seen: Sequence[Outcome], limit: float) -> float | None:
        """Return the depth whose strain should be just under `limit`.

        The result is None if that would not be measurably deeper than a cut already within it.
        """
        passing, failing = find_bracket(seen, limit)
        wanted = self._log_added_strain(TUNING.aimed_strain * limit)
        points = {x.depth: self._log_added_strain(x.strain) for x in seen}
        is_bracketed = passing in points and failing in points
        by_nearness = sorted(points, key=lambda depth: abs(points[depth] - wanted))
        anchor, *others = (passing, failing) if is_bracketed else by_nearness
        slope = TUNING.strain_exponent
        if others:
            span = math.log(max(others[0], _TINY) / max(anchor, _TINY)) or _TINY
            slope = max((points[others[0]] - points[anchor]) / span, 1)
            slope = slope if is_bracketed else min(slope, 2 * TUNING.strain_exponent)
        depth = max(anchor, _TINY) * math.exp(min((wanted - points[anchor]) / slope, math.log(2)))
        if depth > failing - RESOLUTION / 2:
            depth = (passing + failing) / 2
        narrowest = self.depth_of(seen[0].path[len(seen[0].path) - 1])
        return depth if min(depth, narrowest) > passing + RESOLUTION else None

    def _log_added_strain(self, strain: float) -> float:
        """Return the logarithm of what a cut adds to the floor, within finite bounds."""
        return math.log(min(max(strain - self.floor, _TINY), _HUGE))
