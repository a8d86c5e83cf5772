"""Choosing the metric that suits a model and the user's labels."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tp_mtlasso.api.labels.classes import match_classes
from tp_mtlasso.api.labels.metrics import (
    Accuracy,
    AnswerF1,
    EntityF1,
    Metric,
    ReciprocalRank,
    RSquared,
    Spearman,
    to_numbers,
)
from tp_mtlasso.api.labels.tags import TagSet
from tp_mtlasso.errors import DataError
from tp_mtlasso.io.sources.inputs.base import Example, Inputs


def choose_metric(
    inputs: Inputs,
    examples: Sequence[Example],
    answers: Sequence[Any],
    width: int,
    other_labels: Sequence[Any],
) -> Metric:
    """Return the metric for a model's kind of answer and the labels of `examples`.

    Args:
        inputs: The model's kind of input, which knows its kind of answer and its classes.
        examples: All the labelled examples that will be scored.
        answers: The dense model's answers to them.
        width: The size of the last axis of the model's output, such as its number of classes.
        other_labels: The labels of samples that are not scored, which may show more classes.

    Raises:
        DataError: The labels are not of the kind that the model gives, or match no class of it.
    """
    labels, names = [example.label for example in examples], inputs.class_names
    if inputs.answer_kind == "span":
        return AnswerF1()
    if inputs.answer_kind == "tags":
        tags = TagSet(names or [str(index) for index in range(width)])
        tags.check(labels)
        return EntityF1(tags)
    if inputs.answer_kind == "class":
        count = max(width, 2)  # A single output decides between two classes.
        classes = match_classes(labels, answers, count, names if width > 1 else None, other_labels)
        return Accuracy(classes, count)
    if inputs.answer_kind == "score":
        _check_sizes(labels, 1)
        is_relevance = all(to_numbers(label)[0] in (0, 1) for label in labels)
        return ReciprocalRank() if is_relevance and _has_candidates(examples) else Spearman()
    _check_sizes(labels, len(answers[0]))
    return RSquared()


def _check_sizes(labels: list[Any], width: int) -> None:
    """Raise `DataError` unless every label is `width` numbers."""
    if wrong := {len(to_numbers(label)) for label in labels} - {width}:
        raise DataError(
            f"The model gives {width} number(s) for each sample, but a label has {min(wrong)}. "
            "Name another column with --label-column."
        )


def _has_candidates(examples: Sequence[Example]) -> bool:
    """Return whether most of the examples are one of several candidates for their query."""
    sizes = Counter(example.group for example in examples if example.group is not None)
    return 2 * sum(size for size in sizes.values() if size > 1) > len(examples)
