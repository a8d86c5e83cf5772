"""Whether the slim model can stand in for the dense one, in plain words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tp_mtlasso.model.agreement import Measure
from tp_mtlasso.model.columns.rare import RARE_LIMITS
from tp_mtlasso.model.task import TaskName

Grade = Literal["close", "changed", "damaged"]

# The worst values that are still close, and not yet damaged. docs/guide.md says how they were set.
_LIMITS = {
    "agreement": (0.97, 0.85),
    "entities": (0.99, 0.9),
    "rare": RARE_LIMITS,
    "texts": (0.9, 0.5),
    "neighbours": (0.9, 0.7),
    "r2": (0.99, 0.9),
    "kl": (0.05, 0.25),
}
_SIGNAL_LIMITS = (0.2, 0.4)  # for a model whose top class or neighbours are easy to keep
_HEADLINES = {
    "close": "The slim model is close to the dense one.",
    "changed": "The slim model has changed noticeably.",
    "damaged": "The slim model is badly damaged.",
}
_UNDECIDED = "This data cannot show that the slim model is close to the dense one."


@dataclass(frozen=True)
class Verdict:
    grade: Grade
    task: TaskName | None  # None if the outputs do not show it
    measures: tuple[Measure, ...]  # the first decides
    samples: int
    held_out: bool
    signal_error: float | None = None  # of the worst output, if that decides and no measure
    remedies: str = ""
    doubts: tuple[str, ...] = ()  # reasons why the measures may not hold on real inputs

    @classmethod
    def of(
        cls,
        task: TaskName | None,
        measures: tuple[Measure, ...],
        signal_error: float,
        samples: int,
        *,
        held_out: bool,
        untried: Sequence[str],
        doubts: Sequence[str] = (),
    ) -> "Verdict":
        if measures[-1].name == "rare" and _severity(measures[-1]) > _severity(measures[0]):
            measures = (measures[-1], *measures[:-1])
        by_measure = _severity(measures[0])
        by_signal = sum(not signal_error <= limit for limit in _SIGNAL_LIMITS)
        deciding = signal_error if by_signal > by_measure else None
        grades: tuple[Grade, ...] = ("close", "changed", "damaged")
        remedies = "prune less, or pass more calibration data"
        remedies += "".join(f", or {keyword}=True" for keyword in untried)
        return cls(
            grades[max(by_measure, by_signal, bool(doubts))],
            task,
            measures,
            samples,
            held_out,
            deciding,
            remedies,
            tuple(doubts),
        )

    def lines(self) -> list[str]:
        undecided = self.grade == "changed" and self.doubts
        lines = [f"{_UNDECIDED if undecided else _HEADLINES[self.grade]} {self.finding()}"]
        if others := [self._phrase(measure) for measure in self.measures[1:]]:
            lines.append(f"It also {', and '.join(others)}.")
        if self.task is None:
            lines[-1] += " Pass `task` to say what the outputs are."
        lines += self.doubts
        if self.grade == "changed" and not undecided:
            lines.append(f"Check your own metric before you ship it. Or {self.remedies}.")
        if self.grade == "damaged":
            lines.append(f"Do not ship it as it is: {self.remedies}.")
        return lines

    def warning(self) -> str:
        return f"{_HEADLINES['damaged']} {self.finding()} To do better, {self.remedies}."

    def finding(self, which: str | None = None) -> str:
        """Return the sentence that gives the deciding measure and its interval.

        `which` replaces the word that says whether the samples were held out or fitted.
        """
        if which is None:
            which = "held-out " if self.held_out else "fitted "
        finding = f"On {self.samples:,} {which}samples it {self._phrase(self.measures[0])}"
        if self.signal_error is None:
            return f"{finding}."
        return (
            f"{finding}, but an output has moved by {self.signal_error:.0%} of its own variation."
        )

    def _phrase(self, measure: Measure) -> str:
        style = ".1%" if measure.name in ("agreement", "neighbours", "texts") else ".3f"
        value, low, high = (format(x, style) for x in (measure.value, measure.low, measure.high))
        chosen = {"tokens": "the top-1 token", "multilabel": "all labels"}
        changed = round((1 - measure.value) * self.samples) if measure.name == "texts" else 0
        return {
            "texts": f"changes {changed:,} of the generated texts and keeps {value}",
            "entities": f"finds the dense model's entities with an F1 of {value}",
            "rare": f"reproduces the dense model's rare answers with an F1 of {value}",
            "agreement": f"agrees on {chosen.get(self.task or '', 'the top-1 class')} for {value}",
            "neighbours": f"keeps {value} of the nearest neighbours",
            "kl": f"has a KL divergence of {value} nats a token",
            "r2": f"follows the dense outputs with an R² of {value}",
        }[measure.name] + f" (95% interval {low} to {high})"


def _severity(measure: Measure) -> int:
    """Return 0 if `measure` is close, 1 if it has changed, and 2 if it shows damage."""
    close, damaged = _LIMITS[measure.name]
    if measure.name == "rare":  # among a few answers, two near ties must not count as damage
        return (measure.value < close) + (measure.high < damaged)
    sign = 1 if close > damaged else -1
    return sum(sign * measure.value < sign * limit for limit in (close, damaged))
