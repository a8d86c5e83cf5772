"""Classification: a score for each class, of which the largest is the answer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from tp_mtlasso.model.metrics.criterion import Criterion
from tp_mtlasso.model.metrics.expected_loss import EXPECTED_LOSS, LossTally
from tp_mtlasso.model.metrics.intervals import Measure, estimate_share
from tp_mtlasso.model.metrics.tally import (
    OutputPair,
    RowTally,
    Tally,
    kl_divergences,
    same_top_class,
)
from tp_mtlasso.model.outputs.description import OutputInfo, TaskName
from tp_mtlasso.model.outputs.rare import count_rare, count_usual, tabulate_classes, tabulate_labels
from tp_mtlasso.model.outputs.tensors import centre_rows, zero_masked_entries
from tp_mtlasso.model.outputs.tuning import TUNING
from tp_mtlasso.model.tasks.base import R2, BaseTask

TOP_CLASS = Criterion("agreement", 0.97, 0.85, "agrees on the top-1 class for {value}", ".1%")
RARE_ANSWERS = Criterion(
    "rare",
    0.9,
    0.7,
    "reproduces the dense model's rare answers with an F1 of {value}",
    max_width=0.5,  # Among a few answers, two near ties must not count as damage.
)
_FEW_RARE_ANSWERS = (
    "The dense model gives the same answer for nearly all of these samples, and too few get "
    "another to show whether the slim model keeps the rare answers. Pass more data. Or pass "
    "`validation` samples with more of the rare cases."
)


class Classifier(BaseTask):
    """What single-label and multi-label classification share.

    Both are judged by the accuracy that they are expected to lose. Where one answer dominates, they
    are also judged by the F1 on the others, and the worse grade counts.
    """

    criteria: ClassVar[tuple[Criterion, ...]] = (EXPECTED_LOSS, TOP_CLASS, RARE_ANSWERS)

    def choose_measures(
        self, available: Mapping[str, Measure], earlier: tuple[Measure, ...]
    ) -> tuple[Measure, ...]:
        """Return the expected loss, the agreement and any F1 on rare answers, the worst first."""
        overall = available.get("agreement", available["r2"])
        loss = self._find_loss(available)
        measures = (overall,) if loss is None else (loss, overall)
        if (rare := available.get("rare")) is None:
            return measures
        criterion = next(c for c in (*self.criteria, R2) if c.name == measures[0].name)
        is_rare_worse = RARE_ANSWERS.severity(rare) > criterion.severity(measures[0])
        return (rare, *measures) if is_rare_worse else (*measures, rare)

    def _find_loss(self, available: Mapping[str, Measure]) -> Measure | None:
        """Return the expected loss in points, or None if the task cannot estimate one."""
        return available.get(EXPECTED_LOSS.name)

    @classmethod
    def find_doubts(cls, measures: Sequence[Measure]) -> list[str]:
        """Return a doubt if the rare answers are so few that close and damaged both fit them."""
        is_undecided = any(
            m.name == "rare" and m.low < RARE_ANSWERS.damaged and m.high >= RARE_ANSWERS.close
            for m in measures
        )
        return [_FEW_RARE_ANSWERS] if is_undecided else []

    def predict_labels(self, scores: Tensor) -> Tensor:
        """Return which yes-or-no scores are above even odds."""
        return scores > (0.5 if self.info.probabilities else 0.0)

    def tabulate_answers(self, pair: OutputPair) -> Tensor:
        """Return the table of both models' answers, taking each column as a yes or a no."""
        slim, dense = (self.predict_labels(rows.values) for rows in (pair.slim, pair.dense))
        return tabulate_labels(slim, dense, pair.dense.samples)


class Classes(Classifier):
    """A classifier that picks one class, or that has a single score for yes or no."""

    name: ClassVar[TaskName | None] = "classes"

    def __init__(self, info: OutputInfo) -> None:
        super().__init__(info)
        # The expected loss already weighs each error against the margins that it could overturn.
        self.graded_by_signal = info.tagging is not None

    def make_tallies(self) -> list[Tally[Any]]:
        """Return accumulators for the expected loss, the top-1 agreement and the rare answers."""
        if self.info.tagging is not None:  # A tagger's rare answers are its entities.
            return [RowTally(same_top_class)]
        loss = LossTally(probabilities=self.info.probabilities)
        return [loss, RowTally(same_top_class), RareAnswerTally(self.tabulate_answers)]

    def tabulate_answers(self, pair: OutputPair) -> Tensor:
        """Return the table of both models' top classes, or of yes and no for a single score."""
        if pair.dense.values.shape[1] == 1:
            return super().tabulate_answers(pair)
        return tabulate_classes(pair.slim.values, pair.dense.values)

    def estimate_temperature(self, dense: Tensor) -> float:
        """Return the standard deviation of the logits, and at least 1, as the temperature.

        A classifier is too confident on the samples that it was trained on for its unsoftened
        probabilities to teach much.
        """
        return max(float(centre_rows(zero_masked_entries(dense)).std()), 1.0)

    def sum_divergence(self, slim: Tensor, dense: Tensor, temperature: float) -> Tensor:
        """Return the KL divergence between the softened class distributions, summed over rows."""
        softened = slim / temperature, dense / temperature
        return kl_divergences(*softened, probabilities=self.info.probabilities).sum()


class RareAnswerTally(Tally[tuple[bool, Tensor]]):
    """Measures the F1 on a classifier's rare answers, with the dense model's as the truth."""

    def __init__(self, tabulate: Callable[[OutputPair], Tensor]) -> None:
        super().__init__()
        self._tabulate = tabulate

    def add(self, pair: OutputPair) -> None:
        """Record whether the batch was fitted, and the table of both models' answers."""
        self.records.append((pair.fitted, self._tabulate(pair)))

    def measure(self, records: list[tuple[bool, Tensor]]) -> list[Measure]:
        """Return the F1 on held-out rare answers, or nothing unless one answer dominates.

        Fitted samples help to decide whether one does.
        """
        held_out = [table for fitted, table in records if not fitted]
        if not held_out or len({table.shape[1] for _, table in records}) > 1:
            return []
        usual, hits, answers = count_usual(torch.cat([table for _, table in records]))
        share = estimate_share("usual", hits, answers)
        if share.value < TUNING.dominant_share or share.low < TUNING.dominant_share_bound:
            return []
        shared, given = count_rare(torch.cat(held_out), usual)
        if not given.any():  # There was nothing to lose, so the interval is all of 0 to 1.
            return [Measure("rare", 1.0, 0.0, 1.0)]
        return [estimate_share("rare", shared, given)]
