"""Deciding from a model's outputs and the user's labels whether it predicts classes or numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tp_mtlasso.errors import DataError
from tp_mtlasso.io.readers.tables.cells import parse_nested
from tp_mtlasso.io.sources.inputs.base import AnswerKind, Example, main_output
from tp_mtlasso.model.calling import Runner, inference_state
from tp_mtlasso.model.checks import run_and_check

_TRUTH_VALUES = {"false": 0, "true": 1}


@dataclass(frozen=True)
class LabelMatch:
    """How a model's output is compared with the labels.

    Attributes:
        kind: "class" or "numbers", or None if the output is not one row for each sample.
        threshold: The value above which a single output means class 1.
        one_hot: Whether each label is a row of zeros with a one at its class.
    """

    kind: AnswerKind | None
    threshold: float = 0.0
    one_hot: bool = False

    def convert_label(self, example: Example) -> Example:
        """Return `example`, with the index of its class in place of a one-hot label."""
        if not self.one_hot or (numbers := parse_labels([example.label])) is None:
            return example
        return replace(example, label=int(numbers.argmax()))


def read_class_names(model: nn.Module) -> list[str] | None:
    """Return the names of the classes in a transformers model's configuration, or else None."""
    names = getattr(getattr(model, "config", None), "id2label", None)
    if not isinstance(names, dict) or len(names) < 2:  # A single output is not a class.
        return None
    return [str(names[index]) for index in sorted(names)]


def match_labels(model: nn.Module, examples: Sequence[Example]) -> LabelMatch:
    """Return how the labels of `examples` can score `model`.

    Several outputs and one label are classes. Outputs with a label each are numbers, unless the
    labels are one-hot, or there is one output and the labels mean yes and no.

    Raises:
        DataError: The labels fit the model's outputs in neither way.
    """
    output = _run(model, examples[:1])
    if (width := output.numel()) != max(output.shape[1:], default=1):
        return LabelMatch(None)
    labels = [example.label for example in examples]
    numbers = parse_labels(labels)
    if numbers is not None and numbers.shape[1] == width > 1:
        one_hot = bool(np.isin(numbers, (0, 1)).all() and (numbers.sum(1) == 1).all())
        return LabelMatch("class" if one_hot else "numbers", one_hot=one_hot)
    is_single = not any(isinstance(x, list) and len(x) != 1 for x in map(parse_nested, labels))
    if is_single and width > 1 and (numbers is None or (numbers == numbers.round()).all()):
        return LabelMatch("class")
    if is_single and width == 1 and _is_binary(labels, numbers):
        outputs = _run(model, examples)
        are_probabilities = outputs.min() >= 0 and outputs.max() <= 1
        return LabelMatch("class", threshold=0.5 if are_probabilities else 0.0)
    if is_single and width == 1 and numbers is not None:
        return LabelMatch("numbers")
    raise DataError(
        f"The model has {width} output(s), which labels such as {labels[0]!r} cannot score. A "
        "label must be a class, or a number for each output. Check --label-column."
    )


def parse_labels(labels: Sequence[Any]) -> NDArray[np.float64] | None:
    """Return the labels as a matrix with a row for each, or None unless all are finite numbers.

    A label may be a number, a truth value or a list of numbers, or a text that spells one of those.
    """
    values = [
        _TRUTH_VALUES.get(label.lower(), parse_nested(label)) if isinstance(label, str) else label
        for label in labels
    ]
    try:
        numbers = np.array(values, dtype=float).reshape(len(labels), -1)
    except (ValueError, TypeError):
        return None
    return numbers if np.isfinite(numbers).all() else None


def _run(model: nn.Module, examples: Sequence[Example]) -> Tensor:
    """Return the model's main output for each example, joined along the batch axis."""
    with inference_state(model):
        outputs = [run_and_check(Runner(model), example.sample) for example in examples]
    return torch.cat([torch.atleast_1d(main_output(output)) for output in outputs])


def _is_binary(labels: list[Any], numbers: NDArray[np.float64] | None) -> bool:
    """Return whether the labels are 0 and 1, -1 and 1, or at most two names."""
    if numbers is None:
        return len(set(map(str, labels))) <= 2
    return bool(np.isin(numbers, (0, 1)).all() or np.isin(numbers, (-1, 1)).all())
