"""The metrics that labels give: accuracy, MRR, Spearman's correlation, entity F1, F1 and R².

The libraries that compute them are slow to import, so each is imported where it is used.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from tp_mtlasso.api.labels.classes import check_matching, warn_of_poor_score
from tp_mtlasso.api.labels.tags import OUTSIDE, TagSet
from tp_mtlasso.api.labels.tuning import TUNING
from tp_mtlasso.errors import DataError
from tp_mtlasso.io.sources.inputs.base import Example
from tp_mtlasso.io.sources.inputs.labels import parse_labels

Rows = NDArray[np.float64]


class Metric(ABC):
    """A score of a model's answers against the labels, for which higher is better.

    A score is made in two steps, so that it can be resampled without scoring any answer again.

    Attributes:
        name: What the report calls the metric.
        in_points: Whether the score runs from 0 to 100. Otherwise its best value is 1.
    """

    name: ClassVar[str]
    in_points: ClassVar[bool] = True

    @abstractmethod
    def tally(self, examples: Sequence[Example], answers: Sequence[Any]) -> Rows:
        """Return the rows that one group of examples adds to the score: one for each sample."""

    def combine(self, rows: Rows) -> float:
        """Return the score of some rows from `tally`. By default it is their mean, in points."""
        return 100 * float(rows.mean()) if len(rows) else math.nan

    @abstractmethod
    def check(self, examples: Sequence[Example], answers: Sequence[Any]) -> None:
        """Raise `DataError`, or warn, if the dense model's `answers` cast doubt on the labels."""


class Accuracy(Metric):
    """The share of the samples that get the right class.

    Args:
        classes: The index of the class that each label stands for.
        count: The number of the model's classes.
    """

    name = "accuracy"

    def __init__(self, classes: dict[Any, int], count: int) -> None:
        self._classes, self._count = classes, count

    def tally(self, examples: Sequence[Example], answers: Sequence[Any]) -> Rows:
        """Return 1 for each right answer, and 0 for each wrong one."""
        from torchmetrics.functional.classification import multiclass_accuracy

        labels = [self._classes[example.label] for example in examples]
        true, given = torch.tensor([labels, answers], device="cpu")[..., None]
        hits = multiclass_accuracy(given, true, self._count, "micro", multidim_average="samplewise")
        return hits.double().numpy().reshape(-1, 1)

    def check(self, examples: Sequence[Example], answers: Sequence[Any]) -> None:
        """Check that the labels are not matched to the wrong classes."""
        check_matching([self._classes[example.label] for example in examples], answers)


class ReciprocalRank(Metric):
    """The mean reciprocal rank of a query's best relevant candidate."""

    name = "MRR"

    def tally(self, examples: Sequence[Example], answers: Sequence[Any]) -> Rows:
        """Return a row for each query that has several candidates, and a relevant one."""
        from torchmetrics.functional.retrieval import retrieval_reciprocal_rank

        queries = defaultdict(list)
        for example, score in zip(examples, answers, strict=True):
            queries[example.group].append((-score, bool(to_numbers(example.label)[0])))
        rows = []
        for candidates in queries.values():
            # Ties go against the model, or equal scores would profit from the order of the file.
            relevant = torch.tensor([x for _, x in sorted(candidates)], device="cpu")
            if len(relevant) > 1 and relevant.any():
                # torchmetrics ignores scores that are not positive, so it is given ranks.
                ranks = torch.arange(len(relevant), 0, -1.0, device="cpu")
                rows.append(float(retrieval_reciprocal_rank(ranks, relevant)))
        return np.array(rows).reshape(-1, 1)

    def check(self, examples: Sequence[Example], answers: Sequence[Any]) -> None:
        """Check that the relevant candidates tend to get the higher scores."""
        Spearman().check(examples, answers)


class Spearman(Metric):
    """The rank correlation between the model's scores and the labels."""

    name, in_points = "Spearman's correlation", False

    def tally(self, examples: Sequence[Example], answers: Sequence[Any]) -> Rows:
        """Return each sample's label beside the model's answer."""
        return np.column_stack([[to_numbers(example.label) for example in examples], answers])

    def combine(self, rows: Rows) -> float:
        """Return the correlation, which is 0 if all answers or all labels are the same."""
        from scipy.stats import spearmanr

        return float(spearmanr(*rows.T).statistic) if np.ptp(rows, axis=0).all() else 0.0

    def check(self, examples: Sequence[Example], answers: Sequence[Any]) -> None:
        """Check that the scores rise with the labels."""
        correlation = self.combine(self.tally(examples, answers))
        finding = (
            f"The dense model's scores have a correlation of {correlation:.2f} with the labels"
        )
        if correlation < -_find_chance_correlation(len(examples)):
            raise DataError(
                f"{finding}, so the labels seem to be reversed. A higher label must mean a higher "
                "score, and 1 must mean relevant."
            )
        if correlation < _find_chance_correlation(len(examples)):
            warn_of_poor_score(f"{finding}, which is no better than chance")


class RSquared(Spearman):
    """The share of the labels' variance that the model explains, averaged over its outputs."""

    name = "R²"

    def combine(self, rows: Rows) -> float:
        """Return R² of rows that hold the labels and then the answers."""
        from torchmetrics.functional.regression import r2_score

        labels, answers = torch.from_numpy(rows).chunk(2, dim=1)
        # torchmetrics takes a small variance for none, so both are put on the labels' scale.
        mean, scale = labels.mean(0), labels.std(0).clamp_min(torch.finfo(labels.dtype).tiny)
        return float(r2_score((answers - mean) / scale, (labels - mean) / scale))

    def check(self, examples: Sequence[Example], answers: Sequence[Any]) -> None:
        """Check that the model beats the labels' mean, and so is on their scale."""
        rows = self.tally(examples, answers)
        if (score := self.combine(rows)) > 0:
            return
        finding = f"The dense model has an R² of {score:.3g}, which is no better than a constant"
        correlation = super().combine(rows[:, [0, rows.shape[1] // 2]])
        if abs(correlation) > max(_find_chance_correlation(len(rows)), TUNING.close_correlation):
            raise DataError(
                f"{finding}, although its outputs have a correlation of {correlation:.2f} with the "
                "labels. Scale the labels as they were scaled for training."
            )
        warn_of_poor_score(finding)


class EntityF1(Metric):
    """The F1 score of entities, each of which must have the right words and the right type."""

    name = "entity F1"

    def __init__(self, tags: TagSet) -> None:
        self._tags = tags

    def tally(self, examples: Sequence[Example], answers: Sequence[Any]) -> Rows:
        """Return each sentence's counts of entities: the right, the found and the labelled."""
        from nervaluate import Evaluator

        rows = []
        for true, given in map(self._to_bio, examples, answers):
            evaluator = Evaluator([true], [given], self._tags.types, loader="list")
            counts = evaluator.evaluate()["overall"]["strict"]
            rows.append((counts.correct, counts.actual, counts.possible))
        return np.array(rows, float)

    def combine(self, rows: Rows) -> float:
        """Return the F1 score of all the entities together."""
        right, found, labelled = rows.sum(0)
        return float(200 * right / (found + labelled)) if found + labelled else math.nan

    def check(self, examples: Sequence[Example], answers: Sequence[Any]) -> None:
        """Check that the tags are not matched wrongly, on the words that are in some entity."""
        words = [
            (
                true.removeprefix("B-").removeprefix("I-"),
                given.removeprefix("B-").removeprefix("I-"),
            )
            for sentence in map(self._to_bio, examples, answers)
            for true, given in zip(*sentence, strict=True)
            if true != OUTSIDE or given != OUTSIDE
        ]
        check_matching([true for true, _ in words], [given for _, given in words])

    def _to_bio(self, example: Example, answer: Sequence[Any]) -> tuple[list[str], list[str]]:
        """Return the right tags and the model's, both in the scheme that is scored."""
        return self._tags.to_bio(example.label), self._tags.to_bio(answer)


class AnswerF1(Metric):
    """SQuAD's F1 score: the overlap in words between an answer and the nearest right one."""

    name = "F1"

    def tally(self, examples: Sequence[Example], answers: Sequence[Any]) -> Rows:
        """Return each answer's F1 score. Where there is no right answer, an empty one is right."""
        from torchmetrics.functional.text import squad

        rows = []
        for example, answer in zip(examples, answers, strict=True):
            texts = example.label if isinstance(example.label, list | tuple) else [example.label]
            target: Any = {"id": "", "answers": {"text": list(map(str, texts)) or [""]}}
            rows.append(float(squad({"id": "", "prediction_text": answer}, target)["f1"]) / 100)
        return np.array(rows).reshape(-1, 1)

    def check(self, examples: Sequence[Example], answers: Sequence[Any]) -> None:
        """Warn if the answers have next to nothing in common with the labels."""
        if (score := self.combine(self.tally(examples, answers))) < TUNING.chance_answer_f1:
            warn_of_poor_score(f"The dense model's answers have an F1 score of only {score:.1f}")


def to_numbers(label: Any) -> list[float]:
    """Return a label as a list of finite numbers, or raise `DataError` if it is something else."""
    if (numbers := parse_labels([label])) is None:
        raise DataError(
            f"The model gives numbers, but the label {label!r:.60} is not one. Name a column of "
            "numbers with --label-column."
        )
    return list(numbers[0])


def _find_chance_correlation(count: int) -> float:
    """Return the largest correlation that `count` samples may show by chance."""
    return TUNING.significance / math.sqrt(count)
