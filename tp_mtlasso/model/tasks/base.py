"""The interface of a task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.metrics.criterion import Criterion
from tp_mtlasso.model.metrics.intervals import Measure
from tp_mtlasso.model.metrics.tally import Tally
from tp_mtlasso.model.outputs.description import OutputInfo, OutputRows, TaskName
from tp_mtlasso.model.outputs.tensors import centre_rows, masked_entries
from tp_mtlasso.model.outputs.texts import TextFormat
from tp_mtlasso.model.padding import Padding

# Every output has an R², so any task can fall back on it.
R2 = Criterion("r2", 0.99, 0.9, "follows the dense outputs with an R² of {value}", power=2)
# A limit on the error itself catches a model whose answers or neighbours are easy to keep.
SIGNAL_ERROR = Criterion("signal error", 0.2, 0.4, "has a signal error of {value}")


@dataclass(frozen=True)
class Clues:
    """One run of the dense model, from which a task can tell whether the model is of its kind.

    Attributes:
        outputs: The floating-point outputs on `batch` by name, with any logits first.
    """

    run: Runner
    batch: Any
    padding: Padding
    outputs: Mapping[str, Tensor]

    @property
    def first_output(self) -> Tensor:
        """The output that the `task` keyword is about."""
        return next(iter(self.outputs.values()))

    @cached_property
    def text_format(self) -> TextFormat:
        """How to find the texts in the model's batches."""
        return TextFormat.of(self.run.model, self.batch, self.padding)

    def describe_shapes(self) -> str:
        """Return the shapes of the outputs, for an error message."""
        return " and ".join(str(tuple(y.shape)) for y in self.outputs.values())


class BaseTask:
    """The rules by which one output of a slim model is judged and distilled.

    To add a task, subclass this and list the class in `registry.TASKS`. A task that users can
    state also needs its name in `TaskName`. Most subclasses set `name` and `criteria`, and
    override `make_tallies`. To be found without being stated, a task overrides `recognises`.
    Instances hold nothing but the output's description.

    Attributes:
        name: The value of the `task` keyword that selects this class.
        criteria: The limits and the wording of the task's measures, the deciding one first.
        scores_tokens: Whether the output scores the vocabulary at each position of a text.
        judges_each_column: Whether each of a few columns is held to its own variance, rather than
            all of them to their pooled variance.
        graded_by_signal: Whether a large signal error lowers the grade, whatever the measures say.
        squared_error_weight: The weight of the squared error in the distillation loss.
    """

    name: ClassVar[TaskName | None] = None
    criteria: ClassVar[tuple[Criterion, ...]] = (R2,)
    scores_tokens: ClassVar[bool] = False
    judges_each_column: ClassVar[bool] = False
    graded_by_signal: bool = True
    squared_error_weight: ClassVar[float] = 1.0

    def __init__(self, info: OutputInfo) -> None:
        self.info = info

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        """Return whether the model plainly has this task. It is asked only if none was stated.

        Tasks that differ only in their values, such as classes and quantities, leave this to
        `guessing`, which weighs them against each other.
        """
        return False

    @classmethod
    def describe_outputs(
        cls, clues: Clues, described: Mapping[str, OutputInfo]
    ) -> dict[str, OutputInfo]:
        """Return the descriptions that replace some of `described`, whose first has this task.

        Raises:
            ArgumentError: If the task was stated, and the outputs cannot be of this task.
        """
        return {}

    @classmethod
    def applies_to(cls, info: OutputInfo) -> bool:
        """Return whether the output that `info` describes is judged by this task."""
        return info.task_name == cls.name

    def to_rows(self, name: str, y: Tensor, batch: Any, padding: Padding) -> OutputRows:
        """Return `y`, the output `name` on `batch`, as rows × columns without padded positions."""
        real = padding.at_output(batch, name, y)
        return OutputRows.of(y, self.info.axis, real, aligned=not self.scores_tokens)

    def make_tallies(self) -> list[Tally[Any]]:
        """Return new accumulators for the task's measures. R² needs none."""
        return []

    def choose_measures(
        self, available: Mapping[str, Measure], earlier: tuple[Measure, ...]
    ) -> tuple[Measure, ...]:
        """Return the measures to report, with the one that decides the grade first.

        Args:
            available: All that the tallies measured, and "r2", by name.
            earlier: The choice of the tasks before this one in the registry that apply to the
                same output. It is empty except for a task that refines another, as tagging does.
        """
        names = [criterion.name for criterion in self.criteria if criterion.name in available]
        return tuple(available[name] for name in names or ["r2"])

    @classmethod
    def find_doubts(cls, measures: Sequence[Measure]) -> list[str]:
        """Return a message for each reason why this task's `measures` cannot show closeness."""
        return []

    def estimate_temperature(self, dense: Tensor) -> float:
        """Return the distillation temperature, given the dense values as rows × columns."""
        return 1.0

    def sum_losses(self, slim: Tensor, dense: Tensor, temperature: float) -> Tensor:
        """Return the squared error and the divergence of rows × columns, each summed over rows.

        The squared error leaves out masked entries and any shift that a softmax ignores, and
        weighs each group of columns by its own scale.
        """
        errors = slim - dense
        if (masked := masked_entries(dense)) is not None:
            errors = errors.masked_fill(masked, 0).nan_to_num(0, 0, 0)
        if self.info.centred:
            errors = centre_rows(errors, None if masked is None else ~masked)
        if (units := self.info.units_for(errors)) is not None:
            errors = errors / units.scales.to(errors)
        divergence = self.sum_divergence(slim, dense, temperature)
        return torch.stack([errors.square().sum(), divergence])

    def sum_divergence(self, slim: Tensor, dense: Tensor, temperature: float) -> Tensor:
        """Return the task's own distillation loss beside the squared error, or zero if none."""
        return slim.new_zeros(())
