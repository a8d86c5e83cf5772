"""How a measure is graded, and how it is put into words."""

from dataclasses import dataclass

from tp_mtlasso.model.metrics.intervals import Measure


@dataclass(frozen=True)
class Criterion:
    """The limits and the wording of one kind of measure.

    docs/guide.md says how the limits were set.

    Attributes:
        name: The name of the measures that this applies to.
        close: The worst value that is still close.
        damaged: The worst value that is not yet damaged. If it is above `close`, lower is better.
        phrase: What the slim model does, to follow "it". `{value}` stands for the measure,
            `{before}` for the dense model's own value, and `{missed}` for the number of samples
            that a share leaves out.
        style: The format of the value and of its interval.
        needs_certainty: Whether damage needs the whole confidence interval to be past the limit.
    """

    name: str
    close: float
    damaged: float
    phrase: str
    style: str = ".3f"
    needs_certainty: bool = False

    def severity(self, measure: Measure) -> int:
        """Return 0 if `measure` is close, 1 if it shows a change, and 2 if it shows damage."""
        sign, best = (1, measure.high) if self.close > self.damaged else (-1, measure.low)
        evidence = best if self.needs_certainty else measure.value
        return (sign * measure.value < sign * self.close) + (sign * evidence < sign * self.damaged)

    def describe(self, measure: Measure, samples: int) -> str:
        """Return the phrase that reports a measure over `samples` samples, with its interval."""
        value, low, high = (
            format(x, self.style) for x in (measure.value, measure.low, measure.high)
        )
        missed = round((1 - measure.value) * samples) if "{missed" in self.phrase else 0
        before = "" if measure.before is None else format(measure.before, self.style)
        phrase = self.phrase.format(value=value, before=before, missed=missed)
        return f"{phrase} (95% interval {low} to {high})"
