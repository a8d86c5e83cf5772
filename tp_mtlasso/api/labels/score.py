"""The score of a model on the user's labels, beside the dense model's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Score:
    """A metric before and after pruning, on samples that had no part in choosing the slim model.

    Attributes:
        metric: The metric's name, such as "accuracy".
        unit: "points" for a metric that runs from 0 to 100, and "" for one whose best value is 1.
        before: The dense model's score.
        after: The slim model's score.
        difference: `after` minus `before`, which is negative for a loss.
        low: The lower end of the difference's 95% confidence interval.
        high: Its upper end.
        samples: The number of samples that were scored.
        max_drop: The largest loss that the user allows, in the same unit, or None.
    """

    metric: str
    unit: str
    before: float
    after: float
    difference: float
    low: float
    high: float
    samples: int
    max_drop: float | None = None

    @property
    def meets_max_drop(self) -> bool | None:
        """Whether the measured loss is within `max_drop`, or None without that target."""
        return None if self.max_drop is None else round(-self.difference, 9) <= self.max_drop

    @property
    def clearly_misses_max_drop(self) -> bool:
        """Whether even the best end of the interval is a larger loss than `max_drop`."""
        return self.max_drop is not None and -self.high > self.max_drop

    def lines(self) -> list[str]:
        """Return the scores as a sentence, and another on whether they meet `max_drop`."""
        digits, unit = (2, f" {self.unit}") if self.unit else (4, "")
        lines = [
            f"On {self.samples:,} labelled samples that pruning never saw, {self.metric} went from "
            f"{self.before:.{digits}f} to {self.after:.{digits}f}: a change of "
            f"{self.difference:+.{digits}f}{unit} (95% interval {self.low:+.{digits}f} to "
            f"{self.high:+.{digits}f})."
        ]
        if self.max_drop is None:
            return lines
        unit = unit.removesuffix("s") if self.max_drop == 1 else unit
        target = f"the target, a drop of at most {self.max_drop:g}{unit}"
        if self.meets_max_drop:
            doubt = ", although the interval allows a larger one" * (-self.low > self.max_drop)
            return [*lines, f"That meets {target}{doubt}."]
        doubt = ", although the interval allows a smaller one" * (not self.clearly_misses_max_drop)
        return [
            *lines,
            f"That MISSES {target}{doubt}. The search met it on other samples. Ask for a smaller "
            "drop, or pass more labelled data.",
        ]
