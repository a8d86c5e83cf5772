"""How a measure is graded, and how it is put into words."""

import math
from dataclasses import dataclass
from typing import Literal

from tp_mtlasso.model.metrics.intervals import Measure

Quality = Literal["close", "changed"]  # The grades that a user can ask for.


@dataclass(frozen=True)
class Criterion:
    """The limits and the wording of one kind of measure.

    docs/expect.md says how the limits were set.

    Attributes:
        name: The name of the measures that this applies to.
        close: The worst value that is still close.
        damaged: The worst value that is not yet damaged. If it is above `close`, lower is better.
        phrase: What the slim model does, to follow "it". `{value}` stands for the measure,
            `{before}` for the dense model's own value, and `{missed}` for the number of samples
            that a share leaves out.
        style: The format of the value and of its interval.
        max_width: If the confidence interval is wider than this, the measure rests on so few
            answers that it shows damage only if the whole interval is past the limit.
        close_bound: The worst that the far end of the interval may be for a close model, or None.
        power: The power of the outputs' error to which the measure's shortfall is proportional. It
            is 1 for a share of changed answers, and 2 for a divergence or a squared error.
        search_margin: How many standard errors worse than it is a search takes the measure to be,
            since a search stops where its samples were lucky.
    """

    name: str
    close: float
    damaged: float
    phrase: str
    style: str = ".3f"
    max_width: float = math.inf
    close_bound: float | None = None
    power: int = 1
    search_margin: float = 1.0

    def severity(self, measure: Measure) -> int:
        """Return 0 if `measure` is close, 1 if it shows a change, and 2 if it shows damage."""
        sign, best = (1, measure.high) if self.close > self.damaged else (-1, measure.low)
        evidence = best if measure.high - measure.low > self.max_width else measure.value
        has_changed = sign * measure.value < sign * self.close or self.is_undecided(measure)
        return has_changed + (sign * evidence < sign * self.damaged)

    def is_undecided(self, measure: Measure) -> bool:
        """Return whether `measure` would be close, if its interval did not reach so far."""
        bound = math.inf if self.close_bound is None else self.close_bound
        return measure.value <= self.close and measure.high > bound

    def measure_strain(self, measure: Measure, quality: Quality) -> float:
        """Return how much of the allowance for the grade `quality` is used up, where 1 is all.

        That includes the `search_margin`. The result grows with the square of the outputs' error.
        """
        ideal, worst = (1, measure.low) if self.close > self.damaged else (0, measure.high)
        limit = self.close if quality == "close" else self.damaged
        standard_error = (worst - measure.value) / 2
        share = (measure.value + self.search_margin * standard_error - ideal) / (limit - ideal)
        return math.inf if math.isnan(share) else float(max(share, 0) ** (2 / self.power))

    def describe(self, measure: Measure, samples: int) -> str:
        """Return the phrase that reports a measure over `samples` samples, with its interval."""
        value, low, high = (
            format(x, self.style) for x in (measure.value, measure.low, measure.high)
        )
        missed = round((1 - measure.value) * samples) if "{missed" in self.phrase else 0
        before = "" if measure.before is None else format(measure.before, self.style)
        phrase = self.phrase.format(value=value, before=before, missed=missed)
        return f"{phrase} (95% interval {low} to {high})"
