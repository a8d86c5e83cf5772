"""Whether the slim model can stand in for the dense one, in plain words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tp_mtlasso.model.metrics.expected_loss import EXPECTED_LOSS
from tp_mtlasso.model.metrics.intervals import Measure
from tp_mtlasso.model.metrics.tuning import TUNING
from tp_mtlasso.model.outputs.description import TaskName
from tp_mtlasso.model.tasks.base import SIGNAL_ERROR
from tp_mtlasso.model.tasks.registry import find_criterion

Grade = Literal["close", "changed", "damaged"]

_GRADES: tuple[Grade, ...] = ("close", "changed", "damaged")
_HEADLINES = {
    "close": "The slim model is close to the dense one.",
    "changed": "The slim model has changed noticeably.",
    "damaged": "The slim model is badly damaged.",
}
_UNDECIDED = "This data cannot show that the slim model is close to the dense one."


@dataclass(frozen=True)
class Verdict:
    """A judgement of how well the slim model reproduces the dense one, by their task's measure.

    It compares the two models with each other, without labels, so it is not an accuracy.

    Attributes:
        grade: "close", "changed" (check your own metric before you ship it) or "damaged".
        task: The task that was stated or detected, or None if the outputs do not show one.
        measures: The task's measures, each with a `name`, a `value`, and the `low` and `high` ends
            of its 95% confidence interval. The first decides the grade.
        samples: The number of samples that were measured.
        held_out: Whether the slim model was fitted without those samples.
        signal_error: The worst output's error relative to its own variation, if that gave a worse
            grade than the first measure did. Otherwise it is None.
        remedies: Advice on how to get a closer model. Each keyword has a sentence of its own.
        doubts: Reasons why the measures may not hold on real inputs. With any, the grade is never
            "close".
        unseen: Whether the samples also had no say in the search. If they had, because there were
            too few to set more aside, the measures are a little optimistic.
    """

    grade: Grade
    task: TaskName | None
    measures: tuple[Measure, ...]
    samples: int
    held_out: bool
    signal_error: float | None = None
    remedies: str = ""
    doubts: tuple[str, ...] = ()
    unseen: bool = False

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
        unseen: bool = False,
    ) -> "Verdict":
        """Grade a slim model by the worst of its first measure, its signal error and any doubts.

        Args:
            task: The name of the judged output's task, or None if it is unknown.
            measures: The task's measures, the deciding one first.
            signal_error: The worst output's error relative to its own variation.
            samples: The number of samples that were measured.
            held_out: Whether the slim model was fitted without those samples.
            untried: The pruner's Boolean keywords that were off and might help.
            doubts: Reasons why the data cannot show that the model is close.
            unseen: Whether the samples also had no say in the search.
        """
        by_measure = find_criterion(task, measures[0]).severity(measures[0])
        by_signal = sum(
            not signal_error <= limit for limit in (SIGNAL_ERROR.close, SIGNAL_ERROR.damaged)
        )
        deciding = signal_error if by_signal > by_measure else None
        remedies = "To do better, prune less or pass more calibration data."
        remedies += "".join(f" Passing `{keyword}=True` may help." for keyword in untried)
        return cls(
            _GRADES[max(by_measure, by_signal, bool(doubts))],
            task,
            measures,
            samples,
            held_out,
            deciding,
            remedies,
            tuple(doubts),
            unseen,
        )

    def lines(self) -> list[str]:
        """Return the verdict as lines of text: the grade, the measures, doubts and advice."""
        undecided = self.grade == "changed" and (self.doubts or self._is_interval_too_wide)
        lines = [f"{_UNDECIDED if undecided else _HEADLINES[self.grade]} {self.finding()}"]
        if others := [self._describe(measure) for measure in self.measures[1:]]:
            lines += [
                f"It also {', and '.join(others[i : i + 2])}." for i in range(0, len(others), 2)
            ]
        if self.task is None:
            lines[-1] += " Pass `task` to say what the outputs are."
        lines += self.doubts
        if self.held_out and not self.unseen:
            lines[-1] += " Those samples also guided the search, which flatters the model a little."
        if self._cannot_resolve_a_point and self.grade != "damaged":
            lines.append(
                f"{self.samples:,} samples are too few to resolve a point. More calibration data "
                "would give a surer verdict."
            )
        if self.grade == "changed" and not undecided:
            lines.append(f"Check your own metric before you ship it. {self.remedies}")
        if self.grade == "damaged":
            lines.append(f"Do not ship it as it is. {self.remedies}")
        return lines

    def warning(self) -> str:
        """Return the text of the warning that a damaged model raises."""
        return f"{_HEADLINES['damaged']} {self.finding()} {self.remedies}"

    def finding(self, which: str | None = None) -> str:
        """Return the sentence that gives the deciding measure and its interval.

        `which` replaces the word that says whether the samples were held out or fitted.
        """
        if which is None:
            which = "unseen " if self.unseen else "held-out " if self.held_out else "fitted "
        finding = f"On {self.samples:,} {which}samples it {self._describe(self.measures[0])}"
        if self.signal_error is None:
            return f"{finding}."
        return (
            f"{finding}, but an output has moved by {self.signal_error:.0%} of its own variation."
        )

    @property
    def _is_interval_too_wide(self) -> bool:
        """Whether only the width of the deciding measure's interval keeps it from being close."""
        is_undecided = find_criterion(self.task, self.measures[0]).is_undecided(self.measures[0])
        return is_undecided and self.signal_error is None

    @property
    def _cannot_resolve_a_point(self) -> bool:
        """Whether the verdict is in points, and its samples could easily be a point off."""
        first = self.measures[0]
        is_rough = self.samples < TUNING.samples_for_a_point or first.high - first.value > 1
        return first.name == EXPECTED_LOSS.name and is_rough

    def _describe(self, measure: Measure) -> str:
        """Return the words that report `measure` and its interval, to follow "it"."""
        return find_criterion(self.task, measure).describe(measure, self.samples)
